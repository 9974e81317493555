"""``FedDOSEClassifier`` and ``FedDOSERegressor``, which share all but the kind of ``y``."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.summary import Summary
from feddose.core.compute import check_device
from feddose.core.errors import InputError, warn
from feddose.core.wording import quote, some
from feddose.estimators.connectivity import (
    atlas_of_rows,
    connectivity_table,
    feature_names,
    summaries_of_rows,
)
from feddose.estimators.metadata import (
    names_of,
    networks_of,
    numbers_of,
    people_of,
    two_classes,
    with_usable_groups,
)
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
    require_private_forms,
    under_guarantee,
)
from feddose.learning.trained import convergence_warnings
from feddose.study.checks.findings import families, people_findings
from feddose.study.records import Atlas, Participant, UsableScan
from feddose.study.scans.scan import seconds
from feddose.study.spec.settings import Groups, Settings
from feddose.study.spec.study_file import parse_settings

#: The key of a pickled estimator under which a method that is not installed travels.
_USERS_METHOD = "_users_method"


class _Read(NamedTuple):
    """What ``fit`` makes of ``X``."""

    atlas: Atlas
    networks: list[str | None]
    summaries: list[Summary]
    trs: list[float]
    warnings: Sequence[str]
    #: The near-identical scans of one site, which must share an inner fold.
    duplicates: Sequence[tuple[int, int]] = ()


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
    """The parameters, the fit and the scores of both predictors."""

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
        """Return the people with their values of ``y``, and its classes if it has any."""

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
        """Include a method of the user's own, which a worker process has not registered."""
        state = dict(super().__getstate__())
        if self.method in method_names() and not is_installed(self.method):
            state[_USERS_METHOD] = find_method(self.method)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if method := state.pop(_USERS_METHOD, None):
            register_method(method)
        super().__setstate__(state)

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
        """Train on the scans ``X``, as a consortium of their ``sites`` would.

        Without ``sites`` there is one. Scans with equal ``groups`` share an inner fold. A group is
        a person or a family. One that is a whole site is ignored, with a warning.
        """
        check_device(self.device)
        require_trainable(self.method)
        check_budget(self.epsilon, self.delta)
        (method,) = private_forms([self.method], private=self.epsilon is not None)
        settings, given = self._settings(), X if is_matrix(X) else listed(X)
        count = np.shape(X)[0] if is_matrix(X) else len(given)
        people, classes = self._with_truth(people_of(count, sites, age, sex), y)
        ids = [f"{at:09d}" for at in range(count)]
        units = ids if groups is None else names_of(groups, count, "groups")
        if self.epsilon is not None:
            require_private_forms(settings, evaluating=False)
            ids = _one_id_each(units, people)
        if is_matrix(X):
            read = self._read_rows(X, tr, people, settings)
        else:
            read = self._read_scans(given, tr, people, settings)
        case = ""
        if classes is not None:
            case = f" Cases here are those with the label {quote(classes[1])}."
        warn(text + case * ("cases" in text or "controls" in text) for text in read.warnings)
        atlas, units = read.atlas, families(units, read.duplicates)
        scans = [
            UsableScan(replace(person, participant_id=ids[at]), read.trs[at], units[at], summary)
            for at, (person, summary) in enumerate(zip(people, read.summaries, strict=True))
        ]

        agreement = Agreement(settings=settings, atlas=atlas_of(read.networks))
        seed, members = self.random_state, People.from_scans(scans)
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        if groups is not None and self.epsilon is None:
            split, folds = Split(seed=int(seed)), settings.training.inner_folds
            members, warnings = with_usable_groups(members, split, folds, self.minimum_group)
            warn(warnings)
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

    def _read_rows(
        self, X: Any, tr: ArrayLike | None, people: Sequence[Participant], settings: Settings
    ) -> _Read:
        """Read the output of ``DynamicConnectivity``."""
        cosines, timing = settings.connectivity.cosines, Timing.of(self.tr, tr)
        atlas = atlas_of_rows(X, cosines)
        networks = networks_of(self.networks, atlas)
        summaries = summaries_of_rows(X, atlas, cosines)
        trs = [np.nan if pd.isna(t) else seconds(t) for t in per_scan(timing.tr, len(people), "tr")]
        empty = [int((~summary.present_regions).sum()) for summary in summaries]
        warnings = people_findings(people, empty, self.minimum_group, Groups())[1]
        return _Read(atlas, networks, summaries, trs, warnings)

    def _read_scans(
        self,
        scans: list[Any],
        tr: ArrayLike | None,
        people: Sequence[Participant],
        settings: Settings,
    ) -> _Read:
        kinds = self._kinds(Agreement(settings=settings, atlas=Atlas.numbered(0)))
        timing, windows = Timing.of(self.tr, tr), settings.connectivity
        known, private = self.networks is not None, self.epsilon is not None
        atlas = atlas_of_scans(scans, kinds, way_round_known=known, private=private)
        networks = networks_of(self.networks, atlas)
        summaries, trs, findings = summarise_scans(
            scans, atlas, timing, windows, self.n_jobs, people, self.minimum_group, kinds
        )
        duplicates = findings.duplicates_within_sites
        return _Read(atlas, networks, summaries, trs, findings.warnings, duplicates)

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
        """Return the coefficients of the raw features, and the intercept."""
        check_is_fitted(self)
        setup, weights = self._model.setup, self._model.weights
        if weights.edge_filter is None:
            raise AttributeError(f"A {self._model.method} model is not linear, so it has no coef_.")
        coefficients, used = np.zeros(setup.mean.shape), len(weights.edge_filter)
        coefficients[:used] = weights.edge_filter * setup.scale[:used, None] * weights.slope
        coefficients[:, setup.unseen_edges] = 0
        flat = coefficients.ravel()
        return flat, float(weights.offset - flat @ setup.mean.ravel())

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Name the columns of ``coef_``, as ``DynamicConnectivity`` does."""
        check_is_fitted(self)
        return feature_names(self._atlas, self._agreement.settings.connectivity.cosines)


class FedDOSEClassifier(ClassifierMixin, FedDOSEEstimator):  # type: ignore[misc]
    """Train across sites, in simulation, on a list of scans.

    It takes the scans that ``DynamicConnectivity`` does, or that transformer's output with the
    same ``cosines``. With the setting ``scans.kind``, or ``model.dynamic`` false, it also takes
    connectivity matrices, which need no TR. ``fit`` warns of what ``feddose check`` would.
    Prediction needs the scans alone.

    ``fit`` takes each scan's ``sites``, ``age``, ``sex``, ``tr`` and ``groups``, as a list, array,
    ``Series`` or single column. They are taken in order and not by index. A missing value is an
    error, except in ``age`` and ``sex``.

    Parameters
    ----------
    tr, window, step, shrinkage, cosines, n_jobs
        As for ``DynamicConnectivity``.
    networks : sequence or mapping of str
        Each region's network, in order or by label, or ``None`` for a region without one.
        By default, modules are found in the training people's mean connectivity.
    method : str
        Any method of ``feddose train``.
    epsilon, delta : float or None
        With ``epsilon``, each fit is differentially private for a person, whose scans are those
        with equal ``groups``. No ``random_state`` repeats it, and every fit spends it again.
    settings : dict
        Further settings by their study-file keys, such as ``{"training.rounds": 8}``.
    minimum_group : int
        A site with fewer scans takes no part in training.
    device : str
        Where to train: ``cpu``, ``cuda`` or ``cuda:N``.
    random_state : int, RandomState or None
        The seed of the inner folds and of training.

    Attributes
    ----------
    classes_ : the two labels, sorted
    n_regions_ : int
    coef_ : 1 x features
    intercept_ : 1
        For a scan without empty regions, the log odds are its row of ``DynamicConnectivity``
        times ``coef_``, plus ``intercept_``. The neural baselines have neither.
    """

    __metadata_request__decision_function: ClassVar[dict[str, bool]] = {"tr": True}
    __metadata_request__predict_proba: ClassVar[dict[str, bool]] = {"tr": True}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _with_truth(
        self, people: Sequence[Participant], y: Any
    ) -> tuple[list[Participant], NDArray[Any]]:
        classes, labels = two_classes(y, len(people))
        rows = zip(people, labels.tolist(), strict=True)
        return [replace(row, label=label) for row, label in rows], classes

    @property
    def coef_(self) -> NDArray[np.float64]:
        return self._line()[0][None]

    @property
    def intercept_(self) -> NDArray[np.float64]:
        return np.array([self._line()[1]])

    def decision_function(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        """Return the log odds of ``classes_[1]``."""
        return self._scores(X, tr)

    def predict_proba(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        return np.asarray(expit(np.outer(self.decision_function(X, tr), [-1, 1])))

    def predict(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        positive = self.decision_function(X, tr) > 0
        return np.asarray(self.classes_[positive.astype(int)])

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        tr: ArrayLike | None = None,
    ) -> float:
        """Return the accuracy."""
        predicted = self.predict(X, tr)
        truth = per_scan(y, len(predicted), "y")
        if unknown := [
            label
            for label in dict.fromkeys(truth)
            if pd.isna(label) or label not in self.classes_.tolist()
        ]:
            raise InputError(f"y holds {some(unknown)}, but the classes are {some(self.classes_)}.")
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))


class FedDOSERegressor(RegressorMixin, FedDOSEEstimator):  # type: ignore[misc]
    """Predict a number, such as age, across sites in simulation.

    It takes the parameters and the scans that ``FedDOSEClassifier`` does. With ``epsilon``, give
    public bounds of ``y`` as ``settings={"outcome.range": (5, 65)}``.

    Attributes
    ----------
    n_regions_ : int
    coef_ : features
    intercept_ : float
        For a scan without empty regions, the prediction is its row of ``DynamicConnectivity``
        times ``coef_``, plus ``intercept_``. The neural baselines have neither.
    """

    _outcome_column = "y"

    def _with_truth(self, people: Sequence[Participant], y: Any) -> tuple[list[Participant], None]:
        values = numbers_of(y, len(people))
        pairs = [(row.age, value) for row, value in zip(people, values, strict=True) if row.age]
        # An age that is also the outcome must not be a phenotype.
        is_age = pairs and all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs)
        column = "age" if is_age else "y"
        rows = zip(people, values, strict=True)
        return [replace(row, outcome=value, outcome_column=column) for row, value in rows], None

    @property
    def coef_(self) -> NDArray[np.float64]:
        return self._line()[0]

    @property
    def intercept_(self) -> float:
        return self._line()[1]

    def predict(self, X: Any, tr: ArrayLike | None = None) -> NDArray[Any]:
        """Return a prediction in the unit of ``y``, from the scans alone."""
        return self._scores(X, tr)

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        tr: ArrayLike | None = None,
    ) -> float:
        """Return R squared."""
        predicted = self.predict(X, tr)
        truth = numbers_of(y, len(predicted))
        return float(r2_score(truth, predicted, sample_weight=sample_weight))
