"""A typed reply as integer words, the total of such words, and that total as a typed reply."""

from dataclasses import dataclass, field
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from feddose.core.message import Arrays, Message
from feddose.core.wire import MalformedMessageError
from feddose.federation.fixed_point import PastBoundError
from feddose.federation.request import Quantities, Reply, Request, Withheld

#: A word that every site sends as zero. Any other total shows that masks did not cancel.
CHECK = "check"


class Summand(Message):
    words: Arrays
    #: The names of a reply's named numbers, such as a method's loss terms. They are not masked.
    labels: Annotated[tuple[Annotated[str, Field(max_length=100)], ...], Field(max_length=64)] = ()


def _flatten(reply: Message, quantities: Quantities) -> tuple[Arrays, tuple[str, ...]]:
    values: Arrays = {}
    labels: tuple[str, ...] = ()
    for name, value in reply:
        if not isinstance(value, dict):
            values[name] = np.asarray(value)
        elif name not in quantities:
            values |= {f"{name}.{key}": np.asarray(array) for key, array in value.items()}
        else:
            labels, (slots,) = tuple(sorted(value)), quantities[name].shape
            values[name] = np.array([*map(value.get, labels), *[0.0] * (slots - len(labels))])
    return values, labels


def nothing(quantities: Quantities, sites: int) -> Summand:
    words = {name: quantity.zeros(sites) for name, quantity in quantities.items()}
    return Summand(words=words | {CHECK: np.zeros(2, "<u8")})


def summand_of(request: Request[Any], reply: Message, quantities: Quantities) -> Summand:
    """Raises ``MalformedMessageError`` unless the reply is what the request declared."""
    sites = len(request.among.sites)
    if isinstance(reply, Withheld):
        return nothing(quantities, sites)
    if type(reply) is not request.reply_type:
        raise MalformedMessageError(f"it is not a {request.reply_type.wire_name}")
    values, labels = _flatten(reply, quantities)
    if {name: each.shape for name, each in values.items()} != {
        name: each.shape for name, each in quantities.items()
    }:
        raise MalformedMessageError("its arrays have the wrong shapes")
    try:
        words = {name: each.to_words(values[name], sites) for name, each in quantities.items()}
    except PastBoundError as error:
        raise MalformedMessageError(str(error)) from None
    return Summand(words=nothing({}, sites).words | words, labels=labels)


@dataclass
class Total:
    """The words of the sites' replies so far. Integer sums have no order."""

    words: Arrays
    contributors: list[str] = field(default_factory=list)
    #: Each different list of labels that a contributor sent.
    labels: set[tuple[str, ...]] = field(default_factory=set)
    bytes_sent: dict[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    @classmethod
    def before(cls, request: Request[Any], quantities: Quantities) -> "Total":
        return cls(nothing(quantities, len(request.among.sites)).words)

    def add(self, site: str, summand: Summand, *, contributes: bool = True) -> None:
        def form(words: Arrays) -> dict[str, object]:
            return {name: (each.shape, each.dtype) for name, each in words.items()}

        if form(summand.words) != form(self.words):
            raise MalformedMessageError("its arrays have the wrong shapes")
        for name, words in summand.words.items():
            self.words[name] += words
        self.bytes_sent[site] = sum(words.nbytes for words in summand.words.values())
        if contributes:
            self.contributors.append(site)
            self.labels.add(summand.labels)

    @property
    def is_noise(self) -> bool:
        return bool(self.words[CHECK].any())

    def as_reply(self, request: Request[Reply], quantities: Quantities) -> Reply:
        """Its arrays are in double precision, whatever the sites' were."""
        declared = request.reply_type.model_fields
        fields: dict[str, Any] = {name: {} for name in declared}
        for place, quantity in quantities.items():
            values = quantity.from_words(self.words[place], len(request.among.sites))
            name, _, key = place.partition(".")
            if key:
                fields[name][key] = values
            elif declared[name].annotation == dict[str, float]:
                # Sites that named different numbers have added unlike things.
                labels = next(iter(self.labels)) if len(self.labels) == 1 else ()
                fields[name] = dict(zip(labels, values.tolist(), strict=False))
            else:
                fields[name] = values if quantity.shape else values.item()
        return cast(Reply, request.reply_type.model_validate(fields))
