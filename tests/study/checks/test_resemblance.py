"""Synthetic sites that share one pattern of connections, and ways of spoiling one of them."""

import numpy as np
import pytest

from feddose import check_study
from feddose.connectivity.site_check import unlike_consortium
from feddose.connectivity.summary import summarise
from feddose.study.checks.resemblance import RunningMean, compare, difference, sample
from feddose.study.checks.screen import screen
from feddose.study.load import load_study
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings

REGIONS, PEOPLE = 40, 8
LOADINGS = np.random.default_rng(0).standard_normal((12, REGIONS)) / np.sqrt(12)


def brain(seed):
    rng = np.random.default_rng(seed + 1)
    shared = rng.standard_normal((120, 12)) @ LOADINGS + 0.7 * rng.standard_normal((120, 1))
    return shared + 0.7 * rng.standard_normal(shared.shape)


FAULTS = {
    "correlates with theirs at only": lambda x: x[:, np.random.default_rng(0).permutation(REGIONS)],
    "shifted back by one": lambda x: np.roll(x, 1, axis=1),
    "swapped in halves": lambda x: np.roll(x, REGIONS // 2, axis=1),
    "connect as other regions do": lambda x: np.c_[x[:, :32], np.roll(x[:, 32:], 1, axis=1)],
    "20 of 40 regions are empty": lambda x: x * (np.arange(REGIONS) < 20),
    "it seems to have had the global signal removed": lambda x: x - x.mean(axis=1, keepdims=True),
}


def scans(site, spoil=np.asarray, count=PEOPLE):
    return [scan_from_array(spoil(brain(100 * site + n)), tr=2) for n in range(count)]


def compared(*sites, networks=()):
    means, names, samples = {}, [], []
    for name, site_scans in zip("ABCD", sites, strict=False):
        for matrix in (scan.correlations(np.float32) for scan in site_scans):
            means.setdefault(name, RunningMean.of_nothing(REGIONS)).add(matrix)
            names.append(name)
            samples.append(sample(matrix))
    return compare(means, names, samples, networks)


def mean_edges(site_scans):
    edges = np.array([each.channels[0] for each in summarise(site_scans, ConnectivitySettings())])
    return edges.sum(axis=0) / np.count_nonzero(edges, axis=0).clip(1)


def test_correlations_are_pearsons():
    np.testing.assert_allclose(scans(0)[0].correlations(), np.corrcoef(brain(0).T), atol=1e-5)


@pytest.mark.parametrize("words", FAULTS)
def test_the_spoilt_site_alone_is_named_even_if_it_is_the_largest(words):
    result = compared(scans(0), scans(1, FAULTS[words], 3 * PEOPLE), scans(2))
    assert (list(result.odd_sites), result.odd_scans) == (["B"], {})
    assert words in result.odd_sites["B"]


def test_of_two_sites_that_differ_both_are_named():
    assert list(compared(scans(0), scans(1, FAULTS["swapped in halves"])).odd_sites) == ["A", "B"]


def test_networks_show_which_of_two_sites_is_out_of_order_or_that_all_are():
    networks = list("abcd" * 10)

    def joined(x):
        return x + np.tile(np.random.default_rng(int(abs(x[0, 0]) * 1e6)).normal(size=(120, 4)), 10)

    def shuffled(x):
        return FAULTS["correlates with theirs at only"](joined(x))

    result = compared(scans(0, shuffled), scans(1, joined), networks=networks)
    assert (list(result.odd_sites), result.ignores_networks) == (["A"], False)
    assert compared(scans(0, shuffled), networks=networks).ignores_networks
    sites = [scans(0, shuffled), scans(1, joined)]
    everyone = mean_edges(sites[0] + sites[1])
    said = [unlike_consortium(mean_edges(s), everyone, PEOPLE, 2 * PEOPLE, networks) for s in sites]
    assert said[0] and not said[1]


def test_sites_that_all_removed_the_global_signal_are_alike_whatever_is_left_of_it():
    sites = [
        scans(site, FAULTS["it seems to have had the global signal removed"]) for site in (0, 1)
    ]
    one, other = (np.mean([scan.correlations() for scan in site], axis=0) for site in sites)
    # Mean correlations of -0.025 and +0.015, and then of -0.025 and +0.2.
    assert difference(one + 0.04, other, PEOPLE) is None
    assert "global signal" in difference(one + 0.225, other, PEOPLE)


def test_sound_sites_and_sites_without_any_pattern_are_not_named():
    rng = np.random.default_rng(0)
    for spoil in np.asarray, lambda x: rng.standard_normal(x.shape):
        result = compared(*(scans(site, spoil) for site in range(3)))
        assert not result.odd_sites and not result.odd_scans


@pytest.mark.parametrize("words", list(FAULTS)[:3])
def test_a_single_spoilt_scan_is_named(words):
    result = compared(scans(0), scans(1) + scans(2, FAULTS[words], 1))
    assert (result.odd_sites, list(result.odd_scans)) == ({}, [2 * PEOPLE])


@pytest.mark.parametrize("words", FAULTS)
def test_a_site_finds_its_own_fault_from_the_consortiums_mean(words):
    sites = [scans(0, FAULTS[words]), scans(1), scans(2), scans(3)]
    everyone = mean_edges([scan for site in sites for scan in site])
    said = [unlike_consortium(mean_edges(site), everyone, PEOPLE, 4 * PEOPLE) for site in sites]
    assert words in said[0][0] and not any(said[1:])
    assert not unlike_consortium(everyone, everyone, PEOPLE, PEOPLE)


def test_screening_warns_of_all_that_check_does_and_drops_nobody(lab):
    rows = [row | {"site": "ABC"[n // 8]} for n, row in enumerate(lab.rows(24))]
    for n, row in enumerate(rows):
        row["mean_fd"] = 0.1 + 0.2 * (row["diagnosis"] == "ASD") + n / 1000
        spoil = FAULTS["shifted back by one"] if n == 1 or row["site"] == "C" else np.asarray
        lab.write(row["timeseries"], spoil(brain(n)))
    study = lab.study(rows, ids=range(1, REGIONS + 1))
    check, screening = check_study(study), screen(load_study(study), lambda scan: None, jobs=2)
    assert (check.unlike_sites, check.unlike_scans, len(screening.scans)) == (["C"], ["p1"], 24)
    assert list(screening.warnings) == check.warnings
    for words in "site 'C' is unlike", "1 scan is unlike the others': 'p1'", "with motion":
        assert words in "\n".join(check.warnings)
