"""How held-out scores follow head motion, age and sex among people of one site and class.

For a number, that is Spearman's partial correlation at each site, given the true value.
"""

import numpy as np
from scipy.stats import rankdata

from feddose.cohort.columns import centred_ranks, confound, unexplained
from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Outcome
from feddose.cohort.questions import WITHOUT_MOVERS
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Quantities
from feddose.federation.state import Memory
from feddose.learning.scoring.histograms import BINS
from feddose.learning.scoring.results import Dependence, Estimate
from feddose.learning.scoring.tally import Scored, TallyRequest
from feddose.study.cells import column_key

_ALWAYS = ("mean_fd", "age", "sex")
_MUCH = 0.2


def _columns(agreement: Agreement) -> list[str]:
    asked = agreement.settings.analysis.adjust_for
    return [*_ALWAYS, *(c for c in asked if column_key(c) not in map(column_key, _ALWAYS))]


class DependenceSums(Message):
    #: For each column: the people, their degrees of freedom, and Spearman's rho times those.
    correlations: Array
    #: (columns x 2 x 2): the controls in its lower and upper half, and those called cases.
    halves: Array

    def dependence(self, agreement: Agreement, minimum: int) -> dict[str, Dependence]:
        found = {}
        rows = zip(_columns(agreement), self.correlations, self.halves, strict=True)
        for name, (people, freedom, total), (controls, called) in rows:
            if freedom and enough(people, minimum):
                rho = float(np.clip(total / freedom, -0.9999, 0.9999))
                low, high = np.tanh(np.arctanh(rho) + np.array([-1.96, 1.96]) / np.sqrt(freedom))
                found[name] = Dependence(
                    people=round(people),
                    rho=Estimate(value=rho, low=low, high=high),
                    false_positives=tuple(called / controls)
                    if enough(controls, minimum).all()
                    else None,
                )
        return found


class AskDependence(TallyRequest[DependenceSums]):
    reply_type = DependenceSums
    tells = "how the scores go with head motion, age and sex"

    def quantities(self, agreement: Agreement) -> Quantities:
        columns = len(_columns(agreement))
        return {"correlations": Quantity((columns, 3)), "halves": Quantity((columns, 2, 2))}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> DependenceSums:
        people, names = site.people, _columns(site.agreement)
        correlations, halves = np.zeros((len(names), 3)), np.zeros((len(names), 2, 2))
        is_number = scored.outcome.is_number
        strata = np.zeros(len(people)) if is_number else scored.labels
        for at, name in enumerate(names):
            values = people.covariate(name) if name in _ALWAYS else confound(people, name)
            for label in (0, 1):
                own = np.isfinite(values) & (strata == label)
                ranks = centred_ranks(values[own])
                if not ranks.any():
                    continue
                binned = (scored.scores if is_number else scored.binned)[:, own]
                scores = rankdata(binned, axis=1) - (own.sum() + 1) / 2
                if is_number:
                    truth = rankdata(scored.truth[own])
                    ranks, scores = unexplained(ranks, truth), unexplained(scores.T, truth).T
                norms = np.maximum(np.linalg.norm(scores, axis=1) * np.linalg.norm(ranks), 1e-12)
                rho, freedom = (scores @ ranks / norms).mean(), own.sum() - 1 - is_number
                correlations[at] += own.sum(), freedom, rho * freedom
                sides = np.stack([ranks <= 0, ranks > 0])
                if not is_number and label == 0:
                    halves[at] = sides.sum(axis=1), sides @ (binned >= BINS // 2).mean(axis=0)
        return DependenceSums(correlations=correlations, halves=halves)


def motion_warnings(
    method: str, dependence: dict[str, Dependence], outcome: Outcome, *, adjustable: bool
) -> list[str]:
    if (motion := dependence.get("mean_fd")) is None:
        return []
    # Cases move more. A number, such as age, may as well fall with motion.
    rho, falls = motion.rho, outcome.is_number and motion.rho.value < 0
    size, least = (-rho.value, -(rho.high or 0)) if falls else (rho.value, rho.low or 0)
    if size < _MUCH or least <= _MUCH / 2:
        return []
    advice = "To see what is left, use --adjust-for mean_fd (in a plan, analysis.adjust_for)."
    return [
        f"The scores of {method} {'fall' if falls else 'rise'} with head motion among people of "
        f"the same site and {'true value' if outcome.is_number else 'group'} (rank correlation "
        f"{rho.value:+.2f}). {advice if adjustable else WITHOUT_MOVERS}"
    ]
