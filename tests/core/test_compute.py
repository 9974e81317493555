"""How many cores a command takes when it is not told."""

import pytest

from feddose.core import compute


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}, 4),
        ({"NSLOTS": "2"}, 2),
        ({"NCPUS": "128"}, 64),
        ({"SLURM_CPUS_PER_TASK": "", "NSLOTS": "0"}, 64),
    ],
)
def test_no_more_cores_are_used_than_the_scheduler_gave(monkeypatch, variables, expected):
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    monkeypatch.setattr("os.environ", variables)
    assert compute.job_count(None) == expected
    assert compute.job_count(100) == 100
