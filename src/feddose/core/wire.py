"""Typed messages, and their form as bytes: JSON and arrays in one safetensors buffer."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from feddose.core.message import Message, arrays_in

#: Sites and coordinator must agree on it. Raise it when a message's meaning changes.
PROTOCOL_VERSION = 4

SomeMessage = TypeVar("SomeMessage", bound=Message)


class MalformedMessageError(ValueError):
    """Bytes or arrays that are not the message that was expected. It quotes none of them."""


class OtherProtocolError(MalformedMessageError):
    def __init__(self, version: int) -> None:
        super().__init__(f"its protocol version is {version}, not {PROTOCOL_VERSION}")
        self.version = version


@contextmanager
def _as_malformed() -> Iterator[None]:
    try:
        yield
    except OtherProtocolError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise MalformedMessageError("it is not a message of an expected type") from error


def payload_bytes(message: Message) -> int:
    """The size of a message's arrays. Its JSON adds a few hundred bytes."""
    return sum(array.nbytes for _, array in arrays_in(message))


def encode(message: Message, protocol: int | None = None) -> bytes:
    found = list(arrays_in(message))
    header = {
        "protocol": protocol or PROTOCOL_VERSION,
        "type": message.wire_name,
        "body": message.model_dump(),
        "arrays": [place for place, _ in found],
    }
    text = json.dumps(header, default=lambda array: None, allow_nan=False)
    tensors = {str(at): np.asarray(array, order="C") for at, (_, array) in enumerate(found)}
    return safetensors.numpy.save(tensors | {"json": np.frombuffer(text.encode(), np.uint8)})


def unpack(data: bytes, protocol: int | None) -> tuple[str, dict[str, Any]]:
    """A message's type by name, and its unchecked fields. ``None`` takes any protocol."""
    with _as_malformed():
        tensors = safetensors.numpy.load(data)
        header = json.loads(tensors["json"].tobytes())
        version, body = header["protocol"], dict(header["body"])
        if protocol is not None and version != protocol:
            raise OtherProtocolError(version) if version in range(1, 1000) else ValueError
        for position, (*parents, last) in enumerate(header["arrays"]):
            holder = body
            for key in parents:
                # A field that holds only arrays may be left out of the JSON.
                holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder[key]
            holder[last] = tensors[str(position)]
        return str(header["type"]), body


def checked(kind: type[SomeMessage], fields: object) -> SomeMessage:
    """A message whose numbers are all finite."""
    with _as_malformed():
        message = kind.model_validate(fields)
    require_finite(message)
    return message


def decode(data: bytes, allowed: Iterable[type[SomeMessage]]) -> SomeMessage:
    """Read a message of one of the ``allowed`` types, whose numbers are all finite."""
    message = decode_stored(data, allowed, PROTOCOL_VERSION)
    require_finite(message)
    return message


def decode_stored(
    data: bytes, allowed: Iterable[type[SomeMessage]], protocol: int | None = None
) -> SomeMessage:
    """The same for one's own files, which may be of any protocol, and have NaN where missing."""
    name, fields = unpack(data, protocol)
    with _as_malformed():
        return {kind.wire_name: kind for kind in allowed}[name].model_validate(fields)


def require_finite(message: Message) -> None:
    if not all(np.isfinite(array).all() for _, array in arrays_in(message)):
        raise MalformedMessageError("it holds NaN or infinity")
