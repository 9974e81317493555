"""Series as text: ABIDE PCP, C-PAC, AFNI, XCP-D, HALFpipe, giga_connectome, DPABI and FSL.

The separator, the header and any label columns are told from the content, since the extension
says little: ``.1D`` alone stands for three layouts.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import quote, some
from feddose.study import limits
from feddose.study.cells import MISSING_WORDS, tidy
from feddose.study.scans.readers.raw import (
    RawSeries,
    empty_regions_in,
    require_series_shape,
    rows_after,
    with_empty_regions,
)
from feddose.study.spec.schema import Rows
from feddose.study.tables.sheets import find_separator, split_rows

#: Lines of a file, each with its number from 1.
Lines: TypeAlias = list[tuple[int, str]]

#: The titles, the comments and the header take at most so many lines.
_TOP_LINES = 50
#: A row has at most so many labels: AFNI's file and sub-brick.
_LABEL_COLUMNS = 2
#: A line of these alone has no content.
_BLANKS = ' \t,;"'
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
#: A region's column as AFNI and C-PAC head it: an id, or a statistic and an id or name.
_REGION_HEADING = re.compile(r"#?\s*(\d+|[A-Za-z]+_\S+)")
_SUB_BRICK = re.compile(r"\s(\d{1,9})\[")
#: A spreadsheet's errors, such as ``#N/A`` and ``#DIV/0!``, also start with the comment sign.
_COMMENT = re.compile(r'[ \t"]*#(?!N/A|[A-Z/0]+[!?])')
_IMAGE_NAME = re.compile(r"\.nii|\+(tlrc|orig)")
#: A dash means missing in a table of people, but here it is a number cut off after its sign.
_MISSING_MARKS = MISSING_WORDS - {"-", "--", "."}
_BLANK_ROW = re.compile(r'^("[^"\n]*+"|[^\t,;\n]*+)([\t,;])(\2++)$', re.MULTILINE)
#: A number with a unit or a thousands separator, which is no row's label.
_DRESSED = re.compile(r"\W{0,3}\d[\d,.' ]{0,20}[.,]\d+\D{0,8}")
_SUMMARIES = {"total", "sum", "mean", "average"}
_TIME_HEADINGS = {"time", "t", "seconds", "onset", "volume", "frame", "timepoint", "index", "tr"}


def read_delimited(text: str, *, square: bool = False) -> RawSeries:
    """Read a table of numbers with its labels. ``square`` says that a matrix is expected."""
    lines, comments, afni_sources = _content_lines(text)
    sample = [line for _, line in lines[: 2 * _TOP_LINES]]
    separator = find_separator(sample[len(sample) // 2])
    start, header = _find_start(sample, separator, square)
    _refuse_units([(0, line) for line in comments[-1:]] + lines[: start + 2], separator)
    lines = lines[start:]
    first = _cells(lines[0][1], separator)
    margins = before, after = _margins(lines, separator)
    # Two rows must agree, or one mistyped number would turn a region into labels.
    middle = _cells(lines[len(lines) // 2][1], separator)
    text_columns = min(_text_columns(first[before:]), _text_columns(middle[before:]))
    if text_columns and all(
        _DRESSED.fullmatch(r[before + text_columns - 1]) for r in (first, middle)
    ):
        text_columns -= 1
    skipped = before + text_columns
    require_series_shape((len(lines), len(first) - text_columns))
    try:
        values = _parse([line for _, line in lines], separator, len(first), skipped)
    except ValueError:
        raise _first_fault(lines, separator, len(first), skipped) from None
    values = values[:, : values.shape[1] - after]
    _refuse_blank_rows(text, lines, separator)
    if text_columns and _cells(lines[-1][1], separator)[before].casefold() in _SUMMARIES:
        raise InputError(f"line {lines[-1][0]} sums up the rows above it. Delete it.")
    if not text.endswith("\n"):
        _require_whole_last_number(lines, separator)

    if text_columns == _LABEL_COLUMNS:
        afni_sources = [line for _, line in lines]
    seams = _afni_seams(afni_sources)
    header = header or _comment_header(comments[-_TOP_LINES:], separator, first[before:])
    # These headers come only from tools that write a row for each volume.
    declared = header is not None and (start == 0 or header[-1].startswith(("#", "Mean_")))
    if header is not None:
        header, empty = _fitted_header(header, lines[0], len(first), margins)
        values, margins = with_empty_regions(values, empty), (0, 0)
    require_series_shape((len(values), values.shape[1] + sum(margins) * square))
    row_labels = None
    if text_columns == 1:
        row_labels = tuple(_cells(line, separator)[before] for _, line in lines)
    elif not text_columns and _is_index(values, header[0] if header else None):
        row_labels = tuple(f"{value:.10g}" for value in values[:, 0])
        values = values[:, 1:]
    # What is blank before the rows' labels is no region.
    margins = (0, margins[1]) if row_labels or text_columns else margins
    if square and (ends := empty_regions_in(margins, len(values) - values.shape[1])):
        values, margins = with_empty_regions(values, ends), (0, 0)
    require_series_shape(values.shape)
    labels = header and tuple(name.lstrip("# ") for name in header[-values.shape[1] :])
    rows: Rows | None = "volumes" if declared or seams else None
    return RawSeries(values, labels or None, row_labels, rows, seams=seams, margins=margins)


def read_square(text: str) -> RawSeries:
    """Read a matrix, whose last cell is short though whole, and whose rows may be blank."""
    filled = _BLANK_ROW.sub(lambda row: row[1] + f"{row[2]}n/a" * (1 + len(row[3])), text)
    if filled != text:
        with suppress(InputError):  # They were a title, or a spreadsheet's empty rows.
            raw = read_delimited(filled + "\n", square=True)
            if len(raw.values) == raw.values.shape[1]:
                return raw
    return read_delimited(text + "\n", square=True)


def _content_lines(text: str) -> tuple[Lines, list[str], list[str]]:
    """Return the lines with content, the comments above them, and AFNI's source of each row."""
    if text.count("\n") > 3 * limits.VOLUMES:
        raise InputError(f"it has more lines than the limit of {limits.VOLUMES:,} volumes.")
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(_BLANKS)]
    comments = [line for _, line in takewhile(_is_comment, lines)]
    end = len(lines) - len(list(takewhile(_is_comment, reversed(lines))))
    lines, afni_sources = lines[len(comments) : end], []
    if comments and len(lines) > 2 and all(map(_is_comment, lines[1::2])):
        # 3dROIstats -1Dformat names the image and the volume above each row.
        afni_sources = [comments.pop(), *(line for _, line in lines[1::2])]
        lines = [(number, line.lstrip()) for number, line in lines[::2]]
    if len(lines) < 2:
        raise InputError("it has fewer than two rows of numbers. It may be cut off: copy it again.")
    longest = max((line for _, line in lines), key=len)
    if len(longest) > limits.VOLUMES and (
        len(longest) > 50 * limits.VOLUMES
        or len(_split(longest, find_separator(longest))) > limits.VOLUMES + _LABEL_COLUMNS
    ):
        raise InputError(f"it has a row longer than the limit of {limits.VOLUMES:,} values.")
    return lines, comments, afni_sources


