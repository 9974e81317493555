"""The permutation test: could labels permuted within scanners give as high an AUC, or r?

A thousand refits of the method would take days, so the test refits ridge
regression on each network pair's mean connectivity, with a fixed penalty. One sum fits it to a
batch of labellings, of which the true one is the first, and nothing treats that one differently.
"""

from collections.abc import Sequence
from typing import Annotated, Generic

import numpy as np
from pydantic import Field

from feddose.cohort.holding import SiteData
from feddose.cohort.networks import find_networks, networks_in_words, pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.cohort.splits import Count, Split, permuted_labels
from feddose.cohort.variables import confound_ranks
from feddose.core.compute import generator
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Arrays, Message, require
from feddose.core.progress import Progress, silent
from feddose.federation.coordinator import Federation
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Done, Quantities, Reply, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.method import finite
from feddose.learning.scoring.metrics import scoring_of
from feddose.learning.scoring.results import PermutationTest
from feddose.learning.setup import AskTotals, centred_setup, outcome_scale
from feddose.study.limits import MOST_NETWORKS

#: The name in the addresses of these fits, which are no method's.
SHUFFLED = "shuffled"
BATCH = 500
#: The penalty, as a multiple of each measure's own sum of squares.
_PENALTY = 1.0


class _BatchRequest(Request[Reply], Generic[Reply]):
    """A request about one batch of permutations."""

    batch: Count

    def size(self, agreement: Agreement) -> int:
        return min(BATCH, agreement.settings.reporting.permutations - self.batch * BATCH)

    def check_batch(self, allowed: Allowed) -> None:
        require(self.at.method == SHUFFLED, "method", "method")
        require(self.size(allowed.agreement) > 0, "number of permutations")

    def labellings(self, site: SiteData, splits: Sequence[Split]) -> Array:
        """Return the true outcomes and a batch of permutations (1 + size x people).

        They are drawn by the site's secret. The folds were made class by class, so labels are
        permuted within each fold: then every labelling is as evenly spread as the true one.
        """
        people, size = site.people, self.size(site.agreement)
        rng = generator(self.at.split.seed, SHUFFLED, site.name, site.secret, self.batch)
        labels = np.tile(people.truth.astype(np.float64), (1 + size, 1))
        for held in (split.held_out(people) for split in splits):
            labels[1:, held] = permuted_labels(people.take(held), size, rng)
        return labels


def _partition(split: Split, site: str) -> list[Split]:
    """Return the splits that between them hold each of a site's people out once."""
    folds = [split.model_copy(update={"fold": fold}) for fold in range(split.folds)]
    return folds or [Split(seed=split.seed, held_out_sites=(site,))]


class _FoldRequest(_BatchRequest[Reply], Generic[Reply]):
    setup: Setup
    networks: tuple[Annotated[int, Field(ge=0, lt=MOST_NETWORKS)], ...]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.check_batch(allowed)
        self.setup.check(allowed.agreement, allowed.sites)
        require(len(self.networks) == allowed.agreement.regions, "networks")
        require(self.at.split.repeat == 0 and self.at.split.quarters == 4, "split", "split")

    def measures(self, site: SiteData, memory: Memory) -> Arrays:
        """Return each person's network pairs, less what the scanner and the confounds explain."""
        state, people = memory.recall(), site.people
        if np.array_equal(state.get("networks", ()), self.networks):
            return state
        pairs, chunks = pairs_of(self.networks), people.stream(self.setup, 1)
        sums = np.concatenate([pairs.sums(values[:, 0]) for _, values in chunks])
        adjusted = site.agreement.settings.analysis.adjust_for
        ranks = confound_ranks(people, adjusted)
        design, training = np.column_stack([*people.by_scanner(), ranks]), self.training(people)
        sums -= design @ np.linalg.lstsq(design[training], sums[training])[0]
        return {"networks": np.array(self.networks), "measures": sums}

    def training(self, people: People) -> Array:
        return ~self.at.split.held_out(people)


class RidgeTerms(Message):
    """The products of the measures (pairs x pairs), and with each labelling (1 + size x pairs)."""

    gram: Array
    cross: Array


class AskRidgeTerms(_FoldRequest[RidgeTerms]):
    reply_type = RidgeTerms
    tells = "sums of each pair of networks' connectivity, by true and by permuted diagnoses"
    tells_of_a_number = tells.replace("diagnoses", "outcomes")

    def quantities(self, agreement: Agreement) -> Quantities:
        pairs = len(pairs_of(self.networks))
        shapes = {"gram": (pairs, pairs), "cross": (1 + self.size(agreement), pairs)}
        return {name: Quantity(shape, bound=2.0**30) for name, shape in shapes.items()}

    def answer(self, site: SiteData, memory: Memory) -> RidgeTerms | Withheld:
        training = self.training(site.people)
        if not site.trains(self.at.split).any():
            return Withheld()
        memory.keep(state := self.measures(site, memory))
        labels = self.labellings(site, _partition(self.at.split, site.name))[:, training]
        labels = self.setup.targets(labels)
        weights = labels - labels.mean(axis=1, keepdims=True)
        measures = state["measures"][training]
        return RidgeTerms(gram=measures.T @ measures, cross=weights @ measures)


