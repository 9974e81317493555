"""From the fits to the rows of the tables, and the warnings that they give."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from feddose.association.results import NUMBERS, PairResult, StatedDesign, TermSummary
from feddose.cohort.disclosure import as_printed, shareable_parts
from feddose.linear.connectome import NetworkPairs
from feddose.linear.fit import LEVEL, Centred, Fit, false_discovery, holm, withheld_warnings
from feddose.message import Array, Arrays
from feddose.study.problems import quote, some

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
