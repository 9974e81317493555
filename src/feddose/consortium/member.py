"""What a site does. Each call is the ``feddose consortium`` command of its name.

``folder`` is the site's folder, on the machine that holds its scans.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feddose.cohort.holding import Cohort
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.notices import notices
from feddose.consortium.shared.outbox import by_prefix, is_hash
from feddose.consortium.shared.plan import Plan, open_plan, read_plan
from feddose.consortium.shared.records import require_new
from feddose.consortium.site.approval import approved_plan, begin_log, grant, officer, revoke
from feddose.consortium.site.audit import AuditLog, LogSummary
from feddose.consortium.site.checkup import check as check
from feddose.consortium.site.holdings import (
    note_holdings,
    own_site_data,
    read_own_cohort,
    require_answerable,
    under_policy,
)
from feddose.consortium.site.inbox import arrived, is_whole, report_of
from feddose.consortium.site.inspection import (
    consent_warnings,
    require_consent,
    require_terms,
    terms_warnings,
)
from feddose.consortium.site.joining import REQUEST_FILE as REQUEST_FILE
from feddose.consortium.site.joining import join as join
from feddose.consortium.site.joining import renew as renew
from feddose.consortium.site.joining import request as request
from feddose.consortium.site.joining import seal as seal
from feddose.consortium.site.ledger import ledger_to_spend
from feddose.consortium.site.page import current_page, write_page
from feddose.consortium.site.partners import differences, read_partners
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.preview import Preview as Preview
from feddose.consortium.site.preview import dry_run
from feddose.consortium.site.restating import restate_ledger, restate_partners
from feddose.consortium.site.seal import Seal, require_code, require_policy
from feddose.consortium.site.spending import (
    Spending,
    past_cap,
    size_warnings,
    spending_on,
)
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import require_writable, write_atomically
from feddose.core.paths import expand_in_calls
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, counted, in_a_command
from feddose.federation.noise import rho_of
from feddose.learning.private.budget import check_budget
from feddose.study.tables.regions import format_atlas


@contextmanager
def _refusals_as_errors() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise InputError(str(error)) from None


def _cohort(folder: SiteFolder, plan: Plan, progress: Progress) -> Cohort:
    with _refusals_as_errors():
        cohort = read_own_cohort(folder.membership(), plan, progress)
        Seal(folder, plan)
    note_holdings(folder, plan.digest, cohort.people, approved=False, readings=cohort.readings)
    cohort = under_policy(cohort, read_policy(folder))
    if not plan.private_tasks():
        with _refusals_as_errors():
            require_answerable(plan, cohort, own_site_data(folder.membership(), cohort))
    return cohort


def _stored_plan(folder: SiteFolder, digest: str) -> Plan:
    if not is_whole(path := arrived(folder, digest)):
        return approved_plan(folder, digest)
    if (plan := open_plan(path)).digest != digest:
        raise InputError(f"{path} is not as propose writes a plan. Ask the lead for another.")
    return plan


def _runnable(folder: SiteFolder, digest: str) -> Plan:
    plan = _stored_plan(folder, digest)
    with at(f"The plan {digest[:16]}"):
        plan.check()
    return plan


def _plan(folder: SiteFolder, given: str | Path | None) -> Plan:
    """From a file, or the start of a hash. Unnamed, it is the one plan that waits."""
    folder.membership()
    if given is not None and (Path(given).exists() or not is_hash(given)):
        return read_plan(Path(given))
    known = report_of(folder).plans
    if given is not None:
        return _runnable(folder, by_prefix(str(given), known, "This site"))
    if len(waiting := [digest for digest in known if known[digest] == "waiting"]) != 1:
        raise InputError(
            f"{counted(len(waiting), 'plan')} in {folder.inbox} wait for approval. Name a plan's "
            f"file, or a hash from feddose consortium status {in_a_command(folder.root)}. Plans "
            "arrive only while the site is running."
        )
    return _runnable(folder, waiting[0])


class KnownPlan(NamedTuple):
    digest: str
    name: str
    #: "waiting", "approved", "halted" or "withdrawn".
    state: str


def status(folder: str | Path) -> list[KnownPlan]:
    """The plans that have arrived at this site, and those that it has approved."""
    own, found = SiteFolder(Path(folder)), []
    own.membership()
    for digest, state in report_of(own).plans.items():
        try:
            name = _stored_plan(own, digest).name
        except InputError:
            name = "(unreadable: preview says why)"
        found.append(KnownPlan(digest, name, state))
    return found


def warnings_on(folder: str | Path, plan: Plan) -> tuple[str, ...]:
    own = SiteFolder(Path(folder))
    with _refusals_as_errors():
        refusals = terms_warnings(plan, read_policy(own))
        refusals += [*consent_warnings(plan, read_policy(own)), past_cap(spending_of(folder, plan))]
        return *filter(None, refusals), *notices(plan), *differences(own, plan)


def spending_of(folder: str | Path, plan: Plan) -> Spending | None:
    own = SiteFolder(Path(folder))
    with _refusals_as_errors():
        return spending_on(own, plan, read_policy(own)) if plan.agreement.guarantee else None


def _in_words(folder: SiteFolder, plan: Plan, cohort: Cohort) -> Preview:
    """All that the page says. That needs no dry run."""
    data = own_site_data(folder.membership(), cohort)
    warnings = (
        *warnings_on(folder.root, plan),
        *size_warnings(plan, data.head_count),
        *(warning for task in plan.all_tasks() for warning in task.review(data)),
    )
    spending = spending_of(folder.root, plan)
    return Preview(plan, len(cohort.people), cohort.minimum_group, [], warnings, spending)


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
    proposed = _plan(own := SiteFolder(Path(folder)), plan)
    if proposed.agreement.atlas.identified:
        # Before the scans are read, since a site with another atlas needs it most.
        table = format_atlas(proposed.agreement.atlas)
        write_atomically(own.pages / f"regions-{proposed.digest[:16]}.tsv", table)
    if out is not None:
        require_new(Path(out))
        require_writable(Path(out))
    cohort = _cohort(own, proposed, progress)
    replies = dry_run(own_site_data(own.membership(), cohort), proposed, progress)
    found = replace(_in_words(own, proposed, cohort), replies=replies)
    page = write_page(own, cohort, found)
    if out is not None:
        write_atomically(Path(out), page.read_bytes(), private=True)
    return replace(found, page=page, data_warnings=tuple(cohort.warnings))


def _require_compared(plan: Plan, code: str | None, *, was_sent: bool) -> None:
    if code is not None:
        require_code(plan, code)
    elif was_sent:
        raise InputError(
            "This plan came over the connection, so nothing shows yet that the others got the "
            "same. Compare its hash and code with them by another route, such as the telephone, "
            "and give --code."
        )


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
    own, who = SiteFolder(Path(folder)), officer(by)
    proposed, policy = _plan(own, plan), read_policy(own)
    if most_epsilon is not None:
        with at("--most-epsilon"):
            check_budget(most_epsilon, None)
            rho_of(most_epsilon, policy.delta)
        policy = policy.model_copy(update={"most_epsilon": most_epsilon})
    was_sent = arrived(own, proposed.digest).exists()
    with _refusals_as_errors():
        for task in proposed.tasks.names():
            require_consent(proposed, task, policy, exact=exact is True)
        _require_compared(proposed, code, was_sent=was_sent)
        require_terms(proposed, policy)
        require_policy(proposed, policy, code_checked=code is not None)
        # A plan that is approved again may only need to finish a run that it has paid for.
        is_new = proposed.agreement.guarantee and proposed.digest not in policy.studies
        if is_new and (reason := past_cap(spending_on(own, proposed, policy))):
            raise InputError(reason)
        cohort = _cohort(own, proposed, progress)
        page = current_page(own, cohort, _in_words(own, proposed, cohort))
        if page is None and (
            by is not None or was_sent or proposed.sealing or proposed.exact_tasks()
        ):
            raise InputError(
                f"{own.pages} has no unaltered page of this plan that still holds: the people, the "
                "policy or the budget may have changed. Run feddose consortium preview, and have "
                "that page signed."
            )
        grant(
            own,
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
    own = SiteFolder(Path(folder))
    own.membership()
    previewed = (path.name for path in own.study("").glob("[0-9a-f]*"))
    held = [digest for digest, state in report_of(own).plans.items() if state != "withdrawn"]
    known = sorted({*held, *previewed})
    chosen = known if study is None else [by_prefix(study, known, "This site")]
    revoke(own, chosen, officer(by))
    return chosen


def verify_log(folder: str | Path) -> LogSummary:
    """Check the audit log's chain, and raise ``InputError`` if it was edited or shortened."""
    own = SiteFolder(Path(folder))
    own.membership()
    return AuditLog(own.audit_log).verify()


