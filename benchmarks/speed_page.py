"""Write the tables of time and memory from the saved results of ``speed.py``."""

from common import fill, load, table

RACES = {
    "logs 200 30": ("`window_logs`, N = 200, W = 30", 20),
    "logs 116 30": ("`window_logs`, N = 116, W = 30", None),
    "logs 400 30": ("`window_logs`, N = 400, W = 30", None),
    "logs 200 50": ("`window_logs`, N = 200, W = 50", None),
    "summary 1": ("Scan to one cosine", 30),
    "summary 4": ("Scan to four cosines", 20),
    "summary 1 whole": ("Scan to one cosine and the whole scan's logarithm", None),
    "summary 4 whole": ("Scan to four cosines and the whole scan's logarithm", None),
    "tucker 35": ("Tucker block, 35 windows (the default step)", 20),
    "tucker 171": ("Tucker block, 171 windows (a step of one volume)", 20),
    "sandwich": ("Tucker cores, with their gradient written out", None),
}


def verdict(target, met):
    return f"{target}: {'met' if met else '**missed**'}"


def spread(figures, style, unit):
    middle, low, high = (format(figure, style) for figure in figures)
    return f"{middle}{unit} ({low} to {high})"


def cost(run):
    return f"{run['seconds']:.0f} s, {run['peak_gb']:.1f} GB"


def kernel_rows(saved):
    for key, (name, target) in RACES.items():
        race = saved[key]
        yield [
            name,
            f"{race['seconds'] * 1e3:.1f} ms",
            f"{race['peer_seconds'] * 1e3:.0f} ms",
            spread(race["ratio"], ".1f", "x"),
            f"{race['error']:.0e}",
            f"{race['share']:.0%} of {race['gflops']:.0f} GFLOP/s" if "share" in race else "",
            verdict(f"{target}x", race["ratio"][0] >= target) if target else "",
        ]


def study_rows(saved):
    """Each ends with its target, if it has one."""
    runs = saved["evaluate"]
    ours, peer = runs["ours"], runs["peer"]
    ratios = sorted(peer["seconds"] / run["seconds"] for run in ours)
    yield ["One nilearn tangent fit", cost(peer), "", ""]
    yield [
        "`evaluate`, five folds, before and after that fit",
        "; ".join(map(cost, ours)),
        f"{ratios[0]:.1f}x to {ratios[-1]:.1f}x as fast as nilearn",
        verdict("12x, 1.5 GB", ratios[0] >= 12 and all(run["peak_gb"] <= 1.5 for run in ours)),
    ]
    yield ["The same, asked again", cost(runs["cached"]), "", ""]
    plain = sum(run["seconds"] for run in ours) / len(ours)
    ridge = runs["ridge"]
    name = f"NumPy's correlations and scikit-learn's ridge, on those folds: AUC {ridge['auc']:.3f}"
    yield [name, cost(ridge), f"`evaluate` takes {plain / ridge['seconds']:.1f}x the time", ""]
    yield against("`evaluate --permutations 200`", runs["permutations"], plain, 10)
    yield against("Leave-one-site-out, 20 fits", runs["unseen"], plain, 2.5)
    for command, (first, second) in saved["again"].items():
        ratio = first["seconds"] / second["seconds"]
        yield [
            f"`{command}`, and then asked again",
            f"{cost(first)}; {second['seconds']:.1f} s",
            f"{ratio:.2f}x as fast again",
            verdict("4x", ratio >= 4),
        ]


def scaling_rows(saved):
    base = saved["scaling"]["base"]
    yield ["`evaluate`: 200 people at 5 sites, 100 regions", cost(base), "", ""]
    for key in ("people", "sites"):
        yield against(f"Ten times the {key}", saved["scaling"][key], base["seconds"], 11)
    few, many = saved["people"]
    ratio = many["seconds"] / few["seconds"]
    yield ["`train`: 1,000 people at 10 sites, 200 regions", cost(few), "", ""]
    yield [
        "`train`: 10,000 people at 100 sites",
        cost(many),
        f"{ratio:.1f}x the time",
        verdict("12x, 4 GB", ratio <= 12 and many["peak_gb"] <= 4),
    ]
    wide = saved["regions"]
    name = "`train`: 100 people, 1,000 regions, 1,200 volumes at 0.72 s"
    yield [name, cost(wide), "", verdict("8 GB", wide["peak_gb"] <= 8)]


def against(name, run, seconds, most):
    ratio = run["seconds"] / seconds
    return [name, cost(run), f"{ratio:.1f}x the time", verdict(f"{most}x", ratio <= most)]


def profile_rows(found):
    rest = found["seconds"] - sum(seconds for _, seconds in found["requests"].values())
    for name, (rounds, seconds) in found["requests"].items():
        yield [f"`{name}`", rounds, f"{seconds:.1f}", f"{seconds / found['seconds']:.0%}"]
    yield ["The coordinator, and scoring", "", f"{rest:.1f}", f"{rest / found['seconds']:.0%}"]


def command_rows(saved):
    race = saved["round"]
    yield [
        "A FedDOSE round on ABIDE-I",
        f"{race['seconds']:.2f} s",
        f"FedAvg on the same encoder: {race['peer_seconds']:.2f} s",
        spread(race["ratio"], ".2f", "x the time"),
        verdict("1.5x", race["ratio"][0] <= 1.5),
    ]
    for key, name, most in (
        ("predict", "One scan from text, N = 200, model loaded", 100),
        ("help", "`feddose --help`", 500),
    ):
        times = [1e3 * each for each in saved[key]]
        yield [name, spread(times, ".0f", " ms"), "", "", verdict(f"{most} ms", times[0] <= most)]


if __name__ == "__main__":
    results = load("speed")
    kernel_header = ["Work", "Ours", "Peer", "Faster by", "Error", "Share of peak", "Target"]
    shown = {"study": [*study_rows(results)], "scaling": [*scaling_rows(results)]}
    targets = [[row[0], row[-1]] for rows in shown.values() for row in rows if row[-1]]
    blocks = {
        "hardware": f"Measured on {' and '.join(sorted(set(results['machines'].values())))}.",
        "speed targets": table(["Work", "Target"], targets),
        "profile": table(["Step", "Rounds", "Seconds", "Share"], profile_rows(results["profile"])),
        "kernels": table(kernel_header, kernel_rows(results)),
        "commands": table(["Work", "Ours", "Peer", "Ratio", "Target"], command_rows(results)),
    }
    for key, rows in shown.items():
        blocks[key] = table(["Work", "Time and memory", "Ratio"], [row[:-1] for row in rows])
    fill(blocks)
