"""What the contracts on imports in ``pyproject.toml`` cannot say themselves."""

import pkgutil
import tomllib
from pathlib import Path

import feddose.analyses


def test_the_contract_between_analyses_names_every_one():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    contracts = settings["tool"]["importlinter"]["contracts"]
    (named,) = (each["modules"] for each in contracts if each["type"] == "independence")
    modules = pkgutil.iter_modules(feddose.analyses.__path__, "feddose.analyses.")
    assert set(named) == {each.name for each in modules if each.ispkg}
