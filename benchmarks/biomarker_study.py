"""What ``explain`` finds in both collections, with the pairs that the paper names."""

import tempfile
from pathlib import Path

from common import DOCS, arguments, save

from feddose import explain
from feddose.analyses.explain.result import Explanation
from feddose.analyses.explain.tables import stratum_rows
from feddose.core.files import write_atomically
from feddose.stats.rows import LEVEL

FIGURES = ("network_matrix", "strata", "glass_brain")
PAPER_PAIRS = ({"Somatomotor", "DorsalAttention"}, {"Somatomotor", "Limbic"})
PAPER_SITES = ("NYU", "UM", "UCLA")


def paper_pairs(explanation: Explanation) -> list[dict[str, object]]:
    """Each at the paper's sites, with its rank among the pairs there."""
    rows: list[dict[str, object]] = []
    for site in (name for name in explanation.compared if name.upper().startswith(PAPER_SITES)):
        ranked = (r for r in stratum_rows(explanation) if (r.kind, r.stratum) == ("site", site))
        rows += [
            row.model_dump() | {"rank": rank}
            for rank, row in enumerate(ranked, 1)
            if {row.network_a, row.network_b} in PAPER_PAIRS
        ]
    return rows


def summary(explanation: Explanation) -> dict[str, object]:
    kept = {"study", "compared", "used", "formula", "motion_effect", "within_site_auc", "checks"}
    return explanation.model_dump(include=kept) | {
        "pairs": [row.model_dump() for row in explanation.network_pairs],
        "other_findings": [row.model_dump() for row in explanation.other_findings],
        "differences": sum((row.difference_p or 1) <= LEVEL for row in stratum_rows(explanation)),
        "paper_pairs": paper_pairs(explanation),
    }


if __name__ == "__main__":
    options = arguments(__doc__, ("abide1", "adhd200"))
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "out"
            explanation = explain(options.data / name / "study.toml", out, jobs=options.jobs)
            save("biomarkers", name, summary(explanation))
            for figure in FIGURES if name == "abide1" else ():
                drawn = (out / "figures" / f"{figure}.svg").read_text()
                write_atomically(DOCS / "figures" / f"{name}_{figure}.svg", drawn)
