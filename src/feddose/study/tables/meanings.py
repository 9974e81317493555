"""What the cells of a participants table mean: codes, units and missing values.

The study file decides first, then what the table says of itself, then the defaults.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from feddose.core.errors import InputError
from feddose.core.wording import counted, quote, some, suggestion
from feddose.study.cells import (
    GROUPED_DIGITS,
    NUMBERS,
    UNITS,
    code,
    column_key,
    is_missing,
    number,
    parse_number,
    quantity,
    unit_named,
    usual_spellings,
    value_key,
)
from feddose.study.scanners import SCANNER
from feddose.study.spec.schema import ColumnKind, Columns, SiteSchema
from feddose.study.tables.codebook import Codebook
from feddose.study.tables.sheets import Sheet

#: As in 9, 77, 98, 555, 997, 9999 and 999.9.
_HIGH = re.compile(r"9|77|88|9+[6-9](\.9+)?|([5-8])\2{2,}")
#: As in -1, -77, -98, -999.9 and -1000.
_LOW = re.compile(r"-([1-9]|([5-9])\2+|9+[5-9](\.9+)?|10{2,})")
_NO_ANSWER = re.compile(
    r"\?+|unk(nown)?|missing|refused?( to answer)?|decline[d]?( to answer)?|do(n.?t| not) know|dk"
    r"|no (answer|response|data)|prefer not to (say|answer)|pending|n\.?d\.?"
    r"|not (available|applicable|assessed|collected|done|known|recorded|reported)"
)

Setting = TypeVar("Setting")

FEMALE, MALE, NEITHER = "female", "male", "unknown"
SEX_WORDS = {
    word: sex
    for sex, words in {
        FEMALE: "f, female, w, woman, girl",
        MALE: "m, male, man, boy",
        NEITHER: "o, other, x, u, unknown, non-binary, nonbinary, intersex, nr, not reported",
    }.items()
    for word in words.split(", ")
}
#: The standard columns whose every code is shown with its meaning.
_CODED = "site", "diagnosis", "sex", "scanner_vendor"
#: SAS exports a special missing value as one capital letter or an underscore.
_SAS_MISSING = re.compile("[A-Z_]")
_SCANNER_HEADING = re.compile(
    r"(mri?)?scanner(id|name|model|type|label|code|no|nr|num|number|serial|serialnumber)?"
    r"|manufacturers?model(name)?|deviceserialnumber"
)
_LISTED_CODES = 200
LIKELY_CODES = "These look like codes for a missing value"
#: Up to this many different numbers may be codes for levels.
MOST_CODES = 8


@dataclass(frozen=True)
class CodeMeaning:
    """One spelling in a column, what it was taken for, and how many rows have it."""

    text: str
    meaning: str
    rows: int


@dataclass(frozen=True)
class ColumnMeaning:
    """How a column was understood. ``role`` is the standard column that it is, if any.

    ``name`` is its key in a participant's ``columns``. ``reading`` gives the range and unit of
    numbers. ``codes`` lists a factor's spellings, and the marks that were taken as missing.
    """

    name: str
    heading: str
    role: str | None = None
    reading: str = ""
    gaps: int = 0
    codes: tuple[CodeMeaning, ...] = ()
    kind: ColumnKind = "factor"
    unit: str | None = None
    #: Whether the table's numbers are in another unit.
    converted: bool = False
    #: In order, where the study file makes the column a factor.
    levels: tuple[str, ...] = ()
    #: Warnings for a study that uses the column.
    warnings: tuple[str, ...] = ()
    declared_factor: bool = False

    def form(self, text: str) -> str:
        """Return what two cells must share to be one level. Version 1.10 of a factor is not 1.1."""
        return code(text) if self.declared_factor else value_key(text)


class Meanings:
    """Reads the cells of ``sheet``, in which ``standard`` locates the standard columns."""

    def __init__(
        self, sheet: Sheet, standard: dict[str, int], schema: SiteSchema, codebook: Codebook
    ) -> None:
        taken = {*Columns.model_fields} - {"family", SCANNER} | {*standard}
        self.others = {
            f"{heading} (unused)" if heading in taken else heading: place
            for place, heading in enumerate(sheet.header)
            if heading and place not in standard.values()
        }
        #: Every column, by its name, in the table's order.
        self.places = places = dict(sorted((standard | self.others).items(), key=lambda at: at[1]))
        self._sheet, self._schema, self._codebook = sheet, schema, codebook
        self.warnings = list(codebook.warnings)
        #: The study file's keys that name no column, or not one that they apply to.
        self.problems: list[str] = []
        self._declared_units = self._by_name("units", ((k, v) for k, v in schema.units if v))
        self._types = self._by_name("types", schema.types.items())
        self._levels = self._by_name("levels", schema.levels.items())
        self._codes = {
            "diagnosis": {code(c): group for group, codes in schema.diagnosis for c in codes},
            "sex": {code(c): sex for sex, codes in schema.sex for c in codes},
            "site": dict.fromkeys(map(code, [*schema.exclude.sites, *schema.scans.tr]), "site"),
        } | {
            name: dict.fromkeys(map(code, levels), "level") for name, levels in self._levels.items()
        }
        gaps = self._by_name("gaps", schema.gaps.items())
        self._missing = {name: set(map(value_key, marks)) for name, marks in gaps.items()}
        self._sexes = SEX_WORDS | described_sexes(codebook, self._heading("sex"))
        self._spellings = {
            key: usual_spellings(self._column(key), form)
            for key, form in (
                ("participant_id", _person),
                ("site", code),
                ("scanner_vendor", code),
                ("family", code),
            )
        }
        self._with_numbers = {
            key for key in NUMBERS if any(number(text) is not None for text in self._column(key))
        }
        self._units = {key: self._unit(key, codebook) for key in UNITS if key in places}
        self._read: dict[str, dict[str, str | None]] = {name: {} for name in places}
        self._warn_of_likely_mistakes()

    def name_of(self, asked: str) -> str | None:
        """Return the column that the study file means by a standard name or a heading."""
        place = self.places[asked] if asked in self.places else self._sheet.find(asked)
        names = [name for name, at in self.places.items() if at == place]
        return asked if asked in names else next(iter(names), None)

    def _by_name(self, table: str, given: Iterable[tuple[str, Setting]]) -> dict[str, Setting]:
        """Key one of the study file's tables by the columns' names, and note keys that fit none."""
        by_name: dict[str, Setting] = {}
        for asked, setting in given:
            if (name := self.name_of(asked)) is None:
                if asked not in Columns.model_fields:
                    self.problems.append(
                        f"{table}.{asked} names a column that {self._sheet.path.name} lacks."
                        + (suggestion(asked, self._sheet.header) or " Remove it.")
                    )
            elif name in by_name:
                self.problems.append(f"[{table}] names the column {quote(asked)} twice. Keep one.")
            elif table in ("types", "levels") and name not in self.others:
                if setting != ("number" if name in NUMBERS else "factor"):
                    self.problems.append(f"{table}.{asked} cannot change a standard column.")
            else:
                by_name[name] = setting
        return by_name

    def _heading(self, key: str) -> str:
        return self._sheet.header[self.places[key]] if key in self.places else ""

    def _column(self, key: str) -> list[str]:
        return self._sheet.column(self.places[key]) if key in self.places else []

    def _unit(self, key: str, codebook: Codebook) -> tuple[str, str]:
        """Return the column's unit, and who says so."""
        if declared := self._declared_units.get(key):
            if not (named := unit_named(key, declared)):
                raise InputError(f"under [units], give {key} one of {', '.join(UNITS[key])}.")
            return named, "the study file"
        usual = NUMBERS[key][2]
        unit, source = codebook.unit(key, self._heading(key), self.warnings) or (usual, "")
        if unit != usual:
            self.warnings.append(
                f"The column {quote(self._heading(key))} is converted from {unit} to {usual}, as "
                f"{source} says. To overrule that, give {key} under [units]."
            )
        return unit, source

    def text(self, key: str, cell: str) -> str | None:
        """Return a cell in its usual spelling, or ``None`` if missing."""
        if cell not in (known := self._read[key]):
            known[cell] = self._text(key, cell)
        return known[cell]

    def _text(self, key: str, cell: str) -> str | None:
        if key in self._missing and value_key(cell) in self._missing[key]:
            return None
        if (form := code(cell)) not in self._codes.get(key, ()) or form in ("", "n/a"):
            if is_missing(cell) or (key in self._with_numbers and _SAS_MISSING.fullmatch(cell)):
                return None
            if key in self.others and (unit := self._unit_of(key)) and number(cell) is None:
                return cell if (amount := quantity(cell, unit)) is None else f"{amount:.10g}"
        return self._spellings.get(key, {}).get(cell, cell)

    def _unit_of(self, key: str) -> str | None:
        if key not in self.others:
            return NUMBERS[key][2] if key in NUMBERS else None
        return self._declared_units.get(key) or self._codebook.stated_unit(self._heading(key))

    def mistake(self, key: str, text: str) -> str | None:
        """Return how a cell of another column breaks what the study file declares of it."""
        if key in self._levels and code(text) not in self._codes[key]:
            return f"{key} is {quote(text)}. Correct it, or list it under [levels] or [gaps]."
        if self._types.get(key) == "number" and number(text) is None:
            return f"{key} is {quote(text)}, no number. Correct it, or list it under [gaps]."
        return None

    def group(self, text: str | None) -> str | None:
        """Return ``case``, ``control`` or ``exclude``, or ``None`` for a diagnosis in no list."""
        groups = self._codes["diagnosis"]
        if text is not None:
            return groups.get(code(text))
        # Any mark under exclude stands for any missing value. Only "n/a" or "" makes it a class.
        excluded = any(is_missing(mark) for mark in self._schema.diagnosis.exclude)
        return groups.get("n/a") or groups.get("") or ("exclude" if excluded else None)

    def sex(self, text: str) -> str | None:
        """Return ``female``, ``male`` or ``unknown``, or ``None`` for a code in no list."""
        return self._codes["sex"].get(code(text)) or self._sexes.get(code(text))

    def number(self, key: str, text: str) -> float:
        """Return a cell's number in the standard unit."""
        try:
            return parse_number(key, text, self._units[key][0] if key in self._units else None)
        except InputError as error:
            other_unit = ", or its unit under [units]" if key in UNITS else ""
            raise InputError(
                f"{error} The study file can give the column's missing-value codes under "
                f"[gaps]{other_unit}."
            ) from None

    def value(self, key: str, text: str) -> object:
        """Return what two cells must share to say the same."""
        if key in NUMBERS:
            try:
                return self.number(key, text)
            except InputError:
                return text
        if key in self.others:
            return value_key(text)
        meaning = {"diagnosis": self.group, "sex": self.sex}.get(key)
        return (meaning(text) or code(text)) if meaning else text

    def converted(self, key: str) -> bool:
        """Return whether a standard column is given in another unit than the standard one."""
        return key in self._units and self._units[key][0] != NUMBERS[key][2]

    def _texts(self, key: str) -> set[str]:
        return {text for cell in set(self._column(key)) if (text := self.text(key, cell))}

    def _numbers(self, key: str) -> list[float]:
        values = (self.value(key, text) for text in self._texts(key))
        return sorted({value for value in values if isinstance(value, float)})

    def _warn_of_likely_mistakes(self) -> None:
        """Warn of readings of age, sex and site that are lawful, and likely wrong."""
        ages = self._numbers("age")
        if len(ages) > 1 and ages[-1] == 99 and ages[-2] < 75:
            self.warnings.append(
                f"An age is 99, and no other is above {ages[-2]:g}. If 99 means missing, write "
                "age = [99] under [gaps]."
            )
        codes = sorted(t for t in self._texts("sex") if self.sex(t) in (FEMALE, MALE))
        declared = {code(text) in self._codes["sex"] for text in codes}
        if len(declared) > 1 and len(sexes := set(map(self.sex, codes))) == 1:
            self.warnings.append(
                f"The codes {some(codes)} are all read as {sexes.pop()}, some by default. "
                "List each under [sex]."
            )
        sites = sorted(self._texts("site"))
        usual = usual_spellings(sites, lambda site: re.sub(r"[\W_]", "", site.casefold()))
        self.warnings += [
            f"{quote(usual[site])} and {quote(site)} are read as two sites. If they are one, "
            "spell it alike."
            for site in sites
            if usual[site] != site
        ]

    def describe(self, key: str) -> ColumnMeaning:
        """Return how a column was understood."""
        heading, cells = self._heading(key), Counter(self._column(key))
        texts: Counter[str] = Counter()
        for cell, rows in cells.items():
            if (text := self.text(key, cell)) is not None:
                texts[text] += rows
        labels = {code(c): label for c, label in self._codebook.levels(heading).items()}
        kind, unit = self._kind(key, texts, labels), self._unit_of(key)
        codes = []
        for cell, rows in sorted(cells.items()):
            if (text := self.text(key, cell)) is None:
                codes.append(CodeMeaning(cell, "missing", rows))
            elif key in _CODED:
                meaning = {"diagnosis": self.group, "sex": self.sex}.get(key, str)(text)
                codes.append(CodeMeaning(cell, meaning or "in no list", rows))
            elif key in self.others and (kind == "factor" or number(text) is None):
                codes.append(CodeMeaning(cell, labels.get(code(text), text), rows))
        if key in self.others:  # They are cut short, and the missing values matter most.
            codes.sort(key=lambda each: self.text(key, each.text) is not None)
        if kind == "number":
            reading = self._span(key, texts, unit)
        elif key in self.others:
            reading = counted(len(set(map(code, texts))), "level")
        else:
            reading = "codes" if key in _CODED else "text"
        may_be_misread = key in self.others or key in NUMBERS
        return ColumnMeaning(
            name=key,
            heading=heading,
            role=self._role(key),
            reading=reading,
            gaps=cells.total() - texts.total(),
            codes=tuple(codes[:_LISTED_CODES]),
            kind=kind,
            unit=unit,
            converted=self.converted(key),
            levels=self._levels.get(key, ()),
            warnings=tuple(self._column_warnings(key, cells, texts, labels))
            if may_be_misread
            else (),
            declared_factor=key in self._levels or self._types.get(key) == "factor",
        )

    def _role(self, key: str) -> str | None:
        if key not in self.others:
            return key
        if (named := self._schema.columns.scanner) is None:
            return SCANNER if _SCANNER_HEADING.fullmatch(column_key(key)) else None
        return SCANNER if named and self._sheet.find(named) == self.places[key] else None

    def _kind(self, key: str, texts: Collection[str], labels: Collection[str]) -> ColumnKind:
        if key not in self.others:
            return "number" if key in NUMBERS else "factor"
        listed = key in self._levels or (labels and all(code(text) in labels for text in texts))
        return self._types.get(key) or ("factor" if listed else kind_of(texts))

    def _span(self, key: str, texts: Iterable[str], unit: str | None) -> str:
        """Word the range and the unit of a column of numbers."""
        if key in NUMBERS:
            values, style = self._numbers(key), ".3g"
        else:
            values, style = sorted(v for v in map(number, texts) if v is not None), ".8g"
        if not values:
            return "empty"
        span = f"{values[0]:{style}} to {values[-1]:{style}} {unit or ''}".strip()
        source = ", from {} as {} says".format(*self._units[key]) if self.converted(key) else ""
        return span + source

    def _column_warnings(
        self, key: str, cells: Counter[str], texts: Counter[str], labels: dict[str, str]
    ) -> list[str]:
        """Return the warnings for a study that uses this column."""
        column, warnings = f"The column {quote(self._heading(key))}", []
        listed = self._codes.get(key, ())
        codes = [text for text in likely_codes(texts, labels) if code(text) not in listed]
        if codes:
            marks = ", ".join(text if text.lstrip("-").isdigit() else quote(text) for text in codes)
            warnings.append(
                f"{column} has {some(codes)} in {counted(sum(texts[c] for c in codes), 'row')}. "
                f"{LIKELY_CODES}, and are read as values. If they are "
                f"codes, write {quote(key)} = [{marks}] under [gaps]."
            )
        words = sorted(text for text in texts if number(text) is None)
        undeclared = key in self.others and key not in self._levels and key not in self._types
        if undeclared and {*words} - {*codes} and 2 * sum(texts[w] for w in words) < texts.total():
            warnings.append(
                f"{column} holds words among its numbers: {some(words, 4)}. List marks for a "
                "missing value under [gaps], or make it a factor under [types]."
            )
        commas = sorted(text for text in texts if "," in text and number(text) is not None)
        if commas and all(map(GROUPED_DIGITS.fullmatch, commas)):
            warnings.append(
                f"{column} has {quote(commas[0])}, which is read as {number(commas[0]):g}. If the "
                "comma groups thousands, save the table without it."
            )
        unlisted = {code(cell) for cell in cells if self.text(key, cell) is None}
        if numeric := sorted(unlisted & {"-999", "-9999"} - self._missing.get(key, set())):
            warnings += [
                f"{column} has {some(numeric)}, read as missing. List such codes under [gaps] to "
                "confirm that."
            ] * (key in self.others)
        return warnings