def _is_comment(numbered: tuple[int, str]) -> bool:
    return _COMMENT.match(numbered[1]) is not None


def _split(line: str, separator: str, most_splits: int = -1) -> list[str]:
    return line.split(None if separator == " " else separator, most_splits)


def _cells(line: str, separator: str) -> list[str]:
    """Return a line's cells, without their padding and quotation marks."""
    if '"' not in line:
        return list(map(str.strip if line.isascii() else tidy, _split(line, separator)))
    try:
        return list(next(split_rows([line], separator)).cells)
    except InputError:
        raise InputError("it has a quotation mark that is not closed. Export it again.") from None


def _value(cell: str) -> float | None:
    """Return a cell's number, NaN if it is missing, or ``None`` if it is text."""
    if cell.casefold() in _MISSING_MARKS:
        return np.nan
    try:
        return None if "_" in cell else float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None


def _text_columns(cells: list[str]) -> int:
    """Return how many cells label the row: a region's name, or AFNI's file and sub-brick."""
    if len(cells) > _LABEL_COLUMNS and _value(cells[0]) is None:
        return _LABEL_COLUMNS if _value(cells[1]) is None or _IMAGE_NAME.search(cells[0]) else 1
    return 0


def _find_start(sample: list[str], separator: str, square: bool) -> tuple[int, list[str] | None]:
    """Return the place of the first row of data, and the header above it if there is one."""
    width = len(_cells(sample[len(sample) // 2], separator))
    header = None
    for place, line in enumerate(sample[:-1]):
        cells = _cells(line, separator)
        filled = [cell for cell in cells if cell]
        words = sum(_value(cell) is None for cell in filled)
        # A triangle's first rows are as empty as a title, but have numbers.
        if words and 2 * len(filled) <= width and (words == len(filled) or not square):
            continue  # A title.
        if 2 * words > len(filled):
            header = cells
        elif _are_ids(filled, _cells(sample[place + 1], separator), square):
            return place + 1, [_as_id(cell) for cell in cells]
        elif words and len(cells) < width - 1:
            continue  # A title with numbers in it.
        else:
            return place, header
    raise InputError(
        f"it has no rows of numbers, only rows such as {quote(sample[-1])}. Name a time series, "
        "without units or thousands separators."
    )


def _are_ids(cells: list[str], next_row: list[str], square: bool) -> bool:
    """Return whether a row of numbers is a header, as giga_connectome's 0, 1, 2 is."""
    if _value(cells[0]) is None:
        cells = cells[1:]
    starts = (0, 1) if len(cells) > 3 else ()
    if any(all(_value(cell) == n for n, cell in enumerate(cells, start)) for start in starts):
        return True  # Also as 0.0, 1.0, 2.0.
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 12 for cell in cells):
        return False
    ids = [int(cell) for cell in cells]
    if ids[0] in (0, 1) and ids == list(range(ids[0], ids[0] + len(ids))):
        return True
    fractions = square or any(re.search(r"\d[.,]\d", cell) for cell in next_row)
    return len(set(ids)) == len(ids) and fractions


def _as_id(cell: str) -> str:
    value = _value(cell)
    return cell if cell.isdecimal() or value is None or np.isnan(value) else f"{value:.0f}"


def _comment_header(comments: list[str], separator: str, first: list[str]) -> list[str] | None:
    """Return the ids of a header that looks like a comment: ``#1 #2``, or ``#Mean_1,Mean_2``."""
    for line in reversed(comments):
        cells = _cells(line, separator if separator in line else " ")
        names = [cell for cell in cells if cell not in ("", "#")]
        ids = [name for name in names if _REGION_HEADING.fullmatch(name)]
        numbered = sum(name[-1].isdecimal() for name in ids)
        fits = len(ids) == sum(map(bool, first)) - _text_columns(first)
        if len(ids) >= max(2, len(names) - _LABEL_COLUMNS) and (fits or numbered == len(ids)):
            return ["#"] * _text_columns(first) + ids
        if len(names) in (len(first), sum(map(bool, first))):
            return names
    return None


def _parse(lines: list[str], separator: str, width: int, text_columns: int) -> NDArray[np.float64]:
    """Return the numbers (lines x columns) after the ``text_columns``, or raise ``ValueError``.

    Arrow converts them, four times as fast as NumPy does.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    numeric = ["".join(_split(line, separator, text_columns)[text_columns:]) for line in lines]
    joined = "".join(numeric)
    if _is_plain(joined):
        rows = pc.ascii_trim(pa.array(numeric), " \t" if separator == " " else " ")
        split = (
            pc.ascii_split_whitespace(rows)
            if separator == " "
            else pc.split_pattern(rows, separator)
        )
    else:
        split = pa.concat_arrays(
            [
                pa.array([_ascii_cells(line, separator)[text_columns:]], pa.list_(pa.string()))
                for line in lines
            ]
        )
    if pc.list_value_length(split).unique().to_pylist() != [width - text_columns]:
        raise ValueError("The rows differ in length.")
    cells = pc.ascii_trim_whitespace(split.flatten())
    # A comma that separates can stand within a cell only between quotation marks.
    if ('"' if separator == "," else ",") in joined:
        cells = pc.replace_substring(cells, ",", ".")
    if pc.min(pc.binary_length(cells)).as_py() <= max(map(len, _MISSING_MARKS)):
        missing = pc.is_in(pc.ascii_lower(cells), pa.array(sorted(_MISSING_MARKS)))
        cells = pc.if_else(missing, "nan", cells)
    return np.array(cells.cast(pa.float64())).reshape(len(lines), -1)


def _is_plain(text: str) -> bool:
    """Return whether Arrow splits a text's lines as ``_cells`` would."""
    return text.isascii() and not any(sign in text for sign in '"\v\f\x1c\x1d\x1e\x1f')


def _ascii_cells(line: str, separator: str) -> list[str]:
    """Return a line's cells with ASCII's digits and minus sign, which alone Arrow knows."""
    line = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), line.replace("\u2212", "-"))
    return _cells(line, separator)