class ScoreShuffled(_FoldRequest[Done]):
    """The site keeps its held-out people's scores under each labelling's model."""

    reply_type = Done
    tells = "nothing: the scores stay here"
    summed = False
    weights: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        shape = 1 + self.size(allowed.agreement), len(pairs_of(self.networks))
        require(self.weights.shape == shape, "weights")

    def answer(self, site: SiteData, memory: Memory) -> Done:
        state = self.measures(site, memory)
        scores = finite(self.weights @ state["measures"][~self.training(site.people)].T)
        memory.keep(state | {"scores": scores, "batch": np.array(self.batch)})
        return Done()


class Concordance(Message):
    """A site's weight, and that times each labelling's AUC or r: see ``Scoring.concordance``."""

    pairs: float
    right: Array


class AskConcordance(_BatchRequest[Concordance]):
    reply_type = Concordance
    tells = "how often a case scores above a control, by true and by permuted diagnoses"
    tells_of_a_number = "how well the scores follow the true and the permuted outcomes"
    splits: tuple[Split, ...]

    def check(self, allowed: Allowed) -> None:
        self.check_batch(allowed)
        require(self.at.split == Split(seed=allowed.seed), "split", "split")
        require(allowed.are_all_splits(self.splits), "splits", "split")

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"pairs": Quantity(), "right": Quantity((1 + self.size(agreement),))}

    def answer(self, site: SiteData, memory: Memory) -> Concordance | Withheld:
        people, splits = site.people, [split for split in self.splits if split.repeat == 0]
        labels = self.labellings(site, _partition(splits[0], site.name))
        scores = np.full(labels.shape, np.nan)
        for split in splits:
            if (state := memory.final(split)).get("batch") == self.batch:
                scores[:, split.held_out(people)] = state["scores"]
        if not site.is_large_enough or np.isnan(scores).any():
            return Withheld()
        concordance = scoring_of(people.outcome).concordance
        by_scanner = (concordance(labels[:, on], scores[:, on]) for on in people.by_scanner())
        pairs, right = map(sum, zip(*by_scanner, strict=True))
        return Concordance(pairs=pairs, right=right)


PERMUTING = (AskRidgeTerms, ScoreShuffled, AskConcordance)


def _ridge(terms: RidgeTerms) -> Array:
    """Solve for the weights of each labelling: (1 + size x pairs)."""
    penalty = np.diag(_PENALTY * terms.gram.diagonal() + 1e-9)
    return np.ascontiguousarray(np.linalg.solve(terms.gram + penalty, terms.cross.T).T)


def _networks(agreement: Agreement, setup: Setup, seed: int) -> tuple[int, ...]:
    """Return each region's network. Past the limit, the last networks count as one."""
    networks, _ = find_networks(agreement, setup.mean[0], seed)
    return tuple(min(network, MOST_NETWORKS - 1) for network in networks)


def permutation_test(
    federation: Federation, method: str, splits: Sequence[Split], progress: Progress = silent
) -> PermutationTest | None:
    """Test on the first repeat of ``splits``, unless no site has both classes to score."""
    agreement, seed = federation.agreement, splits[0].seed
    permutations = agreement.settings.reporting.permutations
    # Only the mean scan is read of the set-up, to fill a person's empty regions. It has no label.
    first = federation.coordinator(method, splits[0])
    setup = centred_setup(first, first.sum(AskTotals()))
    setup = setup.model_copy(update={"outcome": outcome_scale(first)})
    space = {"setup": setup, "networks": _networks(agreement, setup, seed)}
    folds = [federation.coordinator(SHUFFLED, split) for split in splits if split.repeat == 0]
    whole, batches = federation.coordinator(SHUFFLED, Split(seed=seed)), -(-permutations // BATCH)
    shuffled = []
    with federation.reporting(progress, "Permuting the outcome", batches * (2 * len(folds) + 1)):
        for batch in range(batches):
            for fold in folds:
                weights = _ridge(fold.sum(AskRidgeTerms(batch=batch, **space)))
                fold.collect(ScoreShuffled(batch=batch, weights=weights, **space), federation.sites)
            try:
                total = whole.sum(AskConcordance(batch=batch, splits=tuple(splits)))
            except TooFewPeopleError:
                return None
            if not total.pairs:
                return None
            shuffled.append(total.right[1:] / total.pairs)
    observed, null = float(total.right[0] / total.pairs), np.concatenate(shuffled)
    return PermutationTest(
        permutations=permutations,
        networks=networks_in_words(agreement),
        **{f"within_site_{agreement.outcome.metric}": observed},
        shuffled=tuple(null.round(4).tolist()),
        p_value=(1 + int((null >= observed - 1e-7).sum())) / (1 + permutations),
    )
