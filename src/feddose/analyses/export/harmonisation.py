"""ComBat for an export: its sums, each site's own part, and the file that a later site joins."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.setup import Agreement
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import read_checked, write_checked
from feddose.core.message import Array, Message, arrays_in, require
from feddose.core.wire import MalformedMessageError, checked, encode, unpack
from feddose.core.wording import Caution, counted, quote, some
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Allowed
from feddose.stats.combat import LEAST_FITTED, CombatModel
from feddose.stats.design import Design
from feddose.stats.families import Measure
from feddose.stats.families.edges import Edges
from feddose.stats.families.network_pairs import NetworkPairs, measure_names
from feddose.stats.fit import summed_products
from feddose.stats.formula import Formula
from feddose.stats.least_squares import solve
from feddose.stats.responses import Responses
from feddose.stats.values import rows_of, values_of
from feddose.study.limits import MEGABYTE
from feddose.study.records import Atlas
from feddose.study.spec.settings import ConnectivitySettings, Settings

FILE = "harmonisation.feddose"
FitOn: TypeAlias = Literal["everybody", "controls"]
WHOM = {"everybody": "people", "controls": "controls"}
_FORMAT_VERSION = 1
_LARGEST_FILE = 1000 * MEGABYTE
#: From fewer people, a site's shift takes much of their own differences with it.
_FEW = 10


def _eligible(site: SiteData, fit_on: FitOn) -> Array:
    """Which of a site's people ComBat may be fitted on: nobody, if they are too few."""
    labels = [each.participant.label for each in site.people.members]
    chosen = np.array([fit_on == "everybody" or label == 0 for label in labels], dtype=bool)
    return chosen if chosen.sum() >= LEAST_FITTED else np.zeros_like(chosen)


class _OfFitted(Responses):
    fit_on: FitOn

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.fit_on in allowed.approved, "people")

    def eligible(self, site: SiteData) -> Array:
        return _eligible(site, self.fit_on)


class ExportedEdges(_OfFitted, Edges):
    """The edges of the people whom ComBat is fitted on."""


class ExportedPairs(_OfFitted, NetworkPairs):
    """The network pairs' measures of the same people."""


def fitted_model(
    coordinator: Coordinator, design: Design, responses: Responses
) -> tuple[CombatModel, Array]:
    """ComBat's shared model, and whether any response fixes each column's slope (P).

    A response that only a few people have gets no model, since its mean would be theirs.
    """
    slopes, deviations, estimable = [], [], np.zeros(len(design.units), dtype=bool)
    for total in summed_products(coordinator, design, responses):
        model, shown = CombatModel.of(total), enough(total.people, coordinator.minimum_group)
        slopes.append(model.slopes * shown)
        deviations.append(model.deviation * shown)
        estimable |= solve(total).estimable.any(axis=1)
    return CombatModel(slopes=np.hstack(slopes), deviation=np.hstack(deviations)), estimable


@dataclass(frozen=True)
class FittedPeople:
    """The people whom a site's shifts and spreads come from. No minimum binds what stays home."""

    site: SiteData
    fit_on: FitOn
    formula: Formula

    @property
    def values(self) -> Array:
        return values_of(self.formula, rows_of(self.site.people))

    @property
    def people(self) -> Array:
        """Which people have every kept column, or all if those cannot stand for the site."""
        eligible = _eligible(self.site, self.fit_on)
        complete: Array = eligible & np.isfinite(self.values).all(axis=1)
        return complete if complete.sum() >= max(eligible.sum() / 2, LEAST_FITTED) else eligible

    def matrix(self, design: Design) -> Array:
        """The design (people x 1 + P). A missing value is the site's mean, or else the study's."""
        x = design.matrix(self.values)
        means = np.nansum(x, axis=0) / np.maximum(np.isfinite(x).sum(axis=0), 1)
        return np.column_stack([np.ones(len(x)), np.where(np.isnan(x), means, x)])

    def warnings(self) -> list[str]:
        name, people, missing = quote(self.site.name), self.people, np.isnan(self.values)
        whom = WHOM[self.fit_on]
        if not people.any():
            return [
                f"Site {name} has fewer than {LEAST_FITTED} {whom}, so it cannot be harmonised. "
                "All its values are written as missing."
            ]
        warnings: list[str] = []
        if people.sum() < _FEW:
            risk = f"{whom}, so some of their own differences are taken for the site's."
            sizes = f"only {people.sum()}", f"under {_FEW}"
            warnings.append(Caution(*(f"Site {name} is harmonised from {n} {risk}" for n in sizes)))
        if (lacking := missing.any(axis=1)).any():
            columns = np.array(self.formula.variables)[missing.any(axis=0)].tolist()
            rest = f"no usable value of {some(columns)}. They are harmonised as if it were the mean"
            rest += (
                ", and its effect may be taken for the site's."
                if (people & lacking).any()
                else ", and are left out of the fit."
            )
            sizes = counted(lacking.sum(), "person", "people"), "people"
            warnings.append(Caution(*(f"Site {name} has {n} with {rest}" for n in sizes)))
        return warnings


