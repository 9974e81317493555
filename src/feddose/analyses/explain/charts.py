"""The figures of ``explain``. Each is ``None`` with nothing to show."""

from collections.abc import Sequence

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Wedge
from matplotlib.path import Path

from feddose.analyses.explain.result import (
    EdgeEffects,
    Explanation,
    Finding,
    PairEffect,
    StratumEffect,
)
from feddose.analyses.explain.tables import edge_rows, proper_parts, ranked_edges
from feddose.cohort.outcome import outcome_of
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array
from feddose.report.connectome_charts import (
    NOT_SIGNIFICANT,
    dots,
    glass_brain,
    heat,
    matrices,
    name_columns,
)
from feddose.report.drawing import (
    BLUE,
    DIVERGING,
    GREY,
    VERMILION,
    Chart,
    canvas,
    label,
    records,
    row_panels,
)
from feddose.report.page import measure_words
from feddose.stats.families.network_pairs import MEASURES
from feddose.stats.rows import LEVEL

_STRATA_COLUMNS = 8
SHOWN_EDGES = 40
#: Between two networks on the circle, as a share of it.
_GAP = 0.008
#: With more networks, their names would collide, so they point outwards.
_MOST_LEVEL_LABELS = 10


def _classes(explanation: Explanation) -> tuple[str, ...]:
    if column := explanation.settings.outcome.column:
        return f"Low {label(column)}", f"High {label(column)}"
    return tuple(map(label, explanation.settings.reporting.groups.titles))


def _contrast(explanation: Explanation) -> str:
    lower, upper = _classes(explanation)
    plain = explanation.settings.outcome.column or lower == "Controls"
    return f"{upper} minus {lower[0].lower() + lower[1:] if plain else lower}"


def effect_axis(explanation: Explanation) -> str:
    if column := explanation.settings.outcome.column:
        return f"Effect (SD) of one SD of {label(column)}"
    return f"{_contrast(explanation)} (SD)"


def _limit(rows: Sequence[PairEffect]) -> float:
    return max(abs(row.effect) for row in rows) or 1.0


def matrix_chart(explanation: Explanation) -> Chart | None:
    """Every pair's effect, as a matrix of the networks for each measure."""
    findings = explanation.findings
    cells = {
        measure_words(measure): [
            (r.network_a, r.network_b, r.effect, r.p_value <= LEVEL) for r in rows
        ]
        for measure in MEASURES
        if (rows := [row for row in findings if row.measure == measure])
    }
    if not cells:
        return None
    figure = matrices(cells, explanation.network_names, effect_axis(explanation))
    return Chart.of(figure, *records(PairEffect.model_fields, findings))


def _key(row: PairEffect) -> tuple[str, str, str]:
    return row.network_a, row.network_b, row.measure


def _pair_label(row: PairEffect) -> str:
    first, second = label(row.network_a, 18), label(row.network_b, 18)
    return f"within {first}" if row.network_a == row.network_b else f"{first} - {second}"


def strata_chart(explanation: Explanation) -> Chart | None:
    """The consortium's strongest pairs, at every site and in every age band."""
    shown = explanation.network_pairs[:_STRATA_COLUMNS]
    columns = {_key(row): at for at, row in enumerate(shown)}
    rows = [row for row in proper_parts(explanation, explanation.strata) if _key(row) in columns]
    if not rows:
        return None
    sizes = {(row.kind, row.stratum): row.people for row in rows}
    strata = sorted(sizes, key=lambda key: -sizes[key] if key[0] == "site" else -np.inf)
    values = np.full((1 + len(strata), len(shown)), np.nan)
    figure = canvas(2.4 + 0.21 * len(values))
    panel = figure.subplots()
    cells: list[tuple[int, Finding | StratumEffect]] = [(0, row) for row in shown]
    cells += [(1 + strata.index((row.kind, row.stratum)), row) for row in rows]
    for line, row in cells:
        values[line, columns[_key(row)]] = row.effect
        if row.p_value <= LEVEL:
            dots(panel, columns[_key(row)], line)
        if isinstance(row, StratumEffect) and (row.difference_p or 1) <= LEVEL:
            at = columns[_key(row)] + 0.5, line + 0.5
            panel.plot(*at, "s", ms=11, mfc="none", mec="white", mew=2.6)
            panel.plot(*at, "s", ms=11, mfc="none", mec="black", mew=1.1)
    mesh = heat(panel, values, _limit([*rows, *shown]))
    for line in (1, 1 + sum(kind == "age" for kind, _ in strata)):
        panel.axhline(line, color="white", linewidth=3)
    names = [
        f"{'Age ' if kind == 'age' else ''}{label(name, 20)} ({sizes[kind, name]:,})"
        for kind, name in strata
    ]
    panel.set_yticks(np.arange(len(values)) + 0.5, ["Everybody", *names])
    name_columns(panel, [*map(_pair_label, shown)])
    figure.colorbar(mesh, shrink=min(1, 15 / len(values)), label=effect_axis(explanation))
    return Chart.of(figure, *records(["kind", "stratum", *StratumEffect.model_fields], rows))


