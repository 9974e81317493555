"""Worker processes, for work that Python's lock would keep on one core.

They pickle among themselves. Nothing that is stored or received is pickled.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

#: In seconds. Work that will end sooner stays on threads, since a process takes one to start.
_PROCESSES_FROM = 3.0
_CHUNK = 8
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
#: In a worker, its one job.
_work: Callable[[Any], Any]


def may_start_workers() -> bool:
    """A worker of the user's own ``multiprocessing.Pool`` may not."""
    return not multiprocessing.current_process().daemon


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _begin(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _do(items: Sequence[Any]) -> list[Any]:
    return [_work(item) for item in items]


class Workers(Generic[Item, Outcome]):
    """Processes that all do ``work``, which each is sent once."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool

    def submit(self, items: Sequence[Item]) -> Future[list[Outcome]]:
        # A process that starts here inherits the mask. Ctrl-C is then the parent's alone to handle.
        with ExitStack() as stack:
            if hasattr(signal, "pthread_sigmask"):
                before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            return self._pool.submit(_do, items)


@contextmanager
def workers(work: Callable[[Item], Outcome], count: int) -> Iterator[Workers[Item, Outcome]]:
    """They end with the block. loky does not import the user's script, which so needs no guard."""
    import loky

    pool = loky.ProcessPoolExecutor(
        count, initializer=_begin, initargs=(work, os.getpid()), env=_ONE_THREAD
    )
    try:
        yield Workers(pool)
    except loky.BrokenProcessPool as error:
        raise MemoryError("A worker process was killed. Give a lower --jobs.") from error
    finally:
        pool.shutdown(kill_workers=True)


def in_order(
    work: Callable[[Item], Outcome], items: Sequence[Item], jobs: int, *, portable: bool = True
) -> Generator[Outcome, None, None]:
    """The outcome of each item. If ``work`` is ``portable``, it moves to processes once it proves
    slow, so where it is done must not matter."""
    portable, size, slow = portable and jobs > 1 and may_start_workers(), _CHUNK * jobs, 0
    threads, done = ThreadPoolExecutor(jobs), 0
    try:
        # One slow batch may be only an import.
        while done < len(items) and slow < 2:
            begun = time.perf_counter()
            yield from threads.map(work, items[done : done + size] if portable else items)
            done += size if portable else len(items)
            left = (time.perf_counter() - begun) / size * (len(items) - done)
            slow = slow + 1 if left > _PROCESSES_FROM else 0
    finally:
        threads.shutdown(cancel_futures=True)
    if chunks := [items[at : at + _CHUNK] for at in range(done, len(items), _CHUNK)]:
        with workers(work, min(jobs, len(chunks))) as pool:
            waiting = [*map(pool.submit, chunks)][::-1]
            yield from chain.from_iterable(waiting.pop().result() for _ in chunks)
