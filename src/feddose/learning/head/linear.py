"""Penalised linear heads fitted from federated sums, with inner validation alongside.

Each of J views has F + 1 heads: one that leaves out each inner fold, and one on everybody.
A site sees heads only as filters on edges. How they are parametrised is the coordinator's affair.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import torch

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.cohort.splits import Split
from feddose.cohort.variables import confound_ranks, unexplained
from feddose.core.message import Array, Message, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, Reply, TrainingRequest
from feddose.federation.state import Address, Memory
from feddose.learning.head.confounds import Combat, adjusted_gram, adjustment, preserved_covariates
from feddose.learning.head.lbfgs import minimise
from feddose.learning.head.separation import ScoreMoments, Separation
from feddose.learning.tensors import to_array
from feddose.learning.trained import UNVALIDATED
from feddose.stats.combat import Harmoniser

#: The intercept is the weight of a constant feature of about a principal component's size.
_CONSTANT_FEATURE = 0.2
#: Roughly the loss's largest curvature per person, for features of unit mean norm.
_CURVATURE = 0.03
#: g: what it costs a filter to point along a site's mean, where sites must not be told apart.
SITE_PENALTY = 1.0
#: A linear control has this many penalties, each a view.
_MOST_VIEWS_OF_ONE_CHANNEL = 4
#: The ridge penalty of a head that reads a confound.
_CONFOUND_PENALTY = 0.1
#: Starts the fact that says how well the scans show a confound, as a correlation.
READS = "correlation of its own head with"


class Heads(Message):
    """Linear heads as a site sees them, with ``filters`` of the shape (J x F + 1 x E).

    View j reads row ``components[j]`` of ``mixing @ channels``.

    With ``within_site``, scores are centred on each of a site's scanners and its own mean is added,
    so that the filters gain nothing by telling scanners apart. For the scanner's mean ``m_k``, the
    loss also gains ``g (w . m_k)^2 / 2 |m_k|^2``. Dividing by its length makes all scanners equally
    stiff, which L-BFGS needs to converge.

    The last views, one for each column that the study adjusts for, predict that column's rank
    within the site in place of the label.
    """

    setup: Setup
    mixing: Array
    components: tuple[int, ...]
    filters: Array
    intercepts: Array
    within_site: bool
    combat: Combat | None = None

    def check(self, allowed: Allowed) -> None:
        self.setup.check(allowed.agreement, allowed.sites)
        channels, edges = allowed.agreement.feature_shape
        views, folds = len(self.components), allowed.agreement.settings.training.inner_folds
        # The number of heads sets the inner folds, so another number is another partition.
        require(self.filters.shape == (views, folds + 1, edges), "inner folds", "split")
        require(self.intercepts.shape == (views, folds + 1), "intercepts")
        of_disease = views - len(allowed.agreement.settings.analysis.adjust_for)
        # A number's validation has one more view, the trend between sites.
        most = max(channels + 1, _MOST_VIEWS_OF_ONE_CHANNEL) + allowed.agreement.outcome.is_number
        require(0 < of_disease <= most, "views")
        if self.combat:
            self.combat.check(allowed.agreement)
            require(self.mixing.shape == (1, 1) and not self.within_site, "harmonisation")
        require(self.mixing.ndim == 2 and max(self.mixing.shape) <= channels, "mixing")
        require(set(self.components) <= set(range(len(self.mixing))), "components")

    def _scanner_effects(self, combat: Combat, people: People, memory: Memory) -> Array:
        """Return ComBat's shift and scale on each scanner (2 x scanners x E)."""
        if "effects" not in (state := memory.recall()):
            fitted = (combat.on_scanner(people.take(on), self.setup) for on in people.by_scanner())
            effects = np.stack([(each.shift, each.scale) for each in fitted], axis=1)
            memory.keep(state := {"effects": effects})
        return state["effects"]

    def passes(
        self, site: SiteData, split: Split, memory: Memory
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield the training people's components (B x components x E), a chunk at a time."""
        people = site.training(split)
        effects = self._scanner_effects(self.combat, people, memory) if self.combat else None
        for rows, values in site.spool(split).mixtures(self.setup, self.mixing):
            if self.combat and effects is not None:
                harmonise = Harmoniser(self.combat.slopes, *effects[:, people.scanners[rows]])
                values[:, 0] = harmonise(
                    values[:, 0], preserved_covariates(people, self.setup)[rows]
                )
            yield rows, torch.as_tensor(values, device=site.device)

    def readers(self) -> dict[int, slice | list[int]]:
        """Return the views of each component, which one product then serves together."""
        readers: dict[int, slice | list[int]] = {}
        for component in dict.fromkeys(self.components):
            views = [j for j, read in enumerate(self.components) if read == component]
            adjacent = views[-1] - views[0] < len(views)
            readers[component] = slice(views[0], views[-1] + 1) if adjacent else views
        return readers

    def inner_folds(self, people: People, site: SiteData, at: Address) -> Array:
        return at.split.inner_folds(people, self.filters.shape[1] - 1, site.minimum_group)


def scanner_means(people: People, setup: Setup) -> Array:
    """Return each scanner's centred mean (scanners x channels x E)."""
    means = []
    for group in map(people.take, people.by_scanner()):
        means.append(sum(values.sum(axis=0) for _, values in group.stream(setup)) / len(group))
    return np.array(means, np.float32)


def recalled_means(people: People, setup: Setup, memory: Memory) -> Array:
    """Return ``scanner_means``, read from the scans only in the first round that needs them."""
    state = memory.recall()
    if "site means" not in state:
        memory.keep(state := {"site means": scanner_means(people, setup)})
    return state["site means"]


def stiffness(means: Array) -> Array:
    """Return ``g / |m_k|^2``. The floor is for a lone site, whose centred mean is only rounding."""
    weights: Array = SITE_PENALTY / (np.vecdot(means, means) + 1e-4)
    return weights


def _ranks(people: People, site: SiteData) -> Array:
    return confound_ranks(people, site.agreement.settings.analysis.adjust_for)


class _HeadsRequest(TrainingRequest[Reply], Generic[Reply]):
    heads: Heads

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.heads.check(allowed)


class Gradients(Message):
    losses: Array
    filters: Array
    intercepts: Array


class AskGradients(_HeadsRequest[Gradients]):
    """Each head's loss and its gradient, summed over the people whom it trains on."""

    reply_type = Gradients
    tells = "sums of the connections, each weighted by the model's error on that person"

    def quantities(self, agreement: Agreement) -> Quantities:
        shape, people = self.heads.filters.shape, self.heads.setup.people
        # Scans have unit mean norm, so a typical entry is 1 / sqrt(E). A sum of errors times
        # entries would reach the bound if everybody's were 64 times that, and all of one sign.
        entry = 1 / math.sqrt(shape[2])
        filters = Quantity(shape, bound=64 * people * entry, step=2e-4 * math.sqrt(people) * entry)
        return {
            "losses": Quantity(shape[:2]),
            "filters": filters,
            "intercepts": Quantity(shape[:2]),
        }

    def compute(self, people: People, site: SiteData, memory: Memory) -> Gradients:
        heads, folds = self.heads, self.heads.inner_folds(people, site, self.at)
        groups = people.by_scanner() if heads.within_site else []
        means = np.zeros((len(heads.components), 0, heads.filters.shape[2]), dtype=np.float32)
        ranks = _ranks(people, site).T.astype(np.float32)
        of_disease = len(heads.components) - len(ranks)
        outcome, truth = people.outcome, heads.setup.targets(people.truth).astype(np.float32)
        middle = outcome.expected(np.zeros(1, dtype=np.float32))
        targets = np.vstack([np.tile(truth, (of_disease, 1)), ranks + middle])
        offsets = np.zeros((len(targets), 1, len(people)), dtype=np.float32)
        if groups:
            by_channel = recalled_means(people, heads.setup, memory)[:, : heads.mixing.shape[1]]
            means = (heads.mixing[list(heads.components)] @ by_channel).swapaxes(0, 1)
        for group in groups:
            offsets[:of_disease, :, group] = outcome.centre(float(truth[group].mean()), group.sum())
        trains = np.arange(heads.filters.shape[1])[:, None] != folds
        in_group = np.array(groups, dtype=np.float32).reshape(-1, len(people))
        filters, intercepts, labels, counted, members, centres, shifts, stiff = (
            torch.as_tensor(array, device=site.device)
            for array in (
                *(heads.filters, heads.intercepts, targets, trains),
                *(in_group, means, offsets, stiffness(means)[:, None]),
            )
        )
        # (J x heads x scanners), and then (J x heads x people).
        mean_scores = filters @ centres.mT
        shifts = shifts + intercepts[..., None] - mean_scores @ members
        readers = heads.readers()
        stacked = {component: filters[views].flatten(0, 1) for component, views in readers.items()}
        sums = {component: torch.zeros_like(stack) for component, stack in stacked.items()}
        logits, errors = torch.empty_like(shifts), torch.empty_like(shifts)
        for rows, mixed in heads.passes(site, self.at.split, memory):
            for component, views in readers.items():
                scores = stacked[component] @ mixed[:, component].T
                scores = shifts[views, :, rows] + scores.view(-1, len(counted), len(mixed))
                error = outcome.errors(scores, labels[views, None, rows]) * counted[:, rows]
                sums[component].addmm_(error.flatten(0, 1), mixed[:, component])
                logits[views, :, rows], errors[views, :, rows] = scores, error
        gradients = torch.empty_like(filters)
        for component, views in readers.items():
            gradients[views] = sums[component].view(-1, *filters.shape[1:])
        by_person = outcome.loss(logits, labels[:, None].expand_as(logits), "none")
        losses = (by_person * counted).sum(dim=2) + (stiff * mean_scores.square()).sum(dim=2) / 2
        gradients.baddbmm_(stiff * mean_scores - errors @ members.T, centres)
        slopes = errors.sum(dim=2)
        return Gradients(
            losses=to_array(losses), filters=to_array(gradients), intercepts=to_array(slopes)
        )


class AskValidation(_HeadsRequest[ScoreMoments]):
    """The moments of each person's scores from the heads that did not train on them."""

    reply_type = ScoreMoments
    tells = "sums of the scores of cases and of controls"
    tells_of_a_number = "sums of the predictions, and of their products with the outcome"

    def quantities(self, agreement: Agreement) -> Quantities:
        confounds = len(agreement.settings.analysis.adjust_for)
        return ScoreMoments.quantities(len(self.heads.components) + confounds)

    def compute(self, people: People, site: SiteData, memory: Memory) -> ScoreMoments:
        heads, folds = self.heads, self.heads.inner_folds(people, site, self.at)
        filters = torch.as_tensor(heads.filters, device=site.device)
        scores = np.empty((len(people), len(filters)))
        for rows, mixed in heads.passes(site, self.at.split, memory):
            for j, component in enumerate(heads.components):
                by_head = to_array(filters[j] @ mixed[:, component].T)
                scores[rows, j] = by_head[folds[rows], np.arange(len(mixed))]
        site.spool(self.at.split).close()  # This is a head's last pass.
        labels = heads.setup.targets(people.truth).astype(np.float64)
        if heads.within_site:
            for members in people.by_scanner():
                labels[members] -= labels[members].mean()
                scores[members] -= scores[members].mean(axis=0)
        ranks = _ranks(people, site)
        for members in people.by_site().values():
            ranks[members] = unexplained(ranks[members], labels[members])
        return ScoreMoments.of(labels, np.hstack([scores, ranks]))


@dataclass(frozen=True)
class Views:
    """A linear parametrisation of J views' filters, each with its ridge penalty.

    ``lift`` takes parameters (J x heads x size) to filters on edges, and ``lower`` is its adjoint.
    """

    mixing: Array
    components: tuple[int, ...]
    penalties: tuple[float, ...]
    size: int
    lift: Callable[[Array], Array]
    lower: Callable[[Array], Array]
    within_site: bool
    combat: Combat | None = None
    #: A fixed filter in the first view's parameters, which validation scores beside the heads.
    beside: Array | None = None

    def with_confounds(self, count: int) -> "Views":
        """Add a further view like the first for each confound."""
        first = len(self.components)

        def extended(apply: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda rows: np.concatenate(
                [apply(rows[:first]), *(apply(each[None]) for each in rows[first:])]
            )

        return replace(
            self,
            components=self.components + self.components[:1] * count,
            penalties=self.penalties + (_CONFOUND_PENALTY,) * count,
            lift=extended(self.lift),
            lower=extended(self.lower),
        )


@dataclass(frozen=True)
class LinearFit:
    """The heads on everybody (J x size), and how their inner counterparts validated."""

    parameters: Array
    separation: Separation
    history: tuple[float, ...]
    gradient_share: float
    #: What adjusting for confounds adds to each head, in the first view's parameters (J x size).
    corrections: Array | None
    facts: dict[str, float]
    #: The products of the scores of ``Views.beside`` with the target, and with each head's scores.
    beside: Array

    def combined(self, weights: Array) -> Array:
        """Return each view's part (J x size) of the weighted sum of the adjusted heads."""
        parts: Array = self.parameters * weights[:, None]
        if self.corrections is not None:
            parts[0] += weights @ self.corrections
        return parts


def _validated(coordinator: Coordinator, heads: Heads, views: Views) -> tuple[Array, Array]:
    """Return the heads' ``ScoreMoments``, and ``LinearFit.beside``."""
    count = len(heads.components)
    if views.beside is None:
        return coordinator.sum(AskValidation(heads=heads)).gram, np.zeros(1 + count)
    fixed = views.lift(np.tile(views.beside, (1, heads.filters.shape[1], 1)))
    more = {
        "components": heads.components + heads.components[:1],
        "filters": np.concatenate([heads.filters, fixed]),
        "intercepts": np.concatenate([heads.intercepts, heads.intercepts[:1]]),
    }
    gram, at = coordinator.sum(AskValidation(heads=heads.model_copy(update=more))).gram, 2 + count
    return np.delete(np.delete(gram, at, 0), at, 1), gram[at, 1:at]


def fit_heads(coordinator: Coordinator, setup: Setup, views: Views, rounds: int) -> LinearFit:
    """Fit all the views' heads by L-BFGS in at most ``rounds`` rounds, and validate them."""
    settings, count = coordinator.agreement.settings, len(views.components)
    folds, confounds = settings.training.inner_folds, settings.analysis.adjust_for
    views = views.with_confounds(len(confounds)) if confounds else views
    shape = (len(views.components), folds + 1, views.size + 1)
    penalties = np.array(views.penalties, dtype=np.float32)[:, None, None]
    constant = 0.0 if views.within_site else _CONSTANT_FEATURE

    def heads_at(points: Array) -> Heads:
        parameters = points.reshape(shape)
        return Heads(
            setup=setup,
            mixing=views.mixing,
            components=views.components,
            filters=np.ascontiguousarray(views.lift(parameters[..., :-1])),
            intercepts=parameters[..., -1] * constant,
            within_site=views.within_site,
            combat=views.combat,
        )

    def objective(points: Array) -> tuple[Array, Array]:
        total = coordinator.sum(AskGradients(heads=heads_at(points)))
        weights, gradient = points.reshape(shape)[..., :-1], np.empty(shape, dtype=np.float32)
        gradient[..., :-1] = views.lower(total.filters.astype(np.float32)) + penalties * weights
        gradient[..., -1] = total.intercepts * constant
        losses = total.losses + penalties[..., 0] / 2 * np.vecdot(weights, weights)
        return losses.ravel(), gradient.reshape(points.shape)

    start = np.zeros((shape[0] * shape[1], shape[2]), dtype=np.float32)
    solution = minimise(objective, start, 1 / (_CURVATURE * setup.people + 1), rounds)
    gram, beside = _validated(coordinator, heads_at(solution.points), views)
    heads = solution.points.reshape(shape)[..., :-1]
    final, corrections, facts = heads[:, -1], None, {}
    if confounds:
        weights, accuracies = adjustment(gram, count, len(confounds))
        # The balance was struck between the inner heads, so their mean is what keeps it.
        final, gram = heads[:, :-1].mean(axis=1), adjusted_gram(gram, weights)
        corrections = weights[:, count:] @ final[count:]
        beside = np.append(beside[0], weights @ beside[1:])
        facts = {f"{READS} {name}": float(r) for name, r in zip(confounds, accuracies, strict=True)}
    if not heads[:, :-1].any(axis=2).all():
        facts[UNVALIDATED] = 1
    return LinearFit(
        final[:count],
        Separation.from_gram(gram, coordinator.agreement.outcome, setup.people),
        tuple(float(values[folds]) / setup.people for values in solution.values),
        solution.gradient_share,
        corrections,
        facts,
        beside,
    )
