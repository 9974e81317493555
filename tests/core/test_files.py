import errno
import os
from pathlib import Path

import pytest

from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import (
    claiming,
    format_table,
    new_folder,
    read_checked,
    require_free,
    write_atomically,
    write_checked,
)


@pytest.fixture
def synced(monkeypatch):
    """Each inode that was synced, and each rename, in order."""
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(os.fstat(descriptor).st_ino))
    for name in ("replace", "rename"):
        moving = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *ends, go=moving: (seen.append("moved"), go(*ends)))
    return seen


def test_a_file_is_on_disk_before_its_rename_and_its_name_after(tmp_path, synced):
    write_atomically(tmp_path / "file", "text")
    assert synced == [(tmp_path / "file").stat().st_ino, "moved", tmp_path.stat().st_ino]


def test_writing_a_file_makes_no_folder_that_a_readers_walk_could_lose(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.extend(map(Path.is_dir, tmp_path.iterdir())))
    write_atomically(tmp_path / "file", "text")
    assert seen == [False, False]


def test_all_of_a_new_folder_is_on_disk_before_its_rename(tmp_path, synced):
    with new_folder(tmp_path / "out") as staging:
        (staging / "file").write_text("text")
    moved = synced.index("moved")
    assert (tmp_path / "out" / "file").stat().st_ino in synced[:moved]
    assert tmp_path.stat().st_ino in synced[moved:]


def test_a_checked_file_is_private_and_refused_when_changed_or_gone(tmp_path):
    write_checked(path := tmp_path / "file", b"secret")
    assert (read_checked(path), path.stat().st_mode & 0o077) == (b"secret", 0)
    path.write_bytes(path.read_bytes()[:-1])
    for each in (path, tmp_path / "gone"):
        with pytest.raises(DamagedFileError):
            read_checked(each)


def test_an_empty_mount_point_is_filled_without_a_move_across_it(tmp_path, monkeypatch):
    def rename(source, target, shipped=Path.rename):
        if source.is_relative_to(out) != target.is_relative_to(out):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return shipped(source, target)

    (out := tmp_path / "disk").joinpath("lost+found").mkdir(parents=True)
    monkeypatch.setattr(Path, "rename", rename)
    with new_folder(out) as staging:
        write_atomically(staging / "file", "text")
    assert sorted(each.name for each in out.iterdir()) == ["file", "lost+found"]


def fill_disk(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)


def test_a_full_disk_is_found_before_the_work_or_named_after_it(tmp_path, monkeypatch):
    def work():
        with new_folder(tmp_path / "out") as staging:
            fill_disk(monkeypatch)
            write_atomically(staging / "file", "text")

    with pytest.raises(OSError, match=r"out.file cannot be written: No space.* Make room"):
        work()
    with pytest.raises(OSError, match="out cannot be written: No space"):
        require_free(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_writer_left_goes_and_a_living_ones_stays(tmp_path, run_python):
    killed = "import os, sys, pathlib, feddose.core.files as f\n"
    killed += "with f.new_folder(pathlib.Path(sys.argv[1])) as s: (s / 'half').touch(); os._exit(9)"
    assert run_python("-c", killed, tmp_path / "out").returncode == 9
    assert len(list(tmp_path.rglob("half"))) == 1
    with new_folder(tmp_path / "other") as living, new_folder(tmp_path / "out"):
        assert living.is_dir() and not list(tmp_path.rglob("half"))
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["other", "out"]


def test_missing_parents_are_made_only_for_work_that_succeeds(tmp_path):
    with pytest.raises(ZeroDivisionError), new_folder(tmp_path / "a" / "out"):
        1 / 0  # noqa: B018
    assert not list(tmp_path.iterdir())
    with new_folder(tmp_path / "a" / "out"), new_folder(tmp_path / "b" / "out") as staging:
        (staging / "file").touch()
    assert (tmp_path / "b" / "out" / "file").exists() and (tmp_path / "a" / "out").is_dir()


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "empty folder"])
def test_a_destination_is_held_from_the_start_of_the_work(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with claiming(out):
        with pytest.raises(InputError, match="Another command is writing"), claiming(out):
            pass
        with claiming(tmp_path / "other"), new_folder(out) as staging:
            (staging / "result").touch()
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["out", "result"]


def test_a_formula_gains_an_apostrophe_and_a_signed_number_none():
    written = format_table(["-1", "-0.5", "+2", "-1+A1", "-", "=1"], ())
    assert written.split() == ["-1", "-0.5", "+2", "'-1+A1", "'-", "'=1"]
