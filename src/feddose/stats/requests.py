"""What a site is asked for a linear model. ``about`` makes each request for one kind of responses.

Whatever follows the first fit is in units of the estimates' ordinary standard errors, so that
fixed point resolves it whatever the responses' scale.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Generic, TypeVar, cast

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
from feddose.stats.design import Design
from feddose.stats.formula import Formula, Test
from feddose.stats.least_squares import Products, Slopes, ratio, solve
from feddose.stats.responses import SUPPORT_WIDTH, Responses
from feddose.stats.robust import Sample, resampled, sandwich
from feddose.stats.sites import SiteFit, site_shares, weighted_powers

_NUMBERS_PER_MESSAGE = 2**20
_LARGEST_BATCH = 1000
#: Of whatever is in units of a standard error.
_BOUND = 2.0**32
_DRAW_BOUND = 2.0**12
#: Of one over an estimate's degrees of freedom.
_INVERSE_DF_BOUND = 2.0**10
#: A site whose estimate is this much more precise than the pooled one has a constant response.
_LARGEST_WEIGHT = 2.0**16


def blocks(formula: Formula, responses: int) -> list[slice]:
    """The responses of each request, so that no message and no array grows with the atlas."""
    step = _NUMBERS_PER_MESSAGE // (len(formula.columns) + 2) ** 2
    return [slice(at, min(at + step, responses)) for at in range(0, responses, step)]


def batches(formula: Formula, tests: Sequence[Test], responses: int, resamples: int) -> list[int]:
    """How many of the resamples each request asks for."""
    # By the whole formula's terms, so that no batch depends on which columns are sparse.
    terms = {test.term for test in tests}
    widths = (
        s.stop - s.start for n, s in zip(formula.names, formula.spans, strict=True) if n in terms
    )
    numbers = sum(width * min(width, 2) for width in widths) * blocks(formula, responses)[0].stop
    size = min(max(_NUMBERS_PER_MESSAGE // numbers, 1), _LARGEST_BATCH)
    return [min(size, resamples - first) for first in range(0, resamples, size)]


def product_quantities(columns: int, width: int, bound: float) -> Quantities:
    """The form of ``Products`` for P ``columns`` and F responses, of a size up to ``bound``."""
    return {
        "people": counts(width),
        "sites": counts(width),
        "x": Quantity((columns, width), bound=2.0**40),
        "y": Quantity((width,), bound=2.0**18 * bound),
        "gram": Quantity((columns, columns, width)),
        "cross": Quantity((columns, width), bound=2.0**20 * bound),
        "squares": Quantity((width,), bound=2.0**16 * bound**2),
    }


def require_total(total: Products, columns: int, width: int) -> None:
    """Raise ``UnfitError`` unless a total that a site is sent has P ``columns`` and F responses."""
    shapes = {name: each.shape for name, each in product_quantities(columns, width, 1).items()}
    require({name: values.shape for name, values in total} == shapes, "totals")


class ModelRequest(Request[Reply], Generic[Reply]):
    """A request about some responses. Its ``tells`` may have a place for their ``about``."""

    responses: Responses

    @property
    @abstractmethod
    def model_formula(self) -> Formula:
        """The formula whose people and columns are in the reply."""

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.responses.check(allowed)
        self.responses.check_formula(self.model_formula.planned, allowed)

    def without_anybody(self, site: SiteData) -> Reply | Withheld:
        """The reply of a site that has none of the responses' people."""
        if not self.responses.is_subgroup:
            return Withheld()
        zeros: dict[str, Any] = {}
        for place, quantity in self.quantities(site.agreement).items():
            name, _, key = place.partition(".")
            value = np.zeros(quantity.shape) if quantity.shape else 0
            zeros[name] = zeros.get(name, {}) | {key: value} if key else value
        return cast(Reply, self.reply_type(**zeros))


class FormulaRequest(ModelRequest[Reply], Generic[Reply]):
    """A request that needs the formula's people, and no design."""

    formula: Formula

    @property
    def model_formula(self) -> Formula:
        return self.formula


class DesignRequest(ModelRequest[Reply], Generic[Reply]):
    """A request that needs the design matrix."""

    design: Design

    @property
    def model_formula(self) -> Formula:
        return self.design.formula


Asking = TypeVar("Asking", bound=ModelRequest[Any])


@cache
def _about(kind: Any, responses: Any) -> Any:
    name = f"Ask{responses.wire_name}{kind.wire_name.removeprefix('Ask')}"
    made = create_model(name, __base__=kind, __module__=__name__, responses=(responses, ...))
    made.tells = kind.tells.format(responses.about)  # type: ignore[attr-defined]
    return made


def about(kind: type[Asking], responses: type[Responses]) -> type[Asking]:
    """The request's type for these responses, which a site can approve or refuse alone."""
    made: type[Asking] = _about(kind, responses)
    return made


