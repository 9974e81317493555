"""All that is worth a warning about usable scans, whether files or a Python call gave them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import Caution, counted, quote, shareable, some
from feddose.study.checks import resemblance
from feddose.study.checks.confounds import (
    Confound,
    confounds,
    design_warnings,
    number_findings,
    people,
    unused_column_warnings,
)
from feddose.study.checks.resemblance import Matrix, Resemblance, RunningMean
from feddose.study.records import Atlas, Participant, Scan
from feddose.study.scans.labels import is_nuisance
from feddose.study.spec.settings import Groups

_SKETCHED_VOLUMES = 64
_SKETCH_LENGTH = 512
#: Sketches of unrelated scans correlate at 0 +- 0.05.
_ALIKE = 0.8
#: So many scans are compared with the rest at once, which bounds the memory.
_BLOCK = 256
#: In radians per typical correlation: slow enough that rounding to two decimals hardly shows.
_WAVES = np.arange(16, 48, 4)

#: So many notes, or pairs of duplicates, get a warning each.
_LISTED = 10


@dataclass(frozen=True)
class Traits:
    """The little that the checks keep of a scan."""

    empty_regions: int
    notes: tuple[str, ...]
    hints: tuple[tuple[str, float], ...]
    sketch: NDArray[np.float32]
    sample: Matrix


def traits_of(scan: Scan) -> tuple[Traits, Matrix]:
    """Return a scan's traits, and its correlations (N x N)."""
    matrix, empty = scan.correlations(np.float32), int((~scan.present_regions).sum())
    return Traits(empty, scan.notes, scan.hints, sketch(scan), resemblance.sample(matrix)), matrix


@dataclass(frozen=True)
class Findings:
    """What the checks found. A scan is given by its place, in the order of ``Inspector.add``."""

    warnings: list[str]
    confounds: list[Confound]
    duplicates: list[tuple[int, int]]
    duplicates_within_sites: list[tuple[int, int]]
    resemblance: Resemblance
    notes: list[tuple[str, ...]]


