"""Whether prototypes, their alignment and the site weights help, in synthetic cases made for it."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
from common import fill, load, save, table, with_settings
from readings import FactorsApart, WeightedParameters, WithoutTrial, held_out_logits, read_as
from scipy.stats import sem, t
from sklearn.metrics import roc_auc_score

from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.splits import Split
from feddose.learning import alignment
from feddose.study.simulate import Scenario

COHORTS = 6
NONE, EVEN, WHOLE = "No prototypes", "Aligned, even weights", "Aligned"
STEPS = {
    NONE: ["model.prototypes=false"],
    "Averaged": ["model.alignment=false", "model.site_weights=uniform"],
    WHOLE: ["model.alignment=true", "model.site_weights=phenotype"],
    EVEN: ["model.alignment=true", "model.site_weights=uniform"],
}
FORMS = {
    "default": ("feddose", ()),
    "paper": ("feddose-paper", (WithoutTrial,)),
    "paper, factors apart": ("feddose-paper", (FactorsApart, WithoutTrial)),
    "paper, `w_k` on parameters": ("feddose-paper", (WeightedParameters, WithoutTrial)),
}
#: Fixed here, so that a change of the tuned defaults does not change the question.
PAPER = ["paper.rank=8", "paper.rounds=10", "paper.local_epochs=1"]
#: Prototypes read the cores within networks, so that is where an effect must lie to suit them.
WITHIN = {"effect_pair": ("Default", "Default")}
UNEQUAL = "Unequal sites, the largest noisy"
CASES = {
    "Switching, between networks": (
        {"effect": 0.7, "effect_kind": "switching", "people_per_site": 96},
        ["default"],
    ),
    "Drift": (
        WITHIN | {"effect": 0.35, "effect_kind": "drift"},
        ["default", "paper, factors apart"],
    ),
    "Rotated sites": (
        WITHIN | {"effect": 0.2, "rotation": 0.8},
        ["default", "paper, factors apart"],
    ),
    UNEQUAL: (
        WITHIN | {"effect": 0.2, "last_site_noise": 6, "people_per_site": 160},
        ["default", "paper", "paper, `w_k` on parameters"],
    ),
}


def cohort_for(case, seed):
    cohort = synthetic_cohort(Scenario(**{"people_per_site": 64} | CASES[case][0], seed=seed))
    if case != UNEQUAL:
        return cohort
    people = cohort.people
    kept = (people.sites == people.sites[-1]) | (np.arange(len(people)) % 4 == 0)
    return replace(cohort, people=people.take(kept))


def measure(cohort, form, overrides, seed):
    """Train on half of each site. Also how far the sites' prototypes agree, and what moved them."""
    steps, site_terms = [], alignment.site_terms

    def recorded(prototypes, weights, sent, reference):
        steps.append((prototypes, reference))
        return site_terms(prototypes, weights, sent, reference)

    with patch.object(alignment, "site_terms", recorded):
        sites = held_out_logits(
            with_settings(cohort, [*PAPER, *overrides]),
            read_as(*FORMS[form]),
            Split(seed=seed, folds=2),
            kind="site_logit",
        )
    figures = {"auc": np.mean([roc_auc_score(*site) for site in sites])}
    if steps and (reference := steps[-1][1]) is not None:
        own = np.array([prototypes for prototypes, _ in steps[-len(sites) :]])
        rotated = np.array([each @ alignment.procrustes(each, reference) for each in own])
        carried = np.array([[*map(alignment.transport, reference, each)] for each in rotated])
        moved = (carried != rotated).any(axis=3).mean()
        offset = 2 * np.square(own.mean(axis=1)).sum() / np.square(own).sum()
        figures |= {"offset": offset, "moved": moved}
        figures |= {"before": agreement(own), "after": agreement(rotated)}
    return {name: round(float(value), 4) for name, value in figures.items()}


def agreement(prototypes):
    """The mean cosine between two sites' differences of cases from controls."""
    flat = (prototypes[:, 1] - prototypes[:, 0]).reshape(len(prototypes), -1)
    flat = flat / np.linalg.norm(flat, axis=1, keepdims=True)
    return (flat @ flat.T)[np.triu_indices(len(flat), 1)].mean()


def steps_of(case):
    """Only unequal sites give the weights something to do."""
    return [step for step in STEPS if step != EVEN or case == UNEQUAL]


def run():
    for seed in range(1, COHORTS + 1):
        for case, (_, forms) in CASES.items():
            if (key := f"{case}: {seed}") not in load("alignment"):
                cohort, steps = cohort_for(case, seed), steps_of(case)
                figures = {
                    form: {each: measure(cohort, form, STEPS[each], seed) for each in steps}
                    for form in forms
                }
                save("alignment", key, figures)


def change(differences):
    half = t.ppf(0.975, len(differences) - 1) * sem(differences)
    return f"{differences.mean():+.3f} ± {half:.3f}"


def page():
    rows, reasons = [], []
    for case, (_, forms) in CASES.items():
        cohorts = [own for key, own in load("alignment").items() if key.startswith(f"{case}:")]
        for form in forms:
            aucs = {
                step: np.array([own[form][step]["auc"] for own in cohorts])
                for step in steps_of(case)
            }
            cells = {step: change(own - aucs[NONE]) for step, own in aucs.items()}
            cells[NONE] = f"{aucs[NONE].mean():.3f}"
            rows.append([case, form, *(cells.get(step, "") for step in STEPS)])
            offset, before, after, moved = (
                np.mean([own[form][WHOLE][name] for own in cohorts])
                for name in ("offset", "before", "after", "moved")
            )
            shown = f"{offset:.0%}", f"{before:.2f}", f"{after:.2f}", f"{moved:.1%}"
            reasons.append([case, form, *shown])
    why = ["Shared by the classes", "Agreement", "Once rotated", "Rows transported"]
    return {
        "alignment": table(["Synthetic case", "Form", *STEPS], rows),
        "reasons": table(["Synthetic case", "Form", *why], reasons),
    }


if __name__ == "__main__":
    run()
    fill(page())
