"""Twins are no strangers: intervals still cover the truth, by simulation."""

from dataclasses import replace

import numpy as np
import pytest

from feddose.analyses.evaluate.run import run_private_evaluation
from feddose.cohort.people import People
from feddose.cohort.splits import Split, resampled_counts
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory
from feddose.learning.private.budget import PRIVATE, under_guarantee
from feddose.learning.scoring.diagnosis import _by_group
from feddose.learning.scoring.metrics import AskDependence
from feddose.learning.scoring.results import Protocol

SPLITS = (Split(seed=0, held_out_sites=("A", "B")),)
STUDIES, PAIRS = 200, 60


def twin_rows(rng, is_number=False):
    """Twins share their outcome, sex and age."""
    rows = []
    for pair in range(PAIRS):
        outcome = {"outcome": rng.normal()} if is_number else {"label": pair // 2 % 2}
        shared = {"site": "AB"[pair % 2], "family": str(pair), "age": rng.uniform(20, 30)}
        rows += [shared | outcome | {"sex": "F"}] * 2
    return rows


def as_strangers(cohort):
    members = (replace(p, family=p.participant.participant_id) for p in cohort.people.members)
    return replace(cohort, people=People(tuple(members)))


def coverage(cohort, rng):
    """How often each interval holds chance, for scores of noise in which twins are nearly alike."""
    covered = []
    with simulate_consortium(cohort) as simulation:
        at = simulation.federation.coordinator("feddose", SPLITS[0]).address
        whole = simulation.federation.coordinator("feddose", Split(seed=0))
        for _ in range(STUDIES):
            for site in simulation.sites.values():
                scores = rng.normal(size=PAIRS // 2).repeat(2) + 0.2 * rng.normal(size=PAIRS)
                Memory(site.store, at).keep({"logit": scores})
            dependence = whole.sum(AskDependence(splits=SPLITS)).by_column(cohort.agreement, 5)
            truths = [(dependence["age"].rho, 0)]
            if not cohort.agreement.outcome.is_number:
                women = _by_group(whole, SPLITS, 2 * PAIRS, 1, 1)["by_sex"]["F"]
                truths += [(women.auc, 0.5), (women.accuracy, 0.5)]
            covered.append([each.low <= truth <= each.high for each, truth in truths])
    return np.mean(covered, axis=0)


@pytest.mark.parametrize("is_number", [False, True])
def test_intervals_of_rho_and_of_subgroups_cover_the_truth(cohort_of, monkeypatch, is_number):
    # Neither reads the sites' own resamples.
    monkeypatch.setattr("feddose.learning.scoring.tally.DRAWS", 1)
    rng = np.random.default_rng(0)
    cohort = cohort_of(twin_rows(rng, is_number))
    twins, strangers = coverage(cohort, rng), coverage(as_strangers(cohort), rng)
    assert twins.min() >= 0.9 > strangers.max()


def test_near_identical_scans_are_resampled_together(cohort_of):
    people = cohort_of([{"label": 0}] * 10).people
    copies = (replace(each, family=str(at // 2)) for at, each in enumerate(people.members))
    counts = resampled_counts(People(tuple(copies)), 20, np.random.default_rng(0))
    assert (counts[:, ::2] == counts[:, 1::2]).all() and np.ptp(counts)


@pytest.mark.parametrize("is_number", [False, True])
@pytest.mark.parametrize("related", [False, True])
def test_a_private_evaluation_of_families_has_no_intervals(cohort_of, related, is_number):
    rows = twin_rows(np.random.default_rng(0), is_number)
    rows = rows if related else [row | {"family": None} for row in rows]
    cohort = cohort_of(rows, overrides=["outcome.range=[-3, 3]"] * is_number)
    with simulate_consortium(under_guarantee(cohort, 8, None)) as simulation:
        results = run_private_evaluation(simulation.federation, Protocol(folds=2), study="")
    measured = [each for each in results.methods[PRIVATE].metrics.values() if each]
    assert measured and all((each.low is None) == related for each in measured)
    assert any("no intervals" in each for each in results.warnings) == related
