"""Recognising a pipeline's files, and describing each set of them with one pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from feddose.study.cells import code
from feddose.study.spec.schema import Kind
from feddose.study.tables.matching import are_copies, id_key

_BIDS = r"sub-(?P<id>[^_]+)(?=_).*"
_CORRELATIONS = {
    "HALFpipe": _BIDS + r"_feature-.*_desc-correlation_matrix\.tsv(\.gz)?",
    "giga_connectome": _BIDS + r"_meas-PearsonCorrelation_.*relmat\.tsv",
    "XCP-D": _BIDS + r"-pearsoncorrelation_(.*_)?((rel|con)mat\.tsv|\w+\.pconn\.nii)",
    "C-PAC": _BIDS + r"_desc-Pearson[^_]*_correlations\.tsv",
    "DPABI": r"ROICorrelation_(?!FisherZ_)(?P<id>.+)\.(mat|txt)",
}

_BIDS_REPEAT = re.compile(r"(?:ses|acq|ce|rec|dir|run|echo)-[^_.]+")
_COUNTERS = re.compile(r"(?<![a-z])((?:session|ses|rest|run|scan)[_-]?)\d+|(?<=_)\d{3}(?=\.netts)")
_VISIT_COUNTERS = re.compile(r"(?<![a-z])((?:sess|visit|wave|timepoint)[_-]?)\d+", re.IGNORECASE)
_SUBJECT_LABEL = re.compile(r"(?<![^\W_])sub-[^\W_]+")
_NO_ID_AFTER = re.compile(r"(?<![a-z])(?:session|ses|run|echo)[_-]?$", re.IGNORECASE)
_LONGEST_ID_IN_WORDS = 8
#: Marks the id's place in a path.
_ID = "\0"
#: Marks the place of a column that names the visit, on both sides of its heading.
_VISIT = "\1"
_WORD = re.compile(r"\d+|[^\W\d_]+")
_LONGEST_VISIT_IN_WORDS = 5
#: A place in the paths names the visit if, in this share of them, it has one of the person's.
_NAMING_SHARE = 0.9

#: By a person's ``id_key`` and a ``visit_word`` in their rows, the headings of its columns.
VisitWords: TypeAlias = Mapping[tuple[str, str], Collection[str]]


@dataclass(frozen=True)
class Pipeline:
    """A pipeline, and a regular expression for its files' names, with the group ``id``.

    ``numbered`` files are named by their place in a list, which is no participant's id.
    """

    name: str
    file_name: str
    numbered: bool = False
    kind: Kind = "series"


ABIDE_PCP = Pipeline("ABIDE PCP", r"(?:.+_)?(?P<id>[^_]+)_rois_\w+\.1D")
ATHENA = Pipeline("ADHD-200 Athena", r"sf?nwmrda(?P<id>\d+)_session_.*_TCs\.1D")
DPABI = Pipeline("DPABI", r"ROISignals_(?P<id>.+)\.(mat|txt)")
PIPELINES = (
    ABIDE_PCP,
    ATHENA,
    Pipeline("HALFpipe", _BIDS + r"_feature-.*_timeseries\.tsv(\.gz)?"),
    Pipeline("giga_connectome", _BIDS + r"_desc-denoise[^_]*_timeseries\.tsv"),
    Pipeline("XCP-D", _BIDS + r"_stat-mean(_[a-z]+-[^_]+)*_timeseries\.(tsv|ptseries\.nii)"),
    Pipeline("C-PAC", _BIDS + r"_desc-Mean[^_]*_timeseries\.1D"),
    Pipeline("BIDS derivatives", _BIDS + r"_(seg|atlas)-.*timeseries\.tsv(\.gz)?"),
    Pipeline("CIFTI", _BIDS + r"\.ptseries\.nii"),
    DPABI,
    Pipeline("CONN", r"ROI_Subject(?P<id>\d+)_Condition000\.mat", numbered=True),
    Pipeline("FSL dual regression", r"dr_stage1_subject(?P<id>\d+)\.txt", numbered=True),
    *(Pipeline(name, files, kind="correlation") for name, files in _CORRELATIONS.items()),
    Pipeline("DPABI", r"ROICorrelation_FisherZ_(?P<id>.+)\.(mat|txt)", kind="fisher-z"),
    Pipeline(
        "CONN", r"resultsROI_Subject(?P<id>\d+)_Condition\d+\.mat", numbered=True, kind="fisher-z"
    ),
)
PLAIN = Pipeline(
    "plain files", r".*?\.(1D|netts|txt|csv|tsv|dat|npy|mat|(ptseries|pconn)\.nii)(\.gz)?"
)


@dataclass
class FolderLayout:
    """Files that differ only in person and run, such as those of one atlas and one task.

    ``people`` gives the id in each file's path, as an ``id_key``.
    """

    pipeline: Pipeline
    ending: str
    people: dict[str, str] = field(default_factory=dict)
    folders: set[tuple[str, ...]] = field(default_factory=set)
    beginnings: set[str] = field(default_factory=set)

    @property
    def ids(self) -> set[str]:
        return set(self.people.values())

    def pattern(self, column: str) -> str:
        """Return the ``scans.files`` that matches the set, with ``column`` in the id's place."""
        levels = list(zip(*self.folders, strict=False))
        if _all_alike(map(len, self.folders)):
            folders = [parts[0] if _all_alike(parts) else "*" for parts in levels]
        else:
            head = _shared(levels)
            rests = (parts[len(head) :][::-1] for parts in self.folders)
            tail = _shared(zip(*rests, strict=False))[::-1]
            folders = [*head, "**", *tail]
        beginning = min(self.beginnings)
        if len(self.beginnings) > 1:
            marks = [text[-1:].strip("0123456789*") for text in self.beginnings]
            beginning = "*" + (marks[0] if _all_alike(marks) else "")
        pattern = "/".join([*folders, f"{beginning}{{{column}}}{self.ending}"])
        pattern = re.sub(f"{_VISIT}(.*?){_VISIT}", r"{\1}", pattern)
        return re.sub(r"(\*\*/)+", "**/", pattern)


