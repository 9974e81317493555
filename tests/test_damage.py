"""Whatever happens to a stored file, the outcome is the clean result or an error that names it."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import feddose
from feddose.analyses.evaluate import checkpoints
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import CHECKSUM
from feddose.federation.state import FolderStore
from feddose.learning.trained import read_model

QUICK = {"overrides": ["training.rounds=2", "training.head_rounds=3"], "jobs": 1}
EVALUATION = {"methods": ["confounds"], "folds": 2, "jobs": 1}
STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    study = feddose.simulate(root / "study", sites=2, people_per_site=24, regions=12, volumes=80)
    feddose.train(study, root / "model", exact=True, **QUICK)
    feddose.evaluate(study, root / "results", **EVALUATION)
    feddose.explain(study, root / "explained", permutations=20, **QUICK)
    feddose.predict(root / "model", study, root / "scores.tsv", jobs=1)
    return root


def model_in(path):
    saved = read_model(path.parent)
    return json.dumps([saved.agreement.model_dump(), saved.model.model_dump()], default=bytes_of)


def bytes_of(array):
    return array.tobytes().hex()


def outcome(read, path):
    try:
        return read(path)
    except InputError as error:
        assert path.name in str(error)
        return "refused"


READERS = {
    "model/model.json": model_in,
    "model/weights.safetensors": model_in,
    "results/results.json": feddose.read_results,
    "explained/explanation.json": feddose.read_explanation,
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_model_or_result_is_refused_by_name(made, damages, name):
    path, read = made / name, READERS[name]
    clean = read(path)
    outcomes = {how: outcome(read, path) for how in damages(path, flips=100)}
    assert [how for how, each in outcomes.items() if each not in (clean, "refused")] == []
    assert list(outcomes.values()).count("refused") > 90


@pytest.mark.parametrize("name", [name for name in READERS if name.endswith(".json")])
def test_no_flip_in_the_checksums_name_or_in_the_version_skips_the_check(made, name):
    path, whole = made / name, (made / name).read_bytes()
    version, key = whole.index(b'"format_version": 1') + 18, whole.index(f'"{CHECKSUM}"'.encode())
    outcomes = []
    for place in (version, *range(key + 1, key + 1 + len(CHECKSUM))):
        for bit in range(8):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            outcomes.append(outcome(READERS[name], path))
    path.write_bytes(whole)
    assert outcomes == ["refused"] * len(outcomes)


def test_a_model_without_checksums_that_is_cut_off_is_refused_too(tmp_path):
    weights = shutil.copytree(STORED / "feddose", tmp_path / "model") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert outcome(model_in, weights) == "refused"


def test_a_damaged_model_exits_2(made, damages, run_python, tmp_path):
    model = shutil.copytree(made / "model", tmp_path / "model")
    next(damages(model / "weights.safetensors", flips=1))
    ended = run_python("-m", "feddose", "predict", model, made / "study" / "study.toml")
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "damaged or incomplete: see weights.safetensors" in ended.stderr


def test_a_sites_state_is_never_taken_for_an_earlier_rounds(tmp_path, damages):
    store = FolderStore(tmp_path)
    for number in (1, 2):
        store.save("fit", number, {"weights": np.full(3, number)})
    for path in (tmp_path / "index", *tmp_path.rglob("2.*")):
        for _ in damages(path, flips=20):
            with pytest.raises(DamagedFileError, match=path.name):
                store.load("fit", max(store.rounds("fit")))
    assert store.load("fit", max(store.rounds("fit")))["weights"].tolist() == [2, 2, 2]


def test_a_damaged_cache_entry_is_computed_again(made, damages, tmp_path, monkeypatch):
    def scores():
        return feddose.predict(made / "model", made / "study" / "study.toml", jobs=1).scores

    monkeypatch.setenv("FEDDOSE_CACHE", str(tmp_path))
    clean, entry = scores(), max(filter(Path.is_file, tmp_path.rglob("*")), key=os.path.getsize)
    assert entry.stat().st_mode & 0o077 == 0 or os.name == "nt"
    assert all(scores() == clean for _ in damages(entry, flips=3))


def test_a_full_disk_is_named_and_the_evaluation_goes_on_past_a_damaged_fold(
    made, damages, tmp_path, monkeypatch
):
    def fill_after_one(path, content, write=checkpoints.write_checked):
        write(path, content)
        monkeypatch.setattr(os, "fsync", full)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    study, stopped = made / "study" / "study.toml", tmp_path / "stopped"
    monkeypatch.setattr(checkpoints, "write_checked", fill_after_one)
    with pytest.raises(OSError, match=r"stopped.* cannot be written: No space.* Make room"):
        feddose.evaluate(study, stopped, **EVALUATION)
    monkeypatch.undo()
    assert not any(stopped.rglob("*.partial"))
    (fold,) = stopped.rglob("*.fold")
    clean = (made / "results" / "predictions.tsv").read_text()
    for how in damages(fold, flips=1):
        out = shutil.copytree(stopped, tmp_path / how)
        warnings = feddose.evaluate(study, out, **EVALUATION).warnings
        assert (out / "predictions.tsv").read_text() == clean
        assert any("checkpoint was damaged" in each for each in warnings) == fold.exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_models_and_tables_of_people_are_for_their_owner_alone(made):
    tables = ["results/predictions.tsv", "results/excluded.tsv", "explained/excluded.tsv"]
    paths = [made / name for name in ("model", "scores.tsv", *tables)] + [*made.glob("model/*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
