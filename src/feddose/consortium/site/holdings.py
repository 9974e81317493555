"""A site's own people under a plan, and the note of who they were when it was approved."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from feddose.cohort.columns import cells, selected
from feddose.cohort.holding import Cohort, SiteData, read_cohort
from feddose.cohort.people import People
from feddose.cohort.questions import require_answerable_at_site
from feddose.cohort.setup import DEFAULT_DELTA
from feddose.connectivity.cache import CachedSummary
from feddose.connectivity.summary import Features, MeanOfRuns
from feddose.consortium.shared.folders import Membership, SiteFolder
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record, read_record
from feddose.consortium.site.policy import Policy
from feddose.core.compute import check_device, job_count, one_thread_each
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.progress import Progress, silent
from feddose.core.wording import quote, some
from feddose.study.cells import code
from feddose.study.load import Study, load_study


class Holdings(Record):
    checksummed = True
    #: Of the people whom the officer approved for. A change is refused.
    fingerprint: str = ""
    #: The files that the study put in the cache, to purge on withdrawal.
    cached: tuple[str, ...] = ()


def _require_same_settings(study: Study, plan: Plan) -> None:
    """A site's file may leave the shared settings out, but may not contradict them."""
    for name, table in study.settings:
        agreed = getattr(plan.agreement.settings, name)
        for key in sorted(table.model_fields_set):
            if getattr(table, key) != getattr(agreed, key):
                raise RefusedError(
                    "settings",
                    f"{study.path}: {name}.{key} is {getattr(table, key)}, and the plan's is "
                    f"{getattr(agreed, key)}. Remove it from this file, or ask the lead.",
                )


def _require_own_budget(study: Study, plan: Plan) -> None:
    """An epsilon in a site's file is never passed over in silence."""
    own, agreed = study.schema.privacy, plan.agreement.guarantee
    if own.epsilon is None:
        return
    if (
        agreed is None
        or agreed.epsilon > own.epsilon
        or agreed.delta > (own.delta or DEFAULT_DELTA)
    ):
        raise RefusedError(
            "settings",
            f"{study.path}: [privacy] asks for epsilon {own.epsilon:g} at delta "
            f"{own.delta or DEFAULT_DELTA:g}, and the plan's guarantee is weaker or missing. "
            "Remove it from this file, or ask the lead.",
        )


def _require_same_atlas(study: Study, plan: Plan) -> None:
    if study.atlas is None:
        return
    agreed = plan.agreement.atlas
    own, theirs = ({code(r.id): r.id for r in atlas.regions} for atlas in (study.atlas, agreed))
    found = []
    if len(own) != len(theirs):
        found.append(f"it has {len(own):,} regions, and the plan {len(theirs):,}")
    if agreed.identified:
        extra = [f"its region {quote(own[k])} is not in the plan" for k in own if k not in theirs]
        lacking = [f"it lacks the plan's region {quote(theirs[k])}" for k in theirs if k not in own]
        found += [*extra[:1], *lacking[:1]]
    if found:
        raise RefusedError(
            "atlas",
            f"{study.path} has another atlas than the plan: {'; '.join(found)}. Use the lead's "
            "region table, and time series that were extracted with its atlas.",
        )


def _reads_windows(plan: Plan) -> bool:
    return any(task.needs().windows for task in plan.all_tasks())


