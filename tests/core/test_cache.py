"""Entries of bare numbers: any part is read alone, and damage to that part is noticed."""

import numpy as np
import pytest

from feddose.core.cache import has_numbers, read_numbers, write_entry, write_numbers
from feddose.core.errors import DamagedFileError

NUMBERS = np.random.default_rng(0).standard_normal(3000).astype(np.float32)


@pytest.fixture
def entry(tmp_path):
    write_numbers(tmp_path / "entry", NUMBERS)
    return tmp_path / "entry"


@pytest.mark.parametrize(
    ("first", "count"), [(0, 3000), (0, 1), (1023, 2), (1024, 1024), (2999, 1)]
)
def test_a_span_is_read_and_a_flipped_bit_in_it_is_noticed(entry, first, count):
    np.testing.assert_array_equal(read_numbers(entry, first, count), NUMBERS[first:][:count])
    content = bytearray(entry.read_bytes())
    content[4 * (first + count) - 1] ^= 128
    entry.write_bytes(content)
    with pytest.raises(DamagedFileError, match="was changed during the run"):
        read_numbers(entry, first, count)
    assert not has_numbers(entry)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: bytes(len(content)),
        lambda content, other: other,
        lambda content, other: content[:5000],
        lambda content, other: b"",
        lambda content, other: content[8:16] + content[:8] + content[16:],
    ],
    ids=["zeros", "another entry", "cut", "empty", "exchanged"],
)
def test_other_damage_is_noticed(entry, damage):
    write_numbers(other := entry.with_name("other"), 2 * NUMBERS)
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    with pytest.raises(DamagedFileError):
        read_numbers(entry, 0, 10)


def test_an_entry_of_another_layout_is_computed_again_without_a_warning(entry, caplog):
    assert has_numbers(entry)
    write_entry(entry, NUMBERS.tobytes())
    assert not has_numbers(entry) and not caplog.records
