"""The signs that a scan is unlike the training scans."""

from dataclasses import replace

import pytest

from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.misfits import misfits
from feddose.learning.setup import measure_setup


@pytest.mark.parametrize(("tr", "alarmed"), [(3.0, False), (1.0, False), (0.72, True), (5, True)])
def test_a_usual_tr_raises_no_alarm_beside_training_scans_of_one_tr(make_cohort, tr, alarmed):
    cohort = make_cohort()
    with simulate_consortium(cohort) as simulation:
        setup = measure_setup(simulation.federation.coordinator("feddose", Split(seed=0)))
    at, person = COVARIATES.index("tr"), cohort.people.members[0]
    setup.covariate_mean[at], setup.covariate_scale[at] = 1.9, 0
    covariates = person.covariates.copy()
    covariates[at] = tr
    signs = misfits(setup, People((replace(person, covariates=covariates),)))
    assert any("its TR" in each for each in signs) == alarmed
