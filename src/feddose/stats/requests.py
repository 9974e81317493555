"""What a site is asked for a linear model. ``about`` makes each request for one kind of responses.

Whatever follows the first fit is in units of the estimates' ordinary standard errors, so that
fixed point resolves it whatever the responses' scale.
"""

from functools import cache
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from pydantic import Field, create_model

from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Reply, Request, Withheld
from feddose.federation.state import Memory
from feddose.stats.formula import Design, Formula
from feddose.stats.least_squares import Products, Slopes, ratio, solve
from feddose.stats.responses import COUNTS, Included, Responses
from feddose.stats.robust import LEAST_FREEDOM, Sample, resampled, sandwich

_NUMBERS_PER_MESSAGE = 2**20
_LARGEST_BATCH = 1000
#: Of whatever is in units of a standard error.
_BOUND = 2.0**32
_DRAW_BOUND = 2.0**12
#: A site whose estimate is this much more precise than the pooled one has a constant response.
_LARGEST_WEIGHT = 2.0**16
#: A column may hold numbers of any size, so its sums travel as digits of these values.
DIGITS = 2.0 ** np.array([120, 80, 40, 0, -40, -80])


def blocks(formula: Formula, responses: int) -> list[slice]:
    """The responses of each request, so that no message and no array grows with the atlas."""
    step = _NUMBERS_PER_MESSAGE // (len(formula.columns) + 2) ** 2
    return [slice(at, min(at + step, responses)) for at in range(0, responses, step)]


