"""What a site does. Each call is the ``feddose consortium`` command of its name.

``folder`` is the site's folder, on the machine that holds its scans.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feddose.cohort.holding import Cohort
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.notices import forecasts, notices
from feddose.consortium.shared.outbox import by_prefix, intact_plan, names_a_hash
from feddose.consortium.shared.plan import Plan, open_plan, read_plan
from feddose.consortium.shared.records import require_new
from feddose.consortium.site.aggregation import read_keyring
from feddose.consortium.site.approval import approved_plan, grant, officer, withdraw_from
from feddose.consortium.site.audit import AuditLog, LogSummary
from feddose.consortium.site.checkup import check
from feddose.consortium.site.holdings import (
    note_cached_files,
    read_site_cohort,
    require_answerable,
    site_data_of,
    under_policy,
)
from feddose.consortium.site.inbox import inbox_path, report_of
from feddose.consortium.site.inspection import refusal_warnings, require_acceptable
from feddose.consortium.site.joining import join, renew, request
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.preview import Preview, current_page, dry_run, write_page
from feddose.consortium.site.records import Company, SiteRecords
from feddose.consortium.site.spending import Spending, cap_warnings, spending_on
from feddose.core.errors import InputError
from feddose.core.files import require_writable, write_atomically
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, counted, in_a_command, some
from feddose.federation.noise import rho_of
from feddose.learning.private.budget import check_budget
from feddose.study.tables.regions import format_atlas

__all__ = [
    "approve",
    "check",
    "join",
    "new_company",
    "new_ledger",
    "new_log",
    "preview",
    "renew",
    "request",
    "status",
    "verify_log",
    "withdraw",
]


class KnownPlan(NamedTuple):
    """A plan that has arrived at a site, or that it has approved."""

    digest: str
    name: str
    #: "waiting", "approved", "halted" or "withdrawn".
    state: str


def status(folder: str | Path) -> list[KnownPlan]:
    """List the plans that have arrived at this site, and those that it has approved."""
    site, plans = SiteFolder.open(folder), []
    for digest, state in report_of(site).plans.items():
        try:
            name = _stored_plan(site, digest).name
        except InputError:
            name = "(unreadable: preview says why)"
        plans.append(KnownPlan(digest, name, state))
    return plans


def preview(
    folder: str | Path,
    plan: str | Path | None = None,
    *,
    out: str | Path | None = None,
    progress: Progress = silent,
) -> Preview:
    """Try a plan on this site's data alone, and list what it would send. Nothing is sent.

    ``plan`` is a file, or the start of the hash of a plan that has arrived: by default, the one
    that waits. Its region table and a page to sign are written into the site's folder, and a copy
    of the page to the new file ``out``.
    """
    site = SiteFolder.open(folder)
    proposed = _named_plan(site, plan)
    if proposed.agreement.atlas.identified:
        # Before the scans are read, since a site with another atlas needs it most.
        table = format_atlas(proposed.agreement.atlas)
        write_atomically(site.pages / f"regions-{proposed.digest[:16]}.tsv", table)
    if out is not None:
        require_new(out := user_path(out))
        require_writable(out)
    cohort = _read_people(site, proposed, progress)
    replies = dry_run(site_data_of(site.membership(), cohort), proposed, progress)
    described = _described(site, proposed, cohort)
    page = write_page(site, cohort, described)
    if out is not None:
        write_atomically(out, page.read_bytes(), private=True)
    warnings = dict.fromkeys(w for task in proposed.all_tasks() for w in task.data_warnings(cohort))
    return replace(described, replies=replies, page=page, data_warnings=tuple(warnings))


def approve(
    folder: str | Path,
    plan: str | Path,
    *,
    code: str | None = None,
    exact: bool = False,
    most_epsilon: float | None = None,
    keep_own_results: bool = False,
    by: str | None = None,
    progress: Progress = silent,
) -> Plan:
    """Agree to answer this plan, for the people whom the site has now.

    ``plan`` is a file, or the start of a hash. It must have been previewed if it is exact or
    sealed, or came over the connection. The last two also need ``code``: the plan's code as the
    other sites have it, told by another route than the lead.
    ``exact`` is the consent that an exact plan needs: the lead, or another site, could rebuild the
    participants' connectivity and diagnoses.
    ``most_epsilon`` sets the site's cap over all plans. ``keep_own_results`` leaves the site's own
    estimates and metrics out of the results.
    ``by`` is who signed the page of ``preview``. The audit log keeps the name and the page's hash.
    """
    site, who = SiteFolder.open(folder), officer(by)
    proposed, policy = _named_plan(site, plan), read_policy(site)
    if most_epsilon is not None:
        with at("--most-epsilon"):
            check_budget(most_epsilon, None)
            rho_of(most_epsilon, policy.delta)
        policy = policy.model_copy(update={"most_epsilon": most_epsilon})
    require_acceptable(proposed, policy, exact=exact is True, code_checked=code is not None)
    was_sent = inbox_path(site, proposed.digest).exists()
    _require_code(proposed, code, was_sent=was_sent)
    # A plan that is approved again may only need to finish a run that it has paid for.
    if proposed.agreement.guarantee and proposed.digest not in policy.studies:
        for warning in cap_warnings(spending_on(SiteRecords(site), proposed, policy)):
            raise InputError(warning)
    cohort = _read_people(site, proposed, progress)
    page = current_page(site, cohort, _described(site, proposed, cohort))
    needs_page = by is not None or was_sent or proposed.sealing or proposed.exact_tasks()
    if page is None and needs_page:
        raise InputError(
            f"{site.pages} has no unaltered page of this plan that still holds: the people, the "
            "policy or the budget may have changed. Run feddose consortium preview, and have "
            "that page signed."
        )
    grant(
        site,
        proposed,
        cohort.people,
        exact=exact,
        most_epsilon=most_epsilon,
        keep_own_results=keep_own_results,
        by=who,
        page=page,
    )
    return proposed


def withdraw(folder: str | Path, study: str | None = None, *, by: str | None = None) -> list[str]:
    """Take back or decline the plan whose hash starts so, or all, and purge features and state.

    Returns their hashes. The results and the audit log stay.
    """
    site = SiteFolder.open(folder)
    previewed = (path.name for path in site.studies.glob("[0-9a-f]*"))
    standing = [digest for digest, state in report_of(site).plans.items() if state != "withdrawn"]
    known = sorted({*standing, *previewed})
    chosen = known if study is None else [by_prefix(study, known, "This site")]
    withdraw_from(site, chosen, officer(by))
    return chosen


def verify_log(folder: str | Path) -> LogSummary:
    """Check the audit log's chain, and raise ``InputError`` if it was edited or shortened."""
    return AuditLog(SiteFolder.open(folder).audit_log).verify()


