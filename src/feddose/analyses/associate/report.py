"""Everything that ``associate`` writes. It needs totals alone, so a coordinator can write it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from feddose.analyses.associate.result import Association, PairResult
from feddose.core.files import MISSING, format_table, write_atomically, write_json, writing
from feddose.report.connectome_charts import glass_brain, matrices
from feddose.report.drawing import (
    BLUE,
    GREY,
    VERMILION,
    Chart,
    house_style,
    label,
    records,
    row_panels,
    save_charts,
    short,
)
from feddose.report.page import REPORT, measure_words, render
from feddose.stats.fit import LEVEL

_ROWS_AT_ONCE = 20_000


def pair_table(rows: Iterable[PairResult]) -> tuple[list[str], list[list[object]]]:
    return records(PairResult.model_fields, rows)


def site_table(
    run: Association, rows: Sequence[PairResult]
) -> tuple[list[str], Iterator[list[object]]]:
    names = "estimate", "standard_error", "without_site"
    places = [(row, run.place(row)) for row in rows if row.estimate is not None]
    return ["network_a", "network_b", "measure", "term", "site", *names], (
        [row.network_a, row.network_b, row.measure, row.term, site]
        + [short(own[name].item(place)) for name in names]
        for row, place in places
        for site, own in run.by_site.items()
    )


def _cell(text: str) -> str:
    return format_table([text], []).removesuffix("\n")


def write_edges(path: Path, run: Association) -> None:
    """A few rows at a time, as there may be millions. ``path`` is in a folder that is yet to be
    put in place."""
    ids = [_cell(region.id) for region in run.atlas.regions]
    networks = [_cell(run.network_names[at]) for at in run.networks]
    ends = zip(*(end.tolist() for end in np.triu_indices(len(ids), 1)), strict=True)
    edges = [f"{ids[a]}\t{ids[b]}\t{networks[a]}\t{networks[b]}" for a, b in ends]
    header = ["region_a", "region_b", "network_a", "network_b", "term", *run.edges]
    style = "\t%.7g" * len(run.edges) + "\n"
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        file.write(format_table(header, []))
        for at, term in enumerate(_cell(each.term) for each in run.terms):
            for first in range(0, len(edges), _ROWS_AT_ONCE):
                part = slice(first, first + _ROWS_AT_ONCE)
                rows = zip(*(own[at, part].tolist() for own in run.edges.values()), strict=True)
                file.writelines(
                    f"{edge}\t{term}{(style % row).replace('nan', MISSING)}"
                    for edge, row in zip(edges[part], rows, strict=True)
                )


SHOWN_EDGES = 60
_MOST_PANELS = 12
_AXIS = "Standardised effect"


def matrix_chart(run: Association, panels: Sequence[tuple[str, str]]) -> Chart | None:
    """``panels`` are terms, each with a measure."""
    titles = {
        (term, measure): label(term) + f"\n{measure_words(measure)}" * (measure != run.measures[0])
        for term, measure in panels[:_MOST_PANELS]
    }
    rows = [r for r in run.network_pairs if (r.term, r.measure) in titles and r.effect is not None]
    cells: dict[str, list[tuple[str, str, float, bool]]] = {}
    for key, title in titles.items():
        own = (row for row in rows if (row.term, row.measure) == key)
        if found := [(r.network_a, r.network_b, r.effect or 0, r.is_significant) for r in own]:
            cells[title if title not in cells else f"{title} ({len(cells) + 1})"] = found
    return Chart.of(matrices(cells, run.network_names, _AXIS), *pair_table(rows)) if cells else None


def glass_brain_chart(run: Association, term: int) -> Chart | None:
    """The clearest of the edges that pass the false discovery rate, where both ends are placed."""
    regions, edges = run.atlas.regions, {name: own[term] for name, own in run.edges.items()}
    placed = np.array([bool(each.position) for each in regions])
    first, second = np.triu_indices(len(regions), 1)
    shown = (
        placed[first] & placed[second] & (edges["q_value"] <= LEVEL) & np.isfinite(edges["effect"])
    )
    if not shown.any():
        return None
    chosen = np.flatnonzero(shown)[np.argsort(edges["p_value"][shown], kind="stable")[:SHOWN_EDGES]]
    figure = glass_brain(run.atlas, first[chosen], second[chosen], edges["effect"][chosen], _AXIS)
    names = "effect", "p_value", "q_value"
    rows = (
        [regions[first[at]].id, regions[second[at]].id, *(float(edges[k][at]) for k in names)]
        for at in chosen
    )
    return Chart.of(figure, ["region_a", "region_b", *names], rows)


def forest_chart(run: Association, row: PairResult) -> Chart | None:
    """Each site's own estimate and, beside it, the estimate of all the others."""
    if not run.by_site or row.estimate is None:
        return None
    place, z = run.place(row), ndtri(1 - LEVEL / 2)
    sites = sorted(run.by_site, key=lambda site: -(run.sites[site] or 0))
    own, error, others = (
        np.array([run.by_site[site][name][place] for site in sites])
        for name in ("estimate", "standard_error", "without_site")
    )
    names = [label(site) + (f" ({run.sites[site]:,})" if run.sites[site] else "") for site in sites]
    totals = {"Pooled": (row.estimate, (row.high or np.nan) - row.estimate)}
    if row.random_estimate is not None:
        totals["Random effects"] = row.random_estimate, z * (row.random_standard_error or np.nan)
    titles = ["The site's own estimate", "The estimate without the site"]
    figure, (forest, without) = row_panels([*names, *totals], titles)
    lines = np.arange(len(sites) + len(totals))
    forest.errorbar(own, lines[: len(sites)], xerr=z * error, fmt="s", ms=3.5, lw=1, color=BLUE)
    centres, halves = np.array(list(totals.values())).T
    forest.errorbar(centres, lines[len(sites) :], xerr=halves, fmt="D", ms=4.5, color=VERMILION)
    without.plot(others, lines[: len(sites)], "o", ms=4, color=BLUE)
    without.errorbar(centres[0], len(sites), xerr=halves[0], fmt="D", ms=4.5, color=VERMILION)
    for panel in forest, without:
        panel.axvline(0, color=GREY, lw=0.8)
        panel.axvline(row.estimate, color=VERMILION, lw=0.8, ls="--")
    return Chart.of(figure, *site_table(run, [row]))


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
            "network_matrix": matrix_chart(run, [(term, strength) for term in by_term]),
            "dynamic_matrix": matrix_chart(run, [key for key in found if key[1] != strength]),
        }
        for at, rows in enumerate(list(by_term.values())[:_MOST_DRAWN]):
            if run.edges:
                charts[f"glass_brain_{at + 1}"] = glass_brain_chart(run, at)
            if rows and (at == 0 or rows[0].is_significant):
                charts[f"forest_{at + 1}"] = forest_chart(run, rows[0])
    page = render(
        Path(__file__).with_name("association.html.j2"),
        run=run,
        by_term=by_term,
        charts=charts,
        level=LEVEL,
        shown_edges=SHOWN_EDGES,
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
