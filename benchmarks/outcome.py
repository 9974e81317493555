"""A number as the outcome: age and SRS on ABIDE-I, synthetic truths, null studies, and the cost."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
from common import WORK, arguments, fill, load, open_cohort, save, table
from planted import planted_cohort
from sklearn.linear_model import RidgeCV
from speed import from_empty_cache

import feddose
from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.federation.private import PRIVATE
from feddose.federation.simulation import simulate_consortium
from feddose.learning.private.budget import under_guarantee
from feddose.learning.scoring.metrics import tally_metrics
from feddose.learning.scoring.results import Protocol
from feddose.study.fetch.abide import ABIDE1_TABLE
from feddose.study.simulate import Scenario
from feddose.study.spec.study_file import parse_settings

AGE = ["outcome.column=age", "outcome.range=[5, 65]"]
METHODS = ("feddose", "feddose-paper", "fedavg", "static-federated", "confounds")
SHOWN = ("within_site_r", "r", "mean_absolute_error", "site_mean_absolute_error")
RIDGE = "Pooled ridge, tuned"
EPSILONS, DRAWS = (3, 8), 3
SCENARIOS = {
    "Sites differ in the outcome and the scanner, and the scans hold no effect": {
        "effect": 0,
        "confounding": 0.5,
    },
    "The effect lies only in dynamics": {"effect": 0.4, "effect_kind": "drift"},
}
SYNTHETIC_METHODS, SEEDS = ("feddose", "static-federated"), range(5)
#: People, sites, and how the outcome is drawn. The null studies take these in turn.
DESIGNS = [
    (30, 1, "normal"), (30, 1, "skewed"), (40, 2, "normal"), (40, 2, "by site"), (60, 3, "skewed"),
    (60, 3, "by site"), (100, 2, "normal"), (100, 2, "few values"), (200, 3, "by site"),
    (200, 2, "skewed"),
]  # fmt: skip
NULL_STUDIES = 200


def figures(result):
    return {name: own and [round(x, 4) for _, x in own] for name, own in result.metrics.items()}


def measured(cohort, method, seed=0, jobs=1):
    splits = tuple(split for _, split in Protocol(seed=seed).splits({}))
    with simulate_consortium(cohort, jobs) as simulation:
        for split in splits:
            fit_fold(simulation.federation, method, "", split)
        whole = simulation.federation.coordinator(method, Split(seed=seed))
        return figures(tally_metrics(whole, splits, (), True, brief=True).result)


def abide(options):
    study = options.data / "abide1" / "study.toml"
    return open_cohort(study, AGE, options.jobs)


def pooled_ridge(people):
    """On the same folds and whole scans, with its penalty chosen among the training people."""
    scans, age = people.read(1)[0][:, 0].astype(float), people.truth
    for row, person in zip(scans, people.members, strict=True):
        row[person.empty_edges] = np.nan
    found = pd.DataFrame({"site": people.sites, "age": age, "shared": np.nan, "own": np.nan})
    for _, split in Protocol().splits({}):
        held = split.held_out(people)
        centred = np.nan_to_num(scans - np.nanmean(scans[~held], axis=0))
        ridge = RidgeCV(alphas=np.logspace(-2, 4, 25)).fit(centred[~held], age[~held])
        predicted = ridge.predict(centred)
        shifts = (found.age - predicted)[~held].groupby(found.site).mean()
        found.loc[held, "shared"] = predicted[held]
        found.loc[held, "own"] = (predicted + found.site.map(shifts))[held]
    within = found[["age", "shared"]] - found.groupby("site")[["age", "shared"]].transform("mean")
    errors = [(found[name] - age).abs().mean() for name in ("shared", "own")]
    values = within.age.corr(within.shared), found.age.corr(found.shared), *errors
    return {name: [round(value, 4)] for name, value in zip(SHOWN, values, strict=True)}


def age(options):
    cohort = abide(options)
    save("outcome", RIDGE, pooled_ridge(cohort.people))
    for method in METHODS:
        save("outcome", method, measured(cohort, method, jobs=options.jobs))


def private(options):
    cohort = abide(options)
    for epsilon in EPSILONS:
        noisy = under_guarantee(cohort, epsilon, None)
        draws = [measured(noisy, PRIVATE, jobs=options.jobs) for _ in range(DRAWS)]
        save("outcome", f"epsilon {epsilon}", draws)


def srs(options):
    """The collection's own table has the score, with -9999 for some missing values."""
    source, folder = (options.data / "abide1").resolve(), WORK / "srs"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rows = pd.read_csv(source / "participants.tsv", sep="\t", dtype=str, keep_default_na=False)
    scores = pd.read_csv(source / ABIDE1_TABLE, index_col="SUB_ID")["SRS_RAW_TOTAL"]
    rows["SRS"] = rows.participant_id.astype(int).map(scores)
    rows["timeseries"] = [own if own == "n/a" else source / own for own in rows.timeseries]
    rows.to_csv(folder / "participants.tsv", sep="\t", index=False)
    for name in "study.toml", "regions.tsv":
        shutil.copyfile(source / name, folder / name)
    results = feddose.evaluate(
        folder / "study.toml", folder / "out", outcome="SRS", jobs=options.jobs
    )
    result = results.methods["feddose"]
    found = {"people": result.people, **figures(result), **result.diagnosis.model_dump()}
    save("outcome", "SRS", found | {"warned": any("through the" in w for w in results.warnings)})


