"""The regions of a study that has no region table, told from its scans."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feddose.core.errors import InputError
from feddose.study import limits
from feddose.study.records import Atlas, Region
from feddose.study.scans.labels import loose_key
from feddose.study.scans.orientation import ROWS_FIX, readings, smoothness, time_side
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.spec.schema import Rows, Scans
from feddose.study.tables.regions import with_networks_from_names

#: Headers of one atlas share at least this much of the smaller; the others are refused later.
_SHARED_LABELS = 0.8
#: A smaller share of wider files is of another atlas, and does not show that the rest have blanks.
_WHOLE_SHARE = 0.1


@dataclass(frozen=True)
class Outline:
    """What one file says of the regions: their labels, or their count either way round."""

    labels: tuple[str, ...] | None
    counts: dict[Rows, int]
    smoothness: tuple[float, float]
    header: tuple[str, ...] | None
    #: Its blank columns, each of which is a stray separator or an empty region.
    blanks: int = 0


def outline(raw: RawSeries, options: Scans) -> Outline:
    """Return what one file says of the regions."""
    candidates = readings(raw, options)
    declared = raw.rows and not raw.is_matrix
    headed = [r for r in candidates if r.labels and not r.positional and (r.named or declared)]
    labels = headed[0].labels if headed else None
    if labels and headed[0].rows == "regions" and len(candidates) > 1 and _are_times(labels):
        labels, candidates = None, candidates[:1]
    counts = {reading.rows: reading.values.shape[1] for reading in candidates}
    smooth = (0.0, 0.0) if labels else smoothness(raw.values)
    blanks = 0 if options.select else sum(raw.margins)
    return Outline(labels, counts, smooth, candidates[0].labels, blanks)


def _are_times(labels: tuple[str, ...]) -> bool:
    """Return whether row labels tell the time, or repeat, and so name no regions."""
    try:
        steps = np.diff([float(label) for label in labels])
    except ValueError:
        return len(set(labels)) < len(labels)
    return bool(np.allclose(steps, steps[0], rtol=0.05))


def discover_atlas(outlines: Sequence[Outline]) -> tuple[Atlas, list[str]]:
    """Return the atlas that most files share, and any assumption that was made."""
    headers = Counter(item.labels for item in outlines if item.labels)
    notes: list[str] = []
    if headers:
        # Beside headers with gaps, one that counts from 1 is the same ids with none missing.
        headers.update(
            o.header for o in outlines if not o.labels and o.header and o.header[0] == "1"
        )
        atlas = _from_headers(headers)
    else:
        count, notes = _region_count(outlines)
        atlas = Atlas.numbered(count)
    if len(atlas.regions) > limits.REGIONS:
        raise InputError(
            f"the scans have {len(atlas.regions):,} regions, past the limit of "
            f"{limits.REGIONS:,}. {ROWS_FIX}"
        )
    return atlas, notes


def require_same_regions(outlines: Sequence[Outline]) -> None:
    """Refuse headers that differ, since a private model shows its atlas without noise."""
    if len({item.labels for item in outlines}) > 1:
        raise InputError(
            "the scans' headers differ, so a private model's regions would show who is in the "
            "study. Give the atlas's table (regions in the study file), or the same header in "
            "every scan."
        )


def _from_headers(headers: Counter[tuple[str, ...]]) -> Atlas:
    """Return the commonest header's regions, and those that headers of the same atlas add."""
    ranked = sorted(headers, key=lambda labels: (-headers[labels], -len(labels), labels))
    usual = set(map(loose_key, ranked[0]))
    ordered_ids = dict.fromkeys(ranked[0])
    for labels in ranked[1:]:
        if len(usual.intersection(map(loose_key, labels))) >= _SHARED_LABELS * len(labels):
            # Another spelling of a known region is no new one.
            known = set(map(loose_key, ordered_ids))
            ordered_ids |= dict.fromkeys(label for label in labels if loose_key(label) not in known)
    ids = list(ordered_ids)
    if all(label.isdecimal() and len(label) < 12 for label in ids):
        ids.sort(key=int)
    return Atlas(regions=tuple(with_networks_from_names([Region(id=label) for label in ids])))


def _with_blank_regions(outlines: Sequence[Outline]) -> Sequence[Outline]:
    """Count files' blank columns as regions, where enough other files have numbers in them."""
    widest = max(item.counts.get("volumes", 0) for item in outlines)
    whole = [item.blanks for item in outlines if item.counts.get("volumes", 0) == widest]
    if len(whole) < _WHOLE_SHARE * len(outlines):
        return outlines
    columns = widest + min(whole)
    return [
        replace(item, counts=item.counts | {"volumes": widest})
        if item.counts.get("volumes") == columns - item.blanks
        else item
        for item in outlines
    ]


def _region_count(outlines: Sequence[Outline]) -> tuple[int, list[str]]:
    """Return the count of regions in files without labels, and any assumption that was made.

    Scans differ in length but not in regions. Failing that, time is the smoother side.
    """
    outlines = _with_blank_regions(outlines)
    votes = Counter(count for item in outlines for count in set(item.counts.values()))
    (count, most), *others = votes.most_common(2)
    if not others or others[0][1] < 0.9 * most:
        return count, []
    tied = {count, others[0][0]}
    alike = [item for item in outlines if set(item.counts.values()) == tied]
    if not alike:
        return count, []
    columns, rows = alike[0].counts["volumes"], alike[0].counts["regions"]
    down, across = np.mean([o.smoothness for o in alike if o.counts == alike[0].counts], axis=0)
    side, sure = time_side(rows, columns, down, across)
    count, volumes = (columns, rows) if side == "volumes" else (rows, columns)
    note = f"The scans were read as {volumes} volumes of {count} regions. {ROWS_FIX}"
    return count, [] if sure else [note]
