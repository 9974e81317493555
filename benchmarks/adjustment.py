"""Does ``--adjust-for mean_fd`` take head motion out, and leave a true effect in?"""

from common import arguments, cohort_of, save, with_settings
from planted import planted_cohort

from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.scoring.metrics import tally_metrics
from feddose.learning.scoring.results import Protocol

SETTINGS = {"plain": [], "adjusted": ['analysis.adjust_for=["mean_fd"]']}
EFFECTS = {"motion alone": 0, "motion and an effect": 0.08}
SEEDS = range(3)


def measured(cohort, overrides, jobs):
    splits = tuple(split for _, split in Protocol().splits({}))
    with simulate_consortium(with_settings(cohort, overrides), jobs) as simulation:
        for split in splits:
            fit_fold(simulation.federation, "feddose", "", split)
        whole = simulation.federation.coordinator("feddose", Split(seed=0))
        result = tally_metrics(whole, splits, (), True).result
    return {"auc": dict(result.metrics["auc"]), **result.dependence["mean_fd"].model_dump()}


def synthetic(jobs):
    for name, effect in EFFECTS.items():
        for seed in SEEDS:
            cohort = planted_cohort(seed, [80] * 3, motion=2, effect=effect)
            for kind, overrides in SETTINGS.items():
                save("adjustment", f"{name}, {kind}, {seed}", measured(cohort, overrides, jobs))


if __name__ == "__main__":
    asked = arguments(__doc__, ["synthetic", *SETTINGS])
    if "synthetic" in asked.parts:
        synthetic(asked.jobs)
    for kind in SETTINGS.keys() & asked.parts:
        cohort = cohort_of(asked.data, "abide1", asked.jobs)
        save("adjustment", f"ABIDE-I, {kind}", measured(cohort, SETTINGS[kind], asked.jobs))
