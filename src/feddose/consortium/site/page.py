"""The page that a site's officer signs, and the note of which page an approval is of."""

from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import numpy as np

from feddose.cohort.disclosure import class_sizes
from feddose.cohort.holding import Cohort
from feddose.cohort.setup import COVARIATES, guarantee_is_weak
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import FORMALITIES, Introduce
from feddose.consortium.shared.notices import EXACT_RISK, cuts_of
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.audit import Parcel
from feddose.consortium.site.holdings import fingerprint
from feddose.consortium.site.preview import Preview
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.message import added
from feddose.federation.describe import Describe
from feddose.federation.request import Request
from feddose.learning.catalogue import find_method
from feddose.learning.method import COLUMN_WORDS
from feddose.report.page import render


class _Shown(Record):
    checksummed = True
    page: Parcel
    #: The fingerprint of the people whom the page counts.
    people: str
    day: date | None = added(None)


def _note(folder: SiteFolder, plan: Plan) -> Path:
    return folder.study(plan.digest) / "page.json"


def _path(folder: SiteFolder, page: Parcel) -> Path:
    """Named by its content, so that no later preview replaces a page that was approved."""
    return folder.pages / f"{page.sha256[:16]}.html"


def _people(plan: Plan, cohort: Cohort) -> str:
    return fingerprint(cohort.people, plan.summed_columns())


def _columns(plan: Plan, cohort: Cohort) -> list[str]:
    """Those of this site's table that enter a sum. A private task reads no other covariate."""
    held = np.array(COVARIATES)[np.isfinite(cohort.people.covariates).any(axis=0)].tolist()
    own = [COLUMN_WORDS.get(name, name.replace("_", " ")) for name in held]
    named = [COLUMN_WORDS.get(name, name) for name in plan.columns()]
    if plan.private_tasks() == plan.tasks.names():
        settings = plan.agreement.settings
        motion = [COLUMN_WORDS["mean_fd"]] * bool(settings.analysis.adjust_for)
        return [settings.outcome.column or "diagnosis", *motion]
    if not any(each.methods or Describe in each.request_types for each in plan.mandates.values()):
        return named
    diagnosis = ["diagnosis"] * bool(np.isfinite(cohort.people.labels).any())
    return list(dict.fromkeys([*diagnosis, *own, *named]))


def request_rows(plan: Plan) -> list[tuple[str, str, str]]:
    """Each type of request that the site will answer: its name, its reply, and who sees that."""
    alone = {
        kind
        for task in plan.all_tasks()
        for name in task.mandate().methods
        if find_method(name).alone
        for kind in find_method(name)(plan.agreement).requests()
    }

    def seen(kind: type[Request[Any]]) -> str:
        if not kind.summed:
            return "this site's" if kind.tells_of_one_site() else "nothing of people"
        return "the total" if plan.sealing and kind not in alone else "this site's"

    formal = [kind for kind in FORMALITIES if plan.sealing or kind is not Introduce]
    return [
        *(
            (kind.wire_name, kind.told(plan.agreement), seen(kind))
            for kind in plan.requests().values()
        ),
        *((kind.wire_name, kind.tells, "nothing of people") for kind in formal),
    ]


def _content(folder: SiteFolder, cohort: Cohort, found: Preview, day: date) -> bytes:
    plan = found.plan
    return render(
        Path(__file__).with_name("approval.html.j2"),
        found=found,
        plan=plan,
        site=folder.membership().site,
        today=day,
        classes=class_sizes(cohort.people.labels).tolist(),
        left_out=len(cohort.excluded),
        columns=_columns(plan, cohort),
        series_only=any(task.needs().windows for task in plan.all_tasks()),
        cuts=cuts_of(plan),
        requests=request_rows(plan),
        has_own_results=any(kind.optional for kind in plan.requests().values()),
        exact_risk=EXACT_RISK,
        protects_little=guarantee_is_weak(plan.total_epsilon()),
    ).encode(errors="replace")


def write_page(folder: SiteFolder, cohort: Cohort, found: Preview) -> Path:
    plan, day = found.plan, datetime.now(UTC).date()
    page = Parcel.of("Page", content := _content(folder, cohort, found, day))
    write_atomically(_path(folder, page), content, private=True)
    _Shown(page=page, people=_people(plan, cohort), day=day).write(_note(folder, plan))
    return _path(folder, page)


def current_page(folder: SiteFolder, cohort: Cohort, found: Preview) -> Parcel | None:
    """The latest preview's, unless it was altered or would now read otherwise."""
    with suppress(InputError, OSError):
        shown = read_record(_note(folder, found.plan), _Shown, "the note of a page")
        kept = _path(folder, shown.page).read_bytes()
        same = shown.day and kept == _content(folder, cohort, found, shown.day)
        if same and _people(found.plan, cohort) == shown.people:
            return shown.page
    return None