def _first_fault(lines: Lines, separator: str, width: int, text_columns: int) -> InputError:
    """Find the line or the cell that could not be parsed, which Arrow does not name."""
    for number, line in lines:
        cells = _cells(line, separator)
        if len(cells) != width:
            is_last = number == lines[-1][0]
            return InputError(
                f"line {number} has {len(cells)} values where line {lines[0][0]} has {width}. "
                + ("The file is cut off: copy it again." if is_last else "Export it again.")
            )
        for column, cell in enumerate(cells[text_columns:], start=text_columns + 1):
            if _value(cell) is None:
                return InputError(
                    f"line {number}, column {column} holds {quote(cell)}, which is not "
                    "a number. Export the series again as plain numbers."
                )
    return InputError("its numbers cannot be read. Export the series again as plain numbers.")


def _afni_seams(sources: Sequence[str]) -> tuple[int, ...]:
    """Return the seams between images, for each of which AFNI counts the volumes from 0 again."""
    counts = [int(match[1]) for line in sources if (match := _SUB_BRICK.search(line[:9999]))]
    return rows_after(np.diff(counts) < 0) if len(counts) == len(sources) else ()


def _margins(lines: Lines, separator: str) -> tuple[int, int]:
    """Count the blank columns with which every line begins, and those with which it ends."""
    if separator == " ":
        return 0, 0
    blanks = f' \t"{separator}'
    before = min(line[: len(line) - len(line.lstrip(blanks))].count(separator) for _, line in lines)
    after = min(line[len(line.rstrip(blanks)) :].count(separator) for _, line in lines)
    return before, after


