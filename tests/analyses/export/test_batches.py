"""Each scanner is a batch, and each visit a row."""

import re

import numpy as np
import pandas as pd
import pytest

import feddose

LINEAR = {"harmonise": True, "keep": ["diagnosis", "age", "sex"]}


def gap(rows, column):
    return np.ptp(rows.groupby(column)["mean"].mean())


def with_visits(table, second="GE"):
    """Two visits, two years apart, of which the second is on the ``second`` scanner."""
    later = table.assign(age=table.age + 2, wave="later", scanner_vendor=second)
    both = pd.concat([table.assign(wave="first", scanner_vendor="GE"), later], ignore_index=True)
    return both.assign(level=both.level + 0.2 * (both.scanner_vendor == "Siemens"))


def test_each_scanner_is_neurocombat_s_batch(kit, planted):
    table = kit.people((40, 40))
    second = (table.diagnosis == "ASD") ^ (table.index % 10 < 2)
    table["scanner_vendor"] = np.where(second, "Siemens", "GE")
    table["level"] += 0.2 * second
    raw, found = planted(table), planted(table, **LINEAR)
    batch = table.site + ": " + table.scanner_vendor.str.lower()
    assert found.rows.batch.tolist() == raw.rows.batch.tolist() == batch.tolist()
    expected = kit.combat(raw.edges, table.assign(site=batch))["data"].T
    assert found.edges == pytest.approx(expected, abs=1e-4)
    assert gap(raw.rows, "diagnosis") > 0.1
    assert gap(planted(table, harmonise=True).rows, "diagnosis") < 0.005


@pytest.mark.parametrize("scans", [1, 4, 5])
def test_a_tiny_scanner_is_named_and_costs_the_others_nothing(kit, planted, scans):
    table = kit.people()
    odd = table.index < scans
    table = table.assign(scanner_vendor=np.where(odd, "Siemens", "GE"), level=0.3 + 0.2 * odd)
    found = planted(table, harmonise=True)
    assert np.isnan(found.rows["mean"]).tolist() == (odd & (scans < 5)).tolist()
    assert found.rows.fitted.tolist() == found.rows["mean"].notna().tolist()
    assert np.ptp(found.rows["mean"].dropna()) < 0.04
    said = "has fewer than 5 people" if scans < 5 else "is harmonised from only 5"
    assert f"The scanner 'site01: siemens' {said}" in found.warnings


def test_a_diagnosis_that_goes_with_the_scanner_stops_it(kit, planted):
    table = kit.people()
    table["scanner_vendor"] = np.where(table.diagnosis == "ASD", "Siemens", "GE")
    with pytest.raises(feddose.InputError, match=r"'diagnosis'.*scanner"):
        planted(table, harmonise=True)
    found = planted(table, harmonise=True, fit_on="controls")
    assert found.rows["mean"].isna().tolist() == (table.diagnosis == "ASD").tolist()
    assert "'site01: siemens' has fewer than 5 controls" in found.warnings


def test_each_visit_is_a_row_and_its_runs_are_averaged(kit, planted):
    table = with_visits(kit.people((12, 12)))
    table["level"] += 0.1 * (table.wave == "later")
    again = table[:1].assign(level=0.5).set_axis([99])
    found = planted(pd.concat([table, again]))
    rows = found.rows
    assert len(rows) == 48 and list(found.people)[:3] == ["participant_id", "site", "visit"]
    assert not found.people.duplicated(["participant_id", "visit"]).any()
    assert ((rows.visit == 2) == (rows.wave == "later")).all()
    means = rows.pivot(index="participant_id", columns="visit", values="mean").to_numpy()
    assert means == pytest.approx(np.array([[0.4, 0.4]] + [[0.3, 0.4]] * 23), abs=0.015)
    assert "Each visit has a row" in (found.folder / "README.md").read_text()
    assert "averaged" not in found.warnings


def test_a_change_over_visits_outlasts_a_change_of_scanner(kit, planted):
    table = kit.people((30, 30))
    table = with_visits(table, np.where(table.index % 3, "Siemens", "GE"))
    table["level"] += 0.1 * (table.wave == "later")
    found = planted(table, harmonise=True, exact=True)
    assert "within(age)" in found.kept and "changed scanner" not in found.warnings
    later = found.rows[found.rows.wave == "later"]
    assert gap(found.rows, "wave") == pytest.approx(0.1, abs=0.005) and gap(later, "batch") < 0.01
    with pytest.raises(feddose.InputError, match="all of a person's visits"):
        planted(table, join=found.folder, only=["wave=later"])


def test_a_scanner_that_changed_with_the_visit_stops_it_unless_no_time_passed(kit, planted):
    table = with_visits(kit.people((20, 20)), "Siemens")
    with pytest.raises(feddose.InputError, match="the change between visits"):
        planted(table, harmonise=True)
    table["age"] -= 1.99 * (table.wave == "later")
    found = planted(table, harmonise=True)
    assert gap(found.rows, "batch") < 0.01 and "repeats of one measurement" in found.warnings
    with pytest.raises(feddose.InputError, match="'wave' cannot be estimated"):
        planted(table, harmonise=True, keep=["wave"])


def test_the_readme_reads_a_site_named_none_and_a_negative_level_is_a_number(
    kit, planted, monkeypatch
):
    table = kit.people((12, 12)).replace({"site01": "None"}).assign(arm=[-1, 0, 1] * 8)
    found = planted(table, harmonise=True, keep=["C(arm)"])
    assert found.rows.arm.tolist() == table.arm.tolist()
    monkeypatch.chdir(found.folder)
    code = re.search("```python\n(.*?)```", (found.folder / "README.md").read_text(), re.DOTALL)
    exec(code[1], names := {})
    assert names["people"].site.tolist() == table.site.tolist()
