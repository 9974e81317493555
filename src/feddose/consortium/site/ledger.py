"""What a site's people have paid in privacy, over all runs and plans. ``withdraw`` leaves it."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import Field, ValidationError

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.records import Record
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.watermarks import note_watermarks, read_watermarks
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import read_checked, write_checked
from feddose.core.message import Message
from feddose.core.options import Table
from feddose.core.wording import in_a_command
from feddose.federation.summing import Summand
from feddose.learning.private.requests import PrivateRequest

#: Ends the audit log's line on approving a private plan, which shows that a ledger must exist.
OPENED = "with a ledger"
#: Shares that add up to a budget may pass it by their rounding, which ``rho_of`` leaves room for.
ROUNDING = 1 + 1e-9


class Charge(Table):
    study: str
    run: str
    rho: float
    #: The fold that was held out of this sum, of how many, and in which repeat.
    repeat: int = 0
    folds: int = 0
    fold: int = 0


def cost(charges: Iterable[Charge]) -> float:
    """The most rho that any one person has paid: each is spared one fold of each repeat."""
    by_fold: dict[tuple[str, int, int], list[float]] = {}
    for each in (charges := list(charges)):
        if each.folds:
            paid = by_fold.setdefault((each.study, each.repeat, each.folds), [0] * each.folds)
            paid[each.fold] += each.rho
    return math.fsum(each.rho for each in charges) - math.fsum(map(min, by_fold.values()))


class Ledger(Record):
    #: In order, by the SHA-256 of the reply. So the same bytes again are free, and no others.
    charges: dict[str, Charge] = Field(default_factory=dict)

    def spent(self, study: str | None = None) -> float:
        return cost(each for each in self.charges.values() if study in (None, each.study))

    def with_charge(self, reply: str, charge: Charge) -> "Ledger":
        return Ledger(charges=self.charges | {reply: charge})


def ledger_path(folder: SiteFolder) -> Path:
    return folder.root / "ledger"


def _names(kind: type[Message]) -> Iterator[str]:
    for each in kind.__subclasses__():
        yield from (each.wire_name, *_names(each))


def noisy_replies(folder: SiteFolder) -> set[str]:
    """The SHA-256 of each reply that the audit log shows to have cost something."""
    replies = AuditLog(folder.audit_log).answers_to(set(_names(PrivateRequest)))
    return {each.sha256 for each in replies if each.type == Summand.wire_name}


def _lost(folder: SiteFolder, how: str) -> RefusedError:
    return RefusedError(
        "ledger",
        f"{ledger_path(folder)} {how}. Restore its latest copy from a backup, or state all that "
        f"the site spent: feddose consortium new-ledger {in_a_command(folder.root)} --spent "
        "EPSILON --by NAME.",
    )


def stored_ledger(folder: SiteFolder) -> Ledger:
    """The file as it is, though it may be an older copy."""
    path = ledger_path(folder)
    try:
        ledger = Ledger.model_validate_json(read_checked(path))
    except ValidationError:
        ledger = None
    # Its checksum holds, so what does not fit is no damage.
    if ledger is None or ledger.format_version != Ledger.latest_version:
        raise InputError(f"{path} is from a later release. Upgrade FedDOSE.")
    return ledger


def read_ledger(folder: SiteFolder) -> Ledger:
    """Refuses a ledger that shows less than the site's other records do."""
    reached, log = read_watermarks(folder).spent, AuditLog(folder.audit_log)
    if not (ledger_path(folder).exists() or reached is not None or log.mentions(f'{OPENED}"')):
        return Ledger()
    try:
        ledger = stored_ledger(folder)
    except DamagedFileError:
        raise _lost(folder, "is damaged or missing") from None
    except InputError as error:
        raise RefusedError("ledger", str(error)) from None
    if ledger.spent() * ROUNDING < (reached or 0) or noisy_replies(folder) - ledger.charges.keys():
        raise _lost(folder, "is an older copy, which lacks what was spent since")
    return ledger


def ledger_to_spend(folder: SiteFolder) -> Ledger:
    """As ``read_ledger``, and empty only if the site can show that it has never spent."""
    if not ledger_path(folder).exists() and read_watermarks(folder).history_lost:
        raise _lost(folder, "is missing, and a lost audit log cannot show that there never was one")
    return read_ledger(folder)


def write_ledger(folder: SiteFolder, ledger: Ledger) -> None:
    write_checked(ledger_path(folder), ledger.model_dump_json().encode())
    note_watermarks(folder, spent=ledger.spent())