def _all_alike(items: Iterable[object]) -> bool:
    return len(set(items)) == 1


def _shared(levels: Iterable[tuple[str, ...]]) -> list[str]:
    return [parts[0] for parts in takewhile(_all_alike, levels)]


@dataclass(frozen=True)
class _ParsedPath:
    """A path taken to name ``person``. Its ``template`` marks the id, and has ``*`` for runs."""

    name: str
    pipeline: Pipeline
    person: str
    template: str


def find_layouts(
    folder: Path, names: Iterable[str], id_keys: Collection[str], chosen: str, visits: VisitWords
) -> list[FolderLayout]:
    """Group paths by layout. Where no pipeline is known, the table's ids show where ids are.

    A file whose path spells an id in several places is in a layout for each. A session or run
    that the text ``chosen`` names stays in the pattern.
    """
    spans: list[tuple[str, Pipeline, tuple[int, int]]] = []
    for name in names:
        recognised = _pipeline_span(name)
        spans += (
            [(name, *recognised)]
            if recognised
            else [(name, PLAIN, s) for s in _id_spans(name, id_keys)]
        )
    person_folders = _person_folders(spans)
    readings = _with_visits([_parse_path(*span, person_folders, chosen) for span in spans], visits)
    # A person's further visits are their scans too, where no column tells them apart.
    readings = [
        replace(r, template=_any_run(r.template, chosen, _VISIT_COUNTERS)) for r in readings
    ]
    known = [reading for reading in readings if reading.pipeline is not PLAIN]
    plain = [reading for reading in readings if reading.pipeline is PLAIN]
    groups: dict[tuple[Pipeline, str], FolderLayout] = {}
    for reading, template in [*((r, r.template) for r in known), *_with_wild_numbers(plain)]:
        before, _, ending = template.partition(_ID)
        *folders, beginning = before.split("/")
        layout = groups.setdefault(
            (reading.pipeline, template),
            FolderLayout(reading.pipeline, ending, {}, {tuple(folders)}, {beginning}),
        )
        layout.people[reading.name] = reading.person
    return _join_sites(folder, groups.values())


def _pipeline_span(name: str) -> tuple[Pipeline, tuple[int, int]] | None:
    """Return the known pipeline that names files so, and where the id lies in the path."""
    for pipeline in PIPELINES:
        if match := re.compile(pipeline.file_name).fullmatch(name, name.rfind("/") + 1):
            return pipeline, match.span("id")
    return None


def _id_spans(name: str, id_keys: Collection[str]) -> list[tuple[int, int]]:
    """Return each run of words and numbers in a path that spells one of the table's ids."""
    match = re.fullmatch(PLAIN.file_name, name, re.IGNORECASE)
    if not match:
        return []
    words = list(_WORD.finditer(name[: match.start(1)]))
    labels = [label.span() for label in _SUBJECT_LABEL.finditer(name)]
    spans = {}
    for place, first in enumerate(words):
        start = first.start()
        outside_label = labels and not any(low <= start < high for low, high in labels)
        if outside_label or _NO_ID_AFTER.search(name[:start]):
            continue
        for last in words[place : place + _LONGEST_ID_IN_WORDS]:
            text = name[start : last.end()]
            if "/" not in text and id_key(text) in id_keys:
                spans[last.end(), id_key(text)] = start, last.end()  # "1" rather than "sub-1"
    return list(spans.values())


