"""The matrix logarithm of shrunk window correlations, from matrix products alone."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial.chebyshev import chebpts1
from numpy.polynomial.polynomial import polyfit
from numpy.typing import ArrayLike, NDArray

from feddose.connectivity.edges import CPU, AnyArray, Backend, Floats
from feddose.core.errors import InputError, StudyWarning
from feddose.study.records import Scan
from feddose.study.scans.scan import window_starts, window_volumes

_POLYNOMIAL_TERMS = 8
_POLYNOMIAL_REACH = 4.0  # Up to here, so many terms give (1 - exp(-x)) / x to 1e-6.
_LAST_NODE = 7.0  # The next node is past 14, where exp(-t) is below single precision.
_CONSTANT_BELOW = 1e-12
#: The N x N side needs half as many products, so it wins a little before W reaches N.
_WINDOW_SIDE_UP_TO = 0.82


@lru_cache(maxsize=64)
def _quadrature(gain: float, bound: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the two polynomials that start ``log_ratio``, and its weights at the nodes."""
    doublings = max(1, math.ceil(math.log2(_LAST_NODE * gain * bound / _POLYNOMIAL_REACH)))
    nodes = _LAST_NODE * 2.0 ** np.arange(-doublings, 1)
    # H at the first node and at every node below it, where Chebyshev's interpolant is best.
    points = (1 + chebpts1(_POLYNOMIAL_TERMS)) / 2
    lower = nodes[0] * 0.5 ** np.arange(60)
    ratios = -np.expm1(-gain * bound * np.outer(points, lower)) / (bound * points[:, None])
    values = np.stack([ratios[:, 0], math.log(2) * ratios @ np.exp(-lower)], axis=1)
    coefficients = np.asarray(polyfit(points, values, _POLYNOMIAL_TERMS - 1), dtype=np.float64)
    return coefficients.T, math.log(2) * np.exp(-nodes[1:])


def _first_node(gram: AnyArray, gain: float, bound: int, backend: Backend) -> AnyArray:
    """Return H at the first node, and the weighted sum of H over that node and those below it."""
    xp = backend.library
    powers = backend.empty((_POLYNOMIAL_TERMS, *gram.shape), gram.dtype)
    powers[0] = xp.eye(gram.shape[-1], dtype=gram.dtype, device=backend.device)
    powers[1] = gram / bound
    for power in range(2, _POLYNOMIAL_TERMS):
        xp.matmul(powers[power - 1], powers[1], out=powers[power])
    series = xp.asarray(_quadrature(gain, bound)[0], dtype=gram.dtype, device=backend.device)
    return (series @ powers.reshape(_POLYNOMIAL_TERMS, -1)).reshape(2, *gram.shape)


def _twice_identity(gram: AnyArray, backend: Backend) -> AnyArray:
    """Return 2I for every matrix: subtracting from it is then one pass, and not one per row."""
    xp = backend.library
    return xp.zeros_like(gram) + 2 * xp.eye(gram.shape[-1], dtype=gram.dtype, device=backend.device)


def log_ratio(gram: AnyArray, gain: float, bound: int, backend: Backend) -> AnyArray:
    """Return ``log(I + gain G) / G`` for matrices G (T x W x W) with eigenvalues in [0, bound].

    Frullani's integral gives ``log(1 + x)`` as the integral of ``exp(-t) (1 - exp(-t x))`` over
    ``log t``. On nodes that double, the trapezoid rule is right to 1e-6, and with
    ``D = I - exp(-t gain G)`` and ``H = D / G``, doubling t multiplies both by ``2I - D``.
    """
    *weights, last = _quadrature(gain, bound)[1].tolist()
    twice = _twice_identity(gram, backend)
    ratio, total = _first_node(gram, gain, bound, backend)
    decayed = gram @ ratio
    for weight in weights:
        doubling = twice - decayed
        decayed, ratio = decayed @ doubling, ratio @ doubling
        total += weight * ratio
    return total + last * ratio @ (twice - decayed)


def log_plus_identity(gram: AnyArray, gain: float, bound: int, backend: Backend) -> AnyArray:
    """Return ``log(I + gain G)`` by the rule of ``log_ratio``, which then needs D alone."""
    twice = _twice_identity(gram, backend)
    decayed, total = gram @ _first_node(gram, gain, bound, backend)
    for weight in _quadrature(gain, bound)[1].tolist():
        decayed = decayed @ (twice - decayed)
        total += weight * decayed
    return total


@dataclass(frozen=True)
class LogFactors:
    """A chunk of windows with ``log X = log(shrinkage) I + left' right``.

    ``gram @ ratio`` has the same non-zero eigenvalues as ``left' right``, on the smaller side.
    """

    first: int
    left: AnyArray
    right: AnyArray
    gram: AnyArray
    ratio: AnyArray


