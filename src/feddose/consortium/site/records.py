"""The records that a site must not lose, since they outlast plans and withdrawals.

The *ledger* holds what the site's people have paid in privacy, and the *company* with which sites
they have been summed. Each only grows, and two witnesses tell a lost or older copy from an empty
one: the audit log, and the *watermarks*, which say how far each had come. A record that is lost
stops the site until it is restored, or an officer states what it held.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, TypeAlias, TypeVar

from filelock import FileLock
from pydantic import Field, ValidationError

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Reason, RefusedError
from feddose.consortium.shared.plan import Plan, open_plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.audit import AuditLog, History, LogEntry, Parcel, RecordName
from feddose.consortium.site.policy import read_policy
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import read_checked, write_atomically, write_checked
from feddose.core.message import Message
from feddose.core.options import Table
from feddose.core.wording import in_a_command
from feddose.federation.noise import epsilon_of, rho_of
from feddose.federation.private import PrivateRequest
from feddose.federation.summing import Summand

#: Shares that add up to a budget may pass it by this factor, which ``rho_of`` leaves room for.
ROUNDING = 1 + 1e-9
#: Epsilons are shown to three digits, so one that is copied may be too low by this factor.
_SHOWN_ROUNDING = 1.005

_SetsOfSites: TypeAlias = tuple[tuple[str, ...], ...]


class LostRecordError(RefusedError):
    """A record is damaged, missing or an older copy."""


class Watermarks(Record):
    """How far each record has come. They may survive where a record and the log are both lost."""

    checksummed = True
    #: The ledger's total in rho, or ``None`` at a site that has no ledger yet.
    spent: float | None
    #: How many sets of sites the company holds.
    sets_of_sites: int
    #: Whether the log was lost before this file was made, so that a missing ledger proves nothing.
    history_lost: bool


class GuardedRecord(Record):
    """A record that only grows."""

    #: The name of its file, and its name in the audit log.
    name: ClassVar[RecordName]
    #: Its field in the watermarks, and that field's value at a site that has no such record yet.
    watermark: ClassVar[str]
    unmarked: ClassVar[float | None]
    #: What the lead is told if it is lost, and what the officer can do without a backup.
    refusal: ClassVar[Reason]
    remedy: ClassVar[str]

    @abstractmethod
    def extent(self) -> float:
        """Say how far the record has come."""

    def covers(self, history: History) -> bool:
        """Whether it holds all that the audit log shows that it should."""
        return True


_Guarded = TypeVar("_Guarded", bound=GuardedRecord)


class Charge(Table):
    """What one noisy reply cost each person in it, in rho of zCDP."""

    #: The plan's hash.
    study: str
    run: str
    rho: float
    #: The fold that was held out of this sum, of how many, and in which repeat.
    repeat: int = 0
    folds: int = 0
    fold: int = 0


def cost(charges: Iterable[Charge]) -> float:
    """Return the most rho that any one person has paid. Each is spared one fold of each repeat."""
    by_fold: dict[tuple[str, int, int], list[float]] = {}
    for each in (charges := list(charges)):
        if each.folds:
            paid = by_fold.setdefault((each.study, each.repeat, each.folds), [0] * each.folds)
            paid[each.fold] += each.rho
    return math.fsum(each.rho for each in charges) - math.fsum(map(min, by_fold.values()))


class Ledger(GuardedRecord):
    """What a site's people have paid in privacy, over all runs and plans."""

    name = "ledger"
    watermark = "spent"
    unmarked = None
    refusal = "ledger"
    remedy = (
        "state all that the site spent: feddose consortium new-ledger {folder} --spent EPSILON "
        "--by NAME"
    )
    #: In order, by the SHA-256 of the reply. So the same bytes again are free, and no others.
    charges: dict[str, Charge] = Field(default_factory=dict)

    def spent(self, study: str | None = None) -> float:
        """Return the cost in rho of the plan with this hash, or of all plans."""
        return cost(each for each in self.charges.values() if study in (None, each.study))

    def with_charge(self, reply: str, charge: Charge) -> "Ledger":
        return Ledger(charges=self.charges | {reply: charge})

    def extent(self) -> float:
        return self.spent()

    def covers(self, history: History) -> bool:
        return _noisy_replies(history) <= self.charges.keys()


def _noisy_replies(history: History) -> set[str]:
    """Return the SHA-256 of each reply that the audit log shows to have cost something."""
    kinds = ((request, Summand.wire_name) for request in _wire_names(PrivateRequest))
    return {digest for kind in kinds for digest in history.replies.get(kind, ())}


def _wire_names(base: type[Message]) -> Iterator[str]:
    for kind in base.__subclasses__():
        yield from (kind.wire_name, *_wire_names(kind))