def _fitted_header(
    header: list[str], first: tuple[int, str], width: int, margins: tuple[int, int]
) -> tuple[list[str], tuple[int, int]]:
    """Return the header of the columns that stay, and how many of the ``margins`` stay with it.

    A blank column under a name is an empty region, and any other is a stray separator. ``first``
    is the first line of numbers, and ``width`` its count of cells.
    """
    named = [place for place, name in enumerate(header) if name]
    start, end = named[0], named[-1] + 1
    if len(header) == width:
        start, end = min(start, margins[0]), max(end, width - margins[1])
        return header[start:end], (margins[0] - start, end - width + margins[1])
    names = header[start:end]
    lacking = len(names) - (width - sum(margins))
    # R writes no heading above its row names, which it quotes.
    is_from_r = first[1].startswith('"') and not margins[0] and len(header) == width - 1
    if lacking == -1 or (is_from_r and not start and margins[1]):
        names, lacking = ["", *names], lacking + 1
    if (empty := empty_regions_in(margins, lacking)) is None:
        raise InputError(
            f"its header has {len(header)} names, but line {first[0]} has {width} values. "
            "Give each column one name."
        )
    return names, empty


def _refuse_units(lines: Lines, separator: str) -> None:
    """Refuse a line of a few repeated words that stands under a header of many."""
    for (_, header), (number, line) in pairwise(lines):
        names, cells = ([*filter(None, _cells(each, separator))] for each in (header, line))
        words = [cell for cell in cells if _value(cell) is None]
        are_headers = min(len(names), len(words)) > len(cells) / 2
        if are_headers and len(set(words)) < min(len(words), len(set(names))):
            raise InputError(
                f"line {number} holds {some(dict.fromkeys(words), 3)} under the header, like a row "
                "of units. Delete it, so that only the regions' names stand above the numbers."
            )


def _refuse_blank_rows(text: str, lines: Lines, separator: str) -> None:
    """Refuse a row of bare separators: it is pandas's censored volume, but Excel's empty row."""
    first, last = lines[0][0], lines[-1][0]
    if separator == " " or last - first < len(lines):
        return
    for number, line in enumerate(text.split("\n")[first:last], start=first + 1):
        if line.count(separator) >= lines[0][1].count(separator) and not line.strip(_BLANKS):
            raise InputError(
                f"line {number} is an empty row between rows of numbers. If it is a censored "
                "volume, fill it with n/a; if not, delete it."
            )


def _require_whole_last_number(lines: Lines, separator: str) -> None:
    """Refuse a file that is cut inside its last number, which leaves the row all its values."""
    *above, last = (_cells(line, separator)[-1].replace(",", ".") for _, line in lines[-20:])
    tails = Counter(len(cell.partition(".")[2]) for cell in above)
    if len(above) > 10 and len(tails) == 1 and len(last.partition(".")[2]) < min(tails) > 1:
        raise InputError(
            f"line {lines[-1][0]} stops in the middle of a number. The file is cut off: "
            "copy it again."
        )


def _is_index(values: NDArray[np.float64], heading: str | None) -> bool:
    """Return whether the first column counts volumes, tells the time, or holds regions' ids."""
    first = values[:, 0]
    if not np.all(np.abs(first) < 1e12) or len(np.unique(first)) < len(first):
        return False
    steps = np.diff(first)
    if heading is not None and (not heading or heading.casefold() in _TIME_HEADINGS):
        return bool(np.all(steps > 0) or np.all(first % 1 == 0))
    if len(first) > 3 and steps[0] > 0 and np.allclose(steps, steps[0]):
        return True
    rest = values[:, 1:]
    return bool(np.all(first % 1 == 0) and np.any(rest[np.isfinite(rest)] % 1 != 0))
