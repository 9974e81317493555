"""The coordinator's side: from a formula to every estimate and test."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import fdtrc, stdtr, stdtrit

from feddose.cohort.disclosure import dominated_estimate, enough
from feddose.cohort.setup import Agreement
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import Array, Arrays
from feddose.core.wording import some
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.stats.formula import Design, Formula
from feddose.stats.least_squares import Products, Solution, heterogeneity, ratio, solve
from feddose.stats.requests import (
    DIGITS,
    AskErrors,
    AskHeterogeneity,
    AskMeans,
    AskOwnRows,
    AskProducts,
    AskSignFlips,
    Errors,
    OwnRows,
    about,
    batches,
    blocks,
)
from feddose.stats.responses import Responses, rests_on_few, shareable_by_site
from feddose.stats.robust import LEAST_FREEDOM, corrected, distance

#: A corrected p-value at or under this is called a finding. Intervals cover one less this.
LEVEL = 0.05
MOST_RESAMPLES = 100_000


def require_resamples(count: int) -> None:
    if not 1 <= count <= MOST_RESAMPLES:
        raise InputError(
            f"--permutations is {count}. Give 1 to {MOST_RESAMPLES:,}; 1,000 is usual."
        )


def false_discovery(p_values: Array) -> Array:
    """Benjamini and Hochberg's q-values, over the tests that were made."""
    # SciPy's takes a second to import.
    found, order = p_values.copy(), np.argsort(p_values)[: np.isfinite(p_values).sum()][::-1]
    shares = np.arange(len(order), 0, -1) / max(len(order), 1)
    found[order] = np.minimum.accumulate(p_values[order] / shares)
    return found


