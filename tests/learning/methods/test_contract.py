"""What every method must do."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.core.message import arrays_in
from feddose.core.wire import decode, encode
from feddose.federation.request import Withheld
from feddose.federation.simulation import Site
from feddose.federation.state import FolderStore
from feddose.learning.catalogue import find_method, method_names
from feddose.learning.trained import SavedModel, read_model, write_model

QUICK = ["baselines.rounds=3", "paper.rounds=3", "training.rounds=3"]
EVERY = method_names()
GLOBAL = [name for name in EVERY if find_method(name).has_global_model]
FEDERATED = [name for name in EVERY if not find_method(name).pooled]
SPLIT = Split(seed=0, folds=5)


def assert_same(first, second):
    assert encode(first) == encode(second)


def test_all_sixteen_are_there():
    assert len(EVERY) == 16


@pytest.mark.parametrize("method", FEDERATED)
def test_bytes_disk_state_and_repeated_requests_change_nothing(
    method, make_cohort, fit_model, tmp_path
):
    direct, carried = [], []

    def call(site, request):
        direct.append(site.handle(request))
        return direct[-1]

    def carry(site, request):
        restarted = Site(site.data, FolderStore(tmp_path / site.data.name))
        first, second = (
            encode(restarted.handle(decode(encode(request), [type(request)]))) for _ in "12"
        )
        assert first == second
        carried.append(first)
        return decode(first, [request.reply_type, Withheld])

    fit_model(make_cohort(QUICK), method, tap=call)
    fit_model(make_cohort(QUICK), method, tap=carry)
    assert [encode(reply) for reply in direct] == carried


@pytest.mark.parametrize("method", FEDERATED)
def test_no_reply_grows_with_the_people_or_the_sites_or_names_a_person(
    method, make_cohort, fit_model
):
    def shapes_with(people, sites):
        seen = set()

        def tap(site, request):
            reply = site.handle(request)
            assert b"synthetic-" not in encode(reply)
            seen.update((type(reply), place, array.shape) for place, array in arrays_in(reply))
            return reply

        fit_model(make_cohort(QUICK, people_per_site=people, sites=sites), method, tap=tap)
        return seen

    assert shapes_with(30, 3) == shapes_with(47, 2) != set()


@pytest.mark.parametrize("method", GLOBAL)
@pytest.mark.parametrize(
    "split", [SPLIT, Split(seed=0, held_out_sites=("site02",))], ids=["fold", "site"]
)
def test_held_out_people_change_no_weight(method, split, make_cohort, fit_model, monkeypatch):
    cohort, others = make_cohort(QUICK), make_cohort(seed=9).people.members
    held = split.held_out(cohort.people)
    hidden = {person.family for person in cohort.people.take(held).members}
    if split.folds:
        # Folds are stratified by label, so they are pinned while the labels are changed.
        pinned = lambda _, people: np.array([p.family in hidden for p in people.members])  # noqa: E731
        monkeypatch.setattr(Split, "held_out", pinned)
    changed = [
        replace(other, participant=replace(person.participant, label=1 - person.participant.label))
        if is_held
        else person
        for person, other, is_held in zip(cohort.people.members, others, held, strict=True)
    ]
    tampered = replace(cohort, people=People(tuple(changed)))
    assert_same(
        fit_model(cohort, method, split=split), fit_model(tampered, method, split=split, jobs=2)
    )


@pytest.mark.parametrize("method", sorted(set(GLOBAL) - {"confounds"}))
def test_it_learns_a_clear_effect_and_predicts_alike_once_saved(
    method, make_cohort, fit_model, tmp_path
):
    planted = {"effect_pair": ("Default", "Default"), "effect": 0.35, "people_per_site": 47}
    cohort, new = make_cohort(**planted), make_cohort(**planted, seed=1).people
    model, chosen = fit_model(cohort, method), find_method(method)(cohort.agreement)
    logits = chosen.logits(model, new)
    assert roc_auc_score(new.labels, logits) > (0.75 if method in ("fedproto", "fedtgp") else 0.85)
    assert abs(chosen.logits(model, cohort.people).mean()) < 0.25 * logits.std()
    write_model(tmp_path, SavedModel(cohort.agreement, model))
    np.testing.assert_array_equal(chosen.logits(read_model(tmp_path).model, new), logits)


@pytest.mark.parametrize("method", FEDERATED)
def test_a_tiny_site_sends_nothing_and_a_site_may_lack_a_class(method, make_cohort, fit_model):
    cohort = make_cohort(QUICK)
    people, position = cohort.people, np.arange(90) % 30
    tiny = (people.sites == "site01") & np.isin(position, [0, 1, 28, 29])
    one_class = (people.sites == "site02") & (people.labels == 0)
    sent = {"site01": set(), "site02": set(), "site03": set()}

    def tap(site, request):
        reply = site.handle(request)
        sent[site.data.name].add(type(reply).__name__)
        return reply

    kept = people.take(tiny | one_class | (people.sites == "site03"))
    fit_model(replace(cohort, people=kept), method, tap=tap)
    assert sent["site01"] <= {"Withheld", "Done"}
    assert {"Totals", "Done"} <= sent["site02"]


@pytest.mark.parametrize(
    ("method", "cases"), [("feddose", 1), ("fedavg", 2), ("static-federated", 1), ("confounds", 2)]
)
def test_a_sites_only_cases_train_with_everybody_else(method, cases, make_cohort, fit_model):
    people = (cohort := make_cohort(QUICK)).people
    own_cases = np.flatnonzero((people.sites == "site01") & (people.labels == 1))
    kept = people.take(np.delete(np.arange(len(people)), own_cases[cases:]))
    setup = fit_model(replace(cohort, people=kept), method, split=Split(seed=0)).setup
    assert (setup.people, setup.case_share) == (75 + cases, (30 + cases) / (75 + cases))


def test_only_methods_that_need_it_by_definition_see_sites_apart():
    assert [name for name in EVERY if find_method(name).apart()] == ["fedtgp"]
    assert [name for name in EVERY if find_method(name).alone] == ["local"]