def batches(formula: Formula, responses: int, resamples: int) -> list[int]:
    numbers = sum(test.size for test in formula.tests) * blocks(formula, responses)[0].stop
    size = min(max(_NUMBERS_PER_MESSAGE // numbers, 1), _LARGEST_BATCH)
    return [min(size, resamples - first) for first in range(0, resamples, size)]


class ModelRequest(Request[Reply], Generic[Reply]):
    """Its ``tells`` has a place for the responses."""

    responses: Responses

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.responses.check(allowed)


Asking = TypeVar("Asking", bound=ModelRequest[Any])


@cache
def _about(kind: Any, responses: Any) -> Any:
    name = f"Ask{responses.wire_name}{kind.wire_name.removeprefix('Ask')}"
    made = create_model(name, __base__=kind, __module__=__name__, responses=(responses, ...))
    made.tells = kind.tells.format(responses.about)  # type: ignore[attr-defined]
    return made


def about(kind: type[Asking], responses: type[Responses]) -> type[Asking]:
    """The request's own type for these responses, which a site can approve or refuse alone."""
    made: type[Asking] = _about(kind, responses)
    return made


class Means(Message):
    people: float
    left_out: float
    #: (2 x parts x digits): of the formula's parts, and of their squares.
    sums: Array
    #: The people behind each column: see ``linear.support``.
    support: Array


class AskMeans(ModelRequest[Means]):
    reply_type = Means
    tells = "how many people are used and left out, and the sums of their values in the formula"
    formula: Formula

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.formula in allowed.approved, "formula")

    def quantities(self, agreement: Agreement) -> Quantities:
        sums = Quantity((2, len(self.formula.parts), len(DIGITS)), bound=2.0**40)
        support = counts(len(self.formula.columns), COUNTS)
        return {"people": counts(), "left_out": counts(), "sums": sums, "support": support}

    def answer(self, site: SiteData, memory: Memory) -> Means | Withheld:
        included = Included.of(site, self.formula, self.responses)
        if not (people := int(included.people.sum())):
            return Withheld()
        parts = self.formula.expanded(included.values[included.people])
        sums = np.array([parts.sum(axis=0), np.square(parts).sum(axis=0)])[..., None]
        digits = np.trunc(np.fmod(sums, [np.inf, *DIGITS[:-1]]) / DIGITS)
        return Means(
            people=people, left_out=len(site.people) - people, sums=digits, support=included.support
        )


class BlockRequest(ModelRequest[Reply], Generic[Reply]):
    #: Whether near-identical scans count as one family. For errors they do not, so that a study
    #: without relatives gets plain HC3.
    joins_copies: ClassVar[bool] = False
    design: Design
    block: Count

    def span(self, agreement: Agreement) -> slice:
        return blocks(self.design.formula, self.responses.size(agreement))[self.block]

    def shape(self, agreement: Agreement) -> tuple[int, int]:
        """(P, F)."""
        span = self.span(agreement)
        return len(self.design.formula.columns), span.stop - span.start

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        formula, size = self.design.formula, self.responses.size(allowed.agreement)
        require(formula in allowed.approved, "formula")
        require(self.block < len(blocks(formula, size)), "block")

    def sample(self, site: SiteData, memory: Memory) -> Sample | None:
        included = Included.of(site, self.design.formula, self.responses)
        if not included.people.any():
            return None
        span = self.span(site.agreement)
        return included.sample(self.design, self.responses, span, memory, copies=self.joins_copies)


class AskProducts(BlockRequest[Products]):
    reply_type = Products
    tells = "sums of {} times each term of the formula, and of the terms times each other"

    def quantities(self, agreement: Agreement) -> Quantities:
        (columns, width), bound = self.shape(agreement), self.responses.bound
        return {
            "people": counts(width),
            "sites": counts(width),
            "x": Quantity((columns, width), bound=2.0**24),
            "y": Quantity((width,), bound=2.0**18 * bound),
            "gram": Quantity((columns, columns, width)),
            "cross": Quantity((columns, width), bound=2.0**20 * bound),
            "squares": Quantity((width,), bound=2.0**16 * bound**2),
        }

    def answer(self, site: SiteData, memory: Memory) -> Products | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return Withheld()
        whole = {
            name: np.broadcast_to(own, (*own.shape[:-1], sample.width))
            for name, own in sample.products
        }
        return Products(**whole)


class FittedRequest(BlockRequest[Reply], Generic[Reply]):
    """About the residuals of the consortium's fit."""

    slopes: Slopes
    #: (P x F): the estimates' ordinary standard errors, or one.
    units: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        (columns, width), inverse = self.shape(allowed.agreement), self.slopes.inverse
        require(self.slopes.estimates.shape == self.units.shape == (columns, width), "slopes")
        require(inverse.shape in [(columns, columns, each) for each in (1, width)], "inverse")
        require(np.allclose(inverse, inverse.swapaxes(0, 1), 1e-9, 0), "inverse")
        require((self.units > 0).all(), "units")

    @property
    def tested(self) -> list[slice]:
        return [test.columns for test in self.design.formula.tests]

    def covariances(self, agreement: Agreement) -> Quantities:
        width, tests = self.shape(agreement)[1], enumerate(self.design.formula.tests)
        return {f"covariances.{at}": Quantity((test.size, test.size, width)) for at, test in tests}

    def in_units(self, covariances: list[Array]) -> Arrays:
        units = (self.units[columns] for columns in self.tested)
        return {
            str(at): (covariance / own / own[:, None]).clip(-_BOUND, _BOUND)
            for at, (covariance, own) in enumerate(zip(covariances, units, strict=True))
        }


class Errors(Message):
    #: Of each test's columns.
    covariances: Arrays
    #: One over each estimate's degrees of freedom.
    lumps: Array
    #: How many sites can make each estimate alone.
    sites: Array


def _own_fit(sample: Sample) -> Arrays:
    """The site's own estimates and their precisions, both zero where it has none."""
    own, columns = solve(sample.products), range(sample.x.shape[1])
    covariances, lumps = sandwich(sample, own.slopes, [slice(at, at + 1) for at in columns])
    usable = own.estimable & (lumps < 1 / LEAST_FREEDOM) & (own.deviation > 0)
    variances = np.vstack([each[0] for each in covariances])
    precisions = usable / np.where(variances > 0, variances, np.inf)
    estimates, lumps = own.slopes.estimates * usable, np.where(usable, lumps, 0)
    return {"own_estimates": estimates, "own_precisions": precisions, "own_lumps": lumps}


class AskErrors(FittedRequest[Errors]):
    reply_type = Errors
    tells = "weighted sums of the squared residuals of {}, for standard errors"
    #: Whether the site also fits its own model, and keeps it for the next requests.
    by_site: bool

    def quantities(self, agreement: Agreement) -> Quantities:
        shape = self.shape(agreement)
        return self.covariances(agreement) | {
            "lumps": Quantity(shape, 2.0**10),
            "sites": counts(*shape),
        }

    def answer(self, site: SiteData, memory: Memory) -> Errors | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return Withheld()
        covariances, lumps = sandwich(sample, self.slopes, self.tested)
        usable = np.zeros(lumps.shape, dtype=bool)
        if self.by_site:
            own = _own_fit(sample)
            usable = own["own_precisions"] * self.units**2 < _LARGEST_WEIGHT
            own["own_precisions"] *= usable
            usable &= own["own_precisions"] > 0
            memory.keep(memory.recall() | own | {"own_fit": _fit_name(self)})
        return Errors(
            covariances=self.in_units(covariances), lumps=lumps.clip(0, 2.0**10), sites=usable
        )


def _fit_name(request: BlockRequest[Any]) -> Array:
    name = f"{request.responses!r} {request.design!r} {request.block}"
    return np.frombuffer(name.encode(), np.uint8)


def _recalled_fit(request: BlockRequest[Any], memory: Memory) -> list[Array] | None:
    state = memory.recall()
    known = np.array_equal(state.get("own_fit", ()), _fit_name(request))
    return (
        [state[f"own_{name}"] for name in ("estimates", "precisions", "lumps")] if known else None
    )


class Draws(Message):
    #: For each test, (B x columns x F).
    estimates: Arrays
    covariances: Arrays


class AskSignFlips(FittedRequest[Draws]):
    """Not for single edges, of which a thousand resamples would be too much to send."""

    reply_type = Draws
    tells = "sums of the residuals of {} with random signs, for corrected p-values"
    joins_copies = True
    batch: Count
    resamples: Annotated[int, Field(ge=1, le=_LARGEST_BATCH)]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        size = self.responses.size(allowed.agreement)
        sizes = batches(self.design.formula, size, allowed.permutations)
        require(sizes[self.batch : self.batch + 1] == [self.resamples], "number of resamples")

    def quantities(self, agreement: Agreement) -> Quantities:
        width = self.shape(agreement)[1]
        return self.covariances(agreement) | {
            f"estimates.{at}": Quantity((self.resamples, test.size, width), _DRAW_BOUND, step=1e-3)
            for at, test in enumerate(self.design.formula.tests)
        }

    def answer(self, site: SiteData, memory: Memory) -> Draws | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return Withheld()
        rng = generator(self.at.split.seed, "signs", site.name, site.secret, self.batch)
        draws, covariances = resampled(sample, self.slopes, self.tested, self.resamples, rng)
        estimates = {
            str(at): (drawn / self.units[columns]).clip(-_DRAW_BOUND, _DRAW_BOUND)
            for at, (drawn, columns) in enumerate(zip(draws, self.tested, strict=True))
        }
        return Draws(estimates=estimates, covariances=self.in_units(covariances))


def weighted_powers(gaps: Array, precisions: Array, between: Array | None) -> Array:
    """w and wb of a site's estimates. Without a variance ``between`` sites, w^2 and wb^2 too."""
    if between is not None:
        weights = precisions / (1 + precisions * between)
        return np.stack([weights, weights * gaps])
    return np.stack([precisions, precisions * gaps, precisions**2, precisions * gaps**2])


class Spread(Message):
    sums: Array


class AskHeterogeneity(BlockRequest[Spread]):
    """Asked twice: for Cochran's Q, and then for the random-effects mean."""

    reply_type = Spread
    tells = "this site's own estimates for {}, weighted, to measure how much the sites differ"
    #: (P x F): the consortium's estimates, from which each site's gap is taken, and its units.
    estimates: Array
    #: Zero where too few sites have an estimate.
    units: Array
    between: Array | None
    batch: Annotated[int, Field(ge=0, le=1)]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        arrays = [self.estimates, self.units, *([] if self.between is None else [self.between])]
        require(
            [each.shape for each in arrays] == [self.shape(allowed.agreement)] * (2 + self.batch),
            "totals",
        )
        require(all((each >= 0).all() for each in arrays[1:]), "totals")

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"sums": Quantity((4 if self.between is None else 2, *self.shape(agreement)))}

    def answer(self, site: SiteData, memory: Memory) -> Spread | Withheld:
        if (own := _recalled_fit(self, memory)) is None:
            return Withheld()
        gaps = np.nan_to_num(ratio(own[0] - self.estimates, self.units))
        sums = weighted_powers(gaps, own[1] * self.units**2, self.between)
        return Spread(sums=sums.clip(-_BOUND, _BOUND))


