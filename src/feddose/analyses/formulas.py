"""A formula among a task's options."""

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.stats.formula import Formula


def require_listed_levels(formula: Formula, task: str) -> None:
    if unlisted := [name for name, levels in formula.levels.items() if not levels]:
        raise InputError(
            f"the sites must agree on the levels of {some(unlisted)}. List them under "
            f"[tasks.{task}.levels], the reference first."
        )
