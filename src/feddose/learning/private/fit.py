"""The coordinator's side of a private fit. It reads noisy totals and public sizes, and no more."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from feddose.cohort.networks import find_modules
from feddose.cohort.outcome import CONTINUOUS, Scale
from feddose.cohort.setup import COVARIATES, Setup
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.private import PRIVATE, AskHeadCount, PrivateRequest, guarantee_in, release
from feddose.learning.private.budget import (
    MOMENTUM,
    MOTION_FACTOR,
    MOTION_PART,
    OUTCOME_PART,
    STEPS,
    Recipe,
    fit_strength,
)
from feddose.learning.private.motion import (
    AskAdjustedDescent,
    AskMotionDescent,
    AskMotionOverlap,
    AskMotionTrend,
    Trend,
)
from feddose.learning.private.requests import (
    INTERCEPT,
    AskCentre,
    AskDescent,
    AskMean,
    NoisyMean,
    View,
    bounds_in,
    lift,
    project,
    spread_reach,
)
from feddose.learning.trained import Model, Weights
from feddose.study.records import Atlas

#: However loud the noise, this much of what was measured is kept, so that a factor is defined.
_LEAST_SIGNAL = 0.01
#: The spread of people's norms is not paid for. One so wide makes ``predict`` remark on nobody's.
_UNMEASURED_SPREAD = 1e6
#: A total under this many deviations of its noise is not divided by.
_SURE = 2


def _likenesses(atlas: Atlas) -> list[Array]:
    """List the public reasons for two regions to be connected: one network, near, or mirrored."""
    networks = np.array([region.network or "" for region in atlas.regions])
    together = (networks[:, None] == networks) & (networks != "")
    likenesses = [np.ones(together.shape), together]
    placed = np.array([region.position is not None for region in atlas.regions])
    if placed.sum() > 2:
        from scipy.spatial.distance import cdist

        positions = np.array([region.position or (0, 0, 0) for region in atlas.regions])
        distances = np.stack([cdist(positions, positions * [side, 1, 1]) for side in (1, -1)])
        distances[:, ~placed] = distances[:, :, ~placed] = np.inf
        spacing = np.median(np.sort(distances[0, placed], axis=1)[:, 1]) or 1.0
        near, wide = (np.exp(-((distances / spacing / width) ** 2) / 2) for width in (1, 2))
        likenesses += [*near, *wide, wide.max(axis=0) * together]
    return likenesses


def split_mean(mean: Array, noise: float, atlas: Atlas) -> tuple[Array, Array, float]:
    """Return the edges that the atlas explains, the rest, and the rest's share of signal.

    ``noise`` is the deviation of each edge. The diagonal is left at zero.
    """
    edges = edges_of(len(atlas.regions))
    between = edges.rows != edges.columns
    design = np.stack([edges.pack(each) * between for each in _likenesses(atlas)], axis=1)
    explained = design @ np.linalg.lstsq(design, mean)[0]
    rest = (mean - explained) * between
    variance = max(float(rest @ rest) / between.sum(), 1e-30)
    return explained, rest, max(1 - noise**2 / variance, _LEAST_SIGNAL)


def shrink_core(core: Array, noise: float, rank: int) -> Array:
    """Apply a Wiener filter on blocks that double in size, as the leading entries hold most."""
    edges = edges_of(rank)
    rows, columns = (np.log2(1 + each / 4).astype(int) for each in (edges.rows, edges.columns))
    blocks = np.unique(rows * rank + columns, return_inverse=True)[1]
    power = np.bincount(blocks, core**2) / np.bincount(blocks)
    shrunk: Array = core * np.maximum(1 - noise**2 / np.maximum(power, 1e-30), 0)[blocks]
    return shrunk


def leading_eigenvectors(matrix: Array, count: int) -> Array:
    vectors: Array = np.linalg.eigh(matrix)[1][:, : -count - 1 : -1].copy()
    return vectors


def _mean(coordinator: Coordinator, request: AskMean | AskCentre, people: float) -> NoisyMean:
    return NoisyMean.of(*release(coordinator, request), request.length, people)


@dataclass(frozen=True)
class NoisyStart:
    """What the two means give the head."""

    view: View
    recipe: Recipe
    #: The length of a typical core.
    length: float
    people: float
    case_share: float
    scale: Scale


def find_features(coordinator: Coordinator, head_count: float) -> NoisyStart:
    """Find the spatial factor: the leading eigenvectors of the mean scan, measured twice.

    The guesses at lengths only centre the ranges in which lengths are measured.
    """
    agreement, regions = coordinator.agreement, coordinator.agreement.regions
    guess = -0.85 * math.log(agreement.settings.connectivity.whole_scan_shrinkage) * regions**0.5
    whole = _mean(coordinator, AskMean(length=guess), head_count)
    split = coordinator.address.split
    strength = fit_strength(guarantee_in(agreement), whole.people, split)
    recipe = Recipe.of(strength, regions, agreement.outcome)

    explained, rest, signal = split_mean(whole.values, whole.noise, agreement.atlas)
    # The best guess at each edge shrinks the rest more than suits the few leading components.
    mean, sharper = explained + signal * rest, explained + math.sqrt(signal) * rest
    wide = leading_eigenvectors(
        edges_of(regions).unpack(sharper.astype(np.float32)), recipe.candidates
    )
    first = View(mean=mean.astype(np.float32), factor=wide, centre=project(sharper - mean, wide))

    guess = 0.7 * whole.length * (recipe.candidates / regions) ** 0.4
    low, high = bounds_in(agreement)
    middle = low + (high - low) * whole.case_share if agreement.outcome.is_number else None
    core = _mean(coordinator, AskCentre(view=first, length=guess, middle=middle), whole.people)
    centre = first.centre + shrink_core(core.values, core.noise, recipe.candidates)
    mean_core = edges_of(recipe.candidates).unpack(project(mean, wide) + centre)
    turn = leading_eigenvectors(mean_core, recipe.rank) * recipe.taper
    view = View(mean=first.mean, factor=wide @ turn, centre=project(centre, turn))
    # Fewer and lighter components leave about this much of a core's length.
    length = (
        core.length * (recipe.rank / recipe.candidates) ** 0.7 * float(recipe.taper.mean()) ** 1.5
    )
    if middle is None:
        return NoisyStart(view, recipe, length, whole.people, whole.case_share, Scale())
    # From the mean distance to the standard deviation, as for a normal distribution.
    deviation = math.sqrt(math.pi / 2) * core.case_share * spread_reach(agreement)
    return NoisyStart(
        view, recipe, length, whole.people, 0, Scale(mean=middle, deviation=deviation)
    )


def _nesterov(
    coordinator: Coordinator,
    features: NoisyStart,
    rate: float,
    asking: Callable[[int, Array], PrivateRequest],
) -> Array:
    """Descend from zero. The fixed number of steps takes the place of a penalty."""
    weights = velocity = np.zeros(len(features.view.centre) + 1)
    for step in range(STEPS):
        request = asking(step, (weights + MOMENTUM * velocity).astype(np.float32))
        velocity = MOMENTUM * velocity + rate / features.people * release(coordinator, request)[0]
        weights = weights + velocity
    return weights


def descend(
    coordinator: Coordinator, features: NoisyStart, kind: type[AskDescent] = AskDescent
) -> Array:
    """Fit the outcome's head, and return its weights with the intercept last."""

    def asking(step: int, weights: Array) -> AskDescent:
        view = None if step else features.view
        return kind(step=step, weights=weights, view=view, scale=features.scale)

    rate = features.recipe.step_size * coordinator.agreement.outcome.error_bound
    return _nesterov(coordinator, features, rate, asking)


