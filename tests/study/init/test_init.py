"""Synthetic folders laid out as each pipeline lays them out, taken through ``init``."""

import json
import tomllib

import nibabel
import numpy as np
import pytest
from scipy.io import savemat

from feddose.core.errors import InputError
from feddose.study.init import init_study
from feddose.study.load import load_study

NAMES = ["LH_Vis_1", "LH_Vis_2", "LH_Default_PFC_1", "RH_Vis_1", "RH_Default_PFC_1", "Pons"]
NETWORKS = ["Vis", "Vis", "Default", "Vis", "Default", None]


def sheet(lab, **columns):
    rows = [
        {"Subject ID": 41 + n, "Centre": "AB"[n // 2 % 2], "Group": 1 + n % 2} for n in range(5)
    ]
    extra = [{key: values[n] for key, values in columns.items()} for n in range(5)]
    return lab.table([a | b for a, b in zip(rows, extra, strict=True)], "people.csv", ";")


def pcp(lab, n, values):
    for strategy in "filt_noglobal", "filt_global":
        text = lab.text(values * (strategy == "filt_noglobal"), header=[f"#{k}" for k in "123456"])
        lab.write(f"out/cpac/{strategy}/{('NYU', 'UM_1')[n % 2]}_{n:07d}_rois_ho.1D", text)


def xcp_d(lab, n, values):
    session = "_ses-1" * (n % 2)
    stem = f"out/sub-{n:03d}/{session[1:]}/func/sub-{n:03d}{session}_task-rest"
    run = "_run-1" * (n == 41)
    for name in {stem, stem + run}:
        for atlas in "4S156Parcels", "Tian":
            file = f"{name}_space-fsLR_seg-{atlas}_stat-mean_timeseries.tsv"
            lab.write(file, lab.text(values, header=NAMES if atlas != "Tian" else list("abcdef")))
        fields = {"RepetitionTime": 2, "Manufacturer": "SIEMENS"}
        lab.write(f"{name}_space-fsLR_desc-denoised_bold.json", json.dumps(fields))
        lab.write(f"{name}_motion.tsv", "framewise_displacement\nn/a\n0.25\n0.75\n")
    rows = [
        {"index": k + 1, "label": name, "network_label": network or "n/a"}
        for k, (name, network) in enumerate(zip(NAMES, NETWORKS, strict=True))
    ]
    lab.table(rows, "out/atlases/atlas-4S156Parcels/atlas-4S156Parcels_dseg.tsv")


def halfpipe(lab, n, values):
    stem = f"sub-{n}/func/task-rest/sub-{n}_task-rest_feature-corr_atlas-schaefer400"
    lab.write(f"out/derivatives/halfpipe/{stem}_timeseries.tsv", values)
    lab.write(f"out/derivatives/halfpipe/{stem}_desc-correlation_matrix.tsv", np.eye(6))
    lab.write(f"out/derivatives/halfpipe/{stem}_timeseries.json", '{"RepetitionTime": 2}')
    names = [f"{k + 1}\tSchaefer2018_17Networks_{name}\n" for k, name in enumerate(NAMES)]
    lab.write("out/atlas-Schaefer2018Combined_dseg.tsv", "".join(names))


def named(template):
    return lambda lab, n, values: lab.write(
        "out/" + template.format(n=n, site=("KKI", "Yale")[n % 2]), values
    )


def dpabi(lab, n, values):
    savemat(lab.write(f"out/ROISignals_Sub_{n:03d}.mat", ""), {"ROISignals": values})
    lab.write(f"out/ROISignals_Sub_{n:03d}.txt", values)
    lab.write(f"out/ROICorrelation_Sub_{n:03d}.txt", np.eye(6))


LAYOUTS = [
    ("ABIDE PCP", pcp, None),
    ("XCP-D", xcp_d, None),
    ("HALFpipe", halfpipe, None),
    (
        "giga_connectome",
        named("sub-{n}/func/sub-{n}_task-rest_seg-a_desc-denoiseSimple_timeseries.tsv"),
        2,
    ),
    (
        "C-PAC",
        named(
            "pipeline_a/sub-{n}/ses-1/func/sub-{n}_ses-1_task-rest_atlas-a_desc-Mean_timeseries.1D"
        ),
        2,
    ),
    ("Athena", named("{site}/{n:07d}/sfnwmrda{n:07d}_session_1_rest_1_cc200_TCs.1D"), 2),
    ("DPABI", dpabi, 2),
    ("plain files", named("{site}{n:03d}_run2_cc41.csv"), 2),
    ("plain files", named("{site}/sub-{n}/timeseries.txt"), 2),
    ("plain files", named("s{n}_000.netts"), 2),
]


@pytest.mark.parametrize(("pipeline", "write", "tr"), LAYOUTS)
def test_each_layout_needs_one_edit(lab, pipeline, write, tr):
    for n in range(41, 45):
        write(lab, n, lab.series(n))
    new = init_study(lab.folder / "out", sheet(lab), out=lab.folder / "a" / "study.toml", tr=tr)
    assert pipeline in new.notes[0]
    assert "Matched 4 scans to 4 of 5 people." in new.notes
    assert "Left out, having no scan: '45'." in new.notes
    assert len(new.to_do) == 1
    with pytest.raises(InputError, match="say which codes mean a case"):
        load_study(new.path)
    screening = lab.screen(lab.edit(new.path, [2], [1]))
    assert [(s.participant.site, s.participant.label, s.tr) for s in screening.scans] == [
        (site, label, 2) for site in "AB" for label in (0, 1)
    ]
    for n, scan in enumerate(screening.scans, start=41):
        np.testing.assert_array_equal(scan.result.series, lab.series(n))
    if pipeline in ("XCP-D", "HALFpipe"):
        assert [region.network for region in screening.atlas.regions] == NETWORKS
    if pipeline == "XCP-D":
        first = screening.scans[0].participant
        assert (first.mean_fd, first.scanner_vendor) == (0.5, "Siemens")


def test_another_set_is_chosen_by_a_part_of_its_name(lab):
    xcp_d(lab, 42, lab.series())
    new = init_study(lab.folder / "out", sheet(lab), out=lab.folder / "study.toml", match="tian")
    assert [r.id for r in lab.screen(lab.edit(new.path, [1], [2])).atlas.regions] == list("abcdef")


def test_numbered_files_are_never_taken_for_ids(lab):
    for n in 41, 42:
        lab.write(f"out/dr_stage1_subject{n:05d}.txt", lab.series(n))
    arguments = lab.folder / "out", sheet(lab, order=[42, 41, "", "", ""])
    with pytest.raises(InputError, match="numbers its files"):
        init_study(*arguments, out=lab.folder)
    new = init_study(*arguments, out=lab.folder, id_column="order", tr=2)
    first = lab.screen(lab.edit(new.path, [1], [2])).scans[0]
    assert first.participant.participant_id == "41"
    np.testing.assert_array_equal(first.result.series, lab.series(42))


def test_the_command_says_what_is_left_and_overwrites_nothing(lab, run):
    lab.write("out/41.csv", lab.series())
    command = (
        "init",
        lab.folder / "out",
        "--participants",
        sheet(lab, Sex="12121"),
        "--out",
        lab.folder,
    )
    status, output, _ = run(*command)
    assert status == 0
    assert all(f"- Under [{table}]" in output for table in ("diagnosis", "sex", "scans"))
    status, _, errors = run(*command)
    assert (status, "already exists" in errors) == (2, True)


def test_a_tables_text_stays_text_in_the_study_file(lab):
    lab.write('o"ut [1]/41.csv', lab.series())
    table = lab.write("t.csv", 'id,group\n41,"x""\n[training]\nrounds = 1"\n')
    new = init_study(lab.folder / 'o"ut [1]', table, out=lab.folder, tr=2)
    assert "training" not in tomllib.loads(new.path.read_text())
    assert load_study(new.path, need_diagnosis=False).entries[0].file.is_file()


def test_a_folder_without_the_tables_people_is_refused(lab):
    lab.write("out/sub-9_task-rest_seg-a_timeseries.tsv", lab.series())
    with pytest.raises(InputError, match=r"'Subject ID' \('41'.*sub-9_task"):
        init_study(lab.folder / "out", sheet(lab), out=lab.folder)


def test_networks_come_from_overlap_with_an_image_on_another_grid(lab):
    labels = np.repeat([10, 20, 30], 2).reshape(6, 1, 1).astype(np.int16)
    networks = np.array([1, 1, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0], np.int16).reshape(12, 1, 1)
    nibabel.Nifti1Image(labels, np.diag([2, 1, 1, 1])).to_filename(lab.folder / "atlas.nii.gz")
    nibabel.Nifti1Image(np.roll(networks, -1), np.eye(4)).to_filename(lab.folder / "nets.nii.gz")
    lab.write("nets.tsv", "index\tname\n1\tVisual\n2\tDefault\n")
    lab.write("out/41.csv", lab.series(regions=3))
    images = {
        "atlas_image": lab.folder / "atlas.nii.gz",
        "network_image": lab.folder / "nets.nii.gz",
    }
    new = init_study(lab.folder / "out", sheet(lab), out=lab.folder, tr=2, **images)
    regions = lab.screen(lab.edit(new.path, [1], [2])).atlas.regions
    assert [(r.id, r.network, r.position[0]) for r in regions] == [
        ("10", "Visual", 1),
        ("20", "Default", 5),
        ("30", None, 9),
    ]
