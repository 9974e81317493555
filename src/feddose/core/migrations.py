"""All that opens what earlier releases stored. Each function takes and gives plain values."""

from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]


def _without_defaults(fields: Fields, defaults: Mapping[str, object]) -> Fields:
    return {key: value for key, value in fields.items() if (key, value) not in defaults.items()}


def address_as_first_stored(address: Fields) -> Fields:
    """Without the later fields that are at their defaults, so that old folds keep their names."""
    split = _without_defaults(address["split"], {"blind": False, "quarters": 4})
    return _without_defaults(address | {"split": split}, {"dropped": 0})
