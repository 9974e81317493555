"""On synthetic studies of pure noise: do the intervals cover chance, and are p-values uniform?"""

import argparse

import numpy as np
from common import load, save
from planted import planted_cohort
from scipy.stats import kstest

from feddose.analyses.evaluate.chance import permutation_test
from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.scoring.metrics import tally_metrics
from feddose.learning.scoring.results import Protocol

METRICS = ("auc", "within_site_auc")
#: People, sites and the share of cases. The studies take these in turn.
DESIGNS = [
    (30, 1, 0.5), (30, 1, 0.2), (40, 2, 0.5), (40, 1, 0.15), (60, 3, 0.5),
    (60, 2, 0.2), (100, 2, 0.5), (100, 2, 0.1), (200, 3, 0.5), (200, 2, 0.2),
]  # fmt: skip


def null_study(seed):
    people, sites, share = DESIGNS[seed % len(DESIGNS)]
    # One round of factors, for speed: the head, which has its default rounds, sets the scores.
    asked = ["reporting.permutations=199", "training.rounds=1"]
    cohort = planted_cohort(seed, [people // sites] * sites, share, regions=16, overrides=asked)
    splits = tuple(split for _, split in Protocol(seed=seed).splits({}))
    with simulate_consortium(cohort) as simulation:
        federation = simulation.federation
        for split in splits:
            fit_fold(federation, "feddose", "", split)
        whole = federation.coordinator("feddose", Split(seed=seed))
        result = tally_metrics(whole, splits, (), True).result
        test = permutation_test(federation, "feddose", splits)
    found = {name: [round(x, 4) for _, x in result.metrics[name]] for name in METRICS}
    return found | {"widening": round(result.widening, 3), "p": test.p_value}


def summary(studies):
    found, factors = {"studies": len(studies)}, np.array([each["widening"] for each in studies])
    for name in METRICS:
        value, low, high = np.array([each[name] for each in studies]).T
        narrow = value + (np.array([low, high]) - value) / factors
        found[name] = {
            "missed": float(np.mean((low > 0.5) | (high < 0.5))),
            "missed above": float(np.mean(low > 0.5)),
            "missed without widening": float(np.mean((narrow[0] > 0.5) | (narrow[1] < 0.5))),
        }
    p_values = np.array([each["p"] for each in studies])
    found["p at most"] = {level: float(np.mean(p_values <= level)) for level in (0.05, 0.25, 0.5)}
    return found | {"Kolmogorov-Smirnov p": float(kstest(p_values, "uniform").pvalue)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200, help="goes on from those saved")
    seeds = range(parser.parse_args().studies)
    for seed in seeds:
        if str(seed) not in load("chance"):
            save("chance", str(seed), null_study(seed))
    save("chance", "summary", summary([load("chance")[str(seed)] for seed in seeds]))
