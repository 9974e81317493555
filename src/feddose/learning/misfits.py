"""The signs that one person's scan is unlike those that a model was trained on."""

from collections.abc import Sequence

import numpy as np

from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, Setup
from feddose.connectivity.edges import edges_of
from feddose.core.wording import some

UNLIKE = "unlike the training scans"
#: How many of the training people's standard deviations count as unlike them.
_FAR = 4.0
#: Under this share of the usual pattern, a scan is nearer to noise than to the training scans.
_LEAST_PATTERN = 0.4
#: A spread or a TR within this ratio of the training mean is never remarked on. Another scanner
#: moves either by many deviations of a uniform sample, and ABIDE-I's TRs of 1.5 to 3 s score alike.
_NEAR = 2.0


def misfits(setup: Setup, person: People) -> list[str]:
    """Say in which ways a scan of one person is unlike those that ``setup`` was measured on.

    Each is judged alone, since a mean of several has less noise than any.
    """
    by_run = (_signs(setup, People((run,))) for run in person.members[0].runs())
    return next(filter(None, by_run), [])


def _signs(setup: Setup, person: People) -> list[str]:
    present = person.members[0].features.present_regions
    edges, signs = edges_of(len(present)), []
    # The whole scan and the windows' mean: the later cosines are zero in a very short scan.
    count = 2 if person.members[0].features.has_windows and setup.mean[1].any() else 1
    centred = person.centred(setup, count)[0][0] / setup.scale[:count, None]
    seen = edges.among(present)
    energy = np.log(np.vecdot(centred, centred) / seen.mean() + 1e-12)
    deviation = np.maximum(setup.log_energy_deviation[:count], 1e-6)
    gaps = np.abs(energy - setup.log_energy_mean[:count])
    distance = float(np.max((gaps > np.log(_NEAR)) * gaps / deviation))
    if distance > _FAR:
        signs.append(f"its spread about their mean is {distance:.0f} standard deviations off")
    # Without its overall level, which a scan keeps however its regions are ordered.
    between = seen & (edges.rows != edges.columns)
    usual = (setup.mean[0] - setup.mean[0, between].mean()) * between
    pattern = 1 + float(centred[0] @ usual) / max(float(usual @ usual), 1e-12)
    if pattern < _LEAST_PATTERN:
        signs.append(f"it shows {max(pattern, 0):.0%} of their usual pattern of connections")
    at = COVARIATES.index("tr")
    tr, mean, scale = person.covariate("tr")[0], setup.covariate_mean[at], setup.covariate_scale[at]
    outlying = not scale or abs(tr - mean) * scale > _FAR
    if mean and outlying and max(tr / mean, mean / tr) > _NEAR:
        signs.append(f"its TR is {tr:g} s and theirs averages {mean:.3g} s")
    return signs


def unlike_warnings(unlike: Sequence[str], whose: str) -> list[str]:
    """Warn of the people who are ``unlike``, and point to ``whose`` column of notes."""
    if not unlike:
        return []
    return [
        f"The scans of {some(unlike, 3)} are {UNLIKE}, so do not trust their scores. See {whose} "
        "note column, and check the preprocessing, the TR and the order of the regions."
    ]
