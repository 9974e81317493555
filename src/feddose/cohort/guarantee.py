"""What a private study promises each person, and among whom its noise is shared."""

from typing import Annotated, Protocol

from pydantic import Field

from feddose.message import Message

DEFAULT_DELTA = 1e-5
#: Past this, the guarantee protects little. It is a site's cap, unless its officer raises that.
MEANINGFUL_EPSILON = 10.0


def guarantee_is_weak(epsilon: float) -> bool:
    """Rounded, since a total comes back from its cost in rho."""
    return round(epsilon, 3) > MEANINGFUL_EPSILON


class _Split(Protocol):
    @property
    def held_out_sites(self) -> tuple[str, ...]: ...


class Guarantee(Message):
    """(epsilon, delta)-differential privacy of one fit, for one person with all their runs."""

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    sites: Annotated[tuple[str, ...], Field(min_length=1)]
    #: How many sites may tell the lead their noise. Without sealing, it is all the others.
    colluding: Annotated[int, Field(ge=0)]

    def summed(self, split: _Split) -> list[str]:
        """The sites whose noise is in each sum of this split."""
        return sorted(set(self.sites) - set(split.held_out_sites))

    def shares(self, split: _Split) -> int:
        """How many sites' noise must be enough."""
        return max(len(self.summed(split)) - self.colluding, 1)
