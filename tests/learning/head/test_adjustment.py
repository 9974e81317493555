"""Synthetic cohorts in which cases move more, and motion couples two networks."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from feddose import InputError
from feddose.cohort.splits import Split
from feddose.learning.catalogue import find_method
from feddose.learning.head.confounds import adjustment

QUICK = ["training.rounds=1"]
ADJUSTED = [*QUICK, 'analysis.adjust_for=["mean_fd"]']


@pytest.fixture
def on_new_people(planted, fit_model):
    def measure(method, overrides, effect):
        cohort = planted(0, [100, 100], motion=2, effect=effect, regions=12, overrides=overrides)
        new = planted(1, [300], motion=2, effect=effect, regions=12).people
        model = fit_model(cohort, method, split=Split(seed=0))
        logits, motion = (
            find_method(method)(cohort.agreement).logits(model, new),
            new.covariates[:, 2],
        )
        rhos = [spearmanr(logits[new.labels == k], motion[new.labels == k])[0] for k in (0, 1)]
        return roc_auc_score(new.labels, logits), np.mean(rhos)

    return measure


@pytest.mark.parametrize("method", ["feddose", "static-federated"])
def test_motion_alone_no_longer_tells_the_classes_apart(on_new_people, method):
    assert on_new_people(method, QUICK, 0)[0] > 0.65
    assert 0.4 < on_new_people(method, ADJUSTED, 0)[0] < 0.6


def test_a_true_effect_stays_and_the_adjustment_does_not_overshoot(on_new_people):
    auc, rho = on_new_people("feddose", ADJUSTED, 0.25)
    assert auc > 0.9
    assert abs(rho) < 0.15


def test_adjusted_scores_are_uncorrelated_with_each_confound_that_scans_show():
    rng = np.random.default_rng(0)
    labels, confounds = np.arange(500) % 2, rng.normal(size=(500, 3))
    for label in (0, 1):
        confounds[labels == label] -= confounds[labels == label].mean(axis=0)
    reads = confounds * [1, 1, 0] + rng.normal(size=(500, 3))
    scores = np.column_stack([labels + confounds @ [1, -2, 0] + rng.normal(size=500), reads])
    columns = np.column_stack([np.ones(500), labels, scores, confounds])
    weights, _ = adjustment(columns.T @ columns, 1, 3)
    assert weights @ scores.T @ confounds[:, :2] == pytest.approx(0, abs=1e-8)
    assert weights[0, 3] == 0


def test_a_method_without_a_convex_head_refuses(planted):
    agreement = planted(0, [6], regions=12, overrides=ADJUSTED).agreement
    with pytest.raises(InputError, match="fedavg cannot adjust"):
        find_method("fedavg")(agreement)
