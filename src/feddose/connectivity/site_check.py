"""A site's check, at home, that its connectivity resembles the consortium's."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from feddose.connectivity.edges import edges_of
from feddose.study.checks.resemblance import (
    Matrix,
    difference,
    likeness,
    missing_regions,
    networks_shown,
)

#: Under this share of the consortium, the others' mean is mostly rounding or noise.
_LEAST_SHARE_OF_OTHERS = 0.01
_CLEARLY_BETTER = 0.04
#: Above this likeness the order of the regions is not the fault, so networks cannot place it.
_SAME_PATTERN = 0.85


def unlike_consortium(
    site_mean: ArrayLike,
    consortium_mean: ArrayLike,
    site_people: int,
    consortium_people: int,
    networks: Sequence[str | None] = (),
) -> list[str]:
    """Warn a site's own staff if its mean whole-scan connectivity is unlike the rest.

    Both means are edge vectors, each edge averaged over the people who have it, and zero where
    nobody does. The consortium's mean and head count include the site's, which is taken out.
    With each region's network, a site that shows the networks better than the rest is not warned
    of their fault.
    """
    others = consortium_people - site_people
    if others <= _LEAST_SHARE_OF_OTHERS * consortium_people:
        return []
    site, everyone = _matrix(site_mean), _matrix(consortium_mean)
    rest = (consortium_people * everyone - site_people * site) / others
    rest = np.where(np.isnan(site), everyone, rest)
    others_disordered = (
        networks_shown(site, networks) > networks_shown(rest, networks) + _CLEARLY_BETTER
        and likeness(site, rest) < _SAME_PATTERN
    )
    why = missing_regions(site, rest)
    if not why and not others_disordered:
        why = difference(site, rest, min(site_people, others), logarithms=True)
    if not why:
        return []
    return [
        f"This site's connectivity is unlike the rest of the consortium's: {why} The fault may "
        "instead lie with a site that has most of the other people."
    ]


def _matrix(edges: ArrayLike) -> Matrix:
    """Turn a vector of edges into a matrix, with NaN for an edge that nobody has."""
    vector = np.asarray(edges, dtype=np.float32)
    return edges_of(math.isqrt(2 * len(vector))).unpack(np.where(vector == 0, np.nan, vector))
