"""One person against a model: each network pair's share of the score, and signs of a misfit."""

from collections.abc import Sequence

import numpy as np

from feddose.cohort.networks import pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, Setup
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array
from feddose.core.wording import some
from feddose.learning.trained import Model

UNLIKE = "unlike the training scans"
#: How many of the training people's standard deviations count as unlike them.
_FAR = 4.0
#: Under this share of the usual pattern, a scan is nearer to noise than to the training scans.
_LEAST_PATTERN = 0.4
#: A TR within this ratio of the training mean is never remarked on. Windows are in seconds,
#: and ABIDE-I's TRs of 1.5 to 3 s score alike.
_NEAR_TR = 2.0


def pair_shares(model: Model, people: People) -> Array:
    """(people x pairs). With the model's ``offset``, a row adds up to the person's logit."""
    filters = model.edge_filter.astype(np.float64) * model.weights.slope
    pairs, chunks = pairs_of(model.setup.modules), people.stream(model.setup, len(filters))
    return np.concatenate([pairs.sums((values * filters).sum(axis=1)) for _, values in chunks])


def misfits(setup: Setup, person: People) -> list[str]:
    """How one person's scan is unlike those that ``setup`` was measured on."""
    present = person.members[0].features.present_regions
    edges, found = edges_of(len(present)), []
    # The whole scan and the windows' mean: the later cosines are zero in a very short scan.
    count = 2 if person.members[0].features.has_windows and setup.mean[1].any() else 1
    centred = person.centred(setup, count)[0][0] / setup.scale[:count, None]
    seen = edges.among(present)
    energy = np.log(np.vecdot(centred, centred) / seen.mean() + 1e-12)
    deviation = np.maximum(setup.log_energy_deviation[:count], 1e-6)
    distance = float(np.max(np.abs(energy - setup.log_energy_mean[:count]) / deviation))
    if distance > _FAR:
        found.append(f"its spread about their mean is {distance:.0f} standard deviations off")
    # Without its overall level, which a scan keeps however its regions are ordered.
    between = seen & (edges.rows != edges.columns)
    usual = (setup.mean[0] - setup.mean[0, between].mean()) * between
    pattern = 1 + float(centred[0] @ usual) / max(float(usual @ usual), 1e-12)
    if pattern < _LEAST_PATTERN:
        found.append(f"it shows {max(pattern, 0):.0%} of their usual pattern of connections")
    at = COVARIATES.index("tr")
    tr, mean, scale = person.covariate("tr")[0], setup.covariate_mean[at], setup.covariate_scale[at]
    outlying = not scale or abs(tr - mean) * scale > _FAR
    if mean and outlying and max(tr / mean, mean / tr) > _NEAR_TR:
        found.append(f"its TR is {tr:g} s and theirs averages {mean:.3g} s")
    return found


def unlike_warnings(unlike: Sequence[str], whose: str) -> list[str]:
    if not unlike:
        return []
    return [
        f"The scans of {some(unlike, 3)} are {UNLIKE}, so do not trust their scores. See {whose} "
        "note column, and check the preprocessing, the TR and the order of the regions."
    ]
