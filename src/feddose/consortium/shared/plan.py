"""A plan: all that the sites agree to in a study. Its hash is what a site approves.

The hash is the SHA-256 of the plan's JSON as it was first stored, without whitespace. So a later
release may add fields and change defaults, and every stored plan keeps its hash.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, RootModel, StringConstraints, field_validator, model_validator
from pydantic_core import from_json, to_json

import feddose.learning.methods  # noqa: F401  # A site needs PyTorch before one_thread_each.
from feddose.analyses.catalogue import DEFAULT_TASK, find_analysis
from feddose.analyses.task import Mandate, Needs, Scope, Task, options_type, task_of
from feddose.cohort.setup import Agreement, Guarantee
from feddose.consortium.shared.membership import MOST_SITES, Name, PublicKey
from feddose.consortium.shared.records import Record, read_fields, validated
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.migrations import migrate_plan
from feddose.core.options import Table
from feddose.core.wire import PROTOCOL_VERSION
from feddose.core.wording import at
from feddose.federation.noise import epsilon_of
from feddose.federation.private import fit_rho
from feddose.federation.request import Request
from feddose.learning.private.budget import guarantee_of
from feddose.study.limits import REGIONS

#: The fewest sites in a masked sum. With two, each could take its own share from the total.
LEAST_SEALED = 3
#: Follows a plan's name, wherever an outdated one is refused.
OUTDATED = "is from an earlier release, and no longer runs. The lead must propose the plan again."

_Statement = Annotated[str, StringConstraints(strip_whitespace=True)]
ExpectedPeople = Annotated[int, Field(ge=1, le=10**9, strict=True)]


class Tasks(RootModel[dict[str, Any]]):
    """Each task's options, by its name."""

    @field_validator("root")
    @classmethod
    def _typed(cls, tables: dict[str, Any]) -> dict[str, Table]:
        return {
            name: validated(options_type(find_analysis(name).task()), table, within=("tasks", name))
            for name, table in sorted(tables.items())
        }

    def names(self) -> list[str]:
        return list(self.root)


class Faults(Table):
    """What a run does about a site that is absent, silent or of no use."""

    #: Stop the run, wait for the site, or drop the site and start the task afresh.
    action: Literal["stop", "wait", "continue"] = "stop"
    #: The seconds that a site has to answer one request.
    timeout: Annotated[float, Field(ge=1, le=86_400)] = 600
    #: With ``"continue"``, the fewest sites that may remain.
    quorum: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _quorum_goes_with_continue(self) -> Self:
        if (self.action == "continue") != (self.quorum is not None):
            raise ValueError('give action = "continue" and a quorum together, or neither')
        return self


class Sealing(Table):
    """A plan's secure aggregation: the sites' public keys, and the sets that may be summed."""

    keys: dict[Name, PublicKey]
    sets: Annotated[tuple[tuple[Name, ...], ...], Field(max_length=MOST_SITES + 1)]
    #: Where the sets cannot be known beforehand: any set of this many sites, or more.
    any_set_of: Annotated[int, Field(ge=1)] | None = None

    @property
    def code(self) -> str:
        """The code that the sites compare among themselves, so that no key can be swapped."""
        return _as_code(hashlib.sha256(json.dumps(sorted(self.keys.items())).encode()).hexdigest())

    def allows(self, sites: Collection[str]) -> bool:
        if self.any_set_of is not None and len(set(sites)) >= self.any_set_of:
            return True
        return set(sites) in map(set, self.sets)

    def allows_contributors(self, sites: Collection[str], idle: Collection[str]) -> bool:
        """Whether enough sites add people to a sum. The ``idle`` add nobody, and so hide nobody."""
        contributors = set(sites) - set(idle)
        return len(contributors) >= LEAST_SEALED or not contributors or self.allows(contributors)

    def check(self, sites: Collection[str]) -> None:
        if set(self.keys) != set(sites) or len(set(self.keys.values())) < len(self.keys):
            raise InputError("its sealing needs one key for each site, all different.")
        if len(sites) < LEAST_SEALED or not all(set(each) <= set(sites) for each in self.sets):
            raise InputError(f"its sealing needs {LEAST_SEALED} sites, and sets of those sites.")


def _as_code(digest: str) -> str:
    """Group a digest's first 128 bits in fours, to be read aloud."""
    return "-".join(digest[start : start + 4] for start in range(0, 32, 4))


