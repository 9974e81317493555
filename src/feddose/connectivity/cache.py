"""What is cached of a scan's connectivity, under a name made of its content and the settings.

A scan's entries differ in their suffix. Its summary and its Fisher z are bare single-precision
numbers, since every round of a fit reads a part of them. Its series, and what an analysis derives
from the scan, are named fields.
"""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from feddose.connectivity.edges import CPU, Floats, edges_of, torch_backend
from feddose.connectivity.summary import Features, summarise
from feddose.core.cache import (
    OWNER_ONLY,
    cache_folder,
    has_numbers,
    lost_in_mid_run,
    read_fields,
    read_numbers,
    write_fields,
    write_numbers,
)
from feddose.core.compute import code_version
from feddose.core.errors import InputError
from feddose.core.message import Array, Arrays
from feddose.study.records import Scan
from feddose.study.spec.settings import ConnectivitySettings

#: What can be kept of a scan. Each kind has a file of its own, and is computed only if asked for.
EntryKind: TypeAlias = Literal["logarithms", "correlations", "series"]
DEFAULT_ENTRIES: tuple[EntryKind, ...] = ("logarithms",)
#: What a run may add to them, after the scans have been read.
DerivedKind: TypeAlias = Literal["changes", "graph", "stretches", "windows"]

_SUMMARY, _FISHER_Z, _SERIES = ".f32", ".z32", ".series"
#: A GPU rounds otherwise, so its summaries are kept apart from the CPU's.
_GPU_SUMMARY = ".f32-cuda"
#: Part of every name, by which checkpoints and approvals know a scan. Raise it when the summary's
#: mathematics or layout changes.
_LAYOUT_VERSION = 1
_NUMBERS_PER_DEVICE_BATCH = 2**25
_queueing = threading.Lock()


@dataclass(frozen=True)
class CachedSummary:
    """A scan's ``Features``, read from the cache. ``path`` holds the residual, then the channels.

    Every read raises ``DamagedFileError`` if what it reads has changed since it was stored.
    """

    path: Path
    present_regions: NDArray[np.bool_]
    has_windows: bool = True

    @property
    def key(self) -> str:
        """What stands for the scan and its settings in approvals and checkpoints, on any device."""
        return self.path.stem + _SUMMARY

    @property
    def files(self) -> list[Path]:
        """The scan's entries in the cache, and those that a run may yet add."""
        read = map(self.path.with_suffix, (_SUMMARY, _GPU_SUMMARY, _FISHER_Z, _SERIES))
        added = (self.path.with_suffix(f".{kind}") for kind in get_args(DerivedKind))
        return [*filter(Path.exists, read), *added]

    def read(self, channels: int) -> tuple[Floats, float]:
        numbers = read_numbers(
            self.path, 0, 1 + channels * len(edges_of(len(self.present_regions)))
        )
        return numbers[1:].reshape(channels, -1), float(numbers[0])

    def fisher_z(self, span: slice) -> Floats:
        first, last, _ = span.indices(len(edges_of(len(self.present_regions)).between))
        return read_numbers(self.path.with_suffix(_FISHER_Z), first, last - first)

    def series(self) -> tuple[Scan, ...]:
        if not self.has_windows:
            return ()
        if (fields := read_fields(path := self.path.with_suffix(_SERIES), quietly=True)) is None:
            raise lost_in_mid_run(path)
        return (Scan(series=fields.pop("series").astype(float), **fields),)


def derived_of_each(
    people: Sequence[Features],
    kind: DerivedKind,
    context: object,
    make: Callable[[Array], Iterable[Arrays]],
) -> list[dict[str, Array]]:
    """Return what is derived of each, and ``make`` it only for the places that the cache lacks.

    ``context`` stands for all else that it depends on, and only the latest is kept. So is only
    what is of a single cached scan: a mean of runs is made each time.
    """
    entries = {
        at: (each.path.with_suffix(f".{kind}"), _stamp(context, each.path.suffix))
        for at, each in enumerate(people)
        if isinstance(each, CachedSummary)
    }
    found = {at: kept for at, entry in entries.items() if (kept := read_fields(*entry)) is not None}
    lacking = [at for at in range(len(people)) if at not in found]
    for at, arrays in zip(lacking, make(np.array(lacking)) if lacking else (), strict=True):
        found[at] = dict(arrays)
        if at in entries:
            with suppress(OSError):  # A cache that is full, or only to be read, costs only time.
                write_fields(entries[at][0], found[at], entries[at][1])
    return [found[at] for at in range(len(people))]


