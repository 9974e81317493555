"""Separators before and after every line's numbers, and regions whose cells are truly blank."""

from itertools import product

import numpy as np
import pytest

from feddose.core.errors import InputError

NAMES = [f"area{n}x" for n in range(1, 7)]
HEADERS = {
    "none": None,
    "names": NAMES,
    "ids": list("123456"),
    "marked": [f"#{n}" for n in "123456"],
}


def framed(text, separator, before, after):
    return "".join(
        separator * before + line + separator * after + "\n" for line in text.splitlines()
    )


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("separator", "\t,;| ")
def test_stray_separators_shift_no_region(lab, separator, header):
    values, names = lab.series(), HEADERS[header]
    for margins, in_header, ids in product([(1, 0), (0, 1), (2, 1)], (1, 0), (range(1, 7), None)):
        top = framed(separator.join(names or ()), separator, *np.multiply(margins, in_header))
        text = top * bool(names) + framed(lab.text(values, separator), separator, *margins)
        scan = lab.scan(lab.write("a.txt", text), ids=ids)
        np.testing.assert_array_equal(scan.series, values)
        assert scan.notes == ()


@pytest.mark.parametrize("margins", [(1, 0), (0, 1)])
def test_labels_after_a_stray_separator_are_labels(lab, margins):
    values = lab.series()
    rows = lab.text(values.T[::-1], ",").splitlines()
    turned = "".join(f"{name},{row}\n" for name, row in zip(NAMES[::-1], rows, strict=True))
    timed = lab.text(np.c_[np.arange(60), values], ",")
    header = ",".join(["time", *NAMES]) + "\n"
    for text in framed(turned, ",", *margins), header + framed(timed, ",", *margins):
        np.testing.assert_array_equal(lab.scan(lab.write("a.csv", text)).series, values)


def with_blank(lab, seed, place, before=0):
    values = lab.series(seed)
    values[:, place] = np.nan
    return framed(lab.text(values, ",", gap=""), ",", before, 0)


@pytest.mark.parametrize("ids", [range(1, 7), None])
@pytest.mark.parametrize(("place", "before"), [(0, 0), (5, 0), (0, 1)])
def test_a_blank_region_is_empty_where_the_others_have_it(lab, place, before, ids):
    rows = lab.rows(2)
    lab.write("p0.tsv", with_blank(lab, 0, place, before))
    lab.write("p1.tsv", framed(lab.text(lab.series(1), ","), ",", before, 0))
    first, second = (scan.result for scan in lab.screen(lab.study(rows, ids=ids)).scans)
    np.testing.assert_array_equal(first.series, lab.series(0) * (np.arange(6) != place))
    np.testing.assert_array_equal(second.series, lab.series(1))


@pytest.mark.parametrize("margins", [(1, 0), (0, 1), (1, 1)])
def test_a_stray_separator_never_stands_in_for_a_missing_region(lab, margins):
    rows = lab.rows(2)
    lab.write("p0.tsv", framed(lab.text(np.delete(lab.series(0), 3, axis=1)), "\t", *margins))
    lab.write("p1.tsv", framed(lab.text(lab.series(1)), "\t", *margins))
    with pytest.raises(InputError, match=r"p0\.tsv.*(fewer regions|60 x 5)"):
        lab.screen(lab.study(rows))
