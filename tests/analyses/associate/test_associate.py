"""``associate`` on one machine, from files."""

import json
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import tomli_w

import feddose
from feddose.connectivity import cache
from feddose.core.errors import InputError
from feddose.core.files import verified
from feddose.study.scans.reading import ScanReader

FORMULA = "diagnosis*sex + age + mean_fd"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("associate") / "study"
    path = feddose.simulate(folder, sites=3, people_per_site=24, regions=12, volumes=80, effect=0.5)
    regions = pd.read_csv(folder / "regions.tsv", sep="\t")
    regions[["x", "y", "z"]] = np.random.default_rng(0).uniform(-40, 40, (12, 3))
    regions.to_csv(folder / "regions.tsv", sep="\t", index=False)
    return path


def people_of(study):
    return pd.read_csv(study.with_name("participants.tsv"), sep="\t")


def edited(study, folder, table=None, text=None):
    copy = shutil.copytree(study.parent, folder / "study") / study.name
    if table is not None:
        table.to_csv(copy.with_name("participants.tsv"), sep="\t", index=False)
    copy.write_text(study.read_text() if text is None else text)
    return copy


@pytest.fixture(scope="module")
def finished(study):
    out = study.parent.with_name("out")
    return feddose.associate(study, out, formula=FORMULA, permutations=199, jobs=1), out


def test_the_table_of_edges_is_statsmodels_on_fisher_z_from_the_files(study, finished):
    table, edges = people_of(study), pd.read_csv(finished[1] / "edges.tsv", sep="\t")
    scans = [np.corrcoef(np.load(study.parent / name).T) for name in table["timeseries"]]
    table = table.assign(diagnosis=table["diagnosis"] == "case", sex=table["sex"] == "F")
    columns = ["diagnosis", "sex", "age", "mean_fd"]
    table[columns] = table[columns].astype(float) - table[columns].mean()
    ids = pd.read_csv(study.with_name("regions.tsv"), sep="\t")["id"].tolist()
    assert len(edges) == 66 * 5
    for (a, b), rows in list(edges.groupby(["region_a", "region_b"]))[::13]:
        table["z"] = [np.arctanh(scan[ids.index(a), ids.index(b)]) for scan in scans]
        fit = smf.ols(f"z ~ {FORMULA} + site", table).fit(cov_type="HC3")
        np.testing.assert_allclose(rows["standard_error"], fit.bse[rows["term"]], 1e-4)
        gaps = (rows["estimate"].to_numpy() - fit.params[rows["term"]]) / fit.bse[rows["term"]]
        assert gaps.abs().max() < 1e-4
        assert (rows["people"] == 72).all() and rows["i_squared"].between(0, 1).all()


def test_the_planted_pair_is_found_and_every_file_is_whole(finished):
    found, out = finished
    first = pd.read_csv(out / "network_pairs.tsv", sep="\t").iloc[0]
    assert {first["network_a"], first["network_b"]} == {"Somatomotor", "DorsalAttention"}
    assert (first["term"], first["p_corrected"]) == ("diagnosis", 1 / 200)
    assert 0 < first["low"] < first["estimate"] < first["high"]
    assert {row.measure for row in found.network_pairs} >= {"strength", "drift", "fluctuation"}
    sites = pd.read_csv(out / "site_effects.tsv", sep="\t").head(3)
    assert sites["site"].tolist() == list(found.sites) and (sites["without_site"] > 0).all()
    stored = json.loads((out / "association.json").read_text())
    assert "sha256" in stored and verified(stored, out)["format_version"] == 1
    page = (out / "report.html").read_text()
    assert all(words in page for words in ("Site by site", "Fisher's z", "HC3", "199 resamples"))


def test_a_study_without_a_diagnosis_takes_its_options_from_its_file(study, tmp_path, monkeypatch):
    table = people_of(study).drop(columns="diagnosis")
    table["=arm"] = np.resize(["<b>x", "y", "z", None], 72)
    options = {"model": {"dynamic": False}, "tasks": {"associate": {"formula": "`=arm` + age"}}}
    kept = {k: own for k, own in tomllib.loads(study.read_text()).items() if k != "diagnosis"}
    text = tomli_w.dumps(kept | options)
    monkeypatch.setenv("FEDDOSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "summarise", lambda scans, *_: [] if not scans else 1 / 0)
    found = feddose.associate(
        edited(study, tmp_path, table, text), tmp_path / "out", permutations=19
    )
    assert [each.term for each in found.terms] == ["=arm", "=arm[y]", "=arm[z]", "age"]
    assert (found.people, found.left_out, found.measures) == (54, 18, ("strength",))
    assert "\t'=arm[y]\t" in (tmp_path / "out" / "edges.tsv").read_text()
    assert "<b>x" not in (tmp_path / "out" / "report.html").read_text()


def test_one_site_has_no_heterogeneity_and_a_few_carriers_are_warned_of(study, tmp_path):
    table = people_of(study).assign(site="one", rare=np.arange(72) < 5)
    table.loc[10, "diagnosis"] = None
    copy = edited(study, tmp_path, table)
    found = feddose.associate(
        copy, tmp_path / "out", formula="rare + diagnosis", measure="logarithm"
    )
    assert (found.people, found.left_out) == (71, 1)
    assert any("A few people carry the term 'rare'" in warning for warning in found.warnings)
    assert np.isnan(found.edges["i_squared"]).all()
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Site by site" not in page and "I²" not in page and "each site" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "diagnosis + agee"}, "no column 'agee'"),
        ({"formula": "age + scanner_vendor"}, "'scanner_vendor' cannot be estimated"),
        ({"formula": "age +"}, "ends too soon"),
        ({}, "There is no formula"),
        ({"formula": "age", "permutations": 0}, "--permutations"),
        ({"formula": "age", "measure": "tangent"}, "measure is 'tangent'"),
        ({"formula": "age", "overrides": ["tasks.associate.fromula=1"]}, "unknown key"),
    ],
)
def test_a_mistake_is_refused_before_any_scan_is_read(
    study, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(ScanReader, "read")
    with pytest.raises(InputError, match=message):
        feddose.associate(study, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_mistyped_number_does_not_make_a_factor(study, tmp_path):
    table = people_of(study).assign(score=["1O", *np.resize([1, 2, 3, 4], 71)])
    with pytest.raises(InputError, match="'score' holds numbers, and also '1O'"):
        feddose.associate(edited(study, tmp_path, table), tmp_path / "out", formula="score")


def test_the_command_imports_no_pytorch(study, tmp_path, run_python):
    code = (
        "import sys, feddose.cli\n"
        "try: feddose.cli.main()\n"
        "finally: assert not {'torch', 'nilearn', 'scipy.stats'} & {*sys.modules}"
    )
    ended = run_python("-c", code, "associate", study, "--formula", "diagnosis", "--out", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert "72 people at 3 sites" in ended.stdout
    assert (tmp_path / "figures" / "glass_brain_1.svg").stat().st_size > 10_000
