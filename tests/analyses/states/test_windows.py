"""One scan's windows and surrogate, and a person's stays."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from feddose.analyses.states import windows as at_site
from feddose.analyses.states.surrogates import surrogate
from feddose.analyses.states.windows import describe_windows
from feddose.cohort.holding import SiteData, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import FeatureCache, derived_of_series
from feddose.study.records import Participant, UsableScan
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings, Settings

SETTINGS = ConnectivitySettings()


def noise(volumes, regions=4, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((volumes, regions)) + rng.standard_normal((volumes, 1))


def cached(scan, folder):
    return FeatureCache(SETTINGS, folder=folder, kept={"series"}).add(scan)


def test_a_window_is_its_mean_fisher_z_over_the_volumes_and_regions_that_it_has(tmp_path):
    networks, series = np.array([2, 0, 1, 0, 2, 2, 3, 0, 1]), 1e4 + noise(120, 9)
    series[:, 2], series[[3, 50, 51]] = 7, 0
    (scan,) = cached(scan_from_array(series, tr=2), tmp_path).series()
    found = describe_windows(scan, SETTINGS, tuple(networks), 0)["pairs"]
    assert len(found) == 19
    for at, own in enumerate(found):
        window = series[5 * at : 5 * at + 30]
        with np.errstate(all="ignore"):
            z = np.arctanh(np.corrcoef(window[window.any(axis=1)].T))
        np.fill_diagonal(z, np.nan)
        blocks = (
            z[np.ix_(networks == a, networks == b)]
            for a, b in zip(*np.triu_indices(4), strict=True)
        )
        expected = [np.nanmean(each) if np.isfinite(each).any() else np.nan for each in blocks]
        np.testing.assert_allclose(own, expected, atol=1e-5)


def test_a_large_network_of_copies_has_a_finite_fisher_z():
    scan = scan_from_array(noise(60, 1) * np.repeat([1, -1], 120), tr=2)
    found = describe_windows(scan, SETTINGS, (0,) * 120 + (1,) * 120, 0)["pairs"]
    np.testing.assert_allclose(found / [1, -1, 1], np.arctanh(1 - 1e-6), rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "volumes", "windows"),
    [({}, 59, 0), ({}, 60, 7), ({"step": 60}, 89, 0), ({"step": 60}, 90, 3)],
)
def test_a_scan_needs_three_windows_and_the_length_of_two(settings, volumes, windows):
    scan = scan_from_array(noise(volumes), tr=2)
    found = describe_windows(scan, ConnectivitySettings(**settings), (0, 0, 1, 1), 0)
    assert len(found.get("pairs", ())) == windows


def test_windows_do_not_follow_each_other_over_a_seam_or_a_censored_stretch():
    series = noise(240)
    series[150:180] = 0
    # Without overlap, the step over the seam is like any other.
    scan, settings = scan_from_array(series, tr=2, seams=[60]), ConnectivitySettings(step=60)
    follows = describe_windows(scan, settings, (0, 0, 1, 1), 0)["follows"]
    assert follows.tolist() == [False, True, False, True, True, False, True]


def test_dwell_time_is_exposure_over_exits_and_a_runs_last_window_is_neither(tmp_path):
    def run(name, volumes, tr):
        summary = cached(scan_from_array(noise(volumes, seed=volumes), tr=tr), tmp_path)
        return UsableScan(Participant(name, "A", 0), tr, name, summary)

    # Steps of 10 s at a TR of 2 s, and of 9 s at one of 3 s. The last scan is too short.
    people = People.from_scans([run("a", 60, 2), run("a", 61, 2), run("b", 41, 3), run("c", 40, 2)])
    agreement = Agreement(settings=Settings(), atlas=atlas_of("xxyy"))
    windows = at_site.SiteWindows(SiteData("A", people, agreement), (0, 0, 1, 1), 0)
    states = np.array([*map(int, "0001100" "0022222" "11111111")], np.uint8)  # fmt: skip
    found, nan = windows.time_in(states, 3), np.nan
    np.testing.assert_allclose(found["occupancy"], [[1 / 2, 1 / 7, 5 / 14], [0, 1, 0], [nan] * 3])
    np.testing.assert_allclose(found["exposure_seconds"], [[60, 20, 40], [0, 63, 0], [0] * 3])
    np.testing.assert_allclose(found["dwell_seconds"], [[30, 20, nan], [nan] * 3, [nan] * 3])
    assert found["stays"].tolist() == [[3, 1, 1], [0, 1, 0], [0] * 3]
    assert found["transitions"][0].tolist() == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    assert not found["transitions"][1:].any()


def test_a_step_is_exposure_only_between_windows_that_keep_three_quarters_of_their_volumes():
    series = noise(120)
    series[50:60] = 0
    exposure = describe_windows(scan_from_array(series, tr=2), SETTINGS, (0, 0, 1, 1), 0)[
        "exposure"
    ]
    # The windows from volumes 30 to 50 lack ten of their 30.
    assert exposure.tolist() == [10] * 5 + [0] * 6 + [10] * 7 + [0]


def test_a_surrogate_keeps_the_correlations_at_every_lag_and_no_volume():
    rng = np.random.default_rng(0)
    source = lfilter([1], [1, -0.7], rng.standard_normal(4003))
    series = np.column_stack([source[3:], source[:-3]]) + rng.standard_normal((4000, 2))
    made = surrogate(series, np.ones(4000, bool), (), rng)
    lagged = [
        np.corrcoef(np.hstack([x[lag : lag - 6] for lag in range(6)]).T) for x in (series, made)
    ]
    assert lagged[0][0, 7] > 0.5
    np.testing.assert_allclose(*lagged, atol=0.01)
    assert abs(np.corrcoef(series[:, 0], made[:, 0])[0, 1]) < 0.1


def test_smooth_stationary_noise_has_no_excess_though_it_is_censored(switching):
    """With zeros for the censored volumes, the mean is 0.2."""
    change, excess = switching.band_passed(0), []
    for seed in range(150):
        scan = scan_from_array(change(noise(250, 8, seed), 2), tr=2)
        excess.append(describe_windows(scan, SETTINGS, (0, 0, 1, 1, 2, 2, 3, 3), 0)["excess"])
    plain, without_spikes, unspiked, _ = np.mean(excess, axis=0)
    # What is left of that bias must not pass for states in a large study.
    assert abs(plain) < 0.08 and unspiked == without_spikes < 0


def test_cached_windows_are_used_only_while_they_are_whole_and_of_the_same_question(tmp_path):
    summary, calls = cached(scan_from_array(noise(80), tr=2), tmp_path), []

    def windows(context):
        def describe(scan):
            calls.append(context)
            return {"first": scan.series[0]}

        return derived_of_series(summary, "windows", context, describe)["first"].tolist()

    assert windows(1) == windows(1) == windows(2)
    (path := summary.path.with_suffix(".windows")).write_bytes(path.read_bytes()[:-1])
    assert windows(2) == windows(2)
    assert calls == [1, 2, 2]
    assert set(tmp_path.iterdir()) < set(summary.files)


def test_windows_give_the_same_sums_from_a_file_and_in_pieces(small, switching, monkeypatch):
    whole, _ = switching.find_states(small, states=3, permutations=1)
    monkeypatch.setattr(at_site, "_BYTES_IN_MEMORY", 9000)
    pieces, _ = switching.find_states(replace(small), states=3, permutations=1)
    np.testing.assert_allclose(pieces.saved.centroids, whole.saved.centroids, atol=1e-8)
