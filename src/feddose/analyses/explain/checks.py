"""The model's side, on held-out people: its activation pattern, and two checks of the findings."""

from dataclasses import dataclass

import numpy as np

from feddose.analyses.explain.correlation import correlations, pooled, weighted
from feddose.analyses.explain.effects import TOP_EDGES, TOP_PAIRS, edge_size, strongest
from feddose.analyses.explain.groups import Group, fold_splits
from feddose.analyses.explain.measures import PairRequest, edge_measures
from feddose.analyses.explain.result import NOMINAL_Z, Check
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import Pairs
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Message, require
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Done, Quantities, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.trained import Model
from feddose.stats.least_squares import ratio
from feddose.study.checks.design import auc

RANDOM_DRAWS = 19
#: The model's variants: as trained, without the top edges and then random ones, without the top
#: pairs and then random ones, and with random signs.
_EDGES, _PAIRS, _SIGNS = 1, 2 + RANDOM_DRAWS, 3 + 2 * RANDOM_DRAWS
_VARIANTS = _SIGNS + RANDOM_DRAWS


class ScoreVariants(Request[Done]):
    """The site scores its held-out people with variants of a model, and keeps the scores."""

    reply_type = Done
    tells = "nothing: the scores stay here"
    summed = False
    model: Model
    #: (variants x E): what each edge's weights are multiplied by.
    multipliers: Array
    #: The signs of the strongest edges' effects among the training people, and zero elsewhere.
    findings: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, self.at.method)
        require(
            self.multipliers.shape == (_VARIANTS, allowed.agreement.feature_shape[1]), "variants"
        )
        require(self.findings.shape == (edge_size(allowed.agreement),), "findings")

    def answer(self, site: SiteData, memory: Memory) -> Done:
        held = np.flatnonzero(self.at.split.held_out(site.people))
        people, setup, weights = site.people.take(held), self.model.setup, self.model.weights
        scores = np.zeros((len(site.people), _VARIANTS + 1))
        filters = self.model.edge_filter * weights.slope
        multipliers = self.multipliers.T.astype(np.float32)
        for rows, values in people.stream(setup, len(filters)):
            by_edge = (values * filters).sum(axis=1)
            scores[held[rows], :-1] = by_edge @ multipliers + weights.offset
        shown = (np.nan_to_num(chunk) @ self.findings for chunk in edge_measures(people, setup))
        scores[held, -1] = np.concatenate([[], *shown])
        memory.keep({"variant_scores": scores})
        return Done()


def variants(
    model: Model, edge_effects: Array, pair_effects: Array, pairs: Pairs, rng: np.random.Generator
) -> ScoreVariants:
    """The effects (measures x items) must come from the model's training people alone."""
    found = strongest(edge_effects, TOP_EDGES)
    top_edges = np.asarray(found.any(axis=0))
    top_pairs = strongest(pair_effects, TOP_PAIRS)[:, pairs.of_edge].sum(axis=0) > 0

    def random_pairs() -> Array:
        """Other pairs in a random order, the last cut short so that as many edges go.

        There are so few pairs that a draw from them all would often hold the one true finding.
        """
        turn = rng.permutation(len(pairs))[pairs.of_edge] + rng.random(len(top_pairs))
        removed: Array = (turn + len(pairs) * top_pairs).argsort().argsort() < top_pairs.sum()
        return removed

    removed = [
        np.zeros_like(top_edges),
        top_edges,
        *(rng.permutation(top_edges) for _ in range(RANDOM_DRAWS)),
        top_pairs,
        *(random_pairs() for _ in range(RANDOM_DRAWS)),
    ]
    signs = rng.choice(np.array([-1, 1], dtype=np.int8), (RANDOM_DRAWS, len(top_edges)))
    return ScoreVariants(
        model=model,
        multipliers=np.vstack([~np.array(removed), signs]),
        findings=np.where(found, np.sign(edge_effects), 0).astype(np.int8).ravel(),
    )


class HeldOut(Message):
    """Pooled over the folds before it leaves, and multiplied by ``weight``."""

    weight: float
    #: Each variant's AUC, or its r with a number.
    metrics: Array
    #: The variance that chance gives a weighted metric.
    variance: float
    #: Each variant's correlation with how much of the findings a person shows.
    with_findings: Array
    #: Each measure's correlation with the model's score, ``weighted``.
    edge_pattern: Array
    pair_pattern: Array


def _metrics(group: Group, scores: Array) -> tuple[Array, float]:
    """Of each column of ``scores``, and their variance under chance."""
    if group.people.outcome.is_number:
        target, scores = group.target - group.target.mean(), scores - scores.mean(axis=0)
        sizes = np.linalg.norm(scores, axis=0) * np.linalg.norm(target)
        return np.nan_to_num(ratio(target @ scores, sizes)), 1 / (len(target) - 1)
    cases = group.classes == 1
    return np.array([auc(own[cases], own[~cases]) for own in scores.T]), 1 / (12 * group.weight)


class AskHeldOut(PairRequest[HeldOut]):
    reply_type = HeldOut
    tells = "how the scores go with each connection, and the accuracy of altered models"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {
            "weight": Quantity(),
            "metrics": Quantity((_VARIANTS,)),
            "variance": Quantity(),
            "with_findings": Quantity((_VARIANTS,)),
            "edge_pattern": Quantity((2, edge_size(agreement))),
            "pair_pattern": Quantity((2, self.space.size(agreement))),
        }

    def answer(self, site: SiteData, memory: Memory) -> HeldOut | Withheld:
        group = self.groups(site).everyone()
        states = [memory.final(split) for split in fold_splits(self.at.split.seed)]
        if group is None or not all("variant_scores" in state for state in states):
            return Withheld()
        kept = np.sum([state["variant_scores"] for state in states], axis=0)
        scores, findings = kept[:, :-1], kept[:, -1]
        shown = correlations(group, findings, [scores - scores.mean(axis=0)])
        by_edge = correlations(group, scores[:, 0], edge_measures(site.people, self.space.setup))
        by_pair = correlations(group, scores[:, 0], [self.space.recalled(site.people, memory)])
        metrics, variance = _metrics(group, scores)
        return HeldOut(
            weight=group.weight,
            metrics=group.weight * metrics,
            variance=group.weight**2 * variance,
            with_findings=group.weight * shown,
            edge_pattern=weighted(by_edge, group.weight),
            pair_pattern=weighted(by_pair, group.weight),
        )


@dataclass(frozen=True)
class ModelView:
    metric: float
    beats_chance: bool
    edge_pattern: Array
    pair_pattern: Array
    checks: dict[str, Check]


def model_view(total: HeldOut, chance: float, with_checks: bool) -> ModelView:
    metrics, shown = total.metrics / total.weight, total.with_findings / total.weight
    beats_chance = bool((metrics[0] - chance) * total.weight > NOMINAL_Z * np.sqrt(total.variance))
    lost = metrics[0] - metrics
    compared = {
        "edge deletion": (lost[_EDGES], lost[_EDGES + 1 : _PAIRS]),
        "pair deletion": (lost[_PAIRS], lost[_PAIRS + 1 : _SIGNS]),
        "random weights": (shown[0], np.abs(shown[_SIGNS:])),
    }
    return ModelView(
        float(metrics[0]),
        beats_chance,
        pooled(total.edge_pattern),
        pooled(total.pair_pattern),
        {
            name: Check(
                observed=observed,
                random=tuple(random),
                passed=beats_chance and observed > random.max(),
            )
            for name, (observed, random) in compared.items()
            if with_checks
        },
    )
