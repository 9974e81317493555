"""From what a scikit-learn user passes as ``X`` to summaries of scans, read as files are."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from feddose.connectivity.summary import Summary, summarise
from feddose.core.compute import job_count
from feddose.core.errors import InputError, warn
from feddose.core.paths import expanded
from feddose.core.wording import at, refuse
from feddose.study.checks.findings import Findings, Inspector, Traits, traits_of
from feddose.study.checks.resemblance import Matrix
from feddose.study.checks.together import Matrices
from feddose.study.records import Atlas, Participant, Scan
from feddose.study.scans.discovery import Outline, discover_atlas, outline, require_same_regions
from feddose.study.scans.in_memory import is_path, read_given, transposed_note
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.scans.reading import ScanReader
from feddose.study.scans.scan import seconds
from feddose.study.spec.schema import Kind, Scans
from feddose.study.spec.settings import ConnectivitySettings, Groups

_A_LIST = "Pass a list of scans, each volumes x regions."


class _CountError(InputError):
    """A scan has another number of regions. The message goes on from the scan's name."""


def threads(n_jobs: int | None) -> int:
    """Count as scikit-learn does: ``None`` is one, -1 is every core, and -2 is all but one."""
    if n_jobs is not None and n_jobs < 0:
        return max(1, job_count(None) + 1 + n_jobs)
    return 1 if n_jobs is None else job_count(n_jobs)


def per_scan(values: Any, count: int, name: str) -> list[Any]:
    """Return a value for each scan, from one for all, a list, an array or a table's column."""
    if isinstance(values, Mapping | set):
        raise InputError(
            f"{name} is a {type(values).__name__}. Give a value for each scan, in order."
        )
    given = np.asarray(values, dtype=object)
    if given.shape not in ((), (count,), (count, 1)):
        raise InputError(
            f"{name} has the shape {given.shape}. Give one value for each of {count} scans."
        )
    return list(np.broadcast_to(given.ravel(), count))


