"""The kernels beside their peers, on one thread and on synthetic input."""

import time

import numpy as np
import tensorly
import torch
from pyriemann.geometry.base import logm
from scipy.fft import dct
from tensorly.tenalg import multi_mode_dot

from feddose import window_logs
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import cosine_basis, project_logs, sliding_windows, summarise
from feddose.learning.model.layout import layout_for, sandwich
from feddose.learning.model.tucker import TuckerBlock
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings, ModelSettings

VOLUMES, TR, STRIDE, TURNS = 200, 2.0, 5, 9
#: CC200's regions in Yeo's seven networks, and those in none.
MODULE_SIZES = (43, 19, 21, 11, 21, 21, 30, 34)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(ours, peer, error, limit=1e-5):
    """Alternate the two, so that both see the same machine. Each turn gives one ratio."""
    if not error < limit:
        raise SystemExit(f"The results differ by {error}, so they are not timed.")
    times = np.array(
        [(np.median([seconds(ours) for _ in range(3)]), seconds(peer)) for _ in range(TURNS)]
    )
    ratios = np.quantile(times[:, 1] / times[:, 0], [0.5, 0, 1]).tolist()
    own, peers = np.median(times, axis=0).tolist()
    return {"ratio": ratios, "seconds": own, "peer_seconds": peers, "error": float(error)}


def series_of(regions):
    rng = np.random.default_rng(0)
    return rng.standard_normal((VOLUMES, regions)) + rng.standard_normal((VOLUMES, 1))


def peer_logs(series, width, stride=STRIDE, shrinkage=0.1):
    starts = range(0, len(series) - width + 1, stride)
    correlations = np.array([np.corrcoef(series[at : at + width].T) for at in starts])
    return logm((1 - shrinkage) * correlations + shrinkage * np.eye(series.shape[1]))


def multiply_rate():
    square = np.random.default_rng(0).standard_normal((1024, 1024), dtype=np.float32)
    other = square.copy()
    return 2 * 1024**3 / min(seconds(lambda: square @ other) for _ in range(TURNS))


def logarithm(regions, width):
    series = series_of(regions)

    def ours():
        return window_logs(series, tr=TR, window=width * TR, step=STRIDE * TR, shrinkage=0.1)

    logs = ours()
    result = race(
        ours, lambda: peer_logs(series, width), np.abs(logs - peer_logs(series, width)).max()
    )
    # ZZ', f(ZZ') Z and Z' (f Z), and for f itself 6 products and 2 per doubling.
    products = 6 + 2 * np.ceil(np.log2(7 * 9 * regions / 4))
    operations = 2 * len(logs) * width * (2 * width * regions + regions**2 + products * width**2)
    rate = multiply_rate()
    return result | {"share": operations / result["seconds"] / rate, "gflops": rate / 1e9}


def summary(cosines, whole_scan):
    series, settings = series_of(200), ConnectivitySettings(cosines=cosines)

    def ours():
        scan = scan_from_array(series, tr=TR)
        if whole_scan:
            return summarise([scan], settings)[0].channels
        return project_logs([sliding_windows(scan, settings)], settings.shrinkage)[0][0]

    def peer():
        logs = peer_logs(series, 30)
        basis = dct(np.eye(len(logs)), axis=0, norm="ortho")[:cosines] / np.sqrt(len(logs))
        kept = np.tensordot(basis, logs, 1)
        if whole_scan:
            kept = np.concatenate([peer_logs(series, VOLUMES, shrinkage=0.5), kept])
        return kept, np.vdot(logs, logs)

    return race(ours, peer, np.abs(edges_of(200).unpack(ours()) - peer()[0]).max())


