"""Reading every scan of a study: what is usable, what is left out, and what is wrong."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from feddose.core.errors import InputError
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, quote, refuse, shareable, some
from feddose.core.workers import in_order
from feddose.study.checks.findings import (
    Findings,
    Inspector,
    Traits,
    families,
    related_pairs,
    traits_of,
)
from feddose.study.checks.resemblance import Matrix
from feddose.study.load import Study
from feddose.study.records import Atlas, Exclusion, Result, Scan, Screening, UsableScan
from feddose.study.scans.align import UnknownRegionsError
from feddose.study.scans.cache import Fields, ReadingCache
from feddose.study.scans.discovery import Outline, discover_atlas, outline, require_same_regions
from feddose.study.scans.readers import read_series
from feddose.study.scans.reading import ScanReader, unusable_person, unusable_scan, with_facts
from feddose.study.spec.schema import Kind, Scans, SiteSchema
from feddose.study.spec.settings import ConnectivitySettings
from feddose.study.tables.participants import Entry, beside
from feddose.study.tables.regions import UnreadColumns


@dataclass(frozen=True)
class Usable(Generic[Result]):
    cached: Path
    #: What its sidecars say of the person.
    facts: dict[str, Any]
    tr: float
    result: Result
    traits: Traits
    correlations: Matrix


@dataclass(frozen=True)
class Unusable:
    cached: Path | None
    kind: str
    reason: str


@dataclass(frozen=True)
class Unreadable:
    """In place of an error, whose traceback would keep the file's content in memory."""

    message: str
    unknown_labels: Sequence[str]


def _part(kind: Any, found: Fields) -> Any:
    return kind(**{each.name: found[each.name] for each in fields(kind)})


@dataclass(frozen=True)
class Examiner(Generic[Result]):
    """Safe in any thread, and in a worker process if ``compute`` is."""

    reader: ScanReader
    cache: ReadingCache
    schema: SiteSchema
    settings: ConnectivitySettings
    compute: Callable[[Scan], Result]

    def _read(self, entry: Entry, kind: Kind) -> Fields:
        scan, facts = self.reader.read(entry.file, entry.stated_trs, entry.outliers, kind)
        found = vars(scan) | {"facts": facts}
        if scan.present_regions.sum() > 1:
            traits, correlations = traits_of(scan)
            found |= vars(traits) | {"correlations": correlations}
        return found

    def __call__(self, entry: Entry) -> Usable[Result] | Unusable | Unreadable:
        person, rules = entry.participant, self.schema.exclude
        if unusable := unusable_person(person, rules):
            return Unusable(None, *unusable)
        kind = self.schema.scans.kind_at(person.site)
        try:
            files, of_project = self.reader.sources(entry.file, entry.outliers)
            details = kind, [tr for tr, _ in entry.stated_trs], bool(entry.outliers), of_project
            found, cached = self.cache.get(files, details, lambda: self._read(entry, kind))
            scan, facts = _part(Scan, found), found["facts"]
            unusable = unusable_person(with_facts(person, facts), rules) or unusable_scan(
                scan, self.settings, rules
            )
        except InputError as error:
            return Unreadable(
                str(error), error.labels if isinstance(error, UnknownRegionsError) else ()
            )
        if unusable:
            return Unusable(cached, *unusable)
        traits = _part(Traits, found)
        return Usable(cached, facts, scan.tr, self.compute(scan), traits, found["correlations"])


Outcome = TypeVar("Outcome")

_STATIC = (
    ", or use a model without dynamics: write dynamic = false under [model] in the study file "
    "that trains it, which in a consortium is the lead's"
)


@dataclass(frozen=True)
class Survey(Generic[Result]):
    """A screening that went on past its problems.

    ``entries`` are the usable scans, in the order by which ``findings`` gives their places.
    """

    screening: Screening[Result]
    problems: list[str]
    entries: list[Entry]
    findings: Findings
    reader: ScanReader


@dataclass(frozen=True)
class _Passed(Generic[Result]):
    entry: Entry
    tr: float
    result: Result


def screen(
    study: Study,
    compute: Callable[[Scan], Result],
    *,
    jobs: int = 1,
    progress: Progress = silent,
    atlas: Atlas | None = None,
    windows: bool | None = None,
    may_be_empty: bool = False,
    portable: bool = True,
) -> Screening[Result]:
    """Read each scan and call ``compute`` on the usable ones, on ``jobs`` cores.

    ``portable`` says whether ``compute`` may be called in another process.
    With ``atlas``, scans are aligned to it, and a study of another atlas is refused.
    ``windows`` says whether the caller needs more than the whole scan; by default, the study's
    ``model.dynamic`` does. One ``InputError`` lists every problem, which a study without a
    usable scan is, unless it ``may_be_empty``.
    """
    found = survey(
        study,
        compute,
        jobs=jobs,
        progress=progress,
        atlas=atlas,
        windows=windows,
        may_be_empty=may_be_empty,
        portable=portable,
    )
    refuse(found.problems)
    return found.screening


