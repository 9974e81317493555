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
from feddose.cohort.setup import Agreement, Setup
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import read_object, with_checksum, write_atomically
from feddose.core.message import Array, Arrays, Message, arrays_in, require
from feddose.core.migrations import current_model_file
from feddose.core.wire import require_finite
from feddose.core.wording import some
from feddose.federation.private import PRIVATE
from feddose.federation.request import Allowed
from feddose.study.spec.settings import Settings

FORMAT_VERSION = 1
#: The model card, which lies beside a model's files.
CARD = "MODEL_CARD.md"
_WEIGHTS_CHECKSUM = "weights_sha256"

#: The fact that says how far a convex head is from its optimum, as a share of its first gradient.
GRADIENT_LEFT = "head gradient left"
#: With this much left, scores still correlate with the optimum's at over 0.999.
_CONVERGED = 0.05
#: The least rounds of the static methods' heads, whatever ``training.head_rounds`` says.
STATIC_ROUNDS = 40
#: The fact that says how far a number's predictions follow it, within sites where the method
#: allows: their slope on the true values, in inner validation. Under 1, they shrink to the mean.
FOLLOWING = "slope of predicted on true"
#: The fact that a fit's people could not be parted into some to train and some to validate.
UNVALIDATED = "without inner validation"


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
    #: Of a private fit: the noisy mean outcome at each of the guarantee's sites. No score has it.
    site_means: Array | None = None
    #: The controls' and the cases'.
    prototypes: Array | None = None
    #: A PyTorch network's state, by its own names.
    network: Arrays = {}  # noqa: RUF012


class Model(Message):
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
        """Return the model with scores in the outcome's own unit, and no longer the targets'.

        ``gap`` is the scores' rise with a unit of the target, if inner validation measured it.
        """
        scale, weights = self.setup.outcome, self.weights
        if scale == Scale():
            return self
        offset = scale.mean + scale.deviation * weights.offset
        model = self.with_weights(slope=scale.deviation * weights.slope, offset=offset)
        facts = self.facts | ({} if gap is None else {FOLLOWING: gap})
        return model.model_copy(update={"facts": facts})

    def corrected_gaps(self, predicted: Array, truth: Array) -> Array:
        """Return predicted less true, without the part that shrinking to the mean explains.

        It is NaN where the training measured no such part, and for a diagnosis.
        """
        mean, following = self.setup.outcome.mean, self.facts.get(FOLLOWING, math.nan)
        gaps: Array = predicted - mean - following * (truth - mean)
        return gaps

    def trained_at(self, sites: Collection[str]) -> str:
        """Return a sentence on those of ``sites`` that trained it, if any.

        A private model lists all that were asked, and does not know which had anybody to add.
        """
        shared = sorted(set(sites) & set(self.setup.sites))
        verb = "may have been" if self.method == PRIVATE else "was"
        return f"The model {verb} trained at {some(shared)} too." if shared else ""

    def check(self, allowed: Allowed, method: str) -> None:
        """Refuse a model that no honest fit of this method would have sent."""
        self.setup.check(allowed.agreement, allowed.sites)
        require(self.method == method, "model", "method")
        channels, edges = allowed.agreement.feature_shape
        if (linear := self.weights.edge_filter) is not None:
            require(linear.shape[1:] == (edges,) and len(linear) <= channels, "filter")
        if (coefficients := self.weights.coefficients) is not None:
            require(coefficients.ndim == 1, "coefficients")


def convergence_warnings(method: str, *facts: dict[str, float]) -> list[str]:
    """Warn if a method is uncalibrated or far from its optimum, by the ``facts`` of its fits."""
    warnings, left = [], max((each.get(GRADIENT_LEFT, 0) for each in facts), default=0)
    if unvalidated := sum(UNVALIDATED in each for each in facts):
        where = f" in {unvalidated} of its {len(facts)} fits" if facts[1:] else ""
        warnings.append(
            f"Too few people trained {method} to keep some back and calibrate it{where}, so it "
            "predicts nearly the training mean for everybody. Add people: it needs a site with "
            "about 12 who train."
        )
    if left > _CONVERGED:
        past = f" past {STATIC_ROUNDS}" if method.startswith(("static", "combat")) else ""
        warnings.append(
            f"The head of {method} has not converged: {left:.0%} of its first gradient is left, so "
            f"the model may be worse than it could be. Raise training.head_rounds{past}."
        )
    return warnings


