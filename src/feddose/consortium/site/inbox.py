"""Plans that came over the connection, and wait for the officer. Arriving approves nothing.

What arrives is stored unread, so the service parses no plan and opens none of the site's data.
"""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.outbox import LARGEST_PLAN, Report, State
from feddose.consortium.site.audit import AuditLog, LogEntry, Parcel
from feddose.consortium.site.policy import read_policy
from feddose.core.files import write_atomically

RECEIVED = "received, to wait for the officer"


def arrived(folder: SiteFolder, digest: str) -> Path:
    return folder.inbox / f"{digest}.json"


def _withdrawn(folder: SiteFolder, digest: str) -> Path:
    return folder.inbox / f"{digest}.withdrawn"


def is_whole(path: Path) -> bool:
    """Whether a plan that arrived still has the hash that is its name."""
    return path.is_file() and Parcel.of("Plan", path.read_bytes()).sha256 == path.stem


def report_of(folder: SiteFolder) -> Report:
    """A damaged plan is left out, so that the lead's server sends it again."""
    plans: dict[str, State] = {
        path.stem: "withdrawn" if _withdrawn(folder, path.stem).exists() else "waiting"
        for path in sorted(folder.inbox.glob("[0-9a-f]" * 64 + ".json"))
        if is_whole(path)
    }
    for digest in read_policy(folder).studies:
        plans[digest] = "halted" if folder.halt(digest).exists() else "approved"
    return Report(plans=plans)


def receive(folder: SiteFolder, content: bytes) -> str | None:
    """The hash under which it now waits, unless it is known, too large, or one too many."""
    parcel = Parcel.of("Plan", content)
    with FileLock(folder.lock):
        report = report_of(folder)
        if parcel.sha256 in report.plans or not report.has_room or parcel.size > LARGEST_PLAN:
            return None
        entry = LogEntry(study=parcel.sha256, request=parcel, outcome=RECEIVED)
        AuditLog(folder.audit_log).append(entry)
        write_atomically(arrived(folder, parcel.sha256), content, private=True)
    return parcel.sha256


def note_withdrawn(folder: SiteFolder, digest: str) -> None:
    """The plan stays, so that it is not delivered again and can still be approved."""
    if arrived(folder, digest).exists():
        with suppress(OSError):
            _withdrawn(folder, digest).touch()
