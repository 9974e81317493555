"""Accuracy and leak against epsilon, the peers, the attacks and the time, for docs/privacy.md.

The part ``opacus`` needs ``pip install --no-deps opacus opt_einsum``. Each part goes
on from what is saved: delete benchmarks/results/privacy.json to start afresh.
"""

import time
from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import numpy as np
from common import DEVELOPMENT_SEED, WORK, arguments, cohort_of, hardware, load, save
from privacy_page import DELTA, DRAWS, EPSILONS, OF_PEER, write_page
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.splits import Split
from feddose.core.compute import generator, one_thread_each
from feddose.federation import noise
from feddose.federation.private import PRIVATE, fit_rho
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method, train_on_everyone
from feddose.learning.private import fit
from feddose.learning.private.budget import STEP_SHARES, under_guarantee
from feddose.study.simulate import Scenario

FOLDS = 5
#: Synthetic studies of 600 people at four sites, which are fitted at epsilon 8.
SCENARIOS = {
    "scanner": {"effect": 0, "confounding": 0.7},
    "drift": {"effect": 0.7, "effect_kind": "drift"},
    "switching": {"effect": 0.7, "effect_kind": "switching"},
}
DEVELOPMENT = range(DEVELOPMENT_SEED, DEVELOPMENT_SEED + 3)


def saved(key, compute):
    if key not in load("privacy"):
        save("privacy", key, compute())
    return load("privacy")[key]


def seeded_noise(*context):
    """NumPy's Gaussian in place of OpenDP's, as no model is released. Only ``time`` needs that."""
    rng = generator(0, *context)
    return patch.object(noise, "draw", lambda s, size: np.rint(rng.normal(0, s, size)).astype(int))


def folds_of(cohort, seed):
    splits = [Split(seed=seed, folds=FOLDS, fold=fold) for fold in range(FOLDS)]
    return splits, np.array([split.held_out(cohort.people) for split in splits])


def within_sites(people, scores):
    sites = [own for own in people.by_site().values() if len(set(people.labels[own])) == 2]
    aucs = [roc_auc_score(people.labels[own], scores[own]) for own in sites]
    return float(np.average(aucs, weights=[own.sum() for own in sites]))


def figures(people, logits, held):
    """From everybody's logits in each fold (folds x people)."""
    scores, signed = (logits * held).sum(axis=0), logits * (2 * people.labels - 1)
    return {
        "auc": roc_auc_score(people.labels, scores),
        "within": within_sites(people, scores),
        "leak": roc_auc_score(~held.ravel(), signed.ravel()),
    }


def cores_file(epsilon, draw, fold):
    return WORK / f"privacy-cores-{epsilon}-{draw}-{fold}.npy"


def cores_of(features, people):
    return np.vstack([values for values, _ in features.view.cores(people)])


def one_draw(cohort, name, epsilon, draw):
    cohort = under_guarantee(cohort, epsilon, DELTA)
    (splits, held), method, logits = folds_of(cohort, 0), find_method(PRIVATE)(cohort.agreement), []
    for split in splits:
        with (
            seeded_noise(name, epsilon, draw, split.fold),
            patch.object(fit, "descend", wraps=fit.descend) as descend,
            simulate_consortium(cohort) as simulation,
        ):
            model = method.fit(simulation.federation.coordinator(PRIVATE, split))
        logits.append(method.logits(model, cohort.people))
        if name == "abide1" and epsilon in OF_PEER:
            cores = cores_of(descend.call_args.args[1], cohort.people)
            np.save(cores_file(epsilon, draw, split.fold), cores)
    return figures(cohort.people, np.array(logits), held) | {"rank": model.facts["rank"]}


def accuracy(cohort, name, epsilons=EPSILONS):
    for epsilon in epsilons:
        for draw in range(DRAWS):
            saved(
                f"{name} {epsilon} {draw}", lambda e=epsilon, d=draw: one_draw(cohort, name, e, d)
            )


def synthetic():
    for name, planted in SCENARIOS.items():
        accuracy(synthetic_cohort(Scenario(people_per_site=150, **planted)), name, (8,))


def alone(cohort):
    """Each site's own penalised logistic model of the whole scan, with no noise."""
    people, inputs = cohort.people, {}
    for site, own in people.by_site().items():
        edges = people.take(own).read(1)[0][:, 0].astype(np.float64)
        values, vectors = np.linalg.eigh(edges @ edges.T)
        inputs[site] = vectors * np.sqrt(values.clip(0))

    def figure(seed, inverse_penalty):
        scores = np.zeros(len(people))
        for held in folds_of(cohort, seed)[1]:
            for site, own in people.by_site().items():
                labels, training = people.labels[own][~held[own]], inputs[site][~held[own]]
                if len(set(labels)) == 2:
                    mean = training.mean(axis=0)
                    model = LogisticRegression(C=inverse_penalty, fit_intercept=False)
                    model.fit(training - mean, labels)
                    scores[own & held] = model.decision_function(inputs[site][held[own]] - mean)
        return within_sites(people, scores)

    best = max((0.01, 0.3, 10), key=lambda c: np.mean([figure(seed, c) for seed in DEVELOPMENT]))
    return {"within": figure(0, best), "inverse_penalty": best}


