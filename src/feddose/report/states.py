"""The coordinator's files of ``states``. They need totals alone."""

import io
from pathlib import Path

import numpy as np

from feddose.dynamics.kmeans import CANDIDATES, CLEAR_ELBOW, LEAST_GAIN
from feddose.dynamics.requests import STARTS
from feddose.dynamics.results import SAVED, BrainStates, StateTest
from feddose.files import format_table, write_atomically, write_json
from feddose.linear.fit import LEVEL
from feddose.report import states_charts as draw
from feddose.report.drawing import house_style, save_charts
from feddose.report.page import REPORT, render


def write_states(folder: Path, run: BrainStates) -> None:
    with house_style():
        charts = {
            "states": draw.states_chart(run),
            "regions": draw.regions_chart(run),
            "groups": draw.groups_chart(run),
            "transitions": draw.transitions_chart(run),
            "curve": draw.curve_chart(run),
        }
    tested = [row for row in run.tests.rows if row.p_corrected is not None]
    page = render(
        "states.html.j2",
        run=run,
        charts=charts,
        tested=sorted(tested, key=lambda row: (row.p_corrected, row.p_value)),
        has_missing=bool(np.isnan(run.matrices).any()),
        level=LEVEL,
        starts=STARTS,
        candidates=CANDIDATES,
        least_gain=LEAST_GAIN,
        clear_elbow=CLEAR_ELBOW,
    )
    save_charts(folder, charts)
    rows = (list(dict(row).values()) for row in run.tests.rows)
    write_atomically(folder / "tests.tsv", format_table(list(StateTest.model_fields), rows))
    np.save(matrices := io.BytesIO(), run.matrices)
    write_atomically(folder / "matrices.npy", matrices.getvalue())
    write_atomically(folder / REPORT, page)
    write_json(folder / SAVED, run.saved, indent=None)
    write_json(folder / "results.json", run, indent=None)
