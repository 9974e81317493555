"""Any column of a synthetic table: its type, levels, unit and missing values, and selections."""

import json
import operator
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddose import check_study
from feddose.cohort.people import People
from feddose.cohort.variables import column_of, confound, group_of, selected, spelled_out
from feddose.core.errors import InputError
from feddose.study.load import load_study
from feddose.study.spec.settings import Subgroups
from feddose.study.spec.study_file import parse_settings
from feddose.study.tables.columns import Column


def study(lab, tables="", **columns):
    rows = lab.rows(len(next(iter(columns.values()))))
    rows = [
        row | {name: values[n] for name, values in columns.items()} for n, row in enumerate(rows)
    ]
    return lab.study(rows, tables)


def people(lab, *arguments, **columns):
    return People.from_scans(lab.screen(study(lab, *arguments, **columns)).scans)


def asking(loaded, *only):
    return replace(loaded, settings=parse_settings({"analysis": {"only": only}}, source="a test"))


def kept(loaded, *only, **options):
    entries = selected(asking(loaded, *only), **options).entries
    return "".join(entry.participant.participant_id[1:] for entry in entries)


@pytest.fixture(scope="module")
def loaded(module_lab):
    """Ages are 10.5 to 15.5, sites AABBAA and sexes FMFMFM."""
    columns = {
        "score": [1, "2,50", 10, 777, "", -4],
        "hand": ["L", "r", "R", "n/a", "L", "both"],
        "band": ["<50k", ">50k"] * 3,
        "over>18": "ynnnnn",
        "mixed": [1, 2, "high", 4, 5, 6],
        "wait": [6, "1 year", "18 months", 24, 30, 36],
    }
    return load_study(study(module_lab, "gaps.Score = [777]\nunits.wait = 'months'", **columns))


@pytest.mark.parametrize(
    ("only", "who"),
    [
        *((form, "23") for form in ("site!=A", "site != a", "site<>A", "site~=A", "site ≠ 'A'")),
        *((form, "23") for form in ("site==B", 'site == "B"', "site=B")),
        ("age<12.5", "01"),
        ("age <= 12,5", "012"),
        ("age≥14.5", "45"),
        ("age>174 months", "5"),
        ("age>=11 ; age<14", "123"),
        ("age>11 ; age!=12.5 ; age<15 ; sex=male", "13"),
        ("sex!=female", "135"),
        ("score>2", "12"),
        ("score>-5", "0125"),
        ("score=2.5", "1"),
        ("score!=1", "125"),
        ("score!=3", "0125"),
        ("score=n/a", "34"),
        ("score!=NA", "0125"),
        ("hand!=R", "045"),
        ("hand!=R ; hand!=L", "5"),
        ("hand=R ; hand=both", "125"),
        ("band=<50k", "024"),
        ("over>18=y", "0"),
        ("wait<=1.5 years", "012"),
    ],
)
def test_a_condition_keeps_whom_it_says(loaded, only, who):
    assert kept(loaded, *only.split(" ; ")) == who


@pytest.mark.parametrize(
    ("only", "cause"),
    [
        ("hand<R", "not a plain number"),
        ("hand<3", "holds words"),
        ("mixed>3", "holds words: 'high'"),
        ("age=>12", "not a plain number"),
        ("age>=12 & age<=18", "one comparison at a time"),
        ("score<1,000", "not a plain number"),
        ("12<=age<=18", "no column '12'"),
        ("!site=A", "not understood"),
        ("site+=A", "not understood"),
        ("site! =A", "not understood"),
        ("site!=Z", "Nobody's site is 'Z'"),
        ("site!=A,B", "a condition of its own"),
        ("age<11 ; age>14", "Nobody meets"),
        ("age<", "COLUMN=VALUE"),
    ],
)
def test_a_doubtful_condition_is_refused(loaded, only, cause):
    with pytest.raises(InputError, match=cause):
        kept(loaded, *only.split(" ; "))