@dataclass(frozen=True)
class SavedModel:
    """What a model's folder holds: the model, and the settings and atlas that it needs."""

    agreement: Agreement
    model: Model

    def require_number(self) -> None:
        """Refuse a classifier, for a user who names the study's column of the model's number."""
        if not self.agreement.outcome.is_number:
            raise InputError("This model tells cases from controls. Leave out --outcome.")


def write_model(folder: Path, saved: SavedModel) -> None:
    """Write a model's two files into ``folder``, a staging folder from ``files.new_folder``."""
    model = saved.model
    # In the files, all the weights lie side by side under their names, and the set-up is "frame".
    typed = {name: value for name, value in model.weights if name != "network"}
    flat = model.weights.network | {k: np.asarray(v) for k, v in typed.items() if v is not None}
    fields = {
        "method": model.method,
        "frame": model.setup.model_dump(),
        "weights": flat,
        "history": model.history,
        "facts": model.facts,
    }
    tensors = {
        "/".join(map(str, place)): np.asarray(array, order="C")
        for place, array in arrays_in(fields)
    }
    weights = safetensors.numpy.save(tensors)
    description = {
        "format_version": FORMAT_VERSION,
        "agreement": saved.agreement.model_dump(),
        "model": fields,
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


def _typed_weights(flat: Arrays) -> Weights:
    """Sort a file's weights into the fields of ``Weights``. The rest are the network's."""
    network = dict(flat)
    typed = {name: network.pop(name) for name in Weights.model_fields if name in network}
    scalars = {name: typed[name].item() for name in ("slope", "offset")}
    return Weights(**typed | scalars, network=network)


def read_model(folder: Path) -> SavedModel:
    """Read the folder that ``write_model`` wrote, of this release or an earlier one."""
    json_path, weights_path = folder / "model.json", folder / "weights.safetensors"
    if not json_path.is_file():
        raise InputError(f"{folder} has no model.json. Name a folder that feddose train wrote.")
    with _reading(json_path):
        stored = read_object(json_path, "a model's description")
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{json_path} has format version {stored['format_version']}, and this release "
                f"reads {FORMAT_VERSION}. Upgrade feddose."
            )
        description = current_model_file(stored)
    with _reading(weights_path):
        weights = weights_path.read_bytes()
        if description[_WEIGHTS_CHECKSUM] not in (None, hashlib.sha256(weights).hexdigest()):
            raise ValueError("it fails its checksum")
        tensors = safetensors.numpy.load(weights)
    with _reading(json_path):
        fields = description["model"]
        for name, array in tensors.items():
            part, field = name.split("/", 1)
            fields[{"frame": "setup"}.get(part, part)][field] = array
        model = Model.model_validate(fields | {"weights": _typed_weights(fields["weights"])})
        require_finite(model)
        return SavedModel(Agreement.model_validate(description["agreement"]), model)


def frozen_agreement(trained: Agreement, asked: Settings) -> Agreement:
    """Return the agreement under which a saved model scores another study.

    It has the model's atlas and settings, with the new study's selection and groups, and its name
    and range for the model's number. A privacy guarantee is of the training people, and says
    nothing of those scored here.
    """
    saved = trained.settings
    analysis = saved.analysis.model_copy(update={"only": asked.analysis.only, "adjust_for": ()})
    reporting = asked.reporting.model_copy(update={"permutations": 0, "learning_curve": False})
    outcome = saved.outcome
    if outcome.column and asked.outcome.column:
        outcome = outcome.model_copy(update={"column": asked.outcome.column})
    if outcome.column and asked.outcome.range:
        outcome = outcome.model_copy(update={"range": asked.outcome.range})
    changes = {"analysis": analysis, "reporting": reporting, "outcome": outcome}
    settings = saved.model_copy(update=changes)
    return Agreement(settings=settings, atlas=trained.atlas)
