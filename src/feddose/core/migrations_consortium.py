"""Bring a consortium's stored files from the form of an earlier release to today's.

Each function takes a file's content as plain dicts, and returns a new one.
"""

from typing import Any

#: The first format of a plan whose formulas are text, and which lists only the tasks that it has.
_PLAN_FORMAT = 3


def migrate_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Return a plan in today's format. It keeps its protocol version, which says if it can run."""
    plan = {"format_version": 1, "protocol_version": 1} | plan
    if plan["format_version"] >= _PLAN_FORMAT:
        return plan
    try:
        tasks = {
            name: _migrate_task(name, options)
            for name, options in plan["tasks"].items()
            if options is not None
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        # No release wrote this, and the plan's schema says what is wrong with it.
        return plan
    return plan | {"format_version": _PLAN_FORMAT, "tasks": tasks}


def _migrate_task(name: str, options: dict[str, Any]) -> dict[str, Any]:
    if name in ("associate", "states") and isinstance(formula := options.get("formula"), dict):
        text = " + ".join(":".join(map(_power_as_text, term)) for term in formula["terms"])
        options = options | {"formula": text, "levels": formula.get("levels", {})}
    if name == "states" and isinstance(options.get("against"), dict):
        options = options | {"against": None, "saved": options["against"]}
    return options


def _power_as_text(factor: tuple[str, int]) -> str:
    column, power = factor
    quoted = column if column.isidentifier() else f"`{column}`"
    return quoted if power == 1 else f"{quoted}^{power}"
