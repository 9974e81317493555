"""What only scans together show: that matrices are no plain correlations, or too many are odd.

No verdict here may stop a private run, since it rests on other people's scans.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import counted, quote
from feddose.study.scans import shrinkage
from feddose.study.scans.matrices import PEARSON

FEW = "up to a tenth of a site's scans, or three if that is at most a fifth"

_SHRUNK_FIX = (
    "Give the time series, or compute the matrices with cov_estimator=EmpiricalCovariance(). To "
    "use them as they are, write shrunk = true under [scans], and put each scan's number of "
    "volumes in every formula."
)
#: So many of a matrix's regions are kept, so that memory does not grow with the atlas.
_KEPT_REGIONS = 40
#: Fewer matrices have no mean to speak of, and give no finding.
_LEAST_MATRICES = 5
#: A sign counts at this many standard errors, so that chance stops no study.
_SURE = 4.0
#: Shrinkage is let pass if it can move no estimate by more than this many standard errors.
_HARMLESS = 1.0
#: Where shares of noise have a larger standard deviation, the scans differ in length or quality.
_UNEQUAL_NOISE = 0.04


def are_few(odd: int, scans: int) -> bool:
    """Return whether ``odd`` of a site's ``scans`` are few, as ``FEW`` words it."""
    return odd <= max(scans // 10, min(3, scans // 5))


def shrunk_problem(hint: tuple[str, float]) -> str:
    """Word the refusal of matrices that raise one of ``shrinkage``'s hints."""
    return f"{hint[0]} {_SHRUNK_FIX}"


@dataclass(frozen=True)
class _Matrix:
    """Some regions of a matrix, with NaN on the diagonal, and what its reader said of it."""

    values: NDArray[np.float32]
    notes: Sequence[str]
    hints: Sequence[tuple[str, float]]


class Matrices:
    """Takes the scans that were given as matrices one by one, and judges them together."""

    def __init__(self) -> None:
        self._by_site: dict[str, list[_Matrix]] = defaultdict(list)

    def add(
        self,
        site: str,
        correlations: NDArray[np.float32],
        notes: Sequence[str],
        hints: Sequence[tuple[str, float]],
    ) -> None:
        """Take in one matrix, which has NaN in empty regions."""
        step = math.ceil(len(correlations) / _KEPT_REGIONS)
        values = correlations[::step, ::step].copy()
        np.fill_diagonal(values, np.nan)
        self._by_site[site].append(_Matrix(values, notes, hints))

    def faults(self, *, may_be_shrunk: bool) -> list[str]:
        """Return what is wrong with all the matrices, or else with each site's."""
        everyone = [matrix for matrices in self._by_site.values() for matrix in matrices]
        if faults := [f"In the matrices: {why}" for why in _faults(everyone, may_be_shrunk)]:
            return faults
        return [
            f"In the matrices of {quote(site)}: {why}"
            for site, matrices in sorted(self._by_site.items())
            for why in _faults(matrices, may_be_shrunk)
        ]


def _faults(matrices: Sequence[_Matrix], may_be_shrunk: bool) -> Iterator[str]:
    if len(matrices) < _LEAST_MATRICES:
        return
    if _are_deviations(_stacked(matrices)):
        yield (
            f"each pair of regions averages zero over the {counted(len(matrices), 'scan')}, so "
            f"they are tangent matrices, or had their mean taken away. {PEARSON}"
        )
    elif not may_be_shrunk and (hint := _shrinkage(matrices)):
        yield shrunk_problem(hint)


def _shrinkage(matrices: Sequence[_Matrix]) -> tuple[str, float] | None:
    """Return the hint by which matrices are still shrunk, and unequally enough to mislead."""
    if named := sum(shrinkage.BY_NAME in matrix.hints for matrix in matrices):
        noise, strength = _noise_and_strength(_stacked(matrices))
        shift = math.sqrt(len(matrices)) * noise.std() * strength.mean()
        error = strength.std() * (1 - noise.mean())
        is_harmless = named == len(matrices) and shift <= _HARMLESS * error
        return None if is_harmless else shrinkage.BY_NAME
    undone = sum(shrinkage.UNDONE in matrix.notes for matrix in matrices)
    signs = undone + sum(shrinkage.BY_VALUES in matrix.hints for matrix in matrices)
    if signs < max(_LEAST_MATRICES, shrinkage.BY_VALUES[1] * len(matrices)):
        return None
    if undone:
        return None if are_few(len(matrices) - undone, len(matrices)) else shrinkage.BY_VALUES
    # Eigenvalues alone prove nothing, since some regions truly correlate as shrunk ones do.
    noise, _ = _noise_and_strength(_stacked(matrices))
    return shrinkage.BY_VALUES if noise.std() > _UNEQUAL_NOISE else None


def _stacked(matrices: Sequence[_Matrix]) -> NDArray[np.float64]:
    """Return scans x regions x regions, with zero where a pair has no value."""
    return np.nan_to_num(np.array([matrix.values for matrix in matrices], dtype=np.float64))


def _are_deviations(matrices: NDArray[np.float64]) -> bool:
    """Return whether matrices are deviations from a group's mean, as tangent matrices are.

    Brains share a pattern, also without the global signal, so their pairs' means are far from
    zero. Regions of mere noise have means near zero too, but two things set deviations apart. Over
    their whole group, their means are nearer to zero than chance leaves them. And sampling makes
    the product of three regions' correlations positive, which it does not for deviations.
    """
    count, pairs = len(matrices), np.count_nonzero(matrices.any(axis=0)) / 2
    if not (variance := matrices.var(axis=0, ddof=1).sum()):
        return False
    # Its expectation is 1 for noise, as that of a chi-square over its degrees of freedom is.
    shared = count * np.sum(matrices.mean(axis=0) ** 2) / variance
    if shared < 0.5 and pairs * (shared - 1 - math.log(shared + 1e-12)) > 2 * _SURE**2:
        return True
    squares = matrices @ matrices
    by_sampling = np.einsum("sii->s", squares) ** 2 / len(matrices[0])
    shortfall = by_sampling / 2 - np.einsum("sij,sij->s", squares, matrices)
    return bool(shared < 3 and shortfall.mean() > _SURE * shortfall.std(ddof=1) / math.sqrt(count))


def _noise_and_strength(
    matrices: NDArray[np.float64],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each matrix's share that departs from the mean's pattern, and its size along it.

    Ledoit and Wolf's weight is the share that is sampling noise, and so at most the former.
    """
    flat = matrices.reshape(len(matrices), -1)
    mean, sizes = flat.mean(axis=0), np.linalg.norm(flat, axis=1)
    strength = flat @ mean / (np.linalg.norm(mean) or 1)
    return 1 - (strength / sizes.clip(1e-12)) ** 2, strength
