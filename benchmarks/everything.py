"""Remake every table and figure of the docs. `make evidence` calls this."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HERE, RESULTS, WORK

#: One at a time, on an otherwise idle machine.
TIMED = [
    "speed.py DATA evaluation again",
    "speed.py DATA scaling profile kernels rounds latency",
    "speed.py DATA many_people many_regions",
    "consortium.py DATA",
    "privacy.py DATA time",
    "outcome.py DATA cost",
    "association_study.py DATA",
    "description.py DATA",
    "graph_study.py DATA cost",
    "normative.py DATA peer speed --jobs 1",
    "states_speed.py DATA",
]
#: A process for each core, the longest first. No two save to one file.
UNTIMED = [
    "evidence.py DATA abide1-kfold --jobs 1",
    "privacy.py DATA abide1 synthetic attacks alone opacus adhd200 --jobs 1",
    "evidence.py DATA abide1-unseen --jobs 1",
    "ablations.py DATA abide1 --jobs 1",
    "tuning.py DATA --jobs 1",
    "atlases.py DATA --jobs 1",
    "evidence.py DATA abide1-repeats abide1-vendor --jobs 1",
    "evidence.py DATA adhd200-kfold adhd200-repeats adhd200-unseen --jobs 1",
    "ablations.py DATA adhd200 synthetic --jobs 1",
    "outcome.py DATA age private srs synthetic null --jobs 1",
    "normative.py DATA held-out new-sites coverage null --jobs 1",
    "states_power.py",
    "association_null.py",
    "graph_study.py DATA values null --jobs 1",
    "states_null.py",
    "dynamics_null.py",
    "small_studies.py",
    "private_association.py DATA --jobs 1",
    "rebuilding.py DATA train associate validate --jobs 1",
    "chance.py",
    "alignment.py",
    "biomarker_study.py DATA --jobs 1",
    "resemblance.py DATA",
    "adjustment.py DATA --jobs 1",
    "adaptation.py DATA --jobs 1",
    "biomarker_null.py",
    "private_adjustment.py DATA --jobs 1",
    "shortcuts.py DATA --jobs 1",
    "export.py DATA --jobs 1",
    "unlike.py DATA --jobs 1",
    "visits.py DATA --jobs 1",
]
#: With every result saved, these only write their pages.
PAGES = [
    "speed_page.py",
    "evidence_page.py",
    "questions_page.py",
    "checks_page.py",
    "analyses_page.py",
    "normative.py DATA page",
    "outcome.py DATA page",
    "privacy.py DATA page",
    "rebuilding.py DATA page",
    "tuning.py DATA",
    "alignment.py",
]


def succeeds(step, data, log):
    script, *words = (data if word == "DATA" else word for word in step.split())
    # A forced OpenBLAS kernel would slow the peers, and flatter us.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    started = time.perf_counter()
    with log.open("w") as file:
        command = [sys.executable, HERE / script, *words]
        failed = subprocess.call(command, env=environment, stdout=file, stderr=file)
    ending = f"FAILED, see {log}" if failed else f"{time.perf_counter() - started:.0f} s"
    print(f"{step}: {ending}", flush=True)
    return not failed


def measured(step, data):
    log = WORK / "logs" / f"{step}.log"
    done = log.with_suffix(".done")
    if not done.exists() and succeeds(step, data, log):
        log.rename(done)
    return done.exists()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds abide1/study.toml and adhd200/study.toml")
    parser.add_argument("--resume", action="store_true", help="keep what an earlier run finished")
    options = parser.parse_args()
    for name in "abide1", "adhd200":
        if not (study := options.data / name / "study.toml").is_file():
            parser.error(f"{study} is missing. `feddose fetch {name}` makes it.")
    if not options.resume:
        for folder in RESULTS, WORK:
            shutil.rmtree(folder, ignore_errors=True)
    for folder in RESULTS, WORK / "logs":
        folder.mkdir(parents=True, exist_ok=True)
    ended = [measured(step, options.data) for step in TIMED]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ended += pool.map(lambda step: measured(step, options.data), UNTIMED)
    if not all(ended):
        sys.exit("Some steps failed. Mend them, and go on with --resume.")
    sys.exit(not all(succeeds(step, options.data, WORK / "logs" / "page.log") for step in PAGES))
