"""One file with everybody's scans: a 3-D array, a MATLAB cell array, or a NumPy archive."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import counted, quote, some
from feddose.study import limits
from feddose.study.files import read_bytes
from feddose.study.scans.readers.arrays import read_archive, read_array
from feddose.study.scans.readers.matlab import Cells, read_conn_matrix, read_variables
from feddose.study.scans.readers.raw import RawSeries, is_connectivity
from feddose.study.tables.matching import id_key

_NAMES_IDS = re.compile(r"(?<![a-z])ids?$|(?-i:ID)|^sub|participant|patient", re.IGNORECASE)
#: A file's arrays are tested for symmetry in so many places.
_PROBES = 5


class MisfitError(InputError):
    """A file is a stack, but which of its scans is whose cannot be told."""


@dataclass(frozen=True)
class Stack:
    """A file's scans in its own order, with ``None`` for an empty cell.

    ``ids`` says whose each is, where the file does. ``grid`` is the shape of a cell array with
    several rows and columns, whose scans are listed column by column.
    """

    layers: Sequence[RawSeries | None]
    ids: Sequence[str] = ()
    grid: tuple[int, ...] = ()

    def of_rows(self, people: Mapping[int, str], rows: int) -> dict[int, RawSeries | None]:
        """Return the scans of the rows that ``people`` gives by their places, among ``rows``."""
        if len(self.layers) != rows:
            raise MisfitError(
                f"it holds {' x '.join(map(str, self.grid)) or len(self.layers)} scans, but the "
                f"table has {counted(rows, 'row')}. Give the table one row for each scan, in the "
                "file's order, and leave people out under [exclude]."
            )
        order = self._by_id(people) or (self._in_grid(people) if self.grid else range(rows))
        return {row: self.layers[order[row]] for row in people}

    def names_any(self, ids: Iterable[str]) -> bool:
        """Return whether the file's own ids are of the kind that these are."""
        return not set(map(id_key, self.ids)).isdisjoint(map(id_key, ids))

    def _by_id(self, people: Mapping[int, str]) -> dict[int, int] | None:
        """Return each row's layer by the file's own ids, if those are the table's."""
        if not self.names_any(people.values()):
            return None
        places = defaultdict(list)
        for place, name in enumerate(self.ids):
            places[id_key(name)].append(place)
        wanted = {row: places.get(id_key(name), []) for row, name in people.items()}
        if all(row in layers for row, layers in wanted.items()):
            return {row: row for row in people}
        for row, layers in wanted.items():
            if len(layers) != 1:
                raise MisfitError(
                    f"its own ids are in another order than the table's, and list "
                    f"{quote(people[row])} {counted(len(layers), 'time')}. Give the table the "
                    "file's ids, in the file's order."
                )
        return {row: layers[0] for row, layers in wanted.items()}

    def _in_grid(self, people: Mapping[int, str]) -> Sequence[int]:
        """Return the order in which each person's rows are one line of the cell array."""
        places = np.arange(len(self.layers)).reshape(self.grid, order="F")
        # People are taken to run down the array, unless it is wider than it is long.
        lines = np.indices(self.grid)[int(self.grid[1] > self.grid[0])].ravel("F")
        fitting = [
            order.tolist()
            for order in (places.ravel("F"), places.ravel("C"))
            if len({(name, lines[order[row]]) for row, name in people.items()})
            == len(set(people.values()))
        ]
        if len(fitting) != 1:
            raise MisfitError(
                f"its cells are {self.grid[0]} x {self.grid[1]}, and the table's ids do not show "
                "whether they follow its rows or its columns. Save one column of cells, in the "
                "table's order."
            )
        return list(fitting[0])