class Company(GuardedRecord):
    """The sites with which this one has been summed. The lead keeps those totals for good."""

    name = "company"
    watermark = "sets_of_sites"
    unmarked = 0
    refusal = "records"
    remedy = "run feddose consortium new-company {folder} --by NAME"
    #: The sets of sites of the sealed plans that were approved, and of the sums that were answered.
    approved: _SetsOfSites = ()
    answered: _SetsOfSites = ()
    #: By a plan's hash, the other sites that have proved that they approved it.
    consents: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    def extent(self) -> int:
        return len(self.approved) + len(self.answered)

    def exposed_without_consent(self, digest: str, left_out: Collection[str]) -> set[str]:
        """Name the sites left out of a sum that were in an earlier one, and have not agreed."""
        summed_before = {site for sites in self.answered for site in sites}
        return set(left_out) & summed_before - set(self.consents.get(digest, ()))

    def exposed_by(self, plan: Plan) -> list[tuple[str, ...]]:
        """List the groups of sites whose sums this plan's totals, less earlier ones, would show."""
        groups = {tuple(plan.exposed_by(sites)) for sites in (*self.approved, *self.answered)}
        return sorted(filter(None, groups))


def _distinct_sets(sets: Iterable[Collection[str]]) -> _SetsOfSites:
    return tuple(sorted({tuple(sorted(sites)) for sites in sets}))