def unit_columns(
    windows: AnyArray, kept: AnyArray, censored: bool, dtype: object, backend: Backend
) -> AnyArray:
    """Return Z: each window's columns, centred on its kept volumes and of unit length, or zero.

    ``windows`` (T x W x N) is overwritten. ``kept`` (T x W) is 1 at each volume that is not
    censored, and ``censored`` says whether any is.
    """
    xp = backend.library
    windows -= (kept / kept.sum(1)[:, None])[:, None, :] @ windows
    columns = xp.asarray(windows, dtype=dtype)
    if censored:
        columns *= xp.asarray(kept, dtype=dtype)[:, :, None]
    lengths = xp.sqrt(xp.einsum("twn,twn->tn", columns, columns))
    columns *= ((lengths > _CONSTANT_BELOW) / lengths.clip(_CONSTANT_BELOW, None))[:, None, :]
    return columns


def log_factors(
    series: NDArray[np.float64],
    kept_volumes: NDArray[np.bool_],
    starts: NDArray[np.int64],
    width: int,
    shrinkage: float,
    backend: Backend,
) -> Iterator[LogFactors]:
    """Factor the logarithms of ``X = (1 - a) Z'Z + a I`` on the smaller side of Z (W x N).

    ``log X = log(a) I + Z' f(ZZ') Z``, where ``f(x) = log(1 + x (1 - a) / a) / x``.
    ``series`` must come from ``unit_range``.
    """
    xp = backend.library
    regions = series.shape[1]
    window_side = width <= _WINDOW_SIDE_UP_TO * regions
    # Rounding error grows as the shrinkage falls, and sooner on a large N x N side.
    single_from = 0.1 if window_side or regions <= 40 else 0.4
    dtype = xp.float32 if shrinkage >= single_from else xp.float64
    gain = (1 - shrinkage) / shrinkage
    values, kept = backend.put(series), backend.put(kept_volumes.astype(np.float64))
    volumes = backend.put(starts[:, None] + np.arange(width))
    chunk = max(1, backend.chunk_numbers // (width * max(regions, 8 * min(width, regions))))
    for first in range(0, len(starts), chunk):
        rows = volumes[first : first + chunk]
        columns = unit_columns(values[rows], kept[rows], not kept_volumes.all(), dtype, backend)
        if window_side:
            gram = columns @ columns.mT
            ratio = log_ratio(gram, gain, regions, backend)
            yield LogFactors(first, columns, ratio @ columns, gram, ratio)
        else:
            log = log_plus_identity(columns.mT @ columns, gain, regions, backend)
            identity = xp.broadcast_to(
                xp.eye(regions, dtype=dtype, device=backend.device), log.shape
            )
            yield LogFactors(first, identity, log, identity, log)


def unit_range(scan: Scan) -> NDArray[np.float64]:
    """Return the series with each region within [-1, 1], so that its units do not matter."""
    largest = np.abs(scan.series).max(axis=0)
    scaled: NDArray[np.float64] = scan.series / np.where(largest > 0, largest, 1)
    return scaled


def window_logs(
    series: ArrayLike,
    *,
    tr: float,
    window: float = 60.0,
    step: float = 10.0,
    shrinkage: float = 0.1,
) -> Floats:
    """Return the matrix logarithms of a scan's sliding-window correlations.

    Parameters
    ----------
    series : volumes x regions
        An array or a table, whose columns keep their order. What does not look like brain
        signals gives a warning. A region that is constant or all NaN is empty: its row holds
        ``log(shrinkage)`` on the diagonal and zero elsewhere.
        A volume that is all zero or all NaN is censored.
    tr, window, step : float
        In seconds. Only whole windows are used, the first from volume 0.
    shrinkage : float
        ``a`` in ``(1 - a) correlation + a I``, between 0 and 1.

    Returns
    -------
    windows x regions x regions, in single precision.
    """
    from feddose.study.scans.in_memory import scan_as_given

    if not (0 < shrinkage < 1):
        raise InputError(f"shrinkage must lie between 0 and 1, but is {shrinkage}.")
    if not (0 < window < math.inf and 0 < step < math.inf):
        raise InputError(f"window and step must be positive seconds, but are {window} and {step}.")
    scan = scan_as_given(series, tr)
    for note in scan.notes:
        warnings.warn(f"The series: {note}", StudyWarning, stacklevel=2)
    width, starts = scan_windows(scan, window, step)
    regions = scan.series.shape[1]
    logs = np.empty((len(starts), regions, regions), dtype=np.float32)
    for part in log_factors(unit_range(scan), scan.kept_volumes, starts, width, shrinkage, CPU):
        chunk = logs[part.first : part.first + len(part.left)]
        np.matmul(part.left.mT, part.right, out=chunk)
        chunk.reshape(len(chunk), -1)[:, :: regions + 1] += math.log(shrinkage)
    return logs


def scan_windows(scan: Scan, window: float, step: float) -> tuple[int, NDArray[np.int64]]:
    """Return the width of a scan's windows in volumes, and their first volumes.

    ``window`` and ``step`` are in seconds. A scan without a window is refused.
    """
    width, stride = window_volumes(scan.tr, window, step)
    starts = window_starts(scan.kept_volumes, width, stride, scan.seams)
    if len(starts) == 0:
        raise InputError(
            f"A scan of {scan.kept_volumes.sum()} usable volumes has no window of {width} "
            f"({window:g} s at a TR of {scan.tr:g} s). Pass volumes x regions, or a shorter window."
        )
    return width, starts
