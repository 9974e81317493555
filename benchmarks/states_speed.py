"""The time and memory of `states`, beside two peers, and what it finds on ABIDE-I.

Every timed run is a new process with an empty cache. pydfc pins an old nilearn that it does not
use here, so `make evidence` installs it without its dependencies.
"""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from common import HERE, WORK, arguments, hardware, load, process, save, table
from speed import from_empty_cache
from states_peers import chosen_people

import feddose

PEERS, FOUR = HERE / "states_peers.py", ("--states", "4")
#: Each peer's title, and its people, of the largest site. On everybody they take too long.
COMPARED = {"numpy": ("NumPy windows and `KMeans`", 175), "pydfc": ("pydfc", 24)}
FINDINGS = ("people", "too_short", "windows", "states", "curve", "surrogates", "tests")


def abide1(options):
    study = options.data / "abide1" / "study.toml"
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        words, cache = ("-m", "feddose", "states", study), Path(scratch) / "cache"
        four, chosen = Path(scratch) / "four", Path(scratch) / "chosen"
        save("states_speed", "four", process(*words, *FOUR, "--out", four, cache=cache))
        process(*words, "--out", chosen, cache=cache)
        for out in four, chosen:
            found = json.loads((out / "results.json").read_text())
            save("states_abide1", out.name, {key: found[key] for key in FINDINGS})
    save("states_speed", "hardware", hardware())


def peers(options):
    folder, scratch = options.data / "abide1", WORK / "few.tsv"
    few = "--set", f"participants={scratch}", "--set", "privacy.minimum_group=1"
    for peer, (_, count) in COMPARED.items():
        if not find_spec(peer):
            print(f"{peer} is not installed.")
            continue
        people = chosen_people(folder, count)
        people["timeseries"] = [(folder / name).absolute() for name in people.timeseries]
        people.to_csv(scratch, sep="\t", index=False)
        ours = from_empty_cache("states", folder / "study.toml", *FOUR, *few)
        theirs = process(PEERS, peer, folder, str(count))
        save("states_speed", peer, {"people": len(people), "ours": ours, "theirs": theirs})


def scaling(options):
    """In one process, since only the larger study would start workers to read its scans."""
    runs = {}
    for people in 40, 400:
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            study = feddose.simulate(scratch, sites=5, people_per_site=people, states=4)
            runs[5 * people] = from_empty_cache("states", study, *FOUR, "--jobs", "1")
    save("states_speed", "scaling", runs)


def speed_table():
    """The time of `evaluate` is the one that speed.py saved."""
    found = load("states_speed")
    runs = {
        "`states`, ABIDE-I": found["four"],
        "`evaluate`, five folds, ABIDE-I": load("speed")["evaluate"]["ours"][0],
    }
    for peer, (title, _) in COMPARED.items():
        if few := found.get(peer):
            runs[f"`states`, {few['people']} people of one site"] = few["ours"]
            runs[f"{title}, the same people"] = few["theirs"]
    runs |= {
        f"`states`, {int(n):,} synthetic people, one job": own
        for n, own in found["scaling"].items()
    }
    rows = ([name, f"{own['seconds']:.0f}", f"{own['peak_gb']:.2f}"] for name, own in runs.items())
    return table(["Run", "Seconds", "Peak memory (GB)"], rows)


def _findings(run):
    noise, tests = run["surrogates"], run["tests"]["rows"]
    ratio = "{ratio:.2f} ({low:.2f} to {high:.2f})".format
    found = {
        "States": len(run["states"]),
        "Least r between halves": f"{min(own['repeatability'] for own in run['states']):.2f}",
        "Windows' variance over surrogates'": ratio(**noise["excess"]),
        "The same without spikes": ratio(**noise["without_spikes"]),
        "Its rank correlation with head motion": f"{noise['motion_correlation']:+.2f}",
    }
    for term in dict.fromkeys(row["term"] for row in tests):
        known = [row["p_corrected"] for row in tests if row["term"] == term and row["p_corrected"]]
        found[f"Least corrected p, `{term}`"] = f"{min(known):.3f}" if known else "Withheld"
    return found


def abide1_table():
    four, chosen = (_findings(load("states_abide1")[name]) for name in ("four", "chosen"))
    rows = ([key, four[key], chosen[key]] for key in four)
    return table(["ABIDE-I", "`--states 4`", "Number of states chosen"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (abide1, peers, scaling)}
    options = arguments(__doc__, parts)
    WORK.mkdir(exist_ok=True)
    for name in options.parts:
        parts[name](options)
