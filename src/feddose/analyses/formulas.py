"""A formula among a task's options."""

from typing import Any

from pydantic import Field

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.stats.formula import Formula
from feddose.study.spec.schema import Codes
from feddose.study.spec.settings import Table
from feddose.study.spec.study_file import parse_table


class _Typed(Table):
    formula: str
    levels: dict[str, Codes] = Field(default_factory=dict)


def with_formula(table: dict[str, Any], task: str) -> dict[str, Any]:
    """The options, with ``formula`` and ``levels`` as people type them made into one."""
    own = {key: table[key] for key in _Typed.model_fields if key in table}
    typed = parse_table(_Typed, own, source=f"[tasks.{task}]")
    others = {key: value for key, value in table.items() if key not in own}
    return others | {"formula": Formula.parse(typed.formula, typed.levels)}


def require_listed_levels(formula: Formula, task: str) -> None:
    if unlisted := [name for name, levels in formula.levels.items() if not levels]:
        raise InputError(
            f"the sites must agree on the levels of {some(unlisted)}. List them under "
            f"[tasks.{task}.levels], the reference first."
        )
