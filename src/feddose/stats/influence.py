"""The people whose outlying values dominate a term. Only their own site learns who they are."""

from collections.abc import Iterator

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.fixed_point import counts
from feddose.federation.request import Allowed, Quantities, Withheld
from feddose.federation.state import Memory
from feddose.stats.formula import Formula
from feddose.stats.least_squares import ratio
from feddose.stats.requests import DesignRequest
from feddose.stats.robust import centred_within

#: Of a slope's variance. Wherever a slope is too dominated for a test, somebody has more.
_DOMINANT_SHARE = 0.1
_KEPT = "influence"


class Dominant(Message):
    people: float


class AskInfluence(DesignRequest[Dominant]):
    """It leaves each person's share of some slopes' variances at the site."""

    reply_type = Dominant
    tells = "how many people's outlying values dominate a term"
    #: The inverse of X'X (P x P), with zeros in the columns of the slopes that are not in question.
    inverse: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.inverse.shape == (len(self.design.formula.columns),) * 2, "inverse")

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"people": counts()}

    def answer(self, site: SiteData, memory: Memory) -> Dominant | Withheld:
        observed = self.responses.observe(site, self.design.formula)
        if not (used := observed.used).any():
            return self.without_anybody(site)
        x = centred_within(self.design.matrix(observed.values[used]), observed.visits.batch[used])
        squares = np.zeros((len(site.people), x.shape[1]))
        np.add.at(squares, observed.visits.person[used], np.square(x @ self.inverse))
        shares = np.nan_to_num(ratio(squares, self.inverse.diagonal()))
        memory.keep(memory.recall() | {_KEPT: shares})
        return Dominant(people=(shares > _DOMINANT_SHARE).any(axis=1).sum())


def dominant_people(state: Arrays, formula: Formula) -> Iterator[tuple[int, str, float]]:
    """From a site's state after ``AskInfluence``: a person's place, a term, and their share."""
    for term, span in zip(formula.names, formula.spans, strict=True) if _KEPT in state else ():
        shares = state[_KEPT][:, span].max(axis=1)
        for person in np.flatnonzero(shares > _DOMINANT_SHARE).tolist():
            yield person, term, float(shares[person])
