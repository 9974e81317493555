"""``associate --epsilon`` on one machine, whose whole folder may be published."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose.analyses.associate.task import Associate
from feddose.core.errors import InputError
from feddose.federation import noise
from feddose.federation.private import PrivateRequest

FORMULA = "diagnosis + age + sex + mean_fd"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "study"
    path = feddose.simulate(folder, sites=3, people_per_site=50, regions=12, volumes=80, effect=0.6)
    table = pd.read_table(folder / "participants.tsv")
    table["score"], table["hand"] = np.arange(150) % 30, np.resize([*"RRLLA"], 150)
    table["kin"] = np.arange(150) // 2
    table.to_csv(folder / "participants.tsv", sep="\t", index=False)
    return path


def test_it_gives_the_tested_terms_with_intervals_and_finds_a_planted_pair(study, tmp_path):
    result = feddose.associate(study, tmp_path, formula=FORMULA, epsilon=300, jobs=1)
    pairs, edges = (pd.read_table(tmp_path / f"{name}.tsv") for name in ("network_pairs", "edges"))
    assert set(pairs.term) == set(edges.term) == {"diagnosis"}
    first = pairs.iloc[0]
    assert {first.network_a, first.network_b} == {"Somatomotor", "DorsalAttention"}
    assert 0 < first.low < first.estimate < first.high and first.p_corrected < 0.01
    page = (tmp_path / "report.html").read_text()
    assert "epsilon 300" in page and "too large to mean much" in page and "HC3" not in page
    assert any("epsilon 300" in line for line in Associate.summary(result, tmp_path))


def test_nothing_but_the_noisy_sums_and_the_head_counts_enters_its_files(
    study, tmp_path, monkeypatch
):
    """With the sums held fixed, other people give the same files."""
    other = shutil.copytree(study.parent, tmp_path / "study") / study.name
    table = pd.read_table(path := other.with_name("participants.tsv"))
    table.loc[:3, "age"], table.loc[5:40, "sex"] = np.nan, "F"
    np.save(other.parent / table.timeseries[7], np.zeros((9, 12)))
    shutil.copy(other.parent / table.timeseries[9], other.parent / table.timeseries[10])
    table.to_csv(path, sep="\t", index=False)
    sums, exact, files = {}, PrivateRequest.exact, []
    monkeypatch.setattr(noise, "draw", lambda scale, size: np.zeros(size, int))
    monkeypatch.setattr(
        PrivateRequest,
        "exact",
        lambda self, site, memory: sums.setdefault(
            (self.at.round, site.name), exact(self, site, memory)
        ).copy(),
    )
    for at, each in enumerate([study, other]):
        result = feddose.associate(
            each, out := tmp_path / str(at), formula=FORMULA, epsilon=8, jobs=1
        )
        files.append({p.relative_to(out): p.read_bytes() for p in out.rglob("*") if p.is_file()})
    assert files[0] == files[1] and not any("excluded" in str(name) for name in files[0])
    stored = json.loads((out / "association.json").read_text())
    assert (stored["people"], stored["left_out"], stored["excluded"]) == (150, None, {})
    assert "does not bear single edges" in (out / "report.html").read_text() and not result.edges


def test_public_levels_and_bounds_come_from_the_study_file(study, tmp_path):
    sets = ["bounds.Score=[0, 40]", 'levels.hand=["R", "L", "A"]', "bounds.unused=[0, 1]"]
    asked = {"formula": "hand + score", "test": ["hand", "score"], "overrides": sets}
    result = feddose.associate(study, tmp_path, epsilon=300, jobs=1, **asked)
    contrasts = ["any of L, A - R", "L - R", "A - R", "per unit of score"]
    assert [each.contrast for each in result.terms if each.has_test] == contrasts


def test_a_study_that_is_too_small_is_told_so(study, tmp_path):
    result = feddose.associate(study, tmp_path, formula=FORMULA, epsilon=0.3, jobs=1)
    assert any("150 people are too few for epsilon 0.3" in each for each in result.warnings)
    assert not result.significant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "score"}, r"'score' needs a public range.*\[bounds\]"),
        ({"formula": "C(hand)"}, "levels of 'hand' must be public"),
        ({"formula": "score", "overrides": ["bounds.score=[9, 1]"]}, "lowest value first"),
        ({"formula": "hand", "overrides": ["bounds.hand=[0, 1]"]}, "holds words"),
        ({"formula": "age", "measure": "logarithm"}, "no private form"),
        ({"formula": "age", "overrides": ["columns.family=kin"]}, "cannot cluster relatives"),
    ],
)
def test_what_has_no_private_form_is_refused(study, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        feddose.associate(study, tmp_path / "out", epsilon=3, jobs=1, **options)
