"""How strongly two columns go together within groups, such as sites or people."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

#: A row for each person or scan.
Columns: TypeAlias = NDArray[np.float64]


def ranks(values: Sequence[float | str]) -> Columns:
    """Return one column of ranks, in which ties share their mean."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - counts / 2)[places, None]


def indicators(levels: Sequence[str]) -> Columns:
    """Return a column of zeros and ones for each level but the first."""
    places = np.unique(levels, return_inverse=True)[1]
    return np.asarray(places[:, None] == np.arange(1, places.max() + 1), np.float64)


def within_groups(
    response: Columns, design: Columns, groups: Sequence[str]
) -> tuple[float, float] | None:
    """Return the multiple correlation and its F test's p, with an intercept for each group.

    It is ``None`` if the response or the design varies within no group.
    """
    # scipy.stats takes a second to import.
    from scipy.special import betaincc

    group = np.unique(groups, return_inverse=True)[1]
    response, design = _centred(response, group), _centred(design, group)
    slopes, _, df, _ = np.linalg.lstsq(design, response)
    error_df, total = len(group) - group.max() - 1 - df, np.square(response).sum()
    if not (df and error_df > 0 and total):
        return None
    share = min(np.square(design @ slopes).sum() / total, 1)
    return float(np.sqrt(share)), float(betaincc(df / 2, error_df / 2, share))


def _centred(columns: Columns, group: NDArray[np.intp]) -> Columns:
    totals = np.zeros((group.max() + 1, columns.shape[1]))
    np.add.at(totals, group, columns)
    return np.asarray(columns - (totals / np.bincount(group)[:, None])[group])
