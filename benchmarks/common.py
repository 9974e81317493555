"""What the benchmarks share: their data, their saved results, and their place in the docs."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from feddose.cohort.holding import read_cohort
from feddose.cohort.variables import selected
from feddose.core.compute import one_thread_each
from feddose.core.files import write_atomically
from feddose.study.load import load_study
from feddose.study.spec.study_file import parse_settings

HERE = Path(__file__).resolve().parent
RESULTS, WORK, DOCS = HERE / "results", HERE / "work", HERE.parent / "docs"
BASELINES = ("fedavg", "fedprox", "scaffold", "moon", "fedbn", "fedproto", "fedtgp", "fedgmkd")
#: Settings are chosen on this fold seed and the next two. Nothing is reported on them.
DEVELOPMENT_SEED = 100


def arguments(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="holds abide1/study.toml and adhd200/study.toml")
    parser.add_argument("parts", nargs="*", help=f"of: {' '.join(parts)} (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parsed = parser.parse_args()
    if unknown := set(parsed.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    parsed.parts = parsed.parts or list(parts)
    return parsed


def open_cohort(path, overrides, jobs):
    with one_thread_each():
        return read_cohort(selected(load_study(path, overrides=overrides)), jobs=jobs)


def cohort_of(data, collection, jobs):
    return open_cohort(data / collection / "study.toml", (), jobs)


def with_settings(cohort, overrides):
    settings = parse_settings({}, overrides, source="the benchmark")
    return replace(cohort, agreement=cohort.agreement.model_copy(update={"settings": settings}))


def process(*words, cache=""):
    """The wall time and peak memory of a fresh Python process."""
    command = [sys.executable, HERE / "measure.py", sys.executable, *words]
    environment = os.environ | {"FEDDOSE_CACHE": str(cache)}
    return json.loads(subprocess.check_output(command, env=environment))


def load(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save(name, key, value):
    """Add one entry to a results file, so that an interrupted benchmark loses only one."""
    print(name, key, value, flush=True)
    write_atomically(
        RESULTS / f"{name}.json", json.dumps(load(name) | {key: value}, indent=1) + "\n"
    )


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fill(blocks):
    """Rewrite what stands between ``<!-- key -->`` and ``<!-- end -->``, in its one page."""
    pages = [HERE.parent / "README.md", *DOCS.glob("*.md"), *HERE.glob("*.md")]
    with FileLock(WORK / "pages.lock"):
        for key, block in blocks.items():
            (page,) = (page for page in pages if f"<!-- {key} -->" in page.read_text())
            before, rest = page.read_text().split(f"<!-- {key} -->")
            after = rest.split("<!-- end -->", 1)[1]
            write_atomically(page, f"{before}<!-- {key} -->\n{block}\n<!-- end -->{after}")
