"""What a site can be asked. Each holds the site's step, its own checks and its reply's form."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.compute import generator
from feddose.core.message import Message, require
from feddose.federation.fixed_point import Quantity
from feddose.federation.state import Address, Memory

Reply = TypeVar("Reply", bound=Message)
#: Each quantity of a reply, by its place with a dot between: ``"change.bias"``.
Quantities: TypeAlias = dict[str, Quantity]


class Withheld(Message):
    """The reply of a site that has nobody to add, or is under its minimum group."""


class Done(Message):
    """A reply that says nothing more."""


class Among(Message):
    """Whom a sum is over. A consortium's channel adds what sealing needs."""

    sites: tuple[str, ...] = ()
    #: Those of them that have nobody to add.
    idle: tuple[str, ...] = ()
    nonces: dict[str, str] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Allowed:
    """The values that one task's requests may have. Each checks its own fields against these."""

    agreement: Agreement
    sites: tuple[str, ...]
    seed: int
    has_split: Callable[[Split], object]
    #: Whether these are all the splits of the task's evaluation.
    are_all_splits: Callable[[Sequence[Split]], bool] = lambda splits: not splits
    group_column: str | None = None
    permutations: int = 0
    #: Whatever else of the plan a request may name, such as a formula.
    approved: tuple[object, ...] = ()


class Request(Message, Generic[Reply]):
    """A question for a site."""

    reply_type: ClassVar[type[Message]]
    #: What the reply holds, in an officer's words, for the page to sign.
    tells: ClassVar[str]
    #: The same where the outcome is a number, if those words would then be untrue.
    tells_of_a_number: ClassVar[str | None] = None
    #: Whether the coordinator gets the total alone, by ``sum``, or each reply, by ``collect``.
    summed: ClassVar[bool] = True
    #: Whether a total has a place for each site, and so shows the lead each site's part of it.
    keeps_sites_apart: ClassVar[bool] = False
    #: Whether the run goes on if a site's policy keeps this reply at home.
    optional: ClassVar[bool] = False
    #: Whether even a site under its minimum group may send the reply, as under a privacy guarantee.
    guards_itself: ClassVar[bool] = False

    #: The coordinator fills these in.
    at: Address = Address(run="", method="", split=Split(seed=0))
    among: Among = Among()

    @classmethod
    def told(cls, agreement: Agreement) -> str:
        return (agreement.outcome.is_number and cls.tells_of_a_number) or cls.tells

    @classmethod
    def tells_of_one_site(cls) -> bool:
        """Whether the lead gets something of the site's people under the site's name."""
        return not cls.summed and cls.reply_type is not Done

    @abstractmethod
    def answer(self, site: SiteData, memory: Memory) -> Reply | Withheld:
        """The site's step. It depends only on the request, the data and the recalled state."""

    def quantities(self, agreement: Agreement) -> Quantities:
        """The reply's arrays and, in a sum, its numbers. No shape depends on the people."""
        return {}

    def check(self, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would ask this.

        The values of weights cannot be judged. Their shapes, and who is in each sum, can.
        """
        require(allowed.has_split(self.at.split), "split", "split")

    def rng(self, site: SiteData) -> np.random.Generator:
        split = self.at.split
        return generator(split.seed, site.name, split.repeat, split.fold, self.at.round)


RequestTypes: TypeAlias = list[type[Request[Any]]]


class TrainingRequest(Request[Reply], Generic[Reply]):
    """A request about the training people of the address's split."""

    def answer(self, site: SiteData, memory: Memory) -> Reply | Withheld:
        people = site.training(self.at.split)
        return self.compute(people, site, memory) if len(people) else Withheld()

    @abstractmethod
    def compute(self, people: People, site: SiteData, memory: Memory) -> Reply | Withheld: ...


class Formality(Request[Reply], Generic[Reply]):
    """A step of every run, which the site's gate answers itself, without its people."""

    summed = False

    def check(self, allowed: Allowed) -> None:
        require(self.at.split == Split(seed=allowed.seed), "split", "split")

    def answer(self, site: SiteData, memory: Memory) -> Withheld:
        return Withheld()
