"""The logarithm that is tested does not depend on how long a person's own scan is."""

import numpy as np
import pytest
from scipy.linalg import logm
from scipy.signal import lfilter

from feddose.cohort.holding import SiteData, atlas_of
from feddose.cohort.lengths import at_equal_lengths
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import FeatureCache
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import summarise
from feddose.study.records import Participant, UsableScan
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import Settings

REGIONS = 60
SETTINGS = Settings.model_validate({"connectivity": {"step": 60.0, "cosines": 1}})


def site_of(series, vendors=None, keep=lambda scan: summarise([scan], SETTINGS.connectivity)[0]):
    scans = []
    for at, values in enumerate(series):
        person = Participant(f"{at:03d}", "site", 0, scanner_vendor=vendors and vendors[at])
        scans.append(UsableScan(person, 2.0, f"{at}", keep(scan_from_array(values, tr=2))))
    agreement = Agreement(settings=SETTINGS, atlas=atlas_of("A" * REGIONS))
    return SiteData("site", People.from_scans(scans), agreement)


def drawn(rng, volumes, smoothness=0.0):
    noise = lfilter([1], [1, -smoothness], rng.normal(size=(volumes + 20, REGIONS + 6)), axis=0)
    return (noise[:, :REGIONS] + noise[:, REGIONS:].repeat(10, axis=1))[20:]


@pytest.mark.parametrize("loss", ["shorter", "censored at random"])
def test_a_group_with_fewer_volumes_has_the_same_mean(loss):
    rng = np.random.default_rng(0)
    series = [drawn(rng, 160, 0.6) for _ in range(120)]
    series += [values.copy() for values in series]
    for values in series[120:]:
        values[np.arange(160) >= 70 if loss == "shorter" else rng.random(160) < 0.45] = 0
    site, edges = site_of(series), edges_of(REGIONS)
    within = (edges.rows // 10 == edges.columns // 10) & (edges.rows != edges.columns)

    def effect(people):
        long, short = np.split(people.read(1)[0][:, 0, within].mean(axis=1), 2)
        return long.mean() - short.mean()

    assert abs(effect(at_equal_lengths(site))) < effect(site.people) / 3


def test_a_longer_scan_is_the_mean_of_its_stretches_on_its_own_scanner_alone(tmp_path):
    rng = np.random.default_rng(0)
    series = [drawn(rng, volumes) for volumes in (80, 160, 160, 160)]
    cache = FeatureCache(SETTINGS.connectivity, folder=tmp_path, kept={"logarithms", "series"})
    site = site_of(series, ["GE", "GE", "Philips", "Philips"], cache.add)
    plain, equal = (people.read(2)[0] for people in (site.people, at_equal_lengths(site)))
    halves = [logm((np.corrcoef(half.T) + np.eye(REGIONS)) / 2) for half in np.split(series[1], 2)]
    np.testing.assert_allclose(equal[1, 0], edges_of(REGIONS).pack(np.mean(halves, 0)), atol=1e-4)
    np.testing.assert_array_equal(equal[[0, 2, 3]], plain[[0, 2, 3]])
    np.testing.assert_array_equal(equal[:, 1], plain[:, 1])
