"""How far a site's ledger and ``company`` have come, so that a lost or older one is noticed.

It is a second witness beside the audit log, which may be lost together with them.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.plan import Plan, open_plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.policy import read_policy
from feddose.core.errors import DamagedFileError, InputError


class Watermarks(Record):
    checksummed = True
    #: The ledger's total in rho, or ``None`` at a site that has no ledger yet.
    spent: float | None
    #: How many sets of sites ``company`` holds.
    sets_of_sites: int
    #: The audit log was lost before this file was made, so a missing ledger proves nothing.
    history_lost: bool


def _path(folder: SiteFolder) -> Path:
    return folder.root / "watermarks.json"


def sealed_plans(folder: SiteFolder) -> Iterator[Plan]:
    """Those that are approved now, and still open."""
    for digest in read_policy(folder).studies:
        with suppress(InputError):
            if (plan := open_plan(folder.plan(digest))).sealing:
                yield plan


def _from_other_records(folder: SiteFolder) -> Watermarks:
    private = any(each.most_rho is not None for each in read_policy(folder).studies.values())
    return Watermarks(
        spent=0 if private else None,
        sets_of_sites=len({frozenset(plan.sites) for plan in sealed_plans(folder)}),
        history_lost=folder.study("").exists() and not AuditLog(folder.audit_log).is_complete(),
    )


def read_watermarks(folder: SiteFolder) -> Watermarks:
    """A folder that has none gets them here, before a withdrawal can erase what they rest on."""
    if not (path := _path(folder)).exists():
        _from_other_records(folder).write(path)
    try:
        return read_record(path, Watermarks, "a site's watermarks")
    except InputError:
        raise DamagedFileError(
            f"{path} is damaged. Delete it, and it is made again from the site's other records."
        ) from None


def note_watermarks(folder: SiteFolder, **reached: float) -> None:
    """Call it after the record is on disk, so that a crash never leaves a mark ahead of it."""
    read_watermarks(folder).model_copy(update=reached).write(_path(folder))
