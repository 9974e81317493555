"""Whether connectivity resembles the others': a site's mean, or a single scan's.

Brains share a pattern of connections, which is lost when columns are not the regions that they
are taken for. Matrices here are N x N, with NaN where a pair of regions was not seen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import Caution, counted, quote, shareable, some

Matrix: TypeAlias = NDArray[np.float32]

#: Fewer regions have no pattern to speak of, and fewer people no mean.
LEAST_REGIONS = 10
LEAST_PEOPLE = 5
#: Real sites' patterns correlate at 0.9 with the others', and five people's at 0.7.
_LEAST_SITE_LIKENESS = 0.45
#: A scan is odd under this share of the usual likeness, and this many deviations below it.
_LEAST_SCAN_SHARE = 0.5
_DEVIATIONS = 4.0
#: Below this usual likeness between a scan and the mean, there is no shared pattern to lose.
_SHARED_PATTERN = 0.25
#: A real mean correlates at about 0.5 with its networks, and a shuffled one at 0.
_NETWORKS_SHOW = 0.1
#: With the global signal, regions correlate at 0.2 or more on average, and without it at about 0.
_LEAST_GLOBAL_CORRELATION = 0.04
_SAMPLED_PAIRS = 3000
_FIX = "Check its atlas, the order of its columns, and that its rows are volumes."


def pattern(matrix: Matrix) -> Matrix:
    """Return a matrix less each region's mean, which scanner and denoising move.

    The diagonal, and the pairs that were not seen, are zero.
    """
    seen = ~np.isnan(matrix)
    np.fill_diagonal(seen, False)
    values, counts = np.where(seen, matrix, np.float32(0)), seen.sum(axis=0, dtype=np.float32)
    means = values.sum(axis=0) / counts.clip(1)
    values -= means
    values -= (means - means @ counts / max(counts.sum(), 1))[:, None]
    values *= seen
    return values


def _unit(vectors: Matrix) -> Matrix:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / lengths.clip(1e-20), dtype=np.float32)


def _likeness(first: Matrix, second: Matrix) -> float:
    return float(_unit(first.ravel()) @ _unit(second.ravel()))


def likeness(matrix: Matrix, others: Matrix) -> float:
    """Return the correlation of two patterns, over the pairs of regions that both have."""
    unseen = matrix * 0 + others * 0
    return _likeness(pattern(matrix + unseen), pattern(others + unseen))


def networks_shown(matrix: Matrix, networks: Sequence[str | None]) -> float:
    """Return the likeness to a pattern that joins each network's regions, or NaN without enough."""
    named = [name for name in networks if name]
    if len(named) < 2 * LEAST_REGIONS or not 2 <= len(set(named)) <= len(named) / 2:
        return np.nan
    names = np.array([name or "" for name in networks])
    together = np.where(np.outer(names != "", names != ""), names[:, None] == names, np.nan)
    return likeness(matrix, together.astype(np.float32))


