"""Every reply as the lead received it, for a data officer to look at."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from feddose.consortium.shared.folders import identity_of
from feddose.federation.summing import Summand
from feddose.files import write_atomically
from feddose.message import Message, arrays_in

_LONGEST_NAME = 255


def _folder_name(site: str) -> str:
    plain = "/" not in site and site.strip(".") and len(site.encode()) <= _LONGEST_NAME
    return site if plain else identity_of(site)


def write_transcript(folder: Path, site: str, request: Message, reply: Message) -> None:
    """The arrays are the tensors, and all else that the reply holds is in the file's metadata."""
    own = folder / _folder_name(site)
    arrays = reply.words if isinstance(reply, Summand) else {}
    arrays = arrays or {".".join(map(str, place)): array for place, array in arrays_in(reply)}
    metadata = {
        "format_version": "1",
        "request": type(request).__name__,
        "reply": type(reply).__name__,
        "open": json.dumps(reply.model_dump(exclude={"words"}), default=lambda array: None),
    }
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    number = sum(1 for _ in own.glob("*.safetensors"))
    content = safetensors.numpy.save(tensors, metadata)
    write_atomically(own / f"{number:04d}.safetensors", content, private=True)
