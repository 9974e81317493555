"""Fitting a trained model to a new site, on that site's own machine.

Without labels only the probabilities move: the logits are flattened a little, and shifted so that
they average the stated prevalence. With labels, a slope and a shift are fitted, and then a ridge
correction of the weights on what those leave. Cross-validation decides how far to go.
A number's true values serve as its labels, and its predictions as the logits.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit
from scipy.stats import rankdata

from feddose.cohort.outcome import Outcome, Scale
from feddose.cohort.people import People
from feddose.cohort.splits import assign_folds, resampled_counts
from feddose.core.compute import generator
from feddose.core.errors import InputError
from feddose.core.message import Array, Message
from feddose.learning.method import Method
from feddose.learning.scoring.intervals import chance_variance, not_reversed, reversal_warnings
from feddose.learning.scoring.results import Estimate, estimate
from feddose.learning.scoring.tally import DRAWS
from feddose.learning.trained import FOLLOWING, Model

Step: TypeAlias = Literal["unchanged", "recalibrated", "refitted"]

LEAST_PEOPLE = 10
LEAST_CLASS = 5
FOLDS, REPEATS = 5, 4
#: A model is surer than it should be away from home, so its logits are first scaled by this.
CAUTION = 0.75
#: The prior's deviation of the logarithm of that scale, which labels can move.
_SLOPE_PRIOR = 0.5
_LEAST_SLOPE = 0.02
#: On the whole scan at unit mean norm, against the loss summed over people.
_PENALTY = 0.2
#: The most numbers held in memory for a correction of the weights: 1 GB.
_MOST_NUMBERS = 2**28
#: A refit has turned the model round if its scores correlate with the given ones under this.
_TURNED = -0.5


class Trial(Message):
    """One step's metrics on people whom it was not fitted to."""

    brier: float | None = None
    #: Within folds, so that the folds' different shifts do not count.
    auc: float | None = None
    #: These take their places for a number, with the slope of predicted on true.
    mean_absolute_error: float | None = None
    r: float | None = None
    following: float | None = None
    #: The given model's error less this one, with a paired interval.
    gain: Estimate | None

    @property
    def error(self) -> float:
        return self.brier or self.mean_absolute_error or 0

    @property
    def ordering(self) -> float:
        return self.auc or self.r or 0


class Adaptation(Message):
    """The schema of ``adaptation.json``."""

    format_version: Literal[1] = 1
    study: str
    people: int
    sites: tuple[str, ...]
    #: The stated one, or the labelled people's share of cases.
    prevalence: float | None
    #: The column of a number, which has no prevalence.
    outcome: str | None = None
    labelled: bool
    step: Step
    #: Empty without labels, when nothing can be measured.
    trials: dict[Step, Trial] = {}  # noqa: RUF012
    warnings: tuple[str, ...] = ()


def _shift(logits: Array, prevalence: float) -> float:
    """What makes the probabilities average ``prevalence``."""
    reach = float(np.abs(logits).max()) + 50
    return brentq(lambda shift: expit(logits + shift).mean() - prevalence, -reach, reach)


def _line(logits: Array, labels: Array, outcome: Outcome) -> tuple[float, float]:
    """The most probable positive slope, with its shift. It keeps the people's order."""
    if outcome.is_number:
        centred, prior = logits - logits.mean(), labels.var() / _SLOPE_PRIOR**2
        slope = max((centred @ labels + prior) / (centred @ centred + prior or 1), _LEAST_SLOPE)
        return slope, outcome.shift(slope * logits, labels)

    def loss(log_ratio: float) -> float:
        scaled = CAUTION * np.exp(log_ratio) * logits
        signed = (scaled + _shift(scaled, labels.mean())) * (1 - 2 * labels)
        return float(np.logaddexp(0, signed).sum() + (log_ratio / _SLOPE_PRIOR) ** 2 / 2)

    best = minimize_scalar(loss, bounds=(-4, 3), options={"xatol": 1e-3})
    slope = CAUTION * float(np.exp(best.x))
    return slope, _shift(slope * logits, labels.mean())


