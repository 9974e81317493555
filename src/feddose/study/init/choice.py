"""Choosing among the sets of files in a folder, or refusing where two are as likely."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import counted
from feddose.study.init.layouts import DPABI, PLAIN, FolderLayout, Pipeline, preference
from feddose.study.scans.discovery import outline
from feddose.study.scans.matrices import require_pearson
from feddose.study.scans.readers import read_any_kind
from feddose.study.scans.signals import not_brain
from feddose.study.spec.schema import Scans

#: A rival with this share of the best set's people is as likely.
_CLOSE = 0.75
_SHOWN = 8
_MOST_SAMPLED = 50
#: Six parameters of motion, their derivatives, the squares of both, and some tissues.
_MOST_NUISANCE_COLUMNS = 36
#: The whole brain, white matter and CSF.
_TISSUES = 3
_OTHER_OUTPUT = re.compile(
    r"desc-confounds|_(motion|outliers|design|events|scans|sessions|dseg|qc)\.|_stat-(?!mean|pearson)"
    r"|(?<!results)ROI_Subject\d+_(?!Condition000)|ROI_(OrderKey|CenterOfMass)_|\.xmat\."
)
#: DPABISurf writes each hemisphere and the volume apart, and then all three joined.
_PART = re.compile(r"(^|/)Fun(Surf[LR]H|Volu)/|_hemi-[LR]_")
#: DPARSF keeps the tissues' and the global signal here, under the regions' file names.
_COVARIATES = re.compile(r"Covs/")
_MOTION = re.compile(r"motion|movement|realign|(?<![a-z])(rp|mcf|dfile|fd)(?![a-z])", re.IGNORECASE)
_NUISANCE = re.compile(r"confound|nuisance|regressor|covariate|physio", re.IGNORECASE)


class Doubt(IntEnum):
    NONE = 0
    MATRICES = 1
    PART = 2
    NUISANCE = 3
    UNREADABLE = 4
    NO_SERIES = 5


@dataclass(frozen=True)
class Candidate:
    """A set of files, the table's ids that it has, and what a look at one file showed."""

    layout: FolderLayout
    people: frozenset[str]
    doubt: Doubt
    remark: str
    regions: int = 0

    def describe(self, column: str) -> str:
        found = f"{counted(len(self.people), 'person', 'people')}, {self.remark}".rstrip(", ")
        return f"{self.layout.pattern(column)} ({found})"


def rank(folder: Path, layouts: Iterable[FolderLayout], keys: Collection[str]) -> list[Candidate]:
    """The most useful first: a known pipeline's, rest, most people, and then by preference."""
    layouts = sorted(layouts, key=lambda layout: ("/" in layout.ending, -len(layout.people)))
    known = any(layout.pipeline is not PLAIN for layout in layouts)
    candidates: dict[frozenset[tuple[str, str]], Candidate] = {}
    largest = sorted(layouts, key=lambda layout: -len(layout.ids))[:_MOST_SAMPLED]
    for layout in layouts:
        # An id in both a folder's and a file's name gives two patterns of one meaning.
        if (meaning := frozenset(layout.people.items())) not in candidates:
            # DPABI gives every set of signals the same file names, so only a look tells them apart.
            sample = (not known or layout.pipeline is DPABI) and layout in largest
            look = _look(folder, min(layout.people), layout.pipeline, sample=sample)
            candidates[meaning] = Candidate(layout, frozenset(layout.ids & set(keys)), *look)

    def demerit(candidate: Candidate) -> tuple[object, ...]:
        layout = candidate.layout
        return (
            *_standing(candidate),
            -len(candidate.people),
            -candidate.regions,
            preference(layout),
            "/" in layout.ending,
            layout.pattern("id").casefold(),
        )

    return sorted(candidates.values(), key=demerit)


