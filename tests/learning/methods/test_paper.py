"""The paper's method has all its parts, and the calibration that the baselines have."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from feddose.cohort.splits import Split
from feddose.learning import alignment
from feddose.learning.catalogue import find_method
from feddose.learning.method import Inputs
from feddose.learning.trial import AskTrialScores

PAPER = "feddose-paper"
QUICK = ["paper.rounds=3", "training.align_every=1"]


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("feddose", [], False),
        ("feddose", ["model.alignment=true"], True),
        (PAPER, [], True),
        (PAPER, ["model.alignment=false"], False),
    ],
)
def test_the_alignment_follows_the_method_unless_the_study_says(
    name, setting, expected, make_cohort, fit_model
):
    cohort = make_cohort([*QUICK, *setting])
    with patch.object(alignment, "transport", wraps=alignment.transport) as transport:
        model = fit_model(cohort, name)
    assert model.weights.prototypes is not None
    assert transport.called == expected
    account = find_method(name)(cohort.agreement).account(Inputs.of(model))
    assert ("transport" in account.words) == expected


@pytest.mark.parametrize(
    "change",
    [
        "model.alignment=false",
        "model.prototypes=false",
        "model.site_weights=uniform",
        "training.prototype_weight=1",
        "paper.local_epochs=3",
        "paper.learning_rate=0.5",
    ],
)
def test_each_part_changes_the_filter(change, make_cohort, fit_model):
    # The trial run chooses among 3, 6 and 9 rounds, and the alignment acts from the third.
    filters = [
        fit_model(
            make_cohort([*QUICK, "paper.rounds=9", *changes], unequal=True), PAPER
        ).edge_filter
        for changes in ([], [change])
    ]
    assert np.linalg.norm(filters[0] - filters[1]) > 1e-5 * np.linalg.norm(filters[0])


def test_the_score_is_the_networks_own_but_for_its_bias(make_cohort, fit_model):
    cohort = make_cohort(QUICK)
    method, model = find_method(PAPER)(cohort.agreement), fit_model(cohort, PAPER)
    network = method.trained_network(model)
    logits = network(torch.tensor(cohort.people.centred(model.setup)[0])).logits - network.bias
    scores = method.scores(model, cohort.people, "cpu")
    np.testing.assert_allclose(scores, logits.detach(), atol=1e-3)


def test_rounds_and_slope_are_scikit_learns_on_the_people_kept_back(make_cohort, fit_model):
    cohort = make_cohort(QUICK, effect_pair=("Default", "Default"), people_per_site=60)
    method, split, tried = find_method(PAPER)(cohort.agreement), Split(seed=0, folds=5), {}

    def tap(site, request):
        if isinstance(request, AskTrialScores) and not request.everyone:
            training = site.data.training(split)
            kept = training.take(split.kept_back(training, 4, site.data.minimum_group))
            rows = np.column_stack([method.scores(request.model, kept, "cpu"), kept.labels])
            tried.setdefault(len(request.model.history["disease"]), []).append(rows)
        return site.handle(request)

    model = fit_model(cohort, PAPER, tap=tap)
    columns = {rounds: np.concatenate(rows) for rounds, rows in tried.items()}
    assert list(columns) == [1, 2, 3]
    best = max(columns, key=lambda rounds: np.corrcoef(columns[rounds].T)[0, 1])
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(
        columns[best][:, :1], columns[best][:, 1]
    )
    assert model.facts["rounds"] == best == len(model.history["disease"])
    assert model.weights.slope == pytest.approx(oracle.coef_[0, 0], rel=1e-3)
