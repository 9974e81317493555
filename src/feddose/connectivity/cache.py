"""The on-disk cache of summaries, keyed by a scan's content and the settings."""

import hashlib
import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from feddose.connectivity.edges import CPU, Floats, edges_of, torch_backend
from feddose.connectivity.summary import summarise
from feddose.core.cache import OWNER_ONLY, cache_folder, read_entry, write_entry
from feddose.core.compute import code_version
from feddose.core.errors import InputError
from feddose.core.files import writing
from feddose.core.message import Arrays
from feddose.study.records import Scan
from feddose.study.spec.settings import ConnectivitySettings

SERIES, WINDOWS = ".series", ".windows"


def series_entry(scan: Scan) -> bytes:
    """Each region is standardised, so that single precision loses nothing to its mean or units."""
    series, kept = np.zeros(scan.series.shape, np.float32), scan.kept_volumes
    centred = scan.series[kept] - scan.series[kept].mean(axis=0)
    deviations = np.sqrt(np.square(centred).mean(axis=0))
    series[kept] = centred / np.where(deviations > 0, deviations, 1)
    clock = {"tr": np.array(scan.tr, float), "seams": np.array(scan.seams, int)}
    return _saved({"series": series, "kept": kept, "present": scan.present_regions, **clock})


def _saved(arrays: Arrays) -> bytes:
    return safetensors.numpy.save(
        {name: np.asarray(own, order="C") for name, own in arrays.items()}
    )


@dataclass(frozen=True)
class CachedSeries:
    """``path`` is the scan's in the cache, whose name depends on its content and the settings."""

    path: Path

    def scan(self) -> Scan:
        if (content := read_entry(path := self.path.with_suffix(SERIES))) is None:
            raise InputError(f"{path} was changed or removed during the run. Run it again.")
        arrays = safetensors.numpy.load(bytes(content))
        series, seams = arrays["series"].astype(float), tuple(arrays["seams"].tolist())
        return Scan(series, arrays["tr"].item(), arrays["kept"], arrays["present"], seams)

    def windows(self, describe: Callable[[Scan], Arrays], context: object) -> Arrays:
        """What ``describe`` makes of the scan. That of the last ``context`` is kept."""
        path = self.path.with_suffix(WINDOWS)
        key = hashlib.sha256(repr((code_version(), context)).encode()).digest()
        if (content := read_entry(path)) is not None and content[: len(key)] == key:
            return safetensors.numpy.load(bytes(content[len(key) :]))
        arrays = describe(self.scan())
        with writing(path):
            write_entry(path, key + _saved(arrays))
        return arrays


#: Part of every key. Raise it when the summary's mathematics or layout changes.
_LAYOUT_VERSION = 1
_NUMBERS_PER_DEVICE_BATCH = 2**25
#: What can be kept of a scan. Each kind has a file of its own, and is computed only if asked for.
Kept: TypeAlias = Literal["logarithms", "correlations", "series"]
USUAL: tuple[Kept, ...] = ("logarithms",)
_FISHER_Z = ".z32"
_queueing = threading.Lock()


@dataclass(frozen=True)
class CachedSummary:
    """``Features`` in a file of single-precision numbers: the residual, then the channels.

    A checksum follows them. ``FeatureCache.add`` verifies it, so that the many reads need not.
    """

    path: Path
    present_regions: NDArray[np.bool_]
    has_windows: bool = True

    @property
    def files(self) -> list[Path]:
        """All that it may have in the cache."""
        return [self.path, *map(self.path.with_suffix, (_FISHER_Z, SERIES, WINDOWS))]

    def read(self, channels: int) -> tuple[Floats, float]:
        numbers = _numbers(self.path, 0, 1 + channels * len(edges_of(len(self.present_regions))))
        return numbers[1:].reshape(channels, -1), float(numbers[0])

    def fisher_z(self, span: slice) -> Floats:
        first, last, _ = span.indices(len(edges_of(len(self.present_regions)).between))
        return _numbers(self.path.with_suffix(_FISHER_Z), first, last - first)


def _numbers(path: Path, first: int, count: int) -> Floats:
    # A fit reads each scan some thirty times, and a file object's own calls would add a sixth.
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    except FileNotFoundError:
        raise InputError(
            f"The cache in {path.parent} was deleted during the run. Run it again. If something "
            "cleans that folder, set FEDDOSE_CACHE to another."
        ) from None
    try:
        os.lseek(descriptor, 4 * first, os.SEEK_SET)
        content = os.read(descriptor, 4 * count)
    finally:
        os.close(descriptor)
    if len(content) != 4 * count:
        raise InputError(f"{path} was cut short during the run. Run it again.")
    return np.frombuffer(content, dtype=np.float32)


class FeatureCache:
    """Takes scans from any thread, and on the CPU from any process. Their summaries are on disk
    after ``flush``."""

    def __init__(
        self,
        settings: ConnectivitySettings,
        device: str = "cpu",
        folder: Path | None = None,
        kept: Collection[Kept] = USUAL,
    ) -> None:
        self._settings, self._kept = settings, kept
        self._folder, self._device = folder or cache_folder(), device
        self._waiting: list[tuple[Scan, Path]] = []
        with suppress(OSError):  # It matters, and is reported, once there is something to store.
            self._folder.chmod(OWNER_ONLY)

    def add(self, scan: Scan) -> CachedSummary:
        path = self._folder / f"{self._key(scan)}.f32"
        regions = len(scan.present_regions)
        size = 4 * (1 + (1 + self._settings.cosines) * len(edges_of(regions)))
        correlations = path.with_suffix(_FISHER_Z)
        if "correlations" in self._kept and not read_entry(
            correlations, 2 * regions * (regions - 1)
        ):
            self._write(correlations, scan.fisher_z().astype(np.float32).tobytes())
        if "series" in self._kept and not read_entry(series := path.with_suffix(SERIES)):
            self._write(series, series_entry(scan))
        if "logarithms" in self._kept and not read_entry(path, size):
            if self._device == "cpu" or scan.matrix is not None:
                self._store([(scan, path)])
            else:
                self._queue(scan, path)
        return CachedSummary(path, scan.present_regions, scan.matrix is None)

    def flush(self) -> None:
        self._store(self._waiting)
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

    def _store(self, entries: list[tuple[Scan, Path]]) -> None:
        backend = CPU if self._device == "cpu" else torch_backend(self._device)
        summaries = summarise([scan for scan, _ in entries], self._settings, backend)
        for summary, (_, path) in zip(summaries, entries, strict=True):
            self._write(path, np.float32(summary.residual).tobytes() + summary.channels.tobytes())

    def _write(self, path: Path, numbers: bytes) -> None:
        try:
            write_entry(path, numbers)
        except OSError as error:
            raise InputError(
                f"The cache of connectivity in {self._folder} cannot be written "
                f"({error.strerror}). Set FEDDOSE_CACHE to a folder of your own with room."
            ) from None
