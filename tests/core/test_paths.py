"""``~`` is the home folder in every path of every call. The study is synthetic."""

import sys
from pathlib import Path

import pytest

import feddose
from feddose.cli import main
from feddose.core.errors import StudyWarning
from feddose.core.paths import user_path


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "home", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    yield tmp_path / "home"
    assert not list(Path().iterdir())


def test_only_a_home_folder_is_expanded(home):
    assert user_path("~/a") == user_path(Path("~/a")) == home / "a"
    assert user_path("~$old.xlsx") == Path("~$old.xlsx")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["feddose", "consortium", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="a consortium needs Linux")
def test_a_consortium_is_founded_joined_and_left_from_home(home, command, monkeypatch):
    pytest.importorskip("nvflare")
    from feddose.consortium import lead, service
    from feddose.consortium.lead import following
    from feddose.consortium.site import checkup

    def no_server(*_):
        raise feddose.FederationError("No server.")

    for module in lead, following:
        monkeypatch.setattr(module, "open_console", no_server)
    monkeypatch.setattr(checkup, "knock", lambda folder: 0.0)
    monkeypatch.setattr(service, "knock", no_server)
    feddose.simulate("~/study", sites=1, people_per_site=12, regions=12, volumes=60)
    text = "regions = 12\n[tasks.train]\nmethod = 'confounds'\n[privacy]\nexact = true"
    (home / "lead.toml").write_text(text)
    fingerprint = command("create ~/hub --host 127.0.0.1")[1].split()[1]
    for line, said in {
        "request ~/site ~/study/study.toml": "request.json",
        "admit ~/hub ~/site/request.json --out=~/admission.json": "send it",
        f"join ~/site ~/admission.json --fingerprint {fingerprint}": "Joined",
        "propose ~/hub ~/lead.toml --out=~/plan.json": "Hash",
        "preview ~/site ~/plan.json --out=~/page.html": f"approve {home}/site {home}/plan.json",
        "approve ~/site ~/plan.json --exact": "Approved",
        "check ~/site": "Records: ok",
        "status ~/site": "approved",
        "status ~/hub": "does not answer",
        "start ~/site": "No server",
        "run ~/hub ~/plan.json train --out=~/model --results=~/lead.toml": f"{home}/lead.toml",
        "run ~/hub ~/plan.json train --out=~/study": "already exists",
        "resume ~/hub": f"{home}/hub has no unfinished run",
        "rehearse ~/study/study.toml --exact --out=~/study": "already exists",
        "rehearse ~/study/study.toml --exact --out=~/new --transcript=~/hub": "already exists",
        "verify-log ~/site": "whole",
        "new-log ~/site --by Officer": "is whole",
        "new-ledger ~/site --spent 1 --by Officer": "is not lost",
        "new-company ~/site ~/plan.json --by Officer": "is not lost",
        "withdraw ~/site": "Withdrawn",
        "renew ~/site": "request.json",
        "renew ~/hub": "Renewed",
        "revoke ~/hub site01": "shut out",
    }.items():
        assert said in command(line)[1], line
    assert {"admission.json", "plan.json", "page.html"} <= {path.name for path in home.iterdir()}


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
