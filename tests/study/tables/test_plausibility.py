"""Missing-value codes, slips and wrong units in synthetic columns."""

from collections import Counter

import numpy as np
import pytest

from feddose.cohort.variables import selected
from feddose.core.errors import InputError
from feddose.study.load import load_study, require_learnable
from feddose.study.tables.plausibility import likely_codes


def study(lab, tables="", need="optional", **columns):
    """No scan is read, so none is written."""
    people = range(len(next(iter(columns.values()))))
    rows = [
        {"participant_id": f"p{n:03}", "site": "A", "diagnosis": "ASD", "timeseries": f"p{n}.tsv"}
        | {name: values[n] for name, values in columns.items()}
        for n in people
    ]
    return load_study(lab.study(rows, tables), need_diagnosis=need)


def certain(cells):
    return [text for text, is_sure in likely_codes(Counter(map(str, cells)), {}).items() if is_sure]


@pytest.mark.parametrize(
    ("ordinary", "codes"),
    [
        (range(1, 11), [777, 999]),
        (range(1, 11), [77, 98, 99]),
        ([*range(1, 6)] * 3, [9, 9]),
        ([0, 1] * 5, [-9, 9, 9]),
        (range(30), [-99, -9, 999.9]),
        (range(23), [99]),
        (range(60), [99, 99, 99]),
        (range(70, 131), [-1]),
        (range(40), [-1, -1, -1]),
        (range(100), [-9]),
        (range(-20, 20), [-888, 9999]),
        (np.linspace(-2.5, 2.5, 30), [-9, 99]),
        (range(20_000, 90_000, 5000), [999, 999999]),
        (range(300, 1500, 7), [999] * 6),
    ],
)
def test_codes_are_told_from_values(ordinary, codes):
    assert certain([*ordinary, *codes]) == [*dict.fromkeys(map(str, codes))]


@pytest.mark.parametrize(
    "cells",
    [
        range(70, 131),
        range(100),
        range(1, 10),
        range(-3, 4),
        range(500, 1200),
        [0, 1, 2, 4, 5, 6, 7, 9],
        [0, 3, 9] * 10,
        [0] * 30 + [1] * 12 + [2] * 4 + [3, 9, 9],
        [90, 91, 92, 93, 99],
        [-1, *range(12)],
        [-9, -6, -2, *range(20)],
        [*range(40, 85), 99, 99],
        [0, 9] * 5,
    ],
)
def test_true_values_stop_nothing(cells):
    assert not certain(cells)


def test_seeded_scores_are_hardly_ever_stopped():
    rng = np.random.default_rng(0)
    draws = [
        lambda n: rng.normal(100, 15, n),
        lambda n: rng.normal(80, 12, n).clip(0, 100),
        lambda n: rng.uniform(1, 99, n),
        lambda n: rng.normal(3, 6, n),
        lambda n: rng.poisson(2, n),
        lambda n: rng.lognormal(3, 1, n),
    ]
    columns = [draw(n).round().astype(int) for draw in draws for n in (15, 40, 150) * 20]
    assert sum(bool(certain(cells)) for cells in columns) <= len(columns) / 100


@pytest.mark.parametrize(
    "option",
    [
        "analysis.only = ['x>0']",
        "analysis.adjust_for = ['X']",
        "reporting.subgroups = ['x']",
        "outcome.column = 'x'",
    ],
)
def test_a_code_stops_a_run_that_uses_its_column_until_it_is_settled(lab, option):
    x = [1, 2, 777, 999]
    assert not selected(study(lab, x=x)).warnings
    for tables, left in ("", "777, 999"), ("gaps.x = [777]", "999"):
        with pytest.raises(InputError, match=rf"5: .*'x' = \[{left}\] under \[gaps\]"):
            selected(study(lab, f"{option}\n{tables}", x=x))
    for tables in "gaps.x = [777, 999]", "gaps.x = []", "gaps.x = [777]\ntrue_values.x = [999]":
        settled = selected(study(lab, f"{option}\n{tables}", x=x))
        assert "look like codes" not in " ".join(settled.warnings)


def test_a_formulas_column_is_judged_and_a_private_run_is_only_warned(lab):
    loaded = study(lab, x=[1, 2, 3, 999])
    with pytest.raises(InputError, match="'999'"):
        selected(loaded).using(["x"])
    with_epsilon = study(lab, "privacy.epsilon = 1.0", x=[1, 2, 3, 999])
    for private in selected(loaded, private=True), selected(with_epsilon):
        assert "'999'" in private.using(["x"]).warnings[0]


@pytest.mark.parametrize("slip", [99999999, 123456789, -4e7])
def test_a_huge_outcome_is_named_with_its_row(lab, slip):
    x = [slip, *range(40, 60)]
    with pytest.raises(InputError, match=f"row 2: The column 'x' has '{slip}'"):
        selected(study(lab, "outcome.column = 'x'", x=x))
    assert selected(study(lab, f"outcome.column = 'x'\ntrue_values.x = [{slip}]", x=x)).entries


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-12), (-1e11, 0.5)])
def test_an_outcome_varies_whatever_its_offset_and_unit(lab, offset, unit):
    x = [offset + unit * score for score in range(12)]
    assert not selected(study(lab, "outcome.column = 'x'", x=x)).warnings
    require_learnable("x", {"A": x})
    with pytest.raises(InputError, match="constant within each site"):
        require_learnable("x", {"A": x[:1] * 6, "B": x[1:2] * 6})


@pytest.mark.parametrize(
    ("name", "cells", "cause", "tables"),
    [
        ("age", range(84, 120, 2), 'age = "months"', "units.age = 'months'"),
        ("age", range(60, 109), 'age = "months"', "units.age = 'years'"),
        ("age", [*range(18, 66), 99], r"\[99\]", "true_values.age = [99]"),
        ("age", [*range(18, 66), 0], r"\[0\]", "gaps.age = [0]"),
        ("mean_fd", [0.0001, 0.0002, 0.0003], '"metres"', "units.mean_fd = 'metres'"),
        ("mean_fd", [95, 120, 210], "its unit", "units.mean_fd = 'micrometres'"),
    ],
)
def test_a_standard_column_in_doubt_stops_the_runs_that_read_it(lab, name, cells, cause, tables):
    with pytest.raises(InputError, match=cause):
        selected(study(lab, need=True, **{name: cells}))
    unused = selected(study(lab, **{name: cells}))
    with pytest.raises(InputError, match=cause):
        unused.using([name])
    assert selected(study(lab, tables, need=True, **{name: cells})).entries


def test_a_code_is_found_before_its_unit_is_converted(lab):
    with pytest.raises(InputError, match=r"'age' = \[999\]"):
        selected(study(lab, "units.age = 'months'", need=True, age=[*range(90, 110), 999]))


@pytest.mark.parametrize(("name", "cells"), [("echo_time", [30, 30]), ("flip_angle", [1.57, 1.4])])
def test_a_scanners_setting_in_another_unit_stops_any_run(lab, name, cells):
    with pytest.raises(InputError, match=r"\[units\]"):
        selected(study(lab, **{name: cells}))


@pytest.mark.parametrize(
    "ages",
    [[0, 0.1, 0.5, 1.5, 2], range(25), range(60, 104), [*range(65, 86), 99], range(98, 110)],
)
def test_the_very_young_and_the_very_old_are_taken_as_they_are(lab, ages):
    loaded = selected(study(lab, need=True, age=ages, iq=[99] * len(ages)))
    assert ([entry.participant.age for entry in loaded.entries], loaded.warnings) == ([*ages], ())