def dpsgd_logits(cohort, cores, held, epsilon, setting, seed):
    import privacy_dpsgd as dpsgd

    guarantee = under_guarantee(cohort, epsilon, DELTA).agreement.guarantee
    spent = (1 - sum(STEP_SHARES)) * fit_rho(guarantee)
    multiplier = dpsgd.noise_multiplier(epsilon, DELTA, spent, *setting[:2])
    labels = cohort.people.labels
    return dpsgd.scores(cores, labels, ~held, dpsgd.Setting(*setting), multiplier, seed)


def try_settings(cohort, epsilon, seed):
    from privacy_dpsgd import grid

    private, (splits, held), logits = (
        under_guarantee(cohort, epsilon, DELTA),
        folds_of(cohort, seed),
        [],
    )
    for split, own in zip(splits, held, strict=True):
        with seeded_noise(epsilon, seed, split.fold), simulate_consortium(private) as simulation:
            coordinator = simulation.federation.coordinator(PRIVATE, split)
            counts = np.array([(~own & on).sum() for on in cohort.people.by_site().values()])
            cores = cores_of(fit.find_features(coordinator, counts), cohort.people)
        draw = seed * FOLDS + split.fold
        logits.append([dpsgd_logits(cohort, cores, own, epsilon, s, draw) for s in grid(epsilon)])
    by_setting = (np.array(logits) * held[:, None]).sum(axis=0)
    return [round(roc_auc_score(cohort.people.labels, each), 4) for each in by_setting]


def tuned(cohort, epsilon):
    from privacy_dpsgd import grid

    tried = [
        saved(f"tune {epsilon} {seed}", lambda seed=seed: try_settings(cohort, epsilon, seed))
        for seed in DEVELOPMENT
    ]
    return grid(epsilon)[np.mean(tried, axis=0).argmax()]


def opacus(cohort, epsilon):
    """On the very cores that ``abide1`` left, with what remains of the budget."""
    setting, held, draws = tuned(cohort, epsilon), folds_of(cohort, 0)[1], []
    for draw in range(DRAWS):
        cores = (np.load(cores_file(epsilon, draw, fold)) for fold in range(FOLDS))
        logits = [
            dpsgd_logits(cohort, own, held[fold], epsilon, setting, draw * FOLDS + fold)
            for fold, own in enumerate(cores)
        ]
        draws.append(figures(cohort.people, np.array(logits), held))
    return {"setting": setting._asdict(), "draws": draws}


def trained(cohort, method):
    with simulate_consortium(cohort) as simulation:
        return train_on_everyone(simulation.federation, method, 0)[0]


def attacks(cohort):
    """Half the people train. The attacker holds half of the others, and is tested on the rest."""
    people, members = cohort.people, ~Split(seed=0, folds=2).held_out(cohort.people)
    known = np.zeros(len(people), dtype=bool)
    known[generator(0, "attack").permutation(np.flatnonzero(~members))[: (~members).sum() // 2]] = 1
    scans = people.read(1)[0][:, 0]
    usual, signs = scans[known].mean(axis=0), 2 * people.labels - 1
    scans -= usual
    components = np.linalg.svd(scans[known], full_matrices=False)[2][:50]
    rest = scans - scans @ components.T @ components

    def against(own, method):
        model = trained(replace(own, people=people.take(members)), method)
        logits = find_method(method)(own.agreement).logits(model, people)
        scores = {
            "size": np.abs(logits),
            "signed": signs * logits,
            "projected size": np.abs(rest @ model.edge_filter[0]),
            "projected signed": signs * (rest @ model.edge_filter[0]),
            "mean": rest @ (model.setup.mean[0] - usual),
        }
        right = signs * logits > 0
        found = {name: roc_auc_score(members[~known], s[~known]) for name, s in scores.items()}
        return found | {
            "members right": right[members].mean(),
            "others right": right[~members].mean(),
        }

    private = {str(epsilon): [] for epsilon in EPSILONS}
    for epsilon, draw in product(EPSILONS, range(DRAWS)):
        with seeded_noise("attack", epsilon, draw):
            private[str(epsilon)].append(against(under_guarantee(cohort, epsilon, DELTA), PRIVATE))
    return {
        "members": int(members.sum()),
        "known": int(known.sum()),
        "private": private,
        "ordinary": [against(cohort, "feddose")],
    }


def processor_seconds(cohort):
    """One fit on everybody, on one thread, with OpenDP's own sampler."""

    def timed(own, method):
        started = time.process_time()
        trained(own, method)
        return round(time.process_time() - started, 2)

    found = {str(each): timed(under_guarantee(cohort, each, DELTA), PRIVATE) for each in EPSILONS}
    return found | {"ordinary": timed(cohort, "feddose"), "hardware": hardware()}


def main():
    cohort = cache(lambda name="abide1": cohort_of(given.data, name, given.jobs))
    parts = {
        "abide1": lambda: accuracy(cohort(), "abide1"),
        "synthetic": synthetic,
        "attacks": lambda: saved("attacks", lambda: attacks(cohort())),
        "time": lambda: saved("time", lambda: processor_seconds(cohort())),
        "alone": lambda: saved("alone abide1", lambda: alone(cohort())),
        "opacus": lambda: [saved(f"opacus {e}", lambda e=e: opacus(cohort(), e)) for e in OF_PEER],
        "adhd200": lambda: (
            accuracy(cohort("adhd200"), "adhd200"),
            saved("alone adhd200", lambda: alone(cohort("adhd200"))),
        ),
        "page": lambda: write_page(load("privacy")),
    }
    given = arguments(__doc__, parts)
    WORK.mkdir(exist_ok=True)
    with one_thread_each():
        for part in given.parts:
            parts[part]()


if __name__ == "__main__":
    main()
