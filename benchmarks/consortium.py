"""Train on ABIDE-I's four largest sites, in one process and as a consortium, sealed or not.

    python benchmarks/consortium.py DATA

It saves results/consortium.json, and rewrites the table in docs/performance.md.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from common import fill, hardware, save, table

from feddose import train
from feddose.consortium.rehearsal import rehearse
from feddose.federation.masks import Keyring, new_private_key, public_key
from feddose.study.load import load_study

SITES = 4
#: A sealed run may take this many times the unsealed run's seconds, and its bytes.
MOST_TIME, MOST_BYTES = 1.3, 2
MASKED_AMONG = (4, 20, 100)


def masking_seconds(sites, size):
    """Time one site as it agrees its secrets, and masks ``size`` bytes in replies of 1.6 MB."""
    private = {f"site {at}": new_private_key() for at in range(sites)}
    public = {name: public_key(key) for name, key in private.items()}
    reply, started = {"filters": np.zeros(400_000, np.uint32)}, time.perf_counter()
    keyring = Keyring("site 0", private["site 0"], public)
    for round_ in range(round(size / reply["filters"].nbytes)):
        keyring.mask(reply, public, str(round_))
    return round(time.perf_counter() - started, 2)


def rehearsed(study, out, overrides, sealed):
    began, started = {}, time.perf_counter()
    status = rehearse(
        study,
        out,
        exact=True,
        overrides=overrides,
        sealed=sealed,
        progress=lambda task, done, total: began.setdefault(task, time.perf_counter() - started),
    )
    seconds = time.perf_counter() - started
    weights = (each / "weights.safetensors" for each in (out, out.with_name("simulated")))
    return {
        "rounds": status.rounds,
        "bytes": max(status.bytes_sent.values()),
        "seconds": round(seconds, 1),
        "training_seconds": round(seconds - began["Training feddose"], 1),
        "same_bits": len({path.read_bytes() for path in weights}) == 1,
    }


def measure(study, folder):
    sizes = Counter(entry.participant.site for entry in load_study(study).entries).most_common()
    overrides = [f"exclude.sites={[site for site, _ in sizes[SITES:]]}"]
    # Fills the cache, so that neither timed run computes features.
    train(study, folder / "warm-up", exact=True, method="confounds", overrides=overrides)
    load = os.getloadavg()[0]

    started = time.perf_counter()
    train(study, folder / "simulated", exact=True, overrides=overrides)
    simulation = time.perf_counter() - started

    unsealed, sealed = (rehearsed(study, folder / str(on), overrides, on) for on in (False, True))
    return {
        "hardware": hardware(),
        "load_before": round(load, 1),
        "scans": dict(sizes[:SITES]),
        "simulation_seconds": round(simulation, 1),
        "unsealed": unsealed,
        "sealed": sealed,
        "masking_seconds": {n: masking_seconds(n, sealed["bytes"]) for n in MASKED_AMONG},
    }


def as_text(measured):
    rows = [
        [
            {"unsealed": "Off", "sealed": "On"}[name],
            run["rounds"],
            f"{run['bytes'] / 1e6:.1f} MB",
            f"{run['seconds']:.0f} s",
            f"{run['training_seconds']:.0f} s",
            "yes" if run["same_bits"] else "no",
        ]
        for name in ("unsealed", "sealed")
        for run in [measured[name]]
    ]
    header = [
        "Secure aggregation",
        "Rounds",
        "Sent by a site",
        "In all",
        "Of which training",
        "Same bits",
    ]
    scans = ", ".join(f"{site} {count}" for site, count in measured["scans"].items())
    masks = ", ".join(f"{s:.2f} s among {n} sites" for n, s in measured["masking_seconds"].items())
    return (
        f"{table(header, rows)}\n\nThe scans are {scans}, and the machine {measured['hardware']}. "
        f"`train` takes {measured['simulation_seconds']:.0f} s in one process.\nMasking all of one "
        f"training's replies costs a site {masks}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds abide1/study.toml")
    study = parser.parse_args().data / "abide1" / "study.toml"
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(study, Path(folder))
    save("consortium", "abide1", measured)
    fill({"consortium": as_text(measured)})
    for figure, most in (("seconds", MOST_TIME), ("bytes", MOST_BYTES)):
        if measured["sealed"][figure] > most * measured["unsealed"][figure]:
            raise SystemExit(f"Sealing took more than {most} times the {figure}.")


if __name__ == "__main__":
    main()
