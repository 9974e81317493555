"""Numbers in groups of digits, with either decimal mark, in synthetic tables."""

import pytest

from feddose.cohort.variables import selected
from feddose.core.errors import InputError
from feddose.study.load import load_study
from feddose.study.tables.columns import Column


def study(lab, cells, separator="\t", age="10.5", tables=""):
    path = lab.study(tables=tables)
    rows = [
        {"participant_id": n, "site": "A", "diagnosis": "ASD", "timeseries": n, "age": f'"{age}"'}
        | {"x": f'"{cell}"'}
        for n, cell in enumerate(cells.split("|"))
    ]
    lab.table(rows, separator=separator)
    return selected(load_study(path))


def numbers(loaded):
    rows = [[entry.participant] for entry in loaded.using(["x"]).entries]
    column = Column.of(rows, "x")
    assert column.meaning.kind == "number"
    return column.numbers().tolist()


@pytest.mark.parametrize(
    ("cells", "separator", "age", "expected"),
    [
        ("250|500|1,000|1,500", "\t", "10.5", [250, 500, 1000, 1500]),
        ("250|500|1.000|1.500", "\t", "10.5", [250, 500, 1000, 1500]),
        ("250|1.125", ";", "10,5", [250, 1125]),
        ("0|1,000|2,000", "\t", "10", [0, 1000, 2000]),
        ("870|1,234|2,345", "\t", "10", [870, 1234, 2345]),
        ("25,000.00|500.50", "\t", "10", [25000, 500.5]),
        ("1,590,347|990,123", ";", "10", [1590347, 990123]),
        ("1.590.347|990.123", "\t", "10.5", [1590347, 990123]),
        ("1.000,5|2.000|3,125", "\t", "10", [1000.5, 2000, 3.125]),
        ("1 000|2\u202f000,5|3\xa0000|1,125", ";", "10", [1000, 2000.5, 3000, 1.125]),
        ("1'000|-2\u2019500.25", ",", "10", [1000, -2500.25]),
        ("12,34,567|1,000", "\t", "10", [1234567, 1000]),
        ("12,500|25,000", ",", "10.5", [12500, 25000]),
        ("12,500|25,000", ";", "10", [12.5, 25]),
        ("12,500|25,000", "\t", "10,5", [12.5, 25]),
        ("12.500|25.000", ";", "10,5", [12500, 25000]),
        ("12.500|25.000", ";", "10.5", [12.5, 25]),
        ("12.500|25.000", "\t", "10", [12.5, 25]),
        ("1,234|0,567", ",", "10", [1.234, 0.567]),
        ("250|1.125", ",", "10", [250, 1.125]),
        ("1.234|56.789|120", "\t", "10.5", [1.234, 56.789, 120]),
        ("10.5|11.25|12,125", "\t", "10", [10.5, 11.25, 12.125]),
        ("750.5|1,250", "\t", "10", [750.5, 1250]),
        ("$900|$1,250.50|$12,000", "\t", "10", [900, 1250.5, 12000]),
        ("500 mg|1,000 mg|0", "\t", "10", [500, 1000, 0]),
        ("12%|7.5 %", "\t", "10", [12, 7.5]),
    ],
)
def test_a_column_decides_what_its_marks_mean(lab, cells, separator, age, expected):
    assert numbers(study(lab, cells, separator, age)) == expected


@pytest.mark.parametrize(
    ("cells", "separator", "age"),
    [("1,250|2,375", "\t", "10.5"), ("1.250|2.375", ";", "10")],
)
def test_a_column_that_cannot_be_told_stops_only_a_run_that_uses_it(lab, cells, separator, age):
    unused = study(lab, cells, separator, age)
    assert not unused.warnings
    with pytest.raises(InputError, match=r"rows 2, 3: x has .* thousands separator.*decimal_mark"):
        numbers(unused)
    with pytest.raises(InputError, match="thousands separator"):
        study(lab, cells, separator, age, "analysis.only = ['x<2']")
    other = ".,"[cells[1] == "."]
    assert numbers(study(lab, cells, separator, age, f"decimal_mark = '{other}'")) == [1250, 2375]
    by_column = f"decimal_mark.x = '{cells[1]}'"
    assert numbers(study(lab, cells, separator, age, by_column)) == [1.25, 2.375]


def test_a_standard_column_has_thousands_only_in_a_small_unit(lab):
    assert study(lab, "1", ",", "12,125").entries[0].participant.age == 12.125
    assert study(lab, "1", ",", "1,461", "units.age = 'days'").entries[0].participant.age == 4


def test_a_code_may_be_written_in_groups(lab):
    assert numbers(study(lab, "500|1,000|9,999", tables="gaps.x = [9999]"))[:2] == [500, 1000]


def test_in_a_private_study_no_number_depends_on_another_row(lab):
    for others in "|500", "|0,5":
        loaded = study(lab, f"1,000{others}", tables="privacy.epsilon = 1.0")
        assert loaded.entries[0].participant.columns["x"] is None
        assert "thousands separator" in loaded.using(["x"]).warnings[0]


def test_wide_digits_and_long_exponents_are_numbers(lab):
    assert numbers(study(lab, "\uff12\uff10|2.5E-005")) == [20, 2.5e-5]


@pytest.mark.parametrize("cells", ["(6.0)|(4.5)|3", "6.0-|4.5-|3"])
def test_what_may_be_a_negative_number_is_no_level(lab, cells):
    with pytest.raises(InputError, match=r"rows 2, 3: .* with a minus before it"):
        numbers(study(lab, cells))


@pytest.mark.parametrize(
    "cells",
    [
        "44259|44519",
        "2021-03-04|2021-11-19 00:00:00",
        "2021/3/4|2021-11-19T01:00:00+01:00",
        "04/03/2021|19/11/2021",
        "3/4/21|11/19/21 12:00 AM",
        "04.03.2021|19 November 2021",
        "04MAR2021|Nov 19, 2021",
    ],
)
def test_a_date_is_a_number_of_days_however_it_is_written(lab, cells):
    assert numbers(study(lab, cells)) == [44259, 44519]


def test_dates_select_and_stop_where_day_and_month_cannot_be_told(lab):
    for only in "x<2021-06-01", "x=2021-03-04":
        chosen = study(lab, "04/03/2021|19/11/2021", tables=f"analysis.only = ['{only}']")
        assert numbers(chosen) == [44259]
    with pytest.raises(InputError, match=r"row 2: .*'04/03/2021', in which the day and the month"):
        numbers(study(lab, "04/03/2021|05/05/2021"))
