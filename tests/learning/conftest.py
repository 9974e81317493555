"""Cohorts whose edges are drawn directly, and what a test reads of their evaluation."""

import numpy as np
import pytest

from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.study.records import Participant, UsableScan
from feddose.study.spec.study_file import parse_settings

NETWORKS = "AAABBBCCCDDD"


@pytest.fixture(scope="session")
def cohort_of():
    """A cohort from rows of ``Participant``'s fields. Rows with one ``id`` are a person's scans.

    A row's ``coupling`` is added to the edges between the first two networks, over noise of 1.
    """

    def make(rows, seed=0, overrides=()):
        rng, edges, scans = np.random.default_rng(seed), edges_of(len(NETWORKS)), []
        pair = (edges.rows // 3 + edges.columns // 3 == 1).astype(np.float32)
        for at, row in enumerate(map(dict, rows)):
            name, coupling = f"{row.pop('id', at):05d}", row.pop("coupling", 0)
            channels = rng.standard_normal((4, len(edges)), np.float32) + float(coupling) * pair
            features = Summary(0.1 * channels, 0.0, np.ones(len(NETWORKS), bool))
            if "outcome" in row:
                row["outcome_column"] = "score"
            person = Participant(name, **{"site": "A", "label": None} | row)
            scans.append(UsableScan(person, 2.0, person.family or name, features))
        overrides = [*overrides, *["outcome.column=score"] * ("outcome" in rows[0])]
        settings = parse_settings({}, overrides, source="a test")
        agreement = Agreement(settings=settings, atlas=atlas_of(NETWORKS))
        return Cohort(agreement, People.from_scans(scans))

    return make
