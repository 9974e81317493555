"""What every analysis says of itself. One machine and a consortium drive it alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.setup import Agreement, Guarantee
from feddose.cohort.splits import Split
from feddose.connectivity.cache import Kept
from feddose.core.errors import InputError
from feddose.core.message import Array, Message, UnfitError, require
from feddose.core.progress import Progress
from feddose.core.wire import SomeMessage, decode_stored, encode
from feddose.core.wording import for_readers
from feddose.federation.coordinator import Federation
from feddose.federation.request import Done, Formality, Request, RequestTypes, Terms
from feddose.federation.simulation import Simulation, Site
from feddose.federation.state import Address
from feddose.learning.catalogue import find_method
from feddose.study.load import Study
from feddose.study.spec.settings import Settings, Table


class Warned(Protocol):
    """A task's result: a ``Message`` with its warnings."""

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...


Options = TypeVar("Options", bound=Table)
Result = TypeVar("Result", bound=Warned)
#: The types of request, by the step under whose name they are sent: a method's, or another.
Requests: TypeAlias = Mapping[str, Sequence[type[Request[Any]]]]
#: Room for the rounds that go with a method's fits, such as descriptions and tallies.
OTHER_ROUNDS = 20
UNCITED = "The card has no metrics, since those of --results cannot be used"


def with_warnings(result: Result, *warnings: str) -> Result:
    return result.model_copy(update={"warnings": (*result.warnings, *warnings)})


@dataclass(frozen=True)
class Scope:
    """The study in which a task runs."""

    study: str
    agreement: Agreement
    sites: tuple[str, ...]
    seed: int = 0
    sealed: bool = False
    #: The command that repeats the run, with placeholders for paths and for ids.
    command: str = ""
    #: Whether somebody chose exact results, so that files to hand on may be saved.
    exact: bool = False
    #: The epsilon of all the tasks of a private plan.
    epsilon_in_all: float = 0
    #: At the lead: the path of each file that the plan names by its digest.
    files: Mapping[str, str] = field(default_factory=dict)

    def path_of(self, file: str) -> Path:
        """From an option's digest or, on one machine, its path."""
        return Path(self.files.get(file, file))

    def under(self, guarantee: Guarantee | None) -> "Scope":
        return replace(self, agreement=self.agreement.model_copy(update={"guarantee": guarantee}))


