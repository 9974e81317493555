"""The names that the manual has shown, which users' programs rely on. The study is synthetic.

``promises.json`` lists them. Add to it freely, but take nothing out without an upgrade step.
"""

import inspect
import json
import re
from pathlib import Path

import pytest
import typer

import feddose
from feddose.cli import make_app
from feddose.consortium import lead, member, rehearsal, service

PROMISES = Path(__file__).with_name("promises.json")


def flags(group=None, prefix=""):
    found = {}
    for name, command in (group or typer.main.get_command(make_app())).commands.items():
        if hasattr(command, "commands"):
            found |= flags(command, f"{name} ")
        else:
            names = (flag for each in command.params for flag in each.opts + each.secondary_opts)
            found[prefix + name] = [flag for flag in names if flag.startswith("--")]
    return found


def keywords():
    """Each documented call's parameters. Those that may be positional carry their position."""
    manual = (Path(__file__).parents[1] / "docs" / "reference" / "python.md").read_text("utf-8")
    modules = {"feddose": feddose, "lead": lead, "member": member}
    modules |= {"rehearsal": rehearsal, "service": service}
    found = {}
    for module, name in re.findall(r"^### (\w+)\.(\w+)$", manual, re.M):
        if not name.endswith("Error"):
            parameters = inspect.signature(getattr(modules[module], name)).parameters.values()
            found[f"{module}.{name}"] = [
                f"{at}:{each.name}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
                for at, each in enumerate(parameters)
            ]
    return found


def outputs(folder):
    """Each file that the analyses write, with a table's columns or a JSON file's keys."""
    scenario = {"sites": 3, "people_per_site": 30, "regions": 24, "volumes": 120, "effect": 0.5}
    study, out = feddose.simulate(folder / "study", **scenario), folder / "out"
    quick = {"overrides": ["training.rounds=1"], "jobs": 1}
    feddose.evaluate(study, out / "evaluate", folds=2, **quick)
    model = feddose.train(study, out / "train", exact=True, **quick)
    feddose.validate(model, study, out / "validate")
    feddose.predict(model, study, out / "predict.tsv", shares=out / "shares.tsv")
    feddose.explain(study, out / "explain", permutations=50, **quick)
    both = {"formula": "diagnosis + age", "test": "diagnosis + age"}
    feddose.associate(study, out / "associate", permutations=50, **both)
    feddose.export(study, out / "export", harmonise=True, exact=True)
    feddose.states(study, out / "states", states=2, permutations=50)
    found = {}
    for path in out.rglob("*.*"):
        name = path.relative_to(out).as_posix()
        if path.suffix == ".tsv":
            found[name] = path.read_text("utf-8").partition("\n")[0].split("\t")[:30]
        elif path.suffix != ".svg":
            found[name] = list(json.loads(path.read_bytes())) if path.suffix == ".json" else []
    return found


def requests():
    """The names that approvals and audit logs hold. A class that is renamed keeps its own."""
    page = (Path(__file__).parents[1] / "docs" / "reference" / "requests.md").read_text("utf-8")
    return {name: [] for name in re.findall(r"^\| `([\w…]+)`", page, re.M)}


def missing(promised, found):
    return [
        (name, each)
        for name, names in json.loads(PROMISES.read_text("utf-8"))[promised].items()
        for each in [None, *names]
        if name not in found or (each and each not in found[name])
    ]


def test_every_command_keeps_its_flags():
    assert missing("flags", flags()) == []


def test_every_call_keeps_its_parameters():
    assert missing("keywords", keywords()) == []


def test_every_request_keeps_its_name_on_the_wire():
    assert missing("requests", requests()) == []


@pytest.mark.long
def test_every_analysis_keeps_its_files_and_columns(tmp_path):
    assert missing("files", outputs(tmp_path)) == []
