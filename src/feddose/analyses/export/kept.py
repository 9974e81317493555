"""What ComBat keeps: the terms of ``--keep``, and whether the batches leave them."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from feddose.analyses.export.fitting import LEAST_PEOPLE
from feddose.analyses.export.usual import not_kept
from feddose.cohort.disclosure import enough
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import quote
from feddose.federation.coordinator import Coordinator
from feddose.stats.centring import Centred, centre
from feddose.stats.estimability import BY_RANGES
from feddose.stats.formula import STANDARD_LEVELS, Formula
from feddose.stats.least_squares import inverse_of
from feddose.stats.responses import Responses
from feddose.stats.syntax import Parsed, parse
from feddose.study.cells import column_key

#: A term is absorbed if the batches leave under this share of what the people tell of it, and its
#: standard error is then over this many of the residuals' standard deviations.
_LEAST_SHARE, _LARGEST_ERROR = 0.1, 0.2
_APART = (
    "the sites' or scanners' ranges overlap too little to tell a curve from their own effects. If "
    "you know its shape, name that with --keep, such as a line or a square"
)


def _parsed(word: str) -> Parsed:
    """The terms of one ``--keep``. Text that is no formula is a column's heading."""
    try:
        return parse(word)
    except InputError:
        return Parsed([((word, 1),)], [], {})


def kept_formula(words: Sequence[str], levels: Mapping[str, Sequence[str]]) -> Formula:
    return Formula.joining([*map(_parsed, words)], levels)


def as_meant(word: str, headings: Sequence[str]) -> str:
    """One ``--keep``, in backticks if it is a heading that would be read as a formula."""
    if word in headings and _parsed(word).terms != [((word, 1),)]:
        return f"`{word}`"
    if {*word} & {*"()^*:+"} and column_key(word) not in map(column_key, headings):
        parse(word)  # A faulty formula is refused as one, and not as an unknown column.
    return word


def _absorbed(centred: Centred, *, are_lines_chosen: bool) -> dict[str, str]:
    """The terms whose effects cannot be told from the batches', each with the reason.

    A line that the user chose is trusted to hold between the batches, however far apart they are.
    """
    formula, parts = centred.design.formula, centred.design.formula.parts
    # A column that follows from the others among everybody, such as an empty level, has no effect.
    free = np.flatnonzero(inverse_of(centred.whole_gram)[0].diagonal() > 0)
    (whole, _), (within, is_fixed) = (
        inverse_of(gram[np.ix_(free, free)]) for gram in (centred.whole_gram, centred.gram)
    )
    errors = np.sqrt(np.abs(within.diagonal())) * centred.design.stretch[free]
    is_weak = (whole.diagonal() < _LEAST_SHARE * within.diagonal()) & (errors > _LARGEST_ERROR)
    reasons = {}
    for at, fixed, weak in zip(free.tolist(), is_fixed, is_weak, strict=True):
        named = [parts[part] for part, _ in formula.columns[at]]
        is_line = any(part.level is None and not part.knot for part in named)
        is_judged = not (is_line and are_lines_chosen) and not any(part.knot for part in named)
        if not fixed or (weak and is_judged):
            reasons[at] = (
                "it goes with the site or the scanner, and too few people differ in it on one "
                "scanner"
            )
    reasons |= {at: _APART if why == BY_RANGES else why for at, why in centred.absorbed.items()}
    terms = zip(formula.names, formula.spans, strict=True)
    return {n: reasons[at] for n, span in terms for at in reasons if span.start <= at < span.stop}


def _cannot_keep(term: str, reason: str) -> InputError:
    """The refusal of a harmonisation that would remove a term's effect with the batches'."""
    advice = (
        "Leave out the sites whose people are all of one group, with --only. If each scanner has "
        "controls, use --fit-on controls."
        if "diagnosis" in term
        else "To give up its effect, name only the other columns with --keep."
    )
    what = "the change between visits" if term == "within(age)" else f"the effect of {quote(term)}"
    return InputError(
        f"ComBat would remove {what}, so no harmonised value would be right. By --keep or by "
        f"default, {quote(term)} cannot be estimated: {reason}. {advice} Or export without "
        "--harmonise."
    )


def centred_keeping(
    coordinator: Coordinator, formula: Formula, responses: Responses, *, is_given: bool
) -> tuple[Centred, list[str]]:
    """The design of a formula that the batches leave whole, and any warning.

    Sex is given up if only the default has it. Any other term that they absorb stops the run.
    """
    centred = centre(coordinator, formula, responses)
    # With one batch, nothing is removed.
    lost = _absorbed(centred, are_lines_chosen=is_given) if centred.batches > 1 else {}
    if "sex" in lost and not is_given:
        rest, _ = centred_keeping(coordinator, formula.without(["sex"]), responses, is_given=False)
        return rest, [not_kept("sex", "it goes with the site or the scanner")]
    for term, reason in lost.items():
        raise _cannot_keep(term, reason)
    return centred, []


def unmet_levels(
    centred: Centred, usual: Mapping[str, Array], minimum: int
) -> dict[str, tuple[str, ...]]:
    """Each factor's levels that too few people had, beside one that enough had.

    ``usual`` counts the people of the standard factors' levels, which the formula may lack.
    """
    formula, unmet = centred.design.formula, {}
    levels = {**STANDARD_LEVELS, **formula.levels}
    kept = zip(formula.variables, centred.level_people, strict=True)
    for name, people in {**usual, **{n: each for n, each in kept if n in formula.levels}}.items():
        few = tuple(compress(levels[name], ~enough(people, max(minimum, LEAST_PEOPLE))))
        if 0 < len(few) < len(levels[name]):
            unmet[name] = few
    return unmet
