"""A site's part of the robust errors, and of the resampled tests, of any fitted slopes.

An estimate is a weighted sum of the responses, ``b = sum w y``. With H the hat matrix of one
cluster, which is a person with any relatives, and r its residuals:

- The variance is the sum over clusters of ``(w' (I - H)^-1 r)^2``: HC3, or CRV3 with relatives.
- One over its degrees of freedom is at most the sum of ``(w'w) (w' (I - H)^-1 w)``, for weights of
  unit length. That bounds Bell and McCaffrey's (2002) formula, and equals it for two groups.
- A resample is ``sum s w'e``, with a random sign s for each cluster, and e the residuals of the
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
#: Keeps I - H invertible where one cluster alone fixes an estimate, which then has no error.
_RIDGE = 1e-6
#: With fewer degrees of freedom, an estimate has no standard error.
LEAST_DF = 0.01


@dataclass(frozen=True)
class Sample:
    """One site's rows, as a model sees them. The responses are read a few rows at a time."""

    #: (people x P).
    x: Array
    #: Gives these rows of the responses (rows x F), with NaN for a missing value.
    read: Callable[[Array], Array]
    #: F, the number of responses.
    width: int
    #: The rows of each cluster, whose errors may go together.
    clusters: Iterable[Sequence[int]]

    @cached_property
    def _by_size(self) -> list[Array]:
        by_size = defaultdict(list)
        for cluster in self.clusters:
            by_size[len(cluster)].append(cluster)
        return [np.array(by_size[size]).T for size in sorted(by_size)]

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """X (K x G x P) and Y (K x G x F) of a few clusters of one size."""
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
    """A few clusters and responses. Somebody who lacks a response has zeros."""

    span: slice
    #: (K x G x P x F).
    weights: Array
    #: (K x G x F).
    residuals: Array
    #: I - H (K x K x G x F).
    remainder: Array


def _of(values: Array, span: slice) -> Array:
    """A span of the responses, of values that may be the same for all."""
    return values[..., span] if values.shape[-1] > 1 else values


def _tiles(sample: Sample, slopes: Slopes) -> Iterator[_Tile]:
    products, size = sample.products, 1 + sample.x.shape[1]
    people = np.maximum(products.people, 1)
    means = products.x / people
    # The site's intercept becomes a first column.
    shift = -np.einsum("pqf,qf->pf", slopes.inverse, means)
    inverse = np.empty((size, size, shift.shape[-1]))
    inverse[0, 0] = 1 / people - (shift * means).sum(axis=0)
    inverse[0, 1:], inverse[1:, 0], inverse[1:, 1:] = shift, shift, slopes.inverse
    intercept = products.y / people - (means * slopes.estimates).sum(axis=0)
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
    """The site's part of each term's covariance, and of one over each column's df (P x F)."""
    sizes = [term.stop - term.start for term in terms]
    covariances = [np.zeros((size, size, sample.width)) for size in sizes]
    inverse_df = np.zeros((sample.x.shape[1], sample.width))
    for tile in _tiles(sample, slopes):
        weights = tile.weights
        if len(weights) == 1:
            # Without relatives no matrix is inverted, and most columns need only their squares.
            inverse, shares = 1 / np.maximum(tile.remainder[0, 0], _RIDGE / 2), weights[0] ** 2
            inflated = (inverse * tile.residuals[0])[None]
            variances = _weighted(shares, inflated[0] ** 2)
            inverse_df[:, tile.span] += _weighted(np.square(shares, out=shares), inverse)
        else:
            inverse = inverses(tile.remainder)
            inflated = np.einsum("klgf,lgf->kgf", inverse, tile.residuals)
            variances = np.square(np.einsum("kgpf,kgf->gpf", weights, inflated)).sum(axis=0)
            shares = np.einsum("kgpf,kgpf->gpf", weights, weights)
            carried = np.einsum("klgf,lgpf->kgpf", inverse, weights)
            inverse_df[:, tile.span] += np.einsum("gpf,kgpf,kgpf->pf", shares, weights, carried)
        for covariance, term in zip(covariances, terms, strict=True):
            if len(covariance) == 1:
                covariance[0, :, tile.span] += variances[term]
            else:
                scores = np.einsum("kgpf,kgf->gpf", weights[:, :, term], inflated)
                covariance[..., tile.span] += np.einsum("gpf,gqf->pqf", scores, scores)
    return covariances, inverse_df / np.maximum(slopes.spread, 1e-30) ** 2


def _scores(tile: _Tile, slopes: Slopes, term: slice) -> Array:
    """Each cluster's part (G x columns x F) of a term's estimates, if the term had no effect."""
    weights = tile.weights[:, :, term]
    precision = inverses(_of(slopes.inverse[term, term], tile.span))
    pull = np.einsum("pqf,qf->pf", precision, slopes.estimates[term, tile.span])
    residuals = tile.residuals + np.einsum("kgpf,pf->kgf", weights, pull)
    shares = np.einsum("kgpf,kgqf->gpqf", weights, weights)
    # Fitting shrinks the residuals, and resamples of those would vary too little.
    surviving = np.einsum("kgpf,klgf,lgpf->gpf", weights, tile.remainder, weights)
    surviving += np.einsum("gpqf,qrf,gprf->gpf", shares, precision, shares)
    restored = np.einsum("gppf->gpf", shares) / np.maximum(surviving, 1e-30)
    scores: Array = np.einsum("kgpf,kgf->gpf", weights, residuals) * np.sqrt(restored)
    return scores


def resampled(
    sample: Sample, slopes: Slopes, terms: Sequence[slice], count: int, rng: np.random.Generator
) -> tuple[list[Array], list[Array]]:
    """For each term, its estimates in ``count`` resamples (B x columns x F), and their covariance.

    A cluster has the same sign in every term and response.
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
    """How many standard errors the estimates (... x columns x F) lie from zero, together.

    This is Mahalanobis's distance. It is NaN without a covariance.
    """
    sizes = np.sqrt(np.abs(np.einsum("ppf->pf", covariance)))
    scaled = ratio(estimates, sizes)
    precision = inverses(np.nan_to_num(ratio(ratio(covariance, sizes), sizes[:, None])), 1e-6)
    squared = np.einsum("...pf,pqf,...qf->...f", scaled, precision, scaled)
    return np.asarray(np.sqrt(np.abs(squared)))
