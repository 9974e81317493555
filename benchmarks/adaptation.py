"""Does ``adapt`` mend a model's probabilities at an ABIDE-I site that it never saw?"""

from dataclasses import replace

import numpy as np
from common import WORK, arguments, cohort_of, save
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from feddose.analyses.adapt.fit import to_labels, to_prevalence
from feddose.cohort.splits import assign_folds
from feddose.core.compute import generator
from feddose.core.files import new_folder
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method, train_on_everyone
from feddose.learning.scoring.base import LEAST_CLASS
from feddose.learning.trained import SavedModel, read_model, write_model

LEAST_SITE = 50
PREVALENCE = 0.25
THINNINGS = 3
FOLDS = 5


def model_without(cohort, site, jobs):
    folder = WORK / "without" / site
    if not folder.exists():
        others = replace(cohort, people=cohort.people.take(cohort.people.sites != site))
        with simulate_consortium(others, jobs) as simulation:
            model, _ = train_on_everyone(simulation.federation, "feddose", 0)
        with new_folder(folder) as staging:
            write_model(staging, SavedModel(cohort.agreement, model))
    return read_model(folder)


def thinned(people, rng):
    """Every control, and as many cases as make up the prevalence."""
    controls, cases = (np.flatnonzero(people.labels == label) for label in (0, 1))
    kept = rng.permutation(cases)[: round(len(controls) * PREVALENCE / (1 - PREVALENCE))]
    return people.take(np.sort([*controls, *kept]))


def tried(saved, people, rng):
    """Each fold is scored by models adapted to the other folds. An AUC is within folds."""
    method = find_method("feddose")(saved.agreement)
    folds, found = assign_folds(people, FOLDS, rng), {}
    for held in (folds == fold for fold in range(FOLDS)):
        rest, labels = people.take(~held), people.labels[held]
        models = {
            "given": saved.model,
            "without labels": to_prevalence(method, saved.model, rest, PREVALENCE),
        }
        # Where too few cases are left for it, a user would fall back on the prevalence.
        enough = rest.labels.sum() >= LEAST_CLASS
        labelled = to_labels(method, saved.model, rest, 0)[0] if enough else None
        models["with labels"] = labelled or models["without labels"]
        pairs = labels.sum() * (1 - labels).sum()
        for name, model in models.items():
            chances = expit(method.logits(model, people.take(held)))
            auc = roc_auc_score(labels, chances) if pairs else 0
            sums = np.array([np.square(chances - labels).sum(), auc * pairs, pairs])
            found[name] = found.get(name, 0) + sums
    share = float(people.labels.mean())
    figures = {k: (own[0] / len(people), own[1] / own[2]) for k, own in found.items()}
    return figures | {"guessing": (share * (1 - share), 0.5)}


def at_site(cohort, site, jobs):
    saved, rng = model_without(cohort, site, jobs), generator(0, "thinning", site)
    own = cohort.people.take(cohort.people.sites == site)
    draws = [thinned(own, rng) for _ in range(THINNINGS)]
    trials = [tried(saved, people, rng) for people in draws]
    means = {name: np.mean([each[name] for each in trials], axis=0) for name in trials[0]}
    figures = {name: {"brier": own[0].item(), "auc": own[1].item()} for name, own in means.items()}
    return {"people": len(draws[0]), "cases": int(draws[0].labels.sum()), "figures": figures}


def run(cohort, jobs):
    large = [site for site, own in cohort.people.by_site().items() if own.sum() >= LEAST_SITE]
    sites = {}
    for site in large:
        sites[site] = at_site(cohort, site, jobs)
        save("adaptation", site, sites[site])
    weights = [own["people"] for own in sites.values()]
    overall = {
        name: {
            key: np.average([own["figures"][name][key] for own in sites.values()], None, weights)
            for key in ("brier", "auc")
        }
        for name in sites[large[0]]["figures"]
    }
    save("adaptation", "all", {"people": sum(weights), "figures": overall})


if __name__ == "__main__":
    asked = arguments(__doc__, ["abide1"])
    run(cohort_of(asked.data, "abide1", asked.jobs), asked.jobs)