def derived_of_series(
    run: Features, kind: DerivedKind, context: object, make: Callable[[Scan], Arrays]
) -> dict[str, Array]:
    """Return what ``make`` derives from one run's series, or nothing for a run without one.

    The series is read only if it must be.
    """
    return derived_of_each([run], kind, context, lambda _: [*map(make, run.series())] or [{}])[0]


def _stamp(*context: object) -> str:
    return hashlib.sha256(repr((code_version(), context)).encode()).hexdigest()


def _series_fields(scan: Scan) -> dict[str, Any]:
    """Standardise each region, so that single precision loses nothing to its mean or units."""
    series, kept = np.zeros(scan.series.shape, np.float32), scan.kept_volumes
    centred = scan.series[kept] - scan.series[kept].mean(axis=0)
    deviations = np.sqrt(np.square(centred).mean(axis=0))
    series[kept] = centred / np.where(deviations > 0, deviations, 1)
    return {
        "series": series,
        "tr": float(scan.tr),
        "kept_volumes": kept,
        "present_regions": scan.present_regions,
        "seams": [int(seam) for seam in scan.seams],
    }


class FeatureCache:
    """Computes and stores what is ``kept`` of each scan, unless the cache has it already.

    It takes scans from any thread, and on the CPU from any process. Another ``device`` summarises
    them in batches, so their summaries are on disk only after ``flush``.
    """

    def __init__(
        self,
        settings: ConnectivitySettings,
        device: str = "cpu",
        folder: Path | None = None,
        kept: Collection[EntryKind] = DEFAULT_ENTRIES,
    ) -> None:
        self._settings, self._kept = settings, kept
        self._folder, self._device = folder or cache_folder(), device
        self._waiting: list[tuple[Scan, Path]] = []
        with suppress(OSError):  # It matters, and is reported, once there is something to store.
            self._folder.chmod(OWNER_ONLY)

    def add(self, scan: Scan) -> CachedSummary:
        """Cache a scan, and return the handle by which its entries are read."""
        on_cpu = self._device == "cpu" or scan.matrix is not None
        path = self._folder / (self._key(scan) + (_SUMMARY if on_cpu else _GPU_SUMMARY))
        fisher_z, series = path.with_suffix(_FISHER_Z), path.with_suffix(_SERIES)
        if "correlations" in self._kept and not has_numbers(fisher_z):
            with self._storing():
                write_numbers(fisher_z, scan.fisher_z())
        if "series" in self._kept and scan.matrix is None and read_fields(series) is None:
            with self._storing():
                write_fields(series, _series_fields(scan))
        if "logarithms" in self._kept and not has_numbers(path):
            if on_cpu:
                self._store_summaries([(scan, path)])
            else:
                self._queue(scan, path)
        return CachedSummary(path, scan.present_regions, scan.matrix is None)

    def flush(self) -> None:
        """Summarise and store the scans that wait for a batch."""
        self._store_summaries(self._waiting)
        self._waiting = []

    def _queue(self, scan: Scan, path: Path) -> None:
        with _queueing:
            self._waiting.append((scan, path))
            numbers = scan.series.size + self._settings.cosines * len(scan.present_regions) ** 2
            if len(self._waiting) * numbers >= _NUMBERS_PER_DEVICE_BATCH:
                self.flush()

    def _key(self, scan: Scan) -> str:
        context = (_LAYOUT_VERSION, self._settings.model_dump_json(), scan.tr, scan.series.shape)
        digest = hashlib.sha256(repr(context).encode())
        for array in (scan.series, scan.kept_volumes, scan.present_regions):
            digest.update(np.ascontiguousarray(array).data)
        if scan.matrix is not None:
            digest.update(np.ascontiguousarray(scan.matrix).data)
        if scan.seams:
            digest.update(repr(scan.seams).encode())
        return digest.hexdigest()

    def _store_summaries(self, entries: list[tuple[Scan, Path]]) -> None:
        backend = CPU if self._device == "cpu" else torch_backend(self._device)
        summaries = summarise([scan for scan, _ in entries], self._settings, backend)
        for summary, (_, path) in zip(summaries, entries, strict=True):
            with self._storing():
                write_numbers(path, np.append(np.float32(summary.residual), summary.channels))

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The cache of connectivity in {self._folder} cannot be written "
                f"({error.strerror}). Set FEDDOSE_CACHE to a folder of your own with room."
            ) from None