def synthetic(options):
    settings = parse_settings({}, ["outcome.column=score"], source="the benchmark")
    for title, planted in SCENARIOS.items():
        scenarios = [Scenario(outcome="score", seed=seed, **planted) for seed in SEEDS]
        cohorts = [synthetic_cohort(scenario, settings) for scenario in scenarios]
        found = {m: [measured(each, m)["r"][0] for each in cohorts] for m in SYNTHETIC_METHODS}
        save("outcome", title, found)


def null_study(seed):
    people, sites, kind = DESIGNS[seed % len(DESIGNS)]
    # One round of factors, for speed: the head, which has its default rounds, sets the scores.
    asked = ["outcome.column=score", "training.rounds=1"]
    cohort = planted_cohort(seed, [people // sites] * sites, regions=16, overrides=asked)
    normal = np.random.default_rng([seed, 1]).normal(size=len(cohort.people))
    values = {
        "normal": normal,
        "skewed": np.exp(0.8 * normal),
        "few values": np.maximum(normal, 0).round(),
        "by site": normal + np.unique(cohort.people.sites, return_inverse=True)[1],
    }[kind]
    members = map(lambda each, y: replace(each, outcome=y), cohort.people.members, values.tolist())
    found = measured(replace(cohort, people=People(tuple(members))), "feddose", seed)
    return {name: found[name] for name in ("r", "within_site_r")}


def null(options):
    """It goes on from the studies that are saved."""
    for seed in range(NULL_STUDIES):
        if str(seed) not in load("outcome_null"):
            save("outcome_null", str(seed), null_study(seed))


def cost(options):
    """``evaluate`` from the text files, each with an empty cache."""
    study, found = options.data / "abide1" / "study.toml", {}
    WORK.mkdir(exist_ok=True)
    for name, words in {"diagnosis": (), "age": ("--outcome", "age")}.items():
        found[name] = from_empty_cache("evaluate", study, *words, "--jobs", str(options.jobs))
    save("outcome", "cost", found)


def _cell(own, name):
    style = ".2f" if name.endswith("error") else ".3f"
    value, *ends = (format(each, style) for each in own[name])
    return f"{value} ({', '.join(ends)})" if ends else value


def _span(values, style):
    return f"{np.mean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def page(options):
    saved, studies = load("outcome"), load("outcome_null").values()
    titles = ["Within-site r", "r", "Error, years", "With the site's intercept"]
    rows = [
        [name if name == RIDGE else f"`{name}`", *(_cell(saved[name], key) for key in SHOWN)]
        for name in (*METHODS, RIDGE)
    ]
    for epsilon in EPSILONS:
        draws = saved[f"epsilon {epsilon}"]
        cells = ([d[key][0] for d in draws] for key in SHOWN)
        spans = map(_span, cells, (".3f", ".3f", ".2f", ".2f"))
        rows.append([f"`feddose`, ε = {epsilon}", *spans])
    planted = [[t, *(_span(saved[t][m], "+.2f") for m in SYNTHETIC_METHODS)] for t in SCENARIOS]
    missed = {
        name: np.mean([not each[name][1] <= 0 <= each[name][2] for each in studies])
        for name in ("r", "within_site_r")
    }
    score, (before, after) = saved["SRS"], saved["cost"].values()
    within = score["within_r"]
    time = after["seconds"] * after["cores"] / before["seconds"] / before["cores"]
    findings = [
        f"- For the SRS total of {score['people']} people in ABIDE-I, r within sites is "
        f"{_cell(score, 'within_site_r')}. Among people of one diagnosis it is "
        f"{within['value']:.3f} ({within['low']:.3f}, {within['high']:.3f}), and the report "
        f"{'says' if score['warned'] else 'does not say'} that the prediction comes through the "
        "diagnosis.",
        f"- In {len(studies)} synthetic studies of pure noise, with 30 to 200 people, the interval "
        f"of r missed zero in {missed['r']:.1%}, and that of the within-site r in "
        f"{missed['within_site_r']:.1%}.",
        f"- `evaluate --outcome age` took {time:.2f} times the classifier's processor time, and "
        f"{after['peak_gb'] / before['peak_gb']:.2f} times its memory.",
    ]
    blocks = {
        "age": table(["Method", *titles], rows),
        "number": table(["Synthetic study", *(f"r of `{m}`" for m in SYNTHETIC_METHODS)], planted),
        "number findings": "\n".join(findings),
    }
    fill(blocks)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (age, private, srs, synthetic, null, cost, page)}
    asked = arguments(__doc__, parts)
    for name in asked.parts:
        parts[name](asked)
