"""Effects as observed: by edge, without each fold, and beside head motion."""

import numpy as np

from feddose.analyses.explain.contrast import contrast_of, rows_for
from feddose.analyses.explain.correlation import correlations, outcome_effects, weighted
from feddose.analyses.explain.groups import FOLDS, Group
from feddose.analyses.explain.measures import PairRequest, edge_measure_names, edge_measures
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import COVARIATES, Agreement
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Quantities, Withheld
from feddose.federation.state import Memory

#: A reply's groups are the site, the site without each fold, and then the age bands.
WITHOUT_FOLDS, BANDS = slice(1, 1 + FOLDS), slice(1 + FOLDS, None)
#: The share of pairs, and of edges, that count as the strongest.
TOP_PAIRS, TOP_EDGES = 0.25, 0.1


def edge_size(agreement: Agreement) -> int:
    return len(edge_measure_names(agreement)) * agreement.feature_shape[1]


class Effects(Message):
    """Standardised, each as the terms of its ``weighted`` mean over sites."""

    edges: Array
    pairs: Array
    #: Each measure's correlation with head motion, apart from the outcome.
    motion: Array
    #: The outcome's effect on head motion.
    motion_effect: Array
    #: For each edge's strength, the ``signs`` of the sites' effects.
    edge_signs: Array
    #: The ``Contrast`` of each edge's strength, with no resample.
    strength: Array
    #: For each of ``COVARIATES``, the sites that adjust for it.
    adjusted: Array


def _motion(group: Group, measures: Array) -> tuple[Array, float]:
    motion = group.covariate("mean_fd")
    if motion is None:
        return np.zeros(measures.shape[1], dtype=np.float32), 0
    group, recorded = group.unadjusted_for(motion), group.people.covariate("mean_fd")[:, None]
    effect = float(outcome_effects([group], [recorded])[0, 0])
    return correlations(group, motion, [measures], group.target), effect


class AskEffects(PairRequest[Effects]):
    reply_type = Effects
    tells = (
        "the differences between cases and controls in every connection, also by fold and age band"
    )
    tells_of_a_number = tells.replace("differences between cases and controls", "outcome's effects")

    def quantities(self, agreement: Agreement) -> Quantities:
        groups = 1 + FOLDS + len(agreement.settings.reporting.band_names())
        pairs = self.space.size(agreement)
        return {
            "edges": Quantity((2, groups, edge_size(agreement))),
            "pairs": Quantity((2, groups, pairs)),
            "motion": Quantity((2, pairs)),
            "motion_effect": Quantity((2, 1)),
            "edge_signs": counts(2, agreement.feature_shape[1]),
            "adjusted": counts(len(COVARIATES)),
            "strength": Quantity((rows_for(0), agreement.feature_shape[1])),
        }

    def answer(self, site: SiteData, memory: Memory) -> Effects | Withheld:
        found, setup, size = self.groups(site), self.space.setup, site.agreement.feature_shape[1]
        if (everyone := found.everyone()) is None:
            return Withheld()

        def strengths(rows: Array) -> Array:
            return np.concatenate(list(edge_measures(site.people.take(rows), setup, 1)))

        groups = [everyone, *found.without_folds(self.at.split.seed), *found.age_bands()]
        measures = self.space.recalled(site.people, memory)
        motion, motion_effect = _motion(everyone, measures)
        weights = np.array([group.weight if group else 0.0 for group in groups])
        edges = outcome_effects(groups, edge_measures(site.people, setup))
        return Effects(
            edges=weighted(edges, weights),
            pairs=weighted(outcome_effects(groups, [measures]), weights),
            motion=weighted(motion, everyone.weight),
            motion_effect=weighted(np.array([motion_effect]), everyone.weight),
            edge_signs=signs(edges[0, :size]),
            strength=contrast_of(everyone, strengths, size).sums,
            adjusted=np.isin(COVARIATES, list(everyone.covariates)),
        )


def strongest(effects: Array, share: float) -> Array:
    """Of (... x measures x items), where an effect is as large as the top ``share`` of items', an
    item being as strong as its strongest measure."""
    sizes = np.nan_to_num(np.abs(effects))
    ranked = -np.sort(-sizes.max(axis=-2), axis=-1)
    count = np.ceil(share * (ranked > 0).sum(axis=-1, keepdims=True)).astype(int)
    least = np.take_along_axis(ranked, np.maximum(count - 1, 0), axis=-1)
    top: Array = (sizes >= least[..., None]) & (sizes > 0)
    return top


def recurrences(effect: Array, replicates: Array, share: float) -> Array:
    """How many replicates keep an effect's sign and among the strongest, and how many there are."""
    replicates = np.nan_to_num(replicates)
    replicates = replicates[replicates.any(axis=(1, 2))]
    kept = strongest(replicates, share) & (np.sign(replicates) == np.sign(effect))
    return np.stack([kept.sum(axis=0), np.full(effect.shape, len(replicates))])


def share_of(part: Array, whole: Array) -> Array:
    """NaN where the whole is not two or more."""
    shares: Array = part / np.where(whole > 1, whole, np.nan)
    return shares


def stability(effect: Array, replicates: Array, share: float) -> Array:
    return share_of(*recurrences(effect, replicates, share))


def signs(effect: Array) -> Array:
    """Where a site's effect is positive, and where negative."""
    return np.stack([effect > 0, effect < 0])


def agreement_of(effect: Array, sign_counts: Array) -> Array:
    """The share of sites whose effect has the consortium's sign, from the total of ``signs``."""
    return share_of((signs(effect) * sign_counts).sum(axis=0), sign_counts.sum(axis=0))
