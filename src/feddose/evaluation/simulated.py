"""An evaluation with all sites in one process, which adds the probe and the joined predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feddose.cohort.holding import Cohort
from feddose.cohort.splits import Split
from feddose.evaluation.checkpoints import Checkpoints
from feddose.evaluation.flow import flow_of
from feddose.evaluation.folds import fitting
from feddose.evaluation.predictions import AnyPrediction, predictions_of
from feddose.evaluation.probe import ProbeCounts, probe_metrics
from feddose.evaluation.protocol import Protocol
from feddose.evaluation.results import FitRecord, Results
from feddose.evaluation.run import run_evaluation
from feddose.federation.coordinator import Federation
from feddose.federation.simulation import Simulation, simulate_consortium
from feddose.federation.state import Memory
from feddose.progress import Progress, silent


@dataclass(frozen=True)
class Evaluation:
    results: Results
    predictions: list[AnyPrediction]


def evaluate_simulation(
    simulation: Simulation,
    protocol: Protocol,
    *,
    study: str = "",
    command: str = "",
    progress: Progress = silent,
    checkpoints: Checkpoints | None = None,
) -> Results:
    probes: dict[str, list[dict[str, ProbeCounts]]] = defaultdict(list)
    with fitting(simulation.cohort, simulation.jobs) as fits:

        def fit(
            federation: Federation, method: str, splits: Sequence[tuple[str, Split]]
        ) -> Iterator[FitRecord]:
            places = [federation.coordinator(method, split).address for _, split in splits]
            stored = [checkpoints.load(at) if checkpoints else None for at in places]
            left = [each for each, found in zip(splits, stored, strict=True) if found is None]
            fitted = fits.of(federation, method, left)
            for at, finished in zip(places, stored, strict=True):
                if finished is None:
                    finished = next(fitted)
                    if checkpoints:
                        checkpoints.save(at, finished)
                for name, site in simulation.sites.items():
                    Memory(site.store, at).keep(finished.states[name])
                probes[method].append(finished.probe)
                yield finished.record

        federation = simulation.federation
        results = run_evaluation(
            federation, protocol, study=study, command=command, progress=progress, fit=fit
        )
    methods = {
        name: result.model_copy(update={"probe": probe_metrics(probes[name])})
        for name, result in results.methods.items()
    }
    resumed = checkpoints.warnings() if checkpoints else []
    warnings = (*results.warnings, *simulation.cohort.warnings, *resumed)
    added = {"methods": methods, "warnings": warnings, "flow": flow_of(simulation.cohort)}
    return results.model_copy(update=added)


def evaluate_cohort(cohort: Cohort, protocol: Protocol, *, jobs: int = 1) -> Evaluation:
    """Of people who are in memory, with nothing written."""
    with simulate_consortium(cohort, jobs) as simulation:
        results = evaluate_simulation(simulation, protocol)
    at, splits = simulation.federation.coordinator("", Split(seed=0)).address, results.sites
    rows = predictions_of(simulation.sites.values(), at, protocol.methods, protocol.splits(splits))
    return Evaluation(results, rows)
