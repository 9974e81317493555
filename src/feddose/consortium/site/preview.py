"""A dry run on one site's own data, which lists what would leave. Nothing does."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feddose.analyses.task import Task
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
class Leaving:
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
    plan: Plan
    people: int
    minimum_group: int
    replies: list[Leaving]
    #: Each way in which the lead could get more than the totals of all the sites.
    warnings: tuple[str, ...] = ()
    #: What a private plan would take from the site's ledger.
    spending: Spending | None = None
    #: All this in plain words, to print and sign.
    page: Path | None = None
    #: Doubts about the site's own data. They may name people, so the page leaves them out.
    data_warnings: tuple[str, ...] = ()


def _fields(reply: Message) -> dict[str, tuple[int, ...] | None]:
    arrays = {place: array.shape for place, array in arrays_in(reply)}
    plain = [name for name, _ in reply if not any(place[0] == name for place in arrays)]
    return {**dict.fromkeys(plain), **{".".join(map(str, p)): s for p, s in arrays.items()}}


@dataclass(frozen=True)
class _Recorder(LocalChannel):
    task: Task[Any, Any]
    seen: dict[tuple[str, str], Leaving]
    #: Those of the site's own steps, as opposed to what a lead makes of their totals.
    errors: list[InputError] = field(default_factory=list)

    def answer(self, site: str, request: Request[Any]) -> Message | Fault:
        try:
            reply = self.members[site].handle(request)
        except InputError as error:
            self.errors.append(error)
            raise
        if type(request) in self.task.mandate().request_types:
            self._note(request, reply)
        # One site may hold a single class, which would stop a whole study.
        return reply.model_copy(update={"cases": None}) if type(reply) is Description else reply

    def _note(self, request: Request[Any], reply: Message) -> None:
        scope, leaving = self.task.scope, reply
        if request.summed and not isinstance(reply, Withheld):
            # The size of a word depends on the number of sites.
            whole = request.model_copy(update={"among": Among(sites=scope.sites)})
            leaving = summand_of(whole, reply, request.quantities(scope.agreement))
        step, kind = request.at.method, reply.wire_name
        method = find_method(step)(scope.agreement) if step in self.task.mandate().methods else None
        fitting = method is not None and type(request) in method.requests()
        sealed = scope.sealed and request.summed and not (method and fitting and method.alone)
        step = step if fitting else self.task.name
        now = Leaving(step, kind, _fields(reply), len(encode(leaving)), 0, sealed)
        before = self.seen.get((step, kind), now)
        largest = max(before, now, key=lambda each: each.size)
        self.seen[step, kind] = replace(largest, count=before.count + 1)


def dry_run(data: SiteData, plan: Plan, progress: Progress) -> list[Leaving]:
    seen: dict[tuple[str, str], Leaving] = {}
    with one_thread_each(), ThreadPoolExecutor(1) as executor:
        for task in plan.all_tasks():
            recorder = _Recorder({data.name: Site(data)}, executor, task, seen)
            try:
                task.preview(
                    Federation(recorder, plan.agreement, "preview", minimum_group=1), progress
                )
            except InputError as error:
                # One site alone may lack the people or the variety that all together have.
                if error in recorder.errors:
                    raise
    return list(seen.values())
