"""The alignment of prototypes: an OT barycentre and generalised Procrustes, a step each round.

A step is a sum. Each site rotates its prototypes (classes x N x Q) on to the current reference, and
transports the reference to them. The totals give the next reference and ``p_g``.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from feddose.core.message import Array, Arrays

#: What moving a point to another region costs, as a multiple of a point's mean squared norm.
#: Without it the transport matches rows by value, and absorbs the rotation that we look for.
_MOVING_COST = 2.0


def procrustes(prototypes: Array, reference: Array) -> Array:
    """Return the orthogonal ``r_k = argmin |p_ref - p_k r|``, once for both classes stacked."""
    products = np.einsum("cnq,cnr->qr", prototypes, reference)
    left, _, right = np.linalg.svd(products)
    return left @ right if products.any() else np.eye(len(products), dtype=products.dtype)


def transport(reference: Array, cloud: Array) -> Array:
    """Return where the optimal plan takes each point of ``reference`` (N x Q) in ``cloud``.

    Between N points of equal mass and N others, an optimal plan is an assignment.
    """
    moving = _MOVING_COST * np.square(cloud).sum(axis=1).mean() * (1 - np.eye(len(cloud)))
    carried: Array = cloud[
        linear_sum_assignment(cdist(reference, cloud, "sqeuclidean") + moving)[1]
    ]
    return carried


def site_terms(prototypes: Array, weights: Array, sent: Array, reference: Array | None) -> Arrays:
    """Return a site's part of a step. ``weights`` is ``w_k``, and ``sent`` marks its classes.

    Without a reference, the site's prototypes count as they are.
    """
    rotated = carried = prototypes * sent[:, None, None]
    if reference is not None:
        rotated = rotated @ procrustes(rotated, reference)
        carried = np.stack([*map(transport, reference, rotated)])
    return {
        "weighted": rotated * weights[:, None, None],
        "weights": weights * sent,
        "carried": carried,
        "sites": sent.astype(np.float32),
    }


def step(totals: Arrays) -> tuple[Array, Array]:
    """Return ``p_g = sum_k w_k p_k r_k``, and the next reference.

    That moves towards ``argmin sum_k W2^2(p, p_k)``. Where all of a class's weights are zero, its
    ``p_g`` is the reference.
    """
    reference = totals["carried"] / np.maximum(totals["sites"], 1)[:, None, None]
    weights = totals["weights"][:, None, None]
    joined = np.where(
        weights > 0, totals["weighted"] / np.where(weights > 0, weights, 1), reference
    )
    return joined, reference
