"""Hiding libraries' remarks on files loses no other warning."""

import threading
import warnings

from feddose.core.errors import warn
from feddose.study.files import ignoring_library_warnings


def remark():
    warnings.warn_explicit("the library's", UserWarning, "styles.py", 1, "openpyxl.styles")


def test_only_the_librarys_warning_is_hidden():
    with warnings.catch_warnings(record=True, action="always") as caught:
        with ignoring_library_warnings():
            remark()
            warn(["about the study"])
            thread = threading.Thread(target=lambda: warnings.warn("the user's", stacklevel=1))
            thread.start()
            thread.join()
        remark()
    messages = [str(each.message) for each in caught]
    assert messages == ["about the study", "the user's", "the library's"]


def test_readers_that_overlap_lose_no_warning_and_leave_no_filter():
    entered, released = threading.Semaphore(0), [threading.Event(), threading.Event()]

    def read(release):
        with ignoring_library_warnings():
            entered.release()
            release.wait(10)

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
