"""The tests of the time in each state, against statsmodels and in designs that once misled."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import t as student
from statsmodels.api import OLS

from feddose.analyses.states.report import write_states
from feddose.study.simulate import Scenario


@pytest.fixture
def people(switching):
    """Rows of so many people, of whom every other is a case. ``cells`` gives each their columns."""

    def make(count, cases={}, controls={}, cells=lambda number: {}, seed=0):  # noqa: B006
        rng = np.random.default_rng(seed)
        scans = ({"volumes": 300} | (cases if n % 2 else controls) for n in range(count))
        return [
            switching.scan_row(n, n % 2, switching.two_states(rng, **scan), **cells(n))
            for n, scan in enumerate(scans)
        ]

    return make


def row_of(found, term, measure, state=1):
    labels = term, measure, state
    (row,) = (r for r in found.tests.rows if (r.term, r.measure, r.state) == labels)
    return row


def dwell_of(found, state=1):
    groups = found.tests.groups
    return {g.group: g for g in groups if (g.measure, g.state) == ("dwell_seconds", state)}


def test_dwell_time_is_exposure_over_exits_and_is_tested_as_a_rate(people, found_in):
    rows = people(40, {"stays": (25, 25)}, cells=lambda number: {"age": 20.0 + number % 7})
    found, measures = found_in(rows, formula="diagnosis + age")
    exposure, exits = measures["exposure_seconds"][:, 0], measures["transitions"][:, 0, 1]
    is_case, groups = np.arange(40) % 2 == 1, dwell_of(found)
    for name, members in ("case", is_case), ("control", ~is_case):
        assert groups[name].mean == pytest.approx(exposure[members].sum() / exits[members].sum())
    table = pd.DataFrame(
        {"diagnosis": is_case * 1, "age": np.arange(40) % 7, "rate": exits / exposure}
    )
    oracle = smf.wls("rate ~ diagnosis + age", table, weights=exposure).fit()
    statistics = OLS(oracle.model.wendog, oracle.model.wexog).fit(cov_type="HC3").tvalues
    for term, statistic in zip(("diagnosis", "age"), statistics[1:], strict=True):
        assert row_of(found, term, "dwell_seconds").statistic == pytest.approx(-statistic, 1e-3)
    slope = -oracle.params["age"] * (exposure.sum() / exits.sum()) ** 2
    assert row_of(found, "age", "dwell_seconds").estimate == pytest.approx(slope, 1e-3)


def test_a_levels_estimate_is_its_dwell_time_less_the_references(people, found_in):
    rows = people(42, {"stays": (20, 20)}, cells=lambda number: {"arm": "acbcac"[number % 6]})
    found, _ = found_in(rows, formula="arm", levels={"arm": ["a", "b", "c"]})
    groups = dwell_of(found)
    for level in "bc":
        row, ours, theirs = (
            row_of(found, f"arm[{level}]", "dwell_seconds"),
            groups[level],
            groups["a"],
        )
        assert row.estimate == pytest.approx(ours.mean - theirs.mean, rel=1e-3)
        assert row.log_estimate == pytest.approx(np.log(ours.mean / theirs.mean), rel=1e-3)
        assert row.low < row.estimate < row.high and row.contrast == f"{level} - a"


@pytest.mark.parametrize("kind", ["length", "stretches", "runs"])
def test_dwell_time_follows_neither_a_scans_length_nor_its_censoring(people, found_in, kind):
    """Each kind cuts the cases' stays short, though they switch as the controls do."""
    rows = people(80, {"volumes": 100 if kind == "length" else 300})
    if kind == "stretches":
        for _, series, _ in rows[1::2]:
            series[np.arange(300) % 100 >= 75] = 0
    if kind == "runs":
        parts = [(row, part, tr) for row, x, tr in rows[1::2] for part in np.split(x, 4)]
        rows = rows[::2] + parts
    found, _ = found_in(rows, formula="diagnosis")
    logarithms = [row_of(found, "diagnosis", "dwell_seconds", at).log_estimate for at in (1, 2)]
    assert abs(np.mean(logarithms)) < 0.25 and not found.tests.significant


def test_a_group_that_expects_few_exits_has_no_test_of_its_dwell_time(people, found_in):
    rows = people(30, cells=lambda number: {"sex": "F" if number < 6 else "M"})
    rows = [(row, x[:60] if row.sex == "F" else x, tr) for row, x, tr in rows]
    found, _ = found_in(rows, formula="sex")
    assert [row.p_value is None for row in found.tests.rows] == [False, True, True]
    assert any("too few exits" in each for each in found.warnings)


def test_a_static_difference_is_no_difference_in_states_with_saved_states_either(people, found_in):
    rows = people(30, {"coupling": 0, "steady": 1.2}, {"coupling": 0})
    found, measures = found_in(rows, formula="diagnosis")
    assert abs(np.diff(measures["occupancy"][:, 0].reshape(-1, 2).mean(axis=0))) > 0.5
    real = found_in(people(20), formula="")[0].saved
    for run in found, found_in(rows, formula="diagnosis", saved=real)[0]:
        assert "no brain states" in run.headline and "are withheld" in run.headline
        assert [(row.estimate, row.p_value) for row in run.tests.rows] == [(None, None)] * 3
        assert {group.group for group in run.tests.groups} == {"everyone"}


