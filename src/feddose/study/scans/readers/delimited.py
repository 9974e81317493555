"""Series as text: ABIDE PCP, C-PAC, AFNI, XCP-D, HALFpipe, giga_connectome, DPABI and FSL.

The separator, the header and any label columns are told from the content, since the extension
says little: ``.1D`` alone stands for three layouts.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import quote
from feddose.study import limits
from feddose.study.cells import MISSING_WORDS, tidy
from feddose.study.scans.readers.raw import RawSeries, after, require_series_shape
from feddose.study.spec.schema import Rows

_TOP_LINES = 50
_LABEL_COLUMNS = 2
#: A region's column as AFNI and C-PAC head it: an id, or a statistic and an id or name.
_REGION_HEADING = re.compile(r"#?\s*(\d+|[A-Za-z]+_\S+)")
_SUB_BRICK = re.compile(r"\s(\d{1,9})\[")
#: A spreadsheet's errors, such as ``#N/A`` and ``#DIV/0!``, also start with the comment sign.
_COMMENT = re.compile(r'[ \t"]*#(?!N/A|[A-Z/0]+[!?])')
_IMAGE_NAME = re.compile(r"\.nii|\+(tlrc|orig)")
#: A dash means missing in a table of people, but here it is a number cut off after its sign.
_MISSING_MARKS = MISSING_WORDS - {"-", "--", "."}
_BLANK_ROW = re.compile(r'^("[^"\n]*+"|[^\t,;\n]*+)([\t,;])(\2++)$', re.MULTILINE)
_SUMMARIES = {"total", "sum", "mean", "average"}
_TIME_HEADINGS = {"time", "t", "seconds", "onset", "volume", "frame", "timepoint", "index", "tr"}


def read_delimited(text: str, *, square: bool = False) -> RawSeries:
    if text.count("\n") > 3 * limits.VOLUMES:
        raise InputError(f"it has more lines than the limit of {limits.VOLUMES:,} volumes.")
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;"')]
    comments = [line for _, line in takewhile(_is_comment, lines)]
    end = len(lines) - len(list(takewhile(_is_comment, reversed(lines))))
    lines = lines[len(comments) : end]
    sources = None
    if comments and len(lines) > 2 and all(map(_is_comment, lines[1::2])):
        # 3dROIstats -1Dformat names the image and the volume above each row.
        sources, lines = [comments.pop(), *(line for _, line in lines[1::2])], lines[::2]
    if sources:
        lines = [(number, line.lstrip()) for number, line in lines]
    if len(lines) < 2:
        raise InputError("it has fewer than two rows of numbers. It may be cut off: copy it again.")
    longest = max((line for _, line in lines), key=len)
    if len(longest) > limits.VOLUMES and (
        len(longest) > 50 * limits.VOLUMES
        or len(longest.split(_separator(longest))) > limits.VOLUMES + _LABEL_COLUMNS
    ):
        raise InputError(f"it has a row longer than the limit of {limits.VOLUMES:,} values.")

    sample = [line for _, line in lines[: 2 * _TOP_LINES]]
    separator = _separator(sample[len(sample) // 2])
    start, header = _find_start(sample, separator, square)
    lines = lines[start:]
    first = _cells(lines[0][1], separator)
    # Two rows must agree, or one mistyped number would turn a region into labels.
    middle = _cells(lines[len(lines) // 2][1], separator)
    text_columns = min(_text_columns(first), _text_columns(middle))
    require_series_shape((len(lines), len(first) - text_columns))
    values = _parse(lines, separator, len(first), text_columns)
    _refuse_blank_rows(text, lines, separator)
    if text_columns and _cells(lines[-1][1], separator)[0].casefold() in _SUMMARIES:
        raise InputError(f"line {lines[-1][0]} sums up the rows above it. Delete it.")
    if not text.endswith("\n"):
        _require_whole_last_number(lines, separator)

    if text_columns == _LABEL_COLUMNS:
        sources = [line for _, line in lines]
    header = header or _comment_header(comments[-_TOP_LINES:], separator, first)
    # These headers come only from tools that write a row for each volume.
    declared = header is not None and (start == 0 or header[-1].startswith(("#", "Mean_")))
    seams = _afni_seams(sources or ())
    if header is not None and len(header) == len(first) - 1:
        header = ["", *header]  # R writes no heading above its row names.
    if header is not None and len(header) != len(first):
        raise InputError(
            f"its header has {len(header)} names, but line {lines[0][0]} has {len(first)} values. "
            "Give each column one name."
        )
    # Separators that end every line, under no heading, open no column.
    margin = 0 if first[-1] else min(_blank_end(line, separator) for _, line in lines)
    if header:
        margin = min(margin, next((n for n, name in enumerate(header[::-1]) if name), 0))
    if margin:
        values, header = values[:, :-margin], header and header[:-margin]
        require_series_shape(values.shape)
    row_labels = None
    if text_columns == 1:
        row_labels = tuple(_cells(line, separator)[0] for _, line in lines)
    elif not text_columns and _is_index(values, header[0] if header else None):
        row_labels = tuple(f"{value:.10g}" for value in values[:, 0])
        values = values[:, 1:]
    require_series_shape(values.shape)
    labels = header and tuple(name.lstrip("# ") for name in header[-values.shape[1] :])
    rows: Rows | None = "volumes" if declared or seams else None
    return RawSeries(values, labels or None, row_labels, rows, seams=seams)


def read_square(text: str) -> RawSeries:
    """A matrix. Its last cell is short though whole, and an empty region's row may be blank."""
    filled = _BLANK_ROW.sub(lambda row: row[1] + f"{row[2]}n/a" * (1 + len(row[3])), text)
    if filled != text:
        with suppress(InputError):  # They were a title, or a spreadsheet's empty rows.
            if (
                len((raw := read_delimited(filled + "\n", square=True)).values)
                == raw.values.shape[1]
            ):
                return raw
    return read_delimited(text + "\n", square=True)


