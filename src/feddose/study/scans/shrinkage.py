"""Matrices that were shrunk towards the identity, as nilearn's are by default.

Ledoit and Wolf's estimate is ``(1 - a) R + a I``, where ``a`` grows as a scan gets shorter. So
people who move more seem less connected.
"""

import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_DIFFERS = (
    "Shorter scans are shrunk more, so a difference in length or censoring passes for one in "
    "connectivity."
)
#: The hints of a matrix that is still shrunk, each with the share of a site's that must raise it.
BY_NAME = f"by their names, they were shrunk by Ledoit and Wolf's rule. {_DIFFERS}", 0.0
BY_VALUES = (
    f"by their eigenvalues, they may have been shrunk, as nilearn's are by default. {_DIFFERS}",
    1 / 3,
)
ONE_BY_NAME = f"by its name, it was shrunk by Ledoit and Wolf's rule. {_DIFFERS}"
UNDONE = "it had been shrunk towards the identity, as nilearn's matrices are, and that was undone."
FROM_SERIES = "its pipeline shrinks its matrices, so the time series beside it was used instead."

_NAMED = re.compile(r"meas-PearsonCorrelation|desc-PearsonNilearn|(?i:ledoit|shrunk|shrinkage)")
#: How a matrix's name ends, and how that of its series may: giga_connectome's, and C-PAC's.
_SERIES_ENDINGS = {
    r"_meas-PearsonCorrelation(.*)_relmat\..*": (
        r"\1_timeseries.tsv",
        r"_meas-PearsonCorrelation\1_timeseries.tsv",
    ),
    r"_desc-PearsonNilearn(.*)_correlations\..*": (
        r"_desc-Mean\1_timeseries.1D",
        r"_desc-Mean\1_timeseries.csv",
    ),
}
#: Fewer regions have too few eigenvalues to show a level, a pile or a skew.
_REGIONS_FOR_LEVEL, _REGIONS_FOR_SKEW, _REGIONS_FOR_PILE = 12, 30, 40
#: Real series leave at least so many eigenvalues above a level. A matrix of blocks leaves fewer.
_LEAST_RANK = 8


def is_named_shrunk(name: str) -> bool:
    """Return whether a file's name is that of a matrix that its pipeline shrinks."""
    return _NAMED.search(name) is not None


def series_beside(matrix: Path) -> Path | None:
    """Return the time series from which a pipeline computed a shrunk matrix, if it is there."""
    for ending, replacements in _SERIES_ENDINGS.items():
        for replacement in replacements:
            name, found = re.subn(ending, replacement, matrix.name)
            for file in map(matrix.with_name, [name, f"{name}.gz"] * found):
                if file.is_file():
                    return file
    return None


def _rise(eigenvalues: NDArray[np.float64]) -> float:
    """Return how far the lowest eighth of the eigenvalues, in rising order, are spread."""
    return float(eigenvalues[max(4, len(eigenvalues) // 8)] - eigenvalues[0])


def evident_shrinkage(eigenvalues: NDArray[np.float64], tolerance: float) -> float:
    """Return the weight ``a`` where the eigenvalues give it away, and otherwise zero.

    Short or filtered series have many zero eigenvalues, and shrinkage lifts them all to ``a``.
    Rounding may have moved each by ``tolerance``.
    """
    least = float(eigenvalues[0])
    if len(eigenvalues) < _REGIONS_FOR_LEVEL or np.sum(eigenvalues > least + 0.05) < _LEAST_RANK:
        return 0.0
    return least if _rise(eigenvalues) < least / 100 + min(tolerance, least / 20) else 0.0


def seems_shrunk(eigenvalues: NDArray[np.float64]) -> bool:
    """Return whether the lower eigenvalues are narrower than their skew would have them.

    Sampling skews them as it widens them, and shrinkage narrows them alone. The bounds lie above
    what simulated series give. One matrix says little, and a site's say more.
    """
    count, least = len(eigenvalues), eigenvalues[0]
    if count < _REGIONS_FOR_SKEW:
        return False
    piled = _rise(eigenvalues) < min(0.4 * least, 0.12 * (eigenvalues[count // 2] - least))
    low, middle, high = map(np.mean, np.array_split(eigenvalues[: 2 * count // 3], 3))
    width = high / low - 1
    skew = 0.95 + 0.5 * math.log1p(width) + 5 / count
    skewed = 0.01 < width < 4 and high - middle > skew * (middle - low)
    return bool(skewed or (piled and count >= _REGIONS_FOR_PILE))
