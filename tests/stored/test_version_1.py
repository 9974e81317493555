"""Files that version 1 wrote, from a synthetic study. They must go on opening as they are."""

import json
import shutil
from pathlib import Path

import pytest

import feddose
from feddose.analyses.train.card import require_matching
from feddose.cohort.splits import Split
from feddose.core.migrations import agreement_as_hashed
from feddose.federation.state import Address
from feddose.learning.trained import read_model
from feddose.study.spec.study_file import parse_settings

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


def test_results_suit_the_card_of_a_model_with_their_settings():
    results = feddose.read_results(STORED / "results.json")
    agreement = read_model(STORED / "feddose").agreement

    def matching(settings):
        changed = agreement.model_copy(update={"settings": settings})
        require_matching(results, "feddose", changed, results.sites)

    matching(results.settings)
    with pytest.raises(feddose.InputError, match=r"model\.alignment = True, not None"):
        matching(parse_settings({}, (), source="a test"))


def test_a_checkpoint_s_fingerprint_takes_in_no_later_field_at_its_default():
    """A new setting must be listed in the migrations, or no stored fold resumes."""
    stored = json.loads((STORED / "feddose" / "model.json").read_text())["agreement"]
    unhashed = {"settings": {"reporting": {"case_name", "control_name"}}}
    today = read_model(STORED / "feddose").agreement.model_dump(mode="json", exclude=unhashed)
    assert json.dumps(agreement_as_hashed(today)) == json.dumps(stored)


def test_a_checkpoint_is_named_as_it_was():
    (stored,) = (STORED / "consortium" / "unfinished" / "feddose-checkpoints").glob("?" * 32)
    address = Address(run="simulation", method="feddose", split=Split(seed=0, folds=2))
    assert address.fit_key == stored.name


def test_an_unfinished_evaluation_says_that_it_cannot_go_on(tmp_path):
    out = shutil.copytree(STORED / "consortium" / "unfinished", tmp_path / "unfinished")
    with pytest.raises(feddose.InputError, match=r"of FedDOSE 0\.1\.0, which this release cannot"):
        feddose.evaluate(STORED / "consortium" / "study" / "study.toml", out, folds=2, jobs=1)


def test_results_of_a_later_release_are_refused(tmp_path):
    later = json.loads((STORED / "results.json").read_text()) | {"format_version": 99}
    (tmp_path / "results.json").write_text(json.dumps(later))
    with pytest.raises(feddose.InputError, match="upgrade feddose"):
        feddose.read_results(tmp_path / "results.json")