def new_log(folder: str | Path, *, by: str) -> Path:
    """Set aside an audit log that fails verification, so that the site answers again.

    Returns the folder that keeps it. The new log begins with its hash, and with ``by``.
    """
    return SiteRecords(SiteFolder.open(folder)).begin_log(officer(by))


def new_ledger(folder: str | Path, *, spent: float, by: str) -> None:
    """Replace a lost ledger by the epsilon ``spent`` over all plans, at the policy's delta.

    The audit log keeps the statement, with ``by``. Private plans must then be approved again.
    """
    SiteRecords(SiteFolder.open(folder)).restate_ledger(spent, officer(by))


def new_company(folder: str | Path, withdrawn: Sequence[str | Path] = (), *, by: str) -> None:
    """Replace a lost record of the sites with which this one was summed.

    It is made from the sealed plans that are approved now, and the files of those ``withdrawn``.
    """
    records = SiteRecords(SiteFolder.open(folder))
    records.restate_company([open_plan(user_path(path)) for path in withdrawn], officer(by))


def assess(site: SiteFolder, plan: Plan) -> tuple[list[str], Spending | None]:
    """Return the warnings on a plan that need none of the site's data, and what it would cost."""
    policy, records = read_policy(site), SiteRecords(site)
    spending = spending_on(records, plan, policy) if plan.agreement.guarantee else None
    warnings = [*refusal_warnings(plan, policy), *cap_warnings(spending), *notices(plan)]
    for exposed in records.read(Company).exposed_by(plan):
        untold = "" if set(exposed) <= set(plan.exposes) else " The plan does not tell them so."
        warnings.append(
            "This site was summed with another set of sites before. One total less the other would "
            f"show the lead the sums of {some(exposed)}. Approve only if they agree.{untold}"
        )
    return warnings, spending


