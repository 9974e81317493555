"""Joined runs and scrubbed volumes, in synthetic files."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from feddose import window_logs
from feddose.connectivity.cache import FeatureCache
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import summarise
from feddose.core.errors import InputError
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings

RUN = np.repeat([1, 2], [47, 53])
NAMES = [f"area{n}x" for n in range(1, 7)]
FD = "framewise_displacement"


def conn(lab, x):
    data = np.empty((1, 6), dtype=object)
    data[0] = list(x.T[:, :, None])
    names = np.array([NAMES], dtype=object)
    savemat(lab.folder / "a.mat", {"data": data, "names": names, "data_sessions": RUN[:, None]})
    return "a.mat"


def mask(lab, x):
    lab.table([{"outlier": 0, "run": run} for run in RUN], "sub-1_task-rest_outliers.tsv")
    return lab.write("sub-1_task-rest_timeseries.tsv", x)


def xcp_d(lab, x):
    for run in 1, 2:
        lab.table([{FD: 0}] * (run == RUN).sum(), f"sub-1_task-rest_run-{run}_outliers.tsv")
    return lab.write("sub-1_task-rest_seg-a_stat-mean_timeseries.tsv", x)


def afni(lab, x):
    counts = [*range(47), *range(53)]
    rows = zip(RUN, counts, lab.text(x).splitlines(), strict=True)
    return lab.write("a.1D", "".join(f"run{r}.nii\t{t}[?]\t{row}\n" for r, t, row in rows))


def run_column(lab, x):
    return lab.write("a.csv", pd.DataFrame(x, columns=NAMES).assign(run=RUN).to_csv(index=False))


def concatenated(lab, x):
    return lab.write("a.csv", pd.concat([pd.DataFrame(x[:47]), pd.DataFrame(x[47:])]).to_csv())


@pytest.mark.parametrize("save", [conn, mask, xcp_d, afni, run_column, concatenated])
def test_no_window_crosses_a_seam(lab, save):
    values = lab.series(volumes=100) + 50 * RUN[:, None]
    scan = lab.scan(save(lab, values))
    assert (scan.seams, scan.series.shape) == ((47,), (100, 6))
    apart = np.concatenate([window_logs(values[run == RUN], tr=2) for run in (1, 2)])
    whole, mean, *_ = edges_of(6).unpack(summarise([scan], ConnectivitySettings())[0].channels)
    np.testing.assert_allclose(mean, apart.mean(axis=0), atol=1e-4)
    assert whole[np.triu_indices(6, 1)].mean() < 0.1, "a change of level is no connectivity"


def test_runs_that_are_each_shorter_than_a_window_are_left_out(lab):
    with pytest.raises(InputError, match="in 2 runs, too few for a window of 120 s"):
        lab.scan(conn(lab, lab.series(volumes=100)), "connectivity.window = 120")


def test_seams_change_the_cache_key(lab, tmp_path):
    scan = scan_from_array(lab.series(volumes=100), tr=2)
    cache = FeatureCache(ConnectivitySettings(), folder=tmp_path / "cache")
    assert cache.add(scan).path != cache.add(replace(scan, seams=(47,))).path


def test_unmarked_runs_are_parted_where_their_level_jumps(lab):
    runs = np.repeat([0, 2, 1], [47, 60, 43])
    values = lab.series(volumes=150)
    values[50] = np.nan
    scan = lab.scan(lab.write("a.tsv", values + 50 * runs[:, None]))
    assert scan.seams == (47, 107) and "runs were joined" in scan.notes[0]
    np.testing.assert_allclose(scan.series, scan_from_array(values, tr=2, seams=[47, 107]).series)
    spike = lab.series(volumes=150) + 50 * (np.arange(150) == 70)[:, None]
    assert lab.scan(lab.write("a.tsv", spike)).seams == ()


def test_a_sidecars_runs_without_a_seam_are_a_warning(lab):
    sources = [f"bids::sub-1_run-{run}_timeseries.tsv" for run in (1, 2)]
    lab.write("b.json", json.dumps({"Sources": sources}))
    assert "joins several runs" in lab.scan(lab.write("b.tsv", lab.series())).notes[0]


def test_volumes_scrubbed_without_a_mask_are_a_warning(lab):
    file = lab.write("sub-1_seg-a_desc-denoiseScrubbing_timeseries.tsv", lab.series())
    lab.write("mask.txt", "0\n" * 30 + "1\n" * 12 + "0\n" * 30)
    for count, columns, warned in (
        (12, {}, True),
        (0, {}, False),
        (12, {"outliers": "mask.txt"}, False),
    ):
        fields = {"NumberOfVolumesDiscardedByMotionScrubbing": count}
        lab.write("sub-1_desc-denoiseScrubbing_timeseries.json", json.dumps(fields))
        lab.scan(file, **columns)
        assert any("not evenly spaced" in text for text in lab.screen().warnings) == warned


@pytest.mark.parametrize("step", [1, 0.72])
def test_a_clock_that_skips_puts_the_censored_volumes_back(lab, step):
    thinned = pd.DataFrame(lab.series(), np.arange(60) * step).iloc[np.r_[:7, 9:30, 31:60]]
    scan = lab.scan(lab.write("a.csv", thinned.to_csv()))
    assert (np.flatnonzero(~scan.kept_volumes).tolist(), scan.notes) == ([7, 8, 30], ())
    np.testing.assert_array_equal(scan.series, lab.series() * scan.kept_volumes[:, None])


def test_xcp_ds_hashed_companions_are_those_of_the_scans_own_hash(lab):
    for digest, fd, flagged in ("aa+11", 0.25, 3), ("bb+22", 0.75, 9):
        motion = {f"trans_x_hash-{digest}": 0.01, f"{FD}_hash-{digest}": fd}
        lab.table([motion] * 60, f"sub-1_hash-{digest}_motion.tsv")
        flags = [{f"{FD}_hash-{digest}": int(at == flagged)} for at in range(60)]
        lab.table(flags, f"sub-1_hash-{digest}_outliers.tsv")
    scan = lab.scan(lab.write("sub-1_hash-bb+22_stat-mean_timeseries.tsv", lab.series()))
    assert np.flatnonzero(~scan.kept_volumes).tolist() == [9]
    assert lab.screen().scans[0].participant.mean_fd == 0.75
    assert lab.scan(lab.write("sub-1_hash-cc+33_timeseries.tsv", lab.series())).kept_volumes.all()


def test_xcp_d_joins_by_the_runs_number_and_then_by_direction(lab):
    lengths = {"dir-AP_run-2": 31, "dir-PA_run-2": 33, "dir-AP_run-10": 35, "dir-PA_run-10": 37}
    for run, length in lengths.items():
        lab.table([{FD: 0}] * length, f"sub-1_task-rest_{run}_outliers.tsv")
    file = lab.write("sub-1_task-rest_seg-a_stat-mean_timeseries.tsv", lab.series(volumes=136))
    assert lab.scan(file).seams == (31, 64, 99)
