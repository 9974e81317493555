"""Synthetic studies of healthy people with several visits, which ``init`` drafts ready to run."""

import tomllib
from itertools import product

import numpy as np
import pytest

from feddose.study.checks.screen import screen
from feddose.study.init import init_study
from feddose.study.load import load_study

PEOPLE = range(101, 107)


def draft(lab, template, visits, *, balanced=True, content=None, **options):
    """Write a file for each visit, whose age in the table is its seed."""
    rows, heading = [], "session" if "ses-" in template else "When"
    for person in PEOPLE:
        for place, visit in enumerate(visits[: None if balanced else 1 + person % 3]):
            age = person - 90 + 10 * place
            values = content(age) if content else lab.series(age)
            lab.write("lab/series/" + template.format(person, visit), values)
            rows.append({"ID": person, heading: visit, "Age": age, "func": 1, "FD_mean": 0.1})
    table = lab.table(rows, "lab/people.csv", ",")
    return init_study(lab.folder / "lab/series", table, out=lab.folder, **options), len(rows)


def read(new):
    return screen(load_study(new.path, need_diagnosis=False), lambda scan: scan).scans


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(
    ("template", "visits"),
    [
        ("{}_s{}_cc2_GSR.txt", [1, 2, 3]),
        ("t{1:02}/p{0}.txt", [0, 6, 12]),
        ("{}_{}.txt", ["baseline", "year_1", "year_2"]),
        ("{1}/{0}_{1}.txt", ["pre", "mid", "post"]),
        ("{}_{}.txt", ["V1", "V2", "V3"]),
        ("{}_visit{}.txt", [1, 2, 3]),
        ("{}_{}.txt", ["2011-11-19", "2013-05-04", "2014-12-05"]),
        ("sub-{0}/ses-{1}/sub-{0}_ses-{1}_task-rest_seg-a_timeseries.tsv", [1, 2, 3]),
    ],
)
def test_each_visit_gets_its_own_row(lab, template, visits, balanced):
    new, count = draft(lab, template, visits, balanced=balanced, tr=2)
    assert (new.to_do, "TO DO" in new.path.read_text()) == ([], False)
    assert f"Matched {count} scans to 6 of 6 people." in new.notes
    scans = read(new)
    assert len(scans) == count
    for scan in scans:
        np.testing.assert_array_equal(scan.result.series, lab.series(int(scan.participant.age)))
        assert (scan.participant.site, scan.participant.mean_fd) == ("lab", 0.1)


def test_a_pattern_may_name_the_visit_and_scans_are_counted_once(lab):
    new, _ = draft(lab, "{}_s{}.txt", [1, 2, 3], match="{ID}_s{When}.txt")
    assert new.to_do == ["Under [scans], give the TR: 18 scans have none."]
    new.path.unlink()
    new, _ = draft(lab, "{}_ses-{}.tsv", [1, 2, 3], match="ses")
    assert new.to_do == ["Under [scans], give the TR: 18 scans have none."]


def test_bids_sessions_give_each_visit_its_age_and_are_not_called_passed_over(lab):
    for person in PEOPLE:
        ages = {"ses-a": person - 90, "ses-b": person - 80}
        rows = [{"session_id": session, "age": age} for session, age in ages.items()]
        lab.table(rows, f"bids/sub-{person}/sub-{person}_sessions.tsv")
        for session, age in ages.items():
            name = f"sub-{person}_{session}_task-rest_seg-a_timeseries.tsv"
            lab.write(f"bids/sub-{person}/{session}/func/{name}", lab.series(age))
    table = lab.table([{"participant_id": f"sub-{n}"} for n in PEOPLE], "bids/participants.tsv")
    new = init_study(table.parent, table, out=lab.folder, tr=2)
    assert not new.to_do and not any("Passed over" in note for note in new.notes)
    scans = read(new)
    assert len(scans) == 12
    for scan in scans:
        np.testing.assert_array_equal(scan.result.series, lab.series(int(scan.participant.age)))


def test_visits_that_no_column_names_are_all_taken(lab):
    for person, visit in product(PEOPLE, (1, 2)):
        lab.write(f"out/{person}_Visit{visit}.txt", lab.series(person + 9 * visit))
    table = lab.table([{"ID": person} for person in PEOPLE])
    assert len(read(init_study(lab.folder / "out", table, out=lab.folder, tr=2))) == 12


def test_files_that_count_visits_from_0_are_not_given_to_rows_that_count_from_1(lab):
    for person in PEOPLE:
        for visit in range(1 + 2 * (person < 103)):
            lab.write(f"out/{person}_s{visit}.txt", lab.series(visit))
    rows = [{"ID": person, "When": visit} for person in PEOPLE for visit in (1, 2, 3)]
    new = init_study(lab.folder / "out", lab.table(rows), out=lab.folder, tr=2)
    assert "{When}" not in new.path.read_text()


def test_a_first_matrix_without_values_hides_neither_the_set_nor_its_kind(lab):
    def fisher(age):
        z = np.arctanh(np.corrcoef(lab.series(age).T) - np.eye(6)) + np.diag([np.inf] * 6)
        return lab.text(z * (np.nan if age == 11 else 1), " ", gap="NA")

    new, _ = draft(lab, "{}_s{}.txt", [1, 2, 3], content=fisher)
    written = tomllib.loads(new.path.read_text())
    assert (written["name"], written["scans"]["kind"], len(read(new))) == ("lab", "fisher-z", 17)


@pytest.mark.parametrize("heading", ["BIDS.ID", "LabID"])
@pytest.mark.parametrize("beside", [False, True])
def test_ids_are_found_under_any_heading_of_an_id(lab, heading, beside):
    for n in range(1, 4):
        lab.write(f"series/sub-{n}.txt", lab.series(n))
    # The other id is of the same numbers only where the heading says which one names the files.
    start = 4 if heading == "BIDS.ID" else 900
    rows = [
        ({"ID": start - n} if beside else {}) | {heading: f"sub-{n}", "age": n} for n in (1, 2, 3)
    ]
    for scan in read(init_study(lab.folder / "series", lab.table(rows), out=lab.folder, tr=2)):
        np.testing.assert_array_equal(scan.result.series, lab.series(int(scan.participant.age)))
