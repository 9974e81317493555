"""What a command says of the scans that it left out, and how it ends when it is cut short."""

import errno
import os
import signal
import sys

import numpy as np
import pytest

import feddose
from feddose.cli import main
from feddose.core.workers import workers

QUICK = "--set", "training.rounds=1", "--set", "training.head_rounds=2", "--jobs", 1


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One of its scans is all zeros."""
    folder = tmp_path_factory.mktemp("endings") / "study"
    path = feddose.simulate(folder, sites=2, people_per_site=20, regions=12, volumes=60)
    np.save(min(folder.glob("series/*")), np.zeros((60, 12)))
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command, and return its status, its output, and its errors less the progress."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["feddose", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capsys.readouterr()
        return stop.value.code, output, [line for line in errors.splitlines() if "%" not in line]

    return run_command


def test_each_command_says_once_what_it_left_out(study, run, tmp_path):
    listing = {
        "export": [],
        "associate": ["--formula", "age", "--permutations", 20],
        "evaluate": ["--folds", 2, "--method", "static-pooled"],
    }
    for name, options in listing.items():
        output = run(name, study, *options, *QUICK, "--out", tmp_path / name)[1]
        assert output.count("Scans left out") == 1
        assert f"Scans left out: 1, listed in {tmp_path / name / 'excluded.tsv'}" in output
    trained = run("train", study, "--exact", *QUICK, "--out", tmp_path / "model")[1]
    adapted = run(
        "adapt", tmp_path / "model", study, "--prevalence", 0.5, "--out", tmp_path / "new"
    )
    for output in trained, adapted[1]:
        assert "Scans left out: 1, listed by feddose check" in output


def test_a_killed_worker_ends_in_one_line(study, run, tmp_path, monkeypatch):
    def killed(*_, **__):
        with workers(os._exit, 1) as pool:
            pool.submit([9]).result()

    monkeypatch.setattr("feddose.analyses.running.read_cohort", killed)
    status, _, (line,) = run("export", study, "--out", tmp_path / "out")
    assert status == 1 and line.startswith("Error: A worker process was killed")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
@pytest.mark.parametrize("has_locks", [True, False])
def test_sigterm_ends_in_one_line_and_the_job_goes_on(study, run, tmp_path, monkeypatch, has_locks):
    from feddose.analyses.evaluate.checkpoints import Checkpoints

    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def save(*given, shipped=Checkpoints.save):
        shipped(*given)
        saved.append(given[1].fit_key)
        if len(saved) == 1:
            signal.raise_signal(signal.SIGTERM)

    saved = []
    monkeypatch.setattr(Checkpoints, "save", save)
    if not has_locks:
        monkeypatch.setattr("fcntl.flock", flock)
    command = "evaluate", study, "--folds", 2, "--method", "static-pooled", *QUICK
    status, _, (line,) = run(*command, "--out", tmp_path / "out")
    assert status == 143 and line.startswith("Stopped by SIGTERM")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["feddose-checkpoints"]
    assert run(*command, "--out", tmp_path / "out")[0] == 0
    assert len(saved) == len(set(saved))