def _correction(
    kernel: Array, logits: Array, labels: Array, outcome: Outcome
) -> tuple[Array, float]:
    """One Newton step of ridge regression from ``logits``: each person's weight in the
    added filter, and the shift that keeps the mean logit."""
    errors, curvatures = outcome.derivatives(logits, labels)
    centred = kernel - kernel.mean(axis=0) - kernel.mean(axis=1)[:, None] + kernel.mean()
    system = float(curvatures.mean()) * centred + _PENALTY * np.eye(len(labels))
    weights = np.linalg.solve(system, -errors)
    weights -= weights.mean()
    return weights, -float((kernel @ weights).mean())


def _rescaled(model: Model, slope: float, shift: float) -> Model:
    weights = model.weights
    return model.with_weights(slope=slope * weights.slope, offset=slope * weights.offset + shift)


def to_prevalence(method: Method, model: Model, people: People, prevalence: float) -> Model:
    if len(people) < LEAST_PEOPLE:
        raise InputError(
            f"Adapting needs the scans of {LEAST_PEOPLE} people, and the study has {len(people)}."
        )
    return _rescaled(model, CAUTION, _shift(CAUTION * method.logits(model, people), prevalence))


@dataclass(frozen=True)
class _Labelled:
    logits: Array
    labels: Array
    #: The products of their whole scans, where the weights can be corrected.
    kernel: Array | None
    outcome: Outcome

    def steps(self, fitted: Array) -> dict[Step, Array]:
        """Everybody's logits after each step, fitted to those of the mask ``fitted``."""
        slope, shift = _line(self.logits[fitted], self.labels[fitted], self.outcome)
        line = slope * self.logits + shift
        found: dict[Step, Array] = {"unchanged": self.logits, "recalibrated": line}
        if self.kernel is not None:
            own = self.kernel[np.ix_(fitted, fitted)]
            weights, back = _correction(own, line[fitted], self.labels[fitted], self.outcome)
            found["refitted"] = line + self.kernel[:, fitted] @ weights + back
        return found


def _ordering(logits: Array, labels: Array, outcome: Outcome) -> Array:
    """Sums over folds that give the AUC or r."""
    if outcome.is_number:
        true, predicted = labels - labels.mean(), logits - logits.mean()
        return np.array([true @ predicted, true @ true, predicted @ predicted])
    cases = labels.sum()
    ranked = rankdata(logits) @ labels - cases * (cases + 1) / 2
    return np.array([ranked, *[cases * (len(labels) - cases)] * 2])


def _ordered(sums: Array) -> float:
    return float(sums[0] / (np.sqrt(sums[1] * sums[2]) or 1))


def _trials(own: _Labelled, people: People, seed: int) -> dict[Step, Trial]:
    size, labels, outcome, rng = len(own.labels), own.labels, own.outcome, generator(seed, "adapt")
    errors: dict[Step, Array] = {}
    right: dict[Step, Array] = {}
    for _ in range(REPEATS):
        folds = assign_folds(people, FOLDS, rng)
        for held in (folds == fold for fold in np.unique(folds)):
            for step, logits in own.steps(~held).items():
                missed = np.abs(outcome.expected(logits[held]) - labels[held])
                missed **= 1 if outcome.is_number else 2
                errors.setdefault(step, np.zeros(size))[held] += missed / REPEATS
                right[step] = right.get(step, 0) + _ordering(logits[held], labels[held], outcome)
    weights = np.vstack([np.ones(size), resampled_counts(people, DRAWS, generator(seed, "gain"))])
    weights /= weights.sum(axis=1, keepdims=True)

    def trial(missed: Array, sums: Array) -> Trial:
        gain, ordered = estimate(weights @ (errors["unchanged"] - missed)), _ordered(sums)
        if not outcome.is_number:
            return Trial(brier=missed.mean(), auc=ordered, gain=gain)
        following = sums[0] / (sums[1] or 1)
        return Trial(mean_absolute_error=missed.mean(), r=ordered, following=following, gain=gain)

    return {step: trial(missed, right[step]) for step, missed in errors.items()}


