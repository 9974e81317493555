"""Rebuild one person from all that the lead receives, knowing everybody else.

A run is recorded once. Each total less the others' exact rows leaves the person's row and the
noise, so one run serves many people. Each of them is replayed alone at their site, which gives
their row of any request.
"""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from common import arguments, fill, load, save, table
from numpy.linalg import norm
from privacy import seeded_noise
from scipy.special import ndtr

from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.task import Associate
from feddose.analyses.task import Scope, task_of
from feddose.analyses.validate.options import ValidateOptions
from feddose.analyses.validate.task import Validate
from feddose.cohort.holding import read_cohort
from feddose.cohort.networks import named_networks, pairs_of
from feddose.cohort.people import People
from feddose.connectivity.edges import edges_of
from feddose.core.compute import generator, one_thread_each
from feddose.core.progress import silent
from feddose.federation.noise import UNIT
from feddose.federation.private import PRIVATE, PrivateRequest
from feddose.federation.simulation import LocalChannel, simulate_consortium
from feddose.federation.state import Memory, MemoryStore
from feddose.learning.catalogue import scorer_of, train_on_everyone
from feddose.learning.private.budget import under_guarantee
from feddose.learning.private.requests import AskDescent, AskMean, lift
from feddose.learning.trained import SavedModel, write_model
from feddose.stats.private.requests import AskNoisyVariances
from feddose.stats.private.rows import PrivateRows
from feddose.study.load import load_study

NAME, FORMULA = "rebuilding", "diagnosis + age + sex + mean_fd"
EPSILONS = (3, 8, 50)
#: So many people are attacked in each run, and as many more are kept out of it.
TARGETS = 50
RUNS = {"train": 2, "associate": 3, "validate": 1}
#: The principal components of the attacker's prior.
COMPONENTS = 200
#: Without noise, the attacker takes this share of it for rounding.
ROUNDING = 1e-4


class Release(NamedTuple):
    request: PrivateRequest
    #: A person's row and the total's noise, both in deviations of that noise.
    row: np.ndarray
    noise: np.ndarray


def recorded(cohort, run):
    """Each request of ``run(federation)``, with its total less all the sites' exact sums."""
    requests, noises, exact = {}, defaultdict(int), PrivateRequest.exact

    def key(request):
        return request.at.fit_key, request.at.round

    def noting_sum(request, site, memory):
        noises[key(request)] -= (total := exact(request, site, memory))
        return total

    class Noting(LocalChannel):
        def answer(self, site, request):
            requests[key(request)], reply = request, super().answer(site, request)
            if isinstance(request, PrivateRequest):
                noises[key(request)] += reply.total
            return reply

    with patch.object(PrivateRequest, "exact", noting_sum), simulate_consortium(cohort) as sites:
        sites.federation.channel = Noting(sites.sites, sites.federation.channel.executor)
        run(sites.federation)
    deviations = {at: requests[at].deviation(cohort.agreement) * UNIT for at in noises}
    return [(request, noises.get(at), deviations.get(at)) for at, request in requests.items()]


def replayed(cohort, record, person):
    """The site that holds this person alone, and their ``Release`` of each noisy sum."""
    site, store = cohort.site_data(person.participant.site, People((person,))), MemoryStore()
    releases = []
    for request, noise, deviation in record:
        if noise is None:
            request.answer(site, Memory(store, request.at))
        else:
            row = request.exact(site, Memory(store, request.at))
            releases.append(Release(request, row / deviation, noise / deviation))
    return site, releases


def rows_of(releases):
    """All of a person's rows. Their length alone decides how well a likelihood ratio tests."""
    return np.concatenate([each.row for each in releases])


def with_other_diagnosis(person):
    row = replace(person.participant, label=1 - person.participant.label)
    scans = tuple(replace(scan, participant=row) for scan in person.scans)
    return replace(person, participant=row, scans=scans)


class Prior:
    """A normal distribution of the known people's values: components, and an even rest."""

    def __init__(self, values):
        self.mean = values.mean(axis=0)
        centred = (values - self.mean).astype(np.float32)
        sizes, people = (each[..., ::-1] for each in np.linalg.eigh(centred @ centred.T))
        count = min(COMPONENTS, values.shape[1])
        #: These take any linear function of the known people to its slopes along the axes.
        self.regression = (people[:, :count] / np.sqrt(sizes[:count])).T
        self.axes = self.regression @ centred
        # Chance lifts each component of the known people by about the size of the later ones.
        sizes, chance = sizes[:count] / len(values), sizes[count:].clip(0).mean() / len(values)
        self.rest = chance * len(values) / values.shape[1] + 1e-12
        self.variances = (sizes - chance) ** 2 / sizes + self.rest


@dataclass(eq=False)
class Reading:
    """A linear function of a person's values that some requests' rows are multiples of."""

    mean: np.ndarray
    #: (components x size).
    slopes: np.ndarray
    #: The adjoint, where it is known. That of the values themselves is ``np.asarray``.
    back: object = None

    @cached_property
    def gram(self):
        return self.slopes @ self.slopes.T