def _person_folders(spans: Iterable[tuple[str, Pipeline, tuple[int, int]]]) -> set[tuple[str, str]]:
    """Return each folder with the id that most files below it are named for.

    The 200 of ``cc200`` is no such id.
    """
    named = defaultdict(set)
    for name, _, (start, end) in spans:
        if "/" not in name[end:]:
            named[name].add(name[start:end])
    files, uses = Counter[str](), Counter[tuple[str, str]]()
    for name, people in named.items():
        for slash in re.finditer("/", name):
            files[name[: slash.start()]] += 1
            uses.update((name[: slash.start()], person) for person in people)
    return {use for use, count in uses.items() if 2 * count > files[use[0]]}


def _parse_path(
    name: str,
    pipeline: Pipeline,
    span: tuple[int, int],
    person_folders: set[tuple[str, str]],
    chosen: str,
) -> _ParsedPath:
    """Take ``span`` of a path as its id, and generalise the person's folders and runs to ``*``."""
    person, ending = name[slice(*span)], name[span[1] :]
    again = rf"(?<!\d){re.escape(person)}(?!\d)"
    *folders, beginning = name[: span[0]].split("/")
    home: list[str] = []
    for depth, part in enumerate(folders, start=1):
        is_personal = ("/".join(folders[:depth]), person) in person_folders and person in part
        # Below the person's folder, the 1 of "run_1" or "cc1" is not the id again.
        is_personal = is_personal and ("**" not in home or part.startswith(("sub-", person)))
        general = re.sub(again, "*", part) if is_personal else part
        if "**" not in home and general != part:
            home += [general, "**"]  # Some people have a folder for each session.
        elif "**" not in home or not part.startswith("ses-"):
            home.append(general)
    if ending.startswith("_") and "_task-" in ending and "/" not in ending:
        # Some people have a session or run in their names and others none.
        words = ending.split("_")[1:]
        kept = [w for w in words if not _BIDS_REPEAT.fullmatch(w) or w.casefold() in chosen]
        last = max(at for at, w in enumerate(kept) if w[:5] == "task-" or _BIDS_REPEAT.fullmatch(w))
        ending = "".join(f"_{'*' * (at <= last + 1)}{word}" for at, word in enumerate(kept))
    else:
        ending = _any_run(ending, chosen)
    before = _any_run("/".join([*home, beginning]), chosen)
    return _ParsedPath(name, pipeline, id_key(person), before + _ID + ending)


def _any_run(text: str, chosen: str, counters: re.Pattern[str] = _COUNTERS) -> str:
    return counters.sub(lambda m: m[0] if m[0].casefold() in chosen else f"{m[1] or ''}*", text)


def visit_word(text: str) -> str:
    """Return a form in which ``Year_02`` equals ``year2``."""
    return " ".join(map(code, _WORD.findall(text[:100])))


def _with_visits(readings: list[_ParsedPath], visits: VisitWords) -> list[_ParsedPath]:
    """Mark the place where paths that are otherwise alike name their people's visits."""
    places = [list(_visit_places(reading, visits)) for reading in readings] if visits else []
    files, words = defaultdict(set), defaultdict(set)
    for reading, its_places in zip(readings, places, strict=False):
        for template, word in its_places:
            files[template].add(reading.name)
            words[template].add(word)
    # A word that is the same in every path, as the 2 of "cc2" is, names no visit.
    marked = [template for template in files if len(words[template]) > 1]
    for template in sorted(marked, key=lambda each: (-len(files[each]), -each.count(_VISIT), each)):
        parts = template.split(_VISIT)[::2]
        # Any number counts, since files 0 and 1 may be the table's visits 1 and 2.
        spellings = (r"\d+" if word.isdecimal() else _spelling(word) for word in words[template])
        any_visit = f"(?i:{'|'.join(spellings)})"
        shape = re.compile(any_visit.join(map(re.escape, parts)))
        alike = {reading.name for reading in readings if shape.fullmatch(reading.template)}
        if alike and len(alike & files[template]) >= _NAMING_SHARE * len(alike):
            readings = [
                replace(each, template=template) if shape.fullmatch(each.template) else each
                for each in readings
            ]
    return readings