def read_own_cohort(membership: Membership, plan: Plan, progress: Progress = silent) -> Cohort:
    """Raises ``RefusedError``, whose text may name people and paths."""
    # That a private plan is refused would tell of the people, so nobody may be left of it.
    site, private = membership.site, bool(plan.private_tasks())
    if site not in plan.sites:
        raise RefusedError(
            "study", f"The plan is for {some(plan.sites)}, not {quote(site)}. Ask the lead."
        )
    try:
        check_device(membership.device)
        need = any(task.needs_diagnosis for task in plan.all_tasks())
        need &= not plan.agreement.outcome.is_number
        study = load_study(
            Path(membership.study),
            overrides=membership.overrides,
            need_diagnosis=need or "optional",
        )
        _require_same_settings(study, plan)
        _require_own_budget(study, plan)
        _require_same_atlas(study, plan)
        own = replace(
            study,
            settings=plan.agreement.settings,
            entries=tuple(each for each in study.entries if each.participant.site == site),
            excluded=tuple(each for each in study.excluded if each.site == site),
        )
        with one_thread_each():
            cohort = read_cohort(
                selected(own, whole=False, private=private).doubting(plan.summed_columns()),
                jobs=job_count(None),
                device=membership.device,
                progress=progress,
                atlas=plan.agreement.atlas,
                windows=_reads_windows(plan),
                may_be_empty=private,
                kept={kind for task in plan.all_tasks() for kind in task.needs().kept},
            )
    except InputError as error:
        raise RefusedError("data", str(error)) from None
    agreement = cohort.agreement.model_copy(update={"guarantee": plan.agreement.guarantee})
    return replace(cohort, agreement=agreement)


def under_policy(cohort: Cohort, policy: Policy) -> Cohort:
    return replace(cohort, minimum_group=max(cohort.minimum_group, policy.minimum_group))


def own_site_data(membership: Membership, cohort: Cohort) -> SiteData:
    return replace(cohort.site_data(membership.site, cohort.people), secret=membership.secret)


def require_answerable(plan: Plan, cohort: Cohort, data: SiteData) -> None:
    """Not for a private task: whether this fails depends on single people."""
    try:
        require_answerable_at_site(cohort)
        for task in plan.all_tasks():
            task.review(data)
    except InputError as error:
        raise RefusedError("selection", str(error)) from None


def _cached(features: Features) -> list[CachedSummary]:
    if isinstance(features, MeanOfRuns):
        return [scan for run in features.runs for scan in _cached(run)]
    return [features] if isinstance(features, CachedSummary) else []


def fingerprint(people: People, columns: Sequence[str] = ()) -> str:
    """``columns`` are those that the plan weights or divides the people by."""
    digest = hashlib.sha256()
    for person in people.members:
        row, scans = person.participant, [scan.path.name for scan in _cached(person.features)]
        digest.update(repr((row.participant_id, row.label, person.family, scans)).encode())
        digest.update(repr(person.covariates.tolist()).encode())
    for column in columns:
        digest.update(repr(cells([each.participant for each in people.members], column)).encode())
        for person in (each for each in people.members if each.later_runs):
            # Runs that differ are averaged. Where they agree, the digest is the first's alone.
            if len(set(texts := cells([person.participant, *person.later_runs], column))) > 1:
                digest.update(repr((person.participant.participant_id, texts)).encode())
    return digest.hexdigest()


def _path(folder: SiteFolder, digest: str) -> Path:
    return folder.study(digest) / "holdings.json"


def read_holdings(folder: SiteFolder, digest: str) -> Holdings:
    path = _path(folder, digest)
    try:
        return read_record(path, Holdings, "a site's holdings") if path.exists() else Holdings()
    except InputError:
        raise DamagedFileError(
            f"{path} is damaged. Restore it from a backup, or delete it and approve the plan again."
        ) from None


def require_same_people(folder: SiteFolder, plan: Plan, people: People) -> None:
    approved = read_holdings(folder, plan.digest).fingerprint
    if fingerprint(people, plan.summed_columns()) != approved:
        lost = f"{_path(folder, plan.digest)} does not say whom the site approved for"
        raise RefusedError(
            "changed",
            f"{'The usable people or their scans have changed' if approved else lost}. Preview and "
            "approve the study again. That discards its unfinished runs, so the lead must then "
            "start a new one.",
        )


def note_holdings(
    folder: SiteFolder,
    digest: str,
    people: People,
    *,
    approved: bool,
    columns: Sequence[str] = (),
    readings: Sequence[Path] = (),
) -> None:
    before = read_holdings(folder, digest)
    scans = [scan for person in people.members for scan in _cached(person.features)]
    files = {str(path.absolute()) for scan in scans for path in scan.files if path.exists()}
    Holdings(
        fingerprint=fingerprint(people, columns) if approved else before.fingerprint,
        cached=tuple(sorted({*before.cached, *files, *map(str, readings)})),
    ).write(_path(folder, digest))
