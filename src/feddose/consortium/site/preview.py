"""A dry run on one site's own data, which lists what would leave. Nothing does."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feddose.analyses.task import Mandate, Task
from feddose.cohort.holding import SiteData
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.spending import Spending
from feddose.core.compute import one_thread_each
from feddose.core.errors import InputError
from feddose.core.message import Message, arrays_in
from feddose.core.progress import Progress
from feddose.core.wire import encode
from feddose.federation.coordinator import Fault, Federation
from feddose.federation.describe import Description
from feddose.federation.request import Among, Request, Withheld
from feddose.federation.simulation import LocalChannel, Site
from feddose.federation.summing import summand_of
from feddose.learning.catalogue import find_method


@dataclass(frozen=True)
class ReplySummary:
    """One type of reply, at its largest, and how often the dry run of ``step`` sent it.

    A step is a method, or else a task.
    """

    step: str
    type: str
    #: Each field, with its shape if it is an array.
    fields: dict[str, tuple[int, ...] | None]
    size: int
    count: int
    #: Whether the lead gets it only inside a total, masked.
    sealed: bool = False


@dataclass(frozen=True)
class Preview:
    """What a plan would mean for one site."""

    plan: Plan
    people: int
    minimum_group: int
    replies: list[ReplySummary]
    #: Each way in which the lead could get more than the totals of all the sites.
    warnings: tuple[str, ...] = ()
    #: What a private plan would take from the site's ledger.
    spending: Spending | None = None
    #: All this in plain words, to print and sign.
    page: Path | None = None
    #: Warnings about the site's own data. They may name people, so the page leaves them out.
    data_warnings: tuple[str, ...] = ()


def _shapes_of(reply: Message) -> dict[str, tuple[int, ...] | None]:
    shapes = {place: array.shape for place, array in arrays_in(reply)}
    plain = [name for name, _ in reply if not any(place[0] == name for place in shapes)]
    arrays = {".".join(map(str, place)): shape for place, shape in shapes.items()}
    return {**dict.fromkeys(plain), **arrays}


@dataclass(frozen=True)
class _Recorder(LocalChannel):
    """A channel to the site itself, which notes each reply that would leave."""

    task: Task[Any, Any]
    mandate: Mandate
    #: By the step and the type of reply.
    seen: dict[tuple[str, str], ReplySummary]
    #: The errors of the site's own steps, as opposed to those of a lead's use of their totals.
    errors: list[InputError] = field(default_factory=list)

    def answer(self, site: str, request: Request[Any]) -> Message | Fault:
        try:
            reply = self.members[site].handle(request)
        except InputError as error:
            self.errors.append(error)
            raise
        if type(request) in self.mandate.request_types:
            self._note(request, reply)
        # One site may hold a single class, which would stop a whole study.
        return reply.model_copy(update={"cases": None}) if type(reply) is Description else reply

    def _note(self, request: Request[Any], reply: Message) -> None:
        scope, leaving = self.task.scope, reply
        if request.summed and not isinstance(reply, Withheld):
            # The size of a word depends on the number of sites.
            among_all = request.model_copy(update={"among": Among(sites=scope.sites)})
            leaving = summand_of(among_all, reply, request.quantities(scope.agreement))
        step, kind = request.at.method, reply.wire_name
        method = find_method(step)(scope.agreement) if step in self.mandate.methods else None
        is_fitting = method is not None and type(request) in method.requests()
        sealed = scope.sealed and request.summed and not (method and is_fitting and method.alone)
        step = step if is_fitting else self.task.name
        summary = ReplySummary(step, kind, _shapes_of(reply), len(encode(leaving)), 0, sealed)
        earlier = self.seen.get((step, kind), summary)
        largest = max(earlier, summary, key=lambda each: each.size)
        self.seen[step, kind] = replace(largest, count=earlier.count + 1)


def dry_run(data: SiteData, plan: Plan, progress: Progress) -> list[ReplySummary]:
    """Run each of the plan's tasks on this site alone, and describe the replies."""
    seen: dict[tuple[str, str], ReplySummary] = {}
    with one_thread_each(), ThreadPoolExecutor(1) as executor:
        for task in plan.all_tasks():
            mandate = plan.mandates[task.name]
            recorder = _Recorder({data.name: Site(data)}, executor, task, mandate, seen)
            try:
                task.preview(
                    Federation(recorder, plan.agreement, "preview", minimum_group=1), progress
                )
            except InputError as error:
                # One site alone may lack the people or the variety that all together have.
                if error in recorder.errors:
                    raise
    return list(seen.values())
