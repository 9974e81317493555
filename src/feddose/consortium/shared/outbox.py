"""Plans that travel over the sites' connections: which the lead sends, and what a site reports.

Here a plan is bytes or plain JSON, since a ``Plan`` would bring the numerical code into the server.
"""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field

from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.membership import identity_of
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.options import Table
from feddose.core.paths import StrPath, user_path
from feddose.core.wording import quote
from feddose.study.limits import SETTINGS_BYTES

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

#: In bytes.
LARGEST_PLAN = SETTINGS_BYTES
#: Only the site's officer makes room for more, so a lead cannot fill its disk or its log.
MOST_WAITING = 20
_SHORTEST_PREFIX = 8

_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
#: ``withdrawn`` also stands for a plan that was declined.
PlanState: TypeAlias = Literal["waiting", "approved", "halted", "withdrawn"]


class SiteReport(Table):
    """All that a site says when it asks for new plans: the state of each plan that it has.

    It follows from its officer's acts, and from a halt that the lead has heard of already.
    """

    plans: dict[_Digest, PlanState] = Field(default_factory=dict, max_length=10_000)

    @property
    def has_room(self) -> bool:
        return list(self.plans.values()).count("waiting") < MOST_WAITING


def intact_plan(path: Path) -> bytes:
    """Read a plan that is filed under its hash. It is empty if it is damaged or missing."""
    content = path.read_bytes() if path.is_file() else b""
    return content if hashlib.sha256(content).hexdigest() == path.stem else b""


def names_a_hash(plan: StrPath) -> bool:
    """Whether a user means the start of a plan's hash by this, and not a file."""
    return re.fullmatch(r"[0-9a-fA-F]+", str(plan)) is not None and not user_path(plan).exists()


def by_prefix(start: str, digests: Collection[str], holder: str) -> str:
    """Return the one hash that begins with ``start``. ``holder`` says who has the plans."""
    matches = [digest for digest in digests if digest.startswith(start.lower())]
    if len(matches) != 1 or len(start) < _SHORTEST_PREFIX:
        listed = ", ".join(digest[:16] for digest in sorted(digests)) or "none"
        raise InputError(
            f"{quote(start)} is not the first {_SHORTEST_PREFIX} or more characters of one plan's "
            f"hash. {holder} has: {listed}."
        )
    return matches[0]


def _sending_mark(lead: LeadFolder, digest: str) -> Path:
    return lead.plan(digest).with_suffix(".sent")


def _last_report(lead: LeadFolder, site: str) -> Path:
    return lead.plans / "reports" / f"{identity_of(site)}.json"


def store_plan(lead: LeadFolder, plan: "Plan", *, send: bool) -> None:
    """File a plan as the bytes that its hash is of, so that a site can name it unread."""
    if send and len(plan.stored_json) > LARGEST_PLAN:
        raise InputError(f"The plan is over {LARGEST_PLAN:,} bytes. Shorten the regions' names.")
    write_atomically(lead.plan(plan.digest), plan.stored_json)
    if send:
        write_atomically(_sending_mark(lead, plan.digest), b"")


def proposed_digests(lead: LeadFolder) -> list[str]:
    """List the hashes of the lead's plans, oldest first."""
    paths = sorted(lead.plans.glob("*.json"), key=lambda path: path.stat().st_mtime)
    return [path.stem for path in paths]


def _name_and_sites(lead: LeadFolder, digest: str) -> tuple[str, list[str]]:
    try:
        plan = json.loads(intact_plan(lead.plan(digest)))
        return plan["name"], plan["sites"]
    except (OSError, ValueError, LookupError, TypeError):
        return "(damaged: propose it again)", []


class Outbox:
    """The plans to send, in the server's process, which each site asks every few seconds."""

    def __init__(self, lead: LeadFolder) -> None:
        self._lead = lead
        self._reports: dict[str, SiteReport] = {}
        self._sites_of_plan: dict[str, list[str]] = {}

    def next_plan(self, site: str, report: SiteReport) -> bytes | None:
        """Note a site's report, and return a plan for it that it lacks, if there is one."""
        lead = self._lead
        if report != self._reports.get(site):
            write_atomically(_last_report(lead, site), report.model_dump_json(), durable=False)
            self._reports[site] = report
        for digest in proposed_digests(lead) if report.has_room else ():
            if digest in report.plans or not _sending_mark(lead, digest).exists():
                continue
            if not self._sites_of_plan.get(digest):
                self._sites_of_plan[digest] = _name_and_sites(lead, digest)[1]
            # A site would file a damaged plan under another hash, and be sent it for ever.
            if site in self._sites_of_plan[digest] and (content := intact_plan(lead.plan(digest))):
                return content
        return None


@dataclass(frozen=True)
class PlanStatus:
    """One of the lead's plans, as ``status`` shows it."""

    digest: str
    name: str
    #: How it stands at each of its sites, as that site last reported.
    sites: dict[str, str]


def plan_statuses(lead: LeadFolder) -> list[PlanStatus]:
    described = ((digest, *_name_and_sites(lead, digest)) for digest in proposed_digests(lead))
    return [
        PlanStatus(digest, name, {site: _state_at(lead, digest, site) for site in sites})
        for digest, name, sites in described
    ]


def _state_at(lead: LeadFolder, digest: str, site: str) -> str:
    with suppress(OSError, ValueError):
        report = SiteReport.model_validate_json(_last_report(lead, site).read_bytes())
        if digest in report.plans:
            return report.plans[digest]
        if not _sending_mark(lead, digest).exists():
            return "not approved"
        return "not arrived" if report.has_room else "not arrived, as its inbox is full"
    return "not heard from"