class BlockRequest(DesignRequest[Reply], Generic[Reply]):
    """A request about one of the ``blocks`` of the responses."""

    block: Count

    def span(self, agreement: Agreement) -> slice:
        return blocks(self.design.formula, self.responses.size(agreement))[self.block]

    def shape(self, agreement: Agreement) -> tuple[int, int]:
        """The numbers of the design's columns and of the block's responses, P and F."""
        span = self.span(agreement)
        return len(self.design.formula.columns), span.stop - span.start

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        size = self.responses.size(allowed.agreement)
        require(self.block < len(blocks(self.design.formula, size)), "block")

    def sample(self, site: SiteData, memory: Memory) -> Sample | None:
        return self.responses.sample(site, memory, self.design, self.span(site.agreement))

    def _block_name(self) -> Array:
        name = f"{self.responses!r} {self.design!r} {self.block}"
        return np.frombuffer(name.encode(), np.uint8)

    def keep(self, memory: Memory, **arrays: Array) -> None:
        """Leave arrays at the site, for the later requests about this block."""
        memory.keep(memory.recall() | arrays | {"block": self._block_name()})

    def recall(self, memory: Memory) -> Arrays | None:
        """The site's state, if the last arrays that were kept are of this block."""
        state = memory.recall()
        return state if np.array_equal(state.get("block", ()), self._block_name()) else None


class AskProducts(BlockRequest[Products]):
    """The sums from which the coordinator solves for the pooled estimates."""

    reply_type = Products
    tells = "sums of {} times each term of the formula, and of the terms times each other"

    def quantities(self, agreement: Agreement) -> Quantities:
        return product_quantities(*self.shape(agreement), self.responses.bound)

    def answer(self, site: SiteData, memory: Memory) -> Products | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return self.without_anybody(site)
        for_each_response = {
            name: np.broadcast_to(values, (*values.shape[:-1], sample.width))
            for name, values in sample.products
        }
        return Products(**for_each_response)


class FittedRequest(BlockRequest[Reply], Generic[Reply]):
    """A request about the residuals of the pooled fit."""

    slopes: Slopes
    #: (P x F): the estimates' ordinary standard errors, or one.
    units: Array
    #: The terms to test, or ``None`` for all.
    tested: tuple[str, ...] | None = None

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        (columns, width), inverse = self.shape(allowed.agreement), self.slopes.inverse
        require(self.slopes.estimates.shape == self.units.shape == (columns, width), "slopes")
        require(inverse.shape in [(columns, columns, each) for each in (1, width)], "inverse")
        require(np.allclose(inverse, inverse.swapaxes(0, 1), 1e-9, 0), "inverse")
        require((self.units > 0).all(), "units")
        require(self.tests, "tests")

    @property
    def tests(self) -> list[Test]:
        return self.design.formula.tests_of(self.tested)

    def covariances(self, agreement: Agreement) -> Quantities:
        width, tests = self.shape(agreement)[1], enumerate(self.tests)
        return {f"covariances.{at}": Quantity((test.size, test.size, width)) for at, test in tests}

    def in_units(self, covariances: list[Array]) -> Arrays:
        """Each test's covariance, by its place, in squared standard errors."""
        errors = (self.units[test.columns] for test in self.tests)
        return {
            str(at): (covariance / error / error[:, None]).clip(-_BOUND, _BOUND)
            for at, (covariance, error) in enumerate(zip(covariances, errors, strict=True))
        }


class Errors(Message):
    #: Of each test's columns.
    covariances: Arrays
    #: (P x F): one over each estimate's degrees of freedom.
    inverse_df: Array
    #: (P x F): how many sites can make each estimate alone.
    sites: Array
    #: (F): how many people have each response.
    people: Array


class AskErrors(FittedRequest[Errors]):
    """The site's part of the robust standard errors."""

    reply_type = Errors
    tells = "weighted sums of the squared residuals of {}, for standard errors"
    #: Whether the site also fits the model alone, and keeps that fit for the next requests.
    by_site: bool

    def quantities(self, agreement: Agreement) -> Quantities:
        shape = self.shape(agreement)
        each = {"inverse_df": Quantity(shape, _INVERSE_DF_BOUND), "sites": counts(*shape)}
        return self.covariances(agreement) | each | {"people": counts(shape[1])}

    def answer(self, site: SiteData, memory: Memory) -> Errors | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return self.without_anybody(site)
        tested = [test.columns for test in self.tests]
        covariances, inverse_df = sandwich(sample, self.slopes, tested)
        inverse_df, precisions = inverse_df.clip(0, _INVERSE_DF_BOUND), np.zeros(inverse_df.shape)
        if self.by_site:
            alone = SiteFit.of(sample)
            precisions = alone.precisions * (alone.precisions * self.units**2 < _LARGEST_WEIGHT)
            self.keep(memory, **alone._replace(precisions=precisions)._asdict())
        return Errors(
            covariances=self.in_units(covariances),
            inverse_df=inverse_df,
            sites=precisions > 0,
            people=sample.people,
        )


class Draws(Message):
    #: For each test, its resampled estimates (B x columns x F), and their covariance.
    estimates: Arrays
    covariances: Arrays