def reversals(logits: Array, people: People) -> list[str]:
    """A warning if the model is far worse than chance within the sites, or at any one."""
    found: dict[str | None, tuple[float, float]] = {}
    weights, outcome = [], people.outcome
    for site, own in people.by_site().items():
        if np.ptp(truth := people.truth[own].astype(np.float64)):
            variance = chance_variance(own.sum(), None if outcome.is_number else truth.sum())
            found[site] = _ordered(_ordering(logits[own], truth, outcome)), variance
            weights.append(own.sum())
    if found:
        shares, (values, variances) = (
            np.divide(weights, sum(weights)),
            np.array([*found.values()]).T,
        )
        found[None] = shares @ values, shares**2 @ variances
    return reversal_warnings(found, outcome)


def require_same_way_round(method: Method, given: Model, adapted: Model, people: People) -> None:
    """A refit would learn a swap of the labels, and hide it behind a good AUC."""
    before, after = (method.logits(model, people) for model in (given, adapted))
    found = reversals(before, people)
    if np.ptp(before) and np.corrcoef(before, after)[0, 1] < _TURNED:
        found.append(
            "The refitted model would rank these people against the given one's order. Check that "
            f"{not_reversed(method.outcome)}."
        )
    if found:
        raise InputError(
            f"{found[0]} If all is right, give --allow-reversal and --exact, which let adapt turn "
            "it round."
        )


def to_labels(
    method: Method, model: Model, people: People, seed: int, *, refit: bool = True
) -> tuple[Model, Step, dict[Step, Trial]]:
    """The step with the best cross-validated error among those that lose no AUC or r."""
    labels, outcome = people.truth.astype(np.float64), method.outcome
    cases, families = int(labels.sum()), {person.family for person in people.members}
    if outcome.is_number and len(families) < LEAST_CLASS:
        raise InputError(
            f"Adapting needs {LEAST_CLASS} families, and the study has {len(families)}."
        )
    if not outcome.is_number and min(cases, len(people) - cases, len(families)) < LEAST_CLASS:
        raise InputError(
            f"Adapting to labels needs {LEAST_CLASS} cases and {LEAST_CLASS} controls, and the "
            f"study has {cases} and {len(people) - cases}. Give --prevalence to do without."
        )
    linear = refit and model.weights.edge_filter is not None
    fits = len(people) * max(model.setup.mean.shape[1], 8 * len(people)) <= _MOST_NUMBERS
    scans = people.centred(model.setup, 1)[0][:, 0] if linear and fits else None
    kernel = None if scans is None else (scans @ scans.T).astype(np.float64)
    own = _Labelled(method.logits(model, people), labels, kernel, outcome)
    trials = _trials(own, people, seed)
    # Each fold has its own slope, which alone can move an r that is pooled over them.
    least = trials["recalibrated" if outcome.is_number else "unchanged"].ordering - 1e-9
    safe = [step for step in trials if step != "refitted" or trials[step].ordering >= least]
    step = min(safe, key=lambda each: trials[each].error)
    if step == "unchanged":
        return model, step, trials
    slope, shift = _line(own.logits, labels, outcome)
    adapted = _rescaled(model, slope, shift)
    if step == "refitted" and kernel is not None and scans is not None:
        weights, back = _correction(kernel, slope * own.logits + shift, labels, outcome)
        edge_filter = adapted.edge_filter.copy()
        edge_filter[0] += weights @ scans / adapted.weights.slope
        adapted = adapted.with_weights(
            edge_filter=edge_filter, offset=adapted.weights.offset + back
        )
    if (following := trials[step].following) is not None:
        # The gap is now corrected by these people's line.
        scale = Scale(mean=labels.mean(), deviation=labels.std())
        setup = model.setup.model_copy(update={"outcome": scale})
        adapted = adapted.model_copy(
            update={"setup": setup, "facts": model.facts | {FOLLOWING: following}}
        )
    return adapted, step, trials
