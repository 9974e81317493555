"""Which column of a file is which region of the atlas."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.study.cells import code, column_key
from feddose.study.records import Atlas, Region
from feddose.study.scans.labels import AlteredNames, bare_name, in_order, loose_key
from feddose.study.scans.orientation import (
    CLEAR_LEAD,
    ROWS_FIX,
    SMOOTH_AS_TIME,
    Reading,
    is_counting,
    readings,
    smoothness,
)
from feddose.study.scans.readers.raw import RawSeries, empty_regions_in, with_empty_regions
from feddose.study.spec.schema import Rows, Scans

_SAME_PLACE_MM = 15.0
#: Tables of one atlas may differ in this share of their regions.
_MOST_UNLIKE = 0.25
#: Two schemes of networks group one atlas's regions this far from chance towards agreement.
_LEAST_AGREEMENT = 0.35

#: Ids 1 to n with n below this share of the atlas are a smaller atlas, not missing regions.
_SAME_ATLAS_SHARE = 0.9

#: The notes on a file without a header whose first or last column is blank, and is needed.
BLANK_FIRST, BLANK_LAST = (
    f"its lines {verb} with a separator, which was read as an empty {place} region, since the "
    "atlas has more regions than it has numbers."
    for verb, place in (("begin", "first"), ("end", "last"))
)


class UnknownRegionsError(InputError):
    """A header names regions that the atlas lacks. The fault may be the region table's."""

    def __init__(self, message: str, labels: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.labels = labels


class Aligner:
    """Puts files' columns in one atlas's order. A region that a file lacks is left at zero."""

    def __init__(self, atlas: Atlas) -> None:
        self.atlas = atlas
        self.count = len(atlas.regions)
        self._by_id = {_id_key(region.id): at for at, region in enumerate(atlas.regions)}
        self._names = names = [_name_key(region.name or "") for region in atlas.regions]
        uses = Counter(names)
        self._by_name = {name: at for at, name in enumerate(names) if name and uses[name] == 1}
        self._places_by_labels: dict[tuple[str, ...], list[int] | None] = {}

    def align(self, raw: RawSeries, options: Scans) -> NDArray[np.float64]:
        """Return a file's values as volumes x the atlas's regions."""
        reading, places = self.match(raw, options)
        return self.spread(reading.values, places)

    def knows(self, label: str) -> bool:
        """Return whether the atlas has a region of this id or name."""
        named = (key := _name_key(label)) and key in self._names
        return self.atlas.identified and bool(named or _id_key(label) in self._by_id)

    def match(self, raw: RawSeries, options: Scans) -> tuple[Reading, list[int]]:
        """Return the reading of a file that fits the atlas, and its columns' places there."""
        candidates = readings(raw, options, self.knows, self.count)
        fits = [(self._fit(reading), reading) for reading in candidates]
        if candidates[0].named and not fits[0][0] and not candidates[-1].named:
            fits = []
        best = max((fit[0] for fit, _ in fits if fit), default=None)
        if best is None:
            lacking = self.count - candidates[0].values.shape[1]
            ends = empty_regions_in(raw.margins, lacking)
            if ends and any(ends) and candidates[0].rows == "volumes" and not options.select:
                return self._match_with_blanks(raw, options, ends)
            raise self._misfit(candidates)
        chosen = [(fit[1], reading) for fit, reading in fits if fit and fit[0] == best]
        places, reading = chosen[0]
        if len(candidates) == 2 and not reading.named:
            places, reading = chosen[self._choose(raw, [other.rows for _, other in chosen])]
        return reading, places

    def _match_with_blanks(
        self, raw: RawSeries, options: Scans, ends: tuple[int, int]
    ) -> tuple[Reading, list[int]]:
        """Match a file with so many of its blank columns at each end taken for empty regions."""
        values = with_empty_regions(raw.values, ends)
        reading, places = self.match(replace(raw, values=values, margins=(0, 0)), options)
        # Beside a stray separator, a further blank column is plainly a region.
        sides = zip((BLANK_FIRST, BLANK_LAST), ends, raw.margins, strict=True)
        doubts = [note for note, taken, blank in sides if taken == blank > 0]
        return replace(reading, notes=(*reading.notes, *doubts)), places

    def spread(self, values: NDArray[np.float64], places: list[int]) -> NDArray[np.float64]:
        """Put columns at their ``places`` among the atlas's regions, with zeros in the rest."""
        aligned = np.zeros((len(values), self.count))
        aligned[:, places] = values
        return aligned

    def _choose(self, raw: RawSeries, fitting: list[Rows]) -> int:
        """Return which of the fitting ways round to take, where only a count speaks for them."""
        if fitting == ["volumes"]:
            return 0
        down, across = smoothness(raw.values)
        if len(fitting) == 2 and down > across + CLEAR_LEAD:
            return 0
        if len(fitting) == 2 and across > max(SMOOTH_AS_TIME, down + CLEAR_LEAD):
            return 1
        if len(fitting) == 2:
            raise InputError(f"it is square, so either side could be time. {ROWS_FIX}")
        if down > max(SMOOTH_AS_TIME, across + CLEAR_LEAD):
            raise InputError(
                f"its rows look like volumes, but it has {raw.values.shape[1]} columns where the "
                f"atlas has {self.count} regions. Give a file of this atlas. If rows are regions, "
                'set rows = "regions" under [scans] in the study file.'
            )
        return 0

    def _fit(self, reading: Reading) -> tuple[int, list[int]] | None:
        """Return how well a reading fits, from 1 to 4, and its columns' places in the atlas."""
        whole = reading.values.shape[1] == self.count
        if reading.labels and not self.atlas.identified:
            if whole and reading.named and (places := _counted_places(reading.labels)):
                return 4, places
        elif reading.labels and not reading.positional:
            places = self._places(reading.labels)
            if reading.named:
                return (4, places) if places else None
            if places and len(places) >= _SAME_ATLAS_SHARE * self.count:
                return (3 if whole else 1), places
        return (2 + (reading.labels is not None), list(range(self.count))) if whole else None

    def _places(self, labels: tuple[str, ...]) -> list[int] | None:
        """Return each label's place in the atlas, or ``None`` unless each has its own."""
        if labels not in self._places_by_labels:
            # Names that repeat tell nothing apart, but they can confirm the table's order.
            names = [region.name or "" for region in self.atlas.regions]
            matched = list(range(self.count)) if in_order(labels, names) else None
            for lookup, form in (self._by_name, _name_key), (self._by_id, _id_key):
                keys = list(map(form, labels))
                if len(set(keys)) == len(keys) and all(key in lookup for key in keys):
                    matched = [lookup[key] for key in keys]
            # X1, X2, X3 may be ids that R has altered, or its names for columns without any.
            if matched is None and not is_counting(labels):
                places = [at for at in map(self._altered.place, labels) if at is not None]
                matched = places if len(set(places)) == len(labels) else None
            self._places_by_labels[labels] = matched
        return self._places_by_labels[labels]

    @cached_property
    def _altered(self) -> AlteredNames:
        return AlteredNames([(region.id, region.name or "") for region in self.atlas.regions])

    def _misfit(self, candidates: list[Reading]) -> InputError:
        """Return the error that says why no way of reading a file fits the atlas."""
        named = next((reading for reading in candidates if reading.named), None)
        if named is None or named.labels is None or not self.atlas.identified:
            first = candidates[0]
            volumes, regions = first.values.shape
            aside = f" besides {some(first.left_out, 3)}" if first.left_out else ""
            return InputError(
                f"it holds {volumes} x {regions} values{aside}, but the atlas has {self.count} "
                "regions. "
                + "A header of 0, 1, 2 gives places, not ids. "
                * first.positional
                + "Give a file of this atlas, a header of ids if regions are missing, "
                "or scans.select if it holds several atlases."
            )
        unknown = (label for label in named.labels if not self.knows(label))
        if strange := [label for label in unknown if self._altered.place(label) is None]:
            return UnknownRegionsError(
                f"its regions {some(strange, 3)} are not among the atlas's ids or names, such as "
                f"{some((region.id for region in self.atlas.regions[:3]), 3)}. Give a file of "
                "this atlas, or the region table of this file.",
                strange,
            )
        twice = [label for label, uses in Counter(map(code, named.labels)).items() if uses > 1]
        fault = f"names {some(twice, 3)} more than once" if twice else "mixes ids and names"
        return InputError(
            f"its header {fault}. Give each column its region's id, or the table's order."
        )

    def places_of(self, other: Atlas) -> list[int]:
        """Return the places of another table's regions, or an error if it is another atlas."""
        ids = tuple(region.id for region in other.regions)
        labels = ids if self.atlas.identified else None
        fit = self._fit(Reading("volumes", np.empty((0, len(ids))), labels))
        if fit is None:
            raise InputError(
                f"its {len(ids)} regions ({some(ids, 3)}) are another atlas than the expected "
                f"{self.count} ({some((region.id for region in self.atlas.regions), 3)}). "
                "Extract the series with the expected atlas."
            )
        require_same_atlas(other.regions, [self.atlas.regions[at] for at in fit[1]])
        return fit[1]


def _id_key(label: str) -> str:
    return code(bare_name(label))


def _name_key(label: str) -> str:
    return column_key(bare_name(label))


def _counted_places(labels: tuple[str, ...]) -> list[int] | None:
    """Return the place that each label counts, if labels only count but are out of order."""
    order = sorted(labels, key=lambda label: (len(label), label))
    if len(set(labels)) < len(labels) or not is_counting(tuple(order)):
        return None
    places = {label: place for place, label in enumerate(order)}
    return [places[label] for label in labels]


def require_same_atlas(regions: Sequence[Region], expected: Sequence[Region]) -> None:
    """Refuse regions that are not the expected ones: by position, else name, else network."""
    pairs = list(zip(regions, expected, strict=True))
    named = _have_names(regions) and _have_names(expected)
    unlike = [
        (a.name or a.id, b.name or b.id)
        for a, b in pairs
        if (
            math.dist(a.position, b.position) > _SAME_PLACE_MM
            if a.position and b.position
            else a.name and b.name and not _same_name(a.name, b.name)
        )
    ]
    if len(unlike) > _MOST_UNLIKE * len(pairs):
        fault = f"{len(unlike)} regions have the same id but another name or position"
        raise _another_atlas(f"{fault}, such as {some(unlike[0])}")
    if named or 2 * sum(bool(a.position and b.position) for a, b in pairs) > len(pairs):
        return
    networks = [(a.network, b.network) for a, b in pairs if a.network and b.network]
    if networks and not _same_networks([(column_key(a), column_key(b)) for a, b in networks]):
        example = next((pair for pair in networks if pair[0] != pair[1]), networks[0])
        raise _another_atlas(
            f"regions of the same id are in other networks, such as {some(example)}"
        )


def _another_atlas(sign: str) -> InputError:
    return InputError(
        f"it is another atlas than the expected one: {sign}. Extract the series with the expected "
        "atlas, or use its region table."
    )


def _have_names(regions: Sequence[Region]) -> bool:
    """Return whether regions have real names. ROI_1 and ROI_2 only count."""
    return len({re.sub(r"\d", "", region.name or "") for region in regions}) > 1


def _same_name(one: str, other: str) -> bool:
    return loose_key(one) == loose_key(other) or AlteredNames([[other]]).place(one) is not None


def _same_networks(pairs: Sequence[tuple[str, str]]) -> bool:
    """Return whether two tables give the regions alike networks.

    They are compared by name where both use the same names. Else one grouping must follow the
    other.
    """
    ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
    if ours <= theirs or theirs <= ours:
        return sum(a != b for a, b in pairs) <= _MOST_UNLIKE * len(pairs)
    # Of the pairs of regions that the finer scheme joins, the share that the other joins too.
    both = _joined(pairs)
    finer, coarser = sorted(_joined([pair[side] for pair in pairs]) for side in (0, 1))
    by_chance = finer * coarser / max(1, math.comb(len(pairs), 2))
    return both - by_chance >= _LEAST_AGREEMENT * (finer - by_chance)


def _joined(groups: Sequence[object]) -> int:
    """Count the pairs of items that share a group."""
    return sum(math.comb(size, 2) for size in Counter(groups).values())
