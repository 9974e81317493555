"""The classifier's ``groups``, and what a private one keeps. The scans are synthetic noise."""

import pickle

import numpy as np
import pandas as pd
import pytest

from feddose import FedDOSEClassifier, InputError
from feddose.core.errors import StudyWarning

X = list(np.random.default_rng(0).standard_normal((40, 60, 8)))
Y, HALVES = np.arange(40) % 2, np.arange(40) // 20


def classifier(**options):
    return FedDOSEClassifier(**{"tr": 2, "settings": {"training.rounds": 1}} | options)


@pytest.mark.parametrize(("sites", "groups"), [(HALVES, HALVES), (None, [0] * 40)])
def test_a_group_that_is_a_whole_site_is_ignored_aloud(sites, groups):
    with pytest.warns(StudyWarning, match="in one group"):
        fitted = classifier(random_state=1).fit(X, Y, sites=sites, groups=groups)
    plain = classifier(random_state=1).fit(X, Y, sites=sites)
    assert fitted.decision_function(X).tolist() == plain.decision_function(X).tolist()
    assert np.abs(fitted.decision_function(X)).max() < 20


def test_too_few_groups_are_warned_of_or_refused():
    with pytest.warns(StudyWarning, match="too few units to fill 4 inner folds"):
        classifier().fit(X, Y, groups=HALVES)
    with pytest.raises(InputError, match="could not be calibrated"):
        classifier().fit(X, Y, groups=np.arange(40) < 2)


def test_pairs_of_relatives_get_no_warning(recwarn):
    classifier().fit(X, Y, groups=np.arange(40) // 2)
    assert not [each for each in recwarn if "groups" in str(each.message)]


@pytest.mark.filterwarnings("ignore::feddose.core.errors.StudyWarning")
def test_a_private_classifier_keeps_no_person_s_facts():
    tr, age = 2.0123456789, 31.987654321
    fitted = classifier(epsilon=3, tr=None).fit(
        X, Y, tr=[tr] + [2] * 39, age=[age] * 40, groups=[f"secret{n}" for n in range(40)]
    )
    kept = pickle.dumps(fitted)
    assert b"secret" not in kept
    for layout in (">f8", "<f8", "<f4"):
        assert not any(np.array(fact, layout).tobytes() in kept for fact in (tr, age))
    with pytest.raises(InputError, match="fit was given tr"):
        fitted.predict(X)


def test_no_one_scan_adds_a_region_to_a_private_classifier():
    scans = [pd.DataFrame(scan, columns=[f"area{n}x" for n in range(8)]) for scan in X]
    with pytest.raises(InputError, match="the scans' headers differ"):
        classifier(epsilon=3).fit([scans[0], *(scan.iloc[:, :7] for scan in scans[1:])], Y)
