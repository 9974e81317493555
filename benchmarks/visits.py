"""``associate`` on the repeated visits of SWU-SLIM, beside least squares on its published files.

`feddose fetch` does not have this collection, so the step is skipped without slim/study.toml.
"""

import numpy as np
import pandas as pd
from common import arguments, fill, load, save, table
from statsmodels.formula.api import ols

import feddose
from feddose.stats.rows import LEVEL

NAME = "visits"
#: By our term: its column in the peer's model, and that model.
TERMS = {
    "age": ("Age", "Age + Sex + mean_fd"),
    "within(age)": ("change", "change + mean_age + Sex + mean_fd"),
    "between(age)": ("mean_age", "change + mean_age + Sex + mean_fd"),
}


def published(folder, excluded):
    """The complete visits that the run did not leave out, and their edges (visits x edges)."""
    visits = pd.read_csv(folder / "phenotypic.csv").dropna(subset=["Age", "Sex", "mean_fd"])
    visits["file"] = [f"{each.ID}_s{each.Session}_d160_GSR.txt" for each in visits.itertuples()]
    reasons = " ".join(excluded.reason)
    visits = visits[[name not in reasons for name in visits.file]]
    visits["mean_age"] = visits.groupby("ID").Age.transform("mean")
    visits["change"] = visits.Age - visits.mean_age
    matrices = (np.genfromtxt(folder / "d160" / name) for name in visits.file)
    return visits, np.array([each[np.triu_indices_from(each, 1)] for each in matrices])


def jackknifed(visits, edges, column, formula):
    """A column's slopes, and their errors from leaving out each person in turn."""
    model = ols(f"ID ~ {formula}", visits)
    x, at, people = model.exog, model.exog_names.index(column), visits.ID.to_numpy()
    without = [np.linalg.pinv(x * (people != each)[:, None])[at] for each in np.unique(people)]
    slopes = np.linalg.pinv(x)[at] @ edges
    return slopes, np.linalg.norm(np.array(without) @ edges - slopes, axis=0)


def measure(folder, jobs):
    study = folder / "study.toml"
    result = feddose.associate(study, formula="age + sex + mean_fd", jobs=jobs)
    visits, values = published(folder, result.table("excluded"))
    assert (result.people, result.visits) == (visits.ID.nunique(), len(visits))
    edges, pairs = result.table("edges"), result.table("network_pairs")
    for term, peer in TERMS.items():
        slopes, errors = jackknifed(visits, values, *peer)
        ours = edges[edges.term == term]
        found = {
            "pairs": int((pairs.p_corrected[pairs.term == term] <= LEVEL).sum()),
            "edges": int((ours.q_value <= LEVEL).sum()),
            "estimate": np.abs((ours.estimate - slopes) / errors).max(),
            "error": np.abs(ours.standard_error / errors - 1).max(),
        }
        save(NAME, term, found)
    sizes = {"people": result.people, "visits": result.visits, "edges": values.shape[1]}
    sizes["pairs"] = int((pairs.term == "age").sum())
    save(NAME, "study", sizes | {"icc": feddose.describe(study, jobs=jobs).reliability.edges})


def block():
    saved = load(NAME)
    study, (low, median, high) = saved["study"], saved["study"]["icc"]
    header = [
        "Term",
        f"Network pairs, of {study['pairs']}",
        f"Edges, of {study['edges']:,}",
        "Largest difference: estimate, in standard errors",
        "Standard error, as a share",
    ]
    rows = [
        [
            f"`{term}`",
            of["pairs"],
            f"{of['edges']:,}",
            f"{of['estimate']:.0e}",
            f"{of['error']:.0e}",
        ]
        for term in TERMS
        for of in [saved[term]]
    ]
    return (
        f"{table(header, rows)}\n\nThe model has {study['visits']} visits of {study['people']} "
        f"people. `describe` gives the median edge an intraclass correlation of {median:.2f}, with "
        f"quartiles of {low:.2f} and {high:.2f}."
    )


if __name__ == "__main__":
    options = arguments(__doc__, ())
    if ((folder := options.data / "slim") / "study.toml").is_file():
        measure(folder, options.jobs)
    fill({NAME: block() if load(NAME) else "This was not measured, for want of the collection."})