@lru_cache(maxsize=4)
def _misorderings(regions: int) -> dict[str, NDArray[np.intp]]:
    """Return common mistakes of order, each as the region that every column then really holds."""
    places = np.arange(regions)
    return {
        "shifted by one": np.roll(places, -1),
        "shifted back by one": np.roll(places, 1),
        "in reverse order": places[::-1],
        "swapped in pairs, as left and right can be": np.minimum(places ^ 1, regions - 1),
        "swapped in halves, as the hemispheres can be": np.roll(places, regions // 2),
        "sorted as text (1, 10, 100)": np.argsort((places + 1).astype(str)),
    }


def _strength(matrix: Matrix) -> float:
    """Return a region's mean total connection with the others, which the global signal raises."""
    between = matrix[~np.eye(len(matrix), dtype=bool)]
    return float(np.nanmean(between)) * (len(matrix) - 1)


def _least_global_strength(regions: int, *, logarithms: bool) -> float:
    """Return the strength under which a mean has no global signal to speak of."""
    strength = _LEAST_GLOBAL_CORRELATION * (regions - 1)
    return max(float(np.log1p(strength / 2)) if logarithms else strength, 1)


def difference(
    mean: Matrix, others: Matrix, people: float, *, logarithms: bool = False
) -> str | None:
    """Say how a mean is unlike the others', if it is. ``people`` is the smaller head count.

    Both are means of correlation matrices, or else of their ``logarithms``.
    """
    unseen = mean * 0 + others * 0
    seen = np.isfinite(unseen).sum(axis=0) > 1
    if seen.sum() < LEAST_REGIONS or people < LEAST_PEOPLE:
        return None
    first, second = pattern(mean + unseen), pattern(others + unseen)
    alike, noise = _likeness(first, second), 2 / seen.sum()
    by_mistake = {
        name: _likeness(first, second[np.ix_(order, order)])
        for name, order in _misorderings(len(mean)).items()
    }
    mistake = max(by_mistake, key=by_mistake.__getitem__)
    # Undoing a slip must close a good part of the gap: some atlases are nearly symmetric.
    if by_mistake[mistake] > max(
        alike + 0.02 + noise, alike + (1 - alike) / 3, _LEAST_SITE_LIKENESS
    ):
        return (
            f"its regions seem to be {mistake}: its pattern correlates with theirs at {alike:.2f}, "
            f"and at {by_mistake[mistake]:.2f} once that is undone. Check the order of its columns."
        )
    if alike < _LEAST_SITE_LIKENESS:
        return f"its pattern correlates with theirs at only {alike:.2f}. {_FIX}"
    matches = _unit(first) @ _unit(second).T
    margin = 0.1 + 0.4 / np.sqrt(people) + 3 * noise
    displaced = np.flatnonzero(seen & (matches.max(axis=1) > matches.diagonal() + margin))
    if len(displaced) >= max(2, 0.03 * seen.sum()):
        places = ", ".join(map(str, displaced[:4] + 1)) + " and others" * (len(displaced) > 4)
        return (
            f"{len(displaced)} of its regions, at the places {places}, connect as "
            f"other regions do there. {_FIX}"
        )
    ours, theirs = _strength(mean + unseen), _strength(others + unseen)
    low, high = sorted((ours, theirs))
    if low < high / 8 and high > _least_global_strength(len(mean), logarithms=logarithms):
        here, there = ("it", "they") if ours < theirs else ("they", "it")
        return (
            f"{here} seem{'s' * (here == 'it')} to have had the global signal removed, and {there} "
            "not. Denoise every site alike."
        )
    return None


def missing_regions(mean: Matrix, others: Matrix) -> str | None:
    """Say so if a mean lacks many regions that the others have, as one hemisphere's does."""
    have, theirs = (np.isfinite(matrix).any(axis=0) for matrix in (mean, others))
    if (missing := int((theirs & ~have).sum())) < max(2, theirs.sum() / 4):
        return None
    return (
        f"{missing} of {len(mean)} regions are empty in all its scans, though not in theirs. Check "
        "that its files hold both hemispheres and the whole atlas."
    )


@dataclass
class RunningMean:
    """A running mean of matrices, each pair over the scans that have it."""

    total: Matrix
    counts: Matrix
    scans: int = 0

    @classmethod
    def of_nothing(cls, regions: int) -> "RunningMean":
        return cls(*np.zeros((2, regions, regions), dtype=np.float32))

    def add(self, matrix: Matrix) -> None:
        seen = ~np.isnan(matrix)
        np.add(self.total, matrix, out=self.total, where=seen)
        self.counts += seen
        self.scans += 1

    @property
    def matrix(self) -> Matrix:
        return np.asarray(self.total / np.where(self.counts > 0, self.counts, np.nan), np.float32)


def _mean_of(matrices: Sequence[Matrix]) -> Matrix:
    mean = RunningMean.of_nothing(len(matrices[0]))
    for matrix in matrices:
        mean.add(matrix)
    return mean.matrix


@lru_cache(maxsize=4)
def _sampled_pairs(regions: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    rows, columns = np.triu_indices(regions, 1)
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:_SAMPLED_PAIRS])
    return rows[chosen], columns[chosen]


def sample(matrix: Matrix) -> Matrix:
    """Return a fixed few of a pattern's pairs, so that memory does not grow with the atlas."""
    return _unit(pattern(matrix)[_sampled_pairs(len(matrix))])


def _likeness_to_rest(samples: Matrix) -> Matrix:
    """Return the correlation of each scan's sample (scans x pairs) with the sum of the others'."""
    return np.asarray(np.einsum("se,se->s", samples, _unit(samples.sum(axis=0) - samples)))


@dataclass(frozen=True)
class Resemblance:
    """Each site's mean and its ``likeness`` to the others', and why a site or a scan is odd.

    ``odd_scans`` is keyed by a scan's place.
    """

    means: dict[str, Matrix]
    likeness: dict[str, float]
    odd_sites: dict[str, str]
    odd_scans: dict[int, str]
    #: Whether the sites share a pattern in which the atlas's networks do not show.
    ignores_networks: bool = False


