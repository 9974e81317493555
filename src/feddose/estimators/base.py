"""What ``FedDOSEClassifier`` and ``FedDOSERegressor`` share: all but the kind of ``y``."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.questions import require_private_forms
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.summary import Summary
from feddose.core.compute import check_device
from feddose.core.errors import InputError, warn
from feddose.core.wording import quote
from feddose.estimators.connectivity import connectivity_table
from feddose.estimators.features import atlas_of_rows, feature_names, summaries_of_rows
from feddose.estimators.groups import fit_for_inner_folds
from feddose.estimators.people import names_of, networks_of, people_of
from feddose.estimators.scans import (
    Kinds,
    Timing,
    atlas_of_scans,
    distinct_trs,
    is_matrix,
    listed,
    nobody,
    per_scan,
    summarise_scans,
    threads,
)
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import (
    find_method,
    is_installed,
    method_names,
    require_trainable,
    train_on_everyone,
)
from feddose.learning.method import register_method
from feddose.learning.private.budget import (
    check_budget,
    cohort_warnings,
    private_forms,
    under_guarantee,
)
from feddose.learning.trained import convergence_warnings
from feddose.study.checks.findings import families, people_findings
from feddose.study.load import parse_settings
from feddose.study.records import Atlas, Participant, UsableScan
from feddose.study.scans.scan import seconds
from feddose.study.spec.settings import Groups, Settings

_OWN_METHOD = "_own_method"


def _one_id_each(groups: Sequence[str], people: Sequence[Participant]) -> list[str]:
    """A group's scans become one person's runs, so that the guarantee covers them together."""
    first: dict[str, Participant] = {}
    for group, person in zip(groups, people, strict=True):
        known = first.setdefault(group, person)
        if (known.site, known.label) != (person.site, person.label):
            raise InputError(
                f"The group {group!r} has two sites or two classes. With epsilon, a group is one "
                "person: give each their own."
            )
    return list(groups)


class FedDOSEEstimator(BaseEstimator):  # type: ignore[misc]
    #: What the settings call a number to predict.
    _outcome_column: ClassVar[str | None] = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = dict.fromkeys(
        ("sites", "groups", "age", "sex", "tr"), True
    )
    __metadata_request__predict: ClassVar[dict[str, bool]] = {"tr": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"tr": True}

    def __init__(
        self,
        *,
        tr: float | None = None,
        window: float = 60.0,
        step: float = 10.0,
        shrinkage: float = 0.1,
        cosines: int = 3,
        networks: Sequence[str | None] | Mapping[Any, str | None] | None = None,
        method: str = "feddose",
        epsilon: float | None = None,
        delta: float | None = None,
        settings: Mapping[str, Any] | None = None,
        minimum_group: int = 5,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.tr = tr
        self.window = window
        self.step = step
        self.shrinkage = shrinkage
        self.cosines = cosines
        self.networks = networks
        self.method = method
        self.epsilon = epsilon
        self.delta = delta
        self.settings = settings
        self.minimum_group = minimum_group
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _with_truth(
        self, people: Sequence[Participant], y: Any
    ) -> tuple[list[Participant], NDArray[Any] | None]:
        """The people with their values of ``y``, and its classes if it has any."""

    def _settings(self) -> Settings:
        tables = {"connectivity": connectivity_table(self)}
        for key, value in (self.settings or {}).items():
            table, _, name = key.partition(".")
            tables.setdefault(table, {})[name] = np.asarray(value).tolist()
        if tables.get("scans", {}).keys() == {"kind"} and tables.pop("scans")["kind"] != "series":
            tables.setdefault("model", {}).setdefault("dynamic", False)
        if "analysis" in tables:
            raise InputError("The analysis settings name a study's columns. Use feddose.train.")
        if "column" in tables.setdefault("outcome", {}):
            raise InputError("The outcome is y. Leave outcome.column out of the settings.")
        tables["outcome"]["column"] = self._outcome_column
        return parse_settings(tables, source=type(self).__name__)

    def _kinds(self, agreement: Agreement) -> Kinds:
        windows = find_method(self.method)(agreement).reads_windows
        return Kinds((self.settings or {}).get("scans.kind"), windows)

    def __getstate__(self) -> dict[str, Any]:
        """With a method of the user's own, which a worker process has not registered."""
        state = dict(super().__getstate__())
        if self.method in method_names() and not is_installed(self.method):
            state[_OWN_METHOD] = find_method(self.method)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if method := state.pop(_OWN_METHOD, None):
            register_method(method)
        super().__setstate__({"epsilon": None, "delta": None} | state)

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sites: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        age: ArrayLike | None = None,
        sex: ArrayLike | None = None,
        tr: ArrayLike | None = None,
    ) -> Self:
        """Without ``sites`` there is one. Scans with equal ``groups`` share an inner fold.

        A group is a person or a family. One that is a whole site is ignored, with a warning.
        """
        check_device(self.device)
        require_trainable(self.method)
        check_budget(self.epsilon, self.delta)
        (method,) = private_forms([self.method], private=self.epsilon is not None)
        settings, given = self._settings(), X if is_matrix(X) else listed(X)
        count = np.shape(X)[0] if is_matrix(X) else len(given)
        people, classes = self._with_truth(people_of(count, sites, age, sex), y)
        ids = [f"{at:09d}" for at in range(count)]
        kin = ids if groups is None else names_of(groups, count, "groups")
        if self.epsilon is not None:
            require_private_forms(settings, evaluating=False)
            ids = _one_id_each(kin, people)
        timing, windows = Timing.of(self.tr, tr), settings.connectivity
        if is_matrix(X):
            atlas = atlas_of_rows(X, windows.cosines)
            networks = networks_of(self.networks, atlas)
            summaries = summaries_of_rows(X, atlas, windows.cosines)
            trs = [np.nan if pd.isna(t) else seconds(t) for t in per_scan(timing.tr, count, "tr")]
            empty = [int((~summary.present_regions).sum()) for summary in summaries]
            doubts = people_findings(people, empty, self.minimum_group, Groups())[1]
        else:
            kinds = self._kinds(Agreement(settings=settings, atlas=Atlas.numbered(0)))
            atlas = atlas_of_scans(
                given,
                kinds,
                way_round_known=self.networks is not None,
                private=self.epsilon is not None,
            )
            networks = networks_of(self.networks, atlas)
            read = summarise_scans(
                given, atlas, timing, windows, self.n_jobs, people, self.minimum_group, kinds
            )
            summaries, trs = read.summaries, read.trs
            kin = families(kin, read.findings.duplicates_within_sites)
            doubts = read.findings.warnings
        case = (
            "" if classes is None else f" Cases here are those with the label {quote(classes[1])}."
        )
        warn(text + case * ("cases" in text or "controls" in text) for text in doubts)
        scans = [
            UsableScan(replace(person, participant_id=ids[at]), trs[at], kin[at], summaries[at])
            for at, person in enumerate(people)
        ]

        agreement = Agreement(settings=settings, atlas=atlas_of(networks))
        seed, members = self.random_state, People.from_scans(scans)
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        if groups is not None and self.epsilon is None:
            split, folds = Split(seed=int(seed)), settings.training.inner_folds
            members, doubts = fit_for_inner_folds(members, split, folds, self.minimum_group)
            warn(doubts)
        cohort = Cohort(agreement, members, self.minimum_group, self.device)
        if classes is None:
            cohort.require_learnable()
        cohort = under_guarantee(cohort, self.epsilon, self.delta)
        warn(cohort_warnings(cohort))
        with simulate_consortium(cohort, threads(self.n_jobs)) as simulation:
            self._model, _ = train_on_everyone(simulation.federation, method, int(seed))
        warn(convergence_warnings(self.method, self._model.facts))
        self._agreement, self._atlas, self._fitted_trs = cohort.agreement, atlas, distinct_trs(tr)
        if self.epsilon is not None and tr is not None:
            # One person's TR would show in the set, so only the fact that fit had some is kept.
            self._fitted_trs = distinct_trs(self.tr) or [np.nan]
        if classes is not None:
            self.classes_ = classes
        self.n_regions_ = len(atlas.regions)
        self.n_features_in_ = np.shape(X)[1] if is_matrix(X) else self.n_regions_
        return self

    def _summaries(self, X: Any, tr: ArrayLike | None) -> list[Summary]:
        windows = self._agreement.settings.connectivity
        if is_matrix(X):
            return summaries_of_rows(X, self._atlas, windows.cosines)
        scans, timing = listed(X), Timing.of(self.tr, tr, self._fitted_trs)
        people, kinds = nobody(len(scans)), self._kinds(self._agreement)
        read = summarise_scans(scans, self._atlas, timing, windows, self.n_jobs, people, 0, kinds)
        warn(read.findings.warnings)
        return read.summaries

    def _scores(self, X: Any, tr: ArrayLike | None) -> NDArray[Any]:
        check_is_fitted(self)
        summaries = self._summaries(X, tr)
        people = People.from_scans(
            UsableScan(Participant(f"{at:09d}", "", None), np.nan, "", summary)
            for at, summary in enumerate(summaries)
        )
        return find_method(self._model.method)(self._agreement).logits(self._model, people)

    def _line(self) -> tuple[NDArray[np.float64], float]:
        """The coefficients and the intercept."""
        check_is_fitted(self)
        setup, weights = self._model.setup, self._model.weights
        if weights.edge_filter is None:
            raise AttributeError(f"A {self._model.method} model is not linear, so it has no coef_.")
        coefficients, used = np.zeros(setup.mean.shape), len(weights.edge_filter)
        coefficients[:used] = weights.edge_filter * setup.scale[:used, None] * weights.slope
        coefficients[:, setup.unseen_edges] = 0
        return coefficients.ravel(), float(
            weights.offset - coefficients.ravel() @ setup.mean.ravel()
        )

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """The names of ``coef_``'s columns, as ``DynamicConnectivity`` gives them."""
        check_is_fitted(self)
        return feature_names(self._atlas, self._agreement.settings.connectivity.cosines)
