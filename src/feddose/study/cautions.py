"""Warnings that are for the owner of the data, and what a report may say in their place."""

from collections.abc import Iterable
from typing import Self

from feddose.study.problems import counted


class Caution(str):
    """A warning that may name a person or a file, or describe a few people.

    ``for_readers`` takes its place in shareable files. Without those words it is only counted.
    """

    for_readers: str

    def __new__(cls, text: str, for_readers: str = "") -> Self:
        caution = super().__new__(cls, text)
        caution.for_readers = for_readers
        return caution


def shareable(text: str) -> Caution:
    """A warning about the data that a report may repeat as it is."""
    return Caution(text, text)


def confidential(warnings: Iterable[str]) -> tuple[Caution, ...]:
    """Whatever was said of a study's files stays with its owner, unless it has words for others."""
    return tuple(each if isinstance(each, Caution) else Caution(each) for each in warnings)


def for_readers(warnings: Iterable[str]) -> tuple[str, ...]:
    worded = [each.for_readers if isinstance(each, Caution) else each for each in warnings]
    if unsaid := worded.count(""):
        worded.append(
            f"{counted(unsaid, 'warning')} about the data may name people or files, and can be "
            "read only where the data are: in the command's output, or with feddose check."
        )
    return tuple(dict.fromkeys(filter(None, worded)))
