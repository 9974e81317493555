"""Screening synthetic studies: masks, censoring, exclusions, duplicates and atlases."""

import numpy as np
import pytest

from feddose.core.errors import InputError
from feddose.study.records import Atlas, Region
from feddose.study.scans.scan import scan_from_array, window_starts


@pytest.mark.parametrize("filling", [0, 10_000.25, np.nan])
def test_an_empty_region_is_masked(lab, filling):
    values = lab.series()
    values[:, 4] = filling
    scan = lab.scan(lab.write("a.tsv", lab.text(values, gap="n/a")))
    assert scan.present_regions.tolist() == [True] * 4 + [False, True]
    np.testing.assert_array_equal(scan.series, lab.series() * scan.present_regions)


def test_a_column_of_blank_cells_is_an_empty_region_not_a_margin(lab):
    values = lab.series()
    values[:, [0, 5]] = np.nan
    scan = lab.scan(lab.write("a.csv", lab.text(values, ",", list("123456"), gap="")))
    assert scan.present_regions.tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize("ids", [range(1, 7), None])
def test_files_that_lack_different_regions_are_aligned_by_id(lab, ids):
    rows = lab.rows(2)
    for n, kept in enumerate([[0, 1, 2, 4, 5], [1, 2, 3, 4, 5]]):
        lab.write(f"p{n}.tsv", lab.text(lab.series(n)[:, kept], header=[f"#{k + 1}" for k in kept]))
    screening = lab.screen(lab.study(rows, ids=ids))
    assert [region.id for region in screening.atlas.regions] == list("123456")
    for n, (scan, lacking) in enumerate(zip(screening.scans, [3, 0], strict=True)):
        np.testing.assert_array_equal(scan.result.series, lab.series(n) * (np.arange(6) != lacking))


@pytest.mark.parametrize("lengths", [(60, 60, 60), (60, 70, 80)])
@pytest.mark.parametrize("regions", [6, 90])
@pytest.mark.parametrize("turned", [False, True])
def test_without_a_region_table_the_scans_show_which_side_is_time(lab, lengths, regions, turned):
    rows = lab.rows(3)
    for n, length in enumerate(lengths):
        values = lab.series(n, length, regions)
        lab.write(f"p{n}.tsv", values.T if turned else values)
    screening = lab.screen(lab.study(rows, ids=None))
    assert screening.atlas == Atlas.numbered(regions)
    assert [scan.result.series.shape for scan in screening.scans] == [(n, regions) for n in lengths]


def test_noise_of_one_shape_needs_the_study_to_say_which_side_is_time(lab):
    rows = lab.rows(2)
    for n in range(2):
        lab.write(f"p{n}.tsv", np.random.default_rng(n).standard_normal((40, 50)))
    with pytest.raises(InputError, match="either side could be time"):
        lab.screen(lab.study(rows, ids=None))
    assert len(lab.screen(lab.study(rows, 'scans.rows = "volumes"', ids=None)).atlas.regions) == 50


def test_censoring_gives_one_scan_however_it_was_saved(lab):
    values, censored = lab.series(volumes=100), np.zeros(100, dtype=bool)
    censored[[0, 3, *range(40, 62), 99]] = True
    flags = "".join(f"{int(flag)}\n" for flag in censored)
    lab.write("sub-1_task-rest_outliers.tsv", "framewise_displacement\n" + flags)
    lab.write("mask.txt", flags)
    scans = [
        lab.scan(lab.write("zeros.tsv", values * ~censored[:, None])),
        lab.scan(lab.write("gaps.tsv", np.where(censored[:, None], np.nan, values))),
        lab.scan(lab.write("removed.tsv", values[~censored]), outliers="mask.txt"),
        lab.scan(lab.write("sub-1_task-rest_seg-a_timeseries.tsv", values[~censored])),
        lab.scan(lab.write("sub-1_task-rest_seg-interpolated_timeseries.tsv", values)),
    ]
    for scan in scans:
        np.testing.assert_array_equal(scan.series, (values * ~censored[:, None])[:99])
        assert window_starts(scan.kept_volumes, 30, 5).tolist() == [
            0,
            5,
            10,
            15,
            20,
            25,
            50,
            55,
            60,
            65,
        ]
    with pytest.raises(
        InputError, match="90 volumes, but its outlier mask covers 100 and keeps 75"
    ):
        lab.scan(lab.write("other.tsv", values[:90]), outliers="mask.txt")
    blank_rows = lab.text(np.where(censored[:, None], np.nan, values), ",", gap="")
    with pytest.raises(InputError, match=r"line 4 is an empty row.*censored"):
        lab.scan(lab.write("blank.csv", blank_rows))
    lab.write("censor.1D", "1\n" * 90 + "0\n" * 10)
    with pytest.raises(InputError, match="in AFNI means kept"):
        lab.scan("zeros.tsv", outliers="censor.1D")


