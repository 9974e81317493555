"""The tables and the figure on private training, from the saved results."""

import numpy as np
from common import DOCS, fill, table

from feddose.core.files import write_atomically
from feddose.federation.noise import epsilon_of, epsilon_of_replacing, rho_of
from feddose.report.drawing import BLUE, GREY, VERMILION, Chart, canvas, house_style

EPSILONS, DRAWS, DELTA = (1, 3, 8), 5, 1e-5
ATTACKS = {
    "size": "The size of the log odds",
    "signed": "The log odds, signed by the true diagnosis",
    "projected size": "The size, after projecting out 50 components of outsiders' scans",
    "projected signed": "The same, signed",
    "mean": "The model's mean scan, after that projection",
    "members right": "Diagnosis read from the sign: share right, of training people",
    "others right": "The same, of other people",
}


def series(draws, key):
    return np.array([draw[key] for draw in draws])


def cell(draws, key):
    values = series(draws, key)
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def figure(ours, peer, ordinary):
    with house_style():
        drawn = canvas(2.9)
        accuracy, leak = drawn.subplots(1, 2)
        for panel, key in (accuracy, "auc"), (leak, "leak"):
            for name, draws, colour in ("FedDOSE", ours, BLUE), ("Opacus", peer, VERMILION):
                values = np.array([series(each, key) for each in draws])
                spread = values.std(axis=1, ddof=1)
                panel.errorbar(
                    EPSILONS, values.mean(axis=1), spread, c=colour, fmt="o-", label=name
                )
            panel.set(xscale="log", xlabel="ε", ylim=(0.48, 1))
            panel.set_xticks(EPSILONS, map(str, EPSILONS))
            panel.minorticks_off()
            panel.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
        leak.axhline(ordinary, color=GREY, linestyle="--", label="Without privacy")
        accuracy.set(title="Accuracy", ylabel="AUC for the diagnosis")
        leak.set(title="Leak", ylabel="AUC for membership")
        leak.legend(loc="center left")
        return Chart.of(drawn, (), ()).svg


def write_page(saved):
    ours, adhd = (
        [[saved[f"{name} {epsilon} {draw}"] for draw in range(DRAWS)] for epsilon in EPSILONS]
        for name in ("abide1", "adhd200")
    )
    peer = [saved[f"opacus {epsilon}"]["draws"] for epsilon in EPSILONS]
    attacks, seconds = saved["attacks"], saved["time"]
    header = [f"ε = {epsilon}" for epsilon in EPSILONS]

    def row(title, draws, key, alone=""):
        return [title, *(cell(each, key) for each in draws), alone]

    def alone(name):
        return f"{saved[f'alone {name}']['within']:.3f}"

    accuracy = [
        ["ABIDE-I: rank", *(int(each[0]["rank"]) for each in ours), ""],
        row("ABIDE-I: AUC", ours, "auc"),
        row("ABIDE-I: AUC of Opacus", peer, "auc"),
        row("ABIDE-I: AUC within sites", ours, "within", alone("abide1")),
        row("ABIDE-I: the same of Opacus", peer, "within"),
        row("ABIDE-I: membership AUC", ours, "leak"),
        row("ADHD-200: AUC", adhd, "auc"),
        row("ADHD-200: AUC within sites", adhd, "within", alone("adhd200")),
    ]
    attacked = [
        [title, cell(attacks["ordinary"], key), cell(attacks["private"], key)]
        for key, title in ATTACKS.items()
    ]
    rhos = [rho_of(epsilon, DELTA) for epsilon in EPSILONS]
    costs = [
        ["The cost of one fit, in rho", *(f"{rho:.3g}" for rho in rhos)],
        ["ε for replacing a person", *(f"{epsilon_of_replacing(r, DELTA):.1f}" for r in rhos)],
        ["ε for two fits", *(f"{epsilon_of(2 * rho, DELTA):.1f}" for rho in rhos)],
        ["ε for five folds and their tally", *(f"{epsilon_of(4.5 * r, DELTA):.1f}" for r in rhos)],
    ]
    times = [f"{seconds[key]:.1f}" for key in (*map(str, EPSILONS), "ordinary")]
    blocks = {
        "accuracy": table(["", *header, "Each site alone"], accuracy),
        "attacks": table(["Attack", "Without privacy", "ε = 3"], attacked),
        "costs": table(["At δ = 1e-5", *header], costs),
        "time": table([seconds["hardware"], *header, "Without privacy"], [["Seconds", *times]]),
    }
    fill(blocks)
    svg = figure(ours, peer, attacks["ordinary"][0]["signed"])
    write_atomically(DOCS / "figures" / "privacy.svg", svg)
