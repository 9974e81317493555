"""What training keeps of a scan: a few symmetric matrices in place of a tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from feddose.connectivity.edges import CPU, AnyArray, Backend, Floats, edges_of
from feddose.connectivity.logarithm import log_factors, scan_windows, unit_range
from feddose.study.records import Scan
from feddose.study.scans.scan import window_volumes
from feddose.study.spec.settings import ConnectivitySettings

#: The logarithms are formed a few rows at a time, which stay in cache until they are summed.
_STRIP_ROWS = 32
#: A scan is not cut into stretches that have over this share of its length.
NEARLY_ALL = 0.98


class Features(Protocol):
    """A scan's channels (1 + P) x E, wherever they are kept.

    Channel 0 is the logarithm of the whole scan. Channel 1 + p is the windows' logarithms
    projected on cosine p and divided by sqrt(T), so channel 1 is their mean. Edges of an empty
    region are zero, and so are the later channels of a scan that was given as a matrix.
    """

    @property
    def present_regions(self) -> NDArray[np.bool_]: ...

    @property
    def has_windows(self) -> bool: ...

    def read(self, channels: int) -> tuple[Floats, float]:
        """Return the first ``channels`` x E values, and the energy per window that P leaves out.

        The values must not be changed.
        """

    def fisher_z(self, span: slice) -> Floats:
        """Return a ``span`` of ``Scan.fisher_z``. The correlations must have been kept."""

    def series(self) -> tuple[Scan, ...]:
        """Return each run that was given as a series. The series must have been kept."""


@dataclass(frozen=True)
class Summary:
    """``Features`` held in memory."""

    channels: Floats
    residual: float
    present_regions: NDArray[np.bool_]
    has_windows: bool = True
    correlations: Floats | None = None
    scan: Scan | None = None

    def read(self, channels: int) -> tuple[Floats, float]:
        return self.channels[:channels], self.residual

    def fisher_z(self, span: slice) -> Floats:
        if self.correlations is None:
            raise ValueError("The scan's correlations were not kept.")
        return self.correlations[span]

    def series(self) -> tuple[Scan, ...]:
        return (self.scan,) if self.scan else ()


@dataclass(frozen=True)
class MeanOfRuns:
    """``Features`` of a person with several runs: their mean, in the regions that all have."""

    runs: tuple[Features, ...]

    @property
    def present_regions(self) -> NDArray[np.bool_]:
        return np.asarray(np.all([run.present_regions for run in self.runs], axis=0))

    @property
    def has_windows(self) -> bool:
        return all(run.has_windows for run in self.runs)

    def read(self, channels: int) -> tuple[Floats, float]:
        values, residuals = zip(*(run.read(channels) for run in self.runs), strict=True)
        present = self.present_regions
        total = np.sum(values, axis=0, dtype=np.float64) * edges_of(len(present)).among(present)
        return (total / len(values)).astype(np.float32), sum(residuals) / len(values)

    def fisher_z(self, span: slice) -> Floats:
        mean: Floats = np.mean([run.fisher_z(span) for run in self.runs], axis=0)
        return mean

    def series(self) -> tuple[Scan, ...]:
        return tuple(scan for run in self.runs for scan in run.series())


@dataclass(frozen=True)
class Windowing:
    """A scan's windows and the weights (T x P) with which their logarithms are summed."""

    scan: Scan
    width: int
    starts: NDArray[np.int64]
    weights: NDArray[np.float64]


def summarise(
    scans: Sequence[Scan], settings: ConnectivitySettings, backend: Backend = CPU
) -> list[Summary]:
    """Summarise scans of one atlas, whether they are series or matrices."""
    series = iter(_of_series([scan for scan in scans if scan.matrix is None], settings, backend))
    return [
        next(series) if scan.matrix is None else _of_matrix(scan.matrix, scan, settings)
        for scan in scans
    ]


def _of_matrix(matrix: NDArray[np.float64], scan: Scan, settings: ConnectivitySettings) -> Summary:
    present, shrinkage = scan.present_regions, settings.whole_scan_shrinkage
    among, edges = np.ix_(present, present), edges_of(len(present))
    eigenvalues, vectors = np.linalg.eigh(matrix[among])
    # Rounding can take an eigenvalue below zero, and so below a slight shrinkage.
    logs = np.log(np.maximum((1 - shrinkage) * eigenvalues + shrinkage, shrinkage / 2))
    log = np.zeros(matrix.shape, dtype=np.float32)
    log[among] = (vectors * logs) @ vectors.T
    channels = np.zeros((1 + settings.cosines, len(edges)), dtype=np.float32)
    channels[0] = edges.pack(log)
    return Summary(channels, 0.0, present, has_windows=False)


def _of_series(
    scans: Sequence[Scan], settings: ConnectivitySettings, backend: Backend
) -> list[Summary]:
    """Summarise time series, with their windows batched across scans."""
    sliding = [sliding_windows(scan, settings) for scan in scans]
    dynamic = project_logs(sliding, settings.shrinkage, backend)
    static = project_logs([*map(_whole_scan, scans)], settings.whole_scan_shrinkage, backend)
    return [
        Summary(
            np.concatenate([whole, cosines]),
            max(0.0, energy - float(np.square(cosines).sum(dtype=np.float64))),
            scan.present_regions,
            scan=scan,
        )
        for scan, (whole, _), (cosines, energy) in zip(scans, static, dynamic, strict=True)
    ]


