import json

import numpy as np
import pytest
from scipy.stats import contingency
from sklearn.metrics import roc_auc_score

from feddose import check_study


def test_a_clean_study_is_counted_by_person(lab, run):
    rows = lab.rows(21)
    rows[20]["participant_id"] = "p0"
    lab.write("p1.tsv", lab.series(1) * [1, 1, 1, 1, 0, 0])
    status, output, _ = run("check", lab.study(rows), "--json")
    printed = json.loads(output)
    assert (status, printed["problems"]) == (0, [])
    assert printed["sites"] == {site: {"cases": 5, "controls": 5} for site in "AB"}
    site = printed["scans"]["A"]
    assert (site["scans"], site["seconds"], site["most_empty_regions"]) == (11, [120, 120], 2)
    assert (site["cases_with_empty_regions"], site["controls_with_empty_regions"]) == (0, 1)


def test_the_terminal_names_the_groups_as_the_study_does(lab, run):
    _, output, _ = run("check", lab.study(lab.rows(20)))
    assert "20 usable people (10 in the ASD group and 10 " in output
    assert "Cases" not in output


def test_every_problem_is_listed_at_once(lab, run):
    rows = lab.rows(12)
    rows[0]["age"], rows[1]["diagnosis"], rows[2]["tr"] = "old", "unsure", 2000
    lab.write("p3.tsv", lab.text(lab.series())[:-20])
    status, output, _ = run("check", lab.study(rows))
    assert status == 2
    for place in (
        "row 2: age",
        "row 3: the diagnosis",
        "p2.tsv ('p2', row 4)",
        "p3.tsv ('p3', row 5)",
    ):
        assert place in output


def test_an_unreadable_study_still_gives_json(lab, run):
    status, output, _ = run("check", lab.write("study.toml", "participants = 3"), "--json")
    assert (status, json.loads(output)["sites"], len(json.loads(output)["problems"])) == (2, {}, 1)


def test_a_study_that_cannot_train_has_a_problem(lab):
    assert "no site has 5 usable people" in check_study(lab.study()).problems[0]
    rows = [row | {"diagnosis": "ASD"} for row in lab.rows(12)]
    assert "has usable controls" in check_study(lab.study(rows)).problems[0]


def test_confounds_and_revealing_columns_are_named(lab):
    rng = np.random.default_rng(0)
    rows = lab.rows(60)
    labels = np.arange(60) % 2 == 0
    for n, (row, case) in enumerate(zip(rows, labels, strict=True)):
        row |= {
            "site": "C" if case and n < 30 else row["site"],
            "sex": "FM"[n // 2 % 2],
            "mean_fd": rng.uniform(0.1, 0.3) + 0.1 * case,
            "iq": 100 if case else "n/a",
            "ADOS": 12 if case else -9999,
            "SRS": rng.uniform(40, 50) + 30 * case,
            "height": rng.uniform(150, 180),
        }
    check = check_study(lab.study(rows))
    strengths = {item.variable: item.strength for item in check.confounds if item.notable}
    table = contingency.crosstab([row["site"] for row in rows], labels).count
    assert strengths == {
        "site": pytest.approx(contingency.association(table)),
        "motion": pytest.approx(2 * roc_auc_score(labels, [row["mean_fd"] for row in rows]) - 1),
    }
    warnings = "\n".join(check.warnings)
    assert "Site 'C' has only the ASD group" in warnings
    assert "The column 'iq' gives the diagnosis away" in warnings
    assert "give the diagnosis away: 'ADOS', 'SRS'." in warnings
    assert not check.problems


@pytest.mark.parametrize("dropped", [["diagnosis"], ["diagnosis", "site"], []], ids=str)
def test_a_study_without_cases_and_controls_is_served(lab, run, dropped):
    rows = [{key: row[key] for key in row if key not in dropped} for row in lab.rows(21)]
    rows[20] |= {"participant_id": "p0", "age": 12.5}
    study = lab.study(rows, 'site = "A"' * ("site" in dropped), diagnosis="")
    status, output, _ = run("check", study, "--out", lab.folder / "page.html")
    assert status == 0 and "20 usable people, sites" in output
    assert "Only the classifier needs a diagnosis" in output
    assert ("the codes of 'diagnosis'" in output) == (not dropped)
    assert "20 usable people" in (lab.folder / "page.html").read_text()


def test_the_scanner_within_sites_is_among_the_confounds(lab):
    rows = lab.rows(40)
    for n, row in enumerate(rows):
        is_second = (row["diagnosis"] == "ASD") == (n >= 8)
        row["scanner_vendor"] = "Siemens" if is_second else "GE"
    check = check_study(lab.study(rows), out=lab.folder / "page.html")
    (confound,) = (each for each in check.confounds if each.variable == "scanner")
    assert confound.strength == pytest.approx(0.6) and confound.p_value < 1e-3
    assert "from 20% (ge) to 80% (siemens)" in confound.comparison
    assert check.scans["A"].scanners == {"ge": 10, "siemens": 10}
    page = (lab.folder / "page.html").read_text()
    assert "own intercept" in page and "80% (siemens)" in page


def test_a_scanner_that_is_its_sites_only_one_is_no_further_confound(lab):
    rows = [
        row | {"scanner_vendor": {"A": "GE", "B": "Siemens"}[row["site"]]} for row in lab.rows(20)
    ]
    check = check_study(lab.study(rows))
    assert "scanner" not in [each.variable for each in check.confounds] and not check.notes
