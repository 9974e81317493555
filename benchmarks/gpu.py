"""The GPU beside the CPU, on a synthetic study of about ABIDE-I's size. It prints its table.

python benchmarks/gpu.py [--jobs N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

import feddose

SCENARIO = {"sites": 16, "people_per_site": 54, "regions": 200, "volumes": 200, "effect": 0.1}
COMMANDS = {
    "`train`, from an empty cache": ["train", "--exact"],
    "`evaluate`, five folds, from that cache": ["evaluate"],
}


def seconds(words, cache):
    began = time.perf_counter()
    environment = os.environ | {"FEDDOSE_CACHE": str(cache)}
    command = [sys.executable, "-m", "feddose", *map(str, words)]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as name:
        folder, devices = Path(name), ("cpu", "cuda")
        study = feddose.simulate(folder / "study", **SCENARIO)
        print(f"| With {jobs} cores | CPU | {torch.cuda.get_device_name()} |\n| --- | --- | --- |")
        for title, (command, *flags) in COMMANDS.items():
            times = []
            for device in devices:
                where = ["--out", folder / device / command, "--device", device, "--jobs", jobs]
                times.append(seconds([command, study, *flags, *where], folder / device / "cache"))
            print(f"| {title} | {times[0]:.0f} s | {times[1]:.0f} s |", flush=True)
        on_cpu, on_gpu = (
            pd.read_csv(folder / device / "evaluate" / "predictions.tsv", sep="\t").probability
            for device in devices
        )
        print(f"\nThe largest difference in a probability is {(on_cpu - on_gpu).abs().max():.1g}.")


if __name__ == "__main__":
    main()
