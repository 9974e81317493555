"""How often ``associate`` finds something where nothing was planted, and how often it finds a
planted interaction. All cohorts are synthetic."""

import sys
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import statsmodels.api as sm
from common import load, save, table, with_settings
from drawn import drawn_cohort, drawn_edges, drawn_people, drawn_visits

from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.task import Associate
from feddose.analyses.task import Scope
from feddose.core.progress import silent
from feddose.federation.simulation import simulate_consortium
from feddose.stats.rows import LEVEL

STUDIES, RESAMPLES, SIZES = 200, 199, [40, 40, 40]
NETWORKS = "".join(name * 4 for name in "ABCDEF")
FAMILIES = {
    "pairs": "Network pairs",
    "whole brain": "Mean connectivity",
    "holm": "Edges, Holm",
    "q": "Edges, FDR",
}


def plain(people, edges, rng):
    return people, edges, "diagnosis*sex + age + mean_fd"


def nearly_the_diagnosis(people, edges, rng):
    people["medicated"] = people["diagnosis"] * (rng.random(len(people)) < 0.8)
    return people, edges, "diagnosis + medicated + age"


def a_tenth(people, edges, rng):
    people["marked"] = (rng.permutation(len(people)) < len(people) // 10) * 1
    edges[people["marked"] == 1] *= 2
    return people, edges, "marked + diagnosis + age"


def a_skewed_tenth(people, edges, rng):
    """As skewed as a chi-square with eight degrees of freedom, and in whole people."""
    people["marked"] = (rng.permutation(len(people)) < len(people) // 10) * 1
    edges += 0.05 * rng.chisquare(8, (len(people), 5, 1))
    return people, edges, "marked + diagnosis + age"


def one_noisy_site(people, edges, rng):
    noisy = (people["site"] == "site0").to_numpy()
    people.loc[noisy, "diagnosis"] = (rng.random(noisy.sum()) < 0.25) * 1
    edges[noisy] *= 4
    return people, edges, "diagnosis + age + sex"


def twins(people, edges, rng):
    for column in "family", "age", "sex", "diagnosis":
        people[column] = people[column].to_numpy()[::2].repeat(2)
    edges[1::2] = 0.8 * edges[::2] + 0.6 * edges[1::2]
    return people, edges, "diagnosis + age + sex + mean_fd"


def four_levels(people, edges, rng):
    people["hand"] = rng.choice(list("ABCD"), len(people), p=[0.55, 0.2, 0.15, 0.1])
    return people, edges, "hand + age"


def a_rare_level(people, edges, rng):
    """It sorts first, and has one to eight people, who are twice as noisy."""
    stages = rng.choice(["Early", "Mild"], len(people), p=[0.6, 0.4]).astype(object)
    stages[rare := rng.choice(len(people), rng.integers(1, 9), replace=False)] = "Advanced"
    edges[rare] *= 2
    return people.assign(stage=stages), edges, "stage + age"


def two_scanners(people, edges, rng):
    """Four in five cases, and one in five controls, are on a scanner that shifts every edge."""
    second = (rng.random(len(people)) < 0.2 + 0.6 * people["diagnosis"]).to_numpy()
    edges[second] = 1.3 * edges[second] + rng.normal(0.1, 0.2, edges.shape[1:])
    people["scanner_vendor"] = np.where(second, "GE", "Siemens")
    return people, edges, "diagnosis + age + sex"


def visits(people, edges, rng, formula="diagnosis*age + sex + mean_fd"):
    """Each person has lasting edges, and a slope of their own over one to three visits."""
    table = drawn_visits(people, rng)
    person, years = pd.factorize(table["participant_id"])[0], table["visit"].to_numpy()
    slopes = 0.3 * drawn_edges(len(people), rng, NETWORKS)[person] * years[:, None, None]
    return table, edges[person] + slopes + 0.6 * drawn_edges(len(table), rng, NETWORKS), formula


def a_new_scanner(people, edges, rng):
    """Each site changes its scanner, so that later visits are more often on the new one."""
    table, edges, formula = visits(people, edges, rng, "within(age) + between(age) + diagnosis")
    is_new = (rng.random(len(table)) < 0.2 + 0.3 * table["visit"]).to_numpy()
    edges[is_new] += rng.normal(0.1, 0.2, edges.shape[1:])
    return table.assign(field_strength=np.where(is_new, 3, 1.5)), edges, formula


def a_spline(people, edges, rng):
    people["age"] = 6 + rng.gamma(3, 4, len(people))
    return people, edges, "spline(age) + diagnosis + log(mean_fd)"


DESIGNS = {
    "Plain": plain,
    "A covariate that four in five cases have, and no control": nearly_the_diagnosis,
    "A group of a tenth, twice as noisy": a_tenth,
    "A group of a tenth, and skewed connectivity": a_skewed_tenth,
    "One site four times as noisy": one_noisy_site,
    "Twins": twins,
    "A factor of four levels": four_levels,
    "A rare level, twice as noisy": a_rare_level,
    "Two scanners in each site, which go with diagnosis": two_scanners,
    "Visits": visits,
    "Visits, and a new scanner": a_new_scanner,
    "A spline of a skewed age": a_spline,
}


def study(seed):
    rng = np.random.default_rng(seed)
    return drawn_people(SIZES, rng), drawn_edges(sum(SIZES), rng, NETWORKS), rng


def associated(people, edges, formula, seed):
    # The drawn channels stand for no real dynamics. dynamics_null.py tests those.
    cohort = with_settings(drawn_cohort(people, edges, networks=NETWORKS), ["model.dynamic=false"])
    # One site in the scope, as heterogeneity is not wanted.
    scope = Scope("Synthetic", cohort.agreement, ("any",), seed)
    draft = Associate(AssociateOptions(formula=formula, permutations=RESAMPLES), scope)
    with simulate_consortium(cohort) as simulation:
        return Associate(draft.prepare(cohort)[0], scope).simulate(simulation, silent)


def false_findings(design):
    """For each family of tests and each term, the studies that have any finding."""
    counters = defaultdict(Counter)
    for seed in range(STUDIES):
        run = associated(*design(*study(seed)), seed)
        for each in run.terms:
            pairs, whole_brain = run.finding_counts(each.term)
            counts = {"pairs": pairs, "whole brain": whole_brain}
            counts |= {"holm": each.edges_by_holm, "q": each.edges_by_q}
            for family, count in counts.items():
                counters[family][each.term] += bool(count)
    return {"studies": STUDIES, **counters}


def pooled_finds(people, response, tests):
    """By statsmodels on the pooled people: HC3, Student's t and Bonferroni's rule."""
    x = people[["diagnosis", "age", "mean_fd"]].assign(sex=people["sex"] == "F").astype(float)
    x = (x - x.mean()).eval("product = diagnosis * sex").join(pd.get_dummies(people["site"]) * 1.0)
    fit = sm.OLS(response, x).fit(cov_type="HC3", use_t=True)
    return bool(fit.pvalues["product"] * tests <= LEVEL)


def power():
    first, second = (np.array(list(NETWORKS))[end] for end in np.triu_indices(len(NETWORKS), 1))
    pair, counts = (first == "A") & (second == "B"), Counter()
    for seed in range(STUDIES):
        people, edges, rng = study(seed)
        both = (people["diagnosis"] * (people["sex"] == "F")).to_numpy()
        edges[:, 0, pair] += 0.1 * both[:, None]
        edges[:, 0, -1] += 0.32 * both
        run = associated(*plain(people, edges, rng), seed)
        rows = {(r.term, r.network_a, r.network_b, r.measure) for r in run.significant}
        counts["pair"] += ("diagnosis:sex", "A", "B", "strength") in rows
        counts["edge"] += bool(run.edges["p_corrected"][-1, -1] <= LEVEL)
        tests = len(run.network_pairs) // len(run.terms)
        counts["pooled pair"] += pooled_finds(people, edges[:, 0, pair].mean(axis=1), tests)
        counts["pooled edge"] += pooled_finds(people, edges[:, 0, -1], edges.shape[2])
    return {"studies": STUDIES, **counts}


def null_table():
    """The studies with a false finding, for the term that has the most."""
    saved = load("association_null")
    rows = [
        [
            name,
            *(f"{max(counts[k].values())} of {counts['studies']}" for k in FAMILIES),
        ]
        for name, counts in ((name, saved[name]) for name in DESIGNS)
    ]
    return table(["Synthetic design", *FAMILIES.values()], rows)


def power_table():
    counts = load("association_null")["power"]
    rows = [
        [title, *(f"{counts[key] / counts['studies']:.1%}" for key in (kind, f"pooled {kind}"))]
        for kind, title in {"pair": "A network pair", "edge": "One edge"}.items()
    ]
    return table(["An interaction planted in", "`associate`", "Pooled HC3 with Bonferroni"], rows)


if __name__ == "__main__":
    wanted = sys.argv[1:]
    for name, design in DESIGNS.items():
        if not wanted or design.__name__ in wanted:
            save("association_null", name, false_findings(design))
    if not wanted or "power" in wanted:
        save("association_null", "power", power())