def _afni_seams(sources: Sequence[str]) -> tuple[int, ...]:
    """Given several images, AFNI counts the volumes of each from 0 again."""
    counts = [int(match[1]) for line in sources if (match := _SUB_BRICK.search(line[:9999]))]
    return after(np.diff(counts) < 0) if len(counts) == len(sources) else ()


def _is_comment(numbered: tuple[int, str]) -> bool:
    return _COMMENT.match(numbered[1]) is not None


def _separator(line: str) -> str | None:
    """``None`` stands for runs of spaces."""
    for separator in "\t;|":
        if separator in line.strip():
            return separator
    decimal_commas = re.fullmatch(r"(?:\s*[-+]?\d+,\d+(?:[eE][-+]?\d+)?(?!\S)){2,}\s*", line[:9999])
    return "," if "," in line and not decimal_commas else None


def _blank_end(line: str, separator: str | None) -> int:
    return line[len(line.rstrip(' \t,;"')) :].count(separator) if separator else 0


def _refuse_blank_rows(text: str, lines: list[tuple[int, str]], separator: str | None) -> None:
    """A row of bare separators is pandas's censored volume, but a spreadsheet's empty row."""
    first, last = lines[0][0], lines[-1][0]
    if separator is None or last - first < len(lines):
        return
    for number, line in enumerate(text.split("\n")[first:last], start=first + 1):
        if line.count(separator) >= lines[0][1].count(separator) and not line.strip(' \t,;"'):
            raise InputError(
                f"line {number} is an empty row between rows of numbers. If it is a censored "
                "volume, fill it with n/a; if not, delete it."
            )


def _cells(line: str, separator: str | None) -> list[str]:
    if '"' not in line:
        return list(map(str.strip if line.isascii() else tidy, line.split(separator)))
    try:
        line = line if separator else line.strip()
        reader = csv.reader([line], delimiter=separator or " ", skipinitialspace=True)
        return [tidy(cell) for cell in next(reader)]
    except csv.Error:
        raise InputError("it has a quotation mark that is not closed. Export it again.") from None


def _value(cell: str) -> float | None:
    """NaN where missing, and ``None`` for text."""
    if cell.casefold() in _MISSING_MARKS:
        return np.nan
    try:
        return None if "_" in cell else float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None


