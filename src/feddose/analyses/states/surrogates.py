"""Stationary copies of a scan, and the spikes that would make it vary more than they do."""

from itertools import pairwise

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from feddose.core.message import Array

#: Volumes that join a run's end to its beginning.
_BRIDGE = 12
_REFINEMENTS = 3
_SMOOTHED_BINS = 5
#: Of the mean power. A filter's stop band has next to none, which cannot be inverted.
_LEAST_POWER = 1e-4


def _completed(run: Array, kept: Array) -> Array:
    """The run as a circle, whose unseen volumes are those most likely under its mean spectrum.

    Zeros there, or a jump from the end to the beginning, would whiten the surrogate. Its windows
    would then vary too little, and any smooth noise would show an excess.
    """
    length = fft.next_fast_len(len(run) + _BRIDGE, real=True)
    circle = np.zeros((length, run.shape[1]), np.float32)
    circle[np.flatnonzero(kept)] = (seen := run[kept]) - seen.mean(axis=0)
    unseen = np.append(np.flatnonzero(~kept), np.arange(len(run), length))
    for _ in range(_REFINEMENTS):
        spectra = fft.rfft(circle, axis=0)
        power = np.vecdot(spectra, spectra).real
        power = uniform_filter1d(power, _SMOOTHED_BINS) + _LEAST_POWER * power.mean() + 1e-30
        precision = fft.irfft(1 / power, length)[unseen[:, None] - np.arange(length)]
        circle[unseen] -= np.linalg.solve(precision[:, unseen], precision @ circle)
    return circle


def surrogate(
    series: Array, kept: Array, seams: tuple[int, ...], rng: np.random.Generator
) -> Array:
    """Each run with random phases. All regions get the same, which keeps the cross-spectra."""
    made = np.zeros(series.shape)
    for first, last in pairwise([0, *seams, len(series)]):
        if kept[first:last].any():
            circle = _completed(series[first:last], kept[first:last])
            # White noise has uniform phases, and real ones where a real series must.
            turns = np.exp(1j * np.angle(fft.rfft(rng.standard_normal(len(circle)))))
            turned = fft.irfft(
                fft.rfft(circle, axis=0) * turns.astype(np.complex64)[:, None], len(circle), axis=0
            )
            made[first:last] = turned[: last - first]
    return made


def spikes(series: Array, kept: Array) -> Array:
    """The volumes whose root mean square lies above the upper fence of a box plot."""
    sizes = np.sqrt(np.square(series).mean(axis=1))
    lower, upper = np.percentile(sizes[kept], [25, 75])
    return np.asarray(sizes > upper + 1.5 * (upper - lower))


def tail_weight(series: Array, kept: Array) -> float:
    """The logarithm of the kurtosis of the volumes' sizes, which even one spike raises."""
    squares = np.square(series[kept]).mean(axis=1)
    return float(np.log(np.square(squares).mean() / squares.mean() ** 2))
