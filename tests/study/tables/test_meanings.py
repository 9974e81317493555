"""Codes, units and gaps of synthetic participants tables, and several rows for a person."""

import json

import pytest

from feddose.cohort.variables import selected
from feddose.core.errors import InputError
from feddose.study.load import load_study


def load(lab, tables="", **columns):
    count = len(next(iter(columns.values())))
    rows = [
        {key: row[key] for key in ("participant_id", "site", "diagnosis", "timeseries")}
        | {key: cells[n] for key, cells in columns.items()}
        for n, row in enumerate(lab.rows(count))
    ]
    without_codes = {"diagnosis": ""} if "diagnosis" in tables else {}
    return selected(load_study(lab.study(rows, tables, **without_codes)))


def values(study, name):
    return [getattr(entry.participant, name) for entry in study.entries]


@pytest.mark.parametrize(
    "mark", [".", ".a", ".Z", "._", "R", "_", "#NULL!", "#DIV/0!", "-1.79769313486232E+308", " "]
)
def test_each_programs_mark_is_a_gap(lab, mark):
    assert values(load(lab, age=[mark, 9]), "age") == [None, 9]


def test_a_column_of_letters_is_not_a_column_of_gaps(lab):
    with pytest.raises(InputError, match="age is 'F'"):
        load(lab, age="FM")


def test_a_labs_own_mark_is_a_gap_in_its_column_alone(lab):
    columns = {"age": [99, 9], "iq": [99, 110]}
    with pytest.raises(InputError, match=r"row 2: The column 'age' has '99'.*'age' = \[99\] under"):
        load(lab, **columns)
    study = load(lab, "gaps.age = [99]", **columns)
    assert (values(study, "age"), values(study, "iq")) == ([None, 9], [99, 110])


def test_a_declared_code_beats_every_default(lab):
    study = load(lab, "sex = { female = ['M', '-'], male = 'H' }", sex="MH-.")
    assert values(study, "sex") == ["F", "M", "F", None]
    with pytest.raises(InputError, match="all read as male"):
        load(lab, "sex.male = 'H'", sex="MH")
    codes = "diagnosis = { case = 'ASD', control = 'NA' }"
    assert values(load(lab, codes, diagnosis=["ASD", "NA"]), "label") == [1, 0]
    with pytest.raises(InputError, match="the diagnosis 'n/a'"):
        load(lab, codes, diagnosis=["ASD", "NA", ""])


def test_a_sidecars_levels_give_the_sexes_unless_the_study_file_does(lab):
    levels = {"1": "Male", "2": {"Description": "female"}}
    lab.write("participants.json", json.dumps({"sex": {"Levels": levels}}))
    assert values(load(lab, sex="12"), "sex") == ["M", "F"]
    assert values(load(lab, "sex = { female = 1, male = 2 }", sex="12"), "sex") == ["F", "M"]


@pytest.mark.parametrize(
    ("heading", "cell", "entry", "tables", "years"),
    [
        ("age", 30, {"Units": "month"}, "", 2.5),
        ("age", 1461, {"Units": "Days since birth"}, "", 4),
        ("age", 30, {"Description": "Age in months"}, "", 2.5),
        ("age", 30, {"Description": "Age on the day of the 6 months visit"}, "", 30),
        ("age", 30, {"Units": "month"}, "units.age = 'years'", 30),
        ("age", 30, {}, "units.age = 'mo'", 2.5),
        ("age", "30 months", {}, "", 2.5),
        ("age", "3 y", {"Units": "month"}, "", 3),
        ("Age (months)", 30, {}, "", 2.5),
        ("age_at_6_months", 30, {}, "", 30),
        ("interview_age", 150, {}, "", 12.5),
    ],
)
def test_an_age_is_converted_from_its_stated_unit(lab, heading, cell, entry, tables, years):
    lab.write("participants.json", json.dumps({heading: entry}))
    study = load(lab, f"columns.age = '{heading}'\n{tables}", **{heading: [cell]})
    assert values(study, "age") == [years]


def test_times_in_milliseconds_become_seconds(lab):
    lab.write("participants.json", '{"tr": {"Units": "ms"}, "echo_time": {"Units": "ms"}}')
    (entry,) = load(lab, tr=[800], echo_time=[30]).entries
    assert (entry.stated_trs[0][0], entry.participant.echo_time) == (0.8, 0.03)


def test_a_unit_in_doubt_is_never_passed_over(lab):
    lab.write("participants.json", '{"age": {"Units": "moons"}, "age_months": {"Units": "year"}}')
    with pytest.raises(InputError, match="unknown unit 'moons'"):
        load(lab, age=[30])
    with pytest.raises(InputError, match=r"in years by participants.json's Units and in months by"):
        load(lab, "columns.age = 'age_months'", age_months=[30])
    lab.write("participants.json", '{"age": {"Units": "mon')
    with pytest.raises(InputError, match=r"participants\.json cannot be read"):
        load(lab, age=[30])
    assert values(load(lab, "units.age = 'months'", age=[30]), "age") == [2.5]


