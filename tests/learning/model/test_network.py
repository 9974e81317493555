"""The network's gates, maps and losses."""

import numpy as np
import pytest
import torch

from feddose.cohort.outcome import BINARY
from feddose.connectivity.edges import edges_of
from feddose.learning.model.layout import layout_for
from feddose.learning.model.network import (
    PHENOTYPE,
    Batch,
    FedDOSENetwork,
    masked_mse,
    prototype_loss,
    reverse_gradient,
)
from feddose.study.spec.settings import ModelSettings

MODULES = (0, 1, 2) * 4
SETTINGS = ModelSettings(rank=3, attended_modules=2)


@pytest.fixture
def network():
    made, rng = FedDOSENetwork(layout_for(MODULES, SETTINGS, 3), SETTINGS, 2, 4), torch.Generator()
    for parameter in made.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=rng)
    return made


@pytest.fixture
def batch():
    rng = torch.Generator().manual_seed(1)
    channels = 0.3 * torch.randn(6, 4, len(edges_of(12)), generator=rng)
    targets = [torch.randn(6, columns, generator=rng) for columns in (2, 4)]
    labels = torch.tensor([0.0, 1] * 3)
    return Batch(channels, 0.5, labels, *targets, lambda s: BINARY.loss(s, labels.to(s.device)))


PROTOTYPES = torch.randn(2, 12, 2, generator=torch.Generator().manual_seed(2))
ENCODER = {"tucker.spatial", "tucker.temporal", "subspaces.gate_logits"}
ADVERSARIES = {"nuisance.disease_adversary", "nuisance.phenotype_adversary"}


@pytest.mark.parametrize(
    ("term", "moved"),
    [
        ("disease", ENCODER | {"filter 0", "bias"}),
        ("reconstruction", {"tucker.spatial", "tucker.temporal"}),
        ("orthonormality", {"tucker.spatial"}),
        ("phenotype", ENCODER | {"filter 1", "nuisance.phenotype"}),
        ("scanner", ENCODER | {"filter 2", "nuisance.scanner"}),
        ("adversary", ENCODER | ADVERSARIES | {"filter 0", "filter 1"}),
        ("prototype", ENCODER | {"coupling.query", "coupling.preference"}),
    ],
)
def test_each_loss_moves_its_own_parameters_and_no_others(network, batch, term, moved):
    network.losses(network(batch.channels), batch, PROTOTYPES)[term].backward()
    reached = set()
    for name, parameter in network.named_parameters():
        if parameter.grad is None:
            continue
        if name == "subspaces.filters":
            reached |= {f"filter {part}" for part in range(3) if parameter.grad[part].any()}
        elif parameter.grad.abs().max() > 1e-7:
            reached.add(".".join(name.split(".")[:2]))
    assert reached == moved


def test_gradient_reversal_flips_the_sign_alone():
    values = torch.tensor([0.3, -2.0], requires_grad=True)
    reversed_ = reverse_gradient(values)
    (reversed_ * torch.tensor([2.0, 5.0])).sum().backward()
    assert reversed_.tolist() == values.tolist()
    assert values.grad.tolist() == [-2, -5]


@pytest.mark.parametrize(
    ("name", "sign"), [("subspaces.filters", 1), ("nuisance.disease_adversary.weight", -1)]
)
def test_a_step_helps_the_adversary_and_the_filters_work_against_it(network, batch, name, sign):
    def adversary():
        return network.losses(network(batch.channels), batch, None)["adversary"]

    before, parameter = adversary(), network.get_parameter(name)
    parameter.data -= 0.01 * torch.autograd.grad(before, parameter)[0]
    assert (adversary() - before).sign() == sign


def test_the_edge_filter_gives_the_networks_logits(network, batch):
    linear = (batch.channels * network.edge_filter()).sum(dim=(1, 2)) + network.bias
    torch.testing.assert_close(linear, network(batch.channels).logits)


def test_coupling_maps_are_attended_diagonal_fibres_in_their_regions_rows(network, batch):
    seen = network(batch.channels)
    assert ((seen.attention > 0).sum(dim=1) == 2).all()
    torch.testing.assert_close(seen.attention.sum(dim=1), torch.ones(6))
    matrices = torch.tensor(edges_of(12).unpack(batch.channels.numpy()))[:, 1:]
    for module, factor in enumerate(network.tucker.spatial):
        rows, pair = np.arange(module, 12, 3), network.layout.pairs.index((module, module))
        block, temporal = matrices[:, :, rows][..., rows], network.tucker.temporal_factor()
        fibres = torch.einsum("bpij,ir,jr,pq->brq", block, factor, factor, temporal)
        gated = fibres * network.subspaces.gains()[0, 1:, pair]
        expected = factor @ gated * seen.attention[:, module, None, None]
        torch.testing.assert_close(seen.maps[:, rows], expected)


def responses_of(network, cores):
    """By the definition: each part's filter times the gated cores, summed within each pair."""
    filters = network.subspaces.filters.split(network.layout.core_sizes, dim=2)
    blocks = zip(filters, cores.split(network.layout.core_sizes, dim=2), strict=True)
    sums = [torch.einsum("pcd,bcd->pbc", *pair) for pair in blocks]
    return (torch.stack(sums, dim=3) * network.subspaces.gains()[:, None]).flatten(2)


def test_responses_and_their_gradients_are_those_of_the_cores(network, batch):
    seen = network(batch.channels)
    both = seen.responses, responses_of(network, network.tucker(network(batch.channels).scans))
    torch.testing.assert_close(*both)
    weights = [*network.tucker.parameters(), *network.subspaces.parameters()]
    gradients = [torch.autograd.grad(each.sin().sum(), weights) for each in both]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_saliency_is_gradient_times_input_over_the_norm(network, batch):
    seen = network(batch.channels)
    cores = network.tucker(seen.scans).detach().requires_grad_()
    outputs = network.nuisance.phenotype(responses_of(network, cores)[PHENOTYPE])
    saliency = sum(
        (torch.autograd.grad(output.sum(), cores, retain_graph=True)[0] * cores).abs()
        for output in outputs.T
    ).sum(dim=(1, 2))
    norms = (cores * network.subspaces.entry_gains(PHENOTYPE)).norm(dim=(1, 2))
    torch.testing.assert_close(network.phenotype_saliency(seen), saliency / norms)


def test_gaps_and_absent_classes_are_left_out_of_the_losses():
    assert masked_mse(torch.tensor([1.0, 5.0]), torch.tensor([3.0, torch.nan])) == 4
    assert masked_mse(torch.ones(2), torch.full((2,), torch.nan)) == 0
    only_cases = prototype_loss(-PROTOTYPES[1:], torch.ones(1), PROTOTYPES)
    assert only_cases == pytest.approx(2)


def test_a_step_stays_on_its_device(network, batch):
    tensors = (batch.labels, batch.phenotype, batch.scanner)
    moved = Batch(
        batch.channels.to("meta"), 0.5, *(tensor.to("meta") for tensor in tensors), batch.loss
    )
    seen = network.to("meta")(moved.channels)
    sum(network.losses(seen, moved, PROTOTYPES.to("meta")).values()).backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters())
    assert network.phenotype_saliency(seen).is_meta