def tucker(windows, people=16):
    modules = tuple(np.repeat(range(len(MODULE_SIZES)), MODULE_SIZES).tolist())
    block = TuckerBlock(layout_for(modules, ModelSettings(whole_scan=False), 3))
    layout, rng = block.layout, np.random.default_rng(0)
    for factor in block.spatial:
        factor.data += torch.tensor(rng.normal(0, 0.05, factor.shape), dtype=torch.float32)
    logs = rng.standard_normal((people, windows, 200, 200), dtype=np.float32) / 300
    logs += logs.mT
    basis = cosine_basis(np.arange(windows), windows, 3).astype(np.float32)
    cosines = edges_of(200).pack(np.einsum("tp,btij->bpij", basis, logs))
    channels = torch.tensor(np.concatenate([0 * cosines[:, :1], cosines], axis=1))
    outside = (np.square(logs).sum(dtype=float) - np.square(cosines).sum(dtype=float)) / people
    # The peer's blocks are cut beforehand, and it too does each between-module block only once.
    full = [
        torch.tensor(logs[:, :, layout.members[m]][..., layout.members[n]]).contiguous()
        for m, n in layout.pairs
    ]

    def with_gradient(loss):
        gradients = torch.autograd.grad(loss, [*block.parameters()])
        return torch.cat([loss.detach()[None], *(each.flatten() for each in gradients)])

    def ours():
        return with_gradient(block.reconstruction_error(block.gather(channels)) + outside)

    def peer():
        temporal, loss = torch.tensor(basis) @ block.temporal_factor(), 0
        with tensorly.backend_context("pytorch"):
            for (m, n), tensor in zip(layout.pairs, full, strict=True):
                factors = [temporal, block.spatial[m], block.spatial[n]]
                core = multi_mode_dot(tensor, factors, modes=[1, 2, 3], transpose=True)
                error = (tensor - multi_mode_dot(core, factors, modes=[1, 2, 3])).square().sum()
                loss += error * (1 if m == n else 2) / people
        return with_gradient(loss)

    return race(ours, peer, (ours() - peer()).abs().max(), limit=1e-3)


def sandwich_gradient(people=12):
    """The Tucker cores' written-out gradient, against autograd through the same blocks."""
    modules = tuple(np.repeat(range(len(MODULE_SIZES)), MODULE_SIZES).tolist())
    block = TuckerBlock(layout_for(modules, ModelSettings(), 3))
    layout, factors, rng = block.layout, list(block.spatial), np.random.default_rng(0)
    for factor in factors:
        factor.data += torch.tensor(rng.normal(0, 0.05, factor.shape), dtype=torch.float32)
    source, target = layout.pair_packing, layout.core_packing
    edges = rng.standard_normal((people, len(edges_of(200))), dtype=np.float32) / 300
    vectors = torch.tensor(edges, requires_grad=True)

    def with_gradient(cores):
        gradients = torch.autograd.grad(cores.square().sum(), [vectors, *factors])
        return torch.cat([each.flatten() for each in gradients])

    def ours():
        return with_gradient(sandwich(vectors, source, target, factors))

    def times_blocks(matrices):
        strips = matrices.split_with_sizes(MODULE_SIZES, 2)
        return torch.cat([*map(torch.matmul, strips, factors)], dim=2)

    def peer():
        # Packing.unpack writes into a buffer, which autograd cannot follow.
        matrices = vectors.index_select(1, source._index).view(people, 200, 200)
        whole = times_blocks(times_blocks(matrices * source._to_matrix[:, 0]).mT)
        return with_gradient(target.pack(whole.transpose(0, 1)))

    return race(ours, peer, (ours() - peer()).abs().max())


KERNELS = {
    "logs 200 30": lambda: logarithm(200, 30),
    "logs 116 30": lambda: logarithm(116, 30),
    "logs 400 30": lambda: logarithm(400, 30),
    "logs 200 50": lambda: logarithm(200, 50),
    "summary 1": lambda: summary(1, whole_scan=False),
    "summary 4": lambda: summary(4, whole_scan=False),
    "summary 1 whole": lambda: summary(1, whole_scan=True),
    "summary 4 whole": lambda: summary(4, whole_scan=True),
    "tucker 35": lambda: tucker(35),
    "tucker 171": lambda: tucker(171),
    "sandwich": sandwich_gradient,
}
