from math import nan

import pytest

from feddose.study.records import Participant
from feddose.study.scanners import facts_of, may_be_one_scanner, scanners_of


def scan(tr=2.0, **facts):
    return facts_of(Participant("p", "A", None, **facts), tr)


@pytest.mark.parametrize(
    ("second", "names"),
    [
        ({"scanner_vendor": "GE"}, ["siemens", "ge"]),
        ({"field_strength": 1.5}, ["3 T", "1.5 T"]),
        ({"tr": 0.8}, ["TR 2 s", "TR 0.8 s"]),
        (
            {"echo_time": 0.015, "flip_angle": 60},
            ["TE 0.03 s, 90 degrees", "TE 0.015 s, 60 degrees"],
        ),
        ({"scanner_vendor": "SIEMENS Healthineers", "field_strength": 2.89362}, ["", ""]),
        ({"echo_time": 0.029, "tr": 2.001}, ["TE 0.03 s", "TE 0.029 s"]),
        ({"scanner_vendor": None, "tr": nan}, ["", ""]),
    ],
)
def test_any_standard_column_tells_scanners_apart_but_no_spelling_or_gap(second, names):
    first = {"scanner_vendor": "Siemens", "field_strength": 3, "echo_time": 0.03, "flip_angle": 90}
    scans = [scan(**first), scan(**first | second)]
    assert scanners_of(scans) == names
    assert may_be_one_scanner(*scans) == (names == ["", ""])


def test_a_scan_with_a_gap_joins_only_a_scanner_that_it_must_be_from():
    scans = [scan(2, scanner_vendor="GE"), scan(3, scanner_vendor="Philips"), scan(3), scan(nan)]
    names = scanners_of(scans)
    assert names == ["ge, TR 2 s", "philips, TR 3 s", "philips, TR 3 s", "unstated, unstated"]
    assert scanners_of(scans[::-1]) == names[::-1]


def test_what_a_formula_models_is_no_batch_and_nor_is_what_follows_from_it():
    scans = [scan(2, scanner_vendor="GE"), scan(3, scanner_vendor="Philips")]
    assert scanners_of(scans, ["scanner_vendor"]) == ["", ""]
    assert len(set(scanners_of([*scans, scan(1, scanner_vendor="GE")], ["scanner_vendor"]))) == 3


def test_a_name_that_nearly_every_scan_has_anew_is_no_scanners():
    scans = [{"serial": f"x{at}", "tr": 1.0 + at % 2} for at in range(10)]
    assert set(scanners_of(scans)) == {"TR 1 s", "TR 2 s"}
