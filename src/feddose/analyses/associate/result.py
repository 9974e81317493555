"""The schema of ``association.json``, and its rows and warnings from the fits."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from feddose.cohort.disclosure import (
    as_printed,
    each_unless_few,
    shareable_counts,
    shareable_parts,
    unless_few,
)
from feddose.core.message import Array, Arrays, Message, Result, added
from feddose.core.wording import quote, some
from feddose.stats.connectome import Measure, NetworkPairs
from feddose.stats.fit import LEVEL, Centred, Fit, false_discovery, holm, withheld_warnings
from feddose.stats.formula import Formula
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings


class PairResult(Message):
    """One term, for one measure of one network pair. A joint test has no estimate."""

    network_a: str
    network_b: str
    measure: str
    term: str
    people: int
    estimate: float | None
    standard_error: float | None
    low: float | None
    high: float | None
    effect: float | None
    statistic: float | None
    freedom: float | None
    p_value: float | None
    p_corrected: float | None
    q_value: float | None
    sites: float | None = None
    i_squared: float | None = None
    tau_squared: float | None = None
    cochran_q: float | None = None
    heterogeneity_p: float | None = None
    random_estimate: float | None = None
    random_standard_error: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_corrected is not None and self.p_corrected <= LEVEL


#: The columns of numbers that edges and pairs share.
NUMBERS = tuple(PairResult.model_fields)[5:]


class TermSummary(Message):
    term: str
    #: The edges that were tested, and those that pass the false discovery rate and Holm's rule.
    edges: int
    edges_by_q: int
    edges_by_holm: int
    #: The median over the edges.
    freedom: float | None
    i_squared: float | None
    #: Why the term has no estimate, if the rule on small groups withholds it.
    withheld: str = added("")


class StatedDesign(Message):
    """A formula, with the mean and the standard deviation of each of its parts, as a paper would
    print them. A level's mean is its share. ``None`` marks one that is withheld."""

    formula: Formula
    centres: tuple[float | None, ...]
    scales: tuple[float | None, ...]


#: Of the edges' numbers, in the result that each site is sent. They fill over half a message.
_MOST_SENT = 80_000_000


class Association(Result):
    format_version: Literal[1] = 1
    study: str
    seed: int
    permutations: int
    measure: Measure
    design: StatedDesign
    settings: Settings
    atlas: Atlas
    #: The networks' names and measures, and each region's place among the names.
    network_names: tuple[str, ...]
    measures: tuple[str, ...]
    networks: tuple[int, ...]
    people: int
    #: Those who lack a column of the formula. In a file it is ``None`` where they are few.
    left_out: int | None
    #: The scans that the study leaves out, by kind, where they are on one machine.
    excluded: dict[str, int | None] = added({})
    #: Each site that added anybody. Its number of people is known only on one machine.
    sites: dict[str, int | None]
    #: Whether any people were relatives, which too is known only on one machine.
    relatives: bool | None = None
    terms: tuple[TermSummary, ...]
    #: Term by term, and within each the clearest first.
    network_pairs: tuple[PairResult, ...]
    #: Too long for JSON. ``edges.tsv`` holds these (terms x edges), in ``triu_indices(N, 1)``'s
    #: order, and ``site_effects.tsv`` each site's (terms x measures * pairs).
    edges: Arrays = Field(default_factory=dict, exclude=True)
    by_site: dict[str, Arrays] = Field(default_factory=dict, exclude=True)
    versions: dict[str, str]
    command: str

    @property
    def significant(self) -> list[PairResult]:
        return [row for row in self.network_pairs if row.is_significant]

    def pairs_found(self, term: str) -> int:
        """How many pairs are significant by any measure."""
        return len({(r.network_a, r.network_b) for r in self.significant if r.term == term})

    def place(self, row: PairResult) -> tuple[int, int]:
        """Of a row, in a site's arrays."""
        count = len(self.network_names)
        a, b = (self.network_names.index(name) for name in (row.network_a, row.network_b))
        pair = a * count - a * (a + 1) // 2 + b
        term = [each.term for each in self.terms].index(row.term)
        return term, self.measures.index(row.measure) * count * (count + 1) // 2 + pair

    def shareable(self, minimum_group: int) -> Self:
        counts = {
            "sites": shareable_counts(self.sites, minimum_group),
            "left_out": unless_few(self.left_out, minimum_group),
            "excluded": each_unless_few(self.excluded, minimum_group),
        }
        return super().shareable(minimum_group).model_copy(update=counts)

    def for_sites(self) -> Self:
        if sum(each.size for each in self.edges.values()) <= _MOST_SENT:
            return self
        warning = "edges.tsv is too large to send to the sites. Ask the lead for it."
        return self.model_copy(update={"edges": {}}).with_warnings(warning)