def posterior_mean(prior, seen):
    """From (reading, precision, measured value) triples. The prior's mean is left out."""
    precisions, sums = defaultdict(float), defaultdict(float)
    for reading, precision, value in seen:
        precisions[reading] += precision
        sums[reading] += precision * (value - reading.mean)
    curvature = np.diag(1 / prior.variances) + sum(p * r.gram for r, p in precisions.items())
    scores = np.linalg.solve(curvature, sum(r.slopes @ total for r, total in sums.items()))
    guess, rest = scores @ prior.axes, prior.rest
    for reading, precision in precisions.items():
        if reading.back:
            kept = 1 / (1 + rest * precision)
            guess += rest * kept * reading.back(sums[reading] - precision * scores @ reading.slopes)
            # The values themselves leave less of the rest unknown, and less of it unexplained.
            rest *= kept**2 if reading.back is np.asarray else 1
    return guess


def edges_in(people):
    """The whole scans' logarithms, without the diagonal."""
    layout = edges_of(len(people.members[0].features.present_regions))
    return people.read(1)[0][:, 0] * (layout.rows != layout.columns)


class OfClassifier:
    """The attacker is also told the factor before each row: its length, and the person's error."""

    def __init__(self, known, prior, record):
        self.prior, self.readers, last = prior, [], None
        for request in (request for request, noise, _ in record if noise is not None):
            if isinstance(request, AskMean):
                last = edges_in, Reading(prior.mean, prior.axes, np.asarray)
            elif view := getattr(request, "view", None):
                last = self.reader(known, lambda p, v=view: (c for c, _ in v.cores(p)))
                last[1].back = lambda core, v=view: lift(core[: v.centre.size], v.factor)
            elif measures := getattr(request, "measures", None):
                last = self.reader(known, lambda p, m=measures: (v for _, v in m.of(p)))
            elif not isinstance(request, AskDescent):
                last = None
            self.readers.append(last)

    def reader(self, known, chunks):
        values = np.vstack([*chunks(known)])
        reading = Reading(mean := values.mean(axis=0), self.prior.regression @ (values - mean))
        return (lambda people: np.vstack([*chunks(people)])), reading

    def __call__(self, site, releases, loudness):
        seen, read = [], cache(lambda function: function(site.people)[0].astype(np.float64))
        for reader, (_, row, noise) in zip(self.readers, releases, strict=True):
            if reader and (own := read(reader[0])) @ row[: len(own)]:
                factor = own @ row[: len(own)] / (own @ own)
                value = (row + loudness * noise)[: len(own)] / factor
                seen.append((reader[1], (factor / max(loudness, ROUNDING)) ** 2, value))
        return posterior_mean(self.prior, seen)


def of_regression(prior, site, releases, loudness, pairs):
    """The attacker is also told the person's columns, and how far each row was shortened."""
    held, seen = PrivateRows.of(site, releases[0].request.bounded), []
    reading, (own,) = Reading(prior.mean, prior.axes), held.responses(pairs, np.arange(1), None)
    for request, row, noise in releases:
        model = getattr(request, "working", None)
        if model and model.responses == pairs and not isinstance(request, AskNoisyVariances):
            batch = model.batches[site.agreement.guarantee.sites.index(site.name), held.kind[0]]
            x = model.design.matrix(held.values)[0] - model.means[batch]
            residual = own - (fitted := model.intercepts[batch] + x @ model.slopes)
            factors = row[:-1].reshape(-1, len(own)) @ residual / (residual @ residual)
            value = factors @ (row + loudness * noise)[:-1].reshape(-1, len(own))
            size = factors @ factors
            seen.append((reading, size / max(loudness, ROUNDING) ** 2, fitted + value / size))
    return posterior_mean(prior, seen)


class Attack:
    """Of those in a task's runs, some are targets and the rest are known. Outsiders are in none."""

    def __init__(self, cohort):
        people = cohort.people
        whole = [
            each.features.present_regions.all() and not each.later_runs for each in people.members
        ]
        whole &= np.isfinite(people.covariates[:, :3]).all(axis=1)
        order = generator(0, NAME).permutation(np.flatnonzero(whole))
        targets, outsiders, known = np.split(order, [TARGETS, 2 * TARGETS])
        self.targets, self.outsiders, self.known = map(people.take, (targets, outsiders, known))
        members = people.take(~np.isin(range(len(people)), outsiders))
        self.cohort, self.sites = replace(cohort, people=members), cohort.listed_sites()

    def measure(self, task, run, attacker):
        """``attacker(record)`` returns a function that gives each kind of guess with the truth."""
        for epsilon in EPSILONS:
            cohort = under_guarantee(self.cohort, epsilon, None, self.sites)
            figures, exact = defaultdict(list), defaultdict(list)
            for turn in range(RUNS[task]):
                with seeded_noise(NAME, task, epsilon, turn):
                    record = recorded(cohort, run)
                guesses = attacker(record)
                for person, outsider in zip(
                    self.targets.members, self.outsiders.members, strict=True
                ):
                    site, true = replayed(cohort, record, person)
                    own, other, absent = (
                        rows_of(true),
                        *(
                            rows_of(replayed(cohort, record, each)[1])
                            for each in (with_other_diagnosis(person), outsider)
                        ),
                    )
                    # The log ratio is normal, so each test's chance over the noise has a formula.
                    gaps = {
                        "diagnosis": norm(own - other),
                        "membership": norm([*map(norm, (own, absent))]),
                    }
                    for into, loudness in (figures, 1), (exact, 0):
                        for name, gap in gaps.items():
                            into[name].append(ndtr(gap / 2 / max(loudness, ROUNDING)))
                        for name, (guess, truth) in guesses(site, true, loudness).items():
                            into[name].append(guess @ truth / norm(guess) / norm(truth))
            save(NAME, f"{task} {epsilon}", summary(figures) | {"people": len(cohort.people)})
        save(NAME, f"{task} exact", summary(exact))


