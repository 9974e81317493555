"""L-BFGS on many independent convex problems at once, with one evaluation of all per round.

A library's solver would spend separate rounds on each problem and on each line search.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feddose.core.message import Array

#: From points (problems x dimensions) to each problem's value and gradient.
Objective = Callable[[Array], tuple[Array, Array]]

_MEMORY = 10
_ARMIJO = 1e-4
_BACKTRACK = 0.25
_ROUNDING = 1e-6
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Minimum:
    points: Array
    #: The problems' values after each round.
    values: list[Array]
    #: The largest gradient norm left, as a share of the same problem's first.
    gradient_share: float


def _direction(gradient: Array, pairs: list[tuple[Array, Array, Array]], scale: Array) -> Array:
    """Apply the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    direction, alphas = -gradient, []
    for step, change, inverse in reversed(pairs):
        alphas.append(inverse * np.vecdot(step, direction))
        direction -= alphas[-1][:, None] * change
    direction *= scale[:, None]
    for (step, change, inverse), alpha in zip(pairs, reversed(alphas), strict=True):
        direction += (alpha - inverse * np.vecdot(change, direction))[:, None] * step
    return direction


def minimise(objective: Objective, start: Array, first_step: float, rounds: int) -> Minimum:
    """Minimise from ``start`` (problems x dimensions), with at most ``rounds`` evaluations."""
    points = start
    values, gradients = objective(points)
    first_norms = np.maximum(np.linalg.norm(gradients, axis=1), 1e-12)
    scale = np.full(len(points), first_step, dtype=points.dtype)
    lengths = np.ones_like(scale)
    pairs: list[tuple[Array, Array, Array]] = []
    trace, share = [values], 1.0
    for _ in range(rounds - 1):
        step = _direction(gradients, pairs, scale) * lengths[:, None]
        tried_values, tried_gradients = objective(points + step)
        change = tried_gradients - gradients
        # On a convex problem even a rejected step measures curvature truly, so it is kept.
        curvature, size = np.vecdot(step, change), np.vecdot(change, change)
        curved = (curvature > 1e-20) & (size > 1e-20)
        pairs = [*pairs[1 - _MEMORY :], (step, change, curved / np.where(curved, curvature, 1))]
        scale = np.where(curved, curvature / np.where(curved, size, 1), scale)

        allowed = values + _ARMIJO * np.vecdot(step, gradients) + _ROUNDING * np.abs(values)
        accepted = tried_values <= allowed
        points = points + step * accepted[:, None]
        gradients = np.where(accepted[:, None], tried_gradients, gradients)
        values = np.where(accepted, tried_values, values)
        lengths = np.where(accepted, 1, lengths * _BACKTRACK)
        trace.append(values)
        share = float((np.linalg.norm(gradients, axis=1) / first_norms).max())
        if share < _TOLERANCE:
            break
    return Minimum(points, trace, share)
