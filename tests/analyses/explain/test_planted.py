"""The whole of ``explain`` on synthetic time series with a known truth."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose.analyses.explain.options import ExplainOptions
from feddose.analyses.explain.report import write_explanation
from feddose.analyses.explain.task import Explain
from feddose.analyses.task import Scope
from feddose.cohort.holding import atlas_of, synthetic_cohort
from feddose.cohort.setup import Agreement
from feddose.core.errors import InputError
from feddose.core.progress import silent
from feddose.core.wire import decode, encode
from feddose.federation.coordinator import Fault
from feddose.federation.request import Withheld
from feddose.federation.simulation import LocalChannel, simulate_consortium
from feddose.learning.methods.feddose import FedDOSE
from feddose.stats import requests
from feddose.stats.rows import LEVEL
from feddose.study.simulate import Scenario
from feddose.study.spec.settings import Settings

QUICK = Settings.model_validate({"training": {"rounds": 1, "head_rounds": 4}})
PLANTED, SCANNER = {"Somatomotor", "DorsalAttention"}, {"Visual", "Limbic"}


def ends(row):
    return {row.network_a, row.network_b}


def cohort_of(**options):
    size = {"sites": 3, "people_per_site": 40, "regions": 24, "volumes": 120}
    return synthetic_cohort(Scenario(**size | options), QUICK)


@dataclass(frozen=True)
class Through(LocalChannel):
    """A channel that passes each request to ``step``."""

    step: object

    def answer(self, site, request):
        return self.step(self.members[site], request)


def explained(cohort, step=None, jobs=1):
    with simulate_consortium(cohort, jobs) as simulation:
        federation = simulation.federation
        if step:
            federation.channel = Through(simulation.sites, federation.channel.executor, step)
        scope = Scope("Synthetic", cohort.agreement, tuple(simulation.sites))
        return Explain(ExplainOptions(permutations=199), scope).run(federation, silent)


@pytest.fixture(scope="module")
def confounded():
    # The first site has only controls, the last only cases, and the scanner follows suit.
    cohort = cohort_of(sites=5, confounding=1.0, scanner_effect=0.5)
    return cohort, explained(cohort)


def test_the_planted_pair_comes_first_and_holds_across_sites(confounded):
    first = confounded[1].network_pairs[0]
    assert ends(first) == PLANTED
    assert first.p_value == 1 / 200
    assert first.effect > 1
    assert (first.stability, first.agreement, first.scope) == (1, 1, "across sites")
    assert first.pattern > 0.5
    assert first.motion_adjusted_p <= LEVEL


def test_a_confounded_scanner_effect_is_not_reported_as_disease(confounded):
    found = confounded[1]
    assert not [row for row in found.significant if ends(row) & SCANNER]
    assert list(found.compared) == ["site02", "site03", "site04"]
    assert any("site01, site05" in warning for warning in found.warnings)


def test_the_report_tells_those_compared_from_those_in_the_regression(confounded, tmp_path):
    write_explanation(tmp_path, confounded[1])
    cohort = (tmp_path / "report.html").read_text().split("The people in the regression")[1]
    assert "The effects compare 120 people" in cohort and "<td>200</td>" in cohort


def test_the_model_rests_on_the_planted_effect(confounded):
    passed = [name for name, check in confounded[1].checks.items() if check.passed]
    assert passed == ["edge deletion", "pair deletion", "random weights"]


def test_the_strata_show_each_pairs_static_measure(confounded, tmp_path):
    write_explanation(tmp_path, found := confounded[1])
    strata, every = (
        pd.read_csv(tmp_path / f"{name}.tsv", sep="\t") for name in ("strata", "strata_measures")
    )
    measures = strata.groupby(["network_a", "network_b"])["measure"]
    first = found.network_pairs[0]
    assert (measures.nunique() == 1).all() and len(every) == 3 * len(strata) == len(found.strata)
    assert measures.first()[first.network_a, first.network_b] == first.measure
    assert (strata["low"] < strata["effect"]).all() and (strata["effect"] < strata["high"]).all()


def test_adjusting_for_motion_leaves_its_correlations(planted):
    quick = ["training.rounds=1", "training.head_rounds=2"]
    plain, adjusted = (
        explained(planted(0, [40], motion=2, regions=12, overrides=[*quick, *more]))
        for more in ([], ['analysis.adjust_for=["mean_fd"]'])
    )
    expected, found = (
        {(r.network_a, r.network_b, r.measure): r.motion_correlation for r in run.findings}
        for run in (plain, adjusted)
    )
    assert found == pytest.approx(expected) and max(map(abs, found.values())) > 0.3
    assert adjusted.motion_effect == pytest.approx(plain.motion_effect)


def test_a_number_is_explained_without_a_diagnosis(tmp_path):
    size = {"sites": 2, "people_per_site": 40, "regions": 12, "volumes": 80}
    study = feddose.simulate(tmp_path / "study", **size, effect=0.5)
    table = pd.read_csv(path := study.with_name("participants.tsv"), sep="\t")
    noise = np.random.default_rng(0).normal(0, 10, 80)
    table["score"] = 900 - 100 * (table.pop("diagnosis") == "case") + noise
    table.to_csv(path, sep="\t", index=False)
    study.write_text('participants = "participants.tsv"\nregions = "regions.tsv"')
    quick = ["training.rounds=1", "training.head_rounds=4"]
    out = tmp_path / "out"
    found = feddose.explain(study, out, outcome="score", permutations=99, overrides=quick, jobs=1)
    first = found.significant[0]
    assert ends(first) == PLANTED and first.low < first.effect < first.high < -0.3
    assert found.beats_chance and found.within_site_r > 0.4 and found.within_site_auc is None
    assert "age" in found.covariates and "--outcome score" in found.command
    assert feddose.read_explanation(out / "explanation.json").findings == found.findings
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "AUC" not in page and "cases" not in page.lower()


def test_the_result_is_the_same_through_bytes_and_on_two_cores(confounded):
    kinds = set()

    def through_bytes(site, request):
        kinds.add(type(request))
        reply = site.handle(decode(encode(request), [type(request)]))
        return decode(encode(reply), [request.reply_type, Withheld])

    cohort, found = confounded
    assert explained(cohort, through_bytes, jobs=2).model_dump() == found.model_dump()
    assert {kind.reply_type.__name__ for kind in kinds if not kind.summed} == {
        "Description",
        "Done",
        "SiteFindings",
    }


def test_without_an_effect_nothing_is_found_and_deletion_does_not_pass():
    found = explained(cohort_of(effect=0.0))
    assert not found.significant
    assert not found.checks["edge deletion"].passed


def test_a_model_of_other_edges_fails_the_checks(monkeypatch):
    fit = FedDOSE.fit

    def misplaced(self, coordinator):
        model = fit(self, coordinator)
        return model.with_weights(edge_filter=np.roll(model.edge_filter, 150, 1))

    monkeypatch.setattr(FedDOSE, "fit", misplaced)
    found = explained(cohort_of())
    assert ends(found.significant[0]) == PLANTED
    assert not any(check.passed for check in found.checks.values())


def test_an_effect_of_children_is_found_in_their_band_and_differs_from_the_others():
    found = explained(cohort_of(people_per_site=70, effect=0.35, effect_under_age=12.0))
    rows = [r for r in found.strata if r.kind == "age" and ends(r) == PLANTED]
    by_band = {row.stratum: row for row in rows if row.measure == "strength"}
    assert [band for band, row in by_band.items() if row.p_value <= LEVEL] == ["under 12"]
    assert by_band["under 12"].difference_p <= LEVEL
    assert "age" in found.network_pairs[0].scope


def test_an_effect_of_one_site_is_said_to_differ_by_site():
    first = explained(cohort_of(effect=0.35, effect_sites=1)).network_pairs[0]
    assert (ends(first), first.scope) == (PLANTED, "differs by site")


@pytest.mark.parametrize(("kind", "measure"), [("drift", "drift"), ("switching", "fluctuation")])
def test_an_effect_in_the_dynamics_alone_is_found(kind, measure):
    found = explained(cohort_of(effect=0.45, effect_kind=kind))
    first = found.other_findings[0]
    assert (ends(first), first.measure) == (PLANTED, measure)
    assert first.effect > 0 and not found.significant


@pytest.mark.parametrize(("cases", "given"), [(3, {"s2"}), (5, {"s0", "s1", "s2"})])
def test_a_sites_few_cases_do_not_follow_from_the_other_sites_effects(drawn, cases, given):
    found = explained(drawn([(cases, 12), (8, 8), (12, 12)], training=QUICK.training))
    for rows in found.strata, found.strata_edges, found.couplings:
        assert {row.stratum for row in rows} & set(found.compared) == given
    assert any("withheld: 's0', 's1'" in each for each in found.warnings) == (cases == 3)


def test_an_age_band_that_is_withheld_is_in_no_table(drawn):
    ages = iter(np.resize([9] * 3 + [15] * 6 + [30] * 9, 36).tolist())
    found = explained(
        drawn([(18, 18)], facts=lambda *_: {"age": next(ages)}, training=QUICK.training)
    )
    for rows in found.strata, found.strata_edges, found.couplings:
        assert {row.stratum for row in rows if row.kind == "age"} == {"18 and over"}
    assert any("withheld: 'under 12', '12 to under 18'" in each for each in found.warnings)


def test_a_bare_study_of_one_small_site_is_explained(drawn, tmp_path):
    settings = {"connectivity": {"cosines": 1}, "model": {"dynamic": False, "modules": False}}
    bare = Settings.model_validate(QUICK.model_dump() | settings)
    cohort = replace(drawn([(3, 3)]), minimum_group=3)
    agreement = cohort.agreement.model_copy(
        update={"settings": bare, "atlas": atlas_of([None] * 9)}
    )
    found = explained(replace(cohort, agreement=agreement))
    assert {row.measure for row in found.findings} == {"strength"}
    first = found.findings[0]
    assert first.stability is first.agreement is first.motion_adjusted_p is None
    assert not found.checks
    write_explanation(tmp_path, found)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "checks could not run" in page and "between sites" not in page


def test_a_site_that_drops_out_midway_is_in_no_test(drawn, compared, tested, monkeypatch):
    def failing(site, request):
        late = site.data.name == "s2" and getattr(request, "batch", 0)
        return Fault("went silent") if late else site.handle(request)

    monkeypatch.setattr(requests, "_LARGEST_BATCH", 30)
    with simulate_consortium(drawn([(10, 10)] * 3)) as simulation:
        channel = Through(simulation.sites, simulation.federation.channel.executor, failing)
        federation = replace(simulation.federation, channel=channel, quorum=2)
        found = federation.among_same_sites(lambda: compared(federation))
    expected = tested(drawn([(10, 10)] * 2))
    np.testing.assert_allclose(found.table["statistic"], expected.table["statistic"], 1e-3)
    assert found.sites == ("s0", "s1")


def test_a_site_that_one_person_dominates_does_not_follow_from_the_others(drawn):
    values = iter([12.0, *np.linspace(0, 1, 19), *np.resize(range(10), 90).tolist()])
    sites, facts = [(20, 0), (20, 0), (30, 0), (40, 0)], lambda *_: {"outcome": next(values)}
    found = explained(drawn(sites, facts=facts, training=QUICK.training))
    for rows in found.strata, found.strata_edges, found.couplings:
        assert {row.stratum for row in rows} & set(found.compared) == {"s2", "s3"}


def uneven_study(folder):
    """Two scanners in a site, missing ages, unequal lengths, and second visits a year later."""
    size = {"sites": 3, "people_per_site": 30, "regions": 12, "volumes": 90}
    study = feddose.simulate(folder, **size, confounding=0.5)
    table = pd.read_table(path := study.with_name("participants.tsv"))
    table.loc[:29:3, "scanner_vendor"], table.loc[::7, "sex"] = "GE", None
    for name in table["timeseries"][::4]:
        np.save(folder / name, np.load(folder / name)[:60])
    later = table.index[61::4]
    table.loc[later, ["participant_id", "diagnosis", "sex", "age"]] = table.loc[
        later - 1, ["participant_id", "diagnosis", "sex", "age"]
    ].to_numpy()
    table.loc[later, "age"] += 1
    table.to_csv(path, sep="\t", index=False)
    return study


@pytest.mark.parametrize(
    ("outcome", "formula"),
    [(None, "diagnosis + age + sex + mean_fd"), ("age", "age + sex + mean_fd")],
)
def test_estimates_errors_and_findings_are_those_of_associate(tmp_path, outcome, formula):
    study = uneven_study(tmp_path / "study")
    usual = {"permutations": 99, "overrides": ["training.rounds=1", "training.head_rounds=2"]}
    found = feddose.explain(study, tmp_path / "explain", outcome=outcome, jobs=1, **usual)
    same = feddose.associate(
        study, tmp_path / "associate", formula=formula, measure="logarithm", jobs=1, **usual
    )
    assert f"--formula '{formula}' --measure logarithm" in found.same_question
    assert (same.scanners, found.people) == (4, same.people) and same.has_visits and same.left_out
    term = formula.split()[0]
    assert len(found.significant) == same.finding_counts(term)[0]
    p_values = [row.p_corrected for row in same.rows("network_pairs", term)]
    assert sorted(row.p_value for row in found.findings) == pytest.approx(sorted(p_values), 1e-4)
    for ours, theirs, keys in (
        ("pair_measures", "network_pairs", ["network_a", "network_b", "measure"]),
        ("edges", "edges", ["region_a", "region_b"]),
    ):
        table = pd.read_table(tmp_path / "explain" / f"{ours}.tsv").set_index(keys)
        expected = pd.read_table(tmp_path / "associate" / f"{theirs}.tsv").set_index(keys)
        expected = expected[expected["term"] == term]
        assert len(table) == len(expected)
        for name, tolerance in {"estimate": 1e-7, "standard_error": 0, "effect": 1e-4}.items():
            np.testing.assert_allclose(
                table[name], expected.loc[table.index, name], 1e-4, tolerance
            )


def test_sites_of_one_class_each_are_refused(drawn):
    with pytest.raises(InputError, match="only within a site"):
        explained(drawn([(20, 0), (0, 20)]))


@pytest.mark.parametrize(
    ("networks", "permutations", "message"),
    [(41, 100, "limit of 40"), (2, 0, "--permutations"), (2, 10**6, "--permutations")],
)
def test_limits_are_stated(networks, permutations, message):
    agreement = Agreement(settings=QUICK, atlas=atlas_of(map(str, range(networks))))
    with pytest.raises(InputError, match=message):
        Explain(
            ExplainOptions(permutations=permutations), Scope("Synthetic", agreement, ())
        ).check()
