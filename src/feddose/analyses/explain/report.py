"""Everything that ``explain`` writes. It needs aggregates alone, so a coordinator can write it."""

from pathlib import Path

from feddose.analyses.explain import charts as draw
from feddose.analyses.explain.design import FOLDS
from feddose.analyses.explain.effects import TOP_EDGES, TOP_PAIRS
from feddose.analyses.explain.model import RANDOM_DRAWS
from feddose.analyses.explain.result import Explanation
from feddose.analyses.explain.tables import local_rows, proper_parts, tables
from feddose.core.files import write_atomically, write_json
from feddose.report.drawing import house_style, save_charts
from feddose.report.page import REPORT, render
from feddose.report.shown import site_columns
from feddose.stats.families.network_pairs import MEASURES
from feddose.stats.rows import LEVEL


def write_explanation(folder: Path, explanation: Explanation) -> None:
    """Write the tables, ``report.html``, ``figures/`` and, last, ``explanation.json``."""
    with house_style():
        charts = {
            "network_matrix": draw.matrix_chart(explanation),
            "strata": draw.strata_chart(explanation),
            "circle": draw.circle_chart(explanation),
            "glass_brain": draw.glass_brain_chart(explanation),
            "coupling": draw.coupling_chart(explanation),
            "attention": draw.attention_chart(explanation),
            "checks": draw.checks_chart(explanation),
        }
    page = render(
        Path(__file__).with_name("explanation.html.j2"),
        run=explanation,
        charts=charts,
        strata=proper_parts(explanation, explanation.strata),
        local=proper_parts(explanation, local_rows(explanation)),
        measures=[name for name in MEASURES if name in {r.measure for r in explanation.findings}],
        site_columns=site_columns(explanation.sites, explanation.settings),
        found_edges=int((explanation.edges.q_values <= LEVEL).sum()) if explanation.edges else None,
        level=LEVEL,
        folds=FOLDS,
        top_pairs=TOP_PAIRS,
        top_edges=TOP_EDGES,
        draws=RANDOM_DRAWS,
        shown_edges=draw.SHOWN_EDGES,
    )
    save_charts(folder, charts)
    for name, text in tables(explanation).items():
        write_atomically(folder / name, text)
    write_atomically(folder / REPORT, page)
    write_json(folder / "explanation.json", explanation, indent=None)