def _is_row(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and isinstance(item[0], Real)
    return isinstance(item, np.ndarray) and item.ndim == 1


def is_matrix(X: Any) -> bool:
    """Say whether ``X`` has a row of numbers for each person, rather than a scan."""
    if isinstance(X, list | tuple):
        return bool(X) and _is_row(X[0])
    shape = list(getattr(X, "shape", ()))
    return len(shape) == 2 and shape[1] != 1


def listed(X: Any) -> list[Any]:
    """Return the scans of a list, a stack, a generator or a table's column."""
    if is_path(X) or isinstance(X, Mapping | set) or not isinstance(X, Iterable):
        raise InputError(f"X is a {type(X).__name__}. {_A_LIST}")
    if is_matrix(X):
        raise InputError(f"X is a single matrix. {_A_LIST} For one scan, pass [X].")
    if len(getattr(X, "shape", ())) == 2:
        X = np.asarray(X)[:, 0]
    if not (scans := list(X)):
        raise InputError(f"X is empty. {_A_LIST}")
    return scans


@dataclass(frozen=True)
class Kinds:
    """What the scans may be. Without ``windows``, a matrix will do."""

    stated: Kind | None = None
    windows: bool = True

    def read(self, scan: Any) -> tuple[RawSeries, Kind]:
        return read_given(scan, self.stated, windows=self.windows)


_SERIES = Kinds()


def atlas_of_scans(
    scans: Sequence[Any],
    kinds: Kinds = _SERIES,
    *,
    way_round_known: bool = False,
    private: bool = False,
) -> Atlas:
    """Return the regions that most scans have, in the order of their commonest labels."""
    outlines: list[Outline] = []
    shapes: Counter[tuple[int, ...]] = Counter()
    matrices = Matrices()
    for place, scan in enumerate(scans):
        with at(f"X[{place}]"):
            raw, kind = kinds.read(scan)
            outlines.append(outline(raw, Scans()))
        shapes[raw.values.shape] += 1
        if kind != "series":
            matrices.add("", raw.values.clip(-1, 1).astype(np.float32), (), ())
    with at("X"):
        if private:
            require_same_regions(outlines)
        elif len(shapes) == 1:
            refuse(matrices.faults(may_be_shrunk=True))
    atlas, guessed = discover_atlas(outlines)
    notes = []
    if guessed and len(atlas.regions) != raw.values.shape[1]:
        notes.append("The files' rows were taken for regions. If they are volumes, pass arrays.")
    if len(shapes) > 1 and len({rows for rows, _ in shapes}) == 1 and raw.rows == "volumes":
        # Where most differ, it is their lengths that do.
        if max(shapes.values()) <= len(scans) / 2 and not atlas.identified:
            raise InputError(
                f"The scans all have {len(raw.values)} rows but differ in their columns, so they "
                "may be transposed. Pass every scan as volumes x regions, in one atlas."
            )
    elif len(shapes) == 1 and not way_round_known and (hint := transposed_note(raw)):
        notes.append(f"In X, {hint}")
    warn(notes)
    headers = Counter(item.labels for item in outlines if item.labels)
    if not headers:
        return atlas
    usual = {label: at for at, label in enumerate(headers.most_common(1)[0][0])}
    if len(usual) < len(atlas.regions):
        return atlas
    return Atlas(regions=tuple(sorted(atlas.regions, key=lambda region: usual[region.id])))


@dataclass(frozen=True)
class Timing:
    """The TR of a call, or why an array has none. A file may have its own."""

    tr: ArrayLike | None
    why_none: str = "The TR is not known. Pass tr, in seconds, to the estimator or its call."

    @classmethod
    def of(
        cls, default: float | None, passed: ArrayLike | None, fitted: Sequence[float] = ()
    ) -> "Timing":
        """Choose between the TR ``passed`` to a call and the estimator's ``default``.

        ``fitted`` are the TRs that were passed to ``fit``, for which the default is no stand-in.
        """
        if passed is not None or not fitted:
            return cls(default if passed is None else passed)
        cause = (
            "fit was given tr, but this call was not: cross_val_predict and scikit-learn's named "
            "scorers do not pass it on to prediction. Pass tr, or transform the scans first with "
            "DynamicConnectivity().fit_transform(X, tr=tr)."
        )
        if default is None or not np.allclose(fitted, seconds(default), rtol=0.005):
            return cls(None, f"The TR is not known. {cause}")
        warn([f"Every scan is taken to have a TR of {default:g} s. {cause}"])
        return cls(default)


def distinct_trs(tr: ArrayLike | None) -> list[float]:
    values = np.ravel(np.asarray(tr, dtype=object))
    return sorted({seconds(value) for value in values if not pd.isna(value)})


class Summaries(NamedTuple):
    summaries: list[Summary]
    trs: list[float]
    #: What ``check`` would find.
    findings: Findings


def summarise_scans(
    scans: Sequence[Any],
    atlas: Atlas,
    timing: Timing,
    settings: ConnectivitySettings,
    n_jobs: int | None,
    people: Sequence[Participant],
    minimum_group: int = 0,
    kinds: Kinds = _SERIES,
) -> Summaries:
    """Align and summarise scans, and check them as a study's are checked."""
    reader, inspector = ScanReader(atlas, Scans()), Inspector()

    def read(scan: Any, tr: Any) -> Scan:
        stated = [] if pd.isna(tr) else [(seconds(tr), "the call")]
        if is_path(scan):
            kind = "series" if kinds.windows else kinds.read(scan)[1]
            return reader.read(Path(expanded(scan)), stated, kind=kind)[0]
        raw, kind = kinds.read(scan)
        if kind != "series":
            return reader.take_kind(raw, stated, kind)
        if timing.tr is None:
            raise InputError(timing.why_none)
        try:
            return reader.take(raw, tr)
        except InputError:
            if atlas.identified or raw.column_labels or raw.values.shape[1] == len(atlas.regions):
                raise
        raise _CountError(
            f"has {raw.values.shape[1]} regions where {len(atlas.regions)} were expected. Pass "
            "every scan as volumes x regions, in one atlas."
        )

    def one(place: int, tr: Any) -> tuple[Summary, float, Traits, Matrix]:
        try:
            scan = read(scans[place], tr)
            return summarise([scan], settings)[0], scan.tr, *traits_of(scan)
        except InputError as error:
            colon = "" if isinstance(error, _CountError) else ":"
            raise InputError(f"X[{place}]{colon} {error}") from None

    summaries, trs = [], []
    with threadpool_limits(1), ThreadPoolExecutor(threads(n_jobs)) as executor:
        stated = per_scan(timing.tr, len(scans), "tr")
        for person, done in zip(people, executor.map(one, range(len(scans)), stated), strict=True):
            summaries.append(done[0])
            trs.append(done[1])
            inspector.add(person, *done[2:])
        findings = inspector.findings(atlas, minimum_group, Groups())
    return Summaries(summaries, trs, findings)


def nobody(count: int) -> list[Participant]:
    """Return stand-ins for the people of scans that come without any."""
    return [Participant(f"X[{place}]", "", None) for place in range(count)]