@pytest.mark.parametrize(
    ("tr", "tables", "message"),
    [
        ("n/a", "", "no TR is given"),
        (1500, "", r"1500 in participants\.tsv, row 2.*not milliseconds"),
        (2, "scans.tr = { a = 2.5 }", r"2 in participants\.tsv, row 2; 2\.5 in study\.toml"),
    ],
)
def test_a_tr_is_never_a_default(lab, tr, tables, message):
    with pytest.raises(InputError, match=message):
        lab.scan(lab.write("a.tsv", lab.series()), tables, tr=tr)


def test_exclusions_are_listed_with_their_reasons(lab):
    rows = [row | {"mean_fd": 0.1} for row in lab.rows(9)]
    lab.write("p0.tsv", lab.series(volumes=29))
    lab.write("p1.tsv", lab.series(1) * [1, 1, 0, 0, 0, 0])
    lab.write("p2.tsv", lab.series(2, volumes=40))
    rows[3]["mean_fd"], rows[4]["site"], rows[6]["age"] = 0.6, "C", "n/a"
    tables = """[exclude]
        seconds_below = 100
        mean_fd_above = 0.5
        age_above = 18
        sites = ["c"]
        participants = ["p5"]"""
    screening = lab.screen(lab.study(rows, tables))
    assert [scan.participant.participant_id for scan in screening.scans] == ["p6", "p7"]
    assert {item.participant_id: item.kind for item in screening.excluded} == {
        "p0": "too short",
        "p1": "too many empty regions",
        "p2": "too short",
        "p3": "too much motion",
        "p4": "excluded site",
        "p5": "excluded by name",
        "p8": "outside the age range",
    }


def test_one_error_lists_every_bad_scan(lab):
    lab.study()
    lab.write("p1.tsv", "")
    (lab.folder / "p3.tsv").unlink()
    with pytest.raises(InputError, match=r"(?s)2 problems.*p1\.tsv \('p1', row 3\).*p3\.tsv"):
        lab.screen()


def test_runs_and_copies_share_a_family_in_any_order_of_rows(lab):
    rows = [row | {"site": "A", "diagnosis": "ASD"} for row in lab.rows(6)]
    rows[3]["participant_id"], rows[5]["site"] = "p2", "B"
    noise = np.random.default_rng(9).standard_normal((60, 6))
    lab.write("p4.tsv", 3 * lab.series(3) + 1000 + 0.3 * noise)
    lab.write("p5.tsv", lab.series(0))
    for order, jobs in (rows, 1), (rows[::-1], 2):
        screening = lab.screen(lab.study(order), jobs=jobs)
        assert [scan.family for scan in screening.scans] == ["p0", "p1", "p2", "p2", "p2", "p5"]
        np.testing.assert_array_equal(screening.scans[3].result.series, lab.series(3))
        assert any(
            "'p2' and 'p4'" in text and "share a fold" in text for text in screening.warnings
        )
        assert any("'p0' and 'p5'" in text and "two sites" in text for text in screening.warnings)


def test_a_given_atlas_orders_the_columns_and_refuses_another(lab):
    def atlas(ids, name="area{}x"):
        return Atlas(regions=tuple(Region(id=str(n), name=name.format(n)) for n in ids))

    lab.study()
    screening = lab.screen(atlas=atlas(range(6, 0, -1)))
    assert screening.atlas == atlas(range(6, 0, -1))
    np.testing.assert_array_equal(screening.scans[0].result.series, lab.series()[:, ::-1])
    for other in atlas(range(2, 8)), atlas(range(1, 13)), atlas(range(1, 7), "parcel{}"):
        with pytest.raises(InputError, match=r"regions\.tsv: .*another atlas"):
            lab.screen(atlas=other)


def test_an_array_is_masked_and_left_unchanged(lab):
    values = lab.series()
    values[5], values[:, 1] = 0, np.nan
    before = values.copy()
    scan = scan_from_array(values, tr=0.004)
    assert (scan.tr, scan.kept_volumes.sum(), scan.present_regions.sum()) == (0.004, 59, 5)
    np.testing.assert_array_equal(values, before)
    for series, tr in (
        (values, 0),
        (values, np.nan),
        (values[0], 2),
        ([["a", "b"]], 2),
        (values * 1j, 2),
    ):
        with pytest.raises(InputError):
            scan_from_array(series, tr=tr)


def test_a_run_that_is_left_out_is_not_called_a_person(lab):
    rows = lab.rows(3)
    rows[1] |= {"participant_id": "p0", "diagnosis": "ASD", "age": 10.5, "sex": "F"}
    lab.write("p1.tsv", lab.series(volumes=20))
    (left_out,) = lab.screen(lab.study(rows)).excluded
    assert left_out.reason.startswith("only the run p1.tsv")


def test_a_study_without_a_usable_scan_may_give_an_empty_cohort(lab):
    from feddose.cohort.people import People

    path = lab.study(tables="[exclude]\nseconds_below = 9999")
    with pytest.raises(InputError, match="no scan is usable"):
        lab.screen(path)
    people = People.from_scans(lab.screen(path, may_be_empty=True).scans)
    assert len(people.labels) == len(people.sites) == len(people.covariates) == 0
    assert list(people.chunks(1)) == []
