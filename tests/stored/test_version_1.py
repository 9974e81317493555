"""Files that version 1 wrote, from a synthetic study. They must go on opening as they are."""

import json
from pathlib import Path

import pytest

import feddose
from feddose.learning.trained import read_model
from feddose.report.card import require_matching
from feddose.study.load import parse_settings

STORED = Path(__file__).parent / "v1"


@pytest.mark.parametrize(("method", "probability"), [("feddose", 0.999665), ("fedavg", 0.905878)])
def test_a_model_predicts_what_it_did(method, probability):
    score = feddose.load_model(STORED / method).score(STORED / "synthetic-scan.npy", tr=2)
    assert score.probability == pytest.approx(probability, abs=1e-5)


def test_results_open_whole():
    results = feddose.read_results(STORED / "results.json")
    stored = json.loads((STORED / "results.json").read_text())
    assert results.model_dump(mode="json", exclude_unset=True) == stored
    assert results.methods["feddose"].metrics["accuracy"].value == 0.875


def test_results_still_suit_the_card_of_the_same_study_file():
    results = feddose.read_results(STORED / "results.json")
    agreement = read_model(STORED / "feddose").agreement

    def matching(*overrides):
        today = {"settings": parse_settings({}, overrides, source="a test")}
        require_matching(results, "feddose", agreement.model_copy(update=today), results.sites)

    matching()
    with pytest.raises(feddose.InputError, match=r"model\.prototypes = True, not False"):
        matching("model.prototypes=false")


def test_results_of_a_later_release_are_refused(tmp_path):
    later = json.loads((STORED / "results.json").read_text()) | {"format_version": 99}
    (tmp_path / "results.json").write_text(json.dumps(later))
    with pytest.raises(feddose.InputError, match="upgrade feddose"):
        feddose.read_results(tmp_path / "results.json")
