"""What the names of a scan's columns say: which are regions, and which region each is."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.study.cells import column_key

_HASH = re.compile(r"_hash-[A-Za-z0-9+]+$")
_STATISTICS = "mean|sigma|std|stdev|sd|var|min|max|median|mode|count|voxels|sum|volume"
_STATISTIC_FIRST = re.compile(rf"((?:nz)?(?:{_STATISTICS}|med|mod|vol))[_ ](.+)", re.IGNORECASE)
_STATISTIC_LAST = re.compile(rf"(.+)[_ .]({_STATISTICS})", re.IGNORECASE)
#: This and the next two match a ``column_key``.
_RUN = re.compile(r"(run|session|ses)(id|number|index)?")
_CLOCK = re.compile(
    r"(time|timepoint|timestamp|seconds|onset|volume|frame|tr)(s|sec|ms|index|number)?"
    r"|index|subbrick|unnamed\d+"
)
_NUISANCE = re.compile(
    r"((mean)?(glob(al)?(sig(nal)?|mean)?|gsr?|wholebrain|csf|wm|csfwm|wmcsf|gm|"
    r"(white|gr[ae]y)matter|cerebrospinalfluid)(signal|sig|mean)?"
    r"|(trans|rot)(lation|ation)?[xyz]|roll|pitch|yaw|d[slp]|(motion|rp|realignment)(param)?"
    r"|(mean)?fd(power|jenkinson)?|framewisedisplacement|(std|nonstd)?dvars|rmsd|scrubbing"
    r"|[atcwe]?compcor|cosine|aromamotion|(motion|nonsteadystate)?outliers?|censor(ed)?"
    r"|constant|intercept|(linear|quadratic)?(trend|drift)|(subject|participant)(id)?"
    r")(derivative1|power2|filtered|\d)*"
)
#: CONN lists its 32 networks' nodes beside the atlas whose voxels they share.
_CONN_NETWORKS = "networks."
#: No brain signal goes one way in this share of its steps, over this many volumes.
_ONE_WAY = 0.9
_LEAST_VOLUMES = 20

#: Python's bytes as text, as nilearn's labels come. R reads the quotes as dots.
_BYTES = re.compile(r"b['\".](.+)['\".]")
#: R, MATLAB and pandas put a letter before a name that starts with a digit or a sign.
_LETTER_FIRST = re.compile(r"^[Xx][._]*(?=\d)")
#: What CONN, FreeSurfer and Schaefer's own tables put before a name, and other tools leave out.
_ATLAS_FIRST = re.compile(r"^(atlas|ctx|(schaefer2018)?1?7networks)")
#: Stata cuts a name here, and MATLAB at 63.
_LEAST_CUT = 32


def without_hash(label: str) -> str:
    """Remove the hash of its settings with which XCP-D can end every column's name."""
    return _HASH.sub("", label)


def _statistic_and_region(label: str) -> tuple[str | None, str]:
    if match := _STATISTIC_FIRST.fullmatch(label[:200]):
        return match[1].casefold(), match[2]
    if match := _STATISTIC_LAST.fullmatch(label[:200]):
        return match[2].casefold(), match[1]
    return None, label


def bare_name(label: str) -> str:
    """Return a column's region, without what tools add to it: ``Insula`` for ``Mean_Insula``."""
    statistic, region = _statistic_and_region(label := without_hash(label))
    return region if statistic in ("mean", "nzmean") else label


def is_nuisance(label: str) -> bool:
    """Return whether a name is that of a confound, a clock or a run's number."""
    key = column_key(label)[:200]
    return names_clock(label) or any(pattern.fullmatch(key) for pattern in (_NUISANCE, _RUN))


def names_runs(label: str) -> bool:
    """Return whether a heading is that of a run's or a session's number."""
    return _RUN.fullmatch(column_key(label)) is not None


def names_clock(label: str) -> bool:
    """Return whether a heading is a clock's, or is empty, as pandas and R leave an index's."""
    return not label or _CLOCK.fullmatch(column_key(label)) is not None


