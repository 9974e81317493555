"""``extract``, on synthetic images laid out as fMRIPrep's."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

from feddose.core.errors import InputError
from feddose.study.extract import extract_study

VOLUMES = 90
AFFINE = np.diag([3.0, 3, 3, 1])
LABELS = np.broadcast_to(np.repeat([2, 5, 7, 9], 2)[:, None, None], (8, 3, 3)).astype(np.int16)


def save(values, path):
    nibabel.Nifti1Image(values, AFFINE).to_filename(path)


def write_run(lab, person, space="MNI152NLin6Asym", run=""):
    """A run whose regions are known signals plus a large CSF signal. Label 5 is off the mask."""
    rng = np.random.default_rng([person, *run.encode()])
    bases = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    endings = "", "_derivative1", "_power2", "_derivative1_power2"
    names = [base + ending for base in [*bases, "csf", "white_matter"] for ending in endings]
    confounds = pd.DataFrame(rng.standard_normal((VOLUMES, len(names))), columns=names)
    confounds["cosine00"] = np.cos(np.pi * (np.arange(VOLUMES) + 0.5) / VOLUMES)
    confounds["std_dvars"], confounds["framewise_displacement"] = 1.0, 0.1
    confounds.loc[0, ["framewise_displacement", "std_dvars", "csf_derivative1"]] = np.nan
    confounds.loc[40, "framewise_displacement"] = 0.99
    stem = f"prep/sub-{person}/func/sub-{person}_task-rest{run}"
    lab.write(
        f"{stem}_desc-confounds_timeseries.tsv",
        confounds.to_csv(sep="\t", na_rep="n/a", index=False),
    )
    lab.write(f"{stem}_desc-confounds_timeseries.json", "{}")
    signals = rng.standard_normal((VOLUMES, 10))
    voxels = 1000 + signals.T[LABELS] + 20 * confounds["csf"].to_numpy()
    stem += f"_space-{space}_desc"
    lab.write(f"{stem}-preproc_bold.json", json.dumps({"RepetitionTime": 1.5, "Sources": ["x"]}))
    save(voxels.astype(np.float32), lab.folder / f"{stem}-preproc_bold.nii.gz")
    save((LABELS != 5).astype(np.uint8), lab.folder / f"{stem}-brain_mask.nii.gz")
    return signals[:, [2, 5, 7, 9]], confounds["csf"].to_numpy()


@pytest.fixture
def inputs(lab):
    save(LABELS, lab.folder / "atlas.nii.gz")
    table = lab.write("people.tsv", "participant_id\tgroup\nsub-1\tpatient\nsub-2\tcontrol\n")
    return lab.folder / "prep", table, lab.folder / "atlas.nii.gz", lab.folder / "out"


@pytest.mark.parametrize(("strategy", "censored"), [("simple", []), ("scrubbing", [40])])
def test_each_region_keeps_its_own_denoised_signal(lab, inputs, strategy, censored):
    signals, csf = write_run(lab, 1)
    new = extract_study(*inputs, strategy=strategy)
    screening = lab.screen(lab.edit(new.path, ["patient"], ["control"]))
    assert [region.id for region in screening.atlas.regions] == ["2", "5", "7", "9"]
    scan = screening.scans[0].result
    assert (scan.tr, scan.present_regions.tolist()) == (1.5, [True, False, True, True])
    assert np.flatnonzero(~scan.kept_volumes).tolist() == censored
    assert screening.scans[0].participant.mean_fd == pytest.approx(0.11)
    for region in 0, 2, 3:
        series = scan.series[scan.kept_volumes, region]
        assert np.corrcoef(series, signals[scan.kept_volumes, region])[0, 1] > 0.65
        assert abs(np.corrcoef(series, csf[scan.kept_volumes])[0, 1]) < 0.05


def test_a_bad_run_is_named_and_finished_runs_are_kept(lab, inputs):
    write_run(lab, 1), write_run(lab, 2)
    bold = next(lab.folder.rglob("sub-2*bold.nii.gz"))
    bold.write_bytes(bold.read_bytes()[:-1000])
    new = extract_study(*inputs)
    assert any(bold.name in note and "cut off" in note for note in new.notes)
    new.path.unlink()
    with pytest.raises(InputError, match="already exists"):
        extract_study(*inputs, strategy="scrubbing")
    write_run(lab, 2)
    next(lab.folder.rglob("sub-1*bold.nii.gz")).write_bytes(b"not read again")
    assert extract_study(*inputs).notes[0] == "Extracted 2 runs with simple."


def test_a_run_beside_an_unnumbered_one_has_its_own_confounds(lab, inputs):
    runs = write_run(lab, 1, run="_run-2"), write_run(lab, 1)
    scans = lab.screen(lab.edit(extract_study(*inputs).path, ["patient"], ["control"])).scans
    for scan, (signals, _) in zip(scans, runs, strict=True):
        assert np.corrcoef(scan.result.series[:, 0], signals[:, 0])[0, 1] > 0.65


def test_another_runs_confounds_are_never_borrowed(lab, inputs):
    write_run(lab, 1), write_run(lab, 1, run="_run-2")
    next(lab.folder.rglob("*run-2_desc-confounds_timeseries.tsv")).unlink()
    notes = extract_study(*inputs).notes
    assert any("run-2" in note and "no confounds of its own" in note for note in notes)


def test_two_versions_of_one_run_are_refused(lab, inputs):
    write_run(lab, 1)
    shutil.copytree(lab.folder / "prep" / "sub-1", lab.folder / "prep" / "old" / "sub-1")
    next(lab.folder.glob("prep/old/**/*bold.nii.gz")).write_bytes(b"an older image")
    with pytest.raises(InputError, match="two versions of one run"):
        extract_study(*inputs)


@pytest.mark.parametrize(
    ("spaces", "match"),
    [(("MNI152NLin6Asym", "MNI152NLin2009cAsym"), "2009c"), (("A_cohort-1", "A_cohort-4"), "t-4")],
)
def test_the_space_is_never_guessed(lab, inputs, run, spaces, match):
    write_run(lab, 1, spaces[0]), write_run(lab, 1, spaces[1])
    folder, table, atlas, out = inputs
    command = "extract", folder, "--participants", table, "--atlas-image", atlas, "--out", out
    status, _, errors = run(*command)
    assert (status, "several kinds" in errors) == (2, True)
    assert run(*command, "--match", match)[0] == 0


def test_an_interpolated_atlas_is_refused(lab, inputs):
    write_run(lab, 1)
    save(LABELS * np.float32(0.3), inputs[2])
    with pytest.raises(InputError, match=r"atlas\.nii\.gz: its values are not labels"):
        extract_study(*inputs)
