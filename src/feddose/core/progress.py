"""How long work reports its progress. The library is silent unless given a callback."""

from collections.abc import Callable
from typing import TypeAlias

#: Called with a task's name, the work done and the work in all.
Progress: TypeAlias = Callable[[str, float, float], None]
#: The logger that is told how many scans a run left out. Its last message is the final one.
EXCLUSIONS_LOG = "feddose.exclusions"


def silent(task: str, done: float, total: float) -> None:
    """Report nothing."""
