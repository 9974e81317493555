"""Whole output folders of each pipeline, with synthetic values under the names its source gives.

Each writer puts a person's series where the pipeline does, and decoys in every other place.
"""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from feddose.core.errors import InputError
from feddose.study.init import init_study

N, PEOPLE = 12, (1, 2, 3)
NAMES = [f"area{n}x" for n in range(N)]


class Folder:
    def __init__(self, lab, person, with_series):
        self.lab, self.n, self.with_series = lab, person, with_series
        self.x, self.decoy = lab.series(person, regions=N), lab.series(99 + person, regions=N)

    def put(self, name, content="", *, series=False, **options):
        """``series`` marks a file that a lab with matrices alone does not have."""
        if series and not self.with_series:
            return
        file = self.lab.write(f"out/{name}", "")
        if name.endswith(".mat"):
            savemat(file, content)
        elif isinstance(content, np.ndarray | pd.DataFrame):
            options = {"sep": "\t", "index": False, "header": False} | options
            pd.DataFrame(content).to_csv(file, **options)
        else:
            self.lab.write(file, json.dumps(content) if isinstance(content, dict) else content)


def corr(values):
    return np.corrcoef(values.T)


def fisher(values, diagonal):
    z = np.arctanh(corr(values) - np.eye(values.shape[1]))
    np.fill_diagonal(z, diagonal)
    return z


def signals(f, folder, values):
    """What DPABI's y_ExtractROISignal saves."""
    name = f"Sub_{f.n:03d}"
    outputs = {"ROISignals": values, "ROICorrelation": corr(values)}
    for what, array in (outputs | {"ROICorrelation_FisherZ": fisher(values, np.inf)}).items():
        f.put(f"{folder}/{what}_{name}.mat", {what: array}, series=what == "ROISignals")
        f.put(f"{folder}/{what}_{name}.txt", array, series=what == "ROISignals")
    f.put(f"{folder}/ROI_OrderKey_{name}.tsv", "Order\tLabel in Mask\n1\t1\n2\t2\n")
    f.put(f"{folder}/ROI_CenterOfMass_{name}.mat", {"ROICenter": f.decoy[:N, :3]})


def dparsf(f):
    signals(f, "FunImgARCovs", 900 + f.decoy[:, :3])
    signals(f, "FunImgARglobalCovs", 900 + f.decoy[:, :4])
    signals(f, "Results/ROISignals_FunImgARCWF", f.x)
    for other in "Results/ROISignals_FunImgARCW", "Results/ROISignals_FunImgARglobalCWF":
        signals(f, other, f.decoy)
    signals(f, "S2_Results/S2_ROISignals_FunImgARCWF", f.decoy)
    f.put(f"RealignParameter/Sub_{f.n:03d}/rp_arest.txt", f.decoy[:, :6] / 50)
    f.put(f"RealignParameter/Sub_{f.n:03d}/FD_Power_Sub_{f.n:03d}.txt", f.decoy[:, :1])
    f.put(f"FunImgARCovs/Sub_{f.n:03d}_Covariables.txt", f.decoy)


def dpabisurf(f):
    signals(f, "Results/FunSurfLH/ROISignals_FunSurfWCF", f.x[:, :4])
    signals(f, "Results/FunSurfRH/ROISignals_FunSurfWCF", f.x[:, 4:8])
    signals(f, "Results/FunVolu/ROISignals_FunVoluWCF", f.x[:, 8:])
    signals(f, "Results/ROISignals_SurfLHSurfRHVolu_FunSurfWCF", f.x)
    f.put(f"fmriprep/sub-{f.n}/func/sub-{f.n}_task-rest_desc-confounds_timeseries.tsv", f.decoy)


def conn(f):
    names = np.array([["Grey Matter", "White Matter", "CSF", *NAMES]], dtype=object)

    def cells(values):
        data = np.empty(names.shape, dtype=object)
        data[0] = [f.decoy[:, :1], f.decoy[:, :5], f.decoy[:, 5:], *values.T[:, :, None]]
        return {"data": data, "names": names}

    who = f"Subject{f.n:03d}"
    f.put("p.mat", {"CONN_x": {"Setup": {"RT": 2.0}}})
    for kind in "ROI", "COV", "COND", "DATA":
        f.put(f"p/data/{kind}_{who}_Session001.mat", cells(f.decoy))
    f.put(f"p/results/preprocessing/ROI_{who}_Condition000.mat", cells(f.x), series=True)
    f.put(f"p/results/preprocessing/ROI_{who}_Condition001.mat", cells(f.decoy), series=True)
    f.put(f"p/results/preprocessing/DATA_{who}_Condition000.mat", {"V": {"size": 1.0}})
    z = np.column_stack([fisher(f.x, np.nan), np.full(N, 0.4)])
    results = {"Z": z, "names": names[:, 3:], "names2": np.hstack([names[:, 3:], names[:, :1]])}
    f.put(f"p/results/firstlevel/SBC_01/resultsROI_{who}_Condition001.mat", results)
    f.put("p/results/firstlevel/SBC_01/resultsROI_Condition001.mat", results)


