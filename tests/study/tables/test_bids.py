"""The sessions and phenotypes of a synthetic BIDS dataset, joined to its participants table."""

import json

import pytest

from feddose.cohort.variables import selected
from feddose.core.errors import InputError
from feddose.study.load import load_study
from feddose.study.tables.columns import cell
from feddose.study.tables.sheets import read_sheet


def write(lab, name, text):
    lab.write(name, text.replace(" ", "\t").replace("|", "\n") + "\n")


@pytest.fixture
def dataset(lab):
    """Two people with two sessions each."""
    write(lab, "participants.tsv", "participant_id age sex|sub-01 8 F|sub-02 9 M")
    for person in "12":
        for session in "12":
            lab.write(f"out/sub-0{person}/ses-{session}/scan.tsv", person + session)
    top = "participants = 'participants.tsv'\nsite = 'A'\n"
    lab.write("study.toml", top + "scans.files = 'out/sub-{participant_id}/*/*.tsv'\n")
    return lab


def sessions(lab, heading="age", first="8|ses-2 11", second="9|ses-2 13"):
    for person, rows in ("01", first), ("02", second):
        write(lab, f"sub-{person}/sub-{person}_sessions.tsv", f"session_id {heading}|ses-1 {rows}")


def load(lab, *overrides):
    path = lab.folder / "study.toml"
    return selected(load_study(path, overrides=overrides, need_diagnosis="optional"))


def column(lab, name, *overrides):
    study = load(lab, *overrides).using([name])
    return [cell(entry.participant, name) for entry in study.entries]


@pytest.mark.parametrize("heading", ["age", "Age", "age_at_scan", "age_years"])
def test_a_sessions_age_beats_the_persons(dataset, heading):
    sessions(dataset, heading)
    assert column(dataset, "age") == ["8.0", "11.0", "9.0", "13.0"]
    assert column(dataset, "sex") == [*"FFMM"]
    assert column(dataset, "age", "analysis.only=['session_id=ses-2']") == ["11.0", "13.0"]
    assert column(dataset, "age", "scans.files='out/sub-{participant_id}/ses-2/*'") == [
        "11.0",
        "13.0",
    ]


def test_a_session_without_a_value_takes_neither_the_persons_nor_anothers(dataset):
    sessions(dataset, first="n/a|ses-2 11", second="9|ses-2 n/a")
    assert column(dataset, "age") == [None, "11.0", "9.0", None]


@pytest.mark.parametrize("heading", ["age", "age_months"])
def test_a_sessions_unit_is_its_own(dataset, heading):
    dataset.write("sessions.json", json.dumps({"age": {"Units": "months"}}))
    write(dataset, "sub-01/sub-01_sessions.tsv", f"session_id {heading}|ses-1 96|ses-2 132")
    assert column(dataset, "age") == ["8.0", "11.0", "9.0", "9.0"]


def test_one_table_may_list_everybodys_sessions(dataset):
    rows = "sub-01 ses-1 1|sub-01 ses-2 2|sub-02 ses-1 3|sub-02 ses-2 4|sub-03 ses-1 5"
    write(dataset, "sessions.tsv", f"participant_id session_id x|{rows}")
    assert column(dataset, "x") == [*"1234"]


def test_phenotypes_are_joined_by_person_or_by_session_with_their_sidecars(dataset):
    write(dataset, "phenotype/hand.tsv", "participant_id hand|02 2|01 1")
    dataset.write("phenotype/hand.json", json.dumps({"hand": {"Levels": {"1": "R", "2": "L"}}}))
    rows = "sub-01 ses-1 5|sub-01 ses-phone 6|sub-02 ses-2 7"
    write(dataset, "phenotype/bdi.tsv", f"participant_id session_id bdi|{rows}")
    assert column(dataset, "hand") == [*"1122"]
    assert column(dataset, "bdi") == ["5", None, None, "7"]
    assert column(dataset, "age") == ["8.0", "8.0", "9.0", "9.0"]
    assert {each.name: each.kind for each in load(dataset).columns}["hand"] == "factor"
    assert read_sheet(dataset.folder / "participants.tsv", ["participant_id"]).find("bdi")


def test_a_questionnaire_at_another_session_leaves_the_persons_age(dataset):
    write(dataset, "phenotype/a.tsv", "participant_id session_id age|sub-01 ses-phone 15")
    assert column(dataset, "age") == ["8.0", "8.0", "9.0", "9.0"]


def test_rows_that_name_their_own_files_get_their_own_sessions(dataset):
    sessions(dataset)
    rows = "|".join(f"sub-01 8 out/sub-01/ses-{session}/scan.tsv" for session in "21")
    write(dataset, "participants.tsv", f"participant_id age timeseries|{rows}")
    dataset.write("study.toml", "participants = 'participants.tsv'\nsite = 'A'\n")
    assert column(dataset, "age") == ["8.0", "11.0"]


def test_tables_that_disagree_stop_a_run_that_uses_the_column(dataset):
    write(dataset, "phenotype/a.tsv", "participant_id total sex|sub-01 1 F|sub-02 2.0 M")
    write(dataset, "phenotype/b.tsv", "participant_id total|sub-01 3|sub-02 2")
    assert column(dataset, "sex") == [*"FFMM"]
    with pytest.raises(InputError, match=r"a\.tsv, row 2: total is '1' here, and '3' in b\.tsv"):
        column(dataset, "total")


def test_a_fault_is_placed_in_its_own_file(dataset):
    sessions(dataset, second="9|ses-2 999")
    with pytest.raises(InputError, match=r"sub-02_sessions\.tsv, row 3: age is '999'"):
        column(dataset, "age")


def test_a_damaged_questionnaire_is_named_and_damaged_sessions_stop_the_study(dataset):
    write(dataset, "phenotype/a.tsv", "subject total|sub-01 1")
    assert "the columns of a.tsv are not joined" in load(dataset).warnings[0]
    sessions(dataset, first="8 9 10")
    with pytest.raises(InputError, match=r"sub-01_sessions\.tsv, row 2"):
        load(dataset)
