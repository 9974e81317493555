"""The options of ``explain``."""

from typing import TYPE_CHECKING

from feddose.analyses.calls import AdjustFor, Analysis, Call, Outcome, Permutations
from feddose.core.options import Table

if TYPE_CHECKING:
    from feddose.analyses.explain.task import Explain


class ExplainOptions(Table):
    permutations: Permutations = 1000


class ExplainCall(ExplainOptions, Call):
    """Find the brain networks that go with the diagnosis, or with a number, and test them.

    With ``outcome``, an effect is for one standard deviation of that number.
    """

    outcome: Outcome = None
    adjust_for: AdjustFor = ()


def _task() -> "type[Explain]":
    from feddose.analyses.explain.task import Explain

    return Explain


EXPLAIN = Analysis("explain", ExplainCall, _task)
explain = EXPLAIN.python_call()
