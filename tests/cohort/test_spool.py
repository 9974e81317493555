"""A spool changes the speed of a head's rounds, and nothing else."""

import errno
import tempfile
from dataclasses import replace

import numpy as np
import pytest

from feddose.cohort import holding as spool
from feddose.cohort.holding import Spool
from feddose.cohort.people import People


@pytest.fixture(scope="module")
def site(make_cohort, fit_model):
    cohort = make_cohort()
    return cohort.people, fit_model(cohort, "static-federated").setup


@pytest.fixture
def opened(monkeypatch):
    files, make = [], tempfile.TemporaryFile

    def recorded(**options):
        files.append(make(**options))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", recorded)
    return files


def joined(source, setup, mixing):
    return np.concatenate([values for _, values in source.mixtures(setup, np.float32(mixing))])


def test_a_fit_has_the_same_bits_and_leaves_no_file(make_cohort, fit_model, tmp_path, opened):
    cohort = make_cohort()
    plain, spooled = fit_model(cohort), fit_model(replace(cohort, cache=tmp_path))
    np.testing.assert_array_equal(spooled.edge_filter, plain.edge_filter)
    assert [file.closed for file in opened] == [True] * 3
    assert not any(tmp_path.iterdir())


def test_scans_are_read_again_only_for_another_question(site, tmp_path, monkeypatch):
    (people, setup), passes, form = site, [], People.mixtures
    shifted = setup.model_copy(update={"mean": setup.mean + 1})
    questions = [(setup, [[1, 2]]), (setup, [[1, 2]]), (setup, [[1, 3]]), (shifted, [[1, 3]])]
    expected, kept = [joined(people, *each) for each in questions], Spool(people, tmp_path)
    monkeypatch.setattr(People, "mixtures", lambda *given: passes.append(1) or form(*given))
    np.testing.assert_array_equal([joined(kept, *each) for each in questions], expected)
    assert len(passes) == 3


def test_a_full_disk_costs_only_time(site, tmp_path, monkeypatch):
    class Full(tempfile.SpooledTemporaryFile):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    (people, setup), file = site, Full()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: file)
    mixtures = joined(Spool(people, tmp_path), setup, [[1]])
    np.testing.assert_array_equal(mixtures, joined(people, setup, [[1]]))
    assert file.closed


def test_open_files_are_limited(site, tmp_path, monkeypatch, opened):
    monkeypatch.setattr(spool, "_MOST_OPEN", len(spool._open) + 1)
    people, setup = site
    spools = [Spool(people, tmp_path) for _ in range(2)]
    np.testing.assert_array_equal(*(joined(each, setup, [[1]]) for each in spools))
    assert len(opened) == 1
