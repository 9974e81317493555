"""Tune every baseline and the paper's method with one budget, on a development fold of ABIDE-I."""

import sys
from functools import cache

import numpy as np
import readings
from common import (
    BASELINES,
    DEVELOPMENT_SEED,
    arguments,
    fill,
    load,
    open_cohort,
    save,
    table,
    with_settings,
)
from sklearn.metrics import roc_auc_score

from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method
from feddose.learning.rounds import Training
from feddose.learning.setup import measure_setup
from feddose.study.spec.settings import PaperSettings

PAPER = "feddose-paper"
#: One fold of three keeps the whole search to a quarter of an hour. Name more to average them.
SPLITS = [Split(seed=DEVELOPMENT_SEED, folds=3, fold=0)]
TIE = 0.003
#: Where each search starts: the learning rate, and a strength with the other one to try.
STARTS = {
    "fedavg": (0.03,),
    "fedprox": (0.03, 0.1, 1.0),
    "scaffold": (0.03,),
    "moon": (0.03, 0.1, 1.0),
    "fedbn": (0.1,),
    "fedproto": (0.3, 1.0, 10.0),
    "fedtgp": (0.01, 10.0, 1.0),
    "fedgmkd": (0.1, 0.06, 0.6),
    PAPER: (1.0,),
}
#: Where our source is silent. A key that is no setting names a class of ``readings.py``.
READINGS = [
    {"paper.rank": 16},
    {"paper.rank": 32},
    {"model.temporal_rank": 3},
    {"EntryGates": True},
    {"WeightedParameters": True},
    {"connectivity.window": 30},
    {"connectivity.window": 120},
]


def start_and_changes(method):
    """The same five changes for every method, and for the paper's its readings too."""
    rate, *strengths = STARTS[method]
    start = {"learning_rate": rate, "rounds": 12, "local_epochs": 2 if method == "fedprox" else 1}
    start |= {"strength": strengths[0]} if strengths else {}
    changes = [
        {"learning_rate": float(f"{rate * 3:.0e}")},
        {"learning_rate": float(f"{rate / 3:.0e}")},
        {"rounds": 6, "local_epochs": 2},
        {"rounds": 6, "local_epochs": 4},
        {"strength": strengths[1]} if strengths else {"rounds": 24},
    ]
    return (start | {"paper.rank": 8}, changes + READINGS) if method == PAPER else (start, changes)


def overrides_of(method, trial):
    own = "paper" if method == PAPER else "baselines"
    settings = {key: value for key, value in trial.items() if value is not True}
    return [f"{key if '.' in key else f'{own}.{key}'}={value}" for key, value in settings.items()]


def aucs_by_rounds(cohort, name, split, jobs):
    """After a third, two thirds and all of the rounds, which a fit's trial run chooses from."""
    method, aucs = find_method(name)(cohort.agreement), []
    held_out = cohort.people.take(split.held_out(cohort.people))
    with simulate_consortium(cohort, jobs) as simulation:
        coordinator = simulation.federation.coordinator(name, split)
        setup = measure_setup(coordinator)
        training = Training(setup, method.first_weights(coordinator, setup))
        for _ in range(3):
            for _ in range(method.rounds // 3):
                method.run_round(coordinator, training)
            logits = method.logits(method.global_model(coordinator, training), held_out)
            aucs.append(round(roc_auc_score(held_out.labels, logits), 4))
    return aucs


def scorer(data, jobs):
    @cache
    def cohort_at(window):
        study, overrides = data / "abide1" / "study.toml", [f"connectivity.window={window}"]
        return open_cohort(study, overrides, jobs)

    def score(method, trial):
        overrides = overrides_of(method, trial)
        mixins = [getattr(readings, key) for key, value in trial.items() if value is True]
        name = readings.read_as(method, mixins)
        keys = [f"{name} {' '.join(overrides)} fold={split.fold}" for split in SPLITS]
        for key, split in zip(keys, SPLITS, strict=True):
            if key not in load("tuning"):
                cohort = with_settings(cohort_at(trial.get("connectivity.window", 60)), overrides)
                try:
                    save("tuning", key, aucs_by_rounds(cohort, name, split, jobs))
                except InputError as error:
                    if "diverged" not in str(error):
                        raise
                    save("tuning", key, [0.5] * 3)
        return np.mean([load("tuning")[key] for key in keys], axis=0).max()

    return score


def default_of(method, keys):
    """The method's own settings, as a trial."""
    if method == PAPER:
        return {key: getattr(PaperSettings(), key.removeprefix("paper.")) for key in keys}
    return {key: getattr(find_method(method), f"default_{key}") for key in keys}


def search(method, score):
    """The start, each change alone, and then all the changes that gained, together."""
    start, changes = start_and_changes(method)
    scored = [(start | each, score(method, start | each)) for each in [{}, *changes]]
    gains = [(auc, each) for each, (_, auc) in zip(changes, scored[1:], strict=True)]
    together = {}
    for auc, change in sorted(gains, key=lambda gain: -gain[0]):
        if auc > scored[0][1] + TIE and not change.keys() & together.keys():
            together |= change
    return [*scored, (start | together, score(method, start | together))]


def in_words(change):
    return ", ".join(f"`{k}`" if v is True else f"`{k}` {v:g}" for k, v in change.items())


def fill_pages(searches):
    rows = []
    for method, scored in searches.items():
        trial, aucs = default_of(method, scored[0][0]), [auc for _, auc in scored]
        auc = aucs[[each for each, _ in scored].index(trial)]
        if auc < max(aucs) - TIE:
            sys.exit(f"The default of {method} is not among the best: {scored}")
        chosen = [trial.get(key, "") for key in ("learning_rate", "strength", "rounds")]
        figures = f"{aucs[0]:.3f}", f"{auc:.3f}", f"{min(aucs):.3f} to {max(aucs):.3f}"
        rows.append([f"`{method}`", *chosen, trial["local_epochs"], *figures])
    header = ["Method", "Learning rate", "Strength", "Most rounds", "Local epochs"]
    fill({"tuning": table([*header, "AUC at start", "Default", "All"], rows)})
    start = searches[PAPER][0][0]
    aucs = {
        in_words({k: v for k, v in trial.items() if start.get(k) != v}) or "None": f"{auc:.3f}"
        for trial, auc in searches[PAPER]
    }
    fill({"readings": table(["Change", "Development AUC"], aucs.items())})


if __name__ == "__main__":
    options = arguments(__doc__, (*BASELINES, PAPER))
    score = scorer(options.data, options.jobs)
    searches = {method: search(method, score) for method in options.parts}
    for method, scored in searches.items():
        print(method, *max(scored, key=lambda each: each[1]))
    if searches.keys() == STARTS.keys():
        fill_pages(searches)
