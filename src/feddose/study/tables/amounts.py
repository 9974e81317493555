"""The numbers of one column of a participants table: their unit, their notation and any bands."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from feddose.core.errors import InputError
from feddose.core.wording import Caution, quote
from feddose.study.cells import NUMBERS, UNITS, number, parse_number, quantity, unit_named
from feddose.study.tables.codebook import Codebook
from feddose.study.tables.declared import MAY_BE_BANDS, Declared
from feddose.study.tables.levels import is_band
from feddose.study.tables.numerals import (
    Mark,
    Numerals,
    mark_by_separator,
    needs_mark,
    shared_unit,
    split_unit,
    ungrouped,
)


@dataclass
class Amounts:
    """Reads the numbers in the column ``name``, which is standard if ``NUMBERS`` has it.

    ``cells`` are the different cells that may decide how any is read. ``separator`` is the file's,
    and ``marks_in_table`` gives the decimal marks that all its columns show.
    """

    name: str
    heading: str
    cells: Collection[str]
    declared: Declared
    codebook: Codebook
    separator: str
    marks_in_table: Callable[[], Collection[Mark]]
    #: The cells whose mark may stand before thousands or before decimals.
    _unclear: set[str] = field(default_factory=set)

    @cached_property
    def unit(self) -> str | None:
        """The unit in which the numbers are held."""
        if self.name in NUMBERS:
            return NUMBERS[self.name][2]
        stated = self.declared.unit or self.codebook.stated_unit(self.heading)
        return stated or (None if self.declared.is_factor else shared_unit(self.cells))

    @cached_property
    def stated(self) -> tuple[str, str] | None:
        """The unit in which the table gives a standard column and who says so, if anybody does."""
        if self.name not in UNITS:
            return None
        if not self.declared.unit:
            return next(iter(self.codebook.units(self.name, self.heading).items()), None)
        if not (named := unit_named(self.name, self.declared.unit)):
            raise InputError(
                f"under [units], give {self.name} one of {', '.join(UNITS[self.name])}."
            )
        return named, "the study file"

    @property
    def unit_size(self) -> float:
        """The size of the table's own unit, in the one in which the numbers are held."""
        return UNITS[self.name][self.stated[0]].size if self.stated else 1

    def warnings(self) -> list[str]:
        """Word a conversion that the study file did not ask for."""
        if not self.stated or self.unit_size == 1 or self.declared.unit:
            return []
        text = (
            f"The column {quote(self.heading)} is converted from {self.stated[0]} to {self.unit}, "
            f"as {self.stated[1]} says. To overrule that, give {self.name} under [units]."
        )
        return [Caution(text, reading=self.name)]

    def unit_problem(self) -> str | None:
        """Return why the unit of a standard column is in doubt, if it is."""
        is_open = self.name in UNITS and not self.declared.unit
        return self.codebook.unit_problem(self.name, self.heading) if is_open else None

    @cached_property
    def are_codes(self) -> bool:
        """Whether a standard column's numbers only name its bands."""
        bands = sum(map(is_band, self.codebook.levels(self.heading).values()))
        return self.name in MAY_BE_BANDS and (self.declared.is_factor or bands > 1)

    @cached_property
    def _has_bands(self) -> bool:
        return any(map(is_band, self.cells))

    def is_band(self, text: str) -> bool:
        """Return whether a standard column's cell is a band. Among bands, ``36+`` is one too."""
        return self.name in MAY_BE_BANDS and (
            self.are_codes or is_band(text) or ("+" in text[1:] and self._has_bands)
        )

    def plain(self, cell: str) -> str:
        """Return a number without groups of digits, and any other cell as it is.

        Outside the standard columns, a unit that is typed after the number is applied too.
        """
        if self.declared.is_factor or (cell.isascii() and cell.isdecimal()):
            return cell
        numeral, unit = split_unit(cell)
        if not numeral or (unit and quantity(f"1 {unit}", self.unit) is None):
            return cell
        decimal = (
            self._decimal_mark("," if "," in numeral else ".") if needs_mark(numeral) else None
        )
        if (digits := ungrouped(numeral, decimal)) is None:
            self._unclear.add(cell)
            return cell
        if self.name in NUMBERS or not unit:
            return f"{digits} {unit}".strip()
        amount = quantity(f"{digits} {unit}", self.unit)
        return cell if amount is None else f"{amount:.15g}"

    def _decimal_mark(self, mark: Mark) -> Mark | None:
        """Return the decimal mark by which a number with this one mark, such as 1,250, is read."""
        if self.declared.decimal_mark:
            return self.declared.decimal_mark
        if self.name in NUMBERS and self.unit_size == 1:
            return mark  # No standard column has thousands in its standard unit.
        return (
            self._numerals.decimal[mark] if self.cells else mark_by_separator(mark, self.separator)
        )

    @cached_property
    def _numerals(self) -> Numerals:
        written = {split_unit(cell)[0] for cell in self.cells} - {""}
        return Numerals(written, self.separator, self.marks_in_table())

    def number(self, text: str) -> float | None:
        """Return a standard column's number in the standard unit, or refuse a cell of any column.

        A band has no number, and nor has a cell of another column.
        """
        if text in self._unclear:
            example = min(self._unclear)
            raise InputError(
                f"{self.name} has numbers such as {quote(example)}, whose "
                f"{'comma' if ',' in example else 'point'} may be a thousands separator or a "
                f'decimal mark. Give the mark before decimals, as {quote(self.name)} = "." or "," '
                "under [decimal_mark]."
            )
        if self.name not in NUMBERS or self.is_band(text):
            return None
        try:
            return parse_number(self.name, text, self.stated[0] if self.stated else None)
        except InputError as error:
            other_unit = ", or its unit under [units]" if self.name in UNITS else ""
            raise InputError(
                f"{error} The study file can give the column's missing-value codes under "
                f"[gaps]{other_unit}."
            ) from None

    def value(self, text: str) -> float | None:
        """Return the number that a cell stands for, if it can be read as one."""
        try:
            return self.number(text) if self.name in NUMBERS else number(text)
        except InputError:
            return None

    def span(self, texts: Iterable[str]) -> str:
        """Word the range and the unit of these numbers."""
        values = sorted(value for value in map(self.value, texts) if value is not None)
        if not values:
            return "empty"
        style = ".3g" if self.name in NUMBERS else ".8g"
        span = f"{values[0]:{style}} to {values[-1]:{style}} {self.unit or ''}".strip()
        if self.stated and self.unit_size != 1:
            return f"{span}, from {self.stated[0]} as {self.stated[1]} says"
        return span
