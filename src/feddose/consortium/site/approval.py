"""Giving and taking back a site's approval of a study."""

import getpass
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from feddose.cohort.people import People
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.plan import Plan, open_plan
from feddose.consortium.site.audit import AuditLog, BrokenLogError, LogEntry, Parcel
from feddose.consortium.site.holdings import fingerprint, note_holdings, read_holdings
from feddose.consortium.site.inbox import note_withdrawn
from feddose.consortium.site.ledger import OPENED, ledger_path, ledger_to_spend, write_ledger
from feddose.consortium.site.partners import SEALED, note_approved
from feddose.consortium.site.policy import Approval, read_policy
from feddose.consortium.site.watermarks import read_watermarks
from feddose.core.errors import DamagedFileError, InputError

#: The cap on rounds leaves room to run each task this many times.
_RUNS_ALLOWED = 3
_LONGEST_NAME = 200


def officer(name: str | None = None) -> str:
    """Who acts, for the audit log: the account, and the person if they gave their name."""
    try:
        account = f"account {getpass.getuser()}"
    except (KeyError, OSError):
        account = f"account {os.getuid()}"
    if name is None:
        return account
    if not 0 < len(name := " ".join(name.split())) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"--by needs a name of 1 to {_LONGEST_NAME} printable characters.")
    return f"{name} ({account})"


def _record(
    folder: SiteFolder, digest: str, outcome: str, by: str | None, page: Parcel | None = None
) -> None:
    plan = Parcel(type="Plan", size=0, sha256=digest)
    entry = LogEntry(study=digest, request=plan, outcome=outcome, by=by or officer(), page=page)
    AuditLog(folder.audit_log).append(entry)


def approved_plan(folder: SiteFolder, digest: str) -> Plan:
    """Read the site's copy of a plan that it approved, which may be outdated."""
    with suppress(InputError):
        if (plan := open_plan(folder.plan(digest))).digest == digest:
            if not plan.is_outdated:
                plan.check()
            return plan
    raise DamagedFileError(f"{folder.plan(digest)} is damaged or missing. Approve the plan again.")


def grant(
    folder: SiteFolder,
    plan: Plan,
    people: People,
    *,
    exact: bool = False,
    most_epsilon: float | None = None,
    keep_own_results: bool = False,
    by: str | None = None,
    page: Parcel | None = None,
) -> None:
    """The caller has confirmed the code of a sealed plan."""
    digest, columns = plan.digest, plan.summed_columns()
    with FileLock(folder.lock):
        policy = read_policy(folder)
        outcome, most_rho = f"{SEALED} confirmed" if plan.sealing else "approved, unsealed", None
        if exact := exact and bool(plan.exact_tasks()):
            outcome += ", with consent to exact results"
        if most_epsilon is not None:
            policy = policy.model_copy(update={"most_epsilon": float(most_epsilon)})
            outcome += f", with a cap of epsilon {most_epsilon:g}"
        if plan.agreement.guarantee:
            ledger = ledger_to_spend(folder)
            write_ledger(folder, ledger)
            outcome, most_rho = f"{outcome}, {OPENED}", ledger.spent(digest) + plan.total_rho()
        note_approved(folder, plan)
        _record(folder, digest, outcome, by, page)
        if read_holdings(folder, digest).fingerprint != fingerprint(people, columns):
            shutil.rmtree(folder.states(digest), ignore_errors=True)
        plan.write(folder.plan(digest))
        note_holdings(folder, digest, people, approved=True, columns=columns)
        rounds = _RUNS_ALLOWED * plan.expected_rounds()
        whole = Approval(
            name=plan.name,
            methods=plan.all_methods(),
            most_rounds=rounds,
            apart=plan.site_by_site_requests(),
        )
        # Methods, rounds and ``apart`` that the site has narrowed by hand stay as they are.
        approval = policy.studies.get(digest, whole)
        if keep_own_results:
            apart = plan.site_by_site_requests() if approval.apart is None else approval.apart
            own = [name for name, kind in plan.requests().items() if kind.optional]
            needed = tuple(name for name in apart if name not in own)
            approval = approval.model_copy(update={"apart": needed})
        renewed = {
            "exact": exact,
            "requests": tuple(plan.requests()),
            "code_checked": plan.sealing is not None,
            "most_rho": most_rho,
        }
        studies = policy.studies | {digest: approval.model_copy(update=renewed)}
        policy.model_copy(update={"studies": studies}).write(folder.policy)
        folder.halt(digest).unlink(missing_ok=True)


def revoke(folder: SiteFolder, digests: Collection[str], by: str) -> None:
    """The policy changes first, so that no damaged record can keep a study approved."""
    with FileLock(folder.lock):
        # While the approvals still show that there must be a ledger. No failure stops a withdrawal.
        with suppress(DamagedFileError, OSError):
            read_watermarks(folder)
        policy = read_policy(folder)
        studies = {key: approval for key, approval in policy.studies.items() if key not in digests}
        policy.model_copy(update={"studies": studies}).write(folder.policy)
        others = [read_holdings(folder, key).cached for key in studies]
        for digest in digests:
            for path in set(read_holdings(folder, digest).cached).difference(*others):
                Path(path).unlink(missing_ok=True)
            note_withdrawn(folder, digest)
            _record(folder, digest, "withdrawn", by)
            shutil.rmtree(folder.study(digest), ignore_errors=True)


def begin_log(folder: SiteFolder, by: str) -> Path:
    """Set a log that fails verification aside. Returns the folder that keeps it."""
    with FileLock(folder.lock):
        log = AuditLog(folder.audit_log)
        try:
            log.verify()
        except BrokenLogError:
            read_watermarks(folder)
            remarks = f", {OPENED}" * ledger_path(folder).exists()
            return log.set_aside(by, read_policy(folder).studies, remarks)
    raise InputError(f"{folder.audit_log} is whole, so it goes on. Nothing was changed.")
