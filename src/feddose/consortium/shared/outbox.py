"""Plans that travel over the sites' connections: which the lead sends, and what a site reports.

The server reads them as plain JSON, since a ``Plan`` would bring the numerical code.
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

from feddose.consortium.shared.folders import LeadFolder, identity_of
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.message import Message
from feddose.core.wording import quote
from feddose.study.limits import SETTINGS_BYTES

LARGEST_PLAN = SETTINGS_BYTES
#: Only the site's officer makes room for more, so a lead cannot fill its disk or its log.
MOST_WAITING = 20
_SHORTEST_PREFIX = 8

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
#: ``withdrawn`` also stands for a plan that was declined.
State: TypeAlias = Literal["waiting", "approved", "halted", "withdrawn"]


class Report(Message):
    """All that a site says when it asks for new plans. It follows from its officer's acts, and
    from a halt that the lead has heard of already."""

    plans: Annotated[dict[Digest, State], Field(max_length=10_000)] = {}  # noqa: RUF012

    @property
    def has_room(self) -> bool:
        return list(self.plans.values()).count("waiting") < MOST_WAITING


def is_hash(text: object) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]+", str(text)) is not None


def by_prefix(start: str, digests: Collection[str], holder: str) -> str:
    """The one hash that begins so."""
    found = [digest for digest in digests if digest.startswith(start.lower())]
    if len(found) != 1 or len(start) < _SHORTEST_PREFIX:
        listed = ", ".join(digest[:16] for digest in sorted(digests)) or "none"
        raise InputError(
            f"{quote(start)} is not the first {_SHORTEST_PREFIX} or more characters of one plan's "
            f"hash. {holder} has: {listed}."
        )
    return found[0]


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
    content = plan.stored_json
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
