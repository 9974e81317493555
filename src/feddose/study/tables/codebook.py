"""What a table says of its own columns: in a BIDS sidecar, a row of descriptions or a heading."""

import json
import os
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from feddose.core.errors import InputError
from feddose.core.wording import quote
from feddose.study import limits
from feddose.study.cells import NUMBERS, column_key, number, unit_named
from feddose.study.files import decode, read_bytes
from feddose.study.tables.sheets import Row, Sheet

#: The NIMH Data Archive defines this column in months.
_NDA_AGE = "interviewage"


@dataclass(frozen=True)
class Codebook:
    """The descriptions of a table's columns, by ``column_key``.

    ``entries`` are the sidecar's, and ``descriptions`` are those in the table's first row.
    """

    sidecar: str
    entries: dict[str, dict[str, Any]]
    descriptions: dict[str, str]
    warnings: tuple[str, ...]

    def levels(self, heading: str) -> dict[str, str]:
        """Return each code's description, which BIDS gives as text or within an object."""
        levels = self.entries.get(column_key(heading), {}).get("Levels")
        return {
            key: str(level.get("Description") if isinstance(level, dict) else level)
            for key, level in (levels.items() if isinstance(levels, dict) else ())
        }

    def stated_unit(self, heading: str) -> str | None:
        """Return the sidecar's ``Units`` of a column, as they are spelt there."""
        return str(self.entries.get(column_key(heading), {}).get("Units") or "")[:60] or None

    def unit(self, role: str, heading: str, warnings: list[str]) -> tuple[str, str] | None:
        """Return the unit of the standard column ``role`` and what states it, if anything does."""
        key = column_key(heading)
        entry = self.entries.get(key, {})
        stated = str(entry.get("Units") or "")
        words = _words(heading)
        words_by_source = {
            f"{self.sidecar}'s Units": [word for word in _words(stated) if len(word) > 1]
            + [stated],
            f"{self.sidecar}'s Description": _after_in(str(entry.get("Description"))),
            "its description": _after_in(self.descriptions.get(key, "")),
            # In "age_6_months" and "age_at_scan_day" the word names a visit.
            "its heading": [
                word
                for before, word in pairwise(words[-2:])
                if not before.isdigit() and word not in ("day", "week", "year")
            ],
            "NDA's dictionary": ["months"] * (key == _NDA_AGE),
        }
        units: dict[str, str] = {}
        for source, candidates in words_by_source.items():
            for unit in filter(None, (unit_named(role, word) for word in candidates)):
                units.setdefault(unit, source)
        if len(units) > 1:
            claims = " and ".join(f"in {unit} by {source}" for unit, source in units.items())
            raise InputError(
                f"the column {quote(heading)} is {claims}. Give the right unit in the study file, "
                f'as {role} = "{min(units)}" under [units].'
            )
        if stated and not units:
            warnings.append(
                f"{self.sidecar} gives {quote(heading)} the unknown unit {quote(stated)}, so it is "
                f"read in {NUMBERS[role][2]}. Give {role} under [units]."
            )
        return next(iter(units.items()), None)


def _words(text: str) -> list[str]:
    return re.findall(r"\d+|[A-Z]?[a-z]+|[A-Z]+", text[:1000])


def _after_in(text: str) -> list[str]:
    """Return the words offered as a unit, as in "in months", "(months)" or "Months of age"."""
    matches = re.findall(r"\bin (\w+)|\((\w+)\)|^(\w+) of\b", text[:1000], re.IGNORECASE)
    words = map("".join, matches)
    return [word for word in words if word.casefold() not in ("day", "week", "month", "year")]


def read_codebook(sheet: Sheet, id_place: int) -> tuple[Sheet, Codebook]:
    """Return the table without any row of descriptions, and what it says of its columns."""
    descriptions: dict[str, str] = {}
    if len(sheet.rows) > 1 and _describes(first := sheet.rows[0], sheet, id_place):
        cells = first.cells
        descriptions = dict(zip(map(column_key, sheet.header), cells, strict=True))
        sheet = replace(sheet, rows=tuple(row for row in sheet.rows if row.cells != cells))
    sidecar = sheet.path.with_name(re.sub(r"\.\w+(\.gz)?$", "", sheet.path.name) + ".json")
    entries, warnings = {}, []
    if descriptions:
        warnings.append(
            f"Row {first.line} of {sheet.path.name} describes the columns, and is not read as a "
            "person."
        )
    if sidecar != sheet.path and os.path.lexists(sidecar):
        try:
            fields = json.loads(decode(read_bytes(sidecar, limits.SETTINGS_BYTES)))
            listed = fields.items() if isinstance(fields, dict) else ()
            entries = {column_key(key): entry for key, entry in listed if isinstance(entry, dict)}
        except (ValueError, RecursionError) as error:
            warnings.append(
                f"{sidecar.name} cannot be read as a sidecar ({error}), so any units in it are "
                "not known. Mend it, or give them under [units]."
            )
    return sheet, Codebook(sidecar.name, entries, descriptions, tuple(warnings))


def _describes(first: Row, sheet: Sheet, id_place: int) -> bool:
    """Return whether a row is phrases, with no number, and no id or code like those below."""
    below = [row.cells for row in sheet.rows if row.cells != first.cells]
    filled = [(place, cell) for place, cell in enumerate(first.cells) if cell]
    phrases = [" " in cell or cell == sheet.header[place] for place, cell in filled]
    return (
        2 * sum(phrases) > len(filled)
        and all(number(cell) is None for _, cell in filled)
        and not any(" " in cells[id_place] for cells in below)
        and not any(cells[place] == cell for cells in below for place, cell in filled)
        and not re.search(r"\d{2}", first.cells[id_place])
    )
