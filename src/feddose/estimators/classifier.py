"""``FedDOSEClassifier``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.estimators.base import FedDOSEEstimator
from feddose.estimators.people import two_classes
from feddose.estimators.scans import per_scan
from feddose.study.records import Participant


class FedDOSEClassifier(ClassifierMixin, FedDOSEEstimator):  # type: ignore[misc]
    """Train across sites, in simulation, on a list of scans.

    It takes the scans that ``DynamicConnectivity`` does, or that transformer's output with the
    same ``cosines``. With the setting ``scans.kind``, or ``model.dynamic`` false, it also takes
    connectivity matrices, which need no TR. ``fit`` warns of what ``feddose check`` would.
    Prediction needs the scans alone.

    ``fit`` takes each scan's ``sites``, ``age``, ``sex``, ``tr`` and ``groups``, as a list, array,
    ``Series`` or single column. They are taken in order and not by index. A missing value is an
    error, except in ``age`` and ``sex``.

    Parameters
    ----------
    tr, window, step, shrinkage, cosines, n_jobs
        As for ``DynamicConnectivity``.
    networks : sequence or mapping of str
        Each region's network, in order or by label, or ``None`` for a region without one.
        By default, modules are found in the training people's mean connectivity.
    method : str
        Any method of ``feddose train``.
    epsilon, delta : float or None
        With ``epsilon``, each fit is differentially private for a person, whose scans are those
        with equal ``groups``. No ``random_state`` repeats it, and every fit spends it again.
    settings : dict
        Further settings by their study-file keys, such as ``{"training.rounds": 8}``.
    minimum_group : int
        A site with fewer scans takes no part in training.
    device : str
        Where to train: ``cpu``, ``cuda`` or ``cuda:N``.
    random_state : int, RandomState or None
        The seed of the inner folds and of training.

    Attributes
    ----------
    classes_ : the two labels, sorted
    n_regions_ : int
    coef_ : 1 x features
    intercept_ : 1
        For a scan without empty regions, the log odds are its row of ``DynamicConnectivity``
        times ``coef_``, plus ``intercept_``. The neural baselines have neither.
    """

    __metadata_request__decision_function: ClassVar[dict[str, bool]] = {"tr": True}
    __metadata_request__predict_proba: ClassVar[dict[str, bool]] = {"tr": True}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _with_truth(
        self, people: Sequence[Participant], y: Any
    ) -> tuple[list[Participant], NDArray[Any]]:
        classes, labels = two_classes(y, len(people))
        rows = zip(people, labels.tolist(), strict=True)
        return [replace(row, label=label) for row, label in rows], classes

    @property
    def coef_(self) -> NDArray[np.float64]:
        return self._line()[0][None]

    @property
    def intercept_(self) -> NDArray[np.float64]:
        return np.array([self._line()[1]])

    def decision_function(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        """The log odds of ``classes_[1]``."""
        return self._scores(X, tr)

    def predict_proba(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        return np.asarray(expit(np.outer(self.decision_function(X, tr), [-1, 1])))

    def predict(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        positive = self.decision_function(X, tr) > 0
        return np.asarray(self.classes_[positive.astype(int)])

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        tr: ArrayLike | None = None,
    ) -> float:
        """The accuracy."""
        predicted = self.predict(X, tr)
        truth = per_scan(y, len(predicted), "y")
        if strange := [
            label
            for label in dict.fromkeys(truth)
            if pd.isna(label) or label not in self.classes_.tolist()
        ]:
            raise InputError(f"y holds {some(strange)}, but the classes are {some(self.classes_)}.")
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))
