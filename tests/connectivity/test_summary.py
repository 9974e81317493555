import numpy as np
import pytest
import torch
from pyriemann.geometry.base import logm
from scipy.fft import dct

from feddose import window_logs
from feddose.connectivity import cache as cache_module
from feddose.connectivity.cache import FeatureCache
from feddose.connectivity.edges import Backend, edges_of, torch_backend
from feddose.connectivity.logarithm import log_factors
from feddose.connectivity.summary import MeanOfRuns, cosine_basis, summarise
from feddose.core.errors import InputError
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings

SETTINGS = ConnectivitySettings()


def scan(volumes=100, regions=70, tr=2.0, seed=0, empty=()):
    series = np.random.default_rng(seed).standard_normal((volumes, regions))
    series[:, list(empty)] = 0
    return scan_from_array(series, tr=tr)


def read(features):
    return features.read(4)


@pytest.mark.parametrize("regions", [12, 70])
def test_a_summary_is_the_cosine_transform_of_the_window_logs(regions):
    made = scan(regions=regions, empty=[5])
    logs = window_logs(made.series, tr=2) * np.outer(*[made.present_regions] * 2)
    cosines = dct(logs.astype(float), axis=0, norm="ortho") / np.sqrt(len(logs))
    (summary,) = summarise([made], SETTINGS)
    np.testing.assert_allclose(
        edges_of(regions).unpack(summary.channels[1:]), cosines[:3], atol=1e-5
    )
    assert summary.residual == pytest.approx(np.square(cosines[3:]).sum(), rel=1e-3)


def test_the_first_channel_is_the_whole_scans_logarithm():
    made = scan()
    expected = logm(0.5 * np.corrcoef(made.series.T) + 0.5 * np.eye(70))
    whole = summarise([made], SETTINGS)[0].channels[0]
    np.testing.assert_allclose(edges_of(70).unpack(whole), expected, atol=1e-5)


def test_the_basis_stays_orthonormal_after_censoring_and_on_short_scans():
    basis = cosine_basis(np.array([0, 1, 5, 6, 9]), 10, 3)
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(basis[:, 0], 5**-0.5)
    short = cosine_basis(np.arange(2), 2, 4)
    np.testing.assert_allclose(short.T @ short, np.diag([1, 1, 0, 0]), atol=1e-12)


@pytest.mark.parametrize("backend", [torch_backend("cpu"), Backend(torch, "cpu", 2**15)])
def test_the_tensor_path_batches_across_scans_to_the_same_result(backend):
    scans = [scan(100, seed=1), scan(120, tr=1.5, seed=2), scan(100, seed=3, empty=[0]), scan(64)]
    for together, one in zip(summarise(scans, SETTINGS, backend), scans, strict=True):
        (alone,) = summarise([one], SETTINGS)
        np.testing.assert_allclose(together.channels, alone.channels, atol=1e-5)
        assert together.residual == pytest.approx(alone.residual, rel=1e-3)


def test_the_kernel_keeps_everything_on_its_device():
    # The meta device holds no numbers, so any trip through the host would raise.
    made = scan()
    (part,) = log_factors(
        made.series, made.kept_volumes, np.arange(9), 30, 0.1, torch_backend("meta")
    )
    assert part.right.is_meta
    assert part.right.shape == (9, 30, 70)


def test_runs_are_averaged_in_the_regions_that_all_have():
    first, second = summarise([scan(seed=1), scan(seed=2, empty=[3])], SETTINGS)
    shared = edges_of(70).among(second.present_regions)
    expected = (first.channels + second.channels) / 2 * shared
    np.testing.assert_allclose(read(MeanOfRuns((first, second)))[0], expected, atol=1e-6)


def test_the_cache_is_keyed_by_content_and_settings(tmp_path, monkeypatch):
    cache = FeatureCache(SETTINGS, folder=tmp_path)
    entry = cache.add(scan())
    np.testing.assert_array_equal(read(entry)[0], summarise([scan()], SETTINGS)[0].channels)
    others = [cache.add(scan(seed=1)), cache.add(scan(tr=1.5))]
    others.append(FeatureCache(ConnectivitySettings(window=50), folder=tmp_path).add(scan()))
    assert len({entry.path, *(other.path for other in others)}) == 4
    monkeypatch.setattr(cache_module, "summarise", None)
    assert cache.add(scan()).path == entry.path


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole, other: whole[:100],
        lambda whole, other: whole[:99] + bytes([whole[99] ^ 1]) + whole[100:],
        lambda whole, other: other,
        lambda whole, other: whole[:-4],
    ],
    ids=["cut off", "one bit", "another scan's", "no checksum"],
)
def test_a_damaged_entry_is_computed_again(tmp_path, caplog, damage):
    cache = FeatureCache(SETTINGS, folder=tmp_path)
    path = cache.add(scan()).path
    whole = path.read_bytes()
    path.write_bytes(damage(whole, cache.add(scan(seed=1)).path.read_bytes()))
    assert cache.add(scan()).path.read_bytes() == whole
    assert "damaged" in caplog.text


def test_the_cache_is_its_owners_alone(tmp_path):
    tmp_path.chmod(0o755)
    for folder in tmp_path, tmp_path / "new":
        path = FeatureCache(SETTINGS, folder=folder).add(scan()).path
        assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_cache_that_cannot_be_written_names_the_cure(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="FEDDOSE_CACHE"):
        FeatureCache(SETTINGS, folder=tmp_path / "file" / "features").add(scan())


def test_a_device_cache_writes_its_queue_on_flush(tmp_path):
    cache = FeatureCache(SETTINGS, device="cpu:0", folder=tmp_path)
    entry = cache.add(scan())
    assert not entry.path.exists()
    cache.flush()
    np.testing.assert_allclose(read(entry)[0], summarise([scan()], SETTINGS)[0].channels, atol=1e-5)
