"""What an exact and a private validation share: the finished model, and how a site scores with it.

The model stays with the lead until the run, and the plan holds its digest.
"""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddose.analyses.scoring import (
    require_listed_groups,
    write_predictions,
)
from feddose.analyses.task import Home, Mandate, Needs, Resolved, Task
from feddose.analyses.validate.options import ValidateOptions
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.message import arrays_in, require
from feddose.federation.request import Allowed, Done, Request
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method, scorer_of
from feddose.learning.method import Account, Inputs, finite
from feddose.learning.scoring.results import (
    CONFOUNDS,
    Results,
)
from feddose.learning.trained import FOLLOWING, Model, frozen_agreement, read_model
from feddose.study.spec.settings import Settings

#: In place of a fold's name, in the table of predictions.
FOLD = "all"


def model_digest(model: Model) -> str:
    """Hash all that a model holds, however it was stored or sent."""
    digest = hashlib.sha256()
    # Plans hold digests in which the set-up is named "frame".
    arrays = arrays_in({"frame": model.setup, "weights": model.weights})
    for place, array in sorted(arrays, key=lambda item: repr(item[0])):
        digest.update(repr((place, array.shape)).encode() + array.astype("<f8").tobytes())
    setup, weights = model.setup, model.weights
    digest.update(repr((model.method, setup.modules, weights.slope, weights.offset)).encode())
    if setup.outcome != Scale():
        digest.update(repr((setup.outcome, model.facts.get(FOLLOWING))).encode())
    return digest.hexdigest()


class ScoreFrozen(Request[Done]):
    """The site keeps the logits of all its people. It checks the model against its plan's."""

    reply_type = Done
    tells = "nothing: the scores stay here"
    summed = False
    model: Model

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(replace(allowed, sites=self.model.setup.sites), self.at.method)

    def answer(self, site: SiteData, memory: Memory) -> Done:
        method = scorer_of(self.at.method, site.agreement)
        logits = finite(method.logits(self.model, site.people, site.device))
        gaps = self.model.corrected_gaps(logits, site.people.truth)
        memory.keep({"logit": logits, "corrected_gap": gaps})
        return Done()


def account_of(model: Model, agreement: Agreement) -> Account:
    """Say what the scoring read. The model's card has its training."""
    if model.method == CONFOUNDS:
        return find_method(CONFOUNDS)(agreement).account(Inputs.of(model))
    windows, linear = scorer_of(model.method, agreement).reads_windows, model.weights.edge_filter
    whole_scan = agreement.settings.model.whole_scan if linear is None else linear[0].any()
    return Account(whole_scan=bool(whole_scan) or not windows, windows=windows)


def overlap_warnings(model: Model, sites: Collection[str]) -> list[str]:
    if not (overlap := model.trained_at(sites)):
        return []
    return [
        f"{overlap} A model keeps no list of people, so make sure that none of these trained it: "
        "their scores would be far too good."
    ]


class ModelToValidate(ValidateOptions):
    """The options, with what a site must know of a model that it gets only when asked to score."""

    method: str
    digest: str


class FrozenTask(Task[ModelToValidate, Results]):
    name = "validate"

    @classmethod
    def resolve(cls, options: ValidateOptions, asked: Settings) -> Resolved[ModelToValidate]:
        saved = read_model(folder := Path(options.model).resolve())
        digest = model_digest(saved.model)
        resolved = ModelToValidate(model=folder, method=saved.model.method, digest=digest)
        return Resolved(resolved, frozen_agreement(saved.agreement, asked), {"model": digest})

    def check(self) -> None:
        """Nothing is trained, so a pooled control's model will do in a consortium too."""
        if self.scope.planned:
            find_method(self.options.method)
            require_listed_groups(self.settings)
        if len(self.scope.planned) > 1:
            raise InputError("validate takes its settings from its model. Give it its own plan.")

    def needs(self) -> Needs:
        return Needs(windows=scorer_of(self.options.method, self.agreement).reads_windows)

    @property
    def _split(self) -> Split:
        """Hold out everybody."""
        return Split(seed=self.scope.seed, held_out_sites=tuple(sorted(self.scope.sites)))

    def _mandate(self, **fields: Any) -> Mandate:
        return Mandate(
            purpose="measure how well a finished model scores these people",
            also_check=self._require_approved_model,
            methods=(self.options.method,),
            fits=0,
            details={"Model to validate": self.options.digest},
            **fields,
        )

    def _require_approved_model(self, request: Request[Any]) -> None:
        if isinstance(request, ScoreFrozen):
            require(model_digest(request.model) == self.options.digest, "model", "method")

    def _model(self) -> Model:
        model = read_model(folder := self.scope.path_of(self.options.model)).model
        if model_digest(model) != self.options.digest:
            raise InputError(
                f"{folder} is no longer the model that the sites approved. Put that "
                "one back, or propose a new plan."
            )
        return model

    def _write_predictions(self, folder: Path, result: Results, home: Home | None) -> None:
        if home:
            write_predictions(folder, result, home, [self.options.method], [(FOLD, self._split)])