class Task(ABC, Generic[Options, Result]):
    """A new analysis needs the three names below, ``requests``, ``run`` and ``write``."""

    name: ClassVar[str]
    #: Completes "The software will ..." on the page to sign.
    purpose: ClassVar[str]
    #: The keys of ``[tasks.NAME]`` in a plan.
    options_type: ClassVar[type[Table]] = Table
    #: Whether its result is made to be handed on. It then needs epsilon or exact, even on one
    #: machine, and no table of people is put beside it.
    is_handed_on: ClassVar[bool] = False
    #: Whether a simulation keeps checkpoints, from which it goes on after an interruption.
    resumable: ClassVar[bool] = False
    #: If not, a diagnosis is read where the study has one, and else every label is NaN.
    needs_diagnosis: ClassVar[bool] = True
    #: Whether it refuses an epsilon by name, having no private form.
    refuses_epsilon: ClassVar[bool] = False

    def __init__(self, options: Options, scope: Scope) -> None:
        self.options, self.scope = options, scope
        self.agreement, self.settings = scope.agreement, scope.agreement.settings

    # What the sites agree to.

    @classmethod
    def proposed(cls, table: dict[str, Any], source: Path) -> dict[str, Any]:
        """The options, from their table in the lead's study file, ``source``."""
        return table

    @classmethod
    def fixed_agreement(cls, options: Options, asked: Settings) -> Agreement | None:
        """The atlas and the settings, where the task dictates them."""
        return None

    @classmethod
    def file_digests(cls, options: Options) -> dict[str, str]:
        """For each option that is a path, the file's digest, which takes its place in a plan."""
        return {}

    def check(self) -> None:
        """Refuse what cannot run. No scan has been read, so the atlas may still be empty."""
        return

    def check_in_consortium(self, others: Sequence[str]) -> None:
        """Refuse what only a simulation can run. ``others`` are the plan's other tasks."""
        for method in map(find_method, self.methods()):
            if method.pooled:
                raise InputError(
                    f"{method.name} needs everyone's data in one place, which a consortium does "
                    "not have. Run it in a simulation, with feddose evaluate."
                )

    def methods(self) -> tuple[str, ...]:
        return ()

    def reads_windows(self) -> bool:
        """If not, a connectivity matrix serves as well as a series."""
        return any(find_method(name)(self.agreement).reads_windows for name in self.methods())

    def keeps(self) -> set[Kept]:
        """What must be computed of each scan."""
        return {"logarithms"}

    @abstractmethod
    def requests(self) -> Requests:
        """All that ``run`` may ask. This is the gate's allow-list and the table on the page."""

    def request_types(self) -> RequestTypes:
        return list(dict.fromkeys(kind for own in self.requests().values() for kind in own))

    def splits(self) -> list[Split]:
        """Those that its requests may name."""
        return [Split(seed=self.scope.seed)]

    def fits(self) -> int:
        """How many times, at most, it fits each of its methods."""
        return len(self.splits())

    def most_held_out(self) -> int:
        """How many sites one of its sums may leave out."""
        return 0

    def rounds(self) -> int:
        """How many requests one run asks of a site: exactly if it is private, else about."""
        fits = (find_method(name)(self.agreement).expected_rounds(1) for name in self.methods())
        return sum(OTHER_ROUNDS + self.fits() * each for each in fits) or OTHER_ROUNDS

    def rho(self) -> float | None:
        """What one run costs a person, where a guarantee covers all that the lead receives."""
        return None

    def is_exact(self) -> bool:
        """Whether it asks a site anything that no guarantee covers."""
        return self.rho() is None and bool(self.request_types())

    def result_numbers(self) -> int:
        """About how many numbers its result holds, if that may be more than a model does."""
        return 0

    def columns(self) -> list[str]:
        """Those of the participants table that its options name."""
        return self.summed_columns()

    def summed_columns(self) -> list[str]:
        """Those of them whose values enter its sums. A site notices when they change."""
        return []

    def check_at_site(self, site: SiteData) -> None:
        """Raise ``InputError`` if this site's table cannot answer the task."""
        return

    def site_warnings(self, site: SiteData) -> list[str]:
        """For the page to sign, from the site's own people."""
        return []

    def particulars(self) -> dict[str, str]:
        """Those of its options that an officer should read, by their titles."""
        return {}

    def notices(self) -> list[str]:
        """Each way in which it shows the lead more than totals over all the sites."""
        return [
            f"In {method.name} the lead sees each site apart: "
            + ("all its sums." if method.alone else "its update of every round.")
            for method in map(find_method, self.methods())
            if method.alone or method.apart()
        ]

    def terms(self) -> Terms:
        """Against which each request checks its own fields."""
        scope = self.scope
        return Terms(scope.agreement, scope.sites, scope.seed, self.splits().count)

    def admit(self, request: Request[Any]) -> None:
        """At a site: raise ``UnfitError`` unless an honest run would ask this."""
        if (listed := self.requests().get(request.at.method)) is None:
            raise UnfitError("method", "method")
        require(type(request) in listed, "type", "type")
        request.check(self.terms())

    # The work.

    def citing(self, results: Path) -> None:
        """Take an evaluation's results, for a model's card."""
        raise InputError(f"--results is for the card of a model, and {self.name} makes none.")

    @abstractmethod
    def run(self, federation: Federation, progress: Progress) -> Result:
        """The coordinator's side."""

    def try_out(self, federation: Federation, progress: Progress) -> None:
        """``run``, or as little as sends the same replies, for a preview at one site alone."""
        self.run(federation, progress)

    def check_table(self, study: Study) -> None:
        """On one machine: refuse what the participants table shows, before any scan is read."""
        return

    def settled(self, cohort: Cohort) -> Options:
        """On one machine: the options, with whatever a plan would have to spell out."""
        return self.options

    def with_exclusions(self, cohort: Cohort) -> Cohort:
        """With the scans that it alone cannot use among the ``excluded``. Their people stay."""
        return cohort

    def prepare(self, cohort: Cohort) -> Cohort:
        """On one machine: what can be settled once everybody has been read."""
        return self.with_exclusions(cohort)

    def simulate(self, simulation: Simulation, progress: Progress) -> Result:
        """``run``, with whatever can be added when the sites are in reach."""
        return with_warnings(self.run(simulation.federation, progress), *simulation.cohort.warnings)

    @classmethod
    def result_type(cls) -> Any:
        """The second type in ``Task[Options, Result]``, as which a site reads the result."""
        bases = (base for kind in cls.__mro__ for base in vars(kind).get("__orig_bases__", ()))
        return next(get_args(base)[1] for base in bases if get_origin(base) is Task)

    def for_readers(self, result: Result, minimum: int) -> Result:
        """The result as it is written: without names, and under the rule on small groups."""
        return result.model_copy(update={"warnings": for_readers(result.warnings)})

    def for_sites(self, result: Result) -> Result:
        """As much of a written result as one message to each site can hold."""
        return result

    def at_site(self, folder: Path, sites: Sequence[Site], result: Result, at: Address) -> None:
        """Write what is about single people. A site gives itself, and a simulation all of them."""
        return

    @abstractmethod
    def write(self, folder: Path, result: Result) -> None:
        """The files of the result, which name nobody."""

    def deliver(self, folder: Path, site: Site, result: Result, at: Address) -> None:
        """At a consortium's site: the result's files, and those about its own people."""
        self.at_site(folder, [site], result, at)
        self.write(folder, result)

    def last_address(self, federation: Federation) -> Address:
        """From which ``at_site`` finds what the run left at a site."""
        step = next(iter(self.methods()), self.name)
        return federation.coordinator(step, Split(seed=self.scope.seed)).address


class Close(Formality[Done]):
    """Hands a site the run's result. It writes its own files, and forgets the run's state."""

    reply_type = Done
    tells = "that the run has ended here"
    #: The task's result as bytes. They are read after the reply, which so tells nothing of them.
    enclosed: Array

    @classmethod
    def enclosing(cls, result: Message, at: Address) -> Self:
        return cls(enclosed=np.frombuffer(encode(result), np.uint8), at=at)

    def result(self, kind: type[SomeMessage]) -> SomeMessage:
        return decode_stored(self.enclosed.tobytes(), [kind])
