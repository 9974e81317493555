"""Finding one file that holds everybody's scans, in a folder whose files name nobody."""

from collections.abc import Sequence
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.wording import counted, some
from feddose.study.init.pairing import Pairing
from feddose.study.scans.readers.stacks import MisfitError, read_stack
from feddose.study.tables.sheets import Sheet

#: A folder with more such files has one for each person.
_MOST_FILES = 8


def pair_stack(files: Sequence[Path], sheet: Sheet, ids: Sequence[str]) -> Pairing | None:
    """Give each row of the table its scan in the one stack among ``files``, if there is one."""
    likely = [file for file in files if file.suffix.casefold() in (".mat", ".npy", ".npz")]
    pairings, faults = [], []
    for file in likely if len(likely) <= _MOST_FILES else ():
        try:
            stack = read_stack(file, variable=None, rows=len(ids))
            layers = stack.of_rows(dict(enumerate(ids)), len(ids)).values()
        except InputError as error:
            faults += [InputError(f"{file}: {error}")] * isinstance(error, MisfitError)
            continue
        pairing = Pairing([(row, file) for row in sheet.rows], stack=file)
        pairing.layers = [layer for layer in layers if layer]
        pairing.is_in_order = stack.names_any(ids)
        pairing.notes.append(
            f"Found a stack of {counted(len(pairing.layers), 'scan')}: {file.name}"
        )
        pairings.append(pairing)
    if len(pairings) > 1:
        raise InputError(
            f"Several stacks fit the table: {some(each.stack for each in pairings)}. Choose one "
            "with --match and a part of its name."
        )
    if faults and not pairings:
        raise faults[0]
    return next(iter(pairings), None)