def test_weak_states_in_scans_without_spikes_are_tested(switching, tmp_path):
    """With the volumes past the fence left out, the ratio's interval would include one."""
    size = {"sites": 3, "people_per_site": 30, "regions": 24, "seconds": 360, "seed": 1007}
    cohort, _ = switching.switching_cohort(
        Scenario(**size, states=3, state_coupling=0.425), tmp_path
    )
    found, _ = switching.find_states(cohort, states=2, permutations=1)
    assert found.has_states and not found.surrogates.has_spikes


def test_copies_of_people_as_their_relatives_narrow_no_interval(switching, people, found_in):
    def cells(number):
        return {"family": f"f{number}", "mean_fd": 0.1 + number / 100}

    rows = people(20, cells=cells)
    copies = [switching.scan_row(50 + n, n % 2, x, **cells(n)) for n, (_, x, _) in enumerate(rows)]
    alone, twins = (found_in(each, formula="diagnosis")[0] for each in (rows, rows + copies))
    assert dict(twins.surrogates.excess) == pytest.approx(dict(alone.surrogates.excess), rel=1e-4)
    assert twins.surrogates.motion_p == pytest.approx(alone.surrogates.motion_p, rel=1e-4)
    for ours, theirs in zip(twins.tests.groups, alone.tests.groups, strict=True):
        assert (ours.low, ours.high) == pytest.approx((theirs.low, theirs.high), rel=1e-4)
        assert ours.people == 2 * theirs.people


def test_each_visit_is_a_row_with_its_own_scans_time(switching, found_in):
    rng, rows = np.random.default_rng(0), []
    for number in range(16):
        for age, stays in (20.0, (100, 25)), (21.0, (25, 100)):
            series = switching.two_states(rng, 240, stays)
            rows.append(switching.scan_row(number, 0, series, age=age))
    found, _ = found_in(rows, formula="age")
    row = row_of(found, "age", "occupancy")
    first, second = (
        found_in(rows[at::2], formula="", saved=found.saved)[1]["occupancy"][:, 0] for at in (0, 1)
    )
    assert row.estimate == pytest.approx((second - first).mean(), rel=1e-4)
    assert row.is_significant and row.people == 16
    error = (second - first).std(ddof=1) / 4
    assert row.high - row.estimate == pytest.approx(student.ppf(0.975, 15) * error, rel=0.1)


def test_the_headline_is_of_the_tested_terms(people, found_in, tmp_path):
    rows = people(30, {"stays": (120, 20)}, cells=lambda number: {"age": 20.0 + number // 2 % 5})
    found, _ = found_in(rows, formula="age + diagnosis")
    assert found.headline == "No occupancy or dwell time is significantly associated with age."
    assert found.tests.significant and not found.tests.findings
    found, _ = found_in(rows, formula="age + diagnosis", test=["diagnosis"])
    assert found.headline == "Time in the states is associated with diagnosis."
    assert [row.measure for row in found.tests.findings].count("occupancy") == 1
    write_states(tmp_path, found)
    assert "(<bdi>case - control</bdi>): the occupancy" in (tmp_path / "report.html").read_text()


def test_a_product_without_its_parts_is_warned_of(people, found_in):
    rows = people(20, cells=lambda number: {"age": 20.0 + number})
    assert any(
        "without 'age'" in w
        for w in found_in(rows, formula="diagnosis + diagnosis:age")[0].warnings
    )


def test_the_default_formula_leaves_out_what_cannot_be_estimated(switching, found_in):
    rng, rows = np.random.default_rng(0), []
    for site, is_case, cells in ("A", 0, {"mean_fd": 0.1}), ("B", 1, {}), ("C", 1, {}):
        for number in range(8):
            known = cells | {"sex": "M"} | ({"age": 20.0 + number} if site != "C" else {})
            rows.append(
                switching.scan_row(number, is_case, switching.two_states(rng, 240), site, **known)
            )
    found, _ = found_in(rows)
    assert (found.tests.formula, found.tests.people) == ("age", 16)
    assert found.headline == "There is no test of diagnosis."


def test_a_level_of_one_person_gives_no_estimate_and_no_mean(people, found_in):
    rows = people(30, cells=lambda number: {"hand": "X" if not number else "RRL"[number % 3]})
    found, _ = found_in(rows, formula="hand", levels={"hand": ["R", "L", "X"]})
    assert {(r.estimate, r.p_value) for r in found.tests.rows if r.term == "hand[X]"} == {
        (None, None)
    }
    assert row_of(found, "hand[L]", "occupancy").p_value
    assert {group.group for group in found.tests.groups} == {"R"}


def test_a_site_of_short_scans_and_a_site_of_one_leave_no_count_wrong(switching, people, found_in):
    rows = people(16)
    rows += [switching.scan_row(n, 0, x[:40], "B") for n, (_, x, _) in enumerate(rows[:6])]
    found, measures = found_in([*rows, switching.scan_row(0, 0, rows[0][1][::-1], "C")])
    assert (found.people, found.tests.people) == (17, 17)
    idle, small = found.warnings
    assert "scan: 'B'." in idle and "only a few people" in small
    assert np.isfinite(measures["occupancy"][:, 0]).tolist() == [True] * 16 + [False] * 6 + [True]
