"""What analyses derive from a scan, and keep in the cache."""

from dataclasses import replace

import numpy as np
import pytest

import feddose
from feddose.cohort.holding import read_cohort
from feddose.connectivity.dynamics import drift_and_fluctuation
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.study.load import load_study


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDDOSE_CACHE", str(tmp_path / "cache"))
    study = feddose.simulate(tmp_path / "s", sites=1, people_per_site=4, regions=12, volumes=90)
    first = min((tmp_path / "s/series").iterdir())
    np.save(first, np.load(first)[:60])
    return read_cohort(load_study(study), jobs=1, kept={"correlations", "series"})


@pytest.fixture
def measured(monkeypatch):
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return drift_and_fluctuation(*arguments)

    monkeypatch.setattr("feddose.stats.families.network_pairs.drift_and_fluctuation", counted)
    return calls


def table(cohort, networks=(0, 1) * 6):
    (site,) = replace(cohort).sites()
    pairs = NetworkPairs(measure="correlation", comparable=True, networks=networks, dynamic=True)
    return pairs.table(site, None)


def test_a_scans_changes_are_measured_once_for_its_networks(cohort, measured):
    assert np.array_equal(table(cohort), table(cohort)) and len(measured) == 4
    table(cohort, (0,) * 6 + (1,) * 6)
    assert len(measured) == 8


def test_they_are_measured_again_when_the_shortest_scan_leaves(cohort, measured):
    with_it = table(cohort)
    without = table(replace(cohort, people=cohort.people.take(slice(1, None))))
    assert [length for *_, length in measured] == [60] * 4 + [90] * 3
    assert not np.allclose(without[:, 3:], with_it[1:, 3:])


def test_a_cache_without_room_changes_no_value(cohort, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("feddose.connectivity.cache.write_fields", full)
        uncached = table(cohort)
    assert np.array_equal(uncached, table(cohort))


def test_a_scans_list_of_files_holds_all_that_was_derived_from_it(cohort, tmp_path):
    table(cohort)
    listed = {file for each in cohort.people.members for file in each.features.files}
    written = set((tmp_path / "cache/features").glob("*.changes"))
    assert len(written) == 4 and written < listed
