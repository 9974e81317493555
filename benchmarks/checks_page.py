"""Write the tables on biomarkers and on checking scans from the saved results."""

from common import fill, load, table

from feddose.stats.rows import LEVEL

FAMILIES = {
    "consortium": "Everybody",
    "drift": "Drift",
    "fluctuation": "Fluctuation",
    "site": "Within sites",
    "age": "Within bands",
    "site difference": "Between sites",
    "age difference": "Between bands",
}
CHECKS = {
    "edge deletion": "Edge deletion: AUC lost",
    "pair deletion": "Pair deletion: AUC lost",
    "random weights": "Random weights: correlation",
}


def pair_name(row):
    first, second = row["network_a"], row["network_b"]
    return f"Within {first}" if first == second else f"{first} with {second}"


def null_table(designs):
    def cell(counts):
        return "{false} of {cohorts}".format(**counts) if counts else ""

    rows = [
        [name.capitalize(), *(cell(own.get(key)) for key in FAMILIES)]
        for name, own in designs.items()
    ]
    return table(["Design", *FAMILIES.values()], rows)


def findings_text(found):
    rows = [
        [
            pair_name(row),
            f"{row['effect']:+.2f}",
            f"{row['p_value']:.3f}",
            f"{row['agreement']:.0%}",
            row["scope"],
        ]
        for row in found["pairs"]
        if row["p_value"] <= LEVEL
    ]
    header = ["Pair", "Effect (SD)", "p", "Sites agreeing"]
    return (
        f"{len(rows)} of {len(found['pairs'])} pairs differ. Significant differences between sites "
        f"or between age bands: {found['differences']}. Cases moved "
        f"{found['motion_effect']:.2f} SD more than controls.\n\n{table([*header, 'Scope'], rows)}"
    )


def checks_table(studies):
    def cell(check):
        verdict = "passed" if check["passed"] else "**failed**"
        return f"{check['observed']:.3f} against {max(check['random']):.3f}: {verdict}"

    rows = [
        ["People compared", *(f"{own['used']:,}" for own in studies)],
        ["The least p of any pair", *(f"{own['pairs'][0]['p_value']:.3f}" for own in studies)],
        ["Held-out AUC within sites", *(f"{own['within_site_auc']:.3f}" for own in studies)],
        *([title, *(cell(own["checks"][k]) for own in studies)] for k, title in CHECKS.items()),
    ]
    return table(["", *(own["study"] for own in studies)], rows)


def paper_table(found):
    sites = {}
    for row in found["paper_pairs"]:
        shown = f"{row['effect']:+.2f}, rank {row['rank']}, p = {row['p_value']:.2f}"
        sites.setdefault(f"{row['stratum']} ({row['people']})", {})[pair_name(row)] = shown
    pairs = sorted(next(iter(sites.values())))
    rows = [[site, *map(own.get, pairs)] for site, own in sites.items()]
    everywhere = {pair_name(row): row for row in found["pairs"]}
    ends = ("{effect:+.2f}, p = {p_value:.2f}".format(**everywhere[pair]) for pair in pairs)
    return table(["Site (people)", *pairs], [*rows, ["All sites", *ends]])


def resemblance_cells(study):
    def share(found, of):
        return f"{found:,} of {of:,}"

    def over_sizes(key, faulty, of):
        shares = []
        for size, faults in study["draws"].items():
            own = [tally for fault, tally in faults.items() if (fault != "none") == faulty]
            found = sum(tally[name] for tally in own for name in key)
            trials = len(own) * study["repeats"] * of(int(size))
            shares.append(f"{share(found, trials)} among {size}")
        return "; ".join(shares)

    every = [f"{where}: {who}" for where in ("study", "home") for who in ("named", "others named")]
    return {
        "Sites named, as published": share(len(study["flagged sites"]), study["sites"]),
        "Scans named, as published": share(len(study["flagged scans"]), study["scans"]),
        "Single scans named, once permuted or shifted": share(*study["single scans"]),
        "The faulty site is named by `check`": over_sizes(every[:1], True, lambda _: 1),
        "It is warned at home": over_sizes(every[2:3], True, lambda _: 1),
        "Sound sites named beside it by `check`": over_sizes(every[1:2], True, lambda n: n - 1),
        "Sound sites warned at home": over_sizes(every[3:], True, lambda n: n - 1),
        "Named or warned in draws without a fault": over_sizes(every, False, lambda n: 2 * n),
    }


if __name__ == "__main__":
    explained = load("biomarkers")
    blocks = {
        "null": null_table(load("biomarker_null")),
        "findings": findings_text(explained["abide1"]),
        "checks": checks_table([explained["abide1"], explained["adhd200"]]),
        "paper": paper_table(explained["abide1"]),
    }
    fill(blocks)
    cells = {name: resemblance_cells(own) for name, own in load("resemblance").items()}
    rows = [[key, *(own[key] for own in cells.values())] for key in next(iter(cells.values()))]
    fill({"resemblance": table(["", *cells], rows)})
    rows = [[name, f"{noted} of {of:,}"] for name, (noted, of) in load("unlike").items()]
    fill({"unlike": table(["Of ABIDE-I", "Noted as unlike"], rows)})
