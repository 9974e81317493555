"""``feddose consortium check``: all that a site needs in order to serve, tried in turn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from feddose.consortium.flare import certificates
from feddose.consortium.flare.route import knock, route_of
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.plan import OUTDATED
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.holdings import read_own_cohort, require_same_people
from feddose.consortium.site.inspection import require_consent, require_terms
from feddose.consortium.site.ledger import read_ledger
from feddose.consortium.site.partners import read_partners
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.seal import Seal, require_policy
from feddose.core.errors import InputError
from feddose.core.files import require_writable
from feddose.core.progress import Progress, silent
from feddose.core.wording import counted
from feddose.study.load import load_study

#: In seconds.
_CLOCK_GAP = 120


@dataclass(frozen=True)
class CheckLine:
    subject: str
    state: Literal["ok", "warning", "failed", "not tried"]
    detail: str


def _tried(subject: str, test: Callable[[], str]) -> CheckLine:
    try:
        return CheckLine(subject, "ok", test())
    except (InputError, RefusedError, OSError) as error:
        return CheckLine(subject, "failed", str(error))


def _certificate(own: SiteFolder) -> CheckLine:
    def valid() -> str:
        if not own.workspace.is_dir():
            raise InputError("The site has not joined yet. Run feddose consortium join.")
        certificates.require_valid(own)
        return f"Valid until {certificates.read(own.certificate).not_valid_after_utc:%Y-%m-%d}."

    found = _tried("Certificate", valid)
    if found.state == "ok" and (warnings := certificates.expiry_warnings(own)):
        return CheckLine(found.subject, "warning", " ".join(warnings))
    return found


def _route_and_clock(own: SiteFolder) -> list[CheckLine]:
    unknown = CheckLine("Clock", "not tried", "It is compared with the server's.")
    if not own.workspace.is_dir():
        return [CheckLine("Route", "not tried", "The admission names the server."), unknown]
    try:
        ahead = knock(own)
    except InputError as error:
        return [CheckLine("Route", "failed", str(error)), unknown]
    route = CheckLine("Route", "ok", f"The server at {route_of(own)} takes this site's key.")
    if ahead is None:
        return [route, unknown]
    if abs(ahead) <= _CLOCK_GAP:
        return [route, CheckLine("Clock", "ok", f"Within {_CLOCK_GAP} s of the server's.")]
    gap = f"{abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    advice = "Certificates, end dates and the log depend on it: ask IT to turn on NTP."
    return [route, CheckLine("Clock", "failed", f"It is {gap}. {advice}")]


def _records(own: SiteFolder) -> str:
    require_writable(own.root)
    read_policy(own)
    entries = counted(AuditLog(own.audit_log).verify().entries, "entry", "entries")
    read_ledger(own)
    read_partners(own)
    return f"The policy reads, and the audit log is whole, with {entries}."


def _data(own: SiteFolder) -> str:
    membership = own.membership()
    study = load_study(Path(membership.study), overrides=membership.overrides)
    people = {
        each.participant.participant_id
        for each in study.entries
        if each.participant.site == membership.site
    }
    if not people:
        raise InputError(f"{study.path} has nobody of {membership.site}. Run feddose check on it.")
    return f"{study.path} has scans of {counted(len(people), 'person', 'people')}."


def _study(own: SiteFolder, digest: str, progress: Progress) -> str:
    plan = approved_plan(own, digest)
    if plan.is_outdated:
        return f"It {OUTDATED} withdraw purges its features."
    if plan.has_ended():
        return f"It ended on {plan.ends}, and is answered no more. withdraw purges its features."
    policy = read_policy(own)
    approval = policy.studies[digest]
    for task in plan.tasks.names():
        require_consent(plan, task, policy, exact=approval.exact)
    require_terms(plan, policy)
    require_policy(plan, policy, code_checked=approval.code_checked)
    Seal(own, plan)
    people = read_own_cohort(own.membership(), plan, progress).people
    require_same_people(own, plan, people)
    return f"Its {len(people):,} people are those approved, and their scans read."


def check(folder: str | Path, *, progress: Progress = silent) -> list[CheckLine]:
    """Test the site's certificate, route, clock, records and data. It sends nothing of the data."""
    own = SiteFolder(Path(folder))
    own.membership()
    found = [_certificate(own), *_route_and_clock(own), _tried("Data", partial(_data, own))]
    found.append(records := _tried("Records", partial(_records, own)))
    for digest in read_policy(own).studies if records.state == "ok" else ():
        found.append(_tried(f"Study {digest[:8]}", partial(_study, own, digest, progress)))
    return found
