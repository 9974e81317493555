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
from feddose.study.tables.meanings import likely_codes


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
    for overrides in [], ["analysis.only=['x>0']"]:
        check = check_study(path, overrides=overrides)
        assert (check.problems, sum("[777, 999]" in text for text in check.warnings)) == ([], 1)
    for option, cause in ("only=['x<0']", "Nobody meets"), ("adjust_for=['y']", "no column 'y'"):
        assert cause in check_study(path, overrides=[f"analysis.{option}"]).problems[0]


@pytest.mark.parametrize(
    "option", ["analysis.only=['x>0']", "analysis.adjust_for=['X']", "reporting.subgroups=['x']"]
)
def test_likely_codes_are_warned_of_where_the_column_is_used(lab, option):
    path = study(lab, x=[1, 2, 777, 999])
    assert not load_study(path).warnings
    (warning,) = selected(load_study(path, overrides=[option])).warnings
    assert "'x' = [777, 999] under [gaps]" in warning
    settled = load_study(path, overrides=[option, "gaps.x=[777,999]"])
    assert "look like codes" not in " ".join(settled.warnings)


@pytest.mark.parametrize(
    ("ordinary", "codes"),
    [
        (range(1, 11), ["777", "999"]),
        (range(1, 11), ["77", "98", "99"]),
        (range(1, 6), ["9"]),
        (range(2), ["-9", "9"]),
        (range(5), ["-1"]),
        (range(30), ["-99", "-9", "999.9"]),
        (range(-20, 20), ["-888", "9999"]),
        (range(20_000, 90_000, 5000), ["999", "999999"]),
        (["yes", "no"], ["Don't know", "refused"]),
        (range(70, 131), []),
        (range(100), []),
        (range(1, 10), []),
        (range(-3, 4), []),
        (range(500, 1200), []),
        ([0, 1, 2, 4, 5, 6, 7, 9], []),
    ],
)
def test_codes_are_told_from_values(ordinary, codes):
    assert likely_codes(Counter([*map(str, ordinary), *codes]), {}) == codes


def test_types_and_levels_come_from_the_study_file_then_the_sidecar_then_the_cells(lab):
    levels = {"1": "low", "2": "high", "7": "Refused"}
    lab.write("participants.json", json.dumps({"b": {"Levels": levels}, "a": {"Units": "mg"}}))
    columns = {"a": [1, "2 mg", 7], "b": [1, 2, 7], "c": [1, 2, 7], "d": ["NA", "EU", "eu"]}
    cohort = people(lab, "types.c = 'factor'\nlevels.d = ['NA', 'EU']", **columns)
    a, b, c, d = (column_of(cohort, name) for name in "abcd")
    assert [each.meaning.kind for each in (a, b, c, d)] == ["number", *["factor"] * 3]
    assert (a.meaning.reading, a.numbers().tolist()) == ("1 to 7 mg", [1, 2, 7])
    assert "'b' = [7] under [gaps]" in b.meaning.warnings[0]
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
        ("types.age = 'factor'", "cannot change a standard column"),
        ("types.score = 'int'", "'number' or 'factor'"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(lab, tables, cause):
    with pytest.raises(InputError, match=cause):
        load_study(study(lab, tables, score=[1, "x"]))


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [([1, 2, "<5"], "words among its numbers"), (["12,000", 900], "groups thousands")],
)
def test_numbers_that_may_be_misread_are_warned_of(lab, cells, doubt):
    overrides = ["reporting.subgroups=['x']"]
    assert doubt in load_study(study(lab, x=cells), overrides=overrides).warnings[0]