class OwnRows(Message):
    """(P x F). A precision of zero marks an estimate that the site cannot make."""

    estimates: Array
    precisions: Array
    #: One over their degrees of freedom.
    lumps: Array
    #: (P x counts): the site's people behind each column.
    support: Array
    #: The other sites' estimates, and whether they can make them.
    others: Array
    others_known: Array


class AskOwnRows(BlockRequest[OwnRows]):
    reply_type = OwnRows
    tells = "this site's own estimates and standard errors for {}, and the estimates without it"
    summed = False
    optional = True
    total: Products

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        asked = AskProducts(responses=self.responses, design=self.design, block=self.block)
        shapes = {name: each.shape for name, each in asked.quantities(allowed.agreement).items()}
        require({name: own.shape for name, own in self.total} == shapes, "totals")

    def quantities(self, agreement: Agreement) -> Quantities:
        each = dict.fromkeys(OwnRows.model_fields, Quantity(self.shape(agreement), bound=1e300))
        return each | {"support": counts(len(self.design.formula.columns), COUNTS)}

    def answer(self, site: SiteData, memory: Memory) -> OwnRows | Withheld:
        own, sample = _recalled_fit(self, memory), self.sample(site, memory)
        if own is None or sample is None:
            return Withheld()
        rest = {name: whole - getattr(sample.products, name) for name, whole in self.total}
        others = solve(Products(**rest))
        return OwnRows(
            estimates=own[0],
            precisions=own[1],
            lumps=own[2],
            support=Included.of(site, self.design.formula, self.responses).support,
            others=others.slopes.estimates * others.estimable,
            others_known=others.estimable.astype(np.uint8),
        )