@lru_cache(maxsize=64)
def region_columns(labels: tuple[str, ...], known: Callable[[str], bool]) -> tuple[int, ...]:
    """Return the places of the labels that name regions.

    What the atlas names is ``known``, and stays.
    """
    labels = tuple(map(without_hash, labels))
    places = [at for at, name in enumerate(labels) if known(name) or not is_nuisance(name)]
    if 2 * len(places) <= len(labels) and not any(known(labels[at]) for at in places):
        strange = [name for name in labels if is_nuisance(name)]
        raise InputError(
            f"its columns, such as {some(strange, 3)}, are head motion or "
            "other confounds, not regions. Name the file of the regions' signals."
        )
    places = [places[at] for at in _means([labels[at] for at in places], known)]
    nodes = [at for at in places if labels[at].startswith(_CONN_NETWORKS)]
    others = [at for at in places if not labels[at].startswith(_CONN_NETWORKS)]
    named = [at for part in (nodes, others) if any(known(labels[i]) for i in part) for at in part]
    return tuple(sorted(named or others or nodes))


def _means(labels: Sequence[str], known: Callable[[str], bool]) -> list[int]:
    """Return the places of the means, where regions have columns of several statistics."""
    parts = [
        (None, label) if _is_whole(label, known) else _statistic_and_region(label)
        for label in labels
    ]
    if all(statistic for statistic, _ in parts):
        for mean in "mean", "nzmean":
            if places := [at for at, (statistic, _) in enumerate(parts) if statistic == mean]:
                return places
        raise InputError(
            f"its columns, such as {some(labels[:2])}, hold another statistic than the mean. "
            "Extract each region's mean signal."
        )
    plain = {region for statistic, region in parts if statistic is None}
    # Beside plain names, Med is more likely medial than a median.
    return [
        at for at, (kind, name) in enumerate(parts) if kind in (None, "med") or name not in plain
    ]


def _is_whole(label: str, known: Callable[[str], bool]) -> bool:
    """Return whether a label that reads like a statistic's is a region's very name."""
    return bare_name(label) == label and known(label)


def ramps(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the columns that count, tell the time or only drift, even if they restart with a run."""
    is_ramp = np.zeros(values.shape[1], dtype=bool)
    if len(values) < _LEAST_VOLUMES:
        return is_ramp
    # Most columns turn round too often at the start to be worth a longer look.
    start = values[: max(_LEAST_VOLUMES, len(values) // 4)]
    turns = np.count_nonzero(start[1:] > start[:-1], axis=0) / (len(start) - 1)
    if (likely := np.abs(turns - 0.5) > 0.25).any():
        steps = np.diff(values[:, likely], axis=0)
        is_ramp[likely] = np.maximum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0)) >= _ONE_WAY
    return is_ramp


def undecorated(label: str) -> str:
    """Return a label without what a language adds to make it a name of its own."""
    match = _BYTES.fullmatch(label := bare_name(label))
    return _LETTER_FIRST.sub("", match[1] if match else label)


def loose_key(label: str) -> str:
    """Return a form in which ``X7Networks.LH.Vis.1`` equals ``7Networks_LH_Vis_1``."""
    return column_key(undecorated(label))


class AlteredNames:
    """Finds the one region that a label can stand for, among ``names``, its id and its name."""

    def __init__(self, names: Sequence[Sequence[str]]) -> None:
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._short: dict[str, set[int]] = defaultdict(set)
        for place, spellings in enumerate(names):
            for key in filter(None, map(loose_key, spellings)):
                self._whole[key].add(place)
                self._short[_ATLAS_FIRST.sub("", key)].add(place)

    def place(self, label: str) -> int | None:
        """Return the place of the one region that ``label`` can mean, or ``None``."""
        key = loose_key(label)
        # An atlas's name may be missing on one side, but two different ones are two atlases.
        short = _ATLAS_FIRST.sub("", key)
        fitting = self._whole.get(key) or self._short.get(key) or self._whole.get(short)
        if not fitting and len(label) >= _LEAST_CUT:
            fitting = {
                at for name, places in self._whole.items() if name.startswith(key) for at in places
            }
        return min(fitting) if fitting and len(fitting) == 1 else None


def in_order(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether labels are these names, some of which repeat and so may have been numbered."""
    keys = list(map(loose_key, names))
    return len(labels) == len(keys) and all(
        key
        and (label_key == key or (keys.count(key) > 1 and label_key.removeprefix(key).isdecimal()))
        for label_key, key in zip(map(loose_key, labels), keys, strict=True)
    )