def coupling_chart(explanation: Explanation) -> Chart | None:
    """Everybody's coupling map, with the regions by network."""
    if not explanation.couplings:
        return None
    networks, names = np.array(explanation.networks), explanation.network_names
    order, values = (
        np.argsort(networks, kind="stable"),
        np.array(explanation.couplings[0].difference),
    )
    figure = canvas(max(4.2, 0.22 * len(names)))
    panel = figure.subplots()
    limit = float(np.abs(values).max()) or 1.0
    image = panel.imshow(
        values[order],
        aspect="auto",
        cmap=DIVERGING,
        vmin=-limit,
        vmax=limit,
        extent=(0, 100, len(values), 0),
        interpolation="nearest",
    )
    sizes = np.bincount(networks)
    panel.hlines(np.cumsum(sizes)[:-1], 0, 100, colors="#444444", linewidth=0.5)
    panel.set_yticks(np.cumsum(sizes) - sizes / 2, [*map(label, names)])
    panel.set(xlabel="Time through the scan (%)", ylabel="Regions, by network")
    panel.xaxis.set_visible(explanation.settings.model.dynamic)
    figure.colorbar(image, shrink=0.8, label=f"{_contrast(explanation)} (model units)")
    regions = explanation.atlas.regions
    header = ["region", "network", *(f"time_{at + 1}" for at in range(values.shape[1]))]
    rows = ((regions[at].id, names[networks[at]], *values[at].tolist()) for at in order.tolist())
    return Chart.of(figure, header, rows)


def attention_chart(explanation: Explanation) -> Chart | None:
    if not explanation.couplings or len(explanation.couplings[0].attention) < 2:
        return None
    attention = explanation.couplings[0].attention
    figure, (panel,) = row_panels([*map(label, attention)], ["Mean share of attention (%)"])
    controls, cases = 100 * np.array(list(attention.values())).T
    lower, upper = _classes(explanation)
    panel.plot(controls, range(len(cases)), "s", mfc="none", color=BLUE, label=lower)
    panel.plot(cases, range(len(cases)), "o", ms=4.5, color=VERMILION, label=upper)
    panel.set_xlim(left=0)
    figure.legend(loc="outside right center")
    rows = ((name, *shares) for name, shares in attention.items())
    return Chart.of(figure, ["module", "controls", "cases"], rows)


def checks_chart(explanation: Explanation) -> Chart | None:
    """Each check's real value, beside its random counterparts."""
    checks = explanation.checks
    if not checks:
        return None
    figure, metric = canvas(1.75), outcome_of(explanation.settings).title
    for panel, (name, check) in zip(figure.subplots(1, len(checks)), checks.items(), strict=True):
        deletion = name.endswith("deletion")
        panel.plot(check.random, np.ones(len(check.random)), "|", ms=12, color=GREY)
        panel.plot(check.observed, 0, "o", color=VERMILION)
        panel.set_yticks([0, 1], ["Strongest" if deletion else "Trained", "Random"])
        axis = f"{metric} lost" if deletion else "Correlation with findings"
        panel.set(title=name.capitalize(), xlabel=axis, ylim=(1.6, -0.6), xmargin=0.12)
        panel.locator_params(axis="x", nbins=3)
    rows = (
        (name, "random" if at else "observed", value)
        for name, check in checks.items()
        for at, value in enumerate((check.observed, *check.random))
    )
    return Chart.of(figure, ["check", "kind", "value"], rows)


