"""Giving and taking back a site's approval of a plan."""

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
from feddose.consortium.site.audit import LogEntry, Parcel, RecordName
from feddose.consortium.site.holdings import has_same_people, note_approved_people, read_holdings
from feddose.consortium.site.inbox import note_withdrawn
from feddose.consortium.site.policy import Approval, read_policy
from feddose.consortium.site.records import SiteRecords
from feddose.core.errors import DamagedFileError, InputError

#: The cap on rounds leaves room to run each task this many times.
_RUNS_ALLOWED = 3
_LONGEST_NAME = 200


def officer(name: str | None = None) -> str:
    """Say who acts, for the audit log: the account, and the person if they gave their name."""
    try:
        account = f"account {getpass.getuser()}"
    except (KeyError, OSError):
        account = f"account {os.getuid()}"
    if name is None:
        return account
    if not 0 < len(name := " ".join(name.split())) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"--by needs a name of 1 to {_LONGEST_NAME} printable characters.")
    return f"{name} ({account})"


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
    """Approve a plan for these people. The caller has confirmed the code of a sealed plan."""
    digest, records = plan.digest, SiteRecords(folder)
    exact = exact and bool(plan.exact_tasks())
    with FileLock(folder.lock):
        policy, most_rho = read_policy(folder), None
        if most_epsilon is not None:
            policy = policy.model_copy(update={"most_epsilon": float(most_epsilon)})
        if plan.agreement.guarantee:
            records.write(ledger := records.ledger_to_spend())
            most_rho = ledger.spent(digest) + plan.total_rho()
        records.note_approved(plan)
        records.log.append(_approval_entry(plan, exact, most_epsilon, by or officer(), page))
        if not has_same_people(folder, plan, people):
            shutil.rmtree(folder.open_runs(digest), ignore_errors=True)
        plan.write(folder.plan(digest))
        note_approved_people(folder, plan, people)
        # Methods, rounds and ``apart`` that the site has narrowed by hand stay as they are.
        approval = policy.studies.get(digest) or _full_approval(plan)
        if keep_own_results:
            approval = _without_optional_replies(approval, plan)
        renewed = {
            "exact": exact,
            "requests": tuple(plan.requests()),
            "code_checked": plan.sealing is not None,
            "most_rho": most_rho,
        }
        approvals = policy.studies | {digest: approval.model_copy(update=renewed)}
        policy.with_approvals(approvals).write(folder.policy)
        folder.halt(digest).unlink(missing_ok=True)


def _full_approval(plan: Plan) -> Approval:
    return Approval(
        name=plan.name,
        methods=plan.all_methods(),
        most_rounds=_RUNS_ALLOWED * plan.expected_rounds(),
        apart=plan.site_by_site_requests(),
    )


def _without_optional_replies(approval: Approval, plan: Plan) -> Approval:
    """Keep at the site the replies under its name that the tasks can do without."""
    site_by_site = plan.site_by_site_requests() if approval.apart is None else approval.apart
    optional = [name for name, kind in plan.requests().items() if kind.optional]
    needed = tuple(name for name in site_by_site if name not in optional)
    return approval.model_copy(update={"apart": needed})


def _plan_parcel(digest: str) -> Parcel:
    return Parcel(type="Plan", size=0, sha256=digest)


def _approval_entry(
    plan: Plan, exact: bool, most_epsilon: float | None, by: str, page: Parcel | None
) -> LogEntry:
    outcome = "approved, code confirmed" if plan.sealing else "approved, unsealed"
    if exact:
        outcome += ", with consent to exact results"
    if most_epsilon is not None:
        outcome += f", with a cap of epsilon {most_epsilon:g}"
    records: list[RecordName] = []
    if plan.agreement.guarantee:
        records.append("ledger")
    if plan.sealing:
        records.append("company")
    return LogEntry(
        event="approved",
        study=plan.digest,
        request=_plan_parcel(plan.digest),
        outcome=outcome,
        by=by,
        page=page,
        records=records,
    )


def withdraw_from(folder: SiteFolder, digests: Collection[str], by: str) -> None:
    """Take back the approval of these plans, and purge their runs and their cached features."""
    records = SiteRecords(folder)
    with FileLock(folder.lock):
        # Missing watermarks are made from the approvals, so now. No failure stops a withdrawal.
        with suppress(DamagedFileError, OSError):
            records.watermarks()
        # The policy changes first, so that no damaged record can keep a plan approved.
        policy = read_policy(folder)
        remaining = {key: each for key, each in policy.studies.items() if key not in digests}
        policy.with_approvals(remaining).write(folder.policy)
        still_used = [read_holdings(folder, digest).cached for digest in remaining]
        for digest in digests:
            for path in set(read_holdings(folder, digest).cached).difference(*still_used):
                Path(path).unlink(missing_ok=True)
            note_withdrawn(folder, digest)
            parcel = _plan_parcel(digest)
            records.log.append(
                LogEntry(
                    event="withdrawn", study=digest, request=parcel, outcome="withdrawn", by=by
                )
            )
            shutil.rmtree(folder.study(digest), ignore_errors=True)
