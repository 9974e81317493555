"""From a user's epsilon and delta to a guarantee, with what they should know before it is spent."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from feddose.cohort.guarantee import DEFAULT_DELTA, Guarantee, guarantee_is_weak
from feddose.cohort.holding import Cohort
from feddose.cohort.splits import Split
from feddose.errors import InputError
from feddose.privacy.accounting import rho_of
from feddose.study.cautions import Caution
from feddose.study.problems import counted, some
from feddose.study.spec.settings import Settings
from feddose.training.private.recipe import LEAST_STRENGTH, strength

PRIVATE = "feddose-private"
_DEFAULT = "feddose"
NO_CHOICE = """\
Choose whether the model is private or exact. Nothing was done.
  --epsilon 3  Private. Noise hides each person, so it can be published. It loses some accuracy.
  --exact      Exact. It can tell who trained it, and their diagnoses: keep it like the scans.
In Python, or under [privacy] in the study file, the names are epsilon and exact."""
#: With fewer sites nothing is sealed, so each adds all the noise.
_LEAST_SHARING = 3


def check_budget(epsilon: float | None, delta: float | None) -> None:
    for name, value, end in (("epsilon", epsilon, math.inf), ("delta", delta, 1)):
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < value < end):
            fit = "finite, such as 3" if name == "epsilon" else "under 1, such as 1e-5"
            raise InputError(f"{name} is {value!r}. Give a number that is positive and {fit}.")


def budget_overrides(epsilon: float | None, delta: float | None, exact: bool = False) -> list[str]:
    """A call's arguments as the keys of the study file that they stand for.

    An epsilon overrules the file's ``exact``. Nothing overrules the file's epsilon but another.
    """
    check_budget(epsilon, delta)
    if not isinstance(exact, bool):
        raise InputError(f"exact is {exact!r}. Give True or False.")
    given = {"epsilon": epsilon, "delta": delta}
    found = [f"privacy.{key}={float(own)!r}" for key, own in given.items() if own is not None]
    return found + [f"privacy.exact={str(exact).lower()}"] * (exact or epsilon is not None)


def guarantee_of(
    epsilon: float | None, delta: float | None, sites: Sequence[str], colluding: int | None = None
) -> Guarantee | None:
    """By default one site may collude, as in a consortium that is sealed wherever it can be."""
    check_budget(epsilon, delta)
    if epsilon is None:
        if delta is not None:
            raise InputError("delta protects nobody without epsilon. Give both, or neither.")
        return None
    if colluding is None:
        colluding = 1 if len(sites) >= _LEAST_SHARING else len(sites) - 1
    guarantee = Guarantee(
        epsilon=epsilon, delta=delta or DEFAULT_DELTA, sites=tuple(sites), colluding=colluding
    )
    fit_rho(guarantee)
    return guarantee


def fit_rho(guarantee: Guarantee) -> float:
    return rho_of(guarantee.epsilon, guarantee.delta)


def fit_strength(guarantee: Guarantee, people: float, split: Split) -> float:
    sites = len(guarantee.summed(split))
    return strength(people, fit_rho(guarantee), sites, guarantee.shares(split))


def private_forms(methods: Sequence[str], *, private: bool) -> tuple[str, ...]:
    """The methods to run, with or without a guarantee."""
    if not private:
        if PRIVATE in methods:
            raise InputError(f"{PRIVATE} needs a budget. Give epsilon, as in --epsilon 3.")
        return tuple(methods)
    if others := [name for name in methods if name not in (_DEFAULT, PRIVATE)]:
        raise InputError(
            f"There is no private form of {some(others)}. With epsilon, the method is {_DEFAULT}: "
            "run the others as exact."
        )
    return (PRIVATE,)


def under_guarantee(
    cohort: Cohort, epsilon: float | None, delta: float | None, sites: Sequence[str] | None = None
) -> Cohort:
    """The cohort of a simulation, among ``sites`` or else those that have usable people."""
    guarantee = guarantee_of(epsilon, delta, sites or list(cohort.people.by_site()))
    return replace(cohort, agreement=cohort.agreement.model_copy(update={"guarantee": guarantee}))


def cohort_warnings(cohort: Cohort, training_share: float = 1) -> list[str]:
    if cohort.agreement.guarantee is None:
        return []
    people = training_share * sum(site.head_count for site in cohort.sites())
    found = budget_warnings(cohort.agreement.guarantee, cohort.agreement.settings, people)
    outcome, values = cohort.agreement.settings.outcome, cohort.people.truth
    if (
        outcome.column
        and outcome.range
        and (outside := (values != values.clip(*outcome.range)).sum())
    ):
        clipped = (
            "{} lies outside outcome.range for {}, and is clipped to it in training. Check that "
            "the range is in the column's unit."
        )
        whom = counted(outside, "person", "people"), "some people"
        found.append(Caution(*(clipped.format(outcome.column, each) for each in whom)))
    return found


def least_people(guarantee: Guarantee) -> int:
    """Under about this many training people, a fit is mostly noise."""
    return math.ceil(LEAST_STRENGTH / fit_strength(guarantee, 1, Split(seed=0)))


def budget_warnings(
    guarantee: Guarantee, settings: Settings, people: float | None, in_all: float = 0
) -> list[str]:
    """``people`` is the public head count of a fit, if it is known. ``in_all`` is the epsilon of
    the whole plan or evaluation that the fit is part of."""
    found, epsilon, delta = [], guarantee.epsilon, guarantee.delta
    if guarantee_is_weak(total := max(epsilon, in_all)):
        found.append(
            f"In all, epsilon {total:.3g} is too large to mean much: someone who knows everybody "
            "else can tell that a person took part, and largely recover their diagnosis and "
            "network measures. 1 to 8 is usual."
        )
    if delta * (people or 1000) >= 1:
        found.append(
            f"delta {delta:g} is too large to mean much: it would allow publishing that share of "
            f"the people whole. Keep it well under one over their number, such as {DEFAULT_DELTA}."
        )
    if people is not None and people < least_people(guarantee):
        found.append(
            f"epsilon {epsilon:g} is too small for about {people:,.0f} people to learn much: the "
            f"model will be mostly noise. It needs some {least_people(guarantee):,} people. Raise "
            "epsilon, or add people."
        )
    ignored = [
        f"{table}.{key}"
        for table in ("model", "training")
        for key, value in getattr(settings, table)
        if value != getattr(getattr(Settings(), table), key) and key != "modules"
    ]
    if ignored:
        found.append(f"Private training sets its own ranks and steps, and ignores {some(ignored)}.")
    return found