class Plan(Record):
    """A study's sites, tasks, settings and protections. Two plans with one hash are equal."""

    latest_version = 3
    format_version: int = 3
    #: A plan runs only under the protocol for which it was proposed.
    protocol_version: int = PROTOCOL_VERSION
    #: The study's name. By default it is the file's.
    name: Name
    #: The sites that take part. By default, all members do.
    sites: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MOST_SITES)]
    #: The seed of the folds and of training.
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    tasks: Tasks
    faults: Faults = Faults()
    agreement: Agreement
    sealing: Sealing | None = None
    #: What the study is for. It heads the page that each site signs.
    purpose: Annotated[_Statement, Field(max_length=2000)] = ""
    #: Who answers for the study, and how to reach them.
    responsible: Annotated[_Statement, Field(max_length=500)] = ""
    #: The last day, in UTC, on which sites answer.
    ends: date | None = None
    #: The sites whose sums this plan's totals, less those of the lead's earlier plans, would show.
    exposes: Annotated[tuple[Name, ...], Field(max_length=MOST_SITES)] = ()
    #: Whether the lead chose exact results. Each site consents to them on its own.
    exact: bool = False
    #: The study's ethics approval: the committee and its number. It goes on the page to sign.
    ethics: Annotated[_Statement, Field(max_length=500)] = ""
    #: How long the lead keeps the results, in words. It goes on the page to sign.
    retention: Annotated[_Statement, Field(max_length=500)] = ""
    #: The head count over all the sites that the lead expects. No run reads it.
    people: ExpectedPeople | None = None

    @field_validator("ends", mode="before")
    @classmethod
    def _is_a_day(cls, value: object) -> object:
        """Pydantic would take a number for seconds since 1970."""
        if value is None or re.fullmatch(r"\d{4}-\d\d-\d\d", str(value)):
            return value
        raise ValueError("write the last day as year, month and day, such as 2030-06-30")

    # Its stored form and its hash.

    @cached_property
    def stored_json(self) -> bytes:
        """The bytes that are hashed. ``open_plan`` sets them to those of the file."""
        return to_json(from_json(self.model_dump_json()))

    @cached_property
    def digest(self) -> str:
        """The plan's hash, in hexadecimal."""
        return hashlib.sha256(self.stored_json).hexdigest()

    @property
    def code(self) -> str:
        """The code that the sites compare. It covers the sealing keys, or else the whole plan."""
        return self.sealing.code if self.sealing else _as_code(self.digest)

    def write(self, path: Path) -> None:
        write_atomically(path, to_json(from_json(self.stored_json), indent=1))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the plan. A changed copy is a new plan, with its own JSON, hash and mandates."""
        copy = super().model_copy(update=update, deep=deep)
        if update:
            for cached in vars(copy).keys() - type(self).model_fields.keys():
                del vars(copy)[cached]
        return copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __getstate__(self) -> dict[Any, Any]:
        # These hold functions, which cannot be pickled.
        for cached in "mandates", "needs":
            vars(self).pop(cached, None)
        return super().__getstate__()

    # Its tasks, and what they ask of a site.

    def task(self, name: str, **lead_scope: Any) -> Task[Any, Any]:
        """Build one task. ``lead_scope`` has the fields of ``Scope`` that only the lead knows."""
        scope = Scope(
            study=self.name,
            agreement=self.agreement,
            sites=self.sites,
            seed=self.seed,
            sealed=self.sealing is not None,
            command=f"feddose consortium run FOLDER plan.json {name} --out DIR",
            exact=self.exact,
            planned=tuple(self.tasks.names()),
        )
        kind, options = find_analysis(name).task(), self.tasks.root[name]
        return task_of(kind, options, replace(scope, **lead_scope))

    def all_tasks(self) -> list[Task[Any, Any]]:
        return [self.task(name) for name in self.tasks.names()]

    @cached_property
    def mandates(self) -> dict[str, Mandate]:
        """Each task's mandate, by its name. They are built once, as every request reads them."""
        return {task.name: task.mandate() for task in self.all_tasks()}

    @cached_property
    def needs(self) -> list[Needs]:
        """What each task reads of a person."""
        return [task.needs() for task in self.all_tasks()]

    def reads_windows(self) -> bool:
        """Whether a task cuts windows, and so needs time series and not only matrices."""
        return any(needs.windows for needs in self.needs)

    def all_methods(self) -> tuple[str, ...]:
        names = (name for mandate in self.mandates.values() for name in mandate.methods)
        return tuple(dict.fromkeys(names))

    def requests(self) -> dict[str, type[Request[Any]]]:
        """Return the types of request of all its tasks, by their names on the wire."""
        kinds = (kind for mandate in self.mandates.values() for kind in mandate.request_types)
        return {kind.wire_name: kind for kind in kinds}

    def site_by_site_requests(self) -> tuple[str, ...]:
        """Name the requests whose replies the lead gets from each site, and not as a total."""
        return tuple(name for name, kind in self.requests().items() if kind.tells_of_one_site())

    def columns(self) -> list[str]:
        """List the columns of the participants table that weight or divide a sum."""
        grouping = filter(None, (each.allowed.group_column for each in self.mandates.values()))
        return list(dict.fromkeys([*self.summed_columns(), *grouping]))

    def summed_columns(self) -> list[str]:
        """List the columns whose cells enter a sum, and so must not change after an approval."""
        task_columns = [column for needs in self.needs for column in needs.columns]
        return [*self.agreement.settings.named_columns(), *task_columns]

    def rounds(self, task: str) -> int:
        """Count the requests of one run, with the greeting, any introduction, and the close."""
        return self.mandates[task].rounds + 2 + bool(self.sealing)

    def expected_rounds(self) -> int:
        """Estimate how many requests a site answers when each task runs once."""
        return sum(map(self.rounds, self.tasks.names()))

    # What it costs in privacy.

    def is_private(self, task: str) -> bool:
        """Whether the guarantee covers all that the lead receives in this task."""
        return self.mandates[task].rho is not None

    def private_tasks(self) -> list[str]:
        return [task for task in self.tasks.names() if self.is_private(task)]

    def exact_tasks(self) -> list[str]:
        """Name the tasks that need a site's consent. One that sends nothing needs none."""
        return [task for task, mandate in self.mandates.items() if mandate.is_exact]

    def rho(self, task: str) -> float:
        """Return what one run of a task costs a person in zCDP, or zero if it is not private."""
        return self.mandates[task].rho or 0

    def total_rho(self) -> float:
        return sum(map(self.rho, self.tasks.names()))

    def total_epsilon(self) -> float:
        """Return what one run of every task costs a person, or zero if the plan is not private."""
        guarantee = self.agreement.guarantee
        return epsilon_of(self.total_rho(), guarantee.delta) if guarantee else 0

    def with_budget(
        self, epsilon: float | None, delta: float | None, colluding: int | None = None
    ) -> "Plan":
        """Return the plan, checked, and private if there is an ``epsilon``. Seal it first."""
        others = len(self.sites) - 1
        colluding = min(colluding or 1, others) if self.sealing else others
        guarantee = guarantee_of(epsilon, delta, self.sites, colluding)
        agreement = self.agreement.model_copy(update={"guarantee": guarantee})
        plan = self.model_copy(update={"agreement": agreement})
        plan.check()
        return plan

    def exposed_by(self, earlier: Collection[str]) -> list[str]:
        """Name the few sites in which its totals differ from a masked total over ``earlier``."""
        before, now = set(earlier), set(self.sites)
        differing = before - now if not self.sealing and before & now else before ^ now
        agreed = self.sealing and self.sealing.allows(before)
        return sorted(differing) if len(differing) < LEAST_SEALED and not agreed else []

    # Whether it can run.

    def has_ended(self) -> bool:
        return self.ends is not None and datetime.now(UTC).date() > self.ends

    @property
    def is_outdated(self) -> bool:
        """Whether it was proposed for an earlier protocol, and so opens but does not run."""
        return self.protocol_version < PROTOCOL_VERSION

    def check(self) -> None:
        """Refuse a plan that no consortium of this release can run."""
        if self.is_outdated:
            raise InputError(f"it {OUTDATED}")
        if self.protocol_version != PROTOCOL_VERSION:
            raise InputError(
                f"its protocol version is {self.protocol_version}, and this release speaks "
                f"{PROTOCOL_VERSION}. Install the same release of FedDOSE everywhere."
            )
        if not self.tasks.names():
            raise InputError(f"it has no task. Add one, such as [tasks.{DEFAULT_TASK}].")
        if not 2 <= self.agreement.regions <= REGIONS:
            raise InputError(f"an atlas has from 2 to {REGIONS:,} regions.")
        if len(set(self.sites)) < len(self.sites):
            raise InputError("sites names a site twice. Keep one.")
        if self.sealing:
            self.sealing.check(self.sites)
        if (self.faults.quorum or 0) > len(self.sites):
            raise InputError(f"faults.quorum is more than its {len(self.sites)} sites. Lower it.")
        for task in self.all_tasks():
            task.check()
        if self.agreement.guarantee:
            self._check_guarantee(self.agreement.guarantee)

    def _check_guarantee(self, guarantee: Guarantee) -> None:
        fit_rho(guarantee)
        others = len(self.sites) - 1
        least = min(1, others) if self.sealing else others
        if guarantee.sites != self.sites or not least <= guarantee.colluding <= others:
            raise InputError("its noise is not shared as its sites and sealing demand.")
        if not self.private_tasks():
            raise InputError(
                f"{' and '.join(self.tasks.names())} has no private form. Add "
                f"[tasks.{DEFAULT_TASK}], or write exact = true in place of epsilon."
            )
        if self.faults.quorum:
            raise InputError(
                'faults.action = "continue" has no private form: a site that drops out takes its '
                'noise along. Use "wait" or "stop".'
            )


def open_plan(path: Path) -> Plan:
    """Read a plan of any release, to name it or to see its sites. It may not be able to run."""
    stored = read_fields(path, Plan, "a plan from feddose consortium propose")
    plan = validated(Plan, migrate_plan(stored), path)
    vars(plan)["stored_json"] = to_json(stored)
    return plan


def read_plan(path: Path) -> Plan:
    """Read a plan that this release can run."""
    plan = open_plan(path)
    with at(path):
        plan.check()
    return plan
