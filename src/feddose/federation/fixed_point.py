"""Real numbers as integers modulo 2^32 or 2^64, so that masks can hide them and sums are exact."""

import math
from dataclasses import dataclass

import numpy as np

from feddose.core.message import Array


class PastBoundError(ValueError):
    """A value is not finite, or is larger than was declared. It is never wrapped or clipped."""


@dataclass(frozen=True)
class Quantity:
    """An array of a reply: its shape, and the ``bound`` on the size of each of a site's entries.

    It travels in 32 bits if those resolve ``step``, and otherwise in 64.
    """

    shape: tuple[int, ...] = ()
    bound: float = 2.0**32
    step: float = 0.0

    def require_within(self, values: Array) -> None:
        if values.size and not -self.bound <= values.min() <= values.max() <= self.bound:
            raise PastBoundError(f"it holds NaN, or a value past its bound of {self.bound:g}")

    def grid(self, sites: int) -> tuple[int, float]:
        """A word's bytes, and the scale: the largest power of two at which no total can wrap.

        One bit is the sign, and one leaves room for each site's rounding.
        """
        reach = math.ceil(math.log2(self.bound * sites))
        size = 4 if 2.0 ** (reach - 30) <= self.step else 8
        return size, 2.0 ** (8 * size - 2 - reach)

    def zeros(self, sites: int) -> Array:
        return np.zeros(self.shape or 1, f"<u{self.grid(sites)[0]}")

    def to_words(self, values: Array, sites: int) -> Array:
        self.require_within(values)
        size, scale = self.grid(sites)
        scaled = np.atleast_1d(values * scale)
        words: Array = np.rint(scaled, out=scaled).astype(f"<i{size}", order="C")
        return words.view(f"<u{size}")

    def from_words(self, words: Array, sites: int) -> Array:
        size, scale = self.grid(sites)
        values: Array = words.view(f"<i{size}") / scale
        return values.reshape(self.shape)


def counts(*shape: int) -> Quantity:
    """Whole numbers, which a sum leaves exact."""
    return Quantity(shape, bound=2.0**23, step=1)


#: What each word of a wide number counts.
_PLACES = 2.0 ** np.arange(96, -97, -32)


def wide(*shape: int) -> Quantity:
    """Numbers in a user's own unit, whose size nobody knows: from 1e-37 to 1e38."""
    return Quantity((*shape, len(_PLACES)))


def to_wide(values: Array) -> Array:
    words, rest = [], values.astype(np.float64)
    for place in _PLACES:
        words.append(rest / place if place == _PLACES[-1] else np.trunc(rest / place))
        rest = rest - words[-1] * place
    return np.stack(words, axis=-1)


def from_wide(words: Array) -> Array:
    values: Array = (words * _PLACES).sum(axis=-1)
    return values
