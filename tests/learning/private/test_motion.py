"""A private fit that is adjusted for head motion, on synthetic scans that show the motion."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES
from feddose.cohort.splits import Split
from feddose.connectivity.summary import Summary
from feddose.federation import noise
from feddose.federation.private import PRIVATE
from feddose.learning.catalogue import find_method
from feddose.learning.private.budget import under_guarantee
from feddose.learning.scoring.results import Dependence, Estimate
from feddose.learning.scoring.warnings import motion_warnings

ADJUSTED = 'analysis.adjust_for=["mean_fd"]'
NUMBER = ["outcome.column=score", "outcome.range=[-2, 3]"]
PEOPLE, REGIONS, EDGES = 900, 12, 78
SPLIT = Split(seed=0, folds=2, fold=0, blind=True)


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(noise, "draw", lambda s, size: np.rint(rng.normal(0, s, size)).astype(int))


@pytest.fixture
def held_out(make_cohort, fit_model):
    """A score's correlation with the outcome, and with motion given the outcome."""

    def measure(overrides, known=1.0):
        cohort, rng = make_cohort(overrides, regions=REGIONS), np.random.default_rng(1)
        effect, artefact, mean = rng.normal(0, 0.02, (3, EDGES))
        members = []
        for at in range(PEOPLE):
            person, label = cohort.people.members[at % 90], int(rng.random() < 0.5)
            value = label + rng.normal(0, 0.5) * cohort.agreement.outcome.is_number
            moved = value + rng.normal()
            scan = 20 * mean + 0.7 * value * effect + moved * artefact + rng.normal(0, 0.1, EDGES)
            motion = 0.08 * np.exp(0.6 * moved) if rng.random() < known else np.nan
            row = replace(person.participant, participant_id=f"{at:04d}", label=label)
            own = {
                "features": Summary(np.float32([scan] * 4), 0, np.ones(REGIONS, bool)),
                "covariates": np.where(np.array(COVARIATES) == "mean_fd", motion, np.nan),
                "outcome": value if cohort.agreement.outcome.is_number else None,
            }
            members.append((replace(person, participant=row, family=str(at), **own), moved - value))
        members.sort(key=lambda each: each[0].participant.site)
        people, moved = People(tuple(p for p, _ in members)), np.array([m for _, m in members])
        cohort = under_guarantee(replace(cohort, people=people), 8, None)
        model = fit_model(cohort, PRIVATE, split=SPLIT)
        scores = find_method(PRIVATE)(cohort.agreement).logits(model, people)
        rows = pd.DataFrame({"score": scores, "truth": people.truth, "moved": moved})
        r = rows[SPLIT.held_out(people)].corr().score
        return r.truth, r.moved / np.sqrt(1 - r.truth**2)

    return measure


@pytest.mark.parametrize(("outcome", "known"), [([], 1), (NUMBER, 1), ([], 0.6)])
def test_the_scores_stop_following_motion_and_keep_the_effect(held_out, outcome, known):
    before, after = held_out(outcome, known), held_out([*outcome, ADJUSTED], known)
    assert before[1] > 0.35 and abs(after[1]) < before[1] / 2
    assert after[0] > 0.19, "four standard errors above chance"


def test_where_nobody_s_motion_is_known_the_model_is_not_spoiled(held_out):
    before, after = held_out([], 0), held_out([ADJUSTED], 0)
    assert after[0] > before[0] - 0.05


def test_the_advice_names_an_option_that_the_method_takes(make_cohort):
    agreement, rho = make_cohort().agreement, Estimate(value=0.5, low=0.4, high=0.6)
    dependence = {"mean_fd": Dependence(people=100, rho=rho, false_positives=None)}
    for name, option in {PRIVATE: "--adjust-for", "fedavg": "--only"}.items():
        adjusts = find_method(name)(agreement).adjusts
        assert option in motion_warnings(name, dependence, agreement.outcome, adjustable=adjusts)[0]
