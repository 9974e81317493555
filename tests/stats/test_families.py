"""A new family of responses is one file. The study is synthetic."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import feddose
from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.result import Association
from feddose.analyses.associate.task import Associate
from feddose.analyses.task import Scope
from feddose.cohort.setup import Agreement
from feddose.core.files import read_json
from feddose.core.wire import decode_stored, encode
from feddose.stats import families

THE_FILE = """
import numpy as np

from feddose.stats.families import Family
from feddose.stats.families.edges import EdgeTable


class WholeBrain(Family):
    about = "the mean of all connections"
    name, title = "whole_brain", "The whole brain"
    definition = "Mean connectivity was the mean of all the edges."

    def labels(self, connectome):
        return {"summary": ["mean connectivity"]}

    def size(self, agreement):
        return 1

    def table(self, site, memory):
        edges = EdgeTable(site.people, self.measure)[np.arange(len(site.people)), :]
        return np.nanmean(edges, axis=1, keepdims=True, dtype=float)


FAMILY = WholeBrain
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of ``associate``, with that file as if it lay in ``stats/families``."""
    root = tmp_path_factory.mktemp("family")
    (root / "whole_brain.py").write_text(THE_FILE)
    study = feddose.simulate(root / "study", sites=3, people_per_site=20, regions=12, volumes=80)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "__path__", [*families.__path__, str(root)])
        options = {"formula": "diagnosis + age", "permutations": 99, "jobs": 1}
        yield study, root / "out", feddose.associate(study, root / "out", **options)
    del sys.modules[f"{families.__name__}.whole_brain"]


def test_its_table_has_statsmodels_estimates(finished):
    study, out, _ = finished
    people = pd.read_table(study.with_name("participants.tsv"))
    scans = (np.corrcoef(np.load(study.parent / name).T) for name in people["timeseries"])
    people["y"] = [np.arctanh(scan[np.triu_indices(12, 1)]).mean() for scan in scans]
    people["diagnosis"] = (people["diagnosis"] == "case") * 1
    fit = smf.ols("y ~ diagnosis + age + site", people).fit(cov_type="HC3")
    table, pairs = (pd.read_table(out / f"{name}.tsv") for name in ("whole_brain", "network_pairs"))
    assert list(table) == ["summary", *list(pairs)[3:]] and table["p_corrected"].notna().all()
    np.testing.assert_allclose(table["estimate"], fit.params[table["term"]], 1e-4)
    np.testing.assert_allclose(table["standard_error"], fit.bse[table["term"]], 1e-4)
    assert len(pd.read_table(out / "whole_brain_site_effects.tsv")) == 2 * 3


def test_it_has_its_part_of_the_report_and_of_the_summary(finished):
    _, out, result = finished
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.count("<h3>The whole brain</h3>") == 1 and "The whole brain (corrected p" in page
    assert ">mean connectivity<" in page and "was the mean of all the edges" in page
    is_found = result.rows("whole_brain")[0].is_significant
    assert (out / "figures" / "whole_brain_forest_1.svg").exists() == is_found
    assert (
        "The whole brain (corrected p <= 0.05)" in list(Associate.summary(result, out))[-1].header
    )


def test_its_rows_are_stored_and_sent(finished):
    _, out, result = finished
    stored = json.loads((out / "association.json").read_text())["whole_brain"]
    assert [row["summary"] for row in stored] == ["mean connectivity"] * 2
    sent = decode_stored(encode(result), [Association])
    for copy in sent, read_json(out / "association.json", Association, "one"):
        assert copy.rows("whole_brain") == result.rows("whole_brain")


def test_a_site_approves_its_requests(finished):
    result = finished[2]
    scope = Scope("Synthetic", Agreement(settings=result.settings, atlas=result.atlas), ("a", "b"))
    kinds = Associate(AssociateOptions(formula="age"), scope).mandate().request_types
    told = {kind.wire_name: kind.tells for kind in kinds if "WholeBrain" in kind.wire_name}
    steps = "Products", "Errors", "SignFlips", "Heterogeneity", "OwnRows"
    assert list(told) == [f"AskWholeBrain{step}" for step in steps]
    assert all("the mean of all connections" in words for words in told.values())