def xcp_d(f):
    f.put("dataset_description.json", {"Name": "XCP-D"})
    labels = pd.DataFrame({"index": range(1, N + 1), "label": NAMES})
    f.put("atlases/atlas-Gordon/atlas-Gordon_dseg.tsv", labels, header=True)
    for run, values in ("_run-1", f.x), ("", f.decoy):
        stem = f"sub-{f.n}/func/sub-{f.n}_task-rest{run}"
        for table in "motion", "outliers", "design":
            f.put(f"{stem}_{table}.tsv", "framewise_displacement\n" + "0\n" * 60)
        f.put(f"{stem}_space-fsLR_den-91k_desc-denoised_bold.json", {"RepetitionTime": 2})
        f.put(f"{stem}_space-fsLR_desc-linc_qc.tsv", "mean_fd\n0.1\n")
        seg = f"{stem}_space-fsLR_seg-Gordon"
        f.put(f"{seg}_stat-mean_timeseries.tsv", values, header=NAMES, series=True)
        f.put(f"{seg}_den-91k_stat-mean_timeseries.ptseries.nii", series=True)
        f.put(f"{seg}_den-91k_stat-pearsoncorrelation_boldmap.pconn.nii")
        for part, volumes in ("", values), ("_desc-40volumes", values[:40]):
            matrix = pd.DataFrame(corr(volumes), NAMES, NAMES).rename_axis("Node")
            name = f"{seg}_stat-pearsoncorrelation{part}_relmat.tsv"
            f.put(name, matrix, header=True, index=True)
        for statistic in "coverage", "alff", "reho":
            f.put(f"{seg}_stat-{statistic}_bold.tsv", values[:1], header=NAMES)


def halfpipe(f):
    stem = f"derivatives/halfpipe/sub-{f.n}/func/task-rest/sub-{f.n}_task-rest"
    f.put(f"{stem}_feature-corr_atlas-a_timeseries.tsv", f.x, series=True)
    f.put(f"{stem}_feature-corr_atlas-a_timeseries.json", {"RepetitionTime": 2})
    f.put(f"{stem}_feature-corr_atlas-a_desc-correlation_matrix.tsv", corr(f.x))
    f.put(f"{stem}_feature-corr_atlas-a_desc-covariance_matrix.tsv", np.cov(f.x.T))
    f.put(f"{stem}_setting-preproc_desc-confounds_regressors.tsv", f.decoy)
    f.put(f"derivatives/fmriprep/sub-{f.n}/func/sub-{f.n}_task-rest_desc-preproc_bold.nii.gz")


def giga_connectome(f):
    stem = f"sub-{f.n}/func/sub-{f.n}_task-rest"
    f.put(f"{stem}_seg-a_desc-denoiseSimple_timeseries.tsv", f.x, header=True, series=True)
    f.put(f"{stem}_desc-denoiseSimple_timeseries.json", {"SamplingFrequency": 0.5})
    f.put(f"{stem}_seg-a_meas-PearsonCorrelation_desc-denoiseSimple_relmat.tsv", corr(f.x))
    f.put(f"{stem}_seg-a_desc-denoiseSimple_report.html")


def cpac(f):
    stem = f"output/pipeline_a/sub-{f.n}/ses-1/func/sub-{f.n}_ses-1_task-rest"
    f.put(f"{stem}_atlas-a_desc-Mean_timeseries.1D", f.x, series=True)
    f.put(f"{stem}_atlas-a_desc-PearsonNilearn_correlations.tsv", corr(f.x))
    f.put(f"{stem}_atlas-a_desc-PartialNilearn_correlations.tsv", corr(f.decoy))
    f.put(f"{stem}_desc-confounds_timeseries.1D", f.decoy)
    f.put(f"{stem}_desc-movementParameters_motion.1D", f.decoy[:, :6])
    f.put(f"{stem}_atlas-b_desc-SpatReg_timeseries.1D", f.decoy[:, :10])


def nilearn(f):
    for folder, values in ("cov", np.cov(f.x.T)), ("fc", corr(f.x)), ("series", f.x):
        f.put(f"{folder}/sub-{f.n}.csv", values, sep=",", series=folder == "series")


def abide_pcp(f):
    for strategy in "filt_global", "filt_noglobal", "nofilt_global", "nofilt_noglobal":
        for atlas in "aal", "cc200", "ho":
            values = f.x if (strategy, atlas) == ("filt_noglobal", "cc200") else f.decoy
            f.put(f"Outputs/cpac/{strategy}/rois_{atlas}/NYU_{f.n:07d}_rois_{atlas}.1D", values)


