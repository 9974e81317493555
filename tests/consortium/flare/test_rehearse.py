"""``rehearse`` as a user runs it, with real FLARE processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

pytest.importorskip("nvflare")

import psutil
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.stats import chisquare
from typer.testing import CliRunner

from feddose import train
from feddose.cli import make_app
from feddose.consortium import rehearsal
from feddose.study.simulate import simulate

PATIENCE = 400


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return simulate(
        tmp_path_factory.mktemp("three") / "study", sites=3, people_per_site=20, regions=24
    )


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def rehearse(study, folder, *options, interrupt=None):
    """Returns the exit status, the output and every process that the command started."""
    (scratch := folder / "scratch").mkdir()
    words = ["consortium", "rehearse", study, "--exact", "--out", folder / "model", *options]
    seen, deadline = set(), time.monotonic() + PATIENCE
    with (folder / "output").open("w") as output:
        command = psutil.Popen(
            [sys.executable, "-m", "feddose", *words],
            env=os.environ | {"TMPDIR": str(scratch)},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A test runner in the background ignores SIGINT, and its children would too.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        while command.poll() is None or any(map(is_alive, seen)):
            assert time.monotonic() < deadline, "a process outlived the rehearsal, or it hung"
            with suppress(psutil.NoSuchProcess):
                seen.update(command.children(recursive=True))
            if interrupt and any(scratch.glob("*/site-*/studies/*/runs/*")):
                seen.update(command.children(recursive=True))
                os.killpg(command.pid, interrupt)
                interrupt = None
            time.sleep(0.2)
    finally:
        for process in filter(is_alive, [command, *seen]):
            process.kill()
    return command.returncode, (folder / "output").read_text(), seen


@pytest.fixture(scope="module")
def rehearsed(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsed")
    status, output, seen = rehearse(study, folder, "--seed", "3", "--transcript", folder / "seen")
    assert status == 0, output
    assert "The run was sealed." in output
    assert len(seen) >= 8
    assert not any((folder / "scratch").glob("feddose-*"))
    return folder


def test_a_sealed_rehearsal_gives_the_bits_that_train_gives(rehearsed, study, tmp_path):
    models = rehearsed / "model", train(study, tmp_path / "trained", exact=True, seed=3)
    first, second = ((model / "weights.safetensors").read_bytes() for model in models)
    assert first == second


def test_every_array_that_the_lead_gets_is_noise_and_so_is_the_difference_of_two(rehearsed):
    files = sorted((rehearsed / "seen").glob("site0[123]/[0-9][0-9][0-9][0-9].safetensors"))
    arrays = [array.ravel() for path in files for array in load_file(path).values()]
    assert {array.dtype.name for array in arrays} == {"uint32", "uint64"}
    # A mask used twice, or not at all, would repeat a word or leave one small.
    wide = np.concatenate([array for array in arrays if array.dtype == np.uint64])
    assert len(np.unique(wide)) == len(wide)
    assert np.abs(wide.view(np.int64)).min() > 2**30
    long = [array[:256] for array in arrays if array.size >= 256]
    differences = [a - b for a, b in combinations(long, 2) if a.dtype == b.dtype]
    tops = np.array([each >> (8 * each.itemsize - 3) for each in (*long, *differences)], int)
    tests = chisquare((tops[..., None] == np.arange(8)).sum(axis=1), axis=1)
    assert len(long) > 60
    assert tests.pvalue.min() > 1e-6 / len(tops)


def test_a_few_numbers_of_a_site_travel_in_the_open(rehearsed):
    def numbers(value):
        items = value.values() if isinstance(value, dict) else value
        return (
            sum(map(numbers, items))
            if isinstance(value, dict | list)
            else type(value) in (int, float)
        )

    count = 0
    for path in (rehearsed / "seen" / "site01").iterdir():
        with safe_open(path, "np") as file:
            count += numbers(json.loads(file.metadata()["open"]))
    assert 0 < count < 12


@pytest.mark.long
def test_ctrl_c_leaves_no_process_no_key_and_no_model(tmp_path):
    study = simulate(tmp_path / "study", sites=2, people_per_site=20, regions=12)
    options = "--set", "training.rounds=1000"
    status, output, seen = rehearse(study, tmp_path, *options, interrupt=signal.SIGINT)
    assert status == 130, output
    assert "Traceback" not in output
    assert len(seen) >= 6
    assert not any((tmp_path / "scratch").glob("feddose-*"))
    assert not (tmp_path / "model").exists()


@pytest.mark.long
def test_a_private_rehearsal_gives_its_cost_and_forecast_before_any_site_approves(
    study, tmp_path, monkeypatch
):
    monkeypatch.setattr(rehearsal, "grant", None)
    words = ["consortium", "rehearse", str(study), "--epsilon", "3", "--out", str(tmp_path / "m")]
    printed = " ".join(CliRunner().invoke(make_app(), words).output.split())
    assert "The whole plan: epsilon 3." in printed
    assert "the 60 people that the plan expects: train: " in printed
