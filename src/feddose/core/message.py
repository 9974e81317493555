"""The base of all typed data that holds arrays, whether it is sent or stored."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, InstanceOf

from feddose.core.wording import for_readers

Array: TypeAlias = Annotated[
    NDArray[Any], GetPydanticSchema(lambda _, handler: handler(Annotated[np.ndarray, InstanceOf()]))
]
Arrays: TypeAlias = dict[str, Array]
#: Where an array lies within a message: field names, dictionary keys and positions.
Place: TypeAlias = tuple[str | int, ...]
Unfit: TypeAlias = Literal["form", "split", "method", "type"]


class Message(BaseModel):
    """Anything that passes between a site and the coordinator, or is stored by either."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    #: Its name in messages, approvals and audit logs. A class that is renamed sets the old one.
    wire_name: ClassVar[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.wire_name = vars(cls).get("wire_name", cls.__name__)


class Result(Message):
    """What an analysis finds."""

    warnings: tuple[str, ...] = ()

    def with_warnings(self, *warnings: str) -> Self:
        return self.model_copy(update={"warnings": (*self.warnings, *warnings)})

    def shareable(self, minimum_group: int) -> Self:
        """The result as it is written: without names, and under the rule on small groups."""
        return self.model_copy(update={"warnings": for_readers(self.warnings)})

    def for_sites(self) -> Self:
        """As much of a shareable result as one message to each site can hold."""
        return self


class UnfitError(ValueError):
    """A message is not one that the approved study would send."""

    def __init__(self, reason: Unfit, what: str) -> None:
        super().__init__(f"The request was refused for its {what}.")
        self.reason = reason


def require(holds: object, what: str, reason: Unfit = "form") -> None:
    if not holds:
        raise UnfitError(reason, what)


def arrays_in(value: object, place: Place = ()) -> Iterator[tuple[Place, Array]]:
    if isinstance(value, np.ndarray):
        yield place, value
    elif isinstance(value, BaseModel | dict):
        for key, item in dict(value).items():
            yield from arrays_in(item, (*place, key))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from arrays_in(item, (*place, position))