def holm(p_values: Array) -> Array:
    found, order = p_values.copy(), np.argsort(p_values)[: np.isfinite(p_values).sum()]
    found[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(0, 1)
    return found


@dataclass(frozen=True)
class Centred:
    design: Design
    people: int
    left_out: int
    #: Those that added anybody.
    sites: tuple[str, ...]
    #: The people behind each column: see ``linear.support``.
    support: Array


def centre(coordinator: Coordinator, formula: Formula, responses: Responses) -> Centred:
    try:
        total = coordinator.sum(
            about(AskMeans, type(responses))(responses=responses, formula=formula)
        )
    except TooFewPeopleError:
        raise TooFewPeopleError(
            "No site that reaches its minimum_group has anybody with a value in every column of "
            "the formula. Use fewer terms."
        ) from None
    design = Design.of(formula, total.people, *(total.sums @ DIGITS))
    return Centred(
        design, int(total.people), int(total.left_out), coordinator.contributors, total.support
    )


def summed_products(
    coordinator: Coordinator, design: Design, responses: Responses
) -> Iterator[Products]:
    """Block by block. Each is asked for only when the last one has been dealt with."""
    asking = about(AskProducts, type(responses))
    for block in range(len(blocks(design.formula, responses.size(coordinator.agreement)))):
        yield coordinator.sum(asking(responses=responses, design=design, block=block))


@dataclass(frozen=True)
class Fit:
    """``columns`` are (tests x F), in the table's own units, with NaN where there is no value, or
    the rule on small groups withholds it.

    They are ``estimate``, ``standard_error``, ``low``, ``high``, ``effect`` (standardised),
    ``freedom``, ``statistic`` (t, or F for a joint test), ``p_value``, ``p_corrected`` if
    resampled, and those of ``heterogeneity``.
    """

    tests: tuple[str, ...]
    columns: Arrays
    #: (F): each response's people, or zero where they are few.
    people: Array
    #: (P): whether any response fixes each column's estimate.
    estimable: Array
    #: For each site that states its own: ``estimate``, ``standard_error`` and ``without_site``.
    by_site: Mapping[str, Arrays]
    #: The tests that are withheld for every response, each with the reason.
    withheld: Mapping[str, str]


@dataclass(frozen=True)
class Regression:
    """What is asked of one kind of responses."""

    responses: Responses
    #: For p-values that are corrected over all the responses, test by test.
    resamples: int = 0
    #: Whether the sites' heterogeneity is measured.
    spread: bool = False
    #: Whether each site is asked for its own estimates.
    own_rows: bool = False

    def requests(self) -> RequestTypes:
        """Beside the ``AskMeans`` of ``centre``."""
        kinds: list[Any] = [AskProducts, AskErrors, *[AskSignFlips] * bool(self.resamples)]
        kinds += [AskHeterogeneity] * self.spread + [AskOwnRows] * self.own_rows
        return [about(kind, type(self.responses)) for kind in kinds]

    def rounds(self, formula: Formula, agreement: Agreement) -> int:
        size = self.responses.size(agreement)
        each = 2 + len(batches(formula, size, self.resamples)) + 2 * self.spread + self.own_rows
        return each * len(blocks(formula, size))

    def fit(self, coordinator: Coordinator, centred: Centred) -> Fit:
        design, minimum = centred.design, coordinator.minimum_group
        tests, maxima = design.formula.tests, np.zeros((len(design.formula.tests), self.resamples))
        columns, by_site = defaultdict(list), defaultdict[str, Any](lambda: defaultdict(list))
        estimable, given = np.zeros((2, len(design.units)), dtype=bool)
        thin = rests_on_few(centred.support, minimum)
        for block, total in enumerate(summed_products(coordinator, design, self.responses)):
            part = _Block(self, coordinator, design, block, total, solve(total))
            errors = part.fitted(AskErrors, by_site=self.spread or self.own_rows)
            found = part.tests(errors)
            if self.resamples:
                found["score"], largest = part.scores()
                maxima = np.fmax(maxima, largest)
            people = total.people * enough(total.people, minimum)
            shown = ~(thin[:, None] | dominated_estimate(errors.lumps, minimum)) & (people > 0)
            for site, own in part.site_estimates(centred.support, shown).items():
                for name, values in own.items():
                    by_site[site][name].append(values)
            tested = np.array([shown[test.columns].all(axis=0) for test in tests])
            for name, values in (found | part.heterogeneity(errors.sites)).items():
                columns[name].append(np.where(tested, values, np.nan))
            columns["people"].append(people)
            estimable |= part.solution.estimable.any(axis=1)
            given |= (part.solution.estimable & shown).any(axis=1)
        whole = _joined(columns)
        if self.resamples:
            resampled = np.array([*map(corrected, whole.pop("score"), maxima)])
            whole["p_corrected"] = np.maximum(resampled, whole["p_value"])
        withheld = {
            test.name: _why_withheld(any(thin[test.columns]), minimum)
            for test in tests
            if (estimable & ~given)[test.columns].any()
        }
        people, stated = whole.pop("people"), {site: _joined(own) for site, own in by_site.items()}
        return Fit(tuple(test.name for test in tests), whole, people, estimable, stated, withheld)


def _why_withheld(is_thin: bool, minimum: int) -> str:
    if is_thin:
        return (
            f"it rests on fewer than {minimum} people, in its own group or in the reference. Join "
            "a rare level to another, and list a common level first under levels"
        )
    return "one or two people dominate it. Look for an outlying value with feddose check"


def withheld_warnings(withheld: Mapping[str, str]) -> list[str]:
    """From ``Fit.withheld``: one for each reason."""
    return [
        f"The estimate of {some((name for name in withheld if withheld[name] == reason), 40)} is "
        f"withheld: {reason}."
        for reason in dict.fromkeys(withheld.values())
    ]


def _joined(parts: dict[str, list[Array]]) -> Arrays:
    return {name: np.concatenate(parts.pop(name), axis=-1) for name in list(parts)}


def margin(freedom: Array) -> Array:
    """Half of an interval, in standard errors. The quantile is slow, and freedoms repeat."""
    mantissas, exponents = np.frexp(freedom)
    distinct, places = np.unique(np.ldexp(mantissas.round(4), exponents), return_inverse=True)
    quantiles: Array = stdtrit(distinct, 1 - LEVEL / 2)[places]
    return quantiles


@dataclass(frozen=True)
class _Block:
    asked: Regression
    coordinator: Coordinator
    design: Design
    block: int
    total: Products
    solution: Solution

    def request(self, kind: Any, **fields: Any) -> Any:
        responses = self.asked.responses
        asking = about(kind, type(responses))
        return asking(responses=responses, design=self.design, block=self.block, **fields)

    @property
    def units(self) -> Array:
        units = np.sqrt(np.abs(self.solution.slopes.spread)) * self.solution.deviation
        return np.where(units > 0, units, 1)

    def fitted(self, kind: Any, **fields: Any) -> Any:
        slopes = self.solution.slopes
        return self.coordinator.sum(self.request(kind, slopes=slopes, units=self.units, **fields))

    def by_test(self, values: Array, power: int = 1) -> Array:
        """From (P x F) to (tests x F), in the table's units to this power. A joint test has NaN."""
        own, tests = values / self.design.units[:, None] ** power, self.design.formula.tests
        single = np.array([[test.size == 1] for test in tests])
        return np.where(single, own[[test.columns.start for test in tests]], np.nan)

    def tests(self, errors: Errors) -> Arrays:
        solution, tests = self.solution, self.design.formula.tests
        lumps = np.where(solution.deviation > 0, errors.lumps, np.nan)
        freedoms = ratio(np.ones(1), np.where(lumps < 1 / LEAST_FREEDOM, lumps, np.nan))
        scaled = np.where(freedoms > 0, solution.estimates / self.units, np.nan)
        freedom, statistic, p_value = np.empty((3, len(tests), scaled.shape[1]))
        error = np.empty_like(scaled)
        for at, test in enumerate(tests):
            covariance, own = errors.covariances[str(at)], scaled[test.columns]
            freedom[at] = least = freedoms[test.columns].min(axis=0) + 0 * own.sum(axis=0)
            if test.size == 1:
                error[test.columns] = np.sqrt(covariance[0]) + 0 * own
                statistic[at] = ratio(own, error[test.columns])[0]
                p_value[at] = 2 * stdtr(least, -np.abs(statistic[at]))
            else:
                # Hotelling's form of the Wald test (Tipton and Pustejovsky, 2015).
                left = np.maximum(least - test.size + 1, LEAST_FREEDOM)
                statistic[at] = distance(own, covariance) ** 2 * left / (least * test.size)
                p_value[at] = fdtrc(test.size, left, statistic[at])
        estimate, standard_error = (
            self.by_test(solution.estimates),
            self.by_test(error * self.units),
        )
        half = margin(freedom) * standard_error
        return {
            "estimate": estimate,
            "standard_error": standard_error,
            "low": estimate - half,
            "high": estimate + half,
            "effect": self.by_test(solution.estimates / solution.deviation, 0),
            "freedom": freedom,
            "statistic": statistic,
            "p_value": p_value,
        }

    def scores(self) -> tuple[Array, Array]:
        """Each test's statistic (tests x F), and its largest in each resample (tests x B)."""
        formula, scaled = self.design.formula, self.solution.estimates / self.units
        scaled, largest = np.where(self.solution.deviation > 0, scaled, np.nan), []
        size = self.asked.responses.size(self.coordinator.agreement)
        for batch, count in enumerate(batches(formula, size, self.asked.resamples)):
            draws, observed, maxima = (
                self.fitted(AskSignFlips, batch=batch, resamples=count),
                [],
                [],
            )
            for at, test in enumerate(formula.tests):
                covariance = draws.covariances[str(at)]
                observed.append(distance(scaled[test.columns], covariance))
                drawn = distance(draws.estimates[str(at)], covariance)
                maxima.append(drawn.max(axis=1, where=np.isfinite(observed[-1]), initial=0))
            largest.append(maxima)
        return np.array(observed), np.concatenate(largest, axis=1)

    def site_estimates(self, support: Array, shown: Array) -> dict[str, Arrays]:
        """Of the sites that state theirs, where the pooled estimate (P x F) is ``shown``.

        A site is a subgroup, so the rule on small groups holds for it and for all the others.
        """
        asked = self.request(AskOwnRows, total=self.total)
        rows: dict[str, OwnRows] = self.coordinator.collect(asked) if self.asked.own_rows else {}
        minimum, found = self.coordinator.minimum_group, {}
        supports = np.reshape([own.support for own in rows.values()], (len(rows), *support.shape))
        shareable = shareable_by_site(supports, support, minimum)
        for (site, own), columns in zip(rows.items(), shareable, strict=True):
            given = shown & columns[:, None] & ~dominated_estimate(own.lumps, minimum)
            known = np.where(given & (own.precisions > 0), 1, np.nan)
            others = np.where(given * own.others_known, own.others, np.nan)
            found[site] = {
                "estimate": self.by_test(own.estimates * known),
                "standard_error": self.by_test((own.precisions * known) ** -0.5),
                "without_site": self.by_test(others),
            }
        return found

    def heterogeneity(self, sites: Array) -> Arrays:
        if not self.asked.spread:
            return {}
        estimates = self.solution.slopes.estimates
        units = self.units * ((sites >= 2) & self.solution.estimable)

        def sums(between: Array | None) -> Array:
            fields = {"estimates": estimates, "units": units, "batch": int(between is not None)}
            return np.asarray(
                self.coordinator.sum(self.request(AskHeterogeneity, between=between, **fields)).sums
            )

        found = heterogeneity(sites, sums)
        return {
            "sites": self.by_test(sites, 0),
            "i_squared": self.by_test(found.i_squared, 0),
            "cochran_q": self.by_test(found.q, 0),
            "heterogeneity_p": self.by_test(found.p_value, 0),
            "tau_squared": self.by_test(found.tau_squared * units**2, 2),
            "random_estimate": self.by_test(estimates + found.mean * units),
            "random_standard_error": self.by_test(found.standard_error * units),
        }
