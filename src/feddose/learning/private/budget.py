"""From a user's epsilon and delta to a guarantee, and from that to a private fit's settings.

It was chosen on ABIDE-I, which is public, and checked on ADHD-200 and on synthetic studies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from feddose.cohort.holding import Cohort
from feddose.cohort.setup import DEFAULT_DELTA, Guarantee, guarantee_is_weak
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.options import Overrides
from feddose.core.wording import Caution, counted, some
from feddose.federation.noise import rho_of
from feddose.study.spec.settings import Settings

STEPS = 24
MOMENTUM = 0.8
#: How much each step's gradient counts in the final weights, once momentum has carried it on.
_INFLUENCE = (1 - MOMENTUM ** np.arange(STEPS, 0, -1)) / (1 - MOMENTUM)

#: The shares of a fit's rho. No request and no head count can change them.
MEAN_SHARE = 0.2
CENTRE_SHARE = 0.05
#: In proportion to influence, the steps leave the least noise in the weights.
STEP_SHARES: tuple[float, ...] = tuple(
    ((1 - MEAN_SHARE - CENTRE_SHARE) * _INFLUENCE / _INFLUENCE.sum()).tolist()
)

#: A fit that adjusts for motion divides the steps' shares between two heads and two small sums.
MOTION_PART, _SMALL_PART = 0.3, 0.02
OUTCOME_PART = 1 - MOTION_PART - 2 * _SMALL_PART
MOTION_SUM_SHARE = _SMALL_PART * math.fsum(STEP_SHARES)
#: The head of motion fits its training people too well, so they understate what to subtract.
MOTION_FACTOR = 1.5

#: Under this strength, fits on ABIDE-I were little better than guessing.
LEAST_STRENGTH = 40
MOST_RANK = 72
_LEAST_CANDIDATES = 20
_MOST_REACH = 1400.0


def strength(people: float, rho: float, sites: int, shares: int) -> float:
    """q: the people, over the deviation of the noise if all of ``rho`` went on one sum."""
    return people * math.sqrt(2 * rho * shares / sites)


@dataclass(frozen=True)
class Recipe:
    #: Of the spatial factor.
    rank: int
    #: How many components are measured a second time, before the best ``rank`` are kept.
    candidates: int
    step_size: float

    @classmethod
    def of(cls, strength: float, regions: int, of_a_number: bool = False) -> "Recipe":
        rank = min(round(5 + strength / 22), MOST_RANK, regions)
        # A number's errors are clipped harder, so its steps bring less noise and can be longer.
        reach = min(strength * (1 + of_a_number), _MOST_REACH)
        return cls(rank, min(max(rank, _LEAST_CANDIDATES), regions), reach / _INFLUENCE.sum())

    @property
    def taper(self) -> Array:
        """Each component's weight. Later ones hold less signal for the length that they add."""
        taper: Array = (1 + np.arange(self.rank) / self.rank) ** -0.7
        return taper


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


def budget_overrides(epsilon: float | None, delta: float | None, exact: bool = False) -> Overrides:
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
