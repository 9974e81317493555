"""``~`` in the paths that users give."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> str:
    """Unlike ``Path.expanduser``, this leaves a name such as ``~old.tsv`` as it is."""
    return os.path.expanduser(path)  # noqa: PTH111


def user_path(path: StrPath) -> Path:
    """A path as a user gave it, with ``~`` as the home folder."""
    return Path(expanded(path))
