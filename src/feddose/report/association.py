"""Everything that ``associate`` writes. It needs totals alone, so a coordinator can write it."""

from pathlib import Path

from feddose.association.results import Association
from feddose.files import format_table, write_atomically, write_json
from feddose.linear.fit import LEVEL
from feddose.report import association_charts as draw
from feddose.report.association_tables import pair_table, site_table, write_edges
from feddose.report.drawing import house_style, save_charts
from feddose.report.page import REPORT, render

#: The terms that get figures of their own.
_MOST_DRAWN = 8


def write_association(folder: Path, run: Association) -> None:
    """Write the tables, ``report.html``, ``figures/`` and, last, ``association.json``."""
    by_term = {
        each.term: [r for r in run.network_pairs if r.term == each.term] for each in run.terms
    }
    strength, found = run.measures[0], dict.fromkeys((r.term, r.measure) for r in run.significant)
    with house_style():
        charts = {
            "network_matrix": draw.matrix_chart(run, [(term, strength) for term in by_term]),
            "dynamic_matrix": draw.matrix_chart(run, [key for key in found if key[1] != strength]),
        }
        for at, rows in enumerate(list(by_term.values())[:_MOST_DRAWN]):
            if run.edges:
                charts[f"glass_brain_{at + 1}"] = draw.glass_brain_chart(run, at)
            if rows and (at == 0 or rows[0].is_significant):
                charts[f"forest_{at + 1}"] = draw.forest_chart(run, rows[0])
    page = render(
        "association.html.j2",
        run=run,
        by_term=by_term,
        charts=charts,
        level=LEVEL,
        shown_edges=draw.SHOWN_EDGES,
    )
    save_charts(folder, charts)
    if run.edges:
        write_edges(folder / "edges.tsv", run)
    write_atomically(folder / "network_pairs.tsv", format_table(*pair_table(run.network_pairs)))
    if run.by_site:
        write_atomically(
            folder / "site_effects.tsv", format_table(*site_table(run, run.network_pairs))
        )
    write_atomically(folder / REPORT, page)
    write_json(folder / "association.json", run, indent=None)