def _angles(networks: Array) -> Array:
    """Each region's place on the circle, in radians."""
    ranks = np.argsort(np.argsort(networks, kind="stable"))
    used = 1 - _GAP * (networks.max() + 1)
    angles: Array = 2 * np.pi * (used * (ranks + 0.5) / len(ranks) + _GAP * networks)
    return angles


def _drawn(table: EdgeEffects) -> Array:
    """The significant edges and then the others, each by the size of their effect."""
    ranked = ranked_edges(table)
    order: Array = ranked[np.argsort(~(table.q_values[ranked] <= LEVEL), kind="stable")]
    return order


def circle_chart(explanation: Explanation) -> Chart | None:
    """The strongest edges, as chords of a circle that has the regions by network."""
    table = explanation.edges
    if table is None or not len(chosen := _drawn(table)[:SHOWN_EDGES]):
        return None
    networks, edges = np.array(explanation.networks), edges_of(explanation.regions)
    radial = len(explanation.network_names) > _MOST_LEVEL_LABELS
    angles, figure, reach = _angles(networks), canvas(7 if radial else 4.6), 2 if radial else 1.22
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    panel = figure.add_subplot(xlim=(-2, 2), ylim=(-reach, reach), aspect="equal")
    panel.set_axis_off()
    half_step = 180 / len(angles) * (1 - _GAP * len(explanation.network_names))
    for at, name in enumerate(explanation.network_names):
        arc = angles[networks == at]
        first, last = np.degrees(arc.min()) - half_step, np.degrees(arc.max()) + half_step
        panel.add_patch(Wedge((0, 0), 1.05, first, last, width=0.045, color="#555555", lw=0))
        x, y = 1.12 * np.cos(arc.mean()), 1.13 * np.sin(arc.mean())
        turn = np.degrees(arc.mean()) + 180 * (x <= 0) if radial else 0
        side = "left" if x > 0 else "right"
        panel.text(
            x, y, label(name, 20), ha=side, va="center", rotation=turn, rotation_mode="anchor"
        )
    sizes = np.abs(table.effects[0, chosen])
    for at, size in zip(chosen[::-1], sizes[::-1], strict=True):
        start, end = points[edges.rows[at]], points[edges.columns[at]]
        chord = Path([start, (start + end) / 5, end], [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        colour = VERMILION if table.effects[0, at] > 0 else BLUE
        patch = PathPatch(chord, fill=False, edgecolor=colour, lw=2.6 * size / sizes.max())
        panel.add_patch(patch).set(**{} if table.q_values[at] <= LEVEL else NOT_SIGNIFICANT)
    column, groups = explanation.settings.outcome.column, explanation.settings.reporting.groups
    where = label(f"with {column}" if column else f"in {groups.cases}", 32)
    keys = {
        f"Higher {where}": Line2D([], [], color=VERMILION),
        f"Lower {where}": Line2D([], [], color=BLUE),
        "Not significant": Line2D([], [], color=GREY, **NOT_SIGNIFICANT),
        f"Width: {sizes.min():.2f} to {sizes.max():.2f} SD": Line2D([], [], alpha=0),
    }
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=2)
    return Chart.of(figure, *edge_rows(explanation, table, chosen))


def glass_brain_chart(explanation: Explanation) -> Chart | None:
    """The strongest edges in a glass brain, among the regions that have coordinates."""
    table, regions = explanation.edges, explanation.atlas.regions
    placed, edges = np.array([bool(each.position) for each in regions]), edges_of(len(regions))
    if table is None:
        return None
    ranked = _drawn(table)
    if not len(chosen := ranked[edges.among(placed)[ranked]][:SHOWN_EDGES]):
        return None
    ends = edges.rows[chosen], edges.columns[chosen]
    effects, significant = table.effects[0, chosen], table.q_values[chosen] <= LEVEL
    figure = glass_brain(explanation.atlas, *ends, effects, effect_axis(explanation), significant)
    return Chart.of(figure, *edge_rows(explanation, table, chosen))
