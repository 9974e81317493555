"""``~`` is the home folder in every path of every call. The study is synthetic."""

import inspect
import pickle
import sys
from pathlib import Path

import pytest

import feddose
from feddose.cli import main
from feddose.consortium import lead, member, rehearsal, service
from feddose.core.errors import StudyWarning
from feddose.core.paths import expanding


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "home", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    yield tmp_path / "home"
    assert not list(Path().iterdir())


def test_only_paths_are_expanded(home):
    def call(one: str | Path, name: str, *, more: list[Path] = (), out: Path | None = None):
        return one, name, more, out

    offered = expanding(call, __name__)
    assert offered("~/a", "~", more=[Path("~/b")]) == (f"{home}/a", "~", [home / "b"], None)
    assert offered("~$old.xlsx", "")[0] == "~$old.xlsx"


@pytest.mark.parametrize("module", [lead, member, rehearsal, service])
def test_every_public_call_with_a_path_expands_it_and_still_pickles(module):
    calls = [
        call
        for name, call in inspect.getmembers(module, inspect.isfunction)
        if name[0] != "_" and "Path" in str(inspect.signature(call).parameters)
    ]
    assert calls
    for call in calls:
        assert call.__code__.co_name == "offered", call
        assert pickle.loads(pickle.dumps(call)) is call


def test_a_study_is_made_used_and_scored_from_home(home, monkeypatch):
    study = feddose.simulate("~/study", sites=1, people_per_site=12, regions=12, volumes=60)
    scans = [f"~/{file.relative_to(home)}" for file in sorted(study.parent.glob("*/*.*"))]
    table = ["participants=~/study/participants.tsv", "training.rounds=1"]
    assert not feddose.check_study("~/study/study.toml", overrides=table).problems
    with pytest.warns(StudyWarning) as caught:
        feddose.train("~/study/study.toml", Path("~/model"), overrides=table, epsilon=50, jobs=1)
    assert caught[-1].filename == __file__
    (scored,) = feddose.predict("~/model", iter(scans[:1]), "~/scores.tsv", tr=2).scores
    assert scored == feddose.load_model("~/model").score(scans[0], tr=2)
    assert scored.participant_id == scans[0]
    assert feddose.DynamicConnectivity(tr=2).fit_transform(scans[:2]).shape[0] == 2
    command = ["feddose", "predict", "~/model", "~/study/study.toml", "--out=~/all.tsv"]
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(SystemExit, match="0"):
        main()
    assert {file.name for file in home.iterdir()} >= {"scores.tsv", "all.tsv", "model"}
