"""The schema of ``results.json``."""

from pathlib import Path
from typing import Literal

import numpy as np

from feddose.cohort.guarantee import Guarantee
from feddose.cohort.outcome import Outcome, outcome_of
from feddose.evaluation.protocol import Protocol
from feddose.federation.describe import Description
from feddose.files import read_json
from feddose.message import Array, Message, added
from feddose.study.spec.settings import Settings
from feddose.training.account import Account, Inputs


class Estimate(Message):
    """A metric and its 95% interval, from resampling people within their sites."""

    value: float
    low: float | None = None
    high: float | None = None


def estimate(series: Array) -> Estimate | None:
    """From a metric followed by its resamples, if any."""
    if np.isnan(series[0]):
        return None
    draws = series[1:][np.isfinite(series[1:])]
    low, high = np.quantile(draws, [0.025, 0.975]).tolist() if len(draws) else (None, None)
    return Estimate(value=float(series[0]), low=low, high=high)


class Characteristic(Message):
    people: int
    mean: float
    deviation: float


class GroupMetrics(Message):
    """A diagnosis has the first three metrics, and a number the rest.

    Those that start with ``site_`` are of a site's own model, and are given for sites alone.
    """

    people: int
    accuracy: Estimate | None = None
    auc: Estimate | None = None
    site_accuracy: Estimate | None = None
    r: Estimate | None = added(None)
    within_site_r: Estimate | None = added(None)
    r_squared: Estimate | None = added(None)
    mean_absolute_error: Estimate | None = added(None)
    #: Predicted less true.
    mean_error: Estimate | None = added(None)
    site_mean_absolute_error: Estimate | None = added(None)
    outcome: Characteristic | None = added(None)


class Band(Message):
    """People whose true values lie from ``low`` to under ``high``, about ``middle``."""

    people: int
    low: float | None
    high: float | None
    middle: float
    #: The 10th, 25th, 50th, 75th and 90th percentiles of their predictions.
    predicted: tuple[float, ...]


class DiagnosisMetrics(Message):
    """What the diagnosis has to do with the prediction of a number. All are within sites."""

    #: Among people of one diagnosis.
    within_r: Estimate | None
    #: Of the outcome with being a case.
    alone_r: Estimate | None
    #: Predicted less true, in cases less that in controls.
    gap: Estimate | None
    #: The same, without the shrinking to the mean that the training people showed.
    corrected_gap: Estimate | None


class CalibrationBin(Message):
    people: float
    predicted: float
    observed: float


class ProbeMetrics(Message):
    """A fresh classifier's accuracy at naming the site or scanner of held-out people."""

    people: int
    chance: float
    input_features: float
    disease_part: float


class Leakage(Message):
    """How well a model's log odds, signed by the true class, tell who trained it: 0.5 is chance."""

    membership_auc: float


class Dependence(Message):
    """How scores follow a column among people of one site and class, or one true value."""

    people: int
    #: Spearman's, averaged over those groups.
    rho: Estimate
    #: The share of controls called cases, in the column's lower and upper half at each site.
    false_positives: tuple[float, float] | None


class Flow(Message):
    """People, by the first rule that left them out. Simulation only.

    In a file, a count under the minimum group is ``None``, and so is a total that would give it.
    """

    usable: int
    left_out: dict[str, int | None]
    scans_left_out: int | None


class PermutationTest(Message):
    """Of a ridge regression, and not of the method: see ``evaluation.chance``."""

    permutations: int
    within_site_auc: float | None = None
    #: For a number: the mean of the sites' r, by head count.
    within_site_r: float | None = added(None)
    shuffled: tuple[float, ...]
    #: One-sided.
    p_value: float
    #: How the regions were grouped, in words.
    networks: str = added("groups of regions")


class CurvePoint(Message):
    share: float
    #: In one fit, on average.
    training_people: float
    auc: Estimate | None = None
    within_site_auc: Estimate | None = None
    r: Estimate | None = added(None)
    within_site_r: Estimate | None = added(None)


class SiteGain(Message):
    """A site's AUC or r with the consortium's model and with its own, and their difference."""

    people: int
    joined: Estimate | None = None
    alone: Estimate | None = None
    gain: Estimate | None = None


