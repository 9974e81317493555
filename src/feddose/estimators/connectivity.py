"""``DynamicConnectivity``, and the rows of features that it writes and the predictors read back."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from feddose.connectivity.edges import Floats, edges_of
from feddose.connectivity.summary import Summary
from feddose.core.errors import InputError, warn
from feddose.core.wording import some
from feddose.estimators.scans import (
    Timing,
    atlas_of_scans,
    distinct_trs,
    listed,
    nobody,
    summarise_scans,
)
from feddose.study.records import Atlas, Region
from feddose.study.spec.settings import ConnectivitySettings
from feddose.study.spec.study_file import parse_settings


class DynamicConnectivity(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turn scans into rows of connectivity features.

    A scan is an array or table of volumes x regions, or a file. Labelled columns are matched by
    label, and whatever ``feddose check`` would warn of is a warning here. The array may be masked,
    a tensor or a nested list. A table with named rows and numbered columns is transposed.
    ``X`` is a list, stack, generator or column of scans. Images and dictionaries are refused.

    A row holds ``1 + cosines`` upper triangles: the logarithm of the whole scan's correlation,
    then the windows' logarithms projected on each cosine. Nothing is learned from the data.

    Parameters
    ----------
    tr : float
        Seconds between volumes. Where scans differ, pass ``tr`` to the methods instead.
    window, step : float
        In seconds.
    shrinkage : float
        Of each window's correlation, towards the identity.
    cosines : int
        How many temporal components to keep. The first is the mean over windows.
    n_jobs : int
        Threads. -1 uses every core.

    Attributes
    ----------
    n_regions_ : int
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"tr": True}
    __metadata_request__transform: ClassVar[dict[str, bool]] = {"tr": True}

    def __init__(
        self,
        *,
        tr: float | None = None,
        window: float = 60.0,
        step: float = 10.0,
        shrinkage: float = 0.1,
        cosines: int = 3,
        n_jobs: int | None = None,
    ) -> None:
        self.tr = tr
        self.window = window
        self.step = step
        self.shrinkage = shrinkage
        self.cosines = cosines
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _settings(self) -> ConnectivitySettings:
        tables = {"connectivity": connectivity_table(self)}
        return parse_settings(tables, source=type(self).__name__).connectivity

    def fit(self, X: Any, y: object = None, tr: ArrayLike | None = None) -> Self:
        """Note the regions, so that later scans are put in their order."""
        self._settings()
        self._atlas, self._fitted_trs = atlas_of_scans(listed(X)), distinct_trs(tr)
        self.n_regions_ = self.n_features_in_ = len(self._atlas.regions)
        return self

    def transform(self, X: Any, tr: ArrayLike | None = None) -> Floats:
        check_is_fitted(self)
        scans, timing = listed(X), Timing.of(self.tr, tr, self._fitted_trs)
        read = summarise_scans(
            scans, self._atlas, timing, self._settings(), self.n_jobs, nobody(len(scans))
        )
        warn(read.findings.warnings)
        return np.stack([summary.channels.ravel() for summary in read.summaries])

    def fit_transform(self, X: Any, y: object = None, tr: ArrayLike | None = None) -> Floats:
        scans = listed(X) if isinstance(X, Iterator) else X
        return self.fit(scans, tr=tr).transform(scans, tr=tr)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Name each ``channel:region:region``.

        Channels are ``whole_scan``, ``cosine0`` and so on.
        """
        check_is_fitted(self)
        return feature_names(self._atlas, self.cosines)


def connectivity_table(estimator: Any) -> dict[str, Any]:
    """Return an estimator's parameters as the study file's table, with NumPy numbers plain."""
    names = ("window", "step", "shrinkage", "cosines")
    return {name: np.asarray(getattr(estimator, name)).tolist() for name in names}


def feature_names(atlas: Atlas, cosines: int) -> NDArray[np.object_]:
    """Name the columns, such as ``whole_scan:1:2`` and ``cosine0:Insula:Precuneus``."""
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
    """Return the regions that a table's columns name, or else numbered ones."""
    regions = _regions(X, cosines)
    pairs = (str(name).removeprefix("whole_scan:") for name in _names(X) or ())
    # The diagonal's columns name each region once, even one whose label has a colon.
    halves = ((pair, pair[: len(pair) // 2]) for pair in pairs)
    ids = [half for pair, half in halves if pair == f"{half}:{half}"]
    if not ids or ids == [region.id for region in Atlas.numbered(regions).regions]:
        return Atlas.numbered(regions)
    return Atlas(regions=tuple(Region(id=label) for label in ids))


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
    return [Summary(row, 0.0, row[1, diagonal] != 0) for row in channels]
