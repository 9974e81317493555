import re
import threading
import warnings
from pathlib import Path

import feddose
from feddose.core.wording import reading_as


def test_readers_that_overlap_lose_no_other_warning_and_leave_no_filter():
    entered, released = threading.Semaphore(0), [threading.Event(), threading.Event()]

    def read(release):
        with reading_as("a file"):
            entered.release()
            release.wait(10)
            warnings.warn("the library's", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught:
        before, threads = list(warnings.filters), []
        for release in released:
            threads.append(threading.Thread(target=read, args=[release]))
            threads[-1].start()
            entered.acquire()
        warnings.warn("meanwhile", stacklevel=1)
        # The first to enter leaves first, which makes catch_warnings restore the wrong filters.
        for release, thread in zip(released, threads, strict=True):
            release.set()
            thread.join()
        warnings.warn("later", stacklevel=1)
        assert warnings.filters == before
    assert [str(each.message) for each in caught] == ["meanwhile", "later"]


def test_only_the_commands_own_thread_swaps_the_filters():
    root = Path(feddose.__file__).parent
    swapping = [
        p for p in root.rglob("*.py") if re.search(r"catch_warnings\(", p.read_text("utf8"))
    ]
    assert {path.relative_to(root).parts[0] for path in swapping} == {"cli"}
