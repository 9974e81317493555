"""Synthetic cohorts for the benchmarks of chance and of adjustment."""

import numpy as np

from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.summary import summarise
from feddose.study.records import Participant, UsableScan
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.study_file import parse_settings

VOLUMES = 100


def planted_cohort(seed, sizes, share=0.5, *, motion=0.0, effect=0.0, regions=24, overrides=()):
    """Noise at sites of these ``sizes``, in four networks.

    With ``motion``, cases move more and motion couples the first two networks. With ``effect``,
    the last two are coupled in cases.
    """
    rng, settings = np.random.default_rng(seed), parse_settings({}, overrides, source="planted")
    network, scans = np.arange(regions) * 4 // regions, []
    for site, size in enumerate(sizes):
        for number in range(size):
            label = int(number < round(share * size))
            moved = rng.lognormal(-2 + 0.6 * label * bool(motion), 0.5)
            series, shared = rng.normal(size=(VOLUMES, regions)), rng.normal(size=(2, VOLUMES, 1))
            series += np.sqrt(motion * moved) * shared[0] * (network < 2)
            series += np.sqrt(effect * label) * shared[1] * (network >= 2)
            name, columns = f"synthetic-{site}-{number:03d}", {"mean_fd": str(moved)}
            person = Participant(name, f"site{site}", label, mean_fd=moved, columns=columns)
            features = summarise([scan_from_array(series, tr=2)], settings.connectivity)[0]
            scans.append(UsableScan(person, 2.0, name, features))
    agreement = Agreement(settings=settings, atlas=atlas_of(map(str, network)))
    return Cohort(agreement, People.from_scans(scans))