def _standing(candidate: Candidate) -> tuple[object, ...]:
    pattern = candidate.layout.pattern("id").casefold()
    return (
        candidate.doubt is Doubt.NO_SERIES,
        candidate.layout.pipeline is PLAIN,
        not candidate.people,
        candidate.doubt,
        "task-" in pattern and "task-rest" not in pattern,
    )


def _look(folder: Path, name: str, pipeline: Pipeline, *, sample: bool) -> tuple[Doubt, str, int]:
    """The doubt about a file, in a word and in words, and its count of regions where that helps."""
    if _OTHER_OUTPUT.search(name):
        return Doubt.NO_SERIES, "another output than series", 0
    if _COVARIATES.search(name):
        return Doubt.NUISANCE, "nuisance signals", 0
    if _PART.search(name):
        return Doubt.PART, "one part of the brain", 0
    if pipeline.kind != "series":
        return Doubt.MATRICES, "connectivity matrices", 0
    if not sample:
        return Doubt.NONE, "", 0
    try:
        series = read_any_kind(folder / name)
        outline(series, Scans())
    except InputError as error:
        return (
            (Doubt.NO_SERIES if _MOTION.search(name) else Doubt.UNREADABLE),
            f"unread: {_cause(error)}",
            0,
        )
    shape = "{} x {} values".format(*series.values.shape)
    if series.is_matrix:
        try:
            require_pearson(Path(name).name, series.values)
        except InputError as error:
            return Doubt.NO_SERIES, _cause(error), 0
        return Doubt.MATRICES, f"{shape}, connectivity matrices", 0
    regions = series.values.shape[1] if pipeline is DPABI else 0
    if min(series.values.shape) <= _MOST_NUISANCE_COLUMNS:
        moves = not_brain(np.nan_to_num(series.values))
        if _MOTION.search(name) or (moves and series.values.shape[1] == 6):
            return Doubt.NO_SERIES, f"{shape}, head motion", 0
        if moves or _NUISANCE.search(name) or 0 < regions <= _TISSUES:
            return Doubt.NUISANCE, f"{shape}, perhaps nuisance signals", 0
    return Doubt.NONE, shape, regions


def _cause(error: InputError) -> str:
    return str(re.split(r"\. |\.$", str(error))[0])


def require_clear_lead(folder: Path, candidates: Sequence[Candidate], column: str) -> None:
    """Refuse plain files that another set, or another place of the id, fits about as well."""
    best, *others = candidates
    if best.layout.pipeline is not PLAIN:
        return
    rereadings = [other for other in others if _rereads(other, best)]
    rivals = [
        other
        for other in others
        if _standing(other) == _standing(best)
        and not other.layout.people.items() <= best.layout.people.items()
        and len(other.people) >= _CLOSE * len(best.people)
        and preference(other.layout) <= preference(best.layout)
    ]
    if rereadings:
        fault = "the files' names hold several numbers or words that could be the id"
        raise undecided(folder, fault, [best, *rereadings], column)
    if rivals:
        raise undecided(folder, "several sets of files fit the table", [best, *rivals], column)


def _rereads(other: Candidate, best: Candidate) -> bool:
    """Whether ``other`` gives the same files to other people, and tells them apart as well."""
    ours, theirs = best.layout.people, other.layout.people
    if all(ours.get(name, person) == person for name, person in theirs.items()):
        return False
    as_specific = len(other.people) / len(theirs) >= _CLOSE * len(best.people) / len(ours)
    return len(other.people) >= _CLOSE * len(best.people) or (len(other.people) > 1 and as_specific)


def undecided(folder: Path, fault: str, candidates: Sequence[Candidate], column: str) -> InputError:
    lines = [f"- {candidate.describe(column)}" for candidate in candidates[:_SHOWN]]
    lines += [f"- and {len(candidates) - _SHOWN:,} more"] * (len(candidates) > _SHOWN)
    fix = (
        f"Run again with --match and the right pattern in quotes, where {{{column}}} marks the id "
        "and * is any text. Or name each scan in a timeseries column."
    )
    return InputError("\n".join([f"{folder}: {fault}:", *lines, fix]))