def _motion_trend(coordinator: Coordinator, features: NoisyStart) -> Trend:
    cases, scale = features.case_share, Scale()
    if not coordinator.agreement.outcome.is_number:
        scale = Scale(mean=cases, deviation=math.sqrt(cases * (1 - cases)))
    total, noise = release(coordinator, AskMotionTrend(scale=scale))
    level, slope = total[1:] / max(total[0], _SURE * noise)
    return Trend(scale=scale, level=level, slope=slope)


def descend_without_motion(coordinator: Coordinator, features: NoisyStart) -> Array:
    """Fit the outcome's head, less as much of a head of motion as leaves it unrelated to motion."""
    agreement = coordinator.agreement
    strength = fit_strength(guarantee_in(agreement), features.people, coordinator.address.split)
    of_outcome = Recipe.of(strength * math.sqrt(OUTCOME_PART), agreement.regions, agreement.outcome)
    of_motion = Recipe.of(strength * math.sqrt(MOTION_PART), agreement.regions, CONTINUOUS)
    weights = descend(coordinator, replace(features, recipe=of_outcome), AskAdjustedDescent)
    trend = _motion_trend(coordinator, features)
    moved = _nesterov(
        coordinator,
        features,
        of_motion.step_size * CONTINUOUS.error_bound,
        lambda step, ahead: AskMotionDescent(step=step, weights=ahead, trend=trend),
    )
    units = np.full(len(weights), math.sqrt(1 - INTERCEPT**2) / features.length)
    units[-1] = INTERCEPT
    overlap = AskMotionOverlap(heads=np.array([weights, moved]) * units, trend=trend)
    (shared, whole), noise = release(coordinator, overlap)
    # Their ratio, but near zero where the scans tell too little of motion to rise above the noise.
    ratio = shared * max(whole, 0) / (whole**2 + (_SURE * noise) ** 2)
    adjusted: Array = weights - MOTION_FACTOR * ratio * moved
    return adjusted


