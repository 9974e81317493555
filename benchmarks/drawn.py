"""Synthetic cohorts whose edges are drawn directly, so that hundreds of them cost little."""

import numpy as np
import pandas as pd

from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.study.records import Participant, UsableScan
from feddose.study.spec.settings import Settings

NETWORKS = "AAABBBCCCDDD"


def drawn_people(sizes, rng):
    """A table with the standard columns, sorted as a cohort sorts its people."""
    count = sum(sizes)
    return pd.DataFrame(
        {
            "site": np.repeat([f"site{at}" for at in range(len(sizes))], sizes),
            "diagnosis": np.concatenate([rng.permutation(size) % 2 for size in sizes]),
            "sex": rng.choice(["F", "M"], count, p=[0.4, 0.6]),
            "age": rng.uniform(7, 40, count),
            "mean_fd": rng.lognormal(-2, 0.5, count),
            "family": [f"{at:05d}" for at in range(count)],
        }
    )


def drawn_visits(people, rng, most=3):
    """A row for each of a person's one to ``most`` visits, about a year apart."""
    table = people.assign(participant_id=people["family"])
    table = table.loc[table.index.repeat(rng.integers(1, most + 1, len(table)))]
    visit = table.groupby(level=0).cumcount().to_numpy()
    table = table.reset_index(drop=True)
    years = visit + rng.uniform(-0.2, 0.2, len(table)) * (visit > 0)
    return table.assign(
        visit=visit, age=table["age"] + years, mean_fd=rng.lognormal(-2, 0.5, len(table))
    )


def drawn_edges(count, rng, networks=NETWORKS):
    """(people x 5 x edges): Fisher z, and the four channels. A person's edges go together."""
    edges = len(networks) * (len(networks) - 1) // 2
    return 0.2 * rng.standard_normal((count, 5, edges)) + 0.05 * rng.standard_normal((count, 5, 1))


def drawn_cohort(table, edges, present=None, networks=NETWORKS):
    """``present`` (scans x regions) marks the regions that each scan has.

    A row is a person, unless the table has a ``participant_id``.
    """
    layout, scans = edges_of(len(networks)), []
    present = np.ones((len(table), len(networks)), bool) if present is None else present
    for at, row in enumerate(table.to_dict("records")):
        row = {name: None if pd.isna(value) else value for name, value in row.items()}
        person = Participant(
            row.get("participant_id", f"{at:05d}"),
            row["site"],
            row["diagnosis"],
            **{name: row[name] for name in ("age", "sex", "mean_fd", "family")},
            **{name: row.get(name) for name in ("scanner_vendor", "field_strength")},
            columns={name: None if value is None else str(value) for name, value in row.items()},
        )
        known = layout.among(present[at])[layout.between]
        channels = np.zeros((4, len(layout)), np.float32)
        channels[:, layout.between] = edges[at, 1:] * known * np.sqrt(2)
        fisher_z = np.where(known, edges[at, 0], np.nan).astype(np.float32)
        features = Summary(channels, 0.0, present[at], correlations=fisher_z)
        scans.append(UsableScan(person, 2.0, person.family or person.participant_id, features))
    return Cohort(
        Agreement(settings=Settings(), atlas=atlas_of(networks)), People.from_scans(scans)
    )