def test_a_site_is_one_however_its_number_is_written(lab):
    assert values(load(lab, site=["1", "1.0", "01", "1"]), "site") == ["1"] * 4


def test_a_site_is_one_in_any_punctuation_unless_the_study_file_names_both(lab):
    sites = ["UM_1", "UM 1", "um1", "UM 1", "1-1", "11"]
    assert values(load(lab, site=sites), "site") == [*["UM 1"] * 4, "1-1", "11"]
    assert values(load(lab, "exclude.sites = ['UM_1']", site=sites), "site") == ["1-1", "11"]
    both = "levels.site = ['UM_1', 'UM 1']"
    assert values(load(lab, both, site=sites[:2]), "site") == ["UM_1", "UM 1"]


def test_the_study_says_how_each_column_was_understood(lab):
    study = load(lab, "units.age = 'months'", age=[30, 60, ".a"], sex="fMf", note="abc")
    columns = {column.heading: column for column in study.columns}
    assert columns["age"].reading == "2.5 to 5 years, from months as the study file says"
    assert (columns["age"].gaps, columns["note"].role) == (1, None)
    assert [
        (c.text, c.meaning, c.rows) for n in ("diagnosis", "sex") for c in columns[n].codes
    ] == [
        ("ASD", "case", 2),
        ("control", "control", 1),
        ("M", "male", 1),
        ("f", "female", 2),
    ]


def redcap(lab, rows, scans=""):
    path = lab.study(tables="", diagnosis="")
    lab.write("participants.tsv", "\n".join(["participant_id,event,site,diagnosis,sex,age", *rows]))
    path.write_text(
        path.read_text() + "diagnosis = { case = 'ASD', control = 'TD', exclude = 'n/a' }\n"
        f"[scans]\nfiles = 'p{{participant_id}}.tsv'\n{scans}"
    )
    return load_study(path)


@pytest.mark.parametrize("order", [1, -1])
def test_a_persons_rows_are_merged_and_nobody_is_also_left_out(lab, order):
    rows = ["0,start,A,ASD,F,", "1,start,A,TD,M,", "0,mri,,,female,9", "1.0,mri,A,,,10"]
    study = redcap(lab, [*rows, "2,start,A,,M,", "2,mri,A,,,8", "3,start,A,TD,M,"][::order])
    assert [values(study, name) for name in ("label", "sex", "age")] == [
        [1, 0, 0],
        ["F", "M", "M"],
        [9, 10, None],
    ]
    assert [(e.participant_id, e.kind) for e in study.excluded] == [("2", "excluded diagnosis")]


def test_rows_that_disagree_are_refused_until_the_visit_is_named(lab):
    rows = ["0,start,A,ASD,F,8", "0,mri,A,,,9", "1,start,A,TD,M,7"]
    with pytest.raises(InputError, match=r"'0' has several rows.*age as .*rows 2, 3.*visit ="):
        redcap(lab, rows)
    study = redcap(lab, rows, "visit = { event = 'MRI' }")
    assert (values(study, "age"), values(study, "label")) == ([9], [1])
    assert [(e.participant_id, e.kind) for e in study.excluded] == [("1", "no scan")]
    with pytest.raises(InputError, match=r"scans\.visit lists 'mr'"):
        redcap(lab, rows, "visit = { event = 'mr' }")


def test_runs_share_the_persons_facts_and_keep_their_own(lab):
    study = load(
        lab,
        participant_id="ppp",
        site=["A", "", ""],
        diagnosis=["", "", "ASD"],
        timeseries=["p0.tsv", "p1.tsv", ""],
        age=["", 9, ""],
        mean_fd=[0.2, "", ""],
    )
    assert [values(study, name) for name in ("label", "age", "mean_fd")] == [
        [1, 1],
        [9, 9],
        [0.2, None],
    ]
    assert study.excluded == ()


def test_a_row_of_descriptions_is_no_person_but_a_person_with_a_long_name_is(lab):
    columns = {"site": ["Place of the visit", "A"], "age": ["Age in months at the visit", 30]}
    described = {"diagnosis": ["Study group", "ASD"], "timeseries": ["timeseries", "p1.tsv"]}
    study = load(lab, participant_id=["Subject ID in the lab", "p1"], **columns, **described)
    assert (values(study, "age"), study.excluded) == ([2.5], ())
    study = load(lab, participant_id=["A B", "C D"], site=["St Ann", "B"], note=["a b", "c"])
    assert values(study, "participant_id") == ["A B", "C D"]
