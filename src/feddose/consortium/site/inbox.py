"""Plans that came over the connection, and wait for the officer. Arriving approves nothing.

What arrives is stored unread, so the service parses no plan and opens none of the site's data.
"""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.outbox import LARGEST_PLAN, PlanState, SiteReport, intact_plan
from feddose.consortium.site.audit import AuditLog, LogEntry, Parcel
from feddose.consortium.site.policy import read_policy
from feddose.core.files import write_atomically


def inbox_path(folder: SiteFolder, digest: str) -> Path:
    return folder.inbox / f"{digest}.json"


def _withdrawal_mark(folder: SiteFolder, digest: str) -> Path:
    return folder.inbox / f"{digest}.withdrawn"


def report_of(folder: SiteFolder) -> SiteReport:
    """Give the state of each plan. A damaged one is left out, so that the server sends it again."""
    states: dict[str, PlanState] = {
        path.stem: "withdrawn" if _withdrawal_mark(folder, path.stem).exists() else "waiting"
        for path in sorted(folder.inbox.glob("*.json"))
        if intact_plan(path)
    }
    for digest in read_policy(folder).studies:
        states[digest] = "halted" if folder.halt(digest).exists() else "approved"
    return SiteReport(plans=states)


def receive(folder: SiteFolder, content: bytes) -> str | None:
    """Store a plan and return its hash, unless it is known, too large, or one too many."""
    parcel = Parcel.of("Plan", content)
    with FileLock(folder.lock):
        report = report_of(folder)
        if parcel.sha256 in report.plans or not report.has_room:
            return None
        if not 0 < parcel.size <= LARGEST_PLAN:
            return None
        outcome = "received, to wait for the officer"
        entry = LogEntry(event="received", study=parcel.sha256, request=parcel, outcome=outcome)
        AuditLog(folder.audit_log).append(entry)
        write_atomically(inbox_path(folder, parcel.sha256), content, private=True)
    return parcel.sha256


def note_withdrawn(folder: SiteFolder, digest: str) -> None:
    """Mark a plan as withdrawn. It stays, so that it is not sent again and can be approved."""
    if inbox_path(folder, digest).exists():
        with suppress(OSError):
            _withdrawal_mark(folder, digest).touch()
