"""The column of families in synthetic tables."""

import pytest

from feddose.core.errors import InputError
from feddose.study.load import load_study

PAIRS = ["a", "A", "7", "7.0", "n/a", "n/a", "c", "d"]


def study(lab, tables="", heading="family_id", cells=PAIRS):
    rows = [row | {heading: cell} for row, cell in zip(lab.rows(len(cells)), cells, strict=True)]
    return lab.study(rows, tables)


def test_relatives_are_one_family_however_its_id_is_spelt(lab):
    scans = lab.screen(study(lab, "columns.family = 'Family ID'")).scans
    families = {scan.participant.participant_id: scan.family for scan in scans}
    assert [families[f"p{n}"][1] for n in range(8)] == list("00224567")


@pytest.mark.parametrize("heading", ["family", "FamID", "rel_family_id", "Mother_ID", "twin pair"])
def test_a_column_of_families_is_never_taken_unasked_nor_passed_over(lab, heading):
    loaded = load_study(study(lab, heading=heading))
    assert {entry.participant.family for entry in loaded.entries} == {None}
    assert f"{heading!r} looks like a family's id" in loaded.warnings[0]
    assert not load_study(study(lab, "columns.family = ''", heading)).warnings


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("family_income", PAIRS), ("siblings", PAIRS), ("family", "ynynynyn"), ("fid", "abcdefgh")],
)
def test_other_columns_are_not_taken_for_families(lab, heading, cells):
    assert not load_study(study(lab, "", heading, cells)).warnings


def test_a_family_at_two_sites_is_named(lab):
    (warning,) = load_study(study(lab, "columns.family = 'family_id'", cells="abac")).warnings
    assert "1 family is at two sites or more: 'a'" in warning


def test_a_named_column_must_exist_except_to_predict(lab):
    path = study(lab, "columns.family = 'kin'")
    with pytest.raises(InputError, match="no column is named 'kin'"):
        load_study(path)
    assert len(load_study(path, need_diagnosis=False).entries) == 8
