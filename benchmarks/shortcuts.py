"""What a smaller core or fewer rounds would save, and cost, on development folds."""

import time

import numpy as np
from ablations import SCENARIOS
from common import DEVELOPMENT_SEED, arguments, cohort_of, fill, load, save, table, with_settings
from sklearn.metrics import roc_auc_score

from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.holding import synthetic_cohort
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.results import Protocol
from feddose.study.simulate import Scenario

SHORTCUTS = (None, "model.rank_share=0.5", "training.rounds=2", "training.head_rounds=8")
SYNTHETIC = ("drifting coupling", "switching coupling", "confounded scanner")


def measured(cohort, shortcut):
    cohort = with_settings(cohort, [shortcut] if shortcut else [])
    method, aucs, started = find_method("feddose")(cohort.agreement), [], time.process_time()
    with simulate_consortium(cohort) as simulation:
        for name, split in Protocol(seed=DEVELOPMENT_SEED, folds=3).splits({}):
            model = fit_fold(simulation.federation, "feddose", name, split)[1]
            held_out = cohort.people.take(split.held_out(cohort.people))
            aucs.append(roc_auc_score(held_out.labels, method.logits(model, held_out)))
    return {"auc": np.mean(aucs), "seconds": time.process_time() - started}


if __name__ == "__main__":
    options = arguments(__doc__, ())
    cohorts = {"ABIDE-I": cohort_of(options.data, "abide1", options.jobs)}
    for name in SYNTHETIC:
        cohorts[name] = synthetic_cohort(Scenario(**SCENARIOS[name], seed=DEVELOPMENT_SEED))
    for shortcut in SHORTCUTS:
        found = {name: measured(cohort, shortcut) for name, cohort in cohorts.items()}
        save("shortcuts", f"`{shortcut}`" if shortcut else "None", found)
    rows = [
        [name, f"{own['ABIDE-I']['seconds']:.0f}", *(f"{x['auc']:.3f}" for x in own.values())]
        for name, own in load("shortcuts").items()
    ]
    titles = ["AUC: ABIDE-I", *(f"Synthetic: {name}" for name in SYNTHETIC)]
    fill({"shortcuts": table(["Shortcut", "Seconds on ABIDE-I", *titles], rows)})