def new_log(folder: str | Path, *, by: str) -> Path:
    """Set aside an audit log that fails verification, so that the site answers again.

    Returns the folder that keeps it. The new log begins with its hash, and with ``by``.
    """
    own = SiteFolder(Path(folder))
    own.membership()
    return begin_log(own, officer(by))


def lost_records(folder: str | Path) -> list[str]:
    """What the site must still restore, or have stated, before it answers every plan again."""
    found = []
    for read in ledger_to_spend, read_partners:
        try:
            read(SiteFolder(Path(folder)))
        except (RefusedError, DamagedFileError) as error:
            found.append(str(error))
    return found


def new_ledger(folder: str | Path, *, spent: float, by: str) -> None:
    """Replace a lost ledger by the epsilon ``spent`` over all plans, at the policy's delta.

    The audit log keeps the statement, with ``by``. Private plans must then be approved again.
    """
    own = SiteFolder(Path(folder))
    own.membership()
    restate_ledger(own, spent, officer(by))


def new_company(folder: str | Path, withdrawn: Sequence[str | Path] = (), *, by: str) -> None:
    """Replace a lost record of the sites with which this one was summed.

    It is made from the sealed plans that are approved now, and the files of those ``withdrawn``.
    """
    own = SiteFolder(Path(folder))
    own.membership()
    restate_partners(own, [open_plan(Path(each)) for each in withdrawn], officer(by))


expand_in_calls(globals())