@given(st.sampled_from(["lt", "le", "gt", "ge", "ne"]), st.sampled_from([-9, -4, 1, 2.5, 3, 10]))
def test_comparisons_are_python_s_and_leave_out_the_missing(loaded, name, bound):
    sign = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "ne": "!="}[name]
    scores = {"0": 1, "1": 2.5, "2": 10, "5": -4}
    expected = "".join(
        who for who, score in scores.items() if getattr(operator, name)(score, bound)
    )
    assert kept(loaded, f"score{sign}{bound}", private=True) == expected


def test_those_left_out_for_a_missing_value_are_counted(loaded):
    selection = selected(asking(loaded, "score>2"))
    assert "leaves out 2 people whose score is missing" in selection.warnings[-1]
    reasons = Counter(each.reason for each in selection.excluded)
    assert reasons == {"score is not > 2": 2, "score is missing": 2}


def test_a_site_may_lack_a_value_and_a_private_plan_refuses_no_data(loaded):
    assert kept(loaded, "site!=Z", whole=False) == "012345"
    for only, who in ("hand=Z", ""), ("age>99", ""), ("mixed>3", "345"):
        with pytest.raises(InputError):
            kept(loaded, only, whole=False)
        assert kept(loaded, only, whole=False, private=True) == who


def test_a_condition_is_stored_as_it_was_typed(loaded):
    typed = ("site != A", "age<=x", "a==b")
    assert asking(loaded, *typed).settings.model_dump()["analysis"]["only"] == typed


def test_a_standard_column_answers_to_its_heading_unless_it_was_converted(lab):
    tables = "columns = { iq = 'FIQ', age = 'age_months' }\ngaps.FIQ = [999]"
    loaded = load_study(study(lab, tables, FIQ=[80, 999, 120], age_months=[24, 36, 48]))
    assert (kept(loaded, "fiq>100"), kept(loaded, "age<3")) == ("2", "0")
    with pytest.raises(InputError, match="converted to years"):
        kept(loaded, "age_months<30")


def test_a_code_under_gaps_is_missing_for_every_option(lab):
    cohort = people(lab, "gaps.income = [777, 99.9]", income=[1, "777.0", "99,90", 2])
    for numbers in column_of(cohort, "Income").numbers(), confound(cohort, "income"):
        np.testing.assert_array_equal(numbers, [1, np.nan, np.nan, 2])
    groups = spelled_out(Subgroups(column="income"), cohort)
    assert group_of(cohort, groups).tolist() == [0, -1, -1, 1]


def test_check_warns_of_codes_in_any_column_and_tries_the_options(lab):
    path = study(lab, "privacy.minimum_group = 2", x=[1, 2, 777, 999])
    check = check_study(path)
    assert (check.problems, sum("[777, 999]" in text for text in check.warnings)) == ([], 1)
    for option, cause in (
        ("only=['x>0']", "[777, 999]"),
        ("only=['x<0']", "Nobody meets"),
        ("adjust_for=['y']", "no column 'y'"),
    ):
        assert cause in check_study(path, overrides=[f"analysis.{option}"]).problems[0]


