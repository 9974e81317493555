import json
import pickle

import pytest

from feddose.consortium.lead.proposal import read_proposal
from feddose.consortium.shared.membership import identity_of
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.plan import read_plan
from feddose.core.errors import InputError
from feddose.study.limits import SETTINGS_BYTES

MEMBERS = ["../x", "Köln"]


@pytest.fixture
def propose(tmp_path):
    def read(text, privacy="[privacy]\nexact = true"):
        (tmp_path / "lead.toml").write_text(f"regions = 12\n{text}\n{privacy}", encoding="utf-8")
        return read_proposal(tmp_path / "lead.toml", MEMBERS, {})

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tasks.evaluate]\nmethods = ["centralised"]', "everyone's data in one place"),
        ('[tasks.train]\nmethod = "static-pooled"', "everyone's data in one place"),
        ('[tasks.train]\nmethod = "local"', "no model for the whole study"),
        ('[tasks.train]\nmethod = "fedavgg"', "Did you mean fedavg"),
        ("[tasks.evaluate]\nfolds = 1", "folds"),
        ("[tasks]", "no task"),
        ("[tasks.predict]", "tasks.predict is unknown"),
        ('participants = "participants.tsv"', "each site's own"),
        ("sead = 1", "Did you mean 'seed'"),
        ('sites = ["Bonn"]', "the members are"),
        ('sites = ["Köln", "Köln"]', "twice"),
        ('[faults]\naction = "continue"', "quorum"),
        ('[faults]\naction = "continue"\nquorum = 3', "more than its 2 sites"),
        ("[training]\nrunds = 2", "Did you mean 'rounds'"),
        ("format_version = 2", "Upgrade"),
        ("seed = ", "valid TOML"),
    ],
)
def test_a_study_that_cannot_run_is_refused_with_the_reason(propose, text, message):
    with pytest.raises(InputError, match=rf"lead\.toml.*{message}"):
        propose(text)


def test_whatever_changes_the_groups_changes_the_hash(propose):
    variants = [
        "[tasks.evaluate]",
        "seed = 1\n[tasks.evaluate]",
        "[tasks.evaluate]\nfolds = 4",
        "[tasks.evaluate]\nrepeats = 2",
        "[tasks.evaluate]\n[reporting]\nage_bands = [12, 19]",
        "[tasks.evaluate]\n[training]\ninner_folds = 3",
    ]
    assert len({propose(text).digest for text in variants}) == len(variants)


def test_a_plan_keeps_its_hash_through_a_windows_mailbox(propose, tmp_path):
    plan, path = propose("[tasks.explain]"), tmp_path / "plan.json"
    plan.write(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_plan(path).digest == plan.digest


def test_a_plan_of_another_protocol_version_is_refused(propose, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(propose("").model_dump() | {"protocol_version": 99}))
    with pytest.raises(InputError, match="protocol version is 99"):
        read_plan(path)


def test_a_file_that_is_too_large_or_no_file_is_not_read(propose, tmp_path):
    path = tmp_path / "plan.json"
    path.write_bytes(propose("").stored_json + b" " * SETTINGS_BYTES)
    for each in path, tmp_path:
        with pytest.raises(InputError, match="a file of at most 4 MB"):
            read_plan(each)


def test_a_plan_and_a_refusal_cross_between_processes(propose):
    plan = propose("")
    assert plan.mandates and pickle.loads(pickle.dumps(plan)) == plan
    refusal = pickle.loads(pickle.dumps(RefusedError("data", "Why.")))
    assert (refusal.reason, str(refusal)) == ("data", "Why.")


def test_no_name_reaches_a_path_or_a_command():
    identities = {identity_of(name) for name in ("Köln", "Koln", "../x", "a b; rm", "server")}
    assert len(identities) == 5
    assert all(each.replace("-", "").isalnum() and each.isascii() for each in identities)


@pytest.mark.parametrize(
    ("text", "privacy", "message"),
    [
        ("", "", "(?s)private or exact.*epsilon = 3.*exact = true"),
        ("", "[privacy]\nexact = false", "private or exact"),
        ("exact = true", "", "move exact under a line that says .privacy."),
        ("", "[privacy]\ndelta = 1e-6", "without epsilon"),
        ("", "[privacy]\nexact = true\nepsilon = 3", "has both"),
        ("", '[privacy]\nexact = "no"', "privacy.exact"),
        ("[tasks.export]\nharmonise = true", "", "private or exact"),
        # Without named networks, they are found from the sites' mean edges.
        ("[tasks.export]", "", "private or exact"),
        ("[tasks.train]\n[tasks.explain]", "[privacy]\nepsilon = 3", "explain has no private form"),
    ],
)
def test_a_plan_that_sends_anything_is_private_or_exact(propose, text, privacy, message):
    with pytest.raises(InputError, match=message):
        propose(text, privacy)
