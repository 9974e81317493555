"""How each pair of networks' connectivity changes through a scan.

Both measures average zero in a stationary scan, whatever its connectivity, its length and its
censoring. The windows' logarithms do not, so the measures are made from single volumes.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import convolve1d

from feddose.connectivity.summary import NEARLY_ALL, stretch_starts
from feddose.core.message import Array
from feddose.study.records import Scan

#: So that the autocorrelation of fMRI reaches only the next block. A short window has shorter ones.
_BLOCK_SECONDS, _LEAST_BLOCKS_PER_WINDOW = 6.0, 4
#: With fewer, slow changes cannot be told from the blocks' noise.
_LEAST_BLOCKS = 8
#: Far past what a share of a variance is estimated at, unless most of a short scan is censored.
_LARGEST = 8
#: Of an influence's variance. Copies of one signal leave only rounding.
_LEAST_VARIANCE = 1e-10


def drift_and_fluctuation(
    scan: Scan, networks: NDArray[np.intp], width: int, length: int | None = None
) -> Array:
    """Return both measures (2 x pairs), with the pairs in the order of ``triu_indices``.

    ``networks`` is each region's, and ``width`` the volumes of a window. They are given for a scan
    of ``length`` volumes, since a longer one drifts further and shows slower changes. A pair that
    has no edge has NaN.
    """
    parts, volumes = influences(scan, networks), np.flatnonzero(scan.kept_volumes)
    size = max(1, round(min(_BLOCK_SECONDS / scan.tr, width / _LEAST_BLOCKS_PER_WINDOW)))
    length = length or len(scan.series)
    times, shares = (volumes - volumes.mean()) / length, []
    if length > NEARLY_ALL * len(scan.series):
        length = len(scan.series)
    for start in stretch_starts(len(scan.series), length):
        inside = (volumes >= start) & (volumes < start + length)
        shares.append(_slow_share(parts[inside], (volumes[inside] - start) // size, size, width))
    return np.stack([times @ parts / (times @ times), known_mean(np.array(shares))])


def known_mean(values: Array) -> Array:
    """Return the mean over the first axis of the values that are not NaN, or else NaN."""
    counts = np.isfinite(values).sum(axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(counts > 0, counts, np.nan))


def influences(scan: Scan, networks: NDArray[np.intp]) -> Array:
    """Return each kept volume's influence (volumes x pairs) on a pair's mean correlation.

    On one edge it is ``xy - r (x^2 + y^2) / 2``. Its mean over some volumes is, to first order,
    their correlation less the whole scan's.
    """
    values = scan.series[scan.kept_volumes]
    values = values - values.mean(axis=0)
    values /= np.where(scan.present_regions, values.std(axis=0), np.inf)
    members = (networks == np.arange(networks.max() + 1)[:, None]) & scan.present_regions
    signals, sizes = values @ members.T, members.sum(axis=1)
    correlations = values.T @ signals / len(values)
    squares = np.stack([values[:, inside] ** 2 @ correlations[inside] for inside in members], 1)
    a, b = np.triu_indices(len(members))
    sums = signals[:, a] * signals[:, b] - (squares[:, a, b] + squares[:, b, a]) / 2
    edges = sizes[a] * (sizes[b] - (a == b))
    return np.asarray(sums / np.where(edges > 0, edges, np.nan))


def _slow_share(parts: Array, blocks: NDArray[np.intp], size: int, width: int) -> Array:
    """The share (pairs) of the blocks' variance that lasts as long as a window.

    ``blocks`` is each volume's, a whole block has ``size`` volumes, and a window ``width``.
    """
    counts = np.bincount(blocks)
    if (known := np.count_nonzero(counts)) < _LEAST_BLOCKS:
        return np.full(parts.shape[1], np.nan)
    sums = np.zeros((len(counts), parts.shape[1]))
    firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
    sums[counts > 0] = np.add.reduceat(parts - parts.mean(axis=0), firsts)
    values = sums / np.sqrt(np.maximum(counts, 1))[:, None]
    slow = sum(
        weight * (values * _times(covariance, values)).sum(axis=0)
        for weight, covariance in _weighted_covariances(tuple(counts.tolist()), size, width)
    )
    variance = np.square(values).sum(axis=0) / (known - 1)
    shares = slow / np.where(variance > _LEAST_VARIANCE, variance, np.nan)
    return np.asarray(shares.clip(-_LARGEST, _LARGEST))


def _times(covariance: tuple[Array, Array], values: Array) -> Array:
    """Multiply values (blocks x K) by a covariance, given as scales (blocks) and its lags."""
    scales, by_lag = covariance[0][:, None], covariance[1]
    return np.asarray(scales * convolve1d(scales * values, by_lag, axis=0, mode="constant"))


@lru_cache(maxsize=64)
def _weighted_covariances(
    counts: tuple[int, ...], size: int, width: int
) -> list[tuple[float, tuple[Array, Array]]]:
    """Four covariances of the blocks, with weights that estimate how much there is of the first.

    That one is of slow changes. A stationary scan has only the others: those of neighbouring
    blocks, and of a block with itself, with and without regard to its kept volumes. The weights
    are those of least squares on the blocks' products, which allow for their mean being zero.
    """
    scales = np.sqrt(np.array(counts) / size)
    lags = np.abs(np.arange(-(width // size), width // size + 1))
    covariances = [
        (scales, 1 - lags * size / width),
        (scales, 1.0 * (lags == 1)),
        (scales, 1.0 * (lags == 0)),
        (np.sign(scales), 1.0 * (lags == 0)),
    ]
    ones, mean = np.ones((len(scales), 1)), scales[:, None] / np.linalg.norm(scales)
    traces = [
        [_times((s * t, first * second), ones).sum() for t, second in covariances]
        for s, first in covariances
    ]
    of_mean = np.hstack([_times(each, mean) for each in covariances])
    gram = traces - 2 * of_mean.T @ of_mean + of_mean.T @ mean @ mean.T @ of_mean
    weights = np.linalg.pinv(gram, 1e-9, hermitian=True)[0]
    return list(zip(weights.tolist(), covariances, strict=True))
