"""The lead's plans: which are sent over the sites' connections, and how each stands there.

The server reads them as plain JSON, since a ``Plan`` would bring the numerical code.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from feddose.consortium.shared.folders import LeadFolder, identity_of
from feddose.consortium.shared.post import LARGEST_PLAN, Report
from feddose.errors import InputError
from feddose.files import write_atomically

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan


@dataclass(frozen=True)
class PlanStatus:
    digest: str
    name: str
    #: How it stands at each of its sites, as that site last reported.
    sites: dict[str, str]


def stored_plan(lead: LeadFolder, digest: str) -> Path:
    return lead.plans / f"{digest}.json"


def _sent(lead: LeadFolder, digest: str) -> Path:
    return lead.plans / f"{digest}.sent"


def _report(lead: LeadFolder, site: str) -> Path:
    return lead.plans / "reports" / f"{identity_of(site)}.json"


def keep(lead: LeadFolder, plan: "Plan", *, send: bool) -> None:
    """As the bytes that its hash is of, so that a site can name it without reading it."""
    content = plan.model_dump_json().encode()
    if send and len(content) > LARGEST_PLAN:
        raise InputError(f"The plan is over {LARGEST_PLAN:,} bytes. Shorten the regions' names.")
    write_atomically(stored_plan(lead, plan.digest), content)
    if send:
        write_atomically(_sent(lead, plan.digest), b"")


def digests(lead: LeadFolder) -> list[str]:
    """Oldest first."""
    return [
        path.stem for path in sorted(lead.plans.glob("*.json"), key=lambda p: p.stat().st_mtime)
    ]


def _whole(lead: LeadFolder, digest: str) -> bytes:
    """Empty if it is damaged. A site would file it under another hash, and be sent it for ever."""
    content = stored_plan(lead, digest).read_bytes()
    return content if hashlib.sha256(content).hexdigest() == digest else b""


def _name_and_sites(lead: LeadFolder, digest: str) -> tuple[str, list[str]]:
    try:
        plan = json.loads(_whole(lead, digest))
        return plan["name"], plan["sites"]
    except (OSError, ValueError, LookupError, TypeError):
        return "(damaged: propose it again)", []


class Outbox:
    """In the server's process, which each site asks every few seconds."""

    def __init__(self, lead: LeadFolder) -> None:
        self._lead = lead
        self._reports: dict[str, Report] = {}
        self._sites: dict[str, list[str]] = {}

    def next_plan(self, site: str, report: Report) -> bytes | None:
        """Note a site's report, and give a plan for it that it lacks."""
        if report != self._reports.get(site):
            write_atomically(_report(self._lead, site), report.model_dump_json(), durable=False)
            self._reports[site] = report
        for digest in digests(self._lead) if report.has_room else ():
            if digest not in report.plans and _sent(self._lead, digest).exists():
                if not self._sites.get(digest):
                    self._sites[digest] = _name_and_sites(self._lead, digest)[1]
                if site in self._sites[digest] and (content := _whole(self._lead, digest)):
                    return content
        return None


def _standing(lead: LeadFolder, digest: str, site: str) -> str:
    with suppress(OSError, ValueError):
        report = Report.model_validate_json(_report(lead, site).read_bytes())
        if digest in report.plans:
            return report.plans[digest]
        if not _sent(lead, digest).exists():
            return "not approved"
        return "not arrived" if report.has_room else "not arrived, as its inbox is full"
    return "not heard from"


def plan_statuses(lead: LeadFolder) -> list[PlanStatus]:
    described = ((digest, *_name_and_sites(lead, digest)) for digest in digests(lead))
    return [
        PlanStatus(digest, name, {site: _standing(lead, digest, site) for site in sites})
        for digest, name, sites in described
    ]
