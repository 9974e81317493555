"""A private model's dynamic measures: each network pair's part of a scan's first channels.

They are linear in the channels, so a model that reads them is still an ``edge_filter``.
"""

from collections.abc import Iterator

import numpy as np

from feddose.cohort.networks import pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Message, require
from feddose.federation.private import require_floats

#: The whole scan, the windows' mean, which falls below it where a coupling switches, and a drift.
_CHANNELS = 3


def channels_in(agreement: Agreement) -> int:
    return min(_CHANNELS, agreement.feature_shape[0])


def centred_channels(people: People, mean: Array) -> Iterator[tuple[People, Array]]:
    """Yield a few people at a time, with their channels less ``mean`` (B x channels x E).

    They are zero in empty regions, and past the whole scan for a matrix.
    """
    for _, chunk in people.chunks(mean.size):
        present = np.array([each.features.present_regions for each in chunk.members])
        held = has_windows(chunk)[:, None] | (np.arange(len(mean)) == 0)
        counted = held[:, :, None] & edges_of(present.shape[1]).among(present)[:, None]
        yield chunk, np.where(counted, chunk.read(len(mean))[0] - mean, np.float32(0))


def has_windows(people: People) -> Array:
    return np.array([each.features.has_windows for each in people.members], dtype=bool)


class PairMeasures(Message):
    """A measure is a channel's extent along the step that raises all of a pair's entries alike."""

    #: Each region's network.
    modules: tuple[int, ...]
    #: (channels x pairs): what is taken from each measure.
    centre: Array

    def check(self, agreement: Agreement) -> None:
        numbered = set(self.modules) == set(range(len(set(self.modules))))
        require(numbered and len(self.modules) == agreement.regions, "modules")
        require_floats(self.centre, channels_in(agreement), len(pairs_of(self.modules)))

    @property
    def _steps(self) -> Array:
        """Each edge's part in its pair's step, which has unit length."""
        pairs, weights = pairs_of(self.modules), edges_of(len(self.modules)).weights
        steps: Array = weights / np.sqrt(pairs.sums(weights**2))[pairs.of_edge]
        return steps

    def lift(self, by_pair: Array) -> Array:
        """Carry (channels x pairs) to (channels x E): the adjoint of taking the measures."""
        lifted: Array = by_pair[:, pairs_of(self.modules).of_edge] * self._steps
        return lifted.astype(np.float32)

    def of(self, people: People) -> Iterator[tuple[People, Array]]:
        """Yield a few people at a time, with their centred measures (B x channels * pairs)."""
        pairs, steps = pairs_of(self.modules), self._steps
        for chunk, values in centred_channels(people, self.lift(self.centre)):
            yield chunk, pairs.sums(values * steps).reshape(len(chunk), -1)


class DynamicBlock(Message):
    """The measures that follow a person's core in their row."""

    measures: PairMeasures
    #: (channels x pairs): what multiplies each measure. Those at zero are left out.
    gains: Array

    def check(self, agreement: Agreement) -> None:
        self.measures.check(agreement)
        require_floats(self.gains, *self.measures.centre.shape)

    @property
    def chosen(self) -> Array:
        return np.flatnonzero(self.gains)

    def of(self, people: People) -> Array:
        values = np.vstack([values for _, values in self.measures.of(people)])
        block: Array = (values * self.gains.ravel())[:, self.chosen]
        return block.astype(np.float32)

    def lift(self, weights: Array) -> Array:
        """Return the filter (channels x E) that gives the block these weights."""
        by_pair = np.zeros(self.gains.shape)
        by_pair.flat[self.chosen] = weights
        return self.measures.lift(by_pair * self.gains)
