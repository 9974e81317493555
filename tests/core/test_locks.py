"""A file system without locks, played by a ``flock`` that fails as a cluster's does."""

import errno
import os

import pytest

from feddose.core import locks
from feddose.core.errors import InputError
from feddose.core.files import claiming, new_folder

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def no_flock(monkeypatch, request):
    def flock(descriptor, operation):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_RENEW_EVERY", 0.02)


def test_a_living_command_keeps_its_destination_and_leaves_nothing(tmp_path):
    with claiming(out := tmp_path / "out"):
        with pytest.raises(InputError, match="Another command is writing"), claiming(out):
            pass
        with new_folder(out) as staging:
            (staging / "result").touch()
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["out", "result"]


def test_what_a_killed_command_left_is_taken_over(tmp_path, monkeypatch):
    with new_folder(tmp_path / "trial") as staging:
        work = staging.parent
    (tmp_path / "trial").rmdir()
    (work / "staged-half").mkdir(parents=True)
    (work / "lock").write_bytes(b"of a process on another host")
    monkeypatch.setattr(locks, "_ABANDONED_AFTER", 0.05)
    with new_folder(tmp_path / "trial"):
        pass
    assert [path.name for path in tmp_path.rglob("*")] == ["trial"]


def test_a_command_that_was_taken_for_dead_writes_nothing(tmp_path):
    def work():
        with new_folder(tmp_path / "out") as staging:
            (staging / "result").touch()
            (staging.parent / "lock").write_bytes(b"of the command that took over")

    with pytest.raises(InputError, match="took over"):
        work()
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]
