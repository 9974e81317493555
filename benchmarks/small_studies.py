"""In synthetic studies of 8 to 40 people: how far outside the outcome's range is any prediction?"""

import argparse
from dataclasses import replace

import numpy as np
from common import save

from feddose.analyses.adapt.fit import to_labels
from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method, method_names, train_on_everyone
from feddose.learning.scoring.metrics import scoring_of
from feddose.study.simulate import Scenario
from feddose.study.spec.study_file import parse_settings

#: Sites, and the people of each.
SIZES = [
    (1, 8), (1, 10), (1, 12), (1, 14), (1, 20), (1, 30), (1, 40), (2, 6), (2, 10), (2, 15),
    (2, 20), (3, 7), (3, 10), (3, 13), (4, 5), (4, 7), (4, 10),
]  # fmt: skip
REGIONS, EFFECTS = (12, 36, 80), (0, 0.25, 0.6)
#: What becomes of a score from 0 to 100.
SHAPES = (lambda score: score, lambda score: np.exp(score / 15), lambda score: float(score > 80))


def small_study(seed, is_number):
    """The sizes are taken in turn, and the rest is drawn. A diagnosis has no effect."""
    rng, (sites, people) = np.random.default_rng(seed), SIZES[seed % len(SIZES)]
    planted = {"outcome": "score", "effect": rng.choice(EFFECTS)} if is_number else {"effect": 0}
    sizes = {"sites": sites, "people_per_site": people, "regions": rng.choice(REGIONS)}
    settings = parse_settings({}, ["outcome.column=score"] * is_number, source="the benchmark")
    cohort = synthetic_cohort(Scenario(seed=seed, volumes=80, **sizes, **planted), settings)
    if not is_number:
        return cohort
    shape = SHAPES[rng.integers(len(SHAPES))]
    members = (replace(each, outcome=shape(each.outcome)) for each in cohort.people.members)
    return replace(cohort, people=People(tuple(members)))


def scores_of(cohort, name, seed):
    """By command: the scores of a fold or a site, of the training people, and after adapting."""
    people, method = cohort.people, find_method(name)(cohort.agreement)
    cohort.require_learnable()
    scoring_of(people.outcome).require_judgeable(len(people), people.outcome.cases(people.truth))
    split, scores = Split(seed=seed, folds=5, fold=seed % 5), {}
    if seed % 2 and len(people.by_site()) > 1:
        split = Split(seed=seed, held_out_sites=("site01",))
    with simulate_consortium(cohort) as simulation:
        fit_fold(simulation.federation, name, "", split)
        at = simulation.federation.coordinator(name, split).address
        states = [Memory(site.store, at).final(split) for site in simulation.sites.values()]
        held = [state.get(key, []) for state in states for key in ("logit", "site_logit")]
        scores["evaluate"] = np.concatenate(held)
        if method.has_global_model:
            model, _ = train_on_everyone(simulation.federation, name, seed)
            scores["train"] = method.logits(model, people)
            scores["adapt"] = method.logits(to_labels(method, model, people, seed)[0], people)
    return {command: values[np.isfinite(values)] for command, values in scores.items()}


def outside(predicted, truth):
    """How far the farthest prediction lies outside the true values' range, in widths of it."""
    beyond = np.maximum(predicted - truth.max(), truth.min() - predicted)
    return float(beyond.max(initial=0) / np.ptp(truth))


def sweep(seeds, is_number):
    """The default method is fitted in every study, and the others take turns."""
    others = [n for n in method_names()[1:] if not (is_number and find_method(n).needs_classes)]
    found, logits = {"studies": len(seeds), "fitted": 0, "refused": 0}, []
    for seed in seeds:
        cohort = small_study(seed, is_number)
        try:
            for name in ("feddose", others[seed % len(others)]):
                scores = scores_of(cohort, name, seed)
                logits += scores["evaluate"].tolist()
                for command, values in scores.items() if is_number else ():
                    key = f"farthest outside the range: {command}"
                    found[key] = max(found.get(key, 0), outside(values, cohort.people.truth))
            found["fitted"] += 1
        except InputError:
            found["refused"] += 1
    if not is_number:
        found["held-out probabilities past 1% or 99%"] = np.mean(np.abs(logits) > np.log(99))
        found["held-out probabilities past 10% or 90%"] = np.mean(np.abs(logits) > np.log(9))
    return {key: np.round(value, 4).item() for key, value in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--studies", type=int, default=68, help="of a number; half as many of noise"
    )
    studies = parser.parse_args().studies
    save("small_studies", "A number", sweep(range(studies), is_number=True))
    save("small_studies", "A diagnosis without an effect", sweep(range(studies // 2), False))
