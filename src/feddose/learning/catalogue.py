"""Every method by name: finding one, training it on everybody, and scoring with its model."""

import difflib
from importlib import import_module
from importlib.metadata import entry_points

import numpy as np

from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.progress import Progress, silent
from feddose.federation.coordinator import Coordinator, Federation
from feddose.federation.private import PRIVATE
from feddose.learning.method import METHODS, Method, register_method
from feddose.learning.trained import Model

#: A package offers a method as an entry point of this group, under the method's name.
PLUGINS = "feddose.methods"
#: Imported when a method is first asked for, since they bring PyTorch.
_OURS = "feddose.learning.methods"


def method_names() -> list[str]:
    """Name every method but the default's private form, which is chosen by giving epsilon."""
    import_module(_OURS)
    names = dict.fromkeys([*METHODS, *(each.name for each in entry_points(group=PLUGINS))])
    return [name for name in names if name != PRIVATE]


def is_installed(name: str) -> bool:
    """Say whether another process of this environment would find the method too."""
    ours = find_method(name).__module__.startswith(f"{_OURS}.")
    return ours or bool(entry_points(group=PLUGINS, name=name))


def _load_plugin(name: str) -> None:
    for plugin in entry_points(group=PLUGINS, name=name):
        method = plugin.load()
        if not (isinstance(method, type) and issubclass(method, Method) and method.name == name):
            raise InputError(
                f"The entry point {name} = {plugin.value} must name a subclass of feddose.FedAvg "
                f"whose name is {name!r}."
            )
        register_method(method)


def find_method(name: str) -> type[Method]:
    """Return a method by a user's name for it. A plug-in's code is imported only now."""
    import_module(_OURS)
    if name not in METHODS:
        _load_plugin(name)
    if name not in METHODS:
        names = method_names()
        close = difflib.get_close_matches(name.lower(), names, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(
            f"The method {name!r} is unknown.{hint} Choose from: {', '.join(names)}. Another "
            f"process finds a method of your own only if it is installed, as an entry point of "
            f"{PLUGINS}."
        )
    return METHODS[name]


def require_trainable(method: str) -> None:
    if not find_method(method).has_global_model:
        raise InputError(
            f"{method} has no model for the whole study. Use it with feddose evaluate, or train "
            "on a study of one site."
        )


def train_on_everyone(
    federation: Federation, method: str, seed: int, progress: Progress = silent
) -> tuple[Model, Coordinator]:
    """Return a model, and its fit's coordinator, through which the sites' state is reached."""
    require_trainable(method)
    chosen = find_method(method)(federation.agreement)
    coordinator = federation.coordinator(method, Split(seed=seed))
    rounds = chosen.expected_rounds(len(federation.sites))
    with federation.reporting(progress, f"Training {method}", rounds):
        return chosen.fit(coordinator), coordinator


#: The methods that score by ``filter_scores``, with their ``channels``.
LINEAR = {
    **dict.fromkeys(("feddose", "feddose-paper", "centralised"), None),
    **dict.fromkeys((PRIVATE, "static-federated", "static-pooled"), 1),
}


def filter_scores(model: Model, people: People) -> Array:
    """Score people by a model that is linear in the channels, from its ``edge_filter``."""
    weights = model.edge_filter
    scores = np.empty(len(people))
    for rows, values in people.stream(model.setup, len(weights)):
        # In single precision, some libraries round a row by where it lies in the chunk.
        scores[rows] = np.einsum("bce,ce->b", values, weights, dtype=np.float64)
    return scores


class _Finished(Method):
    """Stands for any of the ``LINEAR`` methods in scoring, so that PyTorch is not imported."""

    adjusts = True

    def fit(self, coordinator: Coordinator) -> Model:
        raise TypeError("This stands for a method only in scoring.")

    def scores(self, model: Model, people: People, device: str) -> Array:
        return filter_scores(model, people)


def scorer_of(method: str, agreement: Agreement) -> Method:
    """Return the method, as far as scoring with one of its models goes."""
    if method not in LINEAR:
        return find_method(method)(agreement)
    scorer = _Finished(agreement)
    scorer.channels = LINEAR[method]
    return scorer