class AskSignFlips(FittedRequest[Draws]):
    """A batch of resamples. It is not for single edges, of which they would be too much to send."""

    reply_type = Draws
    tells = "sums of the residuals of {} with random signs, for corrected p-values"
    batch: Count
    resamples: Annotated[int, Field(ge=1, le=_LARGEST_BATCH)]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        size = self.responses.size(allowed.agreement)
        sizes = batches(self.design.formula, self.tests, size, allowed.permutations)
        require(sizes[self.batch : self.batch + 1] == [self.resamples], "number of resamples")

    def quantities(self, agreement: Agreement) -> Quantities:
        width = self.shape(agreement)[1]
        return self.covariances(agreement) | {
            f"estimates.{at}": Quantity((self.resamples, test.size, width), _DRAW_BOUND, step=1e-3)
            for at, test in enumerate(self.tests)
        }

    def answer(self, site: SiteData, memory: Memory) -> Draws | Withheld:
        if (sample := self.sample(site, memory)) is None:
            return self.without_anybody(site)
        rng = generator(self.at.split.seed, "signs", site.name, site.secret, self.batch)
        tested = [test.columns for test in self.tests]
        draws, covariances = resampled(sample, self.slopes, tested, self.resamples, rng)
        estimates = {
            str(at): (drawn / self.units[columns]).clip(-_DRAW_BOUND, _DRAW_BOUND)
            for at, (drawn, columns) in enumerate(zip(draws, tested, strict=True))
        }
        return Draws(estimates=estimates, covariances=self.in_units(covariances))


class Spread(Message):
    #: See ``weighted_powers``.
    sums: Array


class AskHeterogeneity(BlockRequest[Spread]):
    """It is asked twice: for Cochran's Q, and then for the random-effects mean."""

    reply_type = Spread
    tells = "this site's own estimates for {}, weighted, to measure how much the sites differ"
    #: (P x F): the pooled estimates, from which each site's gap is taken.
    estimates: Array
    #: Of the gaps. They are zero where too few sites have an estimate.
    units: Array
    between: Array | None
    batch: Annotated[int, Field(ge=0, le=1)]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        arrays = [self.estimates, self.units, *([] if self.between is None else [self.between])]
        shapes = [self.shape(allowed.agreement)] * (2 + self.batch)
        require([each.shape for each in arrays] == shapes, "totals")
        require(all((each >= 0).all() for each in arrays[1:]), "totals")

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"sums": Quantity((4 if self.between is None else 2, *self.shape(agreement)))}

    def answer(self, site: SiteData, memory: Memory) -> Spread | Withheld:
        if (alone := self.recall(memory)) is None:
            return Withheld()
        gaps = np.nan_to_num(ratio(alone["estimates"] - self.estimates, self.units))
        sums = weighted_powers(gaps, alone["precisions"] * self.units**2, self.between)
        return Spread(sums=sums.clip(-_BOUND, _BOUND))


class SiteEstimates(Message):
    """What one site states of its ``SiteFit``. Most arrays are (P x F)."""

    wire_name = "OwnRows"
    estimates: Array
    precisions: Array
    #: (3 x P x F), as ``shareable_by_influence`` takes it.
    influence: Array
    #: The site's ``Observations.support``. It comes with the first block, and is empty after.
    support: Array
    #: The other sites' estimates, and whether they can make them.
    others: Array
    others_known: Array


class AskSiteEstimates(BlockRequest[SiteEstimates]):
    """For the forest plots. The site's policy may keep this reply at home."""

    wire_name = "AskOwnRows"
    reply_type = SiteEstimates
    tells = "this site's own estimates and standard errors for {}, and the estimates without it"
    summed = False
    optional = True
    total: Products

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require_total(self.total, *self.shape(allowed.agreement))

    def quantities(self, agreement: Agreement) -> Quantities:
        columns, width = self.shape(agreement)
        each = dict.fromkeys(SiteEstimates.model_fields, Quantity((columns, width), bound=1e300))
        return each | {
            "influence": Quantity((3, columns, width), bound=_INVERSE_DF_BOUND),
            "support": counts(0 if self.block else columns, SUPPORT_WIDTH),
        }

    def answer(self, site: SiteData, memory: Memory) -> SiteEstimates | Withheld:
        alone, sample = self.recall(memory), self.sample(site, memory)
        if alone is None or sample is None:
            return Withheld()
        pooled, others = solve(self.total).slopes, solve(self.total.less(sample.products))
        part = sandwich(sample, pooled, [])[1].clip(0, _INVERSE_DF_BOUND)
        influence = site_shares(sample.products, pooled), part, alone["inverse_df"]
        support = np.zeros((0, SUPPORT_WIDTH))
        if not self.block:
            support = self.responses.observe(site, self.design.formula).support
        return SiteEstimates(
            estimates=alone["estimates"],
            precisions=alone["precisions"],
            influence=np.array(np.broadcast_arrays(*influence)),
            support=support,
            others=others.slopes.estimates * others.estimable,
            others_known=others.estimable.astype(np.uint8),
        )