class SiteRecords:
    """The one way to a site's ledger, company and audit log. Hold the site's lock to write."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder = folder
        self.log = AuditLog(folder.audit_log)

    def path(self, kind: type[GuardedRecord]) -> Path:
        return self._folder.root / kind.name

    def read(self, kind: type[_Guarded]) -> _Guarded:
        """Read a record, and raise ``LostRecordError`` if it shows less than its witnesses do."""
        mark, history = getattr(self.watermarks(), kind.watermark), self.log.history()
        if not (self.path(kind).exists() or mark != kind.unmarked or kind.name in history.records):
            return kind()
        if (record := self._stored(kind)) is None:
            raise self._lost(kind, "is damaged or missing")
        if record.extent() * ROUNDING < (mark or 0) or not record.covers(history):
            raise self._lost(kind, "is an older copy, which lacks what was added since")
        return record

    def ledger_to_spend(self) -> Ledger:
        """Read the ledger, which is empty only if the site can show that it has never spent."""
        if not self.path(Ledger).exists() and self.watermarks().history_lost:
            raise self._lost(
                Ledger, "is missing, and a lost audit log cannot show that there never was one"
            )
        return self.read(Ledger)

    def write(self, record: GuardedRecord) -> None:
        # In this order, a crash never leaves a watermark ahead of its record.
        write_checked(self.path(type(record)), record.model_dump_json().encode())
        raised = self.watermarks().model_copy(update={record.watermark: record.extent()})
        raised.write(self._watermarks_path)

    def _stored(self, kind: type[_Guarded]) -> _Guarded | None:
        """Read the file, though it may be an older copy. It is ``None`` if damaged or missing."""
        try:
            content = read_checked(self.path(kind))
        except DamagedFileError:
            return None
        with suppress(ValidationError):
            record = kind.model_validate_json(content)
            if record.format_version == kind.latest_version:
                return record
        # Its checksum holds, so what does not fit is no damage.
        later = f"{self.path(kind)} is from a later release. Upgrade FedDOSE."
        raise RefusedError(kind.refusal, later)

    def _lost(self, kind: type[GuardedRecord], how: str) -> LostRecordError:
        remedy = kind.remedy.format(folder=in_a_command(self._folder.root))
        return LostRecordError(
            kind.refusal,
            f"{self.path(kind)} {how}. Restore its latest copy from a backup, or {remedy}.",
        )

    # What the company notes.

    def note_approved(self, plan: Plan) -> None:
        company = self.read(Company)
        if plan.sealing:
            self._update(company, approved=_distinct_sets([*company.approved, plan.sites]))

    def note_answered(self, sites: Collection[str]) -> None:
        company = self.read(Company)
        self._update(company, answered=_distinct_sets([*company.answered, sites]))

    def note_consents(self, digest: str, sites: Collection[str]) -> None:
        company = self.read(Company)
        consenting = tuple(sorted({*company.consents.get(digest, ()), *sites}))
        self._update(company, consents=company.consents | {digest: consenting})

    def _update(self, company: Company, **changes: object) -> None:
        if (updated := company.model_copy(update=changes)) != company:
            self.write(updated)

    # The watermarks.

    @property
    def _watermarks_path(self) -> Path:
        return self._folder.root / "watermarks.json"

    def watermarks(self) -> Watermarks:
        """Read the watermarks. A folder that has none gets them, from its approvals and its log."""
        if not (path := self._watermarks_path).exists():
            approvals = read_policy(self._folder).studies.values()
            Watermarks(
                spent=0 if any(each.most_rho is not None for each in approvals) else None,
                sets_of_sites=len(_distinct_sets(plan.sites for plan in self._sealed_plans())),
                history_lost=self._folder.studies.exists() and not self._log_is_complete(),
            ).write(path)
        try:
            return read_record(path, Watermarks, "a site's watermarks")
        except InputError:
            raise DamagedFileError(
                f"{path} is damaged. Delete it, and it is made again from the site's other records."
            ) from None

    def _log_is_complete(self) -> bool:
        """Whether the log is whole, and goes back to the site's first day."""
        return self.log.is_whole() and "began_log" not in self.log.history().events

    def _sealed_plans(self) -> Iterator[Plan]:
        """Yield the sealed plans that are approved now, and still open."""
        for digest in read_policy(self._folder).studies:
            with suppress(InputError):
                if (plan := open_plan(self._folder.plan(digest))).sealing:
                    yield plan

    # An officer's acts, where no backup can restore what is lost.

    def losses(self) -> list[str]:
        """Say what the site must still restore, or state, before it answers every plan again."""
        messages = []
        for read in self.ledger_to_spend, lambda: self.read(Company):
            try:
                read()
            except (RefusedError, DamagedFileError) as error:
                messages.append(str(error))
        return messages

    def begin_log(self, by: str) -> Path:
        """Set aside a log that fails verification, and return the folder that keeps it."""
        with FileLock(self._folder.lock):
            if self.log.is_whole():
                raise InputError(
                    f"{self._folder.audit_log} is whole, so it goes on. Nothing was changed."
                )
            self.watermarks()
            existing = [kind.name for kind in (Ledger, Company) if self.path(kind).exists()]
            return self.log.set_aside(by, read_policy(self._folder).studies, existing)

    def restate_ledger(self, epsilon: float, by: str) -> None:
        """Replace a lost ledger by the ``epsilon`` spent over all plans, at the policy's delta."""
        with FileLock(self._folder.lock):
            with suppress(LostRecordError):
                self.ledger_to_spend()
                raise self._not_lost(Ledger)
            policy = read_policy(self._folder)
            rho = self._stated_rho(epsilon, policy.delta)
            statement = f"stated epsilon {epsilon:g} as spent, at delta {policy.delta:g}"
            self._log_statement(Ledger, statement, by)
            # The statement does not say which plans had run, so each must be approved again.
            unpaid = {
                digest: approval.model_copy(update={"most_rho": 0})
                for digest, approval in policy.studies.items()
                if approval.most_rho
            }
            policy.with_approvals(policy.studies | unpaid).write(self._folder.policy)
            covered = Charge(study="", run="", rho=0)
            ledger = Ledger(charges=dict.fromkeys(_noisy_replies(self.log.history()), covered))
            self.write(ledger.with_charge("stated", Charge(study="", run="", rho=rho)))

    def _stated_rho(self, epsilon: float, delta: float) -> float:
        """Convert an officer's epsilon, and refuse one below what the surviving records show."""
        if isinstance(epsilon, bool) or not 0 <= epsilon < math.inf:
            raise InputError(f"--spent is {epsilon!r}. Give an epsilon of 0 or more, such as 3.")
        known_rho = max(self.watermarks().spent or 0, (self._stored(Ledger) or Ledger()).spent())
        if epsilon * _SHOWN_ROUNDING < (least := epsilon_of(known_rho, delta)):
            raise InputError(
                f"The site's records show that it has spent epsilon {least:.3g} or more, at delta "
                f"{delta:g}. Give --spent at least that."
            )
        if not epsilon and _noisy_replies(self.log.history()):
            raise InputError(
                f"{self._folder.audit_log} shows private replies, so --spent must be over 0."
            )
        return max(rho_of(epsilon, delta), known_rho) if epsilon else 0

    def restate_company(self, withdrawn: Sequence[Plan], by: str) -> None:
        """Rebuild a lost company from the sealed plans that are approved, and the ``withdrawn``."""
        with FileLock(self._folder.lock):
            with suppress(LostRecordError):
                self.read(Company)
                raise self._not_lost(Company)
            plans, older = [*self._sealed_plans(), *withdrawn], self._stored(Company) or Company()
            sets = _distinct_sets([*older.approved, *older.answered, *(p.sites for p in plans)])
            hashes = ", ".join(sorted({plan.digest[:16] for plan in plans})) or "none"
            self._log_statement(Company, f"stated the sealed plans that it approved: {hashes}", by)
            # Every plan counts as answered, which is the stricter reading.
            self.write(Company(approved=sets, answered=sets))

    def _not_lost(self, kind: type[GuardedRecord]) -> InputError:
        return InputError(f"{self.path(kind)} is not lost, so nothing was changed.")

    def _log_statement(self, kind: type[GuardedRecord], statement: str, by: str) -> None:
        """Log the statement with the hash of what is left of the record, and keep a copy."""
        path = self.path(kind)
        remains = path.read_bytes() if path.is_file() else b""
        parcel = Parcel.of(kind.name.title(), remains)
        self.log.append(
            LogEntry(
                event="restated", request=parcel, outcome=statement, by=by, records=[kind.name]
            )
        )
        if remains:
            copy = path.with_name(f"{path.name}-until-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
            write_atomically(copy, remains, private=True)