def _text_columns(cells: list[str]) -> int:
    """How many cells label the row: a region's name, or AFNI's file and sub-brick."""
    if len(cells) > _LABEL_COLUMNS and _value(cells[0]) is None:
        return _LABEL_COLUMNS if _value(cells[1]) is None or _IMAGE_NAME.search(cells[0]) else 1
    return 0


def _find_start(
    sample: list[str], separator: str | None, square: bool
) -> tuple[int, list[str] | None]:
    """The place of the first row of data, and the header above it if there is one."""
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
    """Whether a row of numbers is a header, as giga_connectome's 0, 1, 2 is."""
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


def _comment_header(
    comments: list[str], separator: str | None, first: list[str]
) -> list[str] | None:
    """The ids of a header that looks like a comment: ``#1 #2``, or ``#Mean_1,Mean_2``."""
    for line in reversed(comments):
        cells = _cells(line, separator if separator and separator in line else None)
        names = [cell for cell in cells if cell not in ("", "#")]
        ids = [name for name in names if _REGION_HEADING.fullmatch(name)]
        numbered = sum(name[-1].isdecimal() for name in ids)
        fits = len(ids) == sum(map(bool, first)) - _text_columns(first)
        if len(ids) >= max(2, len(names) - _LABEL_COLUMNS) and (fits or numbered == len(ids)):
            return [""] * _text_columns(first) + ids + [""] * (not first[-1])
        if len(names) == len(first):
            return names
    return None


def _plain_numbers(lines: list[str], separator: str | None, width: int) -> NDArray[np.float64]:
    """As ``np.loadtxt`` gives them, but four times as fast, and without holding Python's lock."""
    import pyarrow as pa
    import pyarrow.compute as pc

    rows = pc.ascii_trim(pa.array(lines), " " if separator else " \t")
    cells = pc.split_pattern(rows, separator) if separator else pc.ascii_split_whitespace(rows)
    if pc.list_value_length(cells).unique().to_pylist() != [width]:
        raise ValueError("The rows differ in length.")
    words = pc.ascii_trim_whitespace(cells.flatten())
    numbers = pc.if_else(pc.equal(words, "n/a"), "nan", words).cast(pa.float64())
    return np.array(numbers).reshape(-1, width)


def _parse(
    lines: list[tuple[int, str]], separator: str | None, width: int, text_columns: int
) -> NDArray[np.float64]:
    plain = [line for _, line in lines]
    if max(map(len, plain)) < 100 * width:
        if text_columns:
            plain = [line.split(separator, text_columns)[-1] for line in plain]
        with suppress(ValueError):
            return _plain_numbers(plain, separator, width - text_columns)
    # Arrow is far faster, but takes no empty cell or decimal comma, and cannot name the line.
    values = np.empty((len(lines), width - text_columns))
    for place, (number, line) in enumerate(lines):
        cells = _cells(line, separator)
        if len(cells) != width:
            last = place == len(lines) - 1
            raise InputError(
                f"line {number} has {len(cells)} values where line {lines[0][0]} has {width}. "
                + ("The file is cut off: copy it again." if last else "Export it again.")
            )
        row = [_value(cell) for cell in cells[text_columns:]]
        if None in row:
            column = row.index(None) + text_columns
            raise InputError(
                f"line {number}, column {column + 1} holds {quote(cells[column])}, which is not "
                "a number. Export the series again as plain numbers."
            )
        values[place] = row
    return values


def _require_whole_last_number(lines: list[tuple[int, str]], separator: str | None) -> None:
    """A cut inside the very last number leaves the row its full count of values."""
    *above, last = (_cells(line, separator)[-1].replace(",", ".") for _, line in lines[-20:])
    tails = Counter(len(cell.partition(".")[2]) for cell in above)
    if len(above) > 10 and len(tails) == 1 and len(last.partition(".")[2]) < min(tails) > 1:
        raise InputError(
            f"line {lines[-1][0]} stops in the middle of a number. The file is cut off: "
            "copy it again."
        )


def _is_index(values: NDArray[np.float64], heading: str | None) -> bool:
    """Whether the first column counts volumes, tells the time, or holds regions' ids."""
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
