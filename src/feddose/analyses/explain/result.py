"""The schema of ``explanation.json``."""

import shlex
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from feddose.cohort.sample import Sample
from feddose.core.message import Array, Message, Result
from feddose.core.outputs import read_result
from feddose.federation.describe import Description, shareable_sites
from feddose.learning.method import Account
from feddose.stats.families.network_pairs import STRENGTH
from feddose.stats.rows import LEVEL
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings

#: ``LEVEL`` for one two-sided test, uncorrected.
NOMINAL_Z = 1.96


class PairEffect(Message):
    """One measure of one network pair.

    ``effect`` is in residual standard deviations: cases less controls, or for one standard
    deviation more of a number.
    """

    network_a: str
    network_b: str
    effect: float
    stability: float | None
    #: Corrected over the pairs, and over any strata. Each measure is a family of its own.
    p_value: float
    measure: str
    #: The normal deviate of the uncorrected p-value, with the effect's sign.
    z: float


class Finding(PairEffect):
    """An effect over the whole consortium. The guide explains each column."""

    agreement: float | None
    scope: str
    site_difference_p: float | None
    age_difference_p: float | None
    pattern: float | None
    motion_correlation: float | None
    motion_adjusted_effect: float | None
    motion_adjusted_p: float | None
    #: The effect's 95% interval. Older files lack it, and the next two.
    low: float | None = None
    high: float | None = None
    #: The slope in the measure's units, for one unit of the outcome, as ``associate`` gives it.
    estimate: float | None = None
    standard_error: float | None = None


class StratumEffect(PairEffect):
    """An effect at one site or in one age band. ``difference_p`` tests it against the others."""

    kind: str
    stratum: str
    people: int
    difference_p: float | None
    low: float | None = None
    high: float | None = None
    estimate: float | None = None
    standard_error: float | None = None


class StratumEdge(Message):
    """One of the strongest edges of a site or an age band."""

    kind: str
    stratum: str
    region_a: str
    region_b: str
    effect: float


class EdgeEffects(Message):
    """Arrays over the E edges of ``edges_of``, with NaN for none.

    All are of ``strength``, but for ``effects``, which has a row for each measure.
    """

    effects: Array
    stability: Array
    agreement: Array
    pattern: Array
    p_values: Array
    #: Corrected for the false discovery rate over all edges (Benjamini and Hochberg).
    q_values: Array
    low: Array
    high: Array
    estimates: Array
    standard_errors: Array


class Coupling(Message):
    """The model's maps in everybody, at one site or in one age band."""

    kind: str
    stratum: str
    #: Cases' map less controls' (regions x time points). For a number they are the people over
    #: and under their site's median.
    difference: tuple[tuple[float, ...], ...]
    #: For each module, the controls' mean attention and the cases'.
    attention: dict[str, tuple[float, float]]


class Check(Message):
    """It is passed when the model beats chance, and ``observed`` every random counterpart."""

    observed: float
    random: tuple[float, ...]
    passed: bool


class Explanation(Result):
    format_version: Literal[1] = 1
    study: str
    seed: int
    permutations: int
    settings: Settings
    atlas: Atlas
    #: The networks' names, and each region's place among them.
    network_names: tuple[str, ...]
    networks: tuple[int, ...]
    sites: dict[str, Description]
    #: The people in the regression, also at sites that are not compared. Older files lack it.
    sample: Sample | None = None
    #: The people of each site that has both classes, and so a part in the effects.
    compared: dict[str, int]
    #: How many of them have every covariate. Older files lack it.
    used: int | None = None
    #: Every measure of every pair, the clearest first.
    findings: tuple[Finding, ...]
    strata: tuple[StratumEffect, ...]
    strata_edges: tuple[StratumEdge, ...]
    #: Too long for JSON: ``edges.tsv`` holds it.
    edges: EdgeEffects | None = Field(default=None, exclude=True)
    couplings: tuple[Coupling, ...]
    #: The effect of the diagnosis, or the number, on head motion.
    motion_effect: float | None
    within_site_auc: float | None
    within_site_r: float | None = None
    beats_chance: bool
    checks: dict[str, Check]
    #: Those that the tests were adjusted for, beside ``analysis.adjust_for``.
    covariates: tuple[str, ...] | None = None
    #: The formula with which ``associate`` gives the same effects.
    formula: str = ""
    #: Its covariates that some compared sites lack. ``associate`` would leave those sites out.
    partly_known: tuple[str, ...] = ()
    #: Of the model.
    account: Account | None = None
    dropped_sites: dict[str, str]
    versions: dict[str, str]
    command: str

    @property
    def regions(self) -> int:
        return len(self.networks)

    @property
    def people(self) -> int:
        """How many people the effects rest on."""
        return self.used or sum(self.compared.values())

    @property
    def network_pairs(self) -> list[Finding]:
        """Each pair's static measure, the clearest first."""
        return [finding for finding in self.findings if finding.measure == STRENGTH]

    @property
    def significant(self) -> list[Finding]:
        return [finding for finding in self.network_pairs if finding.p_value <= LEVEL]

    @property
    def other_findings(self) -> list[Finding]:
        """The significant rows of the other measures, which no headline counts."""
        return [row for row in self.findings if row.measure != STRENGTH and row.p_value <= LEVEL]

    @property
    def same_question(self) -> str:
        """The command of ``associate`` that gives the same effects, if the formula was recorded."""
        words = ["--formula", self.formula, "--measure", "logarithm"]
        return self.formula and f"feddose associate STUDY {shlex.join(words)}"

    def shareable(self, minimum_group: int) -> Self:
        sites = shareable_sites(self.sites, minimum_group)
        return super().shareable(minimum_group).model_copy(update={"sites": sites})


def read_explanation(path: str | Path) -> Explanation:
    """Read the ``explanation.json`` of ``explain``."""
    return read_result(path, Explanation, "explanation.json", "an explanation")