def _spelling(word: str) -> str:
    """Return an expression for a ``visit_word`` in any punctuation, and with any leading zeros."""
    return "[ ._-]*".join("0*" * part.isdecimal() + re.escape(part) for part in word.split())


def _visit_places(reading: _ParsedPath, visits: VisitWords) -> Iterator[tuple[str, str]]:
    """Yield the template with each place marked that spells a visit of the person, and its word."""
    template = reading.template
    for word, start, end in _runs_of_words(template):
        for column in visits.get((reading.person, word), ()):
            mark, text = f"{_VISIT}{column}{_VISIT}", template[start:end]
            yield template[:start] + mark + template[end:], word
            if template.count(text) > 1:  # In a folder's name, and in the file's.
                yield template.replace(text, mark), word


@lru_cache(maxsize=1024)
def _runs_of_words(template: str) -> list[tuple[str, int, int]]:
    """Return each few neighbouring words of a template, as a ``visit_word`` with its span."""
    words = list(_WORD.finditer(template))
    spans = (
        (first.start(), last.end())
        for place, first in enumerate(words)
        for last in words[place : place + _LONGEST_VISIT_IN_WORDS]
    )
    texts = ((template[start:end], start, end) for start, end in spans)
    return [(visit_word(text), a, b) for text, a, b in texts if not {"/", "*", _ID} & set(text)]


def _with_wild_numbers(readings: Iterable[_ParsedPath]) -> Iterator[tuple[_ParsedPath, str]]:
    """Yield templates with ``*`` for numbers that go with a person or run, such as dates.

    A number of which the same people have several, such as an atlas's size, sets files apart.
    """
    shapes = defaultdict(list)
    for reading in readings:
        parts = re.split(r"(\d+)", reading.template)
        shapes[tuple(parts[::2])].append((reading, parts))
    for alike in shapes.values():
        people = {reading.person for reading, _ in alike}
        for place in range(1, len(alike[0][1]), 2):
            uses = {(reading.person, parts[place]) for reading, parts in alike}
            values = {value for _, value in uses}
            one_each, seldom_shared = len(uses) == len(people), 2 * len(values) > len(uses)
            if len(values) > 1 and len(people) > 1 and (one_each or seldom_shared):
                for _, parts in alike:
                    parts[place] = "*"
        yield from ((reading, "".join(parts)) for reading, parts in alike)


def _join_sites(folder: Path, groups: Iterable[FolderLayout]) -> list[FolderLayout]:
    """Join groups of different people into one set, and those that share only copies."""
    alike: dict[tuple[Pipeline, str], list[FolderLayout]] = defaultdict(list)
    # The largest go first, so that each set is founded before the small parts choose theirs.
    for group in sorted(groups, key=lambda group: -len(group.people)):
        layouts = alike[group.pipeline, group.ending]
        fitting = [layout for layout in layouts if _complements(folder, layout, group)]
        if not fitting:
            layouts.append(group)
            continue
        joined = max(fitting, key=lambda layout: len(_words(layout) & _words(group)))
        joined.people |= group.people
        joined.folders |= group.folders
        joined.beginnings |= group.beginnings
    return [layout for layouts in alike.values() for layout in layouts]


def _words(layout: FolderLayout) -> set[str]:
    return layout.beginnings.union(*layout.folders)


def _complements(folder: Path, layout: FolderLayout, group: FolderLayout) -> bool:
    """Return whether a group adds only other people's files, or copies, to a layout."""
    ids = group.ids
    shared: dict[str, list[Path]] = defaultdict(list)
    for name, person in layout.people.items():
        if name in group.people:
            return False
        if person in ids:
            shared[person].append(folder / name)
    return all(
        any(are_copies(folder / name, other) for other in shared[person])
        for name, person in group.people.items()
        if person in shared
    )


def preference(layout: FolderLayout) -> tuple[bool, ...]:
    """Return a key that is lowest for the better series: filtered, with networks, and as text."""
    pattern, example = layout.pattern("id").casefold(), min(layout.people).casefold()
    # DPABI spells the steps in a folder's name: F for the filter, and global for that signal.
    steps = re.search(r"roisignals_\w*fun(?:img|surf|volu)(\w*)/", example)
    return (
        example.rpartition("/")[2].startswith("snwmrda") or "nofilt" in example,
        not re.search("4s256|cc200|200parcels", pattern),
        not re.search("4s\\d|schaefer|gordon", pattern),
        "filt_global" in example,
        bool(steps and "f" not in steps[1]),
        bool(steps and "global" in steps[1]),
        bool(re.search(r"(^|/)s\d+_results|desc-\d+volumes|roicorrelation_fisherz", example)),
        pattern.endswith(".nii"),
    )
