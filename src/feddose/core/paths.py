"""``~`` in the paths that users give."""

import inspect
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> str:
    """Unlike ``Path.expanduser``, this leaves a name such as ``~old.tsv`` as it is."""
    return os.path.expanduser(path)  # noqa: PTH111


def user_path(path: StrPath) -> Path:
    """A path as a user gave it, with ``~`` as the home folder."""
    return Path(expanded(path))


def _expanded_argument(given: object) -> object:
    if isinstance(given, list | tuple):
        return list(map(_expanded_argument, given))
    if isinstance(given, os.PathLike):
        return Path(expanded(given))
    return expanded(given) if isinstance(given, str) else given


@cache
def expanding(call: Callable[..., Any], module: str) -> Callable[..., Any]:
    """``call`` as ``module`` offers it: ``~`` is expanded in each argument whose type has ``Path``.

    A scan, which may also be an array, keeps its name as typed, and is expanded as it is read.
    """
    signature = inspect.signature(call)
    types = {name: str(each.annotation) for name, each in signature.parameters.items()}
    paths = {name for name, own in types.items() if "Path" in own and "Array" not in own}

    @wraps(call)
    def offered(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name in paths & bound.arguments.keys():
            bound.arguments[name] = _expanded_argument(bound.arguments[name])
        return call(*bound.args, **bound.kwargs)

    offered.__module__ = module  # Where pickle looks for it.
    return offered if paths else call


def expand_in_calls(namespace: dict[str, Any]) -> None:
    """Apply ``expanding`` to all of a module's public functions. Give it ``globals()``."""
    for name, item in list(namespace.items()):
        if inspect.isfunction(item) and not name.startswith("_"):
            namespace[name] = expanding(item, namespace["__name__"])
