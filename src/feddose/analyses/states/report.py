"""The coordinator's files of ``states``. They need totals alone."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from feddose.analyses.states.requests import STARTS
from feddose.analyses.states.result import MEASURES, SAVED, BrainStates, GroupTime
from feddose.analyses.states.search import CANDIDATES, CLEAR_ELBOW, LEAST_GAIN
from feddose.analyses.states.windows import WELL_OBSERVED
from feddose.connectivity.edges import edges_of
from feddose.core.files import format_table, write_atomically, write_json
from feddose.core.message import Array
from feddose.report.drawing import (
    BLUE,
    DIVERGING,
    PALETTE,
    VERMILION,
    Chart,
    canvas,
    house_style,
    label,
    save_charts,
)
from feddose.report.page import REPORT, render
from feddose.stats.rows import LEVEL

_TEST_COLUMNS = (
    *("state", "measure", "term", "people", "estimate", "standard_error", "low", "high"),
    *("log_estimate", "p_value", "p_corrected", "contrast"),
)
_IN_A_ROW = 4
#: With more networks, a matrix needs half of the page's width for their names.
_SMALL_MATRIX = 10
_AXES = {"occupancy": "Occupancy (share of windows)", "dwell_seconds": "Dwell time (s)"}


def _matrices(
    run: BrainStates, matrices: Array, ticks: Array, names: Sequence[str], unit: str
) -> Figure:
    """One panel for each state's matrix, on one scale of colours."""
    columns = min(len(matrices), _IN_A_ROW if len(names) <= _SMALL_MATRIX else 2)
    lines, limit = -(-len(matrices) // columns), np.abs(np.nan_to_num(matrices)).max() or 1
    figure = canvas(0.9 + lines * (0.3 + 5.2 / columns))
    panels = figure.subplots(lines, columns, squeeze=False).ravel()
    for at, (panel, state) in enumerate(zip(panels, run.states, strict=False)):
        image = panel.imshow(matrices[at], DIVERGING, vmin=-limit, vmax=limit, interpolation="none")
        title = f"State {at + 1}: {state.occupancy:.1%}"
        panel.set(title=title, facecolor="#DDDDDD", xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0, labelsize=7)
        if at % columns == 0:
            panel.set_yticks(ticks, names)
        if at >= len(matrices) - columns:
            panel.set_xticks(ticks, names, rotation=90)
    for panel in panels[len(matrices) :]:
        panel.remove()
    figure.colorbar(image, ax=list(panels[: len(matrices)]), label=unit, shrink=0.7 / lines**0.5)
    return figure


def states_chart(run: BrainStates) -> Chart:
    """Each state's centroid, as a matrix of the networks."""
    saved, names = run.saved, run.saved.network_names
    pairs, centroids = edges_of(len(names)), np.array(saved.centroids)
    ticks, unit = np.arange(len(names)), "Fisher z, less the mean"
    figure = _matrices(run, centroids[:, pairs.index], ticks, [*map(label, names)], unit)
    rows = (
        (state, names[a], names[b], centroid[pair], centroid[pair] + saved.mean[pair])
        for state, centroid in enumerate(saved.centroids, 1)
        for pair, (a, b) in enumerate(zip(pairs.rows, pairs.columns, strict=True))
    )
    return Chart.of(figure, ["state", "network_a", "network_b", "deviation", "fisher_z"], rows)


def regions_chart(run: BrainStates) -> Chart:
    """The states' correlations by region. Its table gives only the regions' order."""
    saved = run.saved
    order, sizes = np.argsort(saved.networks, kind="stable"), np.bincount(saved.networks)
    matrices, ticks = run.matrices[:, order][:, :, order], sizes.cumsum() - (sizes + 1) / 2
    figure = _matrices(run, matrices, ticks, [*map(label, saved.network_names)], "Mean correlation")
    rows = ((saved.atlas.regions[at].id, saved.network_names[saved.networks[at]]) for at in order)
    return Chart.of(figure, ["region", "network"], rows)


def groups_chart(run: BrainStates) -> Chart | None:
    if not (rows := run.tests.groups):
        return None
    figure, groups = canvas(2.8), list(dict.fromkeys(row.group for row in rows))
    for panel, measure in zip(figure.subplots(1, 2), MEASURES, strict=True):
        for at, group in enumerate(groups):
            of_group = [row for row in rows if (row.measure, row.group) == (measure, group)]
            places = [row.state + 0.5 * (at + 0.5) / len(groups) - 0.25 for row in of_group]
            ends = np.array([[row.low, row.mean, row.high] for row in of_group], float)
            margins = np.diff(ends.reshape(-1, 3)).T
            style = {"color": PALETTE[at % len(PALETTE)], "marker": "osD^"[at % 4], "ms": 4}
            panel.errorbar(places, [row.mean for row in of_group], margins, ls="", **style)
        panel.set(xlabel="State", ylabel=_AXES[measure], xticks=range(1, len(run.states) + 1))
        panel.set_ylim(bottom=0)
        panel.grid(axis="y")
    if run.tests.grouped_by:
        names = [*map(label, groups)]
        figure.legend(panel.containers, names, loc="outside upper center", ncols=_IN_A_ROW)
    return Chart.of(
        figure, list(GroupTime.model_fields), (list(dict(row).values()) for row in rows)
    )


def transitions_chart(run: BrainStates) -> Chart:
    rates, numbers = np.array([state.transitions for state in run.states]), range(len(run.states))
    figure = canvas(max(2.6, 0.9 + 0.35 * len(rates)))
    panel = figure.subplots()
    panel.imshow(rates, "Blues", vmin=0, vmax=1.8 * rates.max() or 1)
    rows = [(a + 1, b + 1, rates[a, b]) for a in numbers for b in numbers if a != b]
    for a, b, rate in rows:
        panel.text(b - 1, a - 1, f"{rate:.2f}", ha="center", va="center", size=8)
    for axis, title in ((panel.xaxis, "To state"), (panel.yaxis, "From state")):
        axis.set_ticks(numbers, [str(at + 1) for at in numbers])
        axis.set_label_text(title)
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    return Chart.of(figure, ["from_state", "to_state", "per_minute"], rows)


def curve_chart(run: BrainStates) -> Chart | None:
    """The variance that each number of states explains, with the chosen one marked."""
    if len(run.curve) < 2:
        return None
    counts = [1, *(each.states for each in run.curve)]
    shares = [0, *(100 * each.explained for each in run.curve)]
    panel = (figure := canvas(2.4)).subplots()
    panel.plot(counts, shares, "o-", color=BLUE, ms=4)
    panel.plot(len(run.states), shares[len(run.states) - 1], "o", color=VERMILION, ms=8)
    panel.set(xlabel="Number of states", ylabel="Variance explained (%)", xticks=counts)
    panel.grid(axis="y")
    return Chart.of(
        figure, list(dict(run.curve[0])), (list(dict(row).values()) for row in run.curve)
    )


def write_states(folder: Path, run: BrainStates) -> None:
    """Write ``tests.tsv``, the matrices, the report and, last, the two JSON files."""
    with house_style():
        charts = {
            "states": states_chart(run),
            "regions": regions_chart(run),
            "groups": groups_chart(run),
            "transitions": transitions_chart(run),
            "curve": curve_chart(run),
        }
    tested = [row for row in run.tests.rows if row.p_corrected is not None]
    page = render(
        Path(__file__).with_name("states.html.j2"),
        run=run,
        charts=charts,
        tested=sorted(tested, key=lambda row: (row.p_corrected, row.p_value)),
        has_missing=bool(np.isnan(run.matrices).any()),
        level=LEVEL,
        starts=STARTS,
        well_observed=WELL_OBSERVED,
        candidates=CANDIDATES,
        least_gain=LEAST_GAIN,
        clear_elbow=CLEAR_ELBOW,
    )
    save_charts(folder, charts)
    rows = ([getattr(row, name) for name in _TEST_COLUMNS] for row in run.tests.rows)
    write_atomically(folder / "tests.tsv", format_table(_TEST_COLUMNS, rows))
    np.save(matrices := io.BytesIO(), run.matrices)
    write_atomically(folder / "matrices.npy", matrices.getvalue())
    write_atomically(folder / REPORT, page)
    write_json(folder / SAVED, run.saved, indent=None)
    write_json(folder / "results.json", run, indent=None)
