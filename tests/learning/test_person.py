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


def setup_of(cohort):
    with simulate_consortium(cohort) as simulation:
        return measure_setup(simulation.federation.coordinator("feddose", Split(seed=0)))


def noted(setup, people):
    return [bool(misfits(setup, People((each,)))) for each in people.members]


@pytest.mark.parametrize("new", ["site01", "site02", "site03"])
def test_another_scanner_raises_no_alarm(make_cohort, new):
    cohort = make_cohort(regions=36)
    is_new = cohort.people.sites == new
    setup = setup_of(replace(cohort, people=cohort.people.take(~is_new)))
    assert not any(noted(setup, cohort.people.take(is_new)))


def test_scans_a_quarter_as_long_are_noted(make_cohort):
    setup = setup_of(make_cohort(volumes=200, people_per_site=10))
    assert all(noted(setup, make_cohort(volumes=50, people_per_site=3).people))


def test_averaged_visits_raise_no_alarm_in_training_or_afterwards(make_cohort):
    single = make_cohort()
    scans = [person.scans[0] for person in single.people.members]
    visits = (
        replace(scan, participant=replace(scan.participant, participant_id=str(at // 5)))
        for at, scan in enumerate(scans)
    )
    averaged = replace(single, people=People.from_scans(visits))
    assert not any(noted(setup_of(single), averaged.people))
    assert not any(noted(setup_of(averaged), single.people))
