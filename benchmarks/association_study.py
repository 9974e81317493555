"""``associate`` on ABIDE-I beside statsmodels and PyMARE, and its time and memory."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from association_peer import COPIES, FORMULA, TERMS, design_of, read_people
from common import HERE, WORK, arguments, hardware, load, process, save, table
from pymare import Dataset
from pymare.estimators import DerSimonianLaird
from statsmodels.regression.linear_model import OLS

import feddose

NAME = "association_study"
SYNTHETIC = {
    "base": {"sites": 5, "people_per_site": 60, "regions": 100},
    "people": {"sites": 5, "people_per_site": 600, "regions": 100},
    "regions": {"sites": 3, "people_per_site": 16, "regions": 1000, "volumes": 60},
}


def uncached(scratch, *words):
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        return process(*words, cache=cache)


def ours(study, out, jobs, *options):
    words = ["-m", "feddose", "associate", study, "--formula", FORMULA, "--out", out]
    return uncached(out.parent, *words, "--jobs", str(jobs), *options)


def at_site(y, x, scanners):
    """The estimates and their variances: NaN for a term that the site's people cannot give."""
    known = np.isfinite(y)
    y, x = y[known], np.column_stack([x, pd.get_dummies(scanners)])[known]
    # Somebody with a leverage of one has no residual, and so nothing that they carry has an error.
    carries = np.diag(x @ np.linalg.pinv(x)) > 1 - 1e-9
    y, x = y[~carries], x[~carries]
    if not len(y):
        return np.full((2, len(TERMS)), np.nan)
    with warnings.catch_warnings(action="ignore"):  # Of the terms that are not estimable.
        fit = OLS(y, x).fit(cov_type="HC3")
    estimable = np.abs(np.linalg.pinv(x) @ x - np.eye(x.shape[1])).max(axis=1) < 1e-6
    return np.where(estimable, [fit.params, fit.bse**2], np.nan)[:, : len(TERMS)]


def heterogeneity_gaps(people, sample, columns):
    """The largest, over the sampled edges and the terms."""
    x, gaps = design_of(people), []
    sites = [(people["site"] == site).to_numpy() for site in people["site"].unique()]
    for y, edge in zip(sample.T, range(0, columns["estimate"].shape[1], 200), strict=True):
        alone = [at_site(y[site], x[site], people["scanner"][site]) for site in sites]
        for term, (b, v) in enumerate(np.array(alone).T):
            data = Dataset(b[np.isfinite(b)], v[np.isfinite(b)])
            meta = DerSimonianLaird(small_sample_correction="wald").fit_dataset(data).summary()
            mean, spread = meta.get_fe_stats(), meta.get_heterogeneity_stats()
            gaps.append(
                [
                    columns["i_squared"][term, edge] - spread["I^2"].item() / 100,
                    (columns["random_estimate"][term, edge] - mean["est"].item())
                    / mean["se"].item(),
                ]
            )
    return dict(zip(("i_squared", "random"), np.abs(gaps).max(axis=0).tolist(), strict=True))


def abide1(options, scratch):
    folder, out = options.data / "abide1", scratch / "out"
    once = "--set", f"exclude.participants={[f'{each:07d}' for each in COPIES]}"
    times = {"ours": ours(folder / "study.toml", out, options.jobs, *once)}
    times["peer"] = uncached(scratch, HERE / "association_peer.py", folder, scratch / "peer.npz")
    static = (*once, "--set", "model.dynamic=false")
    times["static"] = ours(folder / "study.toml", scratch / "static", options.jobs, *static)
    save(NAME, "abide1", times | {"machine": hardware()})
    edges, peer = pd.read_csv(out / "edges.tsv", sep="\t"), np.load(scratch / "peer.npz")
    names = "estimate", "standard_error", "i_squared", "random_estimate"
    columns = {k: np.array([edges[k][edges["term"] == term] for term in TERMS]) for k in names}
    estimates, errors = peer["fits"].transpose(1, 2, 0)
    gaps = {
        "edges": errors.shape[1],
        "sampled": peer["sample"].shape[1],
        "estimate": np.abs((columns["estimate"] - estimates) / errors).max(),
        "error": np.abs(columns["standard_error"] / errors - 1).max(),
    }
    save(NAME, "agreement", gaps | heterogeneity_gaps(read_people(folder), peer["sample"], columns))


def scaling(options, scratch):
    runs = {
        name: ours(feddose.simulate(scratch / name, **size), scratch / f"{name}.out", options.jobs)
        for name, size in SYNTHETIC.items()
    }
    save(NAME, "scaling", runs)


def agreement_table():
    gaps = load(NAME)["agreement"]
    every, some = f"all {gaps['edges']:,}", gaps["sampled"]
    rows = [
        ["Estimate, in standard errors", "statsmodels, HC3", every, gaps["estimate"]],
        ["Standard error, as a share", "statsmodels, HC3", every, gaps["error"]],
        ["I²", "PyMARE", some, gaps["i_squared"]],
        ["Random-effects estimate, in standard errors", "PyMARE", some, gaps["random"]],
    ]
    header = ["On ABIDE-I, for each of five terms", "Compared with", "Edges", "Largest difference"]
    return table(header, [[*row[:-1], f"{row[-1]:.0e}"] for row in rows])


def speed_table():
    saved = load(NAME)
    runs = {
        "ABIDE-I: NumPy and a loop over statsmodels, for edges alone": saved["abide1"]["peer"],
        "ABIDE-I: `associate`": saved["abide1"]["ours"],
        "ABIDE-I: `associate` without the dynamic measures": saved["abide1"]["static"],
    }
    for name, size in SYNTHETIC.items():
        people = size["sites"] * size["people_per_site"]
        runs[f"Synthetic: {people:,} people, {size['regions']:,} regions"] = saved["scaling"][name]
    rows = [
        [name, f"{run['seconds']:.1f}", f"{run['cores']:.1f}", f"{run['peak_gb']:.2f}"]
        for name, run in runs.items()
    ]
    return table(["From an empty cache", "Seconds", "Cores busy", "Peak memory (GB)"], rows)


PARTS = {"abide1": abide1, "scaling": scaling}

if __name__ == "__main__":
    chosen = arguments(__doc__, PARTS)
    WORK.mkdir(exist_ok=True)
    for part in chosen.parts:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            PARTS[part](chosen, Path(folder))
