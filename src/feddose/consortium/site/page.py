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
from feddose.consortium.shared.notices import EXACT_RISK, details_of
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.audit import Parcel
from feddose.consortium.site.holdings import fingerprint
from feddose.consortium.site.preview import Preview
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.federation.describe import Describe
from feddose.federation.request import Request
from feddose.learning.catalogue import find_method
from feddose.learning.method import COLUMN_WORDS
from feddose.report.page import render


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
    return fingerprint(cohort.people, plan.summed_columns())


def _columns(plan: Plan, cohort: Cohort) -> list[str]:
    """Name the columns of this site's table that enter a sum."""
    if plan.private_tasks() == plan.tasks.names():
        # A private task reads no other covariate.
        settings = plan.agreement.settings
        motion = [COLUMN_WORDS["mean_fd"]] if settings.analysis.adjust_for else []
        return [settings.outcome.column or "diagnosis", *motion]
    named = [COLUMN_WORDS.get(name, name) for name in plan.columns()]
    if not any(each.methods or Describe in each.request_types for each in plan.mandates.values()):
        return named
    recorded = np.array(COVARIATES)[np.isfinite(cohort.people.covariates).any(axis=0)].tolist()
    covariates = [COLUMN_WORDS.get(name, name.replace("_", " ")) for name in recorded]
    diagnosis = ["diagnosis"] if np.isfinite(cohort.people.labels).any() else []
    return list(dict.fromkeys([*diagnosis, *covariates, *named]))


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
        return "the total" if plan.sealing and kind not in fitted_alone else "this site's"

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
