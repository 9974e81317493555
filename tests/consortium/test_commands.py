"""What the commands print, and the mistakes that they name."""

import sys

import pytest

from feddose.cli import main
from feddose.cli.consortium import common

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a consortium needs Linux")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["feddose", "consortium", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_without_the_extra_a_command_says_how_to_install_it(command, monkeypatch, tmp_path):
    monkeypatch.setattr(common, "find_spec", lambda name: None)
    status, output = command("status", tmp_path)
    assert status == 2
    assert "pip install '.[consortium]'" in output


def test_a_data_officer_previews_approves_verifies_and_withdraws(command, direct):
    pytest.importorskip("nvflare")
    plan = direct.propose("[tasks.evaluate]\nrepeats = 2", approvers=[])
    folder = direct.sites["site01"]
    status, output = command("preview", folder.root, direct.plan_file)
    assert status == 0
    assert all(text in output for text in (plan.digest, "channels [4 x 78]", "5 folds, 2 repeats"))
    assert f"the code {plan.code}" in output and "--exact --code CODE" in output
    approving = "approve", folder.root, direct.plan_file, "--code", plan.code
    status, output = command(*approving)
    assert status == 2 and "could rebuild" in output
    assert plan.digest not in folder.policy.read_text()
    assert command(*approving, "--exact", "--keep-own-results", "--most-epsilon", "20")[0] == 0
    assert "most_epsilon = 20" in folder.policy.read_text()
    assert plan.digest in folder.policy.read_text()
    assert command("withdraw", folder.root, "abc")[0] == 2
    assert command("withdraw", folder.root) == (0, f"Withdrawn: {plan.digest}\n")
    assert "2 entries" in command("verify-log", folder.root)[1]
    folder.audit_log.write_text(folder.audit_log.read_text().replace("approved", "declined"))
    assert command("verify-log", folder.root)[0] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("create {new} --host https://hub:8002", "without a scheme or port"),
        ("create {new} --host hub --port 0", "from 1 to 65535"),
        ("create {site} --host hub", "already exists"),
        ("request {new} {study}", "Name one with --site"),
        ("join {site} {study} --fingerprint x", "not an admission"),
        ("start {site}", "has not joined yet"),
        ("start {new}", "neither a lead's folder nor a site's"),
        ("status {new}", "not a lead's folder"),
        ("preview {site}", "0 plans in"),
        ("approve {site} 0123abcd", "This site has: none"),
        ("approve {site} {study}", "not a plan"),
        ("verify-log {new}", "not a site's folder"),
        (
            "rehearse {study} --exact --out {new} --method centralised",
            "everyone's data in one place",
        ),
    ],
)
def test_a_mistake_exits_2_with_its_cure_and_leaves_nothing(command, direct, words, message):
    pytest.importorskip("nvflare")
    paths = {"new": direct.root / "new", "site": direct.sites["site01"].root, "study": direct.study}
    status, output = command(*(word.format(**paths) for word in words.split()))
    assert status == 2
    assert message in output
    assert not paths["new"].exists()


def test_the_lead_admits_several_sites_at_once_and_each_joins_and_starts(
    command, synthetic_study, tmp_path, monkeypatch
):
    pytest.importorskip("nvflare")
    started, sites = [], [tmp_path / "site01", tmp_path / "site02"]
    monkeypatch.setattr("feddose.consortium.service.start", started.append)
    monkeypatch.setattr("feddose.consortium.site.checkup.knock", lambda folder: 0.0)
    fingerprint = command("create", tmp_path / "hub", "--host", "127.0.0.1")[1].split()[1]
    for site in sites:
        command("request", site, synthetic_study, "--site", site.name)
    requests = [site / "request.json" for site in sites]
    status, output = command("admit", tmp_path / "hub", *requests, "--out", tmp_path / "back")
    assert status == 0 and output.count("Code: ") == 2
    admission = tmp_path / "back" / "admission-2.json"
    status, output = command("join", sites[1], admission, "--fingerprint", fingerprint, "--start")
    assert status == 0 and "Certificate: ok" in output and started == [sites[1]]