def summary(figures):
    means = {name: np.mean(values) for name, values in figures.items()}
    best = {"best edges": np.quantile(figures["edges"], 0.9)} if "edges" in figures else {}
    return {name: round(float(value), 3) for name, value in (means | best).items()}


def of_edges(agreement, guess, truth):
    """The guess with the truth, of the edges between regions and of their means by network pair."""
    layout, pairs = edges_of(agreement.regions), pairs_of(named_networks(agreement)[0])
    between = layout.rows != layout.columns
    sizes = pairs.sums(between * 1.0)
    by_pair = [pairs.sums(each * between)[sizes > 0] / sizes[sizes > 0] for each in (guess, truth)]
    return {"edges": (guess[between], truth[between]), "pairs": by_pair}


def train(cohort):
    attack = Attack(cohort)
    prior = Prior(edges_in(attack.known))

    def attacker(record):
        guess = OfClassifier(attack.known, prior, record)
        return lambda site, *seen: of_edges(
            site.agreement, guess(site, *seen), edges_in(site.people)[0] - prior.mean
        )

    attack.measure("train", lambda federation: train_on_everyone(federation, PRIVATE, 0), attacker)


def associate(cohort):
    attack, options = Attack(cohort), AssociateOptions(formula=FORMULA)

    def task(agreement):
        return task_of(Associate, options, Scope("", agreement, tuple(attack.sites)))

    pairs = task(under_guarantee(cohort, 3, None).agreement).families[0]

    def values(people):
        return pairs.table(cohort.site_data("", people), None).astype(np.float64)

    prior = Prior(values(attack.known))

    def guesses(site, *seen):
        return {
            "pairs": (of_regression(prior, site, *seen, pairs), values(site.people)[0] - prior.mean)
        }

    attack.measure("associate", lambda f: task(f.agreement).run(f, silent), lambda record: guesses)


def validate(cohort):
    """A row holds only a score, so the attacker is told that. Other people train the model."""
    method, trains = "static-federated", np.arange(len(cohort.people)) % 2 == 0
    with simulate_consortium(replace(cohort, people=cohort.people.take(trains))) as simulation:
        model, _ = train_on_everyone(simulation.federation, method, 0)
    attack, scorer = (
        Attack(replace(cohort, people=cohort.people.take(~trains))),
        scorer_of(method, cohort.agreement),
    )
    scores, edges = scorer.logits(model, attack.known), edges_in(attack.known)
    slopes, mean = (scores - scores.mean()) @ edges, edges.mean(axis=0)

    def guesses(site, releases, loudness):
        guess = slopes * (scorer.logits(model, site.people) - scores.mean())
        return of_edges(site.agreement, guess, edges_in(site.people)[0] - mean)

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), SavedModel(cohort.agreement, model))
        options = Validate.resolve(ValidateOptions(model=folder), cohort.agreement.settings).options

        def run(federation):
            scope = Scope("", federation.agreement, tuple(attack.sites))
            task_of(Validate, options, scope).run(federation, silent)

        attack.measure("validate", run, lambda record: guesses)


def page():
    saved, rows = load(NAME), []
    titles = {
        "edges": "edges, r",
        "best edges": "the same, at the 90th percentile of people",
        "pairs": "network pairs, r",
        "diagnosis": "diagnosis, share right",
        "membership": "membership AUC",
    }
    for task in RUNS:
        columns = [saved[f"{task} {each}"] for each in (*EPSILONS, "exact")]
        for name, title in titles.items():
            if name in columns[0] and (task == "train" or name != "best edges"):
                rows.append([f"`{task}`: {title}", *(f"{each[name]:z.2f}" for each in columns)])
    fill({NAME: table(["", *(f"ε = {each}" for each in EPSILONS), "No noise"], rows)})


if __name__ == "__main__":
    parts = {"train": train, "associate": associate, "validate": validate, "page": None}
    given = arguments(__doc__, parts)

    @cache
    def abide1():
        study = load_study(given.data / "abide1" / "study.toml")
        return read_cohort(study, jobs=given.jobs, kept={"logarithms", "correlations"})

    with one_thread_each():
        for part in given.parts:
            page() if part == "page" else parts[part](abide1())
