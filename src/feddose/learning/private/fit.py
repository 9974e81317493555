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
    FOLLOWING_STEP,
    MOMENTUM,
    MOTION_FACTOR,
    MOTION_PART,
    OUTCOME_PART,
    STEPS,
    Recipe,
    fit_strength,
    influence_ahead,
)
from feddose.learning.private.dynamics import find_dynamics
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
    AskFollowing,
    AskMean,
    NoisyMean,
    View,
    lift,
    project,
    spread_reach,
)
from feddose.learning.private.sites import bounds_in, find_site_means
from feddose.learning.trained import Model, Weights
from feddose.study.records import Atlas

#: However loud the noise, this much of what was measured is kept, so that a factor is defined.
_LEAST_SIGNAL = 0.01
#: The spread of people's norms is not paid for. One so wide makes ``predict`` remark on nobody's.
_UNMEASURED_SPREAD = 1e6
#: A total under this many deviations of its noise is not divided by.
_SURE = 2
#: The fact that says which share of the sites' mean numbers a model was left to explain.
BETWEEN_SITES = "share of the sites' means"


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
    """What the sums before the descent give the head."""

    view: View
    recipe: Recipe
    #: The length of a typical core.
    length: float
    people: float
    scale: Scale
    #: The mean target of everybody, and of each of the guarantee's sites.
    usual: float
    site_means: Array
    #: Each region's network, and the networks' names.
    modules: tuple[tuple[int, ...], tuple[str, ...]]


def find_features(coordinator: Coordinator, head_counts: Array) -> NoisyStart:
    """Find the spatial factor: the leading eigenvectors of the mean scan, measured twice.

    ``head_counts`` are those who would train at each site, if nobody were excluded. The guesses at
    lengths only centre the ranges in which lengths are measured.
    """
    agreement, regions = coordinator.agreement, coordinator.agreement.regions
    guess = -0.85 * math.log(agreement.settings.connectivity.whole_scan_shrinkage) * regions**0.5
    whole = _mean(coordinator, AskMean(length=guess), max(head_counts.sum(), 1))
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
    scale = Scale()
    if middle is not None:
        # From the mean distance to the standard deviation, as for a normal distribution.
        deviation = math.sqrt(math.pi / 2) * core.case_share * spread_reach(agreement)
        scale = Scale(mean=middle, deviation=deviation)
    usual, site_means = find_site_means(coordinator, head_counts, scale)
    modules = find_modules(agreement, first.mean, split.seed)
    if agreement.settings.model.dynamic:
        block, length = find_dynamics(
            coordinator, modules[0], whole.people, length, scale, site_means
        )
        view = view.model_copy(update={"dynamics": block})
    return NoisyStart(view, recipe, length, whole.people, scale, usual, site_means, modules)


def _nesterov(
    coordinator: Coordinator,
    features: NoisyStart,
    rate: float,
    asking: Callable[[int, Array], PrivateRequest],
) -> Array:
    """Descend from zero. The fixed number of steps takes the place of a penalty."""
    weights = velocity = np.zeros(features.view.size + 1)
    for step in range(STEPS):
        request = asking(step, (weights + MOMENTUM * velocity).astype(np.float32))
        velocity = MOMENTUM * velocity + rate / features.people * release(coordinator, request)[0]
        weights = weights + velocity
    return weights


def _following(coordinator: Coordinator, features: NoisyStart, weights: Array, own: float) -> float:
    """Return the r within sites of these weights, or zero where chance could give it."""
    request = AskFollowing(weights=weights, own=own, site_means=features.site_means)
    (signed, whole), noise = release(coordinator, request)
    whole = max(whole, _SURE * noise)
    # As in cross-validation, a chance likeness of two people counts twice.
    chance = _SURE**2 * ((noise / whole) ** 2 + math.pi / features.people)
    r = min(signed / whole, 1)
    return float(r - chance / r) if r > math.sqrt(chance) else 0.0