def _described(site: SiteFolder, plan: Plan, cohort: Cohort) -> Preview:
    """Gather all that the page says, which needs no dry run."""
    data = site_data_of(site.membership(), cohort)
    warnings, spending = assess(site, plan)
    warnings += [warning for task in plan.all_tasks() for warning in task.review(data)]
    described = Preview(
        plan, len(cohort.people), cohort.minimum_group, [], tuple(warnings), spending
    )
    return replace(described, forecasts=forecasts(plan, data.head_count))


def _read_people(site: SiteFolder, plan: Plan, progress: Progress) -> Cohort:
    """Read the site's cohort, and refuse a plan that its keys or its table cannot serve."""
    cohort = read_site_cohort(site.membership(), plan, progress)
    read_keyring(site, plan)
    note_cached_files(site, plan, cohort)
    cohort = under_policy(cohort, read_policy(site))
    if not plan.private_tasks():
        require_answerable(plan, cohort, site_data_of(site.membership(), cohort))
    return cohort


def _stored_plan(site: SiteFolder, digest: str) -> Plan:
    """Open a plan from the inbox, or else the site's copy of one that it approved."""
    if not intact_plan(path := inbox_path(site, digest)):
        return approved_plan(site, digest)
    if (plan := open_plan(path)).digest != digest:
        raise InputError(f"{path} is not as propose writes a plan. Ask the lead for another.")
    return plan


def _named_plan(site: SiteFolder, named: str | Path | None) -> Plan:
    """Read a plan that can run: a file, the start of a hash, or else the one plan that waits."""
    if named is not None and not names_a_hash(named):
        return read_plan(user_path(named))
    states = report_of(site).plans
    if named is not None:
        digest = by_prefix(str(named), states, "This site")
    elif len(waiting := [digest for digest in states if states[digest] == "waiting"]) == 1:
        digest = waiting[0]
    else:
        raise InputError(
            f"{counted(len(waiting), 'plan')} in {site.inbox} wait for approval. Name a plan's "
            f"file, or a hash from feddose consortium status {in_a_command(site.root)}. Plans "
            "arrive only while the site is running."
        )
    plan = _stored_plan(site, digest)
    with at(f"The plan {digest[:16]}"):
        plan.check()
    return plan


def _require_code(plan: Plan, code: str | None, *, was_sent: bool) -> None:
    """Refuse a wrong code, and the lack of one for a plan that came over the connection."""
    if code is None:
        if was_sent:
            raise InputError(
                "This plan came over the connection, so nothing shows yet that the others got the "
                "same. Compare its hash and code with them by another route, such as the "
                "telephone, and give --code."
            )
    elif re.sub(r"[\W_]", "", code).lower() != plan.code.replace("-", ""):
        differing, remark = ("keys", "") if plan.sealing else ("plans", " This plan is unsealed.")
        raise InputError(
            f"The plan's code is {plan.code}, which is not the one given. If that was typed "
            f"rightly, the sites hold different {differing}: do not approve, and tell them.{remark}"
        )
