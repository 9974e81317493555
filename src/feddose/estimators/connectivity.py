"""``DynamicConnectivity``."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from feddose.connectivity.edges import Floats
from feddose.core.errors import warn
from feddose.estimators.features import feature_names
from feddose.estimators.scans import (
    Timing,
    atlas_of_scans,
    distinct_trs,
    listed,
    nobody,
    summarise_scans,
)
from feddose.study.load import parse_settings
from feddose.study.spec.settings import ConnectivitySettings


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
        """``channel:region:region``. The channels are ``whole_scan``, ``cosine0`` and so on."""
        check_is_fitted(self)
        return feature_names(self._atlas, self.cosines)


def connectivity_table(estimator: Any) -> dict[str, Any]:
    """An estimator's parameters as the study file's table. A grid's NumPy numbers become plain."""
    names = ("window", "step", "shrinkage", "cosines")
    return {name: np.asarray(getattr(estimator, name)).tolist() for name in names}
