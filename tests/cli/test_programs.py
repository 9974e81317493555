"""Whole programs, each in a process of its own."""

import re
from pathlib import Path

import pytest

import feddose

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def test_the_demo_prints_its_table_and_names_its_report(run_python, tmp_path):
    done = run_python("-m", "feddose", "demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"feddose classified ([\d.]+)%", done.stdout)[1]) > 70
    assert "Synthetic" in done.stdout
    assert "Evaluating feddose" in done.stderr
    assert (tmp_path / done.stdout.split()[-1]).is_file()


@pytest.fixture(scope="module")
def printed(run_python, tmp_path_factory):
    """What each example prints. They share a process, since its imports outlast most of them."""
    run = "runpy.run_path(name, run_name='__main__'); print('@')"
    script = f"import runpy\nfor name in {[*map(str, EXAMPLES)]}: {run}"
    done = run_python("-c", script, cwd=tmp_path_factory.mktemp("examples"))
    assert done.returncode == 0, done.stderr
    return dict(zip(EXAMPLES, done.stdout.split("@\n"), strict=False))


#: By each example's number: what it prints, with each score that must show the planted effect.
SCORES = {
    "01": [r"AUC at unseen synthetic sites: (\S+)"],
    "02": [r"unseen site: \[(\S+) +(\S+) +([\d.]+) *\]", r"Pooled logistic regression: (\S+)"],
    "03": [r"AUC on synthetic recordings: (\S+)"],
    "04": [r"fedmedian: AUC (\S+)", r"fedavg: AUC (\S+)"],
    "05": [r"AUC on synthetic people: (\S+)", r"AUC elsewhere: (\S+)"],
}
#: And what shows that it ran to its end.
ENDINGS = {
    "01": r"probability",
    "02": r"The better window: {'window': [48]0\.0}",
    "05": r"(?s)labels: p = 0\.0[0-4].*Brier.*evaluation.report\.html.*validation.report\.html",
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.long
def test_an_example_runs_and_finds_its_effect(example, printed):
    text, number = printed[example], example.name[:2]
    scores = [
        float(each) for pattern in SCORES[number] for each in re.search(pattern, text).groups()
    ]
    assert min(scores) > 0.65, text
    assert re.search(ENDINGS.get(number, ""), text), text


def test_help_imports_no_heavy_library(run_python):
    done = run_python("-X", "importtime", "-m", "feddose", "--help")
    assert "evaluate" in done.stdout
    assert not re.search(r"\| +(numpy|torch|pandas|pydantic|sklearn)$", done.stderr, re.MULTILINE)


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(feddose, name).__doc__ for name in feddose.__all__)
