"""The classifier's side: its coupling maps, its activation pattern, and two checks of the findings.

The maps are the paper's own view of the model. The rest is measured on held-out people.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from feddose.analyses.explain.design import (
    EDGES,
    ComparedPairs,
    Group,
    Subgroup,
    edge_measures,
    fold_splits,
)
from feddose.analyses.explain.effects import TOP_EDGES, TOP_PAIRS, strongest
from feddose.analyses.explain.result import NOMINAL_Z, Check, Coupling
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import Pairs
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.summary import cosine_basis
from feddose.core.message import Array, Message, require
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Done, Quantities, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.tensors import to_array
from feddose.learning.trained import Model
from feddose.stats.families.network_pairs import DRIFT
from feddose.stats.least_squares import ratio, solve
from feddose.stats.requests import DesignRequest
from feddose.stats.robust import Sample
from feddose.study.checks.confounds import auc

#: At which a coupling map is given, evenly through the scan.
_TIME_POINTS = 10
RANDOM_DRAWS = 19
#: The model's variants: as trained, without the top edges and then random ones, without the top
#: pairs and then random ones, and with random signs.
_EDGES, _PAIRS, _SIGNS = 1, 2 + RANDOM_DRAWS, 3 + 2 * RANDOM_DRAWS
_VARIANTS = _SIGNS + RANDOM_DRAWS


class ClassMaps(Message):
    """A row for the site, and one for each age band. The last two are multiplied by the first."""

    weights: Array
    #: Cases' mean map less controls', as temporal coefficients.
    differences: Array
    #: The controls' mean, and the cases'.
    attention: Array


@torch.no_grad()
def class_maps(site: SiteData, model: Model, groups: Sequence[Group | None]) -> ClassMaps:
    """The model's mean maps of each group's two classes. A group that is ``None`` has zeros."""
    means = np.zeros((len(groups), 2, len(site.people)))
    for weights, group in zip(means, groups, strict=True):
        if group:
            classes = np.stack([1 - group.classes, group.classes])
            weights[:, group.members] = group.weight * classes / classes.sum(axis=1, keepdims=True)
    network = FedDOSE(site.agreement).trained_network(model, site.device)
    maps, attention = [], []
    for _, values in site.people.stream(model.setup):
        seen = network(torch.as_tensor(values, device=site.device))
        maps.append(to_array(seen.maps))
        attention.append(to_array(seen.attention))
    return ClassMaps(
        weights=np.array([group.weight if group else 0.0 for group in groups]),
        differences=np.tensordot(means[:, 1] - means[:, 0], np.concatenate(maps), 1),
        attention=means @ np.concatenate(attention),
    )


class AskClassMaps(Request[ClassMaps]):
    reply_type = ClassMaps
    tells = "the model's mean maps of cases and of controls"
    tells_of_a_number = "the model's mean maps of those over and under the site's median outcome"
    model: Model

    def quantities(self, agreement: Agreement) -> Quantities:
        groups = 1 + len(agreement.settings.reporting.band_names())
        modules, columns = self.model.weights.network["coupling.query"].shape
        return {
            "weights": Quantity((groups,)),
            "differences": Quantity((groups, agreement.regions, columns), bound=2.0**24),
            "attention": Quantity((groups, 2, modules)),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, self.at.method)

    def answer(self, site: SiteData, memory: Memory) -> ClassMaps | Withheld:
        if (everyone := Group.everyone(site.people)) is None:
            return Withheld()
        return class_maps(site, self.model, [everyone, *Group.age_bands(site)])


@torch.no_grad()
def _time_courses(agreement: Agreement, model: Model) -> Array:
    """The temporal factor ``U_t'`` (Q x time points), on an even grid over the scan."""
    factor = to_array(FedDOSE(agreement).trained_network(model).tucker.temporal_factor())
    if not factor.size:
        return np.ones((1, _TIME_POINTS))
    cosines = cosine_basis(np.arange(_TIME_POINTS), _TIME_POINTS, len(factor))
    courses: Array = np.sqrt(_TIME_POINTS) * (cosines @ factor).T
    return courses


def coupling_of(
    agreement: Agreement, model: Model, maps: ClassMaps, row: int, kind: str, stratum: str
) -> Coupling:
    """The coupling of one row of ``maps``: a weighted mean of differences within sites."""
    difference, attention = (
        values[row] / maps.weights[row] for values in (maps.differences, maps.attention)
    )
    return Coupling(
        kind=kind,
        stratum=stratum,
        difference=(difference @ _time_courses(agreement, model)).round(8).tolist(),
        attention=dict(zip(model.setup.module_names, attention.T.tolist(), strict=True)),
    )


def couplings(agreement: Agreement, model: Model, total: ClassMaps) -> list[Coupling]:
    """The coupling of everybody, and then that of each age band."""
    bands = agreement.settings.reporting.band_names()
    strata = enumerate([("consortium", "all"), *(("age", band) for band in bands)])
    return [
        coupling_of(agreement, model, total, row, *of) for row, of in strata if total.weights[row]
    ]