def athena(f):
    folder = f"NYU/{f.n:07d}"
    f.put(f"{folder}/sfnwmrda{f.n:07d}_session_1_rest_1_cc200_TCs.1D", f.x)
    f.put(f"{folder}/snwmrda{f.n:07d}_session_1_rest_1_cc200_TCs.1D", f.decoy)
    f.put(f"{folder}/rp_{f.n:07d}_session_1_rest_1.1D", f.decoy[:, :6])


def afni(f):
    folder = f"sub-{f.n}.results"
    f.put(f"{folder}/sub-{f.n}_000.netts", f.x.T)
    f.put(f"{folder}/sub-{f.n}_000.netcc", corr(f.x))
    for name in "dfile_rall.1D", "motion_demean.1D":
        f.put(f"{folder}/{name}", f.decoy[:, :6] / 50)
    f.put(f"{folder}/motion_sub-{f.n}_censor.1D", np.ones((60, 1)))
    f.put(f"{folder}/X.xmat.1D", f.decoy)
    f.put(f"{folder}/X.nocensor.xmat.1D", f.decoy)


def dual_regression(f):
    f.put(f"dr_stage1_subject{f.n:05d}.txt", f.x, sep=" ")
    f.put(f"dr_stage2_subject{f.n:05d}.nii.gz")
    f.put("scripts+logs/drA")


def study(lab, write, with_series=True, **options):
    for person in PEOPLE:
        write(Folder(lab, person, with_series))
    table = lab.table([{"id": n, "group": "ASD"} for n in PEOPLE], "people.tsv")
    return init_study(lab.folder / "out", table, out=lab.folder, id_column="id", **options)


WITH_MATRICES = [dparsf, dpabisurf, conn, xcp_d, halfpipe, giga_connectome, cpac, nilearn]


@pytest.mark.parametrize("write", [*WITH_MATRICES, abide_pcp, athena, afni, dual_regression])
def test_the_regions_series_are_found_in_a_whole_folder(lab, write):
    new = study(lab, write, tr=2)
    assert len(new.to_do) == 1
    scans = lab.screen(lab.edit(new.path, ["ASD"], ["control"])).scans
    for person, scan in zip(PEOPLE, scans, strict=True):
        np.testing.assert_array_equal(scan.result.series, lab.series(person, regions=N))


@pytest.mark.parametrize("write", WITH_MATRICES)
def test_matrices_are_offered_where_there_are_no_series(lab, write):
    new = study(lab, write, with_series=False)
    assert len(new.to_do) == 1
    assert any("connectivity matrices" in note for note in new.notes)
    scans = lab.screen(lab.edit(new.path, ["ASD"], ["control"])).scans
    for person, scan in zip(PEOPLE, scans, strict=True):
        np.testing.assert_allclose(scan.result.matrix, corr(lab.series(person, regions=N)))


@pytest.mark.parametrize(
    ("folder", "columns", "doubt"),
    [("FunImgARCovs", 5, "nuisance"), ("a", 3, "nuisance"), ("FunSurfLH/a", 8, "one hemisphere")],
)
def test_a_folder_without_all_regions_leaves_a_question(lab, folder, columns, doubt):
    new = study(lab, lambda f: signals(f, folder, f.x[:, :columns]), tr=2, match="ROISignals")
    assert doubt in new.to_do[-1]


def test_of_dpabis_sets_under_other_names_the_widest_is_taken(lab):
    new = study(lab, lambda f: (signals(f, "a", f.x[:, :6]), signals(f, "b", f.x)), tr=2)
    assert tomllib.loads(new.path.read_text())["scans"]["files"].startswith("out/b/ROISignals")


def test_a_matrix_of_either_kind_leaves_a_question_and_a_covariance_is_not_offered(lab):
    new = study(lab, lambda f: f.put(f"{f.n}.tsv", (corr(f.x) - np.eye(N)) / 2))
    assert "correlations or Fisher's z" in new.to_do[-1]
    with pytest.raises(InputError, match="not a time series"):
        lab.screen(lab.edit(new.path, ["ASD"], ["control"]))
    new.path.unlink()
    with pytest.raises(InputError, match=r"(?s)no set of files.*covariance"):
        study(lab, lambda f: f.put(f"{f.n}.tsv", np.cov(f.x.T)))


def test_a_column_of_families_is_offered_and_not_used(lab):
    lab.write("out/1.tsv", lab.series())
    rows = [{"id": n, "group": "ASD", "family_id": f"F{n // 2}"} for n in range(8)]
    new = init_study(lab.folder / "out", lab.table(rows, "people.tsv"), out=lab.folder, tr=2)
    assert '\n# family = "family_id"   # TO DO' in new.path.read_text()
    assert any("'family_id' marks relatives" in step for step in new.to_do)
