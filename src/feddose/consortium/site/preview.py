"""What an officer sees of a plan: a dry run that lists what would leave, and the page to sign."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import numpy as np

from feddose.analyses.task import Mandate, Task
from feddose.cohort.disclosure import class_sizes
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.setup import COVARIATES, guarantee_is_weak
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import FORMALITIES, Introduce
from feddose.consortium.shared.notices import EXACT_RISK, details_of, protection_of
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.audit import Parcel
from feddose.consortium.site.holdings import fingerprints
from feddose.consortium.site.spending import Spending
from feddose.core.compute import one_thread_each
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.message import Message, arrays_in
from feddose.core.progress import Progress
from feddose.core.wire import encode
from feddose.federation.coordinator import Fault, Federation
from feddose.federation.describe import Describe, Description
from feddose.federation.private import HeadCount
from feddose.federation.request import Among, Request, Withheld
from feddose.federation.simulation import LocalChannel, Site
from feddose.federation.summing import summand_of
from feddose.learning.catalogue import find_method
from feddose.learning.method import COLUMN_WORDS
from feddose.report.page import render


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
    #: What each private task is likely to give, under a heading for each assumed head count.
    forecasts: Mapping[str, Sequence[str]] = field(default_factory=dict)


# The dry run, on this site's data alone. Nothing leaves.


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
    #: Over all the sites, as the plan expects it.
    people: int | None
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
        if isinstance(reply, HeadCount):
            # What a private task asks follows from all the sites' sizes.
            sites = len(reply.by_site)
            return HeadCount(by_site=np.full(sites, max(reply.people, (self.people or 0) // sites)))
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
        sealed = scope.sealed and request.summed and not request.keeps_sites_apart
        sealed &= not (method and is_fitting and method.alone)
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
            recorder = _Recorder(
                {data.name: Site(data)}, executor, task, mandate, seen, plan.people
            )
            try:
                task.preview(
                    Federation(recorder, plan.agreement, "preview", minimum_group=1), progress
                )
            except InputError as error:
                # One site alone may lack the people or the variety that all together have.
                if error in recorder.errors:
                    raise
    return list(seen.values())


# The page to sign, and the note of which page an approval is of.


class _LatestPage(Record):
    """The note of the page that a plan's latest preview wrote."""

    checksummed = True
    page: Parcel
    #: The fingerprint of the people whom the page counts.
    people: str
    #: The date on the page.
    day: date


def _note_path(folder: SiteFolder, plan: Plan) -> Path:
    return folder.study(plan.digest) / "page.json"


def _page_path(folder: SiteFolder, page: Parcel) -> Path:
    """Name a page by its content, so that no later preview replaces one that was approved."""
    return folder.pages / f"{page.sha256[:16]}.html"


def _fingerprint(plan: Plan, cohort: Cohort) -> str:
    return " ".join(fingerprints(plan, cohort.people).values())


def _columns(plan: Plan, cohort: Cohort) -> list[str]:
    """Name the columns of this site's table that enter a sum."""
    mandates, is_number = plan.mandates.values(), plan.agreement.outcome.is_number
    read = {name for each in mandates for name in each.covariates}
    has_diagnosis = not is_number and any(each.methods for each in mandates)
    if any(each.is_exact and (each.methods or Describe in each.request_types) for each in mandates):
        read, has_diagnosis = {*COVARIATES}, bool(np.isfinite(cohort.people.labels).any())
    recorded = np.array(COVARIATES)[np.isfinite(cohort.people.covariates).any(axis=0)].tolist()
    covariates = [
        COLUMN_WORDS.get(each, each.replace("_", " ")) for each in recorded if each in read
    ]
    named = [COLUMN_WORDS.get(name, name) for name in plan.columns()]
    return list(dict.fromkeys([*["diagnosis"] * has_diagnosis, *covariates, *named]))


def request_rows(plan: Plan) -> list[tuple[str, str, str]]:
    """Describe each type of request that the site will answer: its name, reply and reader."""
    fitted_alone = {
        kind
        for name in plan.all_methods()
        if find_method(name).alone
        for kind in find_method(name)(plan.agreement).requests()
    }

    def lead_sees(kind: type[Request[Any]]) -> str:
        if not kind.summed:
            return "this site's" if kind.tells_of_one_site() else "nothing of people"
        is_apart = kind.keeps_sites_apart or kind in fitted_alone
        return "the total" if plan.sealing and not is_apart else "this site's"

    formalities = [kind for kind in FORMALITIES if plan.sealing or kind is not Introduce]
    return [
        *(
            (kind.wire_name, kind.told(plan.agreement), lead_sees(kind))
            for kind in plan.requests().values()
        ),
        *((kind.wire_name, kind.tells, "nothing of people") for kind in formalities),
    ]


def _render(folder: SiteFolder, cohort: Cohort, preview: Preview, day: date) -> bytes:
    plan = preview.plan
    return render(
        Path(__file__).with_name("approval.html.j2"),
        preview=preview,
        plan=plan,
        site=folder.membership().site,
        today=day,
        classes=class_sizes(cohort.people.labels).tolist(),
        left_out=len(cohort.excluded),
        columns=_columns(plan, cohort),
        series_only=plan.reads_windows(),
        details=details_of(plan),
        costs={task: protection_of(plan, task) for task in plan.private_tasks()},
        requests=request_rows(plan),
        has_own_results=any(kind.optional for kind in plan.requests().values()),
        exact_risk=EXACT_RISK,
        protects_little=guarantee_is_weak(plan.total_epsilon()),
    ).encode(errors="replace")


def write_page(folder: SiteFolder, cohort: Cohort, preview: Preview) -> Path:
    """Write the page to sign, note it as the plan's latest, and return its path."""
    plan, day = preview.plan, datetime.now(UTC).date()
    page = Parcel.of("Page", content := _render(folder, cohort, preview, day))
    write_atomically(_page_path(folder, page), content, private=True)
    _LatestPage(page=page, people=_fingerprint(plan, cohort), day=day).write(
        _note_path(folder, plan)
    )
    return _page_path(folder, page)


def current_page(folder: SiteFolder, cohort: Cohort, preview: Preview) -> Parcel | None:
    """Describe the latest preview's page, unless it was altered or would now read otherwise."""
    with suppress(InputError, OSError):
        latest = read_record(_note_path(folder, preview.plan), _LatestPage, "the note of a page")
        stored = _page_path(folder, latest.page).read_bytes()
        reads_the_same = stored == _render(folder, cohort, preview, latest.day)
        if reads_the_same and _fingerprint(preview.plan, cohort) == latest.people:
            return latest.page
    return None
