"""Declaring what users type: in a file's table, after a flag, or as a keyword of a call.

It imports nothing heavy, and nor should a module that declares options, so that a command's
``--help`` stays quick.
"""

import json
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
)

from feddose.core.flags import Option


class Table(BaseModel):
    """A table of the study file: no unknown key, no infinite number."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def options_of(table: type[Table]) -> dict[str, Option]:
    """By field. A field without an ``Option`` is not one that users give."""
    fields = table.model_fields.items()
    return {name: each for name, field in fields for each in field.metadata if type(each) is Option}


def _as_texts(codes: object) -> object:
    listed = codes if isinstance(codes, list | tuple) else [codes]
    return [str(item) if isinstance(item, int | float) else item for item in listed]


Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Codes = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("give the lowest value first and then a higher one, such as [40, 160]")
    return ends


Bound = Annotated[float, Field(ge=-1e12, le=1e12)]
Range = Annotated[tuple[Bound, Bound], AfterValidator(_rising)]


class Setting(NamedTuple):
    """A value for one key of the study file, such as ``analysis.only``, that overrules the file."""

    key: str
    value: object

    def __str__(self) -> str:
        """As ``--set`` takes it."""
        return f"{self.key}={json.dumps(self.value, ensure_ascii=False)}"


#: Text is ``KEY=VALUE``, as typed after ``--set``. A later one overrules an earlier.
Overrides = Sequence[str | Setting]
