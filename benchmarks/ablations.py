"""Ablations and sensitivity, on both collections and on synthetic cohorts whose truth is known."""

import numpy as np
from common import arguments, cohort_of, load, save, with_settings
from scipy.stats import rankdata

from feddose.analyses.evaluate.simulated import evaluate_cohort
from feddose.cohort.holding import synthetic_cohort
from feddose.learning.scoring.results import Protocol
from feddose.study.simulate import Scenario

ABLATIONS = {
    "whole method": [],
    "no phenotype and scanner subspaces": ["model.subspaces=false"],
    "no site penalty": ["model.site_projection=false"],
    "no prototypes": ["model.prototypes=false"],
    "no modules": ["model.modules=false", "model.rank=2000"],
    "static in place of dynamic": ["model.dynamic=false"],
}
LOSS_WEIGHTS = {"reconstruction": 0.05, "subspace": 0.1, "prototype": 0.2}
PAPER_ABLATIONS = {
    "whole method": [],
    "no phenotype and scanner subspaces": ["model.subspaces=false"],
    "no OT and Procrustes": ["model.alignment=false"],
    **{
        f"the three loss weights times {factor}": [
            f"training.{name}_weight={weight * factor}" for name, weight in LOSS_WEIGHTS.items()
        ]
        for factor in (0.2, 5)
    },
}
SCENARIOS = {
    "confounded scanner, no effect": {"effect": 0, "confounding": 0.7},
    "confounded scanner": {"effect": 0.15, "confounding": 0.7},
    "drifting coupling": {"effect": 0.7, "effect_kind": "drift"},
    "switching coupling": {"effect": 0.7, "effect_kind": "switching", "people_per_site": 60},
}
SEEDS = (1, 2, 3)
FOLDS, DRAWS = 3, 1000


def resampled_aucs(predictions):
    """The same draws of people for every variant, so that differences are paired."""
    labels, chances = np.array([(row.label, row.probability) for row in predictions]).T
    draws = np.random.default_rng(0).integers(len(labels), size=(DRAWS, len(labels)))
    cases = labels[draws].sum(axis=1)
    ranks = (rankdata(chances[draws], axis=1) * labels[draws]).sum(axis=1)
    return (ranks - cases * (cases + 1) / 2) / (cases * (len(labels) - cases))


def run(cohort, method, overrides, jobs, folds=FOLDS):
    protocol = Protocol(methods=(method,), folds=folds)
    evaluation = evaluate_cohort(with_settings(cohort, overrides), protocol, jobs=jobs)
    result = evaluation.results.methods[method]
    figures = {name: result.metrics[name].value for name in ("accuracy", "auc", "within_site_auc")}
    if result.probe:
        figures["probe"] = result.probe["site"].disease_part
    return figures, resampled_aucs(evaluation.predictions)


def on_collection(options, collection):
    cohort, name = cohort_of(options.data, collection, options.jobs), f"ablations_{collection}"
    for method, variants in (("feddose", ABLATIONS), ("feddose-paper", PAPER_ABLATIONS)):
        if all(f"{method}: {variant}" in load(name) for variant in variants):
            continue
        whole = run(cohort, method, [], options.jobs)
        for variant, overrides in variants.items():
            if f"{method}: {variant}" not in load(name):
                figures, aucs = run(cohort, method, overrides, options.jobs) if overrides else whole
                interval = np.quantile(aucs - whole[1], [0.025, 0.975]).tolist()
                save(name, f"{method}: {variant}", figures | {"auc_change_interval": interval})
    if (key := "fedavg: on FedDOSE's encoder") not in load(name):
        save(name, key, run(cohort, "fedavg", ["baselines.encoder=feddose"], options.jobs)[0])


def on_simulator():
    runs = {variant: ("feddose", overrides) for variant, overrides in ABLATIONS.items()}
    runs["static-pooled"] = ("static-pooled", [])
    for scenario, planted in SCENARIOS.items():
        if scenario in load("ablations_synthetic"):
            continue
        cohorts = [synthetic_cohort(Scenario(**planted, seed=seed)) for seed in SEEDS]
        figures = {
            variant: [run(cohort, *how, jobs=1, folds=5)[0] for cohort in cohorts]
            for variant, how in runs.items()
        }
        save("ablations_synthetic", scenario, figures)


if __name__ == "__main__":
    chosen = arguments(__doc__, ("synthetic", "adhd200", "abide1"))
    for part in chosen.parts:
        on_simulator() if part == "synthetic" else on_collection(chosen, part)
