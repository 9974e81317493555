"""Published tables and pipelines' own files. Skipped where the real data is absent."""

import csv
import gzip
import shutil
from collections import Counter

import numpy as np
import pytest

from feddose.study.atlases import atlas_from_image
from feddose.study.init import init_study
from feddose.study.load import load_study
from feddose.study.public_data import ABIDE2_SCANNERS, with_yeo_networks
from feddose.study.scans.readers import read_series
from feddose.study.tables.regions import read_atlas


@pytest.mark.parametrize(
    ("table", "column", "codes", "cases", "controls", "female", "sites"),
    [
        ("abide1/Phenotypic_V1_0b_preprocessed1.csv", "SUB_ID", ([1], [2]), 539, 573, 164, 20),
        ("abide2/ABIDEII_Composite_Phenotypic.csv", "SUB_ID", ([1], [2]), 521, 593, 258, 19),
        (
            "adhd200/adhd200_preprocessed_phenotypics.csv",
            "ScanDir ID",
            ([1, 2, 3], [0], ["pending"]),
            362,
            585,
            356,
            7,
        ),
    ],
)
def test_published_tables_give_their_counts(
    lab, real, table, column, codes, cases, controls, female, sites
):
    with (real / table).open(encoding="latin-1") as file:
        for row in csv.DictReader(file):
            lab.write(f"scans/sub-{int(row[column]):07d}.tsv", "")
    new = init_study(lab.folder / "scans", real / table, out=lab.folder, tr=2)
    people = [entry.participant for entry in load_study(lab.edit(new.path, *codes)).entries]
    assert Counter(person.label for person in people) == {1: cases, 0: controls}
    assert sum(person.sex == "F" for person in people) == female
    assert len({person.site for person in people}) == sites
    assert 100 < np.mean([person.iq for person in people if person.iq]) < 115


@pytest.mark.parametrize(
    ("name", "skip", "regions", "labels"),
    [
        ("abide_pcp/Caltech_0051464_rois_ho.1D", 0, 111, ("10", "11")),
        (
            "afni_3droistats/sfnwmrda1056121_session_1_rest_1_cc200_TCs.1D",
            2,
            190,
            ("Mean_1", "Mean_3"),
        ),
    ],
)
def test_real_text_series(real, name, skip, regions, labels):
    path = real / "formats" / name
    series = read_series(path)
    assert (series.column_labels[:2], series.rows) == (labels, "volumes")
    expected = np.loadtxt(path, skiprows=1, usecols=range(skip, skip + regions))
    np.testing.assert_array_equal(series.values, expected)


def test_a_real_halfpipe_scan_with_its_sidecar_and_atlas(lab, real):
    shutil.copytree(real / "formats" / "halfpipe", lab.folder / "out")
    table = lab.write("people.csv", "id,group\n10159,control\n")
    new = init_study(lab.folder / "out", table, out=lab.folder)
    screening = lab.screen(lab.edit(new.path, ["patient"], ["control"]))
    scan = screening.scans[0]
    with gzip.open(next(lab.folder.rglob("*.gz"))) as file:
        expected = np.loadtxt(file)
    np.testing.assert_array_equal(scan.result.series, np.nan_to_num(expected))
    assert (scan.tr, scan.participant.mean_fd) == (2, pytest.approx(0.162, abs=1e-3))
    networks = Counter(region.network for region in screening.atlas.regions)
    assert (networks.pop(None), len(networks)) == (34, 16)


def test_the_4s_table_has_56_parcels_outside_its_seven_networks(real):
    atlas = read_atlas(real / "formats" / "xcp_d" / "atlas-4S256Parcels_dseg.tsv")
    networks = Counter(region.network for region in atlas.regions)
    assert (networks.pop(None), len(networks), networks.total()) == (56, 7, 200)


def test_a_real_cifti_files_placeholder_step_is_no_tr(real):
    series = read_series(next((real / "formats" / "cifti").iterdir()))
    assert (series.values.shape, series.column_labels[0], series.tr) == (
        (2, 54),
        "MEDIAL.WALL",
        None,
    )


@pytest.mark.parametrize("name", ["cc200", "aal"])
def test_the_stored_networks_are_the_overlap_with_yeos(real, name):
    image = real / "abide1" / "Resources" / f"{name}_roi_atlas.nii.gz"
    atlas = atlas_from_image(image, network_image=next((real / "atlases").glob("*.nii.gz")))
    order = "Visual Somatomotor DorsalAttention VentralAttention Limbic Frontoparietal Default"
    names = {f"network {n}": network for n, network in enumerate(order.split(), start=1)}
    stored = [region.network for region in with_yeo_networks(atlas, name).regions]
    assert stored == [names.get(region.network) for region in atlas.regions]


def test_the_stored_abide2_scanners_match_their_source(real):
    with (real / "abide2" / "scanners.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            for name, value in ABIDE2_SCANNERS[row["site"]]._asdict().items():
                assert row[name] == ("n/a" if value is None else str(value))
