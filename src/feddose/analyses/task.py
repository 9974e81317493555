"""What an analysis does: what a site approves, the run, and what is written.

One machine and a consortium drive the same ``Task``. ``docs/development.md`` has a run's steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import (
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
)

import numpy as np

from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.setup import Agreement, Guarantee
from feddose.cohort.splits import Split
from feddose.connectivity.cache import EntryKind
from feddose.core.compute import versions
from feddose.core.files import write_atomically, write_json
from feddose.core.message import Array, Message, Result, UnfitError, require
from feddose.core.options import Table
from feddose.core.progress import Progress
from feddose.core.wire import SomeMessage, decode_stored, encode
from feddose.core.wording import Caution, Line
from feddose.federation.coordinator import Federation
from feddose.federation.request import Allowed, Done, Formality, Request, RequestTypes
from feddose.federation.simulation import Simulation, Site
from feddose.federation.state import Address
from feddose.study.checks.omitted import omission_warnings
from feddose.study.load import Study
from feddose.study.records import Exclusion
from feddose.study.spec.settings import Settings
from feddose.study.tables.columns import own_names

SomeOptions = TypeVar("SomeOptions", bound=Table)
SomeResult = TypeVar("SomeResult", bound=Result)
#: The types of request, by the step under whose name they are sent: a method's, or another.
Requests: TypeAlias = Mapping[str, Sequence[type[Request[Any]]]]
#: Room for the rounds that a task does not count, such as descriptions and tallies.
OTHER_ROUNDS = 20
UNCITED = "The card has no metrics, since those of --results cannot be used"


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
    #: The names of all the plan's tasks. On one machine there are none.
    planned: tuple[str, ...] = ()
    #: The epsilon of all the tasks of a private plan.
    epsilon_in_all: float = 0
    #: At the lead: the path of each file that the plan names by its digest.
    files: Mapping[str, str] = field(default_factory=dict)
    #: An evaluation's ``results.json``, whose metrics go on a model's card.
    cited_results: Path | None = None

    @property
    def everybody(self) -> Split:
        """The split that holds nobody out."""
        return Split(seed=self.seed)

    def path_of(self, file: str | Path) -> Path:
        """Where a file option points. It is a digest in a plan, and a path on one machine."""
        return Path(self.files.get(str(file), file))

    def under(self, guarantee: Guarantee | None) -> "Scope":
        return replace(self, agreement=self.agreement.model_copy(update={"guarantee": guarantee}))

    def allowing(self, splits: Sequence[Split] | None = None, **values: Any) -> Allowed:
        """Requests on ``splits``, by default on everybody. ``values`` are ``Allowed``'s fields."""
        splits = [self.everybody] if splits is None else splits
        return replace(Allowed(self.agreement, self.sites, self.seed, splits.count), **values)


class Resolved(NamedTuple, Generic[SomeOptions]):
    """A task's options, once the files that they name have been read."""

    options: SomeOptions
    #: The atlas and the settings, where such a file dictates them.
    agreement: Agreement | None = None
    #: By option: the file's digest, which takes its path's place in a plan.
    digests: Mapping[str, str] = {}


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a task reads of each person."""

    #: Whether it cuts windows. If not, a connectivity matrix serves as well as a series.
    windows: bool = False
    #: What is computed of each scan, and cached.
    kept: Set[EntryKind] = frozenset({"logarithms"})
    #: The columns of the participants table that enter its sums. A site notices when they change.
    columns: Sequence[str] = ()
    #: Those of them whose effects it tests, for the warnings on what its formula lacks. By default
    #: it is the first, if the task has the option ``formula``.
    tested: Sequence[str] = ()
    #: The scans that this task alone cannot use. Their people stay in the cohort.
    exclusions: Callable[[Cohort], Iterable[Exclusion]] = lambda cohort: ()

    def excluding(self, cohort: Cohort) -> Cohort:
        return replace(cohort, excluded=(*cohort.excluded, *self.exclusions(cohort)))


@dataclass(frozen=True, kw_only=True)
class Mandate:
    """What a site approves. The page to sign is written from it, and the gate enforces it."""

    #: Completes "The software will ..." on the page to sign.
    purpose: str
    #: All that ``run`` may ask.
    requests: Requests
    #: Each request checks its own fields against these.
    allowed: Allowed
    #: Any further check of a request, which raises ``UnfitError`` as ``require`` does.
    also_check: Callable[[Request[Any]], None] = lambda request: None
    #: How many requests one run asks of a site: exactly if it is private, else about.
    rounds: int = OTHER_ROUNDS
    #: What one run costs a person in zCDP, where a guarantee covers all that the lead receives.
    rho: float | None = None
    #: The methods that it fits or scores with, and how many times it fits each, at most.
    methods: tuple[str, ...] = ()
    fits: int = 1
    #: How many sites one of its sums may leave out.
    most_held_out: int = 0
    #: About how many numbers its result holds, if that may be more than a model does.
    result_numbers: int = 0
    #: Those of its options that an officer should read, by their titles.
    details: Mapping[str, str] = field(default_factory=dict)
    #: Of a private task: those of the ``COVARIATES`` that it reads, beside its ``Needs``' columns.
    covariates: Sequence[str] = ()
    #: Of a private task: what it is likely to give, in words, from a head count over all sites.
    forecast: Callable[[int], str] | None = None
    #: Each way in which it shows the lead more than totals over all the sites.
    notices: Sequence[str] = ()

    @property
    def request_types(self) -> RequestTypes:
        return list(dict.fromkeys(kind for kinds in self.requests.values() for kind in kinds))

    @property
    def is_exact(self) -> bool:
        """Whether it asks a site anything that no guarantee covers."""
        return self.rho is None and bool(self.request_types)

    def admit(self, request: Request[Any]) -> None:
        """At a site: raise ``UnfitError`` unless an honest run would ask this."""
        if (listed := self.requests.get(request.at.method)) is None:
            raise UnfitError("method", "method")
        require(type(request) in listed, "type", "type")
        request.check(self.allowed)
        self.also_check(request)


class Home(NamedTuple):
    """The sites whose people are in reach: a consortium's site itself, or all on one machine."""

    sites: Sequence[Site]
    #: From which ``Memory`` finds what the run left at each.
    at: Address
    #: At a consortium's site: the folder that has one for each of its earlier runs' results.
    results: Path | None = None


