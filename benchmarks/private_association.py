"""``associate --epsilon``: beside the exact one on ABIDE-I, and its level in synthetic studies."""

from collections import defaultdict

import numpy as np
import pandas as pd
from common import arguments, load, save, table
from drawn import drawn_cohort, drawn_people, drawn_visits

from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.task import Associate
from feddose.analyses.task import Scope, task_of
from feddose.cohort.holding import read_cohort
from feddose.core.progress import silent
from feddose.federation.simulation import simulate_consortium
from feddose.learning.private.budget import under_guarantee
from feddose.stats.rows import LEVEL
from feddose.study.load import load_study

NAME, FORMULA = "private_association", "diagnosis + age + sex + mean_fd"
EPSILONS, DRAWS, STUDIES = (3, 8, 50), 5, 200
NETWORKS = "".join(name * 2 for name in "ABCDEF")
#: Of a pair, within a site. The planted effect is half of it.
DEVIATION = 0.1
#: Each has the sites' sizes, and epsilon.
DESIGNS = {
    "Three sites of 200": ([200] * 3, 8),
    "Three sites of 200, at a small budget": ([200] * 3, 3),
    "Eight sites of 50": ([50] * 8, 8),
    "Three sites of 100, with two scanners each and visits": ([100] * 3, 8),
    "Three sites of 200, at a large budget": ([200] * 3, 50),
}


def runs(cohort, draws=1, formula=FORMULA):
    sites = tuple(site.name for site in cohort.sites())
    task = task_of(Associate, AssociateOptions(formula=formula), Scope("", cohort.agreement, sites))
    with simulate_consortium(cohort) as simulation:
        return [task.run(simulation.federation, silent) for _ in range(draws)]


def pairs_of(run):
    rows = pd.DataFrame(row.model_dump() for row in run.rows("network_pairs", "diagnosis"))
    return rows.set_index(["network_a", "network_b"]).sort_index()


def abide1(options):
    study = load_study(options.data / "abide1" / "study.toml", overrides=["model.dynamic=false"])
    cohort = read_cohort(study, jobs=options.jobs, kept={"correlations"})
    exact = pairs_of(*runs(cohort))
    found = exact.p_corrected <= LEVEL
    for epsilon in EPSILONS:
        private, measured = runs(under_guarantee(cohort, epsilon, None), DRAWS), defaultdict(list)
        for rows in map(pairs_of, private):
            measured["errors"].append((rows.standard_error / exact.standard_error).mean())
            measured["kept"].append((rows.p_corrected <= LEVEL)[found].mean())
            measured["further"].append((rows.p_corrected <= LEVEL)[~found].sum())
        means = {name: float(np.mean(values)) for name, values in measured.items()}
        save(NAME, f"abide1 {epsilon}", means | {"exact": int(found.sum())})


def confounded(sizes, rng, *, complicated=False, effect=0.5):
    """Sites differ in their cases, ages, means and noise. Age and motion go with the diagnosis and
    with every pair. Only the pair of A with B has an effect of diagnosis."""
    people = drawn_people(sizes, rng)
    site, count = pd.factorize(people["site"])[0], len(people)
    lean = np.linspace(-1, 1, len(sizes))[site]
    people["diagnosis"] = (rng.random(count) < 0.5 + 0.3 * lean) * 1
    people["age"] = (20 + 6 * lean + 4 * people["diagnosis"] + rng.normal(0, 5, count)).clip(5, 90)
    own = 0.8 * rng.normal(size=(count, 36)) + 0.49 * rng.standard_t(6, (count, 1))
    own *= rng.uniform(0.7, 1.4, len(sizes))[site, None]
    own += lean[:, None] * rng.normal(1, 1, 36) + 0.5 * rng.normal(size=(len(sizes), 36))[site]
    if complicated:
        is_second = rng.random(count) < 0.2 + 0.6 * people["diagnosis"]
        own += np.outer(is_second, rng.normal(1, 1, 36))
        people = drawn_visits(
            people.assign(scanner_vendor=np.where(is_second, "GE", "Siemens")), rng
        )
        own = own[pd.factorize(people["participant_id"])[0]] + 0.5 * rng.normal(
            size=(len(people), 36)
        )
    people["mean_fd"] = rng.lognormal(-2.2 + 0.5 * people["diagnosis"], 0.6)
    columns = np.column_stack(
        [(people["age"] - 20) / 6, 10 * people["mean_fd"], people["sex"] == "F"]
    )
    own += columns @ rng.normal(0.3, 0.3, (3, 36))
    own[:, 1] += effect * people["diagnosis"].to_numpy()
    first, second = (end // 2 for end in np.triu_indices(len(NETWORKS), 1))
    edges = np.zeros((len(people), 5, len(first)))
    edges[:, 0] = 0.25 + DEVIATION * (
        own[:, 6 * first + second] + 0.3 * rng.normal(size=edges[:, 0].shape)
    )
    return drawn_cohort(people.assign(family=None), edges, networks=NETWORKS)


def synthetic(options):
    for name, (sizes, epsilon) in DESIGNS.items():
        counts = defaultdict(int)
        for seed in range(STUDIES):
            cohort = confounded(sizes, np.random.default_rng(seed), complicated="visits" in name)
            (run,) = runs(under_guarantee(cohort, epsilon, None))
            if not run.terms[0].has_test:
                continue
            rows = pairs_of(run)
            planted = rows.loc["A", "B"]
            counts["tested"] += 1
            counts["pairs"] += bool((rows.drop(("A", "B")).p_corrected <= LEVEL).any())
            counts["covered"] += bool(planted.low <= DEVIATION / 2 <= planted.high)
            counts["found"] += bool(planted.p_corrected <= LEVEL)
            if run.edges:
                first, second = (end // 2 for end in np.triu_indices(len(NETWORKS), 1))
                counts["with edges"] += 1
                counts["edges"] += bool(
                    (run.edges["p_corrected"][0, 6 * first + second != 1] <= LEVEL).any()
                )
        save(NAME, name, dict(counts))


def abide1_table():
    saved = [load(NAME)[f"abide1 {epsilon}"] for epsilon in EPSILONS]
    rows = [
        [epsilon, f"{each['errors']:.2f}", f"{each['kept']:.0%}", f"{each['further']:.1f}"]
        for epsilon, each in zip(EPSILONS, saved, strict=True)
    ]
    kept = f"Kept of the {saved[0]['exact']} exact findings"
    return table(["ε", "Errors over the exact ones", kept, "Further pairs found"], rows)


def synthetic_table():
    rows = []
    for name, (_, epsilon) in DESIGNS.items():
        counts = load(NAME)[name]
        edges = (
            f"{counts['edges']} of {counts['with edges']}" if "edges" in counts else "not tested"
        )
        shares = (f"{counts[key] / counts['tested']:.0%}" for key in ("covered", "found"))
        rows.append([name, epsilon, f"{counts['pairs']} of {counts['tested']}", edges, *shares])
    header = [
        "Synthetic design",
        "ε",
        "A false pair",
        "A false edge",
        "Effect covered",
        "Effect found",
    ]
    return table(header, rows)


PARTS = {"abide1": abide1, "synthetic": synthetic}

if __name__ == "__main__":
    chosen = arguments(__doc__, PARTS)
    for part in chosen.parts:
        PARTS[part](chosen)