def cosine_basis(positions: NDArray[np.int64], length: int, cosines: int) -> NDArray[np.float64]:
    """Return Phi (T x P): the first cosines on a clock of ``length`` windows, at ``positions``.

    The columns are made orthonormal in order, and are zero beyond the T-th.
    """
    rank = min(cosines, len(positions))
    waves = np.cos(np.pi * np.outer((positions + 0.5) / length, np.arange(rank)))
    orthonormal, triangle = np.linalg.qr(waves)
    basis = np.zeros((len(positions), cosines))
    basis[:, :rank] = orthonormal * np.where(np.diag(triangle) < 0, -1, 1)
    return basis


def sliding_windows(scan: Scan, settings: ConnectivitySettings) -> Windowing:
    """Return a scan's sliding windows, weighted by the cosines and divided by sqrt(T)."""
    width, starts = scan_windows(scan, settings.window, settings.step)
    _, stride = window_volumes(scan.tr, settings.window, settings.step)
    length = (len(scan.series) - width) // stride + 1
    basis = cosine_basis(starts // stride, length, settings.cosines)
    return Windowing(scan, width, starts, basis / math.sqrt(len(starts)))


def _whole_scan(scan: Scan) -> Windowing:
    return Windowing(scan, len(scan.series), np.zeros(1, dtype=np.int64), np.ones((1, 1)))


def stretch_starts(volumes: int, length: int) -> NDArray[np.int64]:
    """Return the first volumes of the fewest stretches of a ``length`` that cover so many."""
    return np.linspace(0, volumes - length, math.ceil(volumes / length)).round().astype(np.int64)


def logarithm_of_stretches(scan: Scan, volumes: int, shrinkage: float) -> Floats:
    """Return the mean logarithm (1 x E) of stretches of so many kept volumes that cover a scan."""
    series = scan.series[scan.kept_volumes]
    starts = stretch_starts(len(series), volumes)
    kept = Scan(series, scan.tr, np.ones(len(series), dtype=bool), scan.present_regions)
    stretches = Windowing(kept, volumes, starts, np.full((len(starts), 1), 1 / len(starts)))
    return project_logs([stretches], shrinkage)[0][0]


def project_logs(
    windowings: Sequence[Windowing], shrinkage: float, backend: Backend = CPU
) -> list[tuple[Floats, float]]:
    """Return, for each scan, the weighted sums of its logarithms (P x E) and their mean energy."""
    by_width = defaultdict(list)
    for position, windowing in enumerate(windowings):
        by_width[windowing.width].append(position)
    results = {}
    for positions in by_width.values():
        group = [windowings[position] for position in positions]
        totals, energies = map(backend.get, _project_alike(group, shrinkage, backend))
        by_scan = np.split(energies, np.cumsum([len(each.starts) for each in group]))
        for position, each, total, energy in zip(positions, group, totals, by_scan, strict=False):
            present = np.flatnonzero(each.scan.present_regions)
            total[:, present, present] += math.log(shrinkage) * each.weights.sum(axis=0)[:, None]
            mean_energy = float(energy.mean()) + len(present) * math.log(shrinkage) ** 2
            results[position] = edges_of(total.shape[-1]).pack(total), mean_energy
    return [results[position] for position in range(len(windowings))]


def _project_alike(
    group: Sequence[Windowing], shrinkage: float, backend: Backend
) -> tuple[AnyArray, AnyArray]:
    """Return weighted sums of ``log X - log(a) I``, and each window's energy.

    All windows of the ``group`` have one width. The sums are scans x P x N x N, and only their
    upper halves are filled.
    """
    xp = backend.library
    offsets = np.cumsum([0] + [len(each.scan.series) for each in group])
    bounds = np.cumsum([0] + [len(each.starts) for each in group])
    series = np.concatenate([unit_range(each.scan) for each in group])
    kept = np.concatenate([each.scan.kept_volumes for each in group])
    starts = np.concatenate([each.starts + at for each, at in zip(group, offsets, strict=False)])
    weights = backend.put(np.concatenate([each.weights for each in group]).astype(np.float32))
    shape = (len(group), weights.shape[1], series.shape[1], series.shape[1])
    totals = xp.zeros(shape, dtype=xp.float32, device=backend.device)
    energies = backend.empty((len(starts),), xp.float32)

    for part in log_factors(series, kept, starts, group[0].width, shrinkage, backend):
        last = part.first + len(part.left)
        small = part.gram @ part.ratio
        energies[part.first : last] = xp.einsum("tij,tij->t", small, small)
        energies[part.first : last] += 2 * math.log(shrinkage) * xp.einsum("tii->t", small)
        for scan in np.flatnonzero((bounds[:-1] < last) & (bounds[1:] > part.first)).tolist():
            low, high = max(bounds[scan], part.first), min(bounds[scan + 1], last)
            in_chunk = slice(low - part.first, high - part.first)
            scan_weights = xp.asarray(weights[low:high], dtype=part.right.dtype)
            _add_upper(totals[scan], part.left[in_chunk], part.right[in_chunk], scan_weights)
    return totals, energies


def _add_upper(total: AnyArray, left: AnyArray, right: AnyArray, weights: AnyArray) -> None:
    """Add the sum over t of ``weights[t, p] left[t]' right[t]`` to ``total[p]``'s upper half."""
    for row in range(0, left.shape[-1], _STRIP_ROWS):
        strip = slice(row, row + _STRIP_ROWS)
        logs = left[:, :, strip].mT @ right[:, :, row:]
        summed = weights.T @ logs.reshape(len(logs), -1)
        total[:, strip, row:] += summed.reshape(len(total), *logs.shape[1:])
