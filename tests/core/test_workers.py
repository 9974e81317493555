"""Worker processes, from a script that has no main guard."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from feddose.core.workers import in_order

psutil = pytest.importorskip("psutil")

SCRIPT = """
import os, time
from feddose.core import workers

workers._PROCESSES_FROM = 0
print("begun", flush=True)
found, parent = [], os.getpid()
work = lambda n: (time.sleep({wait} * (n > 39 and os.getpid() != parent)), n, os.getpid())
for each in workers.in_order(work, range(64), 2):
    found.append(each)
    if len(found) == 40:
        print("in processes", flush=True)
assert [n for _, n, _ in found] == list(range(64))
assert found[0][2] == parent != found[32][2]
"""


def started(tmp_path, wait):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(wait=wait))
    return psutil.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test runner in the background ignores SIGINT, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_slow_work_moves_to_processes_and_keeps_its_order(tmp_path):
    process = started(tmp_path, 0)
    assert process.communicate() == ("begun\nin processes\n", "")
    assert process.returncode == 0


def test_outcomes_do_not_pile_up_behind_a_worker_that_is_slow(monkeypatch):
    monkeypatch.setattr("feddose.core.workers._PROCESSES_FROM", 0)
    parent, done_here, ahead = os.getpid(), [], []

    def work(item):
        done_here.append(item) if os.getpid() == parent else time.sleep(0.01)
        return item

    for item in in_order(work, range(600), 2):
        ahead.append(max(done_here) - item)
    assert item == 599 and 16 < max(ahead) <= 128


def test_quick_work_starts_no_process():
    assert set(in_order(lambda _: os.getpid(), range(1000), 4)) == {os.getpid()}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, ending):
    process = started(tmp_path, 600)
    assert [process.stdout.readline() for _ in range(2)][-1] == "in processes\n"
    children, deadline = process.children(recursive=True), time.monotonic() + 120
    assert len(children) >= 2
    process.send_signal(ending)
    try:
        while any(map(is_alive, [process, *children])):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        for each in filter(is_alive, [process, *children]):
            each.kill()
