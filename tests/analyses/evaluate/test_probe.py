"""The scanner probe, against scikit-learn's ridge regression on the features themselves."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from feddose.analyses.evaluate import probe


@pytest.mark.parametrize(("columns", "signal"), [(5, 1), (200, 0.3), (30, 0), (3, 30)])
def test_the_probe_from_products_is_a_ridge_on_the_features(columns, signal):
    rng = np.random.default_rng(columns)
    targets, folds = rng.integers(3, size=100), np.arange(100) % 5
    indicators = np.eye(3)[targets]
    features = rng.normal(1, 1, (100, columns)) + signal * indicators @ rng.normal(
        size=(3, columns)
    )
    features /= np.linalg.norm(features, axis=1).mean()
    ridge = RidgeCV(alphas=probe._PENALTIES)
    scores = cross_val_predict(ridge, features, indicators, cv=PredefinedSplit(folds))
    right = (scores.argmax(axis=1) == targets).sum()
    assert probe._named_rightly(features @ features.T, targets, folds) == right
