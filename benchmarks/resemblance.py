"""How well the checks of resemblance tell spoilt sites and scans from sound ones, on real data."""

from collections import Counter, defaultdict
from copy import copy
from dataclasses import replace

import numpy as np
from common import arguments, save

from feddose.connectivity.edges import edges_of
from feddose.connectivity.site_check import unlike_consortium
from feddose.study.checks.resemblance import RunningMean, compare, sample
from feddose.study.checks.screen import screen
from feddose.study.load import load_study

DRAWS = 20


def reordered(order):
    def spoil(scan):
        places = order(np.arange(len(scan.present_regions)))
        return replace(
            scan, series=scan.series[:, places], present_regions=scan.present_regions[places]
        )

    return spoil


def without_global_signal(scan):
    centred = scan.series - scan.series.mean(axis=0)
    signal = centred @ np.random.default_rng(0).uniform(0.5, 1.5, centred.shape[1])
    return replace(scan, series=centred - np.outer(signal, signal @ centred) / (signal @ signal))


def half_empty(scan):
    present = scan.present_regions & (np.arange(len(scan.present_regions)) % 2 == 0)
    return replace(scan, series=scan.series * present, present_regions=present)


def transposed(scan):
    """As many volumes as there are regions, repeated if need be, so that the count still fits."""
    regions = len(scan.present_regions)
    everything = np.ones(regions, dtype=bool)
    square = scan.series[np.arange(regions) % len(scan.series)].T.copy()
    return replace(scan, series=square, kept_volumes=everything, present_regions=everything)


FAULTS = {
    "permuted": reordered(lambda p: np.random.default_rng(0).permutation(p)),
    "shifted by one": reordered(lambda p: np.roll(p, 1)),
    "last quarter shifted": reordered(
        lambda p: np.r_[p[: -len(p) // 4], np.roll(p[-len(p) // 4 :], 1)]
    ),
    "neighbours swapped": reordered(lambda p: p ^ 1),
    "transposed": transposed,
    "half the regions empty": half_empty,
    "global signal removed": without_global_signal,
}


def whole_scan_log(matrix):
    """The first channel of a scan's features, at the default shrinkage."""
    present = np.ix_(*[np.isfinite(matrix.diagonal())] * 2)
    values, vectors = np.linalg.eigh((matrix[present] + np.eye(len(present[0]), dtype="f4")) / 2)
    log = np.full_like(matrix, np.nan)
    log[present] = vectors * np.log(values) @ vectors.T
    return log


class Site:
    def __init__(self, scans):
        self.mean, self.logs = (
            RunningMean.of_nothing(len(scans[0].present_regions)) for _ in range(2)
        )
        self.samples = []
        for matrix in (scan.correlations(np.float32) for scan in scans):
            self.mean.add(matrix)
            self.logs.add(whole_scan_log(matrix))
            self.samples.append(sample(matrix))


def in_one_study(sites, networks):
    names = [name for name, site in sites.items() for _ in site.samples]
    samples = [each for site in sites.values() for each in site.samples]
    return compare({name: site.mean for name, site in sites.items()}, names, samples, networks)


def warned_at_home(sites, networks):
    def edges(mean):
        return edges_of(len(mean.total)).pack(np.nan_to_num(mean.matrix))

    logs = [site.logs for site in sites.values()]
    everyone = RunningMean(
        *(sum(getattr(m, key) for m in logs) for key in ("total", "counts", "scans"))
    )
    return {
        name
        for name, site in sites.items()
        if unlike_consortium(
            edges(site.logs), edges(everyone), site.logs.scans, everyone.scans, networks
        )
    }


def measure(path):
    rng, by_site, ids = np.random.default_rng(0), defaultdict(list), []
    screening = screen(load_study(path), lambda scan: scan)
    networks = [region.network for region in screening.atlas.regions]
    for scan in screening.scans:
        by_site[scan.participant.site].append(scan.result)
        ids.append(scan.participant.participant_id)
    sound = {name: Site(scans) for name, scans in by_site.items()}
    spoilt = {
        fault: {name: Site([*map(spoil, scans)]) for name, scans in by_site.items()}
        for fault, spoil in FAULTS.items()
    }
    as_is = in_one_study(sound, networks)
    result = {
        "scans": len(ids),
        "sites": len(sound),
        "repeats": DRAWS,
        "draws": {},
        "networks do not show": as_is.ignores_networks,
        "flagged sites": list(as_is.odd_sites),
        "flagged scans": {ids[at]: why for at, why in sorted(as_is.odd_scans.items())},
        "least likeness of a site": round(min(as_is.likeness.values()), 2),
    }
    for size in sorted({3, 4, len(sound)}):
        tally = defaultdict(Counter)
        for draw in range(DRAWS):
            victim = list(sound)[draw % len(sound)]
            others = rng.choice([name for name in sound if name != victim], size - 1, replace=False)
            for fault, versions in {"none": sound, **spoilt}.items():
                sites = {name: sound[name] for name in others} | {victim: versions[victim]}
                named = {
                    "study": in_one_study(sites, networks).odd_sites,
                    "home": warned_at_home(sites, networks),
                }
                for where, odd in named.items():
                    tally[fault][f"{where}: named"] += victim in odd
                    tally[fault][f"{where}: others named"] += len(set(odd) - {victim})
        result["draws"][size] = tally
    found = 0
    for fault in "permuted", "shifted by one":
        # One scan in each site, spoilt in place of a sound one.
        sites = {name: copy(site) for name, site in sound.items()}
        for name, site in sites.items():
            site.samples = [spoilt[fault][name].samples[0], *sound[name].samples[1:]]
        firsts = np.cumsum([0] + [len(site.samples) for site in sites.values()])[:-1]
        found += len(set(firsts.tolist()) & set(in_one_study(sites, networks).odd_scans))
    return result | {"single scans": (found, 2 * len(sound))}


if __name__ == "__main__":
    options = arguments(__doc__, ("abide1", "adhd200"))
    for path in (options.data / name / "study.toml" for name in options.parts):
        save("resemblance", load_study(path).name, measure(path))
