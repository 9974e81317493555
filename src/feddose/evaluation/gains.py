"""Each site's gain from joining, and the learning curve."""

from collections.abc import Sequence

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.splits import Split
from feddose.errors import TooFewPeopleError
from feddose.evaluation.metrics import tally_metrics
from feddose.evaluation.results import CurvePoint, SiteGain
from feddose.evaluation.tally import Scored, TallyRequest, stated
from feddose.federation.coordinator import Federation
from feddose.federation.state import Memory
from feddose.training.catalogue import find_method
from feddose.training.setup import AskTrainingCount

ALONE = "local"
#: Of the training people. The evaluation itself is the curve's last point.
QUARTERS = (1, 2)


class AskSiteGain(TallyRequest[SiteGain]):
    """The site's own row: the method's AUC or r there less that of the site alone, rounded."""

    reply_type = SiteGain
    tells = "how much it gains by joining"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> SiteGain:
        # Both have the same resamples, so the difference is paired.
        alone = Scored.of(site, memory, self.splits, ALONE)
        if alone is None:
            return SiteGain(people=len(site.people))
        joined, apart = (each.stated_orderings(site.minimum_group) for each in (scored, alone))
        return SiteGain(
            people=len(site.people),
            joined=stated(joined[:1]),
            alone=stated(apart[:1]),
            gain=stated(joined - apart),
        )


def thinned(splits: Sequence[Split], quarters: int) -> tuple[Split, ...]:
    return tuple(split.model_copy(update={"quarters": quarters}) for split in splits)


def learning_curve(
    federation: Federation, method: str, splits: Sequence[Split]
) -> list[CurvePoint]:
    """The same held-out people, scored by models of part of each site's training people.

    A share that leaves nobody to train has no point.
    """
    points, chosen = [], find_method(method)(federation.agreement)
    for quarters in (*QUARTERS, 4):
        own = thinned(splits, quarters)
        try:
            sizes = [
                federation.coordinator(method, each).sum(AskTrainingCount()).people for each in own
            ]
            for split in own if quarters in QUARTERS else ():
                chosen.fit_and_score(federation.coordinator(method, split))
        except TooFewPeopleError:
            continue
        coordinator = federation.coordinator(method, Split(seed=splits[0].seed))
        metrics = tally_metrics(
            coordinator, own, (), chosen.has_global_model, brief=True
        ).result.metrics
        metric = federation.agreement.outcome.metric
        shown = {name: metrics[name] for name in (metric, f"within_site_{metric}")}
        points.append(CurvePoint(share=quarters / 4, training_people=np.mean(sizes), **shown))
    return points