class ScoreVariants(Request[Done]):
    """The site scores its held-out people with variants of a model, and keeps the scores."""

    reply_type = Done
    tells = "nothing: the scores stay here"
    summed = False
    model: Model
    #: (variants x E): what each edge's weights are multiplied by.
    multipliers: Array
    #: (measures x E): the signs of the strongest effects among the training people, else zero.
    findings: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, self.at.method)
        measures, edges = len(edge_measures(allowed.agreement)), allowed.agreement.feature_shape[1]
        require(self.multipliers.shape == (_VARIANTS, edges), "variants")
        require(self.findings.shape == (measures, edges), "findings")

    def answer(self, site: SiteData, memory: Memory) -> Done:
        held = np.flatnonzero(self.at.split.held_out(site.people))
        people, weights = site.people.take(held), self.model.weights
        scores = np.zeros((len(site.people), _VARIANTS + 1))
        filters = self.model.edge_filter * weights.slope
        multipliers, findings = self.multipliers.T.astype(np.float32), self.findings.astype(float)
        # The first cosine falls with time, and a positive drift is a rise.
        findings[DRIFT:] *= -1
        for rows, values in people.stream(self.model.setup, max(len(filters), len(findings))):
            by_edge = (values[:, : len(filters)] * filters).sum(axis=1)
            scores[held[rows], :-1] = by_edge @ multipliers + weights.offset
            scores[held[rows], -1] = np.einsum("bce,ce->b", values[:, : len(findings)], findings)
        memory.keep({"variant_scores": scores})
        return Done()


def variants(
    model: Model, edge_effects: Array, pair_effects: Array, pairs: Pairs, rng: np.random.Generator
) -> ScoreVariants:
    """The request for one fold's model and its altered copies.

    The effects (measures x E, and measures x pairs) must come from its training people alone.
    """
    top_effects = strongest(edge_effects, TOP_EDGES)
    top_edges = np.asarray(top_effects.any(axis=0))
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
        findings=np.where(top_effects, np.sign(edge_effects), 0).astype(np.int8),
    )


class HeldOut(Message):
    """One site's results, pooled over the folds before they leave, and times its ``weight``."""

    weight: float
    #: Each variant's AUC, or its r with a number.
    metrics: Array
    #: The variance that chance gives a weighted metric.
    variance: float
    #: Each variant's correlation with how much of the findings a person shows.
    with_findings: Array
    #: (2 x F): each response's correlation with the model's score, and one where it has any.
    edge_pattern: Array
    pair_pattern: Array


def _metrics(people: People, weight: float, scores: Array) -> tuple[Array, float]:
    """The metric of each column of ``scores`` (people x variants), and its variance by chance."""
    if people.outcome.is_number:
        truth, scores = people.truth - people.truth.mean(), scores - scores.mean(axis=0)
        sizes = np.linalg.norm(scores, axis=0)
        return np.nan_to_num(ratio(truth / np.linalg.norm(truth) @ scores, sizes)), 1 / (
            len(truth) - 1
        )
    cases = people.classes == 1
    return np.array([auc(each[cases], each[~cases]) for each in scores.T]), 1 / (12 * weight)


def partial_correlations(sample: Sample, score: Array) -> Array:
    """Each response's correlation (F) with a score of each row, or zero where there is none.

    It is given the covariates. The score takes the outcome's place, as the design's first column.
    """
    standard = np.nan_to_num(ratio(score - score.mean(), score.std()))
    scored = replace(sample, x=np.column_stack([standard, sample.x[:, 1:]]))
    return np.asarray(np.nan_to_num(solve(scored.products).correlations[0]))


class AskHeldOut(DesignRequest[HeldOut]):
    """About the scores that ``ScoreVariants`` left in all the folds."""

    reply_type = HeldOut
    tells = "how the scores go with each connection, and the accuracy of altered models"
    responses: ComparedPairs

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.responses.subgroup == Subgroup(), "people")

    def quantities(self, agreement: Agreement) -> Quantities:
        return {
            "weight": Quantity(),
            "metrics": Quantity((_VARIANTS,)),
            "variance": Quantity(),
            "with_findings": Quantity((_VARIANTS,)),
            "edge_pattern": Quantity((2, EDGES.size(agreement))),
            "pair_pattern": Quantity((2, self.responses.size(agreement))),
        }

    def answer(self, site: SiteData, memory: Memory) -> HeldOut | Withheld:
        states = [memory.final(split, FedDOSE.name) for split in fold_splits(self.at.split.seed)]
        group, is_scored = Group.everyone(site.people), all("variant_scores" in s for s in states)
        edges, pairs = (each.sample(site, memory, self.design) for each in (EDGES, self.responses))
        if not (group and is_scored and edges and pairs):
            return Withheld()
        all_scores = np.sum([state["variant_scores"] for state in states], axis=0)
        weight = group.weight
        metrics, variance = _metrics(site.people, weight, all_scores[:, :-1])
        scores, findings = all_scores[pairs.persons, :-1], all_scores[pairs.persons, -1]
        of_scores = replace(pairs, read=(scores - scores.mean(axis=0)).__getitem__, width=_VARIANTS)
        by_edge, by_pair = (partial_correlations(each, scores[:, 0]) for each in (edges, pairs))
        return HeldOut(
            weight=weight,
            metrics=weight * metrics,
            variance=weight**2 * variance,
            with_findings=weight * partial_correlations(of_scores, findings),
            edge_pattern=weight * np.stack([by_edge, by_edge != 0]),
            pair_pattern=weight * np.stack([by_pair, by_pair != 0]),
        )


@dataclass(frozen=True)
class ModelView:
    """The model's held-out metric, its activation patterns (F), and its checks by name."""

    metric: float
    beats_chance: bool
    edge_pattern: Array
    pair_pattern: Array
    checks: dict[str, Check]


def model_view(total: HeldOut, chance: float, with_checks: bool) -> ModelView:
    """Judge a total of ``AskHeldOut``. ``chance`` is the metric of a model that guesses."""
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
        ratio(*total.edge_pattern),
        ratio(*total.pair_pattern),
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