class Task(ABC, Generic[SomeOptions, SomeResult]):
    """A new analysis needs ``name``, ``mandate`` and ``run``. The rest has defaults."""

    name: ClassVar[str]
    #: Whether it predicts. If not, a diagnosis is read where the study has one, and else every
    #: label is NaN.
    needs_diagnosis: ClassVar[bool] = True
    #: Whether its result is a model to hand on. It then needs epsilon or exact, even on one
    #: machine, and no table of people is put beside it.
    is_handed_on: ClassVar[bool] = False
    #: Whether one machine keeps checkpoints, from which it goes on after an interruption.
    resumable: ClassVar[bool] = False
    #: The task that takes its place under a guarantee, where the two share little.
    private_form: ClassVar["type[Task[Any, Any]] | None"] = None

    def __init__(self, options: SomeOptions, scope: Scope) -> None:
        self.options, self.scope = options, scope
        self.agreement, self.settings = scope.agreement, scope.agreement.settings

    # What a site approves.

    @classmethod
    def resolve(cls, options: Any, asked: Settings) -> Resolved[SomeOptions]:
        """Read the files that the options name, given the settings that the user asked for."""
        return Resolved(options)

    def check(self) -> None:
        """Refuse options that cannot run. No scan has been read, so the atlas may be empty."""
        return

    def needs(self) -> Needs:
        """What is read of each person."""
        return Needs()

    @abstractmethod
    def mandate(self) -> Mandate:
        """What may be asked of a site."""

    def review(self, site: SiteData) -> list[str]:
        """Warnings for a site's officer. Raise ``InputError`` if its table cannot answer."""
        return []

    def data_warnings(self, cohort: Cohort) -> tuple[str, ...]:
        """Return those warnings about these people's data that bear on this task."""
        needs, predicts = self.needs(), self.needs_diagnosis
        rows = [scan.participant for person in cohort.people.members for scan in person.scans]
        modelled = own_names(rows, self.settings.analysis.adjust_for if predicts else needs.columns)
        return tuple(
            warning
            for warning in (*cohort.warnings, *omission_warnings(rows, needs.tested))
            if not isinstance(warning, Caution)
            or warning.bears(predicts=predicts, modelled=modelled)
        )

    # The run.

    def check_table(self, study: Study) -> None:
        """On one machine: refuse what the participants table shows, before any scan is read."""
        return

    def prepare(self, cohort: Cohort) -> tuple[SomeOptions, Cohort]:
        """On one machine: spell out, from everybody's data, what a plan would have to state."""
        return self.options, cohort

    @abstractmethod
    def run(self, federation: Federation, progress: Progress) -> SomeResult:
        """The coordinator's side."""

    def simulate(self, simulation: Simulation, progress: Progress) -> SomeResult:
        """On one machine: ``run``, with what only the holder of the data can add."""
        return self.run(simulation.federation, progress).with_warnings(*simulation.cohort.warnings)

    def preview(self, federation: Federation, progress: Progress) -> None:
        """At one site alone: ``run``, or as little as sends the same replies."""
        self.run(federation, progress)

    # What is written.

    def write(self, folder: Path, result: SomeResult, home: Home | None) -> None:
        """Write a shareable result and, at ``home`` alone, any table of single people."""
        # Reports are imported late, since most bring Matplotlib.
        from feddose.report.page import REPORT, render

        fields = result.model_dump(exclude={"warnings"})
        run = vars(self.scope) | {"versions": versions(), "warnings": result.warnings}
        page = render("plain.html.j2", run=run, fields=fields, task=self, charts={})
        write_atomically(folder / REPORT, page)
        write_json(folder / f"{self.name}.json", result)

    @staticmethod
    def summary(result: SomeResult, out: Path) -> Iterable[Line]:
        """What the command prints. Its warnings come before, and the report's path after."""
        return ()


def task_of(
    kind: type[Task[Any, SomeResult]], options: Table, scope: Scope
) -> Task[Any, SomeResult]:
    """A task of this ``kind`` or, under a guarantee, of any ``private_form`` that it has."""
    return ((scope.agreement.guarantee and kind.private_form) or kind)(options, scope)


def options_type(task: type[Task[SomeOptions, Any]]) -> type[SomeOptions]:
    """The first type in ``Task[Options, Result]``, as which a plan's table is read."""
    return _type_arguments(task)[0]  # type: ignore[no-any-return]


def result_type(task: type[Task[Any, SomeResult]]) -> type[SomeResult]:
    """The second type in ``Task[Options, Result]``, as which a site reads the result."""
    return _type_arguments(task)[1]  # type: ignore[no-any-return]


def _type_arguments(task: type[Task[Any, Any]]) -> tuple[Any, ...]:
    bases = (base for kind in task.__mro__ for base in vars(kind).get("__orig_bases__", ()))
    return next(get_args(base) for base in bases if issubclass(get_origin(base) or base, Task))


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