#: With fewer degrees of freedom, and under a fifth of the people, a few of them carry a term.
_FEW = 20


def _columns(fit: Fit) -> Arrays:
    p_values = fit.columns["p_value"]
    found = fit.columns | {"q_value": np.array([*map(false_discovery, p_values)])}
    if "p_corrected" not in found:
        found["p_corrected"] = np.array([*map(holm, p_values)])
    lacking = np.broadcast_to(np.nan, p_values.shape)
    people = np.broadcast_to(fit.people, p_values.shape)
    return {"people": people} | {name: found.get(name, lacking) for name in NUMBERS}


def _finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _median(values: Array) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None


def pair_results(
    fit: Fit, pairs: NetworkPairs, names: Sequence[str], measures: Sequence[str]
) -> Iterator[PairResult]:
    columns, places = _columns(fit), list(product(measures, pairs.pairs.ends))
    for at, term in enumerate(fit.tests):
        own = {name: values[at] for name, values in columns.items()}
        for place in np.lexsort((own["p_value"], own["p_corrected"])).tolist():
            measure, (a, b) = places[place]
            if own["people"][place]:
                numbers: dict[str, Any] = {k: _finite(values[place]) for k, values in own.items()}
                yield PairResult(
                    network_a=names[a], network_b=names[b], measure=measure, term=term, **numbers
                )


def edge_results(fit: Fit) -> tuple[Arrays, tuple[TermSummary, ...]]:
    columns = _columns(fit)
    return columns, tuple(
        TermSummary(
            term=term,
            edges=np.isfinite(columns["p_value"][at]).sum(),
            edges_by_q=(columns["q_value"][at] <= LEVEL).sum(),
            edges_by_holm=(columns["p_corrected"][at] <= LEVEL).sum(),
            freedom=_median(columns["freedom"][at]),
            i_squared=_median(columns["i_squared"][at]),
            withheld=fit.withheld.get(term, ""),
        )
        for at, term in enumerate(fit.tests)
    )


def stated_design(centred: Centred, withheld: Collection[str], minimum: int) -> StatedDesign:
    """A number whose estimate is ``withheld`` has no mean, which one person would dominate."""
    design, parts = centred.design, centred.design.formula.parts
    shown = np.array([name not in withheld for name, _ in parts])
    for factor in design.formula.levels:
        own = [at for at, (name, _) in enumerate(parts) if name == factor]
        sizes = (centred.people * np.array(design.centres)[own]).round()
        levels = shareable_parts(np.append(sizes, centred.people - sizes.sum()), minimum)
        # The other levels' shares would give the reference's.
        shown[own] = levels[:-1] & levels[-1] | (sizes == 0)

    def stated(values: Sequence[float]) -> list[float | None]:
        return [as_printed(v) if given else None for v, given in zip(values, shown, strict=True)]

    centres, scales = stated(design.centres), stated(design.scales)
    return StatedDesign(formula=design.formula, centres=centres, scales=scales)


def model_warnings(centred: Centred, terms: Sequence[TermSummary]) -> Iterator[str]:
    formula = centred.design.formula
    yield from withheld_warnings({each.term: each.withheld for each in terms if each.withheld})
    if untested := [each.term for each in terms if not (each.edges or each.withheld)]:
        yield (
            f"There is no test of {some(untested)}. Within sites, too few people differ in it from "
            "the others to give it a standard error."
        )
    for each in terms:
        if each.freedom and each.freedom < min(_FEW, centred.people / 5):
            yield (
                f"A few people carry the term {quote(each.term)}: it has {each.freedom:.1f} "
                f"degrees of freedom among {centred.people:,} people. Its tests allow for that, so "
                "they can find only a large effect."
            )
    if lower := formula.lower_names:
        yield (
            f"The formula has a product or a power without {some(lower)}. Columns are centred "
            "before they are multiplied, so this is not the model that R would fit. Add them."
        )
