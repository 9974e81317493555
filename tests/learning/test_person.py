"""The signs that a scan is unlike the training scans."""

from dataclasses import replace

import pytest

from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES
from feddose.learning.person import misfits


@pytest.mark.parametrize(("tr", "alarmed"), [(3.0, False), (1.0, False), (0.72, True), (5, True)])
def test_a_usual_tr_raises_no_alarm_beside_training_scans_of_one_tr(drawn, space_of, tr, alarmed):
    cohort = drawn([(10, 10)])
    setup, person = space_of(cohort).setup, cohort.people.members[0]
    at = COVARIATES.index("tr")
    setup.covariate_mean[at], covariates = 1.9, person.covariates.copy()
    covariates[at] = tr
    signs = misfits(setup, People((replace(person, covariates=covariates),)))
    assert any("its TR" in each for each in signs) == alarmed
