"""The usual script for a model on every edge: NumPy reads the scans, and statsmodels fits each.

It takes a study's folder, and the file in which to save the estimates and their errors.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import OLS

FORMULA = "diagnosis*sex + age + mean_fd"
#: Each is nearly identical to another scan of ABIDE-I.
COPIES = [50286, 50602]
TERMS = ["diagnosis", "sex", "age", "mean_fd", "diagnosis:sex"]


def fisher_z(path):
    """NaN for the edges of an empty region."""
    series = np.loadtxt(path)
    with np.errstate(all="ignore"):
        return np.arctanh(np.corrcoef(series.T)[np.triu_indices(series.shape[1], 1)])


def design_of(people):
    x = people.assign(diagnosis=people["diagnosis"] == "ASD", sex=people["sex"] == "F")
    x = x[TERMS[:-1]].astype(float)
    x -= x.mean()
    return np.column_stack([x, x["diagnosis"] * x["sex"]])


def fit(y, x):
    """On those who have the edge. A column that none of them has is dropped."""
    y, x = y[np.isfinite(y)], x[np.isfinite(y)]
    fit = OLS(y, x[:, x.any(axis=0)]).fit(cov_type="HC3")
    return fit.params[: len(TERMS)], fit.bse[: len(TERMS)]


def read_people(folder):
    people = pd.read_csv(folder / "participants.tsv", sep="\t").dropna(subset=TERMS[:-1])
    people["scanner"] = people["site"] + people["tr"].astype(str)
    return people[~people["participant_id"].isin(COPIES)]


if __name__ == "__main__":
    people = read_people(folder := Path(sys.argv[1]))
    edges = np.array([fisher_z(folder / name) for name in people["timeseries"]])
    design = np.column_stack([design_of(people), pd.get_dummies(people["scanner"])])
    np.savez(sys.argv[2], fits=[fit(y, design) for y in edges.T], sample=edges[:, ::200])
