"""Worker processes, for work that Python's lock would keep on one core.

They pickle among themselves. Nothing that is stored or received is pickled.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median_low
from typing import Any, Generic, TypeVar

from feddose.core.compute import reuse_memory

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

#: In seconds. Work that will end sooner is not shared out, since a process takes one to start.
_PROCESSES_FROM = 3.0
#: The pace is that of up to so many of the latest batches, so that a short stall starts no pool.
_PACED_BATCHES = 8
#: The items in one message to a worker.
_CHUNK = 8
#: The chunks that a worker is given at once, so that it has the next while it hands one in.
_CHUNKS_EACH = 2
#: For each core, the chunks that may be ahead of the next in order. They are held in memory.
_CHUNKS_AHEAD = 8
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
#: In a worker, its one job.
_work: Callable[[Any], Any]


def may_start_workers() -> bool:
    """Return whether this process may have children. A worker of the user's own pool may not."""
    return not multiprocessing.current_process().daemon


def _watch_parent(parent: int) -> None:
    """End this worker once its parent is gone, since a parent that is killed cannot end it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    reuse_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_watch_parent, args=[parent], daemon=True).start()


def _work_on(items: Sequence[Any]) -> list[Any]:
    return [_work(item) for item in items]


class Workers(Generic[Item, Outcome]):
    """Processes that all do ``work``, which each is sent once."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool

    def submit(self, items: Sequence[Item]) -> Future[list[Outcome]]:
        """Send items to one worker, and return the future of their outcomes."""
        # A process that starts here inherits the mask. Ctrl-C is then the parent's alone to handle.
        with ExitStack() as stack:
            if hasattr(signal, "pthread_sigmask"):
                before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            return self._pool.submit(_work_on, items)


@contextmanager
def workers(work: Callable[[Item], Outcome], count: int) -> Iterator[Workers[Item, Outcome]]:
    """Start ``count`` processes that do ``work``, and end them with the block.

    loky does not import the user's script, which so needs no main guard.
    """
    import loky

    pool = loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(work, os.getpid()), env=_ONE_THREAD
    )
    try:
        yield Workers(pool)
    except loky.BrokenProcessPool as error:
        raise MemoryError(
            "A worker process was killed, most likely for want of memory. Run it again with more, "
            "or with a lower --jobs."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def in_order(
    work: Callable[[Item], Outcome], items: Sequence[Item], jobs: int
) -> Generator[Outcome, None, None]:
    """Yield the outcome of each item, computed on up to ``jobs`` cores.

    Threads work until the rest is worth starting processes for, which a small or a cached study
    never is. So it must not matter in which thread or process ``work`` is called.
    """
    may_share, batch = jobs > 1 and may_start_workers(), _CHUNK * jobs
    seconds_per_item = deque[float](maxlen=_PACED_BATCHES)
    # A cached scan is mostly hashed, which frees Python's lock: one thread is a tenth slower.
    with ThreadPoolExecutor(jobs) as threads:
        for done in range(0, len(items), batch):
            # The lower median of two or more, since one slow batch may be only an import.
            pace = median_low(seconds_per_item) if len(seconds_per_item) > 1 else 0
            if may_share and pace * (len(items) - done) > _PROCESSES_FROM:
                yield from _from_pool(work, items[done:], jobs)
                return
            begun = time.perf_counter()
            yield from threads.map(work, items[done : done + batch])
            seconds_per_item.append((time.perf_counter() - begun) / batch)


def _from_pool(
    work: Callable[[Item], Outcome], items: Sequence[Item], jobs: int
) -> Iterator[Outcome]:
    """This process is one of the ``jobs``, so it has work while the others start."""
    chunks = deque(items[first : first + _CHUNK] for first in range(0, len(items), _CHUNK))
    others, begun = min(jobs - 1, len(chunks)), deque[Future[list[Outcome]]]()
    with workers(work, others) as pool:
        while chunks:
            if begun and (begun[0].done() or len(begun) >= _CHUNKS_AHEAD * jobs):
                yield from begun.popleft().result()
            elif sum(not each.done() for each in begun) < _CHUNKS_EACH * others:
                begun.append(pool.submit(chunks.popleft()))
            else:
                begun.append(here := Future[list[Outcome]]())
                here.set_result([work(item) for item in chunks.popleft()])
        while begun:
            yield from begun.popleft().result()
