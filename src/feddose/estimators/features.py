"""The rows that ``DynamicConnectivity`` writes: their columns' names, and reading them back."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.study.records import Atlas, Region


def feature_names(atlas: Atlas, cosines: int) -> NDArray[np.object_]:
    """``channel:region:region``, such as ``whole_scan:1:2`` and ``cosine0:Insula:Precuneus``."""
    ids, edges = [region.id for region in atlas.regions], edges_of(len(atlas.regions))
    pairs = [f"{ids[a]}:{ids[b]}" for a, b in zip(edges.rows, edges.columns, strict=True)]
    channels = ["whole_scan", *(f"cosine{order}" for order in range(cosines))]
    return np.array([f"{channel}:{pair}" for channel in channels for pair in pairs], dtype=object)


def _names(X: Any) -> list[str] | None:
    names = list(getattr(X, "columns", ()))
    return names if any(str(name).startswith("whole_scan:") for name in names) else None


def _regions(X: Any, cosines: int) -> int:
    columns = np.shape(X)[1]
    regions = math.isqrt(2 * columns // (1 + cosines))
    if regions < 2 or columns != (1 + cosines) * regions * (regions + 1) // 2:
        raise InputError(
            f"X is a matrix of {columns} columns, not the output of DynamicConnectivity with "
            f"{cosines} cosines. Pass that, or a list of scans, each volumes x regions."
        )
    return regions


def atlas_of_rows(X: Any, cosines: int) -> Atlas:
    """The regions that a table's columns name, or else numbered ones."""
    regions = _regions(X, cosines)
    pairs = (str(name).removeprefix("whole_scan:") for name in _names(X) or ())
    ids = [own for pair in pairs if pair == f"{(own := pair[: len(pair) // 2])}:{own}"]
    if not ids or ids == [region.id for region in Atlas.numbered(regions).regions]:
        return Atlas.numbered(regions)
    return Atlas(regions=tuple(Region(id=own) for own in ids))


def summaries_of_rows(X: Any, atlas: Atlas, cosines: int) -> list[Summary]:
    """Undo ``DynamicConnectivity.transform``. Named columns are matched by name."""
    if (regions := _regions(X, cosines)) != len(atlas.regions):
        raise InputError(
            f"X holds the features of {regions} regions where {len(atlas.regions)} were expected. "
            "Transform scans of the same atlas."
        )
    try:
        rows = np.asarray(X, dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError("X is not a dense matrix of real numbers.") from None
    if not np.isfinite(rows).all():
        raise InputError("X holds NaN or infinity, which DynamicConnectivity never writes.")
    if names := _names(X):
        places, wanted = {name: at for at, name in enumerate(names)}, feature_names(atlas, cosines)
        if not (lacking := [name for name in wanted if name not in places]):
            rows = rows[:, [places[name] for name in wanted]]
        else:
            raise InputError(
                f"X lacks the columns {some(lacking, 3)}. Transform all scans with one fitted "
                "DynamicConnectivity."
            )
    channels = rows.reshape(len(rows), 1 + cosines, -1)
    diagonal = edges_of(regions).index.diagonal()
    return [Summary(own, 0.0, own[1, diagonal] != 0) for own in channels]
