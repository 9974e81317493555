"""What a site keeps of a run: its state while it lasts, and then its results. None of it leaves."""

import logging
import secrets
import shutil
import traceback
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from feddose.analyses.task import Close, Home, result_type
from feddose.cohort.holding import Cohort, SiteData
from feddose.connectivity.site_check import unlike_consortium
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import RefusedError, RunName
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.holdings import (
    read_site_cohort,
    require_same_people,
    site_data_of,
    under_policy,
)
from feddose.consortium.site.policy import read_policy
from feddose.core.compute import code_version, one_thread_each
from feddose.core.errors import DamagedFileError, InputError, UnwritableError
from feddose.core.files import new_folder, read_checked, write_atomically, write_checked, writing
from feddose.core.message import Arrays
from feddose.core.wire import decode_stored, encode
from feddose.core.wording import for_readers
from feddose.federation.simulation import Site
from feddose.federation.state import FolderStore, Memory
from feddose.learning.setup import AskSpread, AskTotals, Totals
from feddose.study.limits import MEGABYTE

WARNINGS = "warnings.txt"
#: The file, in a closed run's folder, of the request that closed it and holds its result.
_CLOSING_REQUEST = "close"
_LONGEST_ERROR_LOG = 10 * MEGABYTE


def log_current_error(folder: SiteFolder) -> None:
    """Write the exception that is being handled into the site's own ``errors.log``."""
    entry = {"msg": f"{datetime.now(UTC).isoformat()}\n{traceback.format_exc()}"}
    path = folder.error_log
    # On a full disk, logging prints the entry to the service's output instead.
    with suppress(OSError):
        path.touch(0o600)
        log = RotatingFileHandler(
            path, "a", _LONGEST_ERROR_LOG, 1, "utf-8", errors="backslashreplace"
        )
        with closing(log):
            log.emit(logging.makeLogRecord(entry))


# While a run lasts.


class _RunRecord(Record):
    #: Every mask depends on it, so masks are new once this record is gone, whatever else is not.
    nonce: str
    #: The version of the code under which the run began.
    code: str
    #: The digests of the requests for sums that were answered.
    answered: tuple[str, ...] = ()


@contextmanager
def _damage_ends_the_run() -> Iterator[None]:
    try:
        yield
    except (DamagedFileError, ValidationError) as error:
        raise RefusedError("damaged", str(error)) from None


class RunStore(FolderStore):
    """The methods' state in one run."""

    def rounds(self, fit: str) -> list[int]:
        with _damage_ends_the_run():
            return super().rounds(fit)

    def load(self, fit: str, round_: int) -> Arrays:
        with _damage_ends_the_run():
            return super().load(fit, round_)


class RunState:
    """A run's nonce and past replies, by which no mask and no noise covers two different values."""

    def __init__(self, folder: Path, *, may_begin: bool) -> None:
        self.folder, self._path = folder, folder / "run"
        if not self._path.exists():
            if not may_begin:
                raise RefusedError("run")
            if any(folder.glob("*/*")):
                raise RefusedError("damaged", f"{self._path} is missing.")
            self._save(_RunRecord(nonce=secrets.token_hex(16), code=code_version()))
        with _damage_ends_the_run():
            self._record = _RunRecord.model_validate_json(read_checked(self._path))
        if self._record.code != code_version():
            raise RefusedError("version")

    def _save(self, record: _RunRecord) -> None:
        write_checked(self._path, record.model_dump_json().encode())
        self._record = record

    @property
    def nonce(self) -> str:
        return self._record.nonce

    def stored_reply(self, request_digest: str) -> bytes | None:
        """Return the reply that this request got before. A damaged one is never computed again."""
        if request_digest not in self._record.answered:
            return None
        with _damage_ends_the_run():
            return read_checked(self.folder / "replies" / request_digest)

    def store_reply(self, request_digest: str, reply: bytes) -> None:
        """Keep a reply. It is on disk when this returns, and only then may it leave."""
        write_checked(self.folder / "replies" / request_digest, reply)
        answered = (*self._record.answered, request_digest)
        self._save(self._record.model_copy(update={"answered": answered}))


def compare_with_consortium(request: AskSpread, site: Site, run: RunState) -> None:
    """Warn the site, once in a run, if its mean connectivity is unlike that of the others."""
    if (run.folder / WARNINGS).exists():
        return
    totals = AskTotals(at=request.at).answer(site.data, Memory(site.store, request.at))
    if not isinstance(totals, Totals):
        return
    mean, setup = totals.channels[0] / np.maximum(totals.edge_counts, 1), request.setup
    networks = [region.network for region in site.data.agreement.atlas.regions]
    warnings = unlike_consortium(mean, setup.mean[0], totals.people, setup.people, networks)
    for warning in warnings:
        logging.getLogger(__name__).warning(warning)
    _write_warnings(run.folder, warnings)


def _write_warnings(folder: Path, warnings: Iterable[str]) -> None:
    write_atomically(folder / WARNINGS, "".join(f"{each}\n" for each in warnings), private=True)


def _read_warnings(folder: Path) -> list[str]:
    path = folder / WARNINGS
    return path.read_text("utf-8").splitlines() if path.exists() else []


# When it ends.


def close_run(folder: SiteFolder, name: RunName, run: RunState, request: Close) -> None:
    """End the run, and keep all that its results need, so that a crash does not lose them."""
    write_checked(run.folder / _CLOSING_REQUEST, encode(request))
    with writing(closed := folder.closed_runs(name.study)):
        closed.mkdir(exist_ok=True)
        run.folder.rename(closed / name.run)


def has_ended(folder: SiteFolder, name: RunName) -> bool:
    return (folder.closed_runs(name.study) / name.run).exists() or folder.results(name.run).exists()


def deliver(folder: SiteFolder, name: RunName, plan: Plan, cohort: Cohort, data: SiteData) -> None:
    """Write a closed run's results into the site's folder.

    A model can be made to fail on one person's scan, so the lead hears of no failure. On a full
    disk the run stays closed, for ``deliver_leftovers``.
    """
    state, results = folder.closed_runs(name.study) / name.run, folder.results(name.run)
    try:
        with one_thread_each(), new_folder(results, private=True) as staging:
            task = plan.task(name.task)
            if warnings := for_readers([*_read_warnings(state), *task.data_warnings(cohort)]):
                _write_warnings(staging, warnings)
            excluded = task.needs().excluding(cohort).excluded_table()
            write_atomically(staging / "excluded.tsv", excluded)
            request = decode_stored(read_checked(state / _CLOSING_REQUEST), [Close])
            result = request.result(result_type(type(task)))
            home = Home([Site(data, RunStore(state))], request.at, results.parent)
            task.write(staging, result, home)
    except UnwritableError:
        log_current_error(folder)
        return
    except Exception:
        log_current_error(folder)
        if not results.exists():
            write_atomically(results / "FAILED.txt", "errors.log says why.\n", private=True)
    shutil.rmtree(state, ignore_errors=True)


def deliver_leftovers(folder: SiteFolder) -> None:
    """Write the results of the runs that ended just before the site stopped."""
    for state in folder.undelivered_runs():
        if (name := RunName.parse(f"{state.parent.parent.name}/{state.name}")) is None:
            continue
        try:
            plan, membership = approved_plan(folder, name.study), folder.membership()
            cohort = under_policy(read_site_cohort(membership, plan), read_policy(folder))
            require_same_people(folder, plan, cohort.people)
            deliver(folder, name, plan, cohort, site_data_of(membership, cohort))
        except InputError:
            log_current_error(folder)
