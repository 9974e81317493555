"""What ``--adjust-for mean_fd`` does to a private classifier on five folds of ABIDE-I."""

import numpy as np
import pandas as pd
from common import arguments, cohort_of, load, save, table, with_settings
from privacy import folds_of, seeded_noise
from privacy_page import DELTA
from sklearn.metrics import roc_auc_score

from feddose.federation.private import PRIVATE
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method
from feddose.learning.private.budget import under_guarantee

EPSILON, DRAWS, LEAST_SITE = 8, 3, 50
SETTINGS = {"plain": [], "adjusted": ['analysis.adjust_for=["mean_fd"]']}


def figures(people, scores):
    """Rho is Spearman's, with head motion among people of one site and class."""
    rows = pd.DataFrame({"site": people.sites, "label": people.labels, "score": scores})
    rows = rows.assign(motion=people.covariate("mean_fd")).dropna()
    cells = rows.groupby(["site", "label"])
    rho, freedom = cells.score.corr(rows.motion, "spearman"), cells.size() - 1
    by_site = (rho * freedom).groupby("site").sum() / freedom.groupby("site").sum()
    return {
        "auc": round(roc_auc_score(people.labels, scores), 4),
        "rho": round(np.average(rho, weights=freedom), 4),
        "by site": by_site[rows.groupby("site").size() >= LEAST_SITE].round(3).to_dict(),
    }


def measured(cohort, draw):
    method, scores = find_method(PRIVATE)(cohort.agreement), np.zeros(len(cohort.people))
    for split, held in zip(*folds_of(cohort, 0), strict=True):
        with seeded_noise("motion", draw, split.fold), simulate_consortium(cohort) as simulation:
            model = method.fit(simulation.federation.coordinator(PRIVATE, split))
        scores[held] = method.logits(model, cohort.people.take(held))
    return figures(cohort.people, scores)


def private_adjustment_table():
    rows = []
    for name, draws in load("private_adjustment").items():
        means = pd.DataFrame(draws)[["auc", "rho"]].mean()
        sites = pd.DataFrame([each["by site"] for each in draws]).mean()
        worst = f"{sites[site := sites.abs().idxmax()]:+.2f} ({site})"
        rows.append([name.capitalize(), f"{means.auc:.3f}", f"{means.rho:+.2f}", worst])
    header = ["AUC", "Rank correlation with motion", f"Largest at a site of {LEAST_SITE} or more"]
    return table([f"ε = {EPSILON}, mean of {DRAWS} draws", *header], rows)


if __name__ == "__main__":
    asked = arguments(__doc__, SETTINGS)
    abide = cohort_of(asked.data, "abide1", asked.jobs)
    for kind in asked.parts:
        private = under_guarantee(with_settings(abide, SETTINGS[kind]), EPSILON, DELTA)
        save("private_adjustment", kind, [measured(private, draw) for draw in range(DRAWS)])
