"""The closed forms, against TensorLy on the full tensors."""

import numpy as np
import pytest
import tensorly
import torch
from tensorly.tenalg import multi_mode_dot

from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import cosine_basis
from feddose.learning.model.layout import layout_for
from feddose.learning.model.tucker import TuckerBlock
from feddose.study.spec.settings import ModelSettings

MODULES, WINDOWS, PEOPLE = (0, 1, 2, 1, 0, 0, 2, 1, 0, 1, 1), 9, 3


def block_of(**settings):
    """Its spatial factors are far from orthonormal, as the closed form must allow."""
    block = TuckerBlock(layout_for(MODULES, ModelSettings(rank=3, **settings), 4))
    rng = np.random.default_rng(0)
    for parameter in block.parameters():
        parameter.data = torch.tensor(rng.normal(0, 0.5, parameter.shape), dtype=torch.float32)
    return block


@pytest.mark.parametrize("between", [True, False])
def test_cores_loss_and_gradient_equal_the_full_tensors(between):
    block = block_of(whole_scan=False, between_modules=between)
    layout, rng = block.layout, np.random.default_rng(1)
    logs = rng.standard_normal((PEOPLE, WINDOWS, len(MODULES), len(MODULES)))
    logs = (logs + logs.mT).astype(np.float32)
    basis = cosine_basis(np.arange(WINDOWS), WINDOWS, 4).astype(np.float32)
    cosines = edges_of(len(MODULES)).pack(np.einsum("tp,btij->bpij", basis, logs))
    channels = torch.tensor(np.concatenate([0 * cosines[:, :1], cosines], axis=1))

    error, outside = 0, 0
    with tensorly.backend_context("pytorch"):
        temporal = torch.tensor(basis) @ block.temporal_factor()
        by_pair = block(block.gather(channels)).split(layout.core_sizes, dim=2)
        for (m, n), cores in zip(layout.pairs, by_pair, strict=True):
            factors, copies = [temporal, block.spatial[m], block.spatial[n]], 1 if m == n else 2
            for person in range(PEOPLE):
                full = torch.tensor(logs[person][:, layout.members[m]][:, :, layout.members[n]])
                core = multi_mode_dot(full, factors, transpose=True)
                torch.testing.assert_close(
                    cores[person], core.flatten(1) * copies**0.5, atol=1e-4, rtol=1e-4
                )
                error += copies * (full - multi_mode_dot(core, factors)).square().sum() / PEOPLE
                within = np.tensordot(basis.T, full.numpy(), 1)
                outside += copies * (full.square().sum() - np.square(within).sum()) / PEOPLE

    closed_form = block.reconstruction_error(block.gather(channels)) + outside
    torch.testing.assert_close(closed_form, error, rtol=1e-4, atol=0)
    expected = torch.autograd.grad(error, [*block.parameters()])
    gradients = torch.autograd.grad(closed_form, [*block.parameters()])
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("between", [True, False])
def test_lift_is_the_adjoint_of_lower_which_agrees_with_the_forward_pass(between):
    block, rng = block_of(between_modules=between), torch.Generator().manual_seed(0)
    channels = torch.randn(2, 5, len(edges_of(len(MODULES))), generator=rng)
    lowered = block.lower(channels[:, 0])
    torch.testing.assert_close(lowered, block(block.gather(channels))[:, 0])
    filters = torch.randn(lowered.shape, generator=rng)
    torch.testing.assert_close(block.lift(filters) @ channels[:, 0].T, filters @ lowered.T)


@pytest.mark.parametrize("between", [True, False])
def test_the_written_gradient_of_a_lift_is_autograds_of_the_dense_product(between):
    block, rng = block_of(between_modules=between), torch.Generator().manual_seed(0)
    layout, edges = block.layout, edges_of(len(MODULES))
    # Not symmetric within modules, as a random start is not.
    filters = torch.randn(2, sum(layout.core_sizes), generator=rng, requires_grad=True)
    rows, columns = layout.core_axes
    sizes = torch.tensor([1 if m == n else 2**0.5 for m, n in layout.pairs])
    cores = torch.zeros(2, *[sum(layout.ranks)] * 2)
    cores[:, rows, columns] = filters * sizes.repeat_interleave(torch.tensor(layout.core_sizes))
    basis = torch.block_diag(*block.spatial)[np.argsort(np.concatenate(layout.members))]
    dense = basis @ (cores + cores.mT) @ basis.T / 2
    both = block.lift(filters), dense[:, edges.rows, edges.columns] * torch.tensor(edges.weights)
    torch.testing.assert_close(*both)
    gradients = [torch.autograd.grad(each.sin().sum(), [filters, *block.spatial]) for each in both]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_temporal_factor_is_orthonormal_and_ranks_are_capped():
    block = block_of()
    factor = block.temporal_factor()
    torch.testing.assert_close(factor.T @ factor, torch.eye(2))
    assert block.layout.ranks == (3, 3, 2)
    assert TuckerBlock(block.layout).orthonormality_error() == 0
    assert block.orthonormality_error() > 0.1
