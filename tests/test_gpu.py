"""What takes ``device`` gives on a GPU what it gives on the CPU. The studies are synthetic."""

import os

import numpy as np
import pandas as pd
import pytest
import torch

import feddose
from feddose.connectivity.edges import torch_backend
from feddose.connectivity.summary import summarise
from feddose.learning.catalogue import method_names
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")

SHORT = ["training.rounds=2", "baselines.rounds=2"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    return feddose.simulate(
        folder, sites=3, people_per_site=40, regions=24, volumes=120, effect=0.4
    )


@pytest.fixture
def on_both(tmp_path, monkeypatch):
    """The folders that a command writes on the CPU and on the GPU, each from an empty cache."""

    def run(command, *inputs, **options):
        for device in "cpu", "cuda":
            monkeypatch.setenv("FEDDOSE_CACHE", os.fspath(tmp_path / f"cache-{device}"))
            before = allocations()
            command(*inputs, tmp_path / device, device=device, jobs=2, **options)
            assert (allocations() - before > 100) == (device == "cuda")
        return tmp_path / "cpu", tmp_path / "cuda"

    return run


def allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def assert_same_tables(folders, name, tolerance):
    expected, actual = (pd.read_csv(folder / name, sep="\t") for folder in folders)
    pd.testing.assert_frame_equal(actual, expected, atol=tolerance, rtol=0)


def chances(model, study, device="cpu"):
    scores = feddose.predict(feddose.load_model(model, device=device), study, jobs=1).scores
    return [each.probability for each in scores]


@pytest.mark.parametrize("regions", [12, 70, 200])
def test_summaries_are_the_cpu_s(regions):
    rng, settings = np.random.default_rng(0), ConnectivitySettings()
    shapes = (100, 2), (120, 1.5), (64, 2), (400, 0.72)
    scans = [scan_from_array(rng.standard_normal((n, regions)), tr=tr) for n, tr in shapes]
    on_gpu = summarise(scans, settings, torch_backend("cuda"))
    for actual, expected in zip(on_gpu, summarise(scans, settings), strict=True):
        np.testing.assert_allclose(actual.channels, expected.channels, atol=2e-5)
        assert actual.residual == pytest.approx(expected.residual, rel=1e-3)


@pytest.mark.parametrize("method", method_names())
def test_every_method_predicts_as_on_the_cpu(study, on_both, method):
    folders = on_both(feddose.evaluate, study, methods=[method], folds=2, overrides=SHORT)
    assert_same_tables(folders, "predictions.tsv", 0.01)


@pytest.mark.parametrize("options", [{"outcome": "age"}, {"adjust_for": ["mean_fd"]}], ids=str)
def test_a_number_and_an_adjustment_predict_as_on_the_cpu(study, on_both, options):
    folders = on_both(feddose.evaluate, study, folds=2, overrides=SHORT, **options)
    assert_same_tables(folders, "predictions.tsv", 0.01)


@pytest.mark.parametrize("method", ["feddose", "fedavg"])
def test_a_model_from_either_device_scores_alike_on_both(study, on_both, method):
    here, there = on_both(feddose.train, study, exact=True, method=method, overrides=SHORT)
    expected = pytest.approx(chances(here, study), abs=0.01)
    assert chances(there, study) == expected
    assert chances(here, study, "cuda") == expected


def test_validate_gives_the_cpu_s_scores(study, on_both, tmp_path):
    feddose.train(study, tmp_path / "model", exact=True, method="fedavg", overrides=SHORT)
    assert_same_tables(
        on_both(feddose.validate, tmp_path / "model", study), "predictions.tsv", 1e-4
    )


def test_explain_finds_the_cpu_s_effects(study, on_both):
    assert_same_tables(on_both(feddose.explain, study, permutations=100), "network_pairs.tsv", 0.02)


def test_the_estimator_fits_as_on_the_cpu():
    rng = np.random.default_rng(0)
    scans, labels = rng.standard_normal((40, 80, 12)), np.arange(40) % 2
    scans[labels == 1, :, 0] += scans[labels == 1, :, 1]
    here, there = (
        feddose.FedDOSEClassifier(tr=2, device=device).fit(scans, labels).predict_proba(scans)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(there, here, atol=0.01)
