"""What sets each method apart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import rel_entr
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture

from feddose import FedAvg, InputError, register_method
from feddose.cohort.splits import Split
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method
from feddose.learning.method import METHODS
from feddose.learning.methods.controls import design
from feddose.learning.methods.fedavg import contrastive_loss
from feddose.learning.methods.prototypes import WeightedUpdate, first_generator, train_generator
from feddose.learning.rounds import TrainEpoch, Update
from feddose.learning.tensors import loaded
from feddose.learning.trained import GRADIENT_LEFT, convergence_warnings

SPLIT = Split(seed=0, folds=5)
ALIKE = [
    "baselines.rounds=3",
    "baselines.learning_rate=0.05",
    "baselines.local_epochs=1",
    "training.batch_size=8",
]


@pytest.fixture
def rounds_of(make_cohort, fit_model):
    """Each local epoch's site, request, reply and state afterwards."""

    def run(method, overrides=(), cohort=None):
        seen = []

        def tap(site, request):
            reply = site.handle(request)
            if isinstance(request, TrainEpoch) and isinstance(reply, Update):
                state = Memory(site.store, request.at).final(request.at.split)
                seen.append((site.data.name, request, reply, state))
            return reply

        fit_model(cohort or make_cohort([*ALIKE, *overrides], unequal=True), method, tap=tap)
        return seen

    return run


@pytest.mark.parametrize("method", ["fedprox", "moon"])
def test_without_its_term_a_method_is_fedavg(method, make_cohort, fit_model):
    fedavg = fit_model(make_cohort(ALIKE), "fedavg").weights.network["encoder.filters"]
    for strength, same in ((0, True), (1, False)):
        model = fit_model(make_cohort([*ALIKE, f"baselines.strength={strength}"]), method)
        assert np.array_equal(model.weights.network["encoder.filters"], fedavg) == same


def test_fedprox_holds_a_site_near_the_global_model(rounds_of):
    free, held = (rounds_of("fedprox", [f"baselines.strength={mu}"])[0][2] for mu in (0, 15))
    moved = [np.linalg.norm(reply.change["encoder.filters"]) for reply in (free, held)]
    assert moved[1] < 0.7 * moved[0]


def test_fedprox_is_fedavg_at_one_local_step_and_so_takes_more(make_cohort, fit_model):
    for epochs, same in ((1, True), (find_method("fedprox").default_local_epochs, False)):
        cohort = make_cohort([*ALIKE, "training.batch_size=64", f"baselines.local_epochs={epochs}"])
        networks = [fit_model(cohort, name).weights.network for name in ("fedavg", "fedprox")]
        assert np.array_equal(*(each["encoder.filters"] for each in networks)) == same


def test_local_epochs_are_pytorchs_sgd_on_the_proximal_loss(make_cohort, rounds_of):
    several = ["training.batch_size=64", "baselines.local_epochs=3", "baselines.strength=2"]
    cohort = make_cohort([*ALIKE, *several])
    name, request, reply, _ = next(
        each for each in rounds_of("fedprox", cohort=cohort) if not each[1].trial
    )
    people = cohort.people.take(~SPLIT.held_out(cohort.people) & (cohort.people.sites == name))
    channels = torch.tensor(people.centred(request.setup, 1)[0])
    labels = torch.tensor(people.labels, dtype=torch.float32)
    shape = find_method("fedprox")(cohort.agreement).network(request.setup)
    network, losses = loaded(shape, request.weights), []
    first = {key: weight.detach().clone() for key, weight in network.named_parameters()}
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05)
    for _ in range(3):
        optimiser.zero_grad()
        loss = torch.nn.BCEWithLogitsLoss()(network.classify(network.embed(channels)), labels)
        losses.append(loss.item())
        drift = sum(
            (weight - first[key]).square().sum() for key, weight in network.named_parameters()
        )
        (loss + drift).backward()
        optimiser.step()
    for key, weight in network.named_parameters():
        moved = weight.detach() - first[key]
        np.testing.assert_allclose(reply.change[key] / reply.people, moved, atol=2e-5)
    assert reply.losses["disease"] / reply.people == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "sums"),
    [("fedproto", "class_sums"), ("fedgmkd", "soft_sums"), ("feddose-paper", "carried")],
)
def test_a_sum_over_people_counts_each_once_however_many_epochs(method, sums, rounds_of):
    still = ["training.batch_size=64", "paper.rounds=1"]
    still += [f"{table}.learning_rate=1e-12" for table in ("baselines", "paper")]
    once, thrice = (
        rounds_of(method, [*still, f"baselines.local_epochs={n}", f"paper.local_epochs={n}"])[0][2]
        for n in (1, 3)
    )
    assert once.extras[sums].any()
    np.testing.assert_allclose(thrice.extras[sums], once.extras[sums], rtol=1e-3, atol=1e-6)


