"""The quick parser of plain numbers gives what Python's ``float`` gives, or leaves it to that."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from feddose.study.scans.readers.delimited import _plain_numbers, _value


@given(
    st.lists(st.floats(), min_size=6, max_size=6),
    st.sampled_from(["r", ".6f", ".17e", "+.3E", "12.5g"]),
    st.sampled_from([None, ",", "\t", ";"]),
)
def test_each_spelling_is_read_to_the_same_bits(numbers, style, separator):
    words = [repr(each) if style == "r" else format(each, style) for each in numbers]
    lines = [(separator or "  ").join(row) for row in (words[:3], words[3:])]
    np.testing.assert_array_equal(_plain_numbers(lines, separator, 3).ravel(), [*map(float, words)])


@settings(max_examples=300)
@given(st.text("0123456789.-+eEdDxXnaif/_() ", max_size=5))
@example("0x10")
@example("1d3")
@example("")
def test_no_cell_is_read_otherwise_than_by_the_slow_parser(cell):
    try:
        quick = _plain_numbers([f"1,{cell},2"], ",", 3)[0, 1]
    except ValueError:
        return
    np.testing.assert_equal(quick, _value(cell.strip()))


@pytest.mark.parametrize("lines", [["1,2", "3,4,5,6"], ["1,2,3", "4,5,6,"]])
def test_uneven_rows_are_not_reshaped(lines):
    with pytest.raises(ValueError, match="differ in length"):
        _plain_numbers(lines, ",", 3)
