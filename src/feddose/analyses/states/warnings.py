"""The warnings of a run of ``states``."""

from collections.abc import Iterator

from feddose.analyses.states.requests import MOST_STEPS
from feddose.analyses.states.result import BrainStates
from feddose.analyses.states.search import CANDIDATES, Clustering
from feddose.core.wording import listed, some
from feddose.federation.coordinator import Federation
from feddose.stats.fit import LEVEL, withheld_warnings

#: A share of a state's variance, beyond chance.
_MUCH_BETWEEN_SITES = 0.25


def _of_states(run: BrainStates, fit: Clustering) -> Iterator[str]:
    if not (run.against or fit.settled):
        yield f"The centroids were still moving after {MOST_STEPS} steps. Try another --seed."
    if small := [at for at, shareable in enumerate(fit.shareable, 1) if not shareable]:
        numbers = listed(map(str, small))
        yield f"Too few of these people are in state {numbers}, so its mean is withheld."
    if not (run.asked or run.against or run.curve[-1].states > CANDIDATES[-1]):
        yield f"There are too few people to report more than {run.curve[-1].states} states."
    chance = (len(run.sites) - 1) / max(run.people - 1, 1)
    for number, state in enumerate(run.states if len(run.sites) > 1 else (), 1):
        if state.sites == 1 or (state.between_sites or 0) > chance + _MUCH_BETWEEN_SITES:
            yield (
                f"State {number} may belong to a scanner: it is found at {state.sites} of "
                f"{len(run.sites)} sites, and {state.between_sites or 0:.0%} of the variance of "
                "its occupancy lies between sites."
            )
    if not (run.against or any(region.network for region in run.saved.atlas.regions)):
        yield (
            "The atlas names no networks, so these are communities of this study's mean "
            "connectivity. figures/regions.tsv gives each region's."
        )


def _of_tests(run: BrainStates) -> Iterator[str]:
    tests = run.tests
    if tests.formula and not tests.rows:
        yield f"Nothing was tested: no site has enough people with all of {tests.formula}."
    if not tests.rows:
        return
    if run.people > tests.people:
        yield "Those who lack a value in the formula are in no test."
    yield from withheld_warnings(tests.withheld)
    tested = {row.term for row in tests.rows if row.p_corrected is not None}
    if untested := sorted({row.term for row in tests.rows} - tested - {*tests.withheld}):
        yield f"There is no test of {some(untested)}: within sites, too few people differ in it."
    if 1 / (1 + tests.permutations) > LEVEL:
        yield f"With {tests.permutations} permutations no corrected p-value can reach {LEVEL}."
    if run.settings.analysis.adjust_for:
        yield "analysis.adjust_for does not apply here. Put its columns in the formula."


def doubts(run: BrainStates, fit: Clustering, federation: Federation) -> Iterator[str]:
    yield from (f"Site {site} {why}, and was dropped." for site, why in federation.dropped.items())
    if idle := [site for site in federation.sites if site not in run.sites]:
        yield (
            f"In no centroid, for too few people with a long enough scan: {some(idle, 20)}. Their "
            "people are measured from the mean of those few, so read their rows with care."
        )
    yield from _of_states(run, fit)
    yield from _of_tests(run)