def test_fedavg_weights_sites_by_their_people(rounds_of):
    seen = rounds_of("fedavg")
    before, after = seen[0][1].weights["head.weight"], seen[3][1].weights["head.weight"]
    replies = [reply for _, _, reply, _ in seen[:3]]
    by_site = [before + reply.change["head.weight"] / reply.people for reply in replies]
    expected = np.average(by_site, axis=0, weights=[reply.people for reply in replies])
    np.testing.assert_allclose(after, expected, atol=1e-6)
    assert not np.allclose(after, np.mean(by_site, axis=0), atol=1e-5)


def test_scaffolds_global_variate_is_the_mean_of_the_sites_and_corrects_the_steps(rounds_of):
    seen, key = rounds_of("scaffold"), "variate:head.weight"
    variates, people = (
        [state[key] for *_, state in seen[3:6]],
        [each[2].people for each in seen[3:6]],
    )
    np.testing.assert_allclose(seen[6][1].shared[key], np.average(variates, 0, people), atol=1e-5)
    fedavg = rounds_of("fedavg")
    for turn, same in ((0, True), (3, False)):
        changes = [each[turn][2].change["head.weight"] for each in (seen, fedavg)]
        assert np.array_equal(*changes) == same


def test_moons_loss_is_the_softmax_of_two_cosines():
    hidden = torch.tensor([[2.0, 0]])
    loss = contrastive_loss(hidden, toward=hidden, away=torch.tensor([[0.0, 1]]))
    assert loss == pytest.approx(-np.log(np.e**2 / (np.e**2 + 1)))


def test_fedbn_keeps_batch_norm_at_the_site(rounds_of):
    seen = rounds_of("fedbn")
    assert set(seen[0][2].change) == {"encoder.filters", "head.weight", "head.bias"}
    assert not np.array_equal(seen[0][3]["norm.mean"], seen[1][3]["norm.mean"])


@pytest.mark.parametrize("method", ["fedproto", "fedtgp"])
def test_prototype_methods_send_no_weights_in_their_rounds(method, rounds_of):
    seen = rounds_of(method)
    assert all(not reply.change for _, _, reply, _ in seen)
    sums, counts = (
        sum(each[2].extras[k] for each in seen[:3]) for k in ("class_sums", "class_counts")
    )
    is_plain_mean = np.allclose(seen[3][1].shared["prototypes"], sums / counts[:, None])
    assert is_plain_mean == (method == "fedproto")


def test_fedtgps_prototypes_are_those_of_pytorchs_layers_under_the_margin():
    rng, labels = np.random.default_rng(0), np.array([0, 1, 0, 1, 0])
    means, maker = (rng.normal(0, 0.2, (5, 8)) + labels[:, None]), first_generator(8, rng)
    layers = torch.nn.Sequential(
        torch.nn.Embedding(2, 8), torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8)
    )
    first = maker["classes"], maker["inner"].T, maker["inner bias"], maker["outer"].T, maker["bias"]
    layers.load_state_dict(dict(zip(layers.state_dict(), map(torch.tensor, first), strict=True)))
    margin = float(np.linalg.norm(means[1::2].mean(axis=0) - means[::2].mean(axis=0)))
    optimiser = torch.optim.SGD(layers.parameters(), lr=0.03)
    for _ in range(100):
        optimiser.zero_grad()
        distances = torch.cdist(torch.tensor(means).float(), layers(torch.arange(2)))
        same, other = distances[range(5), labels], distances[range(5), 1 - labels]
        torch.nn.functional.softplus(same + margin - other).mean().backward()
        optimiser.step()
    _, prototypes = train_generator(maker, means, labels, 0.03)
    np.testing.assert_allclose(prototypes, layers(torch.arange(2)).detach(), atol=1e-4)
    assert np.linalg.norm(prototypes[1] - prototypes[0]) > margin