def compare(
    means: Mapping[str, RunningMean],
    sites: Sequence[str],
    samples: Sequence[Matrix],
    networks: Sequence[str | None] = (),
) -> Resemblance:
    """Compare each site with the others, then each scan with those of the sound sites."""
    matrices = {site: mean.matrix for site, mean in sorted(means.items())}
    if not matrices or len(next(iter(matrices.values()))) < LEAST_REGIONS:
        return Resemblance(matrices, {}, {}, {})
    stacked, of_site = np.array(samples), np.array(sites, dtype=object)
    sizes = {site: means[site].scans for site in matrices if means[site].scans >= LEAST_PEOPLE}
    patterned = any(
        np.median(_likeness_to_rest(stacked[of_site == site])) > _SHARED_PATTERN for site in sizes
    )
    alike, odd_sites = _compare_sites(matrices, sizes) if patterned else ({}, {})
    shown = {site: networks_shown(matrices[site], networks) for site in sizes}
    if len(odd_sites) == len(sizes) == 2:
        # Two sites cannot outvote each other, but the networks may show at only one.
        worse, better = sorted(shown, key=shown.__getitem__)
        if shown[better] > shown[worse] + _NETWORKS_SHOW:
            del odd_sites[better]
    odd_scans: dict[int, str] = {}
    for group in [set(matrices) - set(odd_sites), *({site} for site in odd_sites)]:
        places = np.flatnonzero([site in group for site in sites])
        if len(places) >= LEAST_PEOPLE:
            usual = _mean_of([matrices[site] for site in sorted(group)])
            reasons = _odd_scans(stacked[places], pattern(usual))
            odd_scans |= {int(places[at]): why for at, why in reasons.items()}
    unseen = patterned and all(value < _NETWORKS_SHOW for value in shown.values())
    return Resemblance(matrices, alike, odd_sites, odd_scans, unseen)


def _compare_sites(
    matrices: Mapping[str, Matrix], sizes: Mapping[str, int]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return each site's likeness to the rest, and why the odd ones are odd.

    Sites count alike, and the oddest is set aside first, so that it makes no other look odd.
    """
    sound, alike, odd = dict(sizes), dict[str, float](), dict[str, str]()
    while len(sound) > 1:
        everyone = RunningMean.of_nothing(len(matrices[next(iter(sound))]))
        for site in sound:
            everyone.add(matrices[site])
        reasons, distance = {}, {}
        for site, size in sound.items():
            mean = matrices[site]
            rest = RunningMean(
                everyone.total - np.nan_to_num(mean), everyone.counts - ~np.isnan(mean)
            ).matrix
            alike[site] = likeness(mean, rest)
            people = min(size, sum(sound.values()) - size)
            if why := missing_regions(mean, rest) or difference(mean, rest, people):
                ours, theirs = _strength(mean), _strength(rest)
                strength_gap = abs(ours - theirs) / (abs(ours) + abs(theirs) + 1)
                reasons[site], distance[site] = why, 1 - alike[site] + strength_gap / 2
        if len(sound) == 2 or not reasons:
            return alike, odd | reasons
        worst = max(distance, key=distance.__getitem__)
        odd[worst] = reasons[worst]
        del sound[worst]
    return alike, odd


def _odd_scans(samples: Matrix, usual: Matrix) -> dict[int, str]:
    """Return why each odd scan is odd, by its row of ``samples``. ``usual`` is the mean pattern."""
    alike = _likeness_to_rest(samples)
    middle, upper = np.percentile(alike, [50, 84])
    if middle < _SHARED_PATTERN:
        return {}
    # From the upper half, which the odd scans cannot widen.
    deviation = max(upper - middle, 0.7 / np.sqrt(samples.shape[1]))
    least = min(_LEAST_SCAN_SHARE * middle, middle - _DEVIATIONS * deviation)
    odd = {
        at: f"{alike[at]:.2f} where {middle:.2f} is usual"
        for at in np.flatnonzero(alike < least).tolist()
    }
    rows, columns = _sampled_pairs(len(usual))
    best = alike + 0.03 + 6 / len(usual)
    for name, order in _misorderings(len(usual)).items():
        slipped = samples @ _unit(usual[order[rows], order[columns]])
        odd |= dict.fromkeys(
            np.flatnonzero(slipped > best.clip(least)).tolist(), f"its regions seem to be {name}"
        )
        best = np.maximum(best, slipped)
    return odd


def resemblance_warnings(compared: Resemblance, names: Sequence[str]) -> list[str]:
    """Word a comparison's findings. ``names`` are those of the scans that were compared."""
    warnings: list[str] = [
        shareable(f"The connectivity of site {quote(site)} is unlike the other sites': {why}")
        for site, why in sorted(compared.odd_sites.items())
    ]
    if compared.ignores_networks:
        text = (
            "Regions of one network are no more connected than others, so the columns may be in "
            "another order than the region table, or of another atlas."
        )
        warnings.append(shareable(text))
    if odd := [names[at] for at in sorted(compared.odd_scans)]:
        cause = (
            "Heavy motion, poor coverage or columns out of order can do that. They are still used: "
            "look at them with `feddose check --out`."
        )
        unlike = "The connectivity of {} is unlike the others'"
        text = f"{unlike.format(counted(len(odd), 'scan'))}: {some(odd, 20)}. {cause}"
        warnings.append(Caution(text, f"{unlike.format('some scans')}. {cause}"))
    return warnings
