"""What keeps the models and unfinished evaluations of earlier releases usable."""

from collections.abc import Mapping, Sequence
from typing import Any

#: The fields that came after release 0.1.0, with their defaults. A hash leaves each out while it
#: is at its default, so that it keeps the value that earlier releases stored.
_LATER_AGREEMENT_FIELDS: dict[str, object] = {
    "guarantee": None,
    "settings.paper.local_epochs": 1,
    "settings.paper.learning_rate": 1.0,
    "settings.baselines.local_epochs": None,
    "settings.reporting.subgroups": [],
    "settings.reporting.permutations": 0,
    "settings.reporting.learning_curve": False,
    "settings.analysis": {"only": [], "adjust_for": []},
    "settings.outcome": {"column": None, "range": None},
}
_LATER_ADDRESS_FIELDS: dict[str, object] = {"split.blind": False, "split.quarters": 4, "dropped": 0}
_MODEL_KEYS = {"format_version", "agreement", "model"}


def _without_defaults(fields: Mapping[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    """Leave out each field that is at its default. A nested field's name is dotted."""
    remaining = {}
    for name, value in fields.items():
        if name in defaults and value == defaults[name]:
            continue
        prefix = f"{name}."
        nested = {k.removeprefix(prefix): v for k, v in defaults.items() if k.startswith(prefix)}
        remaining[name] = _without_defaults(value, nested) if nested else value
    return remaining


def agreement_as_hashed(agreement: Mapping[str, Any]) -> dict[str, Any]:
    """Return an agreement's JSON in the form that a checkpoint's fingerprint is taken of."""
    return _without_defaults(agreement, _LATER_AGREEMENT_FIELDS)


def address_as_hashed(address: Mapping[str, Any]) -> dict[str, Any]:
    """Return an address's JSON in the form that a checkpoint's file is named after."""
    return _without_defaults(address, _LATER_ADDRESS_FIELDS)


def current_model_file(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a ``model.json``, whose own checksum is gone, with today's keys.

    Release 0.1.0 wrote no checksum of the weights, which is then ``None``. Any other key is a
    checksum's, damaged, and raises ``KeyError``. Every file calls the set-up ``frame``.
    """
    if stored.keys() - {"weights_sha256"} != _MODEL_KEYS:
        raise KeyError("sha256")
    model = dict(stored["model"])
    model["setup"] = model.pop("frame")
    return {"weights_sha256": None, **stored, "model": model}


def site_intercepts(sites: Sequence[str], coefficients: Sequence[float]) -> dict[str, float]:
    """Return the sites' intercepts in a ``confounds`` model, which only release 0.1.0 stored.

    They follow the coefficients of the constant, age, sex and head motion.
    """
    return dict(zip(sites, coefficients[4:], strict=False))