def test_fedgmkd_weights_a_site_by_its_share_and_down_by_its_divergence(make_cohort, fit_model):
    seen = []

    def tap(site, request):
        seen.append((request, site.handle(request)))
        return seen[-1][1]

    fit_model(make_cohort(ALIKE, unequal=True), "fedgmkd", tap=tap)
    epochs = [(request, reply) for request, reply in seen if isinstance(reply, Update)]
    weighted = [reply for _, reply in seen if isinstance(reply, WeightedUpdate)][:3]
    soft, counts = (
        np.array([reply.extras[name] for _, reply in epochs[:3]])
        for name in ("soft_sums", "class_counts")
    )
    by_site, overall = soft / np.maximum(counts, 1)[..., None], soft.sum(0) / counts.sum(0)[:, None]
    people = np.array([reply.people for _, reply in epochs[:3]])
    expected = people / people.sum() - 0.2 * rel_entr(by_site, overall).sum(axis=(1, 2)) + 0.2
    np.testing.assert_allclose([each.weight for each in weighted], expected, rtol=1e-5)
    moved = epochs[3][0].weights["head.weight"] - epochs[0][0].weights["head.weight"]
    mean = sum(each.change["head.weight"] for each in weighted) / expected.sum()
    np.testing.assert_allclose(moved, mean, atol=1e-6)


def test_fedgmkds_fused_mixture_is_the_class_mean_that_a_site_sends(rounds_of, monkeypatch):
    learner, hidden = find_method("fedgmkd").learner, []
    penalty = learner.penalty

    def record(self, values, batch):
        hidden.append(values.detach().numpy()[batch.labels == 1])
        return penalty(self, values, batch)

    monkeypatch.setattr(learner, "penalty", record)
    state = rounds_of("fedgmkd", ["training.batch_size=64"])[0][3]
    mixture = GaussianMixture(2, covariance_type="diag", random_state=0).fit(
        hidden[0].astype(float)
    )
    sent = state["prototypes"][1]
    np.testing.assert_allclose(sent, mixture.weights_ @ mixture.means_, atol=1e-5)


@pytest.mark.parametrize("method", ["fedavg", "fedproto", "scaffold"])
def test_baselines_run_on_our_encoder(method, make_cohort, fit_model):
    model = fit_model(make_cohort([*ALIKE, "baselines.encoder=feddose"]), method)
    assert "encoder.tucker.spatial.0" in model.weights.network
    assert model.history["disease"][-1] < 0.75


def test_static_federated_reaches_static_pooled_and_scikit_learn(make_cohort, fit_model):
    cohort = make_cohort(unequal=True)
    federated, pooled = (fit_model(cohort, f"static-{how}") for how in ("federated", "pooled"))
    training = cohort.people.take(~SPLIT.held_out(cohort.people))
    features = training.centred(pooled.setup, 1)[0][:, 0]
    oracle = LogisticRegression(C=1 / pooled.facts["penalty"], tol=1e-8, max_iter=1000)
    expected = oracle.fit(features.astype(float), training.labels).coef_
    for model in (federated, pooled):
        error = np.linalg.norm(model.edge_filter - expected)
        assert error < 0.01 * np.linalg.norm(expected)


def test_confounds_is_logistic_regression_without_the_scans(make_cohort, fit_model):
    cohort = make_cohort(confounding=0.6)
    model = fit_model(cohort, "confounds")
    training = cohort.people.take(~SPLIT.held_out(cohort.people))
    sites = list(training.by_site().values())
    columns = np.column_stack([design(model.setup, training)[:, 1:], *sites])
    oracle = LogisticRegression(C=1, tol=1e-8).fit(columns, training.labels)
    np.testing.assert_allclose(model.weights.coefficients[1:], oracle.coef_[0, :3], atol=5e-3)
    method, first = find_method("confounds")(cohort.agreement), training.take(sites[0])
    at_home = method.logits(method.at_site(model, first), first)
    np.testing.assert_allclose(at_home, oracle.decision_function(columns[sites[0]]), atol=0.01)