def survey(
    study: Study,
    compute: Callable[[Scan], Result],
    *,
    jobs: int = 1,
    progress: Progress = silent,
    atlas: Atlas | None = None,
    windows: bool | None = None,
    may_be_empty: bool = False,
    portable: bool = True,
) -> Survey[Result]:
    """As ``screen``, but the problems of single scans are returned rather than raised."""
    if study.settings.model.dynamic if windows is None else windows:
        require_series(study, "the model reads windows, since its model.dynamic is true", _STATIC)
    warnings = [*study.warnings, *map(shareable, _matrix_warnings(study))]
    own_atlas = study.atlas or atlas
    cached: list[Path] = []
    if own_atlas is None:
        own_atlas, notes, cached = _atlas_from_scans(study, jobs, progress)
        warnings += notes
    table = beside(study.path, study.schema.regions or study.path.name)
    has_table = study.atlas and study.schema.regions
    unread = UnreadColumns.of(table) if has_table else UnreadColumns(table, {})
    warnings += unread.warnings(own_atlas)
    with at(table):
        reader = ScanReader(own_atlas, study.schema.scans, atlas if study.atlas else None)

    atlases = (each.model_dump_json() for each in (own_atlas, atlas or own_atlas))
    cache = ReadingCache(study.schema.scans.model_dump_json(), *atlases)
    examine = Examiner(reader, cache, study.schema, study.settings.connectivity, compute)
    inspector = Inspector()
    passed: list[_Passed[Result]] = []
    left_out, problems = [], []
    with closing(in_order(examine, study.entries, jobs, portable=portable)) as outcomes:
        for entry, outcome in _reporting(study.entries, outcomes, progress, "Reading scans"):
            person = entry.participant
            if isinstance(outcome, Unreadable):
                who = quote(person.participant_id)
                if not (of_table := unread.holding(outcome.unknown_labels)):
                    problems.append(f"{entry.file} ({who}, row {entry.line}): {outcome.message}")
                elif of_table not in problems:
                    problems.append(of_table)
                continue
            cached += filter(None, [outcome.cached])
            if isinstance(outcome, Unusable):
                reason = f"{entry.file.name}: {outcome.reason}"
                left_out.append(Exclusion(person.participant_id, person.site, outcome.kind, reason))
            else:
                known = replace(entry, participant=with_facts(person, outcome.facts))
                passed.append(_Passed(known, outcome.tr, outcome.result))
                inspector.add(known.participant, outcome.traits, outcome.correlations)
    ids = [item.entry.participant.participant_id for item in passed]
    used = set(ids)
    excluded = [
        *study.excluded,
        *(
            replace(item, reason=f"only the run {item.reason}; the person's other runs are used")
            if item.participant_id in used
            else item
            for item in left_out
        ),
    ]
    excluded.sort(key=lambda item: (item.site, item.participant_id, item.kind))
    if not (passed or problems or may_be_empty):
        kinds = Counter(item.kind for item in excluded)
        problems.append(
            f"{study.path}: no scan is usable"
            + "".join(f"; {kind}: {count:,}" for kind, count in kinds.items())
            + "".join(f". For example, {item.reason}" for item in excluded[:1])
            + "."
        )
    found = inspector.findings(
        atlas or own_atlas, study.minimum_group, study.settings.reporting.groups
    )
    relatives = related_pairs([item.entry.participant for item in passed])
    kin = families(ids, [*found.duplicates_within_sites, *relatives])
    scans = [
        UsableScan(item.entry.participant, item.tr, family, item.result)
        for item, family in zip(passed, kin, strict=True)
    ]
    scans.sort(key=lambda scan: scan.participant.site)
    screening = Screening(
        atlas or own_atlas,
        tuple(scans),
        tuple(excluded),
        (*warnings, *found.warnings),
        tuple(cached),
    )
    return Survey(screening, problems, [item.entry for item in passed], found, reader)


def _kind(study: Study, entry: Entry) -> Kind:
    return study.schema.scans.kind_at(entry.participant.site)


def _matrix_sites(study: Study) -> list[str]:
    return sorted({e.participant.site for e in study.entries if _kind(study, e) != "series"})


def require_series(study: Study, need: str, other_way: str = "") -> None:
    """Refuse a study with matrices. ``need`` says what takes a time course."""
    if sites := _matrix_sites(study):
        raise InputError(
            f"{study.path}: by scans.kind, the scans of {some(sites, 3)} are connectivity "
            f"matrices, which have no dynamics, but {need}. Give the time series{other_way}."
        )


def _matrix_warnings(study: Study) -> list[str]:
    warnings = []
    if "dynamic" not in study.settings.model.model_fields_set and not study.settings.model.dynamic:
        warnings.append(
            "scans.kind names matrices, which have no dynamics, so model.dynamic is false: only "
            "the whole scan is used. To confirm it, write dynamic = false under [model]."
        )
    if study.schema.exclude.seconds_below and _matrix_sites(study):
        warnings.append("A matrix has no length, so exclude.seconds_below leaves out none.")
    return warnings


def _reporting(
    entries: Sequence[Entry], outcomes: Iterator[Outcome], progress: Progress, task: str
) -> Iterator[tuple[Entry, Outcome]]:
    for done, pair in enumerate(zip(entries, outcomes, strict=True), 1):
        progress(task, done, len(entries))
        yield pair


def _outline(cache: ReadingCache, options: Scans, entry: Entry) -> tuple[Outline, Path] | None:
    kind = options.kind_at(entry.participant.site)

    def read() -> Fields:
        return vars(outline(read_series(entry.file, options.variable, kind), options))

    try:
        fields, cached = cache.get([entry.file], kind, read)
    except InputError:
        return None  # Reported when the scan is read for use.
    return Outline(**fields), cached


def _atlas_from_scans(
    study: Study, jobs: int, progress: Progress
) -> tuple[Atlas, list[str], list[Path]]:
    options = study.schema.scans
    look = partial(_outline, ReadingCache("outline", options.model_dump_json()), options)
    with closing(in_order(look, study.entries, jobs)) as looked:
        found = _reporting(study.entries, looked, progress, "Finding the regions")
        cached = [item for _, item in found if item]
    outlines = [own for own, _ in cached]
    with at(study.path):
        if study.schema.privacy.epsilon is not None:
            require_same_regions(outlines)
        atlas, notes = discover_atlas(outlines) if outlines else (Atlas.numbered(0), [])
    return atlas, notes, [path for _, path in cached]
