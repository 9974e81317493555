"""What the consortium agrees on, and what set-up measures on the training people."""

from collections.abc import Collection
from typing import Annotated, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from feddose.cohort.outcome import Outcome, Scale, outcome_of
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Message, require
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings

PHENOTYPES = ("age", "sex")
VENDORS = ("siemens", "ge", "philips")
SCANNER_FACTS = ("tr", "field_strength", "echo_time", "flip_angle", *VENDORS)
COVARIATES = (*PHENOTYPES, "mean_fd", *SCANNER_FACTS)

DEFAULT_DELTA = 1e-5
#: Past this, the guarantee protects little. It is a site's cap, unless its officer raises that.
MEANINGFUL_EPSILON = 10.0


def guarantee_is_weak(epsilon: float) -> bool:
    """Compare after rounding, since a total comes back from its cost in rho."""
    return round(epsilon, 3) > MEANINGFUL_EPSILON


class _Split(Protocol):
    @property
    def held_out_sites(self) -> tuple[str, ...]: ...


class Guarantee(Message):
    """(epsilon, delta)-differential privacy of one fit, for one person with all their runs."""

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    sites: Annotated[tuple[str, ...], Field(min_length=1)]
    #: How many sites may tell the lead their noise. Without sealing, it is all the others.
    colluding: Annotated[int, Field(ge=0)]

    def summed(self, split: _Split) -> list[str]:
        """Name the sites whose noise is in each sum of this split."""
        return sorted(set(self.sites) - set(split.held_out_sites))

    def shares(self, split: _Split) -> int:
        """Count the sites whose noise must be enough, since the others may tell theirs."""
        return max(len(self.summed(split)) - self.colluding, 1)


def guarantee_in_words(guarantee: Guarantee) -> str:
    return (
        f"differentially private for each person, with epsilon {guarantee.epsilon:g} and delta "
        f"{guarantee.delta:g}"
    )


class Agreement(Message):
    """The settings and the atlas, which are the same at every site and at the coordinator."""

    settings: Settings
    atlas: Atlas
    #: The private method's guarantee. Any other that runs under this agreement has none.
    guarantee: Guarantee | None = None

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.settings)

    @property
    def regions(self) -> int:
        return len(self.atlas.regions)

    @property
    def feature_shape(self) -> tuple[int, int]:
        """The shape of one person's features: (1 + cosines, edges)."""
        return 1 + self.settings.connectivity.cosines, len(edges_of(self.regions))


class Setup(Message):
    """How a fit centres and scales its inputs, and how it groups the regions.

    Channels become ``(channels - mean) * scale``, with zero in a person's empty regions and in
    the ``unseen_edges``, which too few training people have.
    """

    people: int
    #: The mean target, which for a number is zero.
    case_share: float
    sites: tuple[str, ...]
    #: (channels x E), and (channels).
    mean: Array
    scale: Array
    unseen_edges: Array
    #: Per channel, the mean and deviation of a training scan's log squared norm, unscaled.
    log_energy_mean: Array
    log_energy_deviation: Array
    #: In the order of ``COVARIATES``. A scale of zero marks one that is absent or constant.
    covariate_mean: Array
    covariate_scale: Array
    #: Each region's module, as a place in ``module_names``.
    modules: tuple[int, ...]
    module_names: tuple[str, ...]
    outcome: Scale = Scale()

    def check(self, agreement: Agreement, sites: Collection[str]) -> None:
        """Refuse a set-up that no honest fit among these sites would have measured."""
        channels, edges = agreement.feature_shape
        shapes = [
            (self.mean, (channels, edges)),
            (self.scale, (channels,)),
            (self.log_energy_mean, (channels,)),
            (self.log_energy_deviation, (channels,)),
            (self.covariate_mean, (len(COVARIATES),)),
            (self.covariate_scale, (len(COVARIATES),)),
        ]
        require(all(array.shape == shape for array, shape in shapes), "set-up's shapes")
        unseen = self.unseen_edges
        listed = unseen.ndim == 1 and unseen.dtype.kind == "i" and len(unseen) <= edges
        require(listed and np.all((unseen >= 0) & (unseen < edges)), "set-up's edges")
        require(set(self.sites) <= set(sites) and 0 < len(self.sites) <= len(sites), "sites")
        require(self.people > 0 and 0 <= self.case_share <= 1, "set-up's people")
        require(agreement.outcome.is_number or self.outcome == Scale(), "set-up's outcome")
        grouped = len(self.modules) == agreement.regions >= len(self.module_names)
        require(grouped and set(self.modules) <= set(range(len(self.module_names))), "modules")

    def of_whole_scan(self) -> "Setup":
        """Drop what was measured of the windows, which sites of matrices cannot add to."""

        def first(values: Array, rest: float) -> Array:
            return np.concatenate([values[:1], np.full_like(values[1:], rest)])

        neutral = {"mean": 0, "scale": 1, "log_energy_mean": 0, "log_energy_deviation": 0}
        return self.model_copy(update={k: first(getattr(self, k), v) for k, v in neutral.items()})

    def targets(self, truth: Array) -> Array:
        """Return what a score is compared with in training."""
        return self.outcome.standard(truth)

    def standardise(self, covariates: NDArray[np.float64]) -> NDArray[np.float64]:
        """Standardise (people x ``COVARIATES``). One that is absent or constant becomes NaN."""
        scale = np.where(self.covariate_scale > 0, self.covariate_scale, np.nan)
        standardised: NDArray[np.float64] = (covariates - self.covariate_mean) * scale
        return standardised