def descend(
    coordinator: Coordinator, features: NoisyStart, kind: type[AskDescent] = AskDescent
) -> tuple[Array, float]:
    """Fit the outcome's head. Return its weights with the intercept last, and ``_following``.

    Where scans tell a number within sites, a site of higher values should score higher too. So
    from ``FOLLOWING_STEP`` on, the head is left that share of the sites' means to explain.
    """
    outcome, following = coordinator.agreement.outcome, 0.0
    rate = features.recipe.step_size * outcome.error_bound

    def asking(step: int, weights: Array) -> AskDescent:
        nonlocal following
        if outcome.is_number and step == FOLLOWING_STEP:
            own = rate / features.people * influence_ahead(step)
            following = _following(coordinator, features, weights, own)
        view = None if step else features.view
        means = features.site_means - following * (features.site_means - features.usual)
        return kind(step=step, weights=weights, view=view, scale=features.scale, site_means=means)

    return _nesterov(coordinator, features, rate, asking), following


def _motion_trend(coordinator: Coordinator, features: NoisyStart) -> Trend:
    cases, scale = min(max(features.usual, 0.01), 0.99), Scale()
    if not coordinator.agreement.outcome.is_number:
        scale = Scale(mean=cases, deviation=math.sqrt(cases * (1 - cases)))
    total, noise = release(coordinator, AskMotionTrend(scale=scale))
    level, slope = total[1:] / max(total[0], _SURE * noise)
    return Trend(scale=scale, level=level, slope=slope)


def descend_without_motion(coordinator: Coordinator, features: NoisyStart) -> tuple[Array, float]:
    """Fit the outcome's head, less as much of a head of motion as leaves it unrelated to motion."""
    agreement = coordinator.agreement
    strength = fit_strength(guarantee_in(agreement), features.people, coordinator.address.split)
    of_outcome = Recipe.of(strength * math.sqrt(OUTCOME_PART), agreement.regions, agreement.outcome)
    of_motion = Recipe.of(strength * math.sqrt(MOTION_PART), agreement.regions, CONTINUOUS)
    for_outcome = replace(features, recipe=of_outcome)
    weights, following = descend(coordinator, for_outcome, AskAdjustedDescent)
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
    return weights - MOTION_FACTOR * ratio * moved, following


def _setup(coordinator: Coordinator, features: NoisyStart, head_count: float) -> Setup:
    """Build a set-up from noisy numbers alone. What was not paid for is neutral."""
    agreement = coordinator.agreement
    split, channels = coordinator.address.split, agreement.feature_shape[0]
    mean = np.zeros(agreement.feature_shape, dtype=np.float32)
    if block := features.view.dynamics:
        mean[: len(block.gains)] = block.measures.lift(block.measures.centre)
    mean[0], (modules, names) = features.view.mean, features.modules
    return Setup(
        people=max(round(head_count), 1),
        case_share=0 if agreement.outcome.is_number else features.usual,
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
    agreement, split = coordinator.agreement, coordinator.address.split
    training_share = 1 - 1 / split.folds if split.folds else 1
    head_counts = training_share * coordinator.sum(AskHeadCount()).by_site
    features = find_features(coordinator, head_counts)
    fit = descend_without_motion if agreement.settings.analysis.adjust_for else descend
    (weights, following), view = fit(coordinator, features), features.view
    core, of_block = np.split(weights[:-1] * math.sqrt(1 - INTERCEPT**2), [view.centre.size])
    edge_filter = lift(core, view.factor)[None].astype(np.float32)
    if view.dynamics:
        edge_filter = np.vstack([edge_filter, view.dynamics.lift(of_block)[1:]])
    # The head was fitted at even odds, or to distances from the sites' means.
    usual = agreement.outcome.centre(features.usual, features.people)
    facts = {"rank": features.recipe.rank, "dynamic measures": len(of_block)}
    return Model(
        method=PRIVATE,
        setup=_setup(coordinator, features, head_counts.sum()),
        weights=Weights(
            edge_filter=edge_filter,
            offset=usual + INTERCEPT * weights[-1] - core @ view.centre / features.length,
            site_means=features.scale.mean + features.scale.deviation * features.site_means,
        ),
        facts=facts | ({BETWEEN_SITES: following} if agreement.outcome.is_number else {}),
    ).in_units()
