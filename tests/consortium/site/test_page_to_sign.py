"""The page to sign speaks only of what its plan does."""

import html
import re

import pytest

from feddose.consortium import member


@pytest.mark.parametrize(
    ("tasks", "said", "unsaid"),
    [
        (
            '[tasks.train]\nmethod = "confounds"\n[reporting]\ncase_name = "ASD"',
            "tells the ASD group from controls|12 in the ASD group|secure aggregation|"
            "or connectivity matrices|Masks do not stop|Unlimited",
            "random noise|--keep-own-results",
        ),
        (
            '[tasks.associate]\nformula = "age"',
            "could rebuild|--keep-own-results",
            "train a model|random noise",
        ),
        ("[tasks.export]\n[privacy]", "sends nothing", "rebuild|Sums over|Unlimited|epsilon"),
        (
            "[tasks.evaluate]\n[privacy]\nepsilon = 3",
            "is private|5 folds|<b>epsilon 7.12</b> in all|its cap, which is 10",
            "rebuild|Unlimited|largely recover|--most-epsilon",
        ),
        (
            "[tasks.evaluate]\n[privacy]\nepsilon = 5",
            "too little to protect much|largely recover|--most-epsilon 12",
            "rebuild|Unlimited",
        ),
    ],
)
def test_the_page_follows_the_plan(make_direct, synthetic_study, tmp_path, tasks, said, unsaid):
    direct = make_direct(tmp_path, synthetic_study)
    direct.propose(tasks, approvers=[])
    page = member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    page = html.unescape(page)
    assert [each for each in said.split("|") if each not in page] == []
    assert [each for each in unsaid.split("|") if each in page] == []


def test_the_page_of_an_exact_plan_opens_with_the_risk_and_has_the_leads_terms(direct):
    terms = 'ethics = "Committee 2026/114"\nretention = "Five years"'
    direct.propose(f'{terms}\n[tasks.train]\nmethod = "confounds"', approvers=[])
    page = member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    words = html.unescape(re.sub(r"<[^>]+>", "", page.partition("<main>")[2])).strip()
    assert words.startswith(
        "The lead, or another site, could rebuild the participants' brain connectivity and "
        "diagnoses."
    )
    assert "Ethics approval: Committee 2026/114" in words and "are kept: Five years" in words
