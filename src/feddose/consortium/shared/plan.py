"""A plan: all that the sites agree to in a study. Its hash is what a site approves."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    RootModel,
    StringConstraints,
    field_validator,
    model_validator,
)

import feddose.learning.methods  # noqa: F401  # A site needs PyTorch before one_thread_each.
from feddose.analyses.catalogue import DEFAULT_TASK, find_analysis
from feddose.analyses.task import Mandate, Scope, Task, options_type
from feddose.cohort.setup import Agreement, Guarantee
from feddose.consortium.shared.folders import MOST_SITES, Name
from feddose.consortium.shared.records import Record, read_record, validated
from feddose.consortium.shared.sealing import LEAST_SEALED, Sealing, in_fours
from feddose.core.errors import InputError
from feddose.core.message import added
from feddose.core.options import Table
from feddose.core.wire import PROTOCOL_VERSION
from feddose.core.wording import at
from feddose.federation.noise import epsilon_of
from feddose.federation.request import Request
from feddose.learning.private.budget import fit_rho, guarantee_of
from feddose.study.limits import REGIONS


class Tasks(RootModel[dict[str, Any]]):
    """Each task's options, by its name."""

    @field_validator("root")
    @classmethod
    def _typed(cls, tables: dict[str, Any]) -> dict[str, Table]:
        return {
            name: validated(options_type(find_analysis(name).task()), table, within=("tasks", name))
            for name, table in sorted(tables.items())
            if table is not None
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


class Plan(Record):
    """Declare each new field, here or in the settings, with ``added``, or old hashes change."""

    latest_version = 2
    protocol_version: int = 1
    #: The study's name. By default it is the file's.
    name: Name
    #: The sites that take part. By default, all members do.
    sites: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MOST_SITES)]
    #: The seed of the folds and of training.
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    tasks: Tasks
    faults: Faults = Faults()
    agreement: Agreement
    sealing: Sealing | None = added(None)
    #: The sites whose missing keys leave the plan unsealed.
    without_keys: tuple[Name, ...] = added(())
    #: What the study is for. It heads the page that each site signs.
    purpose: Annotated[str, StringConstraints(strip_whitespace=True)] = added("", max_length=2000)
    #: Who answers for the study, and how to reach them.
    responsible: Annotated[str, StringConstraints(strip_whitespace=True)] = added(
        "", max_length=500
    )
    #: The last day, in UTC, on which sites answer.
    ends: date | None = added(None)
    #: The sites whose sums this plan's totals, less those of the lead's earlier plans, would show.
    exposes: tuple[Name, ...] = added((), max_length=MOST_SITES)
    #: Whether the lead chose exact results. Each site consents to them on its own.
    exact: bool = added(False)
    #: The study's ethics approval: the committee and its number. It goes on the page to sign.
    ethics: Annotated[str, StringConstraints(strip_whitespace=True)] = added("", max_length=500)
    #: How long the lead keeps the results, in words. It goes on the page to sign.
    retention: Annotated[str, StringConstraints(strip_whitespace=True)] = added("", max_length=500)

    @field_validator("ends", mode="before")
    @classmethod
    def _is_a_day(cls, value: object) -> object:
        """Pydantic would take a number for seconds since 1970."""
        if value is None or re.fullmatch(r"\d{4}-\d\d-\d\d", str(value)):
            return value
        raise ValueError("write the last day as year, month and day, such as 2030-06-30")

    def has_ended(self) -> bool:
        return self.ends is not None and datetime.now(UTC).date() > self.ends

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def code(self) -> str:
        """For the sites to compare. It covers the sealing keys, or else the whole plan."""
        return self.sealing.code if self.sealing else in_fours(self.digest)

    def task(self, name: str, **scope: Any) -> Task[Any, Any]:
        """``scope`` has those of a ``Scope``'s fields that only the lead's run needs."""
        command = f"feddose consortium run FOLDER plan.json {name} --out DIR"
        sealed = bool(self.sealing)
        own = Scope(self.name, self.agreement, self.sites, self.seed, sealed, command, self.exact)
        own = replace(own, planned=tuple(self.tasks.names()), **scope)
        return find_analysis(name).task()(self.tasks.root[name], own)

    def all_tasks(self) -> list[Task[Any, Any]]:
        return [self.task(name) for name in self.tasks.names()]

    def mandates(self) -> list[Mandate]:
        return [task.mandate() for task in self.all_tasks()]

    def is_private(self, task: str) -> bool:
        """Whether the guarantee covers all that the lead receives in this task."""
        return self.task(task).mandate().rho is not None

    def private_tasks(self) -> list[str]:
        return [task for task in self.tasks.names() if self.is_private(task)]

    def exact_tasks(self) -> list[str]:
        """Those that need a site's consent. A task that sends nothing is neither kind."""
        return [task.name for task in self.all_tasks() if task.mandate().is_exact]

    def rho(self, task: str) -> float:
        """What one run of a task costs a person. A task without a guarantee has no such bound."""
        return self.task(task).mandate().rho or 0

    def total_rho(self) -> float:
        return sum(map(self.rho, self.tasks.names()))

    def total_epsilon(self) -> float:
        """What one run of every task costs a person. It is zero for a plan that is not private."""
        guarantee = self.agreement.guarantee
        return epsilon_of(self.total_rho(), guarantee.delta) if guarantee else 0

    def with_budget(
        self, epsilon: float | None, delta: float | None, colluding: int | None = None
    ) -> "Plan":
        """The private form of a plan whose sealing is settled, or without ``epsilon`` the plan."""
        others = len(self.sites) - 1
        colluding = min(colluding or 1, others) if self.sealing else others
        guarantee = guarantee_of(epsilon, delta, self.sites, colluding)
        agreement = self.agreement.model_copy(update={"guarantee": guarantee})
        plan = self.model_copy(update={"agreement": agreement})
        plan.check()
        return plan

    def all_methods(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for each in self.mandates() for name in each.methods))

    def requests(self) -> dict[str, type[Request[Any]]]:
        """Of all its tasks, by name."""
        return {kind.wire_name: kind for each in self.mandates() for kind in each.request_types}

    def apart(self) -> tuple[str, ...]:
        """The requests whose replies the lead gets site by site, by name."""
        return tuple(name for name, kind in self.requests().items() if kind.tells_of_one_site())

    def columns(self) -> list[str]:
        """Those of the participants table that weight or divide a sum."""
        grouping = filter(None, (each.allowed.group_column for each in self.mandates()))
        return list(dict.fromkeys([*self.summed_columns(), *grouping]))

    def summed_columns(self) -> list[str]:
        """Those of them whose cells a site's approval is bound to."""
        own = [column for task in self.all_tasks() for column in task.needs().columns]
        return [*self.agreement.settings.named_columns(), *own]

    def exposed_by(self, earlier: Collection[str]) -> list[str]:
        """The few sites in which its totals differ from a masked total over ``earlier``."""
        before, now = set(earlier), set(self.sites)
        differing = before - now if not self.sealing and before & now else before ^ now
        agreed = self.sealing and self.sealing.allows(before)
        return sorted(differing) if len(differing) < LEAST_SEALED and not agreed else []

    def rounds(self, task: str) -> int:
        """Of one run, with the greeting, any introduction, and the close."""
        return self.task(task).mandate().rounds + 2 + bool(self.sealing)

    def expected_rounds(self) -> int:
        """About how many requests a site answers when each task runs once."""
        return sum(map(self.rounds, self.tasks.names()))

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

    def check(self) -> None:
        """Refuse a plan that no consortium can run."""
        # A plan of an earlier protocol means the same, and is run in today's.
        if not 1 <= self.protocol_version <= PROTOCOL_VERSION:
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


#: What a new plan says of itself. Its hash covers these, so they rise only with a plan's meaning.
VERSIONS = {"format_version": Plan.latest_version, "protocol_version": 2}


def read_plan(path: Path) -> Plan:
    plan = read_record(path, Plan, "a plan from feddose consortium propose")
    with at(path):
        plan.check()
    return plan
