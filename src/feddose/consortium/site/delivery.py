"""What a site writes for itself at the end of a run. None of it leaves."""

import logging
import shutil
from pathlib import Path

import numpy as np

from feddose.analyses.task import Home, result_type
from feddose.cohort.holding import Cohort, SiteData
from feddose.connectivity.resemblance import unlike_consortium
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Close, RefusedError, RunName
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.errors import note_error
from feddose.consortium.site.holdings import (
    own_site_data,
    read_own_cohort,
    require_same_people,
    under_policy,
)
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.run_state import RunStore
from feddose.core.compute import one_thread_each
from feddose.core.errors import InputError, UnwritableError
from feddose.core.files import new_folder, read_checked, write_atomically, write_checked, writing
from feddose.core.wire import decode_stored, encode
from feddose.core.wording import for_readers
from feddose.federation.simulation import Site
from feddose.federation.state import Memory
from feddose.learning.setup import AskSpread, AskTotals, Totals

WARNINGS = "warnings.txt"


def compare_at_home(request: AskSpread, site: Site, run: Path) -> None:
    """At a run's first set-up. The finding goes to the site's own log and results, and not out."""
    if (run / WARNINGS).exists():
        return
    own = AskTotals(at=request.at).answer(site.data, Memory(site.store, request.at))
    if not isinstance(own, Totals):
        return
    mean, setup = own.channels[0] / np.maximum(own.edge_counts, 1), request.setup
    networks = [region.network for region in site.data.agreement.atlas.regions]
    found = unlike_consortium(mean, setup.mean[0], own.people, setup.people, networks)
    for warning in found:
        logging.getLogger(__name__).warning(warning)
    write_atomically(run / WARNINGS, "".join(f"{warning}\n" for warning in found), private=True)


def found_at_home(run: Path) -> list[str]:
    return (run / WARNINGS).read_text("utf-8").splitlines() if (run / WARNINGS).exists() else []


_REQUEST = "close"


def set_aside(folder: SiteFolder, name: RunName, state: Path, request: Close) -> None:
    """End the run, and keep all that its results need, so that a crash does not lose them."""
    write_checked(state / _REQUEST, encode(request))
    with writing(closed := folder.closed(name.study)):
        closed.mkdir(exist_ok=True)
        state.rename(closed / name.run)


def has_ended(folder: SiteFolder, name: RunName) -> bool:
    return (folder.closed(name.study) / name.run).exists() or folder.results(name.run).exists()


def deliver(folder: SiteFolder, name: RunName, plan: Plan, cohort: Cohort, data: SiteData) -> None:
    """A model can be made to fail on one person's scan, so the lead hears of no failure.

    On a full disk the run stays set aside, for ``deliver_leftovers``.
    """
    state, results = folder.closed(name.study) / name.run, folder.results(name.run)
    try:
        with one_thread_each(), new_folder(results, private=True) as staging:
            if found := for_readers([*found_at_home(state), *cohort.warnings]):
                write_atomically(staging / WARNINGS, "".join(f"{each}\n" for each in found))
            task = plan.task(name.task)
            write_atomically(
                staging / "excluded.tsv", task.needs().excluding(cohort).excluded_table()
            )
            request = decode_stored(read_checked(state / _REQUEST), [Close])
            result = request.result(result_type(type(task)))
            task.write(staging, result, Home([Site(data, RunStore(state))], request.at))
    except UnwritableError:
        note_error(folder)
        return
    except Exception:
        note_error(folder)
        if not results.exists():
            write_atomically(results / "FAILED.txt", "errors.log says why.\n", private=True)
    shutil.rmtree(state, ignore_errors=True)


def deliver_leftovers(folder: SiteFolder) -> None:
    """Of the runs that ended just before the site stopped."""
    for state in folder.root.glob(str(folder.closed("*").relative_to(folder.root) / "*")):
        name = RunName.parse(f"{state.parent.parent.name}/{state.name}")
        try:
            if name:
                plan, membership = approved_plan(folder, name.study), folder.membership()
                cohort = under_policy(read_own_cohort(membership, plan), read_policy(folder))
                require_same_people(folder, plan, cohort.people)
                deliver(folder, name, plan, cohort, own_site_data(membership, cohort))
        except (RefusedError, InputError):
            note_error(folder)