def described_sexes(codebook: Codebook, heading: str) -> dict[str, str]:
    """Return the codes whose level in the sidecar is a word for a sex."""
    levels = codebook.levels(heading)
    return {code(c): SEX_WORDS[code(word)] for c, word in levels.items() if code(word) in SEX_WORDS}


def _person(participant_id: str) -> str:
    """Return an id's form: ``7.0`` is a spreadsheet's ``7``, but ``07`` may be someone else."""
    return re.sub(r"^(\d+)\.0+$", r"\1", " ".join(participant_id.casefold().split()))


def kind_of(texts: Collection[str]) -> ColumnKind:
    """Return the kind of a column with these different values.

    A few words among many numbers are slips, and no levels.
    """
    numbers = sum(number(text) is not None for text in texts)
    words = len(texts) - numbers
    return "number" if numbers > (max(words, MOST_CODES) if words else 0) else "factor"


def likely_codes(counts: Mapping[str, int], labels: Mapping[str, str]) -> list[str]:
    """Return the texts of a column that look like codes for a missing value.

    ``counts`` gives each text's rows, and ``labels`` a sidecar's description of each ``code``.
    """
    values = {text: value for text in counts if (value := number(text)) is not None}
    shaped = {
        text
        for text, value in values.items()
        if (_LOW if value < 0 else _HIGH).fullmatch(f"{value:.12g}")
    }
    # Only the unmistakable shapes are set aside at once, as 77 and 98 are also scores.
    ordinary = [v for text, v in values.items() if text not in shaped or 0 <= v < 100]
    while len(ordinary) > 1 and _HIGH.fullmatch(f"{max(ordinary):.12g}"):
        ordinary.remove(max(ordinary))
    usual = median(counts.values()) if counts else 0

    def is_outlying(value: float, rows: int) -> bool:
        low, high = min(ordinary), max(ordinary)
        margin = (high - low) / 2
        if value < 0:
            # A scale from -3 to 3 has no codes.
            depth = max((-other for other in values.values() if other >= -5), default=0)
            on_scale = value >= -5 and high <= 2 * depth
            return not on_scale if low >= 0 else value < low - 2 * margin - 1
        common = value > 100 and rows >= 3 and (value > high or rows >= 5 * usual)
        return common or value > high + max(margin, 2) or (value > 100 and value < low / 2)

    outlying = [text for text in shaped if ordinary and is_outlying(values[text], counts[text])]
    worded = [t for t in counts if _NO_ANSWER.fullmatch(code(labels.get(code(t), t))[:100])]
    return sorted({*outlying, *worded}, key=lambda text: (values.get(text, 0), text))
