"""Federated ComBat, as the control ``combat`` uses it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

from feddose.cohort.splits import Split
from feddose.learning.catalogue import find_method
from feddose.learning.head.confounds import Combat, preserved_covariates

SPLIT = Split(seed=0, folds=5)


@pytest.fixture(scope="module")
def fitted(make_cohort, fit_model):
    cohort = replace(make_cohort(unequal=True), minimum_group=1)
    return cohort, fit_model(cohort, "combat", split=SPLIT)


def harmonised(model, training, people):
    harmoniser = Combat(**model.weights.network).on_scanner(training, model.setup)
    return harmoniser(
        people.centred(model.setup, 1)[0][:, 0], preserved_covariates(people, model.setup)
    )


def test_the_fit_from_sums_is_neurocombat_s_on_the_pooled_training_people(fitted):
    cohort, model = fitted
    people = cohort.people.take(~SPLIT.held_out(cohort.people))
    edges = people.centred(model.setup, 1)[0][:, 0].astype(np.float64)
    table = {"site": people.sites, "age": people.covariate("age"), "sex": people.covariate("sex")}
    expected = neuroCombat(edges.T, pd.DataFrame(table), "site", continuous_cols=["age", "sex"])
    sites = [site.training(SPLIT) for site in cohort.sites()]
    ours = np.vstack([harmonised(model, local, local) for local in sites])
    assert np.abs(ours - edges).max() > 0.05
    assert ours == pytest.approx(expected["data"].T, abs=1e-4)


def test_held_out_people_are_harmonised_by_their_site_s_training_people(fitted):
    cohort, model = fitted
    site, method = cohort.sites()[0], find_method("combat")(cohort.agreement)
    training, held = site.training(SPLIT), site.people.take(SPLIT.held_out(site.people))
    scores = harmonised(model, training, held) @ model.edge_filter[0]
    expected = model.weights.slope * scores + model.weights.offset
    assert method.logits(method.at_site(model, training), held) == pytest.approx(expected, abs=1e-3)