def _setup(coordinator: Coordinator, features: NoisyStart, head_count: float) -> Setup:
    """Build a set-up from noisy numbers alone. What was not paid for is neutral."""
    agreement = coordinator.agreement
    split, channels = coordinator.address.split, agreement.feature_shape[0]
    mean = np.zeros(agreement.feature_shape, dtype=np.float32)
    mean[0] = features.view.mean
    modules, names = find_modules(agreement, mean[0], split.seed)
    return Setup(
        people=max(round(head_count), 1),
        case_share=features.case_share,
        sites=tuple(guarantee_in(agreement).summed(split)),
        mean=mean,
        scale=np.full(channels, 1 / features.length, dtype=np.float32),
        unseen_edges=np.zeros(0, dtype=np.intp),
        log_energy_mean=np.zeros(channels),
        log_energy_deviation=np.full(channels, _UNMEASURED_SPREAD),
        covariate_mean=np.zeros(len(COVARIATES)),
        covariate_scale=np.zeros(len(COVARIATES)),
        modules=modules,
        module_names=names,
        outcome=features.scale,
    )


def fit_privately(coordinator: Coordinator) -> Model:
    """Fit a model under the agreement's guarantee.

    Training scales each core to unit length. The model divides all by a typical length, and so
    stays linear in the edges.
    """
    folds = coordinator.address.split.folds
    head_count = max(coordinator.sum(AskHeadCount()).people * (1 - 1 / folds if folds else 1), 1)
    features = find_features(coordinator, head_count)
    adjusts, view = coordinator.agreement.settings.analysis.adjust_for, features.view
    weights = (descend_without_motion if adjusts else descend)(coordinator, features)
    core = weights[:-1] * math.sqrt(1 - INTERCEPT**2)
    return Model(
        method=PRIVATE,
        setup=_setup(coordinator, features, head_count),
        weights=Weights(
            edge_filter=lift(core, view.factor)[None].astype(np.float32),
            offset=INTERCEPT * weights[-1] - core @ view.centre / features.length,
        ),
        facts={"rank": features.recipe.rank},
    ).in_units()
