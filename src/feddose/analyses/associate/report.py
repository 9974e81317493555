"""Everything that ``associate`` writes. It needs totals alone, so a coordinator can write it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from feddose.analyses.associate.result import DOMINANT_PEOPLE, WITHOUT_DOMINANT, Association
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
from feddose.stats.families import Family
from feddose.stats.families.edges import Edges
from feddose.stats.rows import LEVEL, Row

SHOWN_EDGES = 60
_MOST_PANELS = 12
_AXIS = "Standardised effect"
#: The terms that get figures of their own.
_MOST_DRAWN = 8
_ROWS_AT_ONCE = 20_000


def row_table(labels: Iterable[str], rows: Iterable[Row]) -> tuple[list[str], list[list[object]]]:
    """A family's header and cells: its labels, and then the columns that all families share."""
    return records([*labels, *Row.model_fields], rows)


def _places(run: Association, family: Family, rows: Iterable[Row]) -> Iterator[tuple[int, int]]:
    """Each row's term and response, as places in a site's arrays."""
    labels, terms = family.labels(run.connectome), [each.term for each in run.terms]
    places = {texts: at for at, texts in enumerate(zip(*labels.values(), strict=True))}
    for row in rows:
        yield terms.index(row.term), places[tuple(row.labels[label] for label in labels)]


def site_table(
    run: Association, family: Family, rows: Sequence[Row]
) -> tuple[list[str], Iterator[list[object]]]:
    """Each site's estimate for each of these rows, and the estimate without that site."""
    names = [*family.labels(run.connectome), "term"]
    numbers = "estimate", "standard_error", "without_site"
    return [*names, "site", *numbers], (
        [*(getattr(row, name) for name in names), site]
        + [short(stated[name].item(place)) for name in numbers]
        for row, place in zip(rows, _places(run, family, rows), strict=True)
        if row.estimate is not None
        for site, stated in run.site_estimates[family.name].items()
    )


def _cell(text: str) -> str:
    return format_table([text], []).removesuffix("\n")


def write_edges(path: Path, run: Association) -> None:
    """Write ``edges.tsv`` a few rows at a time, as there may be millions.

    ``path`` is in a folder that is yet to be put in place.
    """
    labels = Edges.of(run.connectome).labels(run.connectome)
    cells = {text: _cell(text) for texts in labels.values() for text in set(texts)}
    edges = ["\t".join(map(cells.__getitem__, edge)) for edge in zip(*labels.values(), strict=True)]
    header = [*labels, "term", "contrast", *run.edges]
    style = "\t%.7g" * len(run.edges) + "\n"
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        file.write(format_table(header, []))
        for at, term in enumerate(f"{_cell(t.term)}\t{_cell(t.contrast)}" for t in run.terms):
            for first in range(0, len(edges), _ROWS_AT_ONCE):
                part = slice(first, first + _ROWS_AT_ONCE)
                rows = zip(
                    *(column[at, part].tolist() for column in run.edges.values()), strict=True
                )
                file.writelines(
                    f"{edge}\t{term}{(style % row).replace('nan', MISSING)}"
                    for edge, row in zip(edges[part], rows, strict=True)
                )


def matrix_chart(run: Association, panels: Sequence[tuple[str, str]]) -> Chart | None:
    """A matrix of the network pairs' effects for each of ``panels``: a term, and a measure."""
    titles = {
        (term, measure): label(term) + f"\n{measure_words(measure)}" * (measure != run.measures[0])
        for term, measure in panels[:_MOST_PANELS]
    }
    rows = [r for r in run.network_pairs if (r.term, r.measure) in titles and r.effect is not None]
    cells: dict[str, list[tuple[str, str, float, bool]]] = {}
    for key, title in titles.items():
        panel = (row for row in rows if (row.term, row.measure) == key)
        if values := [(r.network_a, r.network_b, r.effect or 0, r.is_significant) for r in panel]:
            cells[title if title not in cells else f"{title} ({len(cells) + 1})"] = values
    if not cells:
        return None
    return Chart.of(matrices(cells, run.network_names, _AXIS), *row_table(rows[0].labels, rows))


def glass_brain_chart(run: Association, term: int) -> Chart | None:
    """The clearest of the edges that pass the false discovery rate, where both ends are placed."""
    regions, edges = run.atlas.regions, {name: column[term] for name, column in run.edges.items()}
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


