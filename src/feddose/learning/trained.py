"""A trained model, and its folder on disk with ``model.json`` and ``weights.safetensors``."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement, HasSetup, Setup
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import CHECKSUM, verified, with_checksum, write_atomically
from feddose.core.message import Array, Arrays, Message, arrays_in, require
from feddose.core.wire import require_finite
from feddose.core.wording import some
from feddose.federation.request import Allowed
from feddose.learning.private.budget import PRIVATE
from feddose.study.spec.settings import Settings

#: The fact that says how far a convex head is from its optimum, as a share of its first gradient.
GRADIENT_LEFT = "head gradient left"
_CONVERGED = 0.02
#: The least rounds of the static methods' heads, whatever ``training.head_rounds`` says.
STATIC_ROUNDS = 40
#: The fact that says how far a number's predictions follow it, within sites where the method
#: allows: their slope on the true values, in inner validation. Under 1, they shrink to the mean.
FOLLOWING = "slope of predicted on true"


class Weights(Message):
    """A person's logit, or their predicted number, is ``slope * score + offset``.

    The rest is what a method scores with.
    """

    slope: float = 1.0
    offset: float = 0.0
    #: (channels x E), where the score is linear in the centred channels.
    edge_filter: Array | None = None
    #: Of a constant and the covariates, in the confounds control.
    coefficients: Array | None = None
    #: The controls' and the cases'.
    prototypes: Array | None = None
    #: A PyTorch network's state, by its own names.
    network: Arrays = {}  # noqa: RUF012


class Model(Message, HasSetup):
    """A trained global model. ``history`` holds each loss, round by round."""

    method: str
    setup: Setup
    weights: Weights
    history: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    #: What inner validation chose, and whether the solvers converged.
    facts: dict[str, float] = {}  # noqa: RUF012

    @property
    def edge_filter(self) -> Array:
        if self.weights.edge_filter is None:
            raise TypeError(f"The score of a {self.method} model is not linear in the edges.")
        return self.weights.edge_filter

    def with_weights(self, **changes: Any) -> "Model":
        return self.model_copy(update={"weights": Weights(**dict(self.weights) | changes)})

    def in_units(self, gap: float | None = None) -> "Model":
        """From scores of the targets to scores of the outcome itself. ``gap`` is their rise with a
        unit of the target, if inner validation measured it."""
        scale, weights = self.setup.outcome, self.weights
        if scale == Scale():
            return self
        offset = scale.mean + scale.deviation * weights.offset
        model = self.with_weights(slope=scale.deviation * weights.slope, offset=offset)
        facts = self.facts | ({} if gap is None else {FOLLOWING: gap})
        return model.model_copy(update={"facts": facts})

    def corrected_gaps(self, predicted: Array, truth: Array) -> Array:
        """Predicted less true, without the part that shrinking to the mean explains. NaN where
        the training measured no such part, and for a diagnosis."""
        mean, following = self.setup.outcome.mean, self.facts.get(FOLLOWING, math.nan)
        gaps: Array = predicted - mean - following * (truth - mean)
        return gaps

    def trained_at(self, sites: Collection[str]) -> str:
        """A sentence on those of ``sites`` that trained it, if any. A private model lists all
        that were asked, and does not know which had anybody to add."""
        shared = sorted(set(sites) & set(self.setup.sites))
        verb = "may have been" if self.method == PRIVATE else "was"
        return f"The model {verb} trained at {some(shared)} too." if shared else ""

    def check(self, terms: Allowed, method: str) -> None:
        self.setup.check(terms.agreement, terms.sites)
        require(self.method == method, "model", "method")
        channels, edges = terms.agreement.feature_shape
        if (linear := self.weights.edge_filter) is not None:
            require(linear.shape[1:] == (edges,) and len(linear) <= channels, "filter")
        if (coefficients := self.weights.coefficients) is not None:
            require(coefficients.ndim == 1, "coefficients")


def convergence_warnings(method: str, *facts: dict[str, float]) -> list[str]:
    """Of one or several fits of a method."""
    left = max((each.get(GRADIENT_LEFT, 0) for each in facts), default=0)
    if left <= _CONVERGED:
        return []
    past = f" past {STATIC_ROUNDS}" if method.startswith(("static", "combat")) else ""
    return [
        f"The head of {method} has not converged: {left:.0%} of its first gradient is left, so "
        f"the model may be worse than it could be. Raise training.head_rounds{past}."
    ]


FORMAT_VERSION = 1
_KEYS = {"format_version", "agreement", "model"}
_WEIGHTS_CHECKSUM = "weights_sha256"


@dataclass(frozen=True)
class SavedModel:
    agreement: Agreement
    model: Model

    def require_number(self) -> None:
        """For a user who names the study's column of the model's number."""
        if not self.agreement.outcome.is_number:
            raise InputError("This model tells cases from controls. Leave out --outcome.")


class _Stored(Message):
    """A model as the files hold it, with all its weights side by side under their names."""

    method: str
    #: The set-up, under its name in format 1.
    frame: Setup
    weights: Arrays
    history: dict[str, tuple[float, ...]]
    facts: dict[str, float]

    @classmethod
    def of(cls, model: Model) -> "_Stored":
        typed = {name: value for name, value in model.weights if name != "network"}
        flat = {name: np.asarray(value) for name, value in typed.items() if value is not None}
        rest = {name: getattr(model, name) for name in ("method", "history", "facts")}
        return cls(frame=model.setup, weights=model.weights.network | flat, **rest)

    def model(self) -> Model:
        network = dict(self.weights)
        typed = {name: network.pop(name) for name in Weights.model_fields if name in network}
        scalars = {name: typed[name].item() for name in ("slope", "offset")}
        rest = {name: getattr(self, name) for name in ("method", "history", "facts")}
        return Model(setup=self.frame, weights=Weights(**typed | scalars, network=network), **rest)


def write_model(folder: Path, saved: SavedModel) -> None:
    """Write into ``folder``, which should be a staging folder from ``files.new_folder``."""
    model = _Stored.of(saved.model)
    tensors = {
        "/".join(map(str, place)): np.asarray(array, order="C") for place, array in arrays_in(model)
    }
    weights = safetensors.numpy.save(tensors)
    description = {
        "format_version": FORMAT_VERSION,
        "agreement": saved.agreement.model_dump(),
        "model": model.model_dump(),
        _WEIGHTS_CHECKSUM: hashlib.sha256(weights).hexdigest(),
    }
    text = with_checksum(json.dumps(description, default=lambda array: None), indent=None)
    write_atomically(folder / "weights.safetensors", weights, private=True)
    write_atomically(folder / "model.json", text, private=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError):
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedFileError(
            f"The model in {path.parent} is damaged or incomplete: see {path.name}. Copy the whole "
            "folder again."
        ) from error


def _read_description(path: Path) -> dict[str, Any]:
    with _reading(path):
        stored = dict(json.loads(path.read_bytes()))
        description = verified(stored, path)
        if description["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {description['format_version']}, and this release "
                f"reads {FORMAT_VERSION}. Upgrade feddose."
            )
        # The first release wrote neither checksum. Any other keys are a checksum's, damaged.
        if stored.keys() not in (_KEYS, _KEYS | {CHECKSUM, _WEIGHTS_CHECKSUM}):
            raise KeyError(CHECKSUM)
    return description


def read_model(folder: Path) -> SavedModel:
    described, weighted = folder / "model.json", folder / "weights.safetensors"
    if not described.is_file():
        raise InputError(f"{folder} has no model.json. Name a folder that feddose train wrote.")
    description = _read_description(described)
    with _reading(weighted):
        weights = weighted.read_bytes()
        if description.get(_WEIGHTS_CHECKSUM) not in (None, hashlib.sha256(weights).hexdigest()):
            raise ValueError("it fails its checksum")
        tensors = safetensors.numpy.load(weights)
    with _reading(described):
        for name, array in tensors.items():
            part, field = name.split("/", 1)
            description["model"][part][field] = array
        model = _Stored.model_validate(description["model"]).model()
        require_finite(model)
        return SavedModel(Agreement.model_validate(description["agreement"]), model)


def frozen_agreement(trained: Agreement, asked: Settings) -> Agreement:
    """The model's atlas and settings, with the new study's selection and groups, and its name for
    the model's number.

    A privacy guarantee is of the training people, and says nothing of those scored here.
    """
    own = trained.settings
    analysis = own.analysis.model_copy(update={"only": asked.analysis.only, "adjust_for": ()})
    reporting = asked.reporting.model_copy(update={"permutations": 0, "learning_curve": False})
    outcome = own.outcome
    if outcome.column and asked.outcome.column:
        outcome = outcome.model_copy(update={"column": asked.outcome.column})
    changes = {"analysis": analysis, "reporting": reporting, "outcome": outcome}
    settings = own.model_copy(update=changes)
    return Agreement(settings=settings, atlas=trained.atlas)
