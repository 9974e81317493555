"""Both reports, of a synthetic study whose names try to be markup, formulas and mathematics."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from feddose import evaluate, train
from feddose.analyses.explain.result import read_explanation
from feddose.cli import make_app
from feddose.cohort.outcome import BINARY
from feddose.learning.scoring.metrics import blank_result
from feddose.learning.scoring.results import read_results
from feddose.learning.trained import CARD
from feddose.report.evaluation import write_evaluation_report
from feddose.study.simulate import simulate

NAMES = ("<b>Köln</b>", "$x_^$", "=1+1")
QUICK = ["training.rounds=1", "training.head_rounds=3"]
REPORTS = ("evaluation", "explanation", "large", "empty")


def _study(folder):
    study = simulate(folder, sites=4, people_per_site=24, regions=24, volumes=90)
    people = pd.read_csv(folder / "participants.tsv", sep="\t")
    people["site"] = np.repeat([*NAMES, "東京" + "W" * 120], 24)
    people.loc[0, "participant_id"] = "<script>throw(1)</script>"
    short = folder / people.timeseries[0]
    np.save(short, np.load(short)[:10])
    people.to_csv(folder / "participants.tsv", sep="\t", index=False)
    regions = pd.read_csv(folder / "regions.tsv", sep="\t")
    regions["network"] = regions.network.replace(["Visual", "Limbic", "Default"], list(NAMES))
    regions[["x", "y", "z"]] = np.random.default_rng(0).uniform(-40, 40, (24, 3))
    regions.to_csv(folder / "regions.tsv", sep="\t", index=False)
    text = study.read_text(encoding="utf-8").replace("Synthetic study", f"Synthetic {NAMES[0]}")
    study.write_text(text, encoding="utf-8")
    return study


def _stretched(results):
    """To 100 sites and 15 methods."""
    result, site = results.methods["feddose"], NAMES[1]
    sites = [f"site {number}" for number in range(100)]
    wide = result.model_copy(update={"by_site": dict.fromkeys(sites, result.by_site[site])})
    methods = {f"method-{number}": wide for number in range(15)}
    described = dict.fromkeys(sites, results.sites[site])
    return results.model_copy(update={"methods": methods, "sites": described})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDDOSE_CACHE", str(folder / "cache"))
        study = _study(folder / "study")
        options = {"overrides": QUICK, "jobs": 1}
        results = evaluate(
            study, folder / "evaluation", methods=["feddose", "local"], folds=2, **options
        )
        train(study, folder / "model", exact=True, **options)
        words = ["explain", str(study), "--out", str(folder / "explanation"), "--jobs", "1"]
        words += ["--permutations", "99", *(word for each in QUICK for word in ("--set", each))]
        assert "report.html" in CliRunner().invoke(make_app(), words, catch_exceptions=False).stdout
    write_evaluation_report(folder / "large", _stretched(results))
    nothing = blank_result([], BINARY)
    empty = {"methods": {"local": nothing}, "confounds": nothing, "comparisons": ()}
    write_evaluation_report(folder / "empty", results.model_copy(update=empty))
    return folder


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("report", REPORTS)
def test_a_browser_finds_no_error_no_request_and_no_overflow(folder, browser, report):
    page, address, faults = browser.new_page(), (folder / report / "report.html").as_uri(), []
    page.context.set_offline(True)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda sent: sent.url.startswith((address, "data:")) or faults.append(sent))
    page.goto(address)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    # A phone may scroll a table sideways. A screen and the text of an A4 page may not.
    for media, width, boxes in [
        ("screen", 1280, "*"),
        ("print", 672, "*"),
        ("screen", 375, "html"),
    ]:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 900})
        overflowing = "all => all.filter(e => e.clientWidth && e.scrollWidth > e.clientWidth + 1)"
        assert page.locator(boxes).evaluate_all(f"{overflowing}.map(e => e.tagName)") == []
    assert not faults
    assert page.locator("h1").inner_text() == f"Synthetic {NAMES[0]}"
    assert page.locator("script, td b, h1 b").count() == 0
    if report != "large":
        assert all(name in page.locator("body").inner_text() for name in NAMES)
    page.close()


@pytest.mark.parametrize(
    "figure",
    ["evaluation/figures/sites"]
    + [
        f"explanation/figures/{name}" for name in ("network_matrix", "strata", "circle", "coupling")
    ],
)
def test_names_stay_text_in_figures(folder, figure):
    drawn = " ".join(ElementTree.parse(folder / f"{figure}.svg").getroot().itertext())
    assert all(name in drawn for name in NAMES)


def test_every_figure_lies_beside_its_table_and_no_cell_is_a_formula(folder):
    for report, count in [("evaluation", 6), ("explanation", 7)]:
        figures = list((folder / report / "figures").glob("*.svg"))
        assert len(figures) == count
        assert all(len(pd.read_csv(each.with_suffix(".tsv"), sep="\t")) for each in figures)
        for table in (folder / report).rglob("*.tsv"):
            assert not re.search(r'(^|\t)"?=', table.read_text(encoding="utf-8"), re.MULTILINE)


@pytest.mark.parametrize(("name", "views"), [("circle", 1), ("glass_brain", 3)])
def test_pictures_of_edges_dot_those_that_are_not_significant(folder, name, views):
    figure = folder / "explanation" / "figures" / f"{name}.svg"
    passed = pd.read_csv(figure.with_suffix(".tsv"), sep="\t").q_value <= 0.05
    assert passed.any() and not passed.all() and passed.is_monotonic_decreasing
    legend = name == "circle"
    assert figure.read_text(encoding="utf-8").count("dasharray") == views * sum(~passed) + legend


def test_names_stay_text_on_the_model_card(folder):
    card = (folder / "model" / CARD).read_text(encoding="utf-8")
    assert r"| \<b\>Köln\</b\> |" in card
    assert r"| \$x\_^\$ |" in card


def test_the_evaluation_report_states_the_runs_own_figures_and_settings(folder):
    results = read_results(folder / "evaluation" / "results.json")
    page = (folder / "evaluation" / "report.html").read_text(encoding="utf-8")
    accuracy = results.methods["feddose"].metrics["accuracy"].value
    for words in (f"classified {accuracy:.1%} of 95 people", "1 federated round.", "2 folds"):
        assert words in page
    assert "--set training.rounds=1" in page
    assert "throw(1)" not in page
    assert "gave no results" in (folder / "empty" / "report.html").read_text(encoding="utf-8")


def test_the_tables_of_explain_keep_their_promised_form(folder):
    out = folder / "explanation"
    pairs, strata, edges = (
        pd.read_csv(out / f"{name}.tsv", sep="\t") for name in ("network_pairs", "strata", "edges")
    )
    promised = ["network_a", "network_b", "effect", "stability", "p_value"]
    assert list(pairs.columns[:5]) == promised
    assert len(pairs) == 21
    assert pairs.p_value.is_monotonic_increasing
    assert pairs.effect.abs().idxmax() == 0
    assert set(promised) < set(strata.columns)
    assert (strata.groupby(["kind", "stratum"]).size() == 21).all()
    assert len(edges) == 24 * 23 // 2
    assert {edges.network_a[0], edges.network_b[0]} == {"Somatomotor", "DorsalAttention"}
    attention = pd.read_csv(out / "attention.tsv", sep="\t").groupby(["kind", "stratum"]).cases
    np.testing.assert_allclose(attention.sum(), 1, atol=1e-4)
    saved = read_explanation(out / "explanation.json")
    assert saved.network_pairs[0].effect == pytest.approx(pairs.effect[0], rel=1e-5)