def forest_chart(run: Association, family: Family, row: Row) -> Chart | None:
    """Each site's own estimate and, beside it, the estimate of all the others."""
    if not (by_site := run.site_estimates.get(family.name)) or row.estimate is None:
        return None
    (place,), z = _places(run, family, [row]), ndtri(1 - LEVEL / 2)
    sites = sorted(by_site, key=lambda site: -(run.sites[site] or 0))
    alone, error, others = (
        np.array([by_site[site][name][place] for site in sites])
        for name in ("estimate", "standard_error", "without_site")
    )
    names = [label(site) + (f" ({run.sites[site]:,})" if run.sites[site] else "") for site in sites]
    totals = {"Pooled": (row.estimate, (row.high or np.nan) - row.estimate)}
    if row.random_estimate is not None:
        totals["Random effects"] = row.random_estimate, z * (row.random_standard_error or np.nan)
    titles = ["The site's own estimate", "The estimate without the site"]
    figure, (forest, without) = row_panels([*names, *totals], titles)
    lines = np.arange(len(sites) + len(totals))
    forest.errorbar(alone, lines[: len(sites)], xerr=z * error, fmt="s", ms=3.5, lw=1, color=BLUE)
    centres, halves = np.array(list(totals.values())).T
    forest.errorbar(centres, lines[len(sites) :], xerr=halves, fmt="D", ms=4.5, color=VERMILION)
    without.plot(others, lines[: len(sites)], "o", ms=4, color=BLUE)
    without.errorbar(centres[0], len(sites), xerr=halves[0], fmt="D", ms=4.5, color=VERMILION)
    for panel in forest, without:
        panel.axvline(0, color=GREY, lw=0.8)
        panel.axvline(row.estimate, color=VERMILION, lw=0.8, ls="--")
    return Chart.of(figure, *site_table(run, family, [row]))


def _charts(run: Association) -> dict[str, Chart | None]:
    """Of the tested terms. A figure's number is its test's place among all."""
    asked, strength = [each.term for each in run.asked], run.measures[0]
    dynamic = {(term, row.measure): None for term in asked for row in run.dynamic_findings(term)}
    charts = {
        "network_matrix": matrix_chart(run, [(term, strength) for term in asked]),
        "dynamic_matrix": matrix_chart(run, list(dynamic)),
    }
    for test in run.asked[:_MOST_DRAWN]:
        at = run.terms.index(test)
        if run.edges:
            charts[f"glass_brain_{at + 1}"] = glass_brain_chart(run, at)
        for family in run.families:
            is_first = test.term == asked[0] and family.rank == 0
            if (rows := run.leading(family, test.term)) and (is_first or rows[0].is_significant):
                charts[f"{family.file_prefix}forest_{at + 1}"] = forest_chart(run, family, rows[0])
    return charts


def _write_tables(folder: Path, run: Association) -> None:
    if run.edges:
        write_edges(folder / "edges.tsv", run)
    for family in run.families:
        table = format_table(*row_table(family.labels(run.connectome), run.rows(family.name)))
        write_atomically(folder / f"{family.name}.tsv", table)


def write_association(folder: Path, run: Association) -> None:
    """Write the tables, ``report.html``, ``figures/`` and, last, ``association.json``."""
    with house_style():
        charts = _charts(run)
    page = render(
        Path(__file__).with_name("private.html.j2" if run.guarantee else "association.html.j2"),
        run=run,
        charts=charts,
        level=LEVEL,
        shown_edges=SHOWN_EDGES,
        owners=[DOMINANT_PEOPLE, WITHOUT_DOMINANT + "/"] if run.without_dominant else [],
    )
    save_charts(folder, charts)
    _write_tables(folder, run)
    if run.without_dominant:
        (folder / WITHOUT_DOMINANT).mkdir(0o700)
        _write_tables(folder / WITHOUT_DOMINANT, run.without_dominant)
    for family in run.families:
        if run.site_estimates.get(family.name):
            table = format_table(*site_table(run, family, run.rows(family.name)))
            write_atomically(folder / f"{family.file_prefix}site_effects.tsv", table)
    write_atomically(folder / REPORT, page)
    write_json(folder / "association.json", run, indent=None)