class Inspector:
    """Takes scans one by one, and keeps a mean for each site but no scan."""

    def __init__(self) -> None:
        self._rows: list[Participant] = []
        self._traits: list[Traits] = []
        self._means: dict[str, RunningMean] = {}

    def add(self, row: Participant, traits: Traits, correlations: Matrix) -> None:
        """Take in one scan, with what ``traits_of`` gave for it."""
        self._rows.append(row)
        self._traits.append(traits)
        if row.site not in self._means:
            self._means[row.site] = RunningMean.of_nothing(len(correlations))
        self._means[row.site].add(correlations)

    def findings(self, atlas: Atlas, minimum_group: int, groups: Groups) -> Findings:
        """Compare the scans that were added, and word the warnings."""
        rows, traits = self._rows, self._traits
        ids = [row.participant_id for row in rows]
        within, everywhere = self._duplicates()
        sites, networks = [row.site for row in rows], [region.network for region in atlas.regions]
        alike = resemblance.compare(self._means, sites, [each.sample for each in traits], networks)
        empty = [each.empty_regions for each in traits]
        notes = [each.notes for each in traits]
        associations, about_people = people_findings(rows, empty, minimum_group, groups)
        warnings = [
            *map(shareable, _atlas_warnings(atlas)),
            *note_warnings(ids, notes),
            *map(shareable, _hint_warnings(sites, [each.hints for each in traits])),
            *resemblance.resemblance_warnings(alike, ids),
            *_empty_region_warnings(empty),
            *_duplicate_warnings([(rows[a], rows[b]) for a, b in everywhere]),
            *about_people,
        ]
        return Findings(warnings, associations, everywhere, within, alike, notes)

    def _duplicates(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Return the near-identical pairs within sites, and those in and across sites."""
        by_site = defaultdict(list)
        for place, row in enumerate(self._rows):
            by_site[row.site].append(place)

        def among(places: list[int]) -> list[tuple[int, int]]:
            pairs = alike_pairs([self._traits[place].sketch for place in places])
            return [(places[first], places[second]) for first, second in pairs]

        groups = [by_site[site] for site in sorted(by_site)]
        within = [pair for places in groups for pair in among(places)]
        return within, sorted(
            {*within, *among([place for site_places in groups for place in site_places])}
        )


def people_findings(
    rows: Sequence[Participant], empty_regions: Sequence[int], minimum_group: int, groups: Groups
) -> tuple[list[Confound], list[str]]:
    """Return the outcome's confounds, and the warnings about who is in the study."""
    most_empty: dict[str, int] = defaultdict(int)
    for row, empty in zip(rows, empty_regions, strict=True):
        most_empty[row.participant_id] = max(most_empty[row.participant_id], empty)
    if rows and rows[0].outcome is not None:
        return number_findings(
            [*{row.participant_id: row for row in rows}.values()], most_empty, groups
        )
    everyone = people(sorted(rows, key=lambda row: row.site))
    associations = confounds(everyone, most_empty, groups)
    return associations, [
        *design_warnings(everyone, minimum_group, groups),
        *unused_column_warnings(everyone),
        *(item.caution("Diagnosis") for item in associations if item.notable),
    ]


def note_warnings(names: Sequence[str], notes: Sequence[Sequence[str]]) -> list[str]:
    """Return one warning for each note, however many scans have it."""
    having = defaultdict(list)
    for name, scan_notes in zip(names, notes, strict=True):
        for note in scan_notes:
            having[note].append(name)
    ranked = sorted(having, key=lambda note: -len(having[note]))
    warnings = [
        f"In {counted(len(having[note]), 'scan')} ({some(having[note], 3)}): {note}"
        for note in ranked[:_LISTED]
    ]
    if rest := dict.fromkeys(name for note in ranked[_LISTED:] for name in having[note]):
        warnings.append(f"There are more such doubts about the scans of {some(rest)}.")
    return warnings


def _hint_warnings(sites: Sequence[str], hints: Sequence[Sequence[tuple[str, float]]]) -> list[str]:
    """Warn of each hint at the sites where enough scans raise it."""
    scans, having = Counter(sites), defaultdict(list)
    raised = Counter(
        (hint, site) for site, scan_hints in zip(sites, hints, strict=True) for hint in scan_hints
    )
    for ((hint, share), site), count in sorted(raised.items()):
        if count >= max(share * scans[site], resemblance.LEAST_PEOPLE):
            having[hint].append(site)
    return [
        f"In the scans of {some(hinted_sites, 3)}: {hint}" for hint, hinted_sites in having.items()
    ]


def _atlas_warnings(atlas: Atlas) -> list[str]:
    names = (region.name or region.id for region in atlas.regions)
    strange = [name for name in names if is_nuisance(name)]
    if not strange:
        return []
    return [
        f"The atlas lists {some(strange)}, by name a nuisance signal and no brain region. "
        "Delete it from the region table, and its column is left out."
    ]


def _empty_region_warnings(empty: Sequence[int]) -> list[str]:
    counts = [count for count in empty if count]
    if not counts:
        return []
    text = f"Empty regions are masked in {counted(len(counts), 'scan')}, at most {max(counts)}."
    return [
        Caution(text, "Some scans have empty regions, which are masked.", bears_on="prediction")
    ]


def _duplicate_warnings(duplicates: Sequence[tuple[Participant, Participant]]) -> list[str]:
    """Warn of each pair, those across sites first. A regression clusters the others."""
    warnings, general = list[str](), "Some people have near-identical scans (duplicates)."
    for one, other in sorted(duplicates, key=lambda pair: pair[0].site == pair[1].site)[:_LISTED]:
        labels = " with opposite diagnoses" if {one.label, other.label} == {0, 1} else ""
        finding = (
            f"{quote(one.participant_id)} and {quote(other.participant_id)} have near-identical "
            f"scans (duplicates){labels}."
        )
        if one.site == other.site:
            text = f"{finding} In cross-validation they share a fold."
            warnings.append(Caution(text, general, bears_on="prediction"))
        else:
            text = (
                f"{finding} They are at two sites, so they count as two independent people: "
                "list one under exclude.participants."
            )
            warnings.append(Caution(text, general))
    if len(duplicates) > _LISTED:
        text = f"There are {len(duplicates):,} pairs of near-identical scans in all."
        warnings.append(Caution(text, general))
    return warnings


def sketch(scan: Scan) -> NDArray[np.float32]:
    """Return a unit vector whose products estimate how the first volumes of two scans correlate.

    It ignores each region's scale and offset, and a copy's being cut short.
    """
    flat = _first_volumes(scan) if scan.matrix is None else _fine_detail(scan.matrix)
    flat = flat * np.where(np.random.default_rng(0).random(len(flat)) < 0.5, -1, 1)
    folded = np.bincount(
        np.arange(len(flat)) % _SKETCH_LENGTH, weights=flat, minlength=_SKETCH_LENGTH
    )
    return (folded / (np.linalg.norm(folded) or 1)).astype(np.float32)


def _first_volumes(scan: Scan) -> NDArray[np.float64]:
    """Return the first kept volumes as one vector, with each region standardised."""
    start = scan.series[scan.kept_volumes][:_SKETCHED_VOLUMES]
    start = start - start.mean(axis=0)
    spread = start.std(axis=0)
    return np.asarray(start / np.where(spread > 0, spread, 1)).ravel()


def _fine_detail(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return fast waves of a matrix's values, which agree only between copies.

    The matrices of all brains correlate.
    """
    pairs = matrix[np.triu_indices(len(matrix), 1)]
    pairs = pairs[:: max(1, len(pairs) // _SKETCH_LENGTH)] / (np.sqrt(np.mean(pairs**2)) or 1)
    return np.asarray(np.sin(np.outer(pairs, _WAVES))).ravel()


def alike_pairs(sketches: Sequence[NDArray[np.float32]]) -> list[tuple[int, int]]:
    """Pair the place of each scan that resembles an earlier one with the first such one's."""
    stacked = np.array(sketches, dtype=np.float32).reshape(-1, _SKETCH_LENGTH)
    pairs = []
    for start in range(0, len(stacked), _BLOCK):
        end = start + _BLOCK
        alike = np.tril(stacked[start:end] @ stacked[:end].T > _ALIKE, start - 1)
        pairs += [(int(row.argmax()), start + at) for at, row in enumerate(alike) if row.any()]
    return pairs


def related_pairs(rows: Sequence[Participant]) -> list[tuple[int, int]]:
    """Return each row of a family, with the first row of that family at the same site."""
    first: dict[tuple[str, str], int] = {}
    return [
        (first.setdefault((row.site, row.family), at), at)
        for at, row in enumerate(rows)
        if row.family is not None
    ]


def families(ids: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[str]:
    """Return, for each scan, the least id among the people whom ``pairs`` link to its own."""
    if not pairs:
        return list(ids)
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(ids)
    for first, second in pairs:
        linked.merge(ids[first], ids[second])
    least = {name: min(family) for family in linked.subsets() for name in family}
    return [least[name] for name in ids]
