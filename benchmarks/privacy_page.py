"""The tables and the figure on private training, from the saved results."""

import numpy as np
from common import DOCS, fill, load, table

from feddose.core.files import write_atomically
from feddose.federation.noise import epsilon_of, epsilon_of_replacing, rho_of
from feddose.report.drawing import BLUE, GREY, Chart, canvas, house_style

EPSILONS, DRAWS, DELTA = (3, 8, 50), 5, 1e-5
#: The budgets at which Opacus is run too.
OF_PEER = (3, 8)
SCENARIOS = {
    "scanner": "The scanner goes with the diagnosis, and there is no effect",
    "drift": "The effect lies only in a drift",
    "switching": "The effect lies only in switching",
}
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


def exact(name):
    """The default method's figures on the same folds, in the form of one draw."""
    result = load(f"{name}-kfold")["methods"]["feddose"]
    auc, within = (result["metrics"][key]["value"] for key in ("auc", "within_site_auc"))
    return [{"auc": auc, "within": within, "leak": result["leakage"]["membership_auc"]}]


def figure(ours, ordinary):
    with house_style():
        drawn = canvas(2.9)
        accuracy, leak = drawn.subplots(1, 2)
        for panel, key in (accuracy, "within"), (leak, "leak"):
            values = np.array([series(each, key) for each in ours])
            spread = values.std(axis=1, ddof=1)
            panel.errorbar(EPSILONS, values.mean(axis=1), spread, c=BLUE, fmt="o-", label="Private")
            panel.set(xscale="log", xlabel="ε", ylim=(0.48, 1))
            panel.set_xticks(EPSILONS, map(str, EPSILONS))
            panel.minorticks_off()
            panel.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
            panel.axhline(ordinary[0][key], color=GREY, linestyle="--", label="Exact")
        accuracy.set(title="Accuracy", ylabel="AUC within sites")
        leak.set(title="Leak", ylabel="AUC for membership")
        leak.legend(loc="center left")
        return Chart.of(drawn, (), ()).svg


def write_page(saved):
    def draws(name, epsilon):
        return [saved[f"{name} {epsilon} {draw}"] for draw in range(DRAWS)]

    def row(title, name, key, alone=False):
        columns = [*(draws(name, epsilon) for epsilon in EPSILONS), exact(name)]
        last = f"{saved[f'alone {name}']['within']:.3f}" if alone else ""
        return [title, *(cell(each, key) for each in columns), last]

    ours = [draws("abide1", epsilon) for epsilon in EPSILONS]
    attacks, seconds = saved["attacks"], saved["time"]
    header = [f"ε = {epsilon}" for epsilon in EPSILONS]
    of_peer = [
        cell(saved[f"opacus {e}"]["draws"], "within") if e in OF_PEER else "" for e in EPSILONS
    ]
    accuracy = [
        ["ABIDE-I: rank", *(int(each[0]["rank"]) for each in ours), "", ""],
        row("ABIDE-I: AUC", "abide1", "auc"),
        row("ABIDE-I: AUC within sites", "abide1", "within", alone=True),
        ["ABIDE-I: the same of Opacus", *of_peer, "", ""],
        row("ABIDE-I: membership AUC", "abide1", "leak"),
        row("ADHD-200: AUC", "adhd200", "auc"),
        row("ADHD-200: AUC within sites", "adhd200", "within", alone=True),
    ]
    planted = [
        [title, *(cell(draws(name, 8), key) for key in ("auc", "within"))]
        for name, title in SCENARIOS.items()
    ]
    attacked = [
        [title, *(cell(each, key) for each in (*attacks["private"].values(), attacks["ordinary"]))]
        for key, title in ATTACKS.items()
    ]
    rhos = [rho_of(epsilon, DELTA) for epsilon in EPSILONS]
    costs = [
        ["The cost of one fit, in rho", *(f"{rho:.3g}" for rho in rhos)],
        ["ε for replacing a person", *(f"{epsilon_of_replacing(r, DELTA):.1f}" for r in rhos)],
        ["ε for two fits", *(f"{epsilon_of(2 * rho, DELTA):.1f}" for rho in rhos)],
        [
            "ε for five folds and their tallies",
            *(f"{epsilon_of(4.5 * r, DELTA):.1f}" for r in rhos),
        ],
    ]
    times = [f"{seconds[key]:.1f}" for key in (*map(str, EPSILONS), "ordinary")]
    blocks = {
        "accuracy": table(["", *header, "Exact", "Each site alone"], accuracy),
        "private planted": table(["Synthetic study", "AUC", "AUC within sites"], planted),
        "attacks": table(["Attack", *(f"ε = {e}" for e in attacks["private"]), "Exact"], attacked),
        "costs": table(["At δ = 1e-5", *header], costs),
        "time": table([seconds["hardware"], *header, "Without privacy"], [["Seconds", *times]]),
    }
    fill(blocks)
    svg = figure(ours, exact("abide1"))
    write_atomically(DOCS / "figures" / "privacy.svg", svg)
