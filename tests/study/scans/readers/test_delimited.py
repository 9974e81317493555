"""The parser of series gives what Python's ``float`` gives, and takes no other cell."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from feddose.study.scans.readers.delimited import _parse, _value


@given(
    st.lists(st.floats(), min_size=6, max_size=6),
    st.sampled_from(["r", ".6f", ".17e", "+.3E", "12.5g"]),
    st.sampled_from([" ", ",", "\t", ";"]),
)
def test_each_spelling_is_read_to_the_same_bits(numbers, style, separator):
    words = [repr(each) if style == "r" else format(each, style) for each in numbers]
    lines = [separator.join(row) for row in (words[:3], words[3:])]
    np.testing.assert_array_equal(_parse(lines, separator, 3, 0).ravel(), [*map(float, words)])


@settings(max_examples=300)
@given(st.text("0123456789.,-+eEdDxXnNaAif/_ \u2212\uff11", max_size=5))
@example("0x10")
@example("1d3")
@example("")
@example("#N/A")
@example("\u22121,5")
def test_a_cell_is_parsed_exactly_if_it_counts_as_a_number(cell):
    try:
        parsed = _parse([f"1;{cell};2"], ";", 3, 0)[0, 1]
    except ValueError:
        parsed = None
    np.testing.assert_equal(parsed, _value(cell.strip()))


def test_quoted_cells_may_hold_the_separator():
    lines = ['"Insula, left","1,5",2', 'Pons,3,"NA"']
    np.testing.assert_array_equal(_parse(lines, ",", 3, 1), [[1.5, 2], [3, np.nan]])


@pytest.mark.parametrize("lines", [["1,2", "3,4,5,6"], ["1,2,3", "4,5,6,"], ['"1,2",3', "4,5,6"]])
def test_uneven_rows_are_not_reshaped(lines):
    with pytest.raises(ValueError, match="differ in length"):
        _parse(lines, ",", 3, 0)