class Validation(Message):
    """The frozen model that was scored: its digest, and whom it was trained on."""

    model: str
    people: int
    case_share: float | None
    sites: tuple[str, ...]
    characteristics: dict[str, Characteristic]
    outcome: Characteristic | None = added(None)


class FitRecord(Message):
    """What the coordinator notes of one method on one split."""

    fold: str
    repeat: int
    seconds: float
    rounds: int
    bytes_sent: dict[str, int]
    history: dict[str, tuple[float, ...]]
    facts: dict[str, float]
    inputs: Inputs | None = added(None)


class MethodResult(Message):
    """A metric that does not apply, such as a global one of ``local``, is ``None``."""

    people: int
    metrics: dict[str, Estimate | None]
    by_repeat: tuple[GroupMetrics, ...]
    by_site: dict[str, GroupMetrics]
    by_sex: dict[str, GroupMetrics]
    by_age: dict[str, GroupMetrics]
    roc: tuple[tuple[float, float], ...]
    calibration: tuple[CalibrationBin, ...]
    #: In one fit, on average.
    bytes_sent_per_site: dict[str, int]
    fits: tuple[FitRecord, ...]
    #: By what the probe reads: ``site`` or ``scanner``. Simulation only.
    probe: dict[str, ProbeMetrics] = {}  # noqa: RUF012
    leakage: Leakage | None = None
    cases: int | None = None
    #: How many times wider than the resamples' its intervals are.
    widening: float = 1.0
    by_column: dict[str, dict[str, GroupMetrics]] = {}  # noqa: RUF012
    dependence: dict[str, Dependence] = {}  # noqa: RUF012
    #: These four are a number's. The first describes its true values.
    outcome: Characteristic | None = added(None)
    bands: tuple[Band, ...] = added(())
    by_diagnosis: dict[str, GroupMetrics] = added({})
    diagnosis: DiagnosisMetrics | None = added(None)
    #: The subgroups that have no metrics, by the rule on small groups.
    withheld: tuple[str, ...] = added(())
    #: What was done. Earlier releases kept no such record.
    account: Account | None = added(None)


class Comparison(Message):
    """``method`` less ``against``, on the same people and the same resamples."""

    method: str
    against: str
    metric: str
    difference: Estimate
    #: Two-sided, and not corrected for the number of comparisons.
    p_value: float


class Results(Message):
    format_version: Literal[1] = 1
    study: str
    protocol: Protocol
    settings: Settings
    regions: int
    sites: dict[str, Description]
    methods: dict[str, MethodResult]
    #: Site, age, sex and head motion alone. Every evaluation fits it, asked for or not.
    confounds: MethodResult
    #: For a number in k folds: each person is given the mean of their site's training people.
    site_mean: MethodResult | None = added(None)
    comparisons: tuple[Comparison, ...]
    warnings: tuple[str, ...]
    #: Sites that were dropped after a fault, with the reason.
    dropped_sites: dict[str, str]
    versions: dict[str, str]
    #: The command that repeats the run, with placeholders for paths and for ids.
    command: str
    #: Of each fit, if they were private.
    guarantee: Guarantee | None = added(None)
    #: What all the fits and these metrics cost together. Exact metrics have no such bound.
    epsilon_of_results: float | None = added(None)
    #: By characteristic, and then for ``controls``, ``cases`` and ``all``.
    characteristics: dict[str, dict[str, Characteristic]] = added({})
    flow: Flow | None = added(None)
    permutation_test: PermutationTest | None = added(None)
    #: This and the gains are of the leading method.
    learning_curve: tuple[CurvePoint, ...] = added(())
    gains: dict[str, SiteGain] = added({})
    #: Set by ``validate``, which uses only the ``protocol``'s method and seed.
    validation: Validation | None = added(None)
    #: The minimum group that the file keeps. Files from before release 0.4.0 have none, and their
    #: warnings may name people.
    minimum_group: int | None = added(None)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.settings)


def read_results(path: str | Path) -> Results:
    """Read the ``results.json`` of an evaluation."""
    return read_json(Path(path), Results, "a results file")
