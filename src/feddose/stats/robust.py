"""A site's part of the robust errors, and of the resampled tests, of any fitted slopes.

An estimate is a weighted sum of the responses, ``b = sum w y``. With H the hat matrix of one
family, which for most people is themselves alone, and r its residuals:

- The variance is the sum over families of ``(w' (I - H)^-1 r)^2``: HC3, or CRV3 with relatives.
- One over its degrees of freedom is at most the sum of ``(w'w) (w' (I - H)^-1 w)``, for weights of
  unit length. That bounds Bell and McCaffrey's (2002) formula, and equals it for two groups.
- A resample is ``sum s w'e``, with a random sign s for each family, and e the residuals of the
  model without the tested columns. It is a score test whose variance no sign changes (Hemerik,
  Goeman and Finos, 2020), so it needs no second fit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feddose.core.message import Array
from feddose.stats.least_squares import Products, Slopes, inverses, products_of, ratio

_NUMBERS_PER_CHUNK = 2**20
#: Of the weights, so that they stay in a core's cache.
_NUMBERS_PER_TILE = 2**17
#: Keeps I - H invertible where one family alone fixes an estimate, which then has no freedom.
_RIDGE = 1e-6
#: With fewer degrees of freedom, an estimate has no standard error.
LEAST_FREEDOM = 0.01


@dataclass(frozen=True)
class Sample:
    """One site's people, as a model sees them."""

    #: (people x P).
    x: Array
    #: These rows of the responses, with NaN for a missing value.
    read: Callable[[Array], Array]
    width: int
    families: Iterable[Sequence[int]]

    @cached_property
    def _by_size(self) -> list[Array]:
        found = defaultdict(list)
        for family in self.families:
            found[len(family)].append(family)
        return [np.array(found[size]).T for size in sorted(found)]

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """X (K x G x P) and Y (K x G x F) of a few families of one size."""
        for members in self._by_size:
            step = max(1, min(_NUMBERS_PER_CHUNK // self.width, 256) // len(members))
            for rows in np.split(members, range(step, members.shape[1], step), axis=1):
                yield self.x[rows], self.read(rows.ravel()).reshape(*rows.shape, -1)

    @cached_property
    def products(self) -> Products:
        return products_of(
            (np.vstack(list(x)), y.reshape(-1, self.width)) for x, y in self.chunks()
        )


@dataclass(frozen=True)
class _Tile:
    """A few families and responses. Somebody who lacks a response has zeros."""

    span: slice
    #: (K x G x P x F).
    weights: Array
    #: (K x G x F).
    residuals: Array
    #: I - H (K x K x G x F).
    remainder: Array


def _of(values: Array, span: slice) -> Array:
    return values[..., span] if values.shape[-1] > 1 else values


def _tiles(sample: Sample, slopes: Slopes) -> Iterator[_Tile]:
    own, size = sample.products, 1 + sample.x.shape[1]
    people = np.maximum(own.people, 1)
    means = own.x / people
    # The site's intercept becomes a first column.
    shift = -np.einsum("pqf,qf->pf", slopes.inverse, means)
    inverse = np.empty((size, size, shift.shape[-1]))
    inverse[0, 0] = 1 / people - (shift * means).sum(axis=0)
    inverse[0, 1:], inverse[1:, 0], inverse[1:, 1:] = shift, shift, slopes.inverse
    intercept = own.y / people - (means * slopes.estimates).sum(axis=0)
    fitted = np.vstack([intercept, slopes.estimates])
    for x, y in sample.chunks():
        z = np.concatenate([np.ones((*x.shape[:2], 1)), x], axis=2)
        step = max(16, _NUMBERS_PER_TILE // z.size)
        for span in (slice(first, first + step) for first in range(0, sample.width, step)):
            residuals = y[..., span] - z @ fitted[:, span]
            weights = np.tensordot(z, _of(inverse, span), 1)
            hat = (z[:, None, :, None] @ weights)[..., 0, :]
            if (missing := np.isnan(residuals)).any():
                residuals[missing] = np.moveaxis(weights, 2, 3)[missing] = 0
                hat *= ~missing & ~missing[:, None]
            remainder = (1 + _RIDGE) * np.eye(len(z))[..., None, None] - hat
            yield _Tile(span, weights[:, :, 1:], residuals, remainder)


def _weighted(weights: Array, values: Array) -> Array:
    """The sum over people of (G x P x F) times (G x F)."""
    if weights.shape[-1] == 1:
        return np.asarray(weights[..., 0].T @ values)
    return np.asarray(np.einsum("gpf,gf->pf", weights, values))


def sandwich(sample: Sample, slopes: Slopes, terms: Sequence[slice]) -> tuple[list[Array], Array]:
    """The covariance of each term's columns, and one over each column's degrees of freedom."""
    sizes = [term.stop - term.start for term in terms]
    covariances = [np.zeros((size, size, sample.width)) for size in sizes]
    lumps = np.zeros((sample.x.shape[1], sample.width))
    for tile in _tiles(sample, slopes):
        weights = tile.weights
        if len(weights) == 1:
            # Without relatives no matrix is inverted, and most columns need only their squares.
            inverse, shares = 1 / np.maximum(tile.remainder[0, 0], _RIDGE / 2), weights[0] ** 2
            inflated = (inverse * tile.residuals[0])[None]
            variances = _weighted(shares, inflated[0] ** 2)
            lumps[:, tile.span] += _weighted(np.square(shares, out=shares), inverse)
        else:
            inverse = inverses(tile.remainder)
            inflated = np.einsum("klgf,lgf->kgf", inverse, tile.residuals)
            variances = np.square(np.einsum("kgpf,kgf->gpf", weights, inflated)).sum(axis=0)
            shares = np.einsum("kgpf,kgpf->gpf", weights, weights)
            carried = np.einsum("klgf,lgpf->kgpf", inverse, weights)
            lumps[:, tile.span] += np.einsum("gpf,kgpf,kgpf->pf", shares, weights, carried)
        for covariance, term in zip(covariances, terms, strict=True):
            if len(covariance) == 1:
                covariance[0, :, tile.span] += variances[term]
            else:
                scores = np.einsum("kgpf,kgf->gpf", weights[:, :, term], inflated)
                covariance[..., tile.span] += np.einsum("gpf,gqf->pqf", scores, scores)
    return covariances, lumps / np.maximum(slopes.spread, 1e-30) ** 2


def _scores(tile: _Tile, slopes: Slopes, term: slice) -> Array:
    """(G x columns x F): each family's part of a term's estimates, if the term had no effect."""
    weights = tile.weights[:, :, term]
    precision = inverses(_of(slopes.inverse[term, term], tile.span))
    pull = np.einsum("pqf,qf->pf", precision, slopes.estimates[term, tile.span])
    residuals = tile.residuals + np.einsum("kgpf,pf->kgf", weights, pull)
    shares = np.einsum("kgpf,kgqf->gpqf", weights, weights)
    # Fitting shrinks the residuals, and resamples of those would vary too little.
    kept = np.einsum("kgpf,klgf,lgpf->gpf", weights, tile.remainder, weights)
    kept += np.einsum("gpqf,qrf,gprf->gpf", shares, precision, shares)
    restored = np.einsum("gppf->gpf", shares) / np.maximum(kept, 1e-30)
    scores: Array = np.einsum("kgpf,kgf->gpf", weights, residuals) * np.sqrt(restored)
    return scores


def resampled(
    sample: Sample, slopes: Slopes, terms: Sequence[slice], count: int, rng: np.random.Generator
) -> tuple[list[Array], list[Array]]:
    """For each term, its estimates in ``count`` resamples (B x columns x F), and their covariance.

    A family has the same sign in every term and response.
    """
    sizes = [term.stop - term.start for term in terms]
    draws = [np.zeros((count, size, sample.width)) for size in sizes]
    covariances = [np.zeros((size, size, sample.width)) for size in sizes]
    for tile in _tiles(sample, slopes):
        if tile.span.start == 0:
            signs = np.where(rng.random((tile.residuals.shape[1], count)).T < 0.5, -1.0, 1.0)
        for term, drawn, covariance in zip(terms, draws, covariances, strict=True):
            scores = _scores(tile, slopes, term)
            drawn[..., tile.span] += np.tensordot(signs, scores, 1)
            covariance[..., tile.span] += np.einsum("gpf,gqf->pqf", scores, scores)
    return draws, covariances


def distance(estimates: Array, covariance: Array) -> Array:
    """How many standard errors (... x columns x F) lie from zero. NaN without a covariance."""
    sizes = np.sqrt(np.abs(np.einsum("ppf->pf", covariance)))
    scaled = ratio(estimates, sizes)
    precision = inverses(np.nan_to_num(ratio(ratio(covariance, sizes), sizes[:, None])), 1e-6)
    squared = np.einsum("...pf,pqf,...qf->...f", scaled, precision, scaled)
    return np.asarray(np.sqrt(np.abs(squared)))


def corrected(observed: Array, maxima: Array) -> Array:
    """``(1 + b) / (1 + B)``, b being the resamples whose largest statistic reaches the observed."""
    reached = len(maxima) - np.searchsorted(np.sort(maxima), np.abs(observed) * (1 - 1e-5))
    return np.where(np.isnan(observed), np.nan, (1 + reached) / (1 + len(maxima)))