def test_types_and_levels_come_from_the_study_file_then_the_sidecar_then_the_cells(lab):
    levels = {"1": "low", "2": "high", "7": "Refused"}
    lab.write("participants.json", json.dumps({"b": {"Levels": levels}, "a": {"Units": "mg"}}))
    columns = {"a": [1, "2 mg", 7], "b": [1, 2, 7], "c": [1, 2, 7], "d": ["NA", "EU", "eu"]}
    cohort = people(lab, "types.c = 'factor'\nlevels.d = ['NA', 'EU']", **columns)
    a, b, c, d = (column_of(cohort, name) for name in "abcd")
    assert [each.meaning.kind for each in (a, b, c, d)] == ["number", *["factor"] * 3]
    assert (a.meaning.reading, a.numbers().tolist()) == ("1 to 7 mg", [1, 2, 7])
    warnings = load_study(lab.folder / "study.toml").using(["b"]).warnings
    assert "'b' = [7] under [gaps]" in warnings[0]
    assert (d.levels(), d.places(d.levels()).tolist()) == (["NA", "EU"], [0, 1, 1])
    with pytest.raises(InputError, match="numbers or two levels"):
        confound(cohort, "c")


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ("gaps.scores = [9]", "gaps.scores names a column.*Did you mean 'score'"),
        ("units.scroe = 'mg'", "units.scroe names a column"),
        ("types.score = 'number'", "row 3: score is 'x', no number"),
        ("levels.score = [1]", "row 3: score is 'x'"),
        ("types.tr = 'factor'", "cannot change a standard column"),
        ("types.score = 'int'", "'number' or 'factor'"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(lab, tables, cause):
    with pytest.raises(InputError, match=cause):
        load_study(study(lab, tables, score=[1, "x"])).using(["score"])


def test_words_among_numbers_are_warned_of(lab):
    loaded = load_study(study(lab, x=[1, 2, "<5"]), overrides=["reporting.subgroups=['x']"])
    assert "words among its numbers" in loaded.warnings[0]


def column(loaded, name):
    return Column.of([[entry.participant] for entry in loaded.entries], name)


GROUPS = """diagnosis = { case = ["SZ", "BP"], control = ["well"] }\n"""


def three_groups(lab, tables="", need="optional", cells=("SZ", "well", "BP", "sz", "SZ", "?")):
    rows = [row | {"diagnosis": cell} for row, cell in zip(lab.rows(6), cells, strict=True)]
    return load_study(lab.study(rows, GROUPS + tables, diagnosis=""), need_diagnosis=need)


@pytest.mark.parametrize(
    ("only", "who"),
    [
        ("diagnosis=case", "0234"),
        ("diagnosis=Controls", "1"),
        ("diagnosis!=case", "15"),
        ("diagnosis=sz", "034"),
        ("diagnosis=control ; diagnosis=BP", "12"),
    ],
)
def test_the_diagnosis_selects_by_its_group_or_by_its_code(lab, only, who):
    assert kept(three_groups(lab), *only.split(" ; ")) == who


def test_a_diagnosis_in_no_list_stops_only_a_run_that_needs_its_label(lab):
    loaded = selected(three_groups(lab))
    assert [entry.participant.label for entry in loaded.entries] == [1, 0, 1, 1, 1, None]
    assert [(each.bears_on, "'?'" in each) for each in loaded.warnings] == [("diagnosis", True)]
    with pytest.raises(InputError, match=r"row 7: the diagnosis '\?'"):
        three_groups(lab, need=True)
    assert len(selected(three_groups(lab, "analysis.only = ['age<15']", need=True)).entries) == 5


def test_a_missing_diagnosis_that_is_not_selected_stops_nothing(lab):
    cells = "SZ", "well", "", "n/a", "?", "BP"
    only = "analysis.only = ['diagnosis=case', 'diagnosis=control']"
    assert len(selected(three_groups(lab, only, need=True, cells=cells)).entries) == 3


def test_the_diagnosis_has_its_own_levels_with_the_controls_first(lab):
    assert column(three_groups(lab), "diagnosis").levels() == ["well", "?", "BP", "SZ"]
    listed = three_groups(lab, "levels.diagnosis = ['BP', '?', 'SZ', 'well']")
    assert column(listed, "diagnosis").levels() == ["BP", "?", "SZ", "well"]
    assert [entry.participant.label for entry in listed.entries] == [1, 0, 1, 1, 1, None]
    graded = three_groups(lab, "types.diagnosis = 'number'", cells="012012")
    assert column(graded, "diagnosis").meaning.kind == "number"


@pytest.mark.parametrize(
    "levels",
    [
        ["HC", "AD", "bp", "SZ"],
        ["Placebo", "5", "10", "drug"],
        ["-1", "0.25", "0.5", "10"],
        ["arm 2", "Arm10", "Ecole", "étude", "Zoo"],
        ["<18", "18-25", "26 to 99", "100+"],
        ["A", "A+", "A-"],
    ],
)
def test_levels_come_in_a_stated_order(lab, levels):
    for respelt in str, str.upper, str.lower:
        loaded = load_study(study(lab, x=[*map(respelt, levels[::-1])]))
        assert column(loaded, "x").levels() == [*map(respelt, levels)]


def test_a_level_is_one_in_any_spelling_and_has_its_commonest(lab):
    cells = ["non-smoker", "Non smoker", "smoker", "Non smoker", "nonsmoker", "Smöker.", "smoker"]
    smoking = column(load_study(study(lab, x=cells)), "x")
    assert smoking.levels() == ["Non smoker", "smoker"]
    assert smoking.places(smoking.levels()).tolist() == [0, 0, 1, 0, 0, 1, 1]


def test_rows_that_are_not_selected_count_for_nothing(lab):
    columns = {"dose": [1, 2, "high", "low", 3, 4], "x": [1, 2, 999, 3, 3, 4], "hand": "RLxxLR"}
    loaded = load_study(study(lab, "levels.hand = ['R', 'L']", **columns))
    assert column(selected(loaded), "dose").meaning.kind == "factor"
    for name in "x", "hand":
        with pytest.raises(InputError, match="row"):
            selected(loaded).using([name])
    at_one_site = selected(asking(loaded, "site=A")).using(list(columns))
    assert column(at_one_site, "dose").meaning.kind == "number"
    assert not at_one_site.warnings


def test_a_cell_that_cannot_be_read_stops_a_selection_and_no_run_that_ignores_it(lab):
    loaded = load_study(study(lab, iq=[100, 9999, 90], sex="F1M"), need_diagnosis="optional")
    assert kept(loaded) == "012"
    for only in "iq>95", "sex=F":
        with pytest.raises(InputError, match="row 3"):
            kept(loaded, only)
    assert kept(loaded, "iq>95", private=True) == "0"


@pytest.mark.parametrize(
    "bands",
    [
        ["22-25", "26-30", "31-35", "36+"],
        ["<18", "18\N{EN DASH}24", "25 to 64 years", "65 and over"],
        ["[8, 10)", "[10, 12)", "[12, 14)", "[14, Inf)"],
        ["20s", "30s", "40s", "50s"],
    ],
)
@pytest.mark.parametrize("name", ["age", "iq"])
def test_bands_are_a_factor_and_no_number(lab, name, bands):
    loaded = selected(load_study(study(lab, **{name: bands[::-1]})))
    assert {getattr(entry.participant, name) for entry in loaded.entries} == {None}
    assert (column(loaded, name).meaning.kind, column(loaded, name).levels()) == ("factor", bands)
    assert kept(loaded, f"{name}={bands[-1]}") == "0"
    with pytest.raises(InputError, match="holds bands"):
        kept(loaded, f"{name}<30")


def test_bands_may_be_codes_or_one_sites_and_take_no_bound(lab):
    mixed = load_study(study(lab, age=[21, 34, "20-29", "30-39"]))
    assert [entry.participant.age for entry in mixed.entries] == [21, 34, None, None]
    assert column(selected(asking(mixed, "site=A")), "age").meaning.kind == "number"
    with pytest.raises(InputError, match=r"no bound under \[exclude\]"):
        selected(load_study(study(lab, "exclude.age_below = 25", age=["20-29", "30-39"])))
    declared = load_study(study(lab, "types.age = 'factor'", age=[1, 2]))
    lab.write("participants.json", json.dumps({"age": {"Levels": {"1": "18-25", "2": "26-40"}}}))
    for coded in declared, load_study(study(lab, age=[1, 2])):
        assert [entry.participant.age for entry in coded.entries] == [None, None]
        assert column(coded, "age").levels() == ["1", "2"]