class Harmonisation(Message):
    """All that a site needs to harmonise its own people. It holds no site's own estimates."""

    format_version: int = _FORMAT_VERSION
    atlas: Atlas
    connectivity: ConnectivitySettings
    measure: Measure
    networks: tuple[int, ...]
    network_names: tuple[str, ...]
    fit_on: FitOn
    design: Design
    #: Whose sums it was fitted on.
    sites: tuple[str, ...]
    people: int
    edges: CombatModel
    #: Of the pairs, for each measure after ``strength``. Each has its own priors.
    dynamics: tuple[CombatModel, ...]

    def check(self, agreement: Agreement) -> None:
        """Refuse arrays of other shapes, which NumPy would spread over the edges in silence."""
        require(self.atlas == agreement.atlas, "harmonisation")
        edges, pairs = Edges(measure=self.measure).size(agreement), len(pairs_of(self.networks))
        rows = 1 + len(self.design.units)
        for model, size in [(self.edges, edges), *((each, pairs) for each in self.dynamics)]:
            shapes = model.slopes.shape, model.deviation.shape
            require(shapes == ((rows, size), (size,)), "harmonisation")
        if agreement.settings.model.dynamic:
            require(len(self.dynamics) == len(measure_names(agreement)) - 1, "harmonisation")

    def agreement(self, asked: Settings) -> Agreement:
        """The atlas and settings of a site that joins. One of matrices has no dynamics."""
        model = asked.model.model_copy(
            update={"dynamic": asked.model.dynamic and bool(self.dynamics)}
        )
        settings = asked.model_copy(update={"connectivity": self.connectivity, "model": model})
        return Agreement(settings=settings, atlas=self.atlas)

    @property
    def digest(self) -> str:
        """The hash of its values, by which a plan names it."""
        arrays = (array.tobytes() for _, array in arrays_in(self))
        return hashlib.sha256(self.design.model_dump_json().encode() + b"".join(arrays)).hexdigest()

    def without(self, withheld: Collection[str]) -> "Harmonisation":
        """A copy without the slopes and centres of these tests. A level of one is their scan."""
        design = self.design
        is_kept = np.ones(len(design.units), dtype=bool)
        for test in design.formula.tests:
            is_kept[test.columns] &= test.is_joint or test.name not in withheld

        def reduced(model: CombatModel) -> CombatModel:
            return model.model_copy(
                update={"slopes": model.slopes * np.append(True, is_kept)[:, None]}
            )

        # The formula only adds columns, so each of its parts is one column of the design.
        centres, scales = np.where(is_kept, design.centres, 0), np.where(is_kept, design.scales, 1)
        rest = {
            "design": Design(formula=design.formula, centres=centres, scales=scales),
            "edges": reduced(self.edges),
            "dynamics": tuple(map(reduced, self.dynamics)),
        }
        return self.model_copy(update=rest)

    def write(self, folder: Path) -> None:
        write_checked(folder / FILE, encode(self))


def read_harmonisation(path: Path) -> Harmonisation:
    """Read a harmonisation from its file, or from the folder of the export that wrote it."""
    path = path / FILE if path.is_dir() else path
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise InputError(
            f"{path} is not a saved harmonisation. Name the {FILE} that an export with "
            "--harmonise and --exact wrote, or its folder."
        )
    try:
        _, fields = unpack(read_checked(path), None)
        if fields.get("format_version") != _FORMAT_VERSION:
            raise InputError(f"{path} is not a harmonisation of this release. Upgrade feddose.")
        return checked(Harmonisation, fields)
    except (DamagedFileError, MalformedMessageError):
        raise DamagedFileError(
            f"{path} is damaged, or is not the {FILE} of an export. Copy that file again."
        ) from None
