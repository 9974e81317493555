"""Ignoring a library's warnings in one thread.

``warnings.catch_warnings`` swaps the filters of the whole process. Threads that overlap in it
lose other threads' warnings, and can leave every later warning ignored.
"""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _PatternOfThread(threading.local):
    """Stands for a filter's pattern of messages, and matches none in the other threads."""

    pattern = "(?!)"
    match: Any = re.compile(pattern).match


@contextmanager
def ignoring_warnings(message: str = "") -> Iterator[None]:
    """Ignore this thread's warnings whose text starts with the regular expression ``message``."""
    own = _PatternOfThread()
    own.match = re.compile(message).match
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", own, Warning, None, 0))
    try:
        yield
    finally:
        del own.match  # A library may hold a copy of the filters.
        with suppress(ValueError):  # The filters were reset meanwhile.
            filters.remove(entry)