def read_stack(path: Path, variable: str | None, rows: int) -> Stack:
    """Read a stack. The table's number of ``rows`` tells along which axis series lie."""
    variables = _flattened(_read_variables(read_bytes(path, limits.STACK_BYTES)))
    stacks = {name: item for name, item in variables.items() if _is_stack(item)}
    if variable in (None, "Z") and "Z" in stacks and {"names", "names2"} <= variables.keys():
        layers = np.moveaxis(stacks["Z"], -1, 0)
        return Stack([read_conn_matrix(path, variables | {"Z": layer}) for layer in layers])
    if variable is None and len(stacks) == 1:
        (variable,) = stacks
    if not stacks:
        raise InputError(
            "it holds no stack of scans. Save a 3-D array with people first or last, or a cell "
            "array with a series or a square matrix for each."
        )
    if variable not in stacks:
        raise MisfitError(
            f"it holds the stacks {some(stacks)}. Save the right one alone, or name it with "
            'variable = "..." under [scans] in the study file.'
        )
    stack, grid = stacks[variable], tuple[int, ...]()
    if isinstance(stack, dict):
        return Stack([RawSeries(layer) for layer in stack.values()], list(stack))
    if isinstance(stack, Cells):
        grid = stack.shape if len(stack.shape) == 2 and min(stack.shape) > 1 else ()
    else:
        stack = np.moveaxis(stack.squeeze(), _axis_of_people(stack.squeeze(), rows), 0)
    scans = [RawSeries(layer.squeeze()) if _is_table(layer) else None for layer in stack]
    return Stack(scans, _ids(variables, len(scans)), grid)


def _read_variables(content: bytes) -> dict[str, Any]:
    if content.startswith(b"MATLAB"):
        return read_variables(content, most=limits.STACK_VALUES)
    if content.startswith(b"\x93NUMPY"):
        return {"array": read_array(io.BytesIO(content), limits.STACK_VALUES)}
    if not content.startswith(b"PK\x03\x04"):
        raise InputError("it is no .mat, .npy or .npz file, and only those can hold a stack.")
    arrays = read_archive(content, limits.STACK_VALUES)
    if len(arrays) < 3 or not all(map(_is_table, arrays.values())):
        return arrays
    # NumPy names the arrays that it is given in order, and a dictionary's keys are the ids.
    in_order = list(arrays) == [f"arr_{place}" for place in range(len(arrays))]
    return {"arrays": Cells(arrays.values(), (len(arrays),)) if in_order else arrays}


def _flattened(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the variables with a structure's fields among them, unless those are the scans."""
    flat: dict[str, Any] = {}
    for name, item in variables.items():
        opens = isinstance(item, dict) and not _is_stack(item)
        flat |= _flattened(item, f"{prefix}{name}.") if opens else {prefix + name: item}
    return flat


def _is_table(item: Any) -> bool:
    is_numbers = isinstance(item, np.ndarray) and item.dtype.kind == "f"
    return is_numbers and item.size > 0 and item.squeeze().ndim == 2


def _is_stack(item: Any) -> bool:
    if isinstance(item, dict):
        return len(item) > 2 and all(map(_is_table, item.values()))
    if isinstance(item, Cells):
        filled = [cell for cell in item if cell is not None and np.size(cell)]
        is_flat = sum(side > 1 for side in item.shape) == 1 or len(item.shape) == 2
        return is_flat and len(filled) > 1 and all(map(_is_table, filled))
    return isinstance(item, np.ndarray) and item.dtype.kind == "f" and item.squeeze().ndim == 3


def _axis_of_people(values: Any, rows: int) -> int:
    """Return the first or the last axis: that along which matrices lie, or that fits the table."""

    def has_matrices(axis: int) -> bool:
        layers = np.moveaxis(values, axis, 0)
        return any(map(is_connectivity, layers[:: max(1, len(layers) // _PROBES)]))

    axes = [axis for axis in (0, 2) if has_matrices(axis)]
    axes = axes or [axis for axis in (0, 2) if values.shape[axis] == rows]
    if len(axes) == 1:
        return axes[0]
    size = " x ".join(map(str, values.shape))
    raise MisfitError(
        f"it holds {size} values, so its people could be first or last. Save a cell array, or an "
        "archive with an array for each scan."
        if axes
        else f"it holds {size} values, but the table has {counted(rows, 'row')}. Put people first "
        "or last, and give the table one row for each scan, in the file's order."
    )


def _ids(variables: dict[str, Any], count: int) -> list[str]:
    """Return the file's own list of people, if it has one with an id for each scan."""
    for name, item in variables.items():
        if _NAMES_IDS.search(name.rpartition(".")[2]) and isinstance(item, Cells | np.ndarray):
            cells = [*map(np.ravel, item if isinstance(item, Cells) else item.ravel()[: count + 1])]
            if len(cells) == count and all(cell.size == 1 for cell in cells):
                return [str(cell[0]).strip() for cell in cells]
    return []
