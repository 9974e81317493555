"""Which scans belong to a table's row: by a pattern, a chosen visit or a place in a stack."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.paths import expanded
from feddose.core.wording import Caution, quote, some, suggestion
from feddose.study.cells import code, is_missing
from feddose.study.spec.schema import Scans
from feddose.study.tables.matching import PLACEHOLDER, find_scans, match_ids
from feddose.study.tables.meanings import Meanings
from feddose.study.tables.sheets import Sheet
from feddose.study.tables.visits import Visits


def stack_layers(sheet: Sheet) -> dict[int, tuple[int, int]]:
    """Return each row's place in a stack and the number of rows, by the row's line."""
    rows = {row.line: row for row in sheet.rows}
    for above, below in pairwise(rows.values()):
        line = above.line + 1 + sum(cell.count("\n") for cell in above.cells)
        if below.line > line and not sheet.problems:
            raise InputError(
                f"{sheet.path}, row {line}: it names nobody, so it is unclear which scans of "
                "scans.stack belong to the rows below. Fill it in, or delete it."
            )
    return {line: (place, len(rows)) for place, line in enumerate(rows)}


class Locator:
    """Applies a study file's ``[scans]`` to the rows of its table."""

    def __init__(self, study_path: Path, scans: Scans, sheet: Sheet, meanings: Meanings) -> None:
        self._study_path, self._scans = study_path, scans
        self._sheet, self._meanings = sheet, meanings
        #: The column by which rows were given the files of their own visit.
        self.visit_column: str | None = None
        self.warnings: list[str] = []
        self.problems: list[str] = []

    def at_visit(self) -> list[bool]:
        """Return which rows ``scans.visit`` lets have a scan."""
        chosen = [True] * len(self._sheet.rows)
        for column, codes in self._scans.visit.items():
            cells, wanted = self._column(self._name("scans.visit", column)), set(map(code, codes))
            if unknown := sorted(wanted - set(map(code, cells))):
                raise InputError(
                    f"{self._study_path}: scans.visit lists {some(unknown)}, but the column "
                    f"{quote(column)} holds {some(sorted(set(cells)))}."
                )
            chosen = [old and code(c) in wanted for old, c in zip(chosen, cells, strict=True)]
        return chosen

    def by_pattern(self, pattern: str, people: Sequence[str]) -> Sequence[Sequence[Path]]:
        """Return each row's scans. ``people`` are the rows' ids, in their usual spelling."""
        pattern = expanded(pattern)
        names = {
            column: self._name("scans.files", column) for column in PLACEHOLDER.findall(pattern)
        }
        # Of two columns in the pattern, the visit's has fewer values, unless the other is the id.
        of_id, *of_visit = sorted(
            names, key=lambda c: (names[c] != "participant_id", -len(set(self._column(names[c]))))
        )
        ids: Sequence[str] = self._column(names[of_id])
        ids = people if ids == self._column("participant_id") else ids
        named = {name for name in ids if not is_missing(name)}
        any_visit = pattern.replace(f"{{{of_visit[0]}}}", "*") if of_visit else pattern
        on_disk = find_scans(self._study_path.parent, any_visit, named)
        if not on_disk:
            raise InputError(
                f"{self._study_path}: no file matches scans.files = {pattern!r}. "
                "The pattern is relative to the study file."
            )
        matches = match_ids(named, on_disk)
        self.warnings += [Caution(note, bears_on="check") for note in matches.notes()]
        self.problems += [f"{self._sheet.path}: {text}" for text in matches.collisions]
        files = [matches.files.get(name, []) for name in ids]
        paths = {file: self.shown(file) for own in matches.files.values() for file in own}
        rest = {place for place, row in enumerate(self._sheet.rows) if row.takes_the_rest}
        visits = Visits(ids, files, paths, rest)
        if of_visit:
            name = names[of_visit[0]]
            paired = visits.by_pattern(pattern, of_visit[0], self._labels(name))
        elif by_column := self._by_column(visits):
            name, paired = by_column
        else:
            return files
        self.visit_column = name
        heading = self._sheet.header[self._meanings.places[name]]
        self.warnings += visits.unclaimed_warnings(heading, paired)
        return paired

    def _by_column(self, visits: Visits) -> tuple[str, list[list[Path]]] | None:
        chosen = [self._name("scans.visit", column) for column in self._scans.visit]
        columns = {name: self._labels(name) for name in [*chosen, *self._meanings.others]}
        by_column = visits.by_column(columns, chosen)
        if chosen and not by_column and (unpaired := visits.unpaired()):
            text, are_sessions = unpaired
            (self.problems if are_sessions else self.warnings).append(f"{self._study_path}: {text}")
        return by_column

    def shown(self, file: Path) -> str:
        """Return a path without the folders above the study's, which name nobody's visit."""
        return file.as_posix().removeprefix(f"{self._study_path.parent.as_posix()}/")

    def _name(self, key: str, column: str) -> str:
        """Return the name of the ``column`` that the study file's ``key`` refers to."""
        if (name := self._meanings.name_of(column)) is None:
            raise InputError(
                f"{self._study_path}: {key} names the column {quote(column)}, which "
                f"{self._sheet.path.name} lacks.{suggestion(column, self._sheet.header)}"
            )
        return name

    def _column(self, name: str) -> list[str]:
        return self._sheet.column(self._meanings.places[name])

    def _labels(self, name: str) -> list[str | None]:
        """Return a column's cells as they are typed, with ``None`` for a missing value."""
        return [self._meanings.text(name, cell) and cell for cell in self._column(name)]
