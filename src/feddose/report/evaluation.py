"""The report of an evaluation. It needs the results alone, so a coordinator can write it."""

from functools import partial
from pathlib import Path

from feddose.analyses.evaluate.run import leading
from feddose.core.files import write_atomically
from feddose.learning.scoring.number_metrics import through_diagnosis
from feddose.learning.scoring.results import Results
from feddose.learning.scoring.tally import DRAWS
from feddose.report import evaluation_charts as answer
from feddose.report import evaluation_charts as draw
from feddose.report import shown
from feddose.report.drawing import house_style, save_charts
from feddose.report.page import REPORT, render


def write_evaluation_report(folder: Path, results: Results) -> None:
    """Write ``report.html`` and ``figures/``."""
    lead = leading(results.methods)
    if results.epsilon_of_results is not None:
        page = render("private_evaluation.html.j2", run=results, lead=lead, charts={})
        write_atomically(folder / REPORT, page, private=True)
        return
    with house_style():
        charts = {
            "predicted": draw.predicted_chart(results, lead),
            "methods": draw.methods_chart(results),
            "sites": draw.sites_chart(results, lead),
            "roc_and_calibration": draw.curves_chart(results, lead),
            "training": draw.training_chart(results, lead),
            "scanner_probe": draw.probe_chart(results),
            "permutations": answer.permutation_chart(results),
            "gains": answer.gains_chart(results),
            "learning_curve": answer.learning_chart(results),
        }
    sections: list[str] = []

    def section(title: str) -> str:
        """The checklist points only to those that the page has."""
        sections.append(title)
        return title

    page = render(
        "number.html.j2" if results.outcome.is_number else "evaluation.html.j2",
        run=results,
        lead=lead,
        methods=shown.shown_methods(results),
        shown=partial(shown.shown_metrics, results),
        several=shown.has_several_sites(results),
        within=shown.within_sites(results),
        site_columns=shown.site_columns(results.sites, results.settings),
        section=section,
        sections=sections,
        charts=charts,
        draws=DRAWS,
        through_diagnosis=through_diagnosis(results.methods[lead]),
    )
    save_charts(folder, charts)
    write_atomically(folder / REPORT, page, private=True)
