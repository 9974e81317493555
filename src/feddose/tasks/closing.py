"""The request that ends every run."""

from typing import Self

import numpy as np

from feddose.federation.request import Done, Formality
from feddose.federation.state import Address
from feddose.federation.wire import SomeMessage, decode_stored, encode
from feddose.message import Array, Message


class Close(Formality[Done]):
    """Hands a site the run's result. It writes its own files, and forgets the run's state."""

    reply_type = Done
    tells = "that the run has ended here"
    #: The task's result as bytes. They are read after the reply, which so tells nothing of them.
    enclosed: Array

    @classmethod
    def enclosing(cls, result: Message, at: Address) -> Self:
        return cls(enclosed=np.frombuffer(encode(result), np.uint8), at=at)

    def result(self, kind: type[SomeMessage]) -> SomeMessage:
        return decode_stored(self.enclosed.tobytes(), [kind])
