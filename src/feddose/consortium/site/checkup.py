"""``feddose consortium check``: all that a site needs in order to serve, tried in turn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from feddose.consortium.flare import certificates
from feddose.consortium.flare.route import knock, route_of
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.plan import OUTDATED
from feddose.consortium.site.aggregation import read_keyring
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.holdings import read_site_cohort, require_same_people
from feddose.consortium.site.inspection import require_acceptable
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.records import Company, Ledger, SiteRecords
from feddose.core.errors import InputError
from feddose.core.files import require_writable
from feddose.core.progress import Progress, silent
from feddose.core.wording import counted
from feddose.study.load import load_study

#: How many seconds the site's clock may differ from the server's.
_CLOCK_GAP = 120


@dataclass(frozen=True)
class CheckLine:
    """What one test of the site showed."""

    subject: str
    state: Literal["ok", "warning", "failed", "not tried"]
    detail: str


def check(folder: str | Path, *, progress: Progress = silent) -> list[CheckLine]:
    """Test the site's certificate, route, clock, records and data. It sends nothing of the data."""
    site = SiteFolder.open(folder)
    lines = [_certificate(site), *_route_and_clock(site), _tried("Data", partial(_data, site))]
    lines.append(records := _tried("Records", partial(_records, site)))
    for digest in read_policy(site).studies if records.state == "ok" else ():
        lines.append(_tried(f"Study {digest[:8]}", partial(_study, site, digest, progress)))
    return lines


def _tried(subject: str, test: Callable[[], str]) -> CheckLine:
    try:
        return CheckLine(subject, "ok", test())
    except (InputError, OSError) as error:
        return CheckLine(subject, "failed", str(error))


def _certificate(site: SiteFolder) -> CheckLine:
    def valid() -> str:
        if not site.workspace.is_dir():
            raise InputError("The site has not joined yet. Run feddose consortium join.")
        certificates.require_valid(site)
        return f"Valid until {certificates.read(site.certificate).not_valid_after_utc:%Y-%m-%d}."

    line = _tried("Certificate", valid)
    if line.state == "ok" and (warnings := certificates.expiry_warnings(site)):
        return CheckLine(line.subject, "warning", " ".join(warnings))
    return line


def _route_and_clock(site: SiteFolder) -> list[CheckLine]:
    unknown = CheckLine("Clock", "not tried", "It is compared with the server's.")
    if not site.workspace.is_dir():
        return [CheckLine("Route", "not tried", "The admission names the server."), unknown]
    try:
        ahead = knock(site)
    except InputError as error:
        return [CheckLine("Route", "failed", str(error)), unknown]
    route = CheckLine("Route", "ok", f"The server at {route_of(site)} takes this site's key.")
    if ahead is None:
        return [route, unknown]
    if abs(ahead) <= _CLOCK_GAP:
        return [route, CheckLine("Clock", "ok", f"Within {_CLOCK_GAP} s of the server's.")]
    gap = f"{abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    advice = "Certificates, end dates and the log depend on it: ask IT to turn on NTP."
    return [route, CheckLine("Clock", "failed", f"It is {gap}. {advice}")]


def _records(site: SiteFolder) -> str:
    require_writable(site.root)
    read_policy(site)
    records = SiteRecords(site)
    entries = counted(records.log.verify().entries, "entry", "entries")
    records.read(Ledger)
    records.read(Company)
    return f"The policy reads, and the audit log is whole, with {entries}."


def _data(site: SiteFolder) -> str:
    membership = site.membership()
    study = load_study(
        Path(membership.study), overrides=membership.overrides, need_diagnosis="optional"
    )
    people = {
        each.participant.participant_id
        for each in study.entries
        if each.participant.site == membership.site
    }
    if not people:
        raise InputError(f"{study.path} has nobody of {membership.site}. Run feddose check on it.")
    return f"{study.path} has scans of {counted(len(people), 'person', 'people')}."


def _study(site: SiteFolder, digest: str, progress: Progress) -> str:
    plan = approved_plan(site, digest)
    if plan.is_outdated:
        return f"It {OUTDATED} withdraw purges its features."
    if plan.has_ended():
        return f"It ended on {plan.ends}, and is answered no more. withdraw purges its features."
    policy = read_policy(site)
    approval = policy.studies[digest]
    require_acceptable(plan, policy, exact=approval.exact, code_checked=approval.code_checked)
    read_keyring(site, plan)
    people = read_site_cohort(site.membership(), plan, progress).people
    require_same_people(site, plan, people)
    return f"Its {len(people):,} people are those approved, and their scans read."