def test_local_learns_nothing_from_other_sites(make_cohort, fit_model):
    def own_logits(cohort):
        kept = {}

        def tap(site, request):
            reply = site.handle(request)
            kept[site.data.name] = Memory(site.store, request.at).final(SPLIT)
            return reply

        fit_model(cohort, "local", tap=tap)
        assert np.isnan(kept["site02"]["logit"]).all()
        return kept["site02"]["site_logit"]

    cohort = make_cohort()
    alone = replace(cohort, people=cohort.people.take(cohort.people.sites == "site02"))
    assert np.isfinite(own_logits(alone)).sum() == 6
    np.testing.assert_array_equal(own_logits(cohort), own_logits(alone))


def test_centralised_asks_no_site_but_to_score(make_cohort, fit_model):
    asked = set()

    def tap(site, request):
        asked.add(type(request).__name__)
        return site.handle(request)

    assert fit_model(make_cohort(), "centralised", tap=tap).setup.people == 72
    assert asked == {"ScoreHeldOut", "AskTrainingCount"}


def test_a_small_class_sends_its_prototype(make_cohort, rounds_of):
    cohort = make_cohort(confounding=0.8)
    extras = next(r.extras for name, _, r, _ in rounds_of("feddose", cohort=cohort) if r.extras)
    assert extras["sites"].tolist() == [1, 1] and extras["carried"].any(axis=(1, 2)).all()


def test_a_users_hook_on_updates_shows_sites_apart_unless_it_says_that_sums_suffice():
    class Median:
        def mean_change(self, updates): ...

    class Mixed(Median, FedAvg): ...

    class Summed(Mixed):
        sums_suffice = True

    class Changed(Summed):
        def combine(self, training, updates): ...

    assert [bool(each.apart()) for each in (FedAvg, Mixed, Summed, Changed)] == [0, 1, 0, 1]


def test_a_definition_that_is_run_again_replaces_its_method_and_no_other(monkeypatch):
    def define(own_name):
        return register_method(type("Mine", (FedAvg,), {"name": own_name}))

    monkeypatch.setitem(METHODS, "mine", type("Mine", (FedAvg,), {}))
    assert define("mine") is find_method("mine")
    with pytest.raises(InputError, match="exists already"):
        define("fedavg")


def test_a_users_method_may_read_the_setup_by_its_released_name(
    make_cohort, fit_model, monkeypatch
):
    seen, extras, run_round = [], FedAvg.extras, FedAvg.run_round

    def of_request(method, request):
        seen.append(request.setup)
        return extras(method, request)

    def of_training(method, coordinator, training):
        seen.append(training.setup)
        run_round(method, coordinator, training)

    monkeypatch.setattr(FedAvg, "extras", of_request)
    monkeypatch.setattr(FedAvg, "run_round", of_training)
    model = fit_model(make_cohort(), "fedavg")
    assert {each.people for each in seen} == {model.setup.people}


def test_advice_on_convergence_names_rounds_that_would_change_the_fit():
    left = {GRADIENT_LEFT: 0.5}
    assert convergence_warnings("feddose", left)[0].endswith("training.head_rounds.")
    for method in "static-pooled", "static-federated", "combat":
        assert convergence_warnings(method, left)[0].endswith("training.head_rounds past 40.")


def test_a_private_model_does_not_claim_that_a_listed_site_trained_it(make_cohort, fit_model):
    model = fit_model(make_cohort(), "confounds")
    assert model.trained_at(["site01", "other"]) == "The model was trained at 'site01' too."
    assert not model.trained_at(["other"])
    private = model.model_copy(update={"method": "feddose-private"})
    assert "may have been trained at 'site01'" in private.trained_at(["site01"])
