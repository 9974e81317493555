"""The lead's side of a run, and the site's check of a job, without any FLARE process."""

import errno
import io
import json
import os
import shutil
import threading
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("nvflare")

from feddose.consortium import lead, member
from feddose.consortium.flare import confinement
from feddose.consortium.flare.confinement import is_our_job
from feddose.consortium.flare.settings import SITE_JOB
from feddose.consortium.lead import following
from feddose.consortium.lead.conduct import conduct
from feddose.consortium.shared.membership import Consortium
from feddose.consortium.shared.runs import runs_of
from feddose.consortium.site.gate import Gate
from feddose.core.errors import FederationError, InputError
from feddose.core.progress import silent
from feddose.learning.scoring.results import read_results
from feddose.learning.trained import read_model

CONFOUNDS = '[tasks.train]\nmethod = "confounds"\n'
#: Its sites keep layers of their own between rounds.
STATEFUL = '[tasks.train]\nmethod = "fedbn"\n'


class Server:
    """Stands in for the console, and runs each job in a thread."""

    def __init__(self, direct):
        self.direct, self.jobs = direct, []

    def connected(self, sites):
        return [site for site in sites if site not in self.direct.gone]

    def submit(self, run, attempt, sites):
        arguments = runs_of(self.direct.lead)[-1], attempt, self.direct
        self.jobs.append(threading.Thread(target=conduct, args=arguments))
        self.jobs[-1].start()

    def ending(self, job):
        return None


@pytest.fixture
def server(direct, monkeypatch):
    server = Server(direct)
    Consortium(host="", port=1, fingerprint="", sites=list(direct.sites)).write(direct.lead.record)
    monkeypatch.setattr(following, "open_console", contextmanager(lambda *_: (yield server)))
    yield server
    for job in server.jobs:
        job.join()


def test_a_study_that_waits_goes_on_by_itself_when_the_site_is_back(direct, server, tmp_path):
    direct.propose(f'{CONFOUNDS}[faults]\naction = "wait"')

    def leave_once(site, body, answer):
        if len(server.jobs) == 1 and len(direct.asked) > 9:
            direct.gone.add("site02")
        return answer

    def come_back_when_awaited(task, done, total):
        if task == "Waiting for site02 to connect":
            direct.gone.clear()

    direct.tamper = leave_once
    arguments = direct.lead.root, direct.plan_file, "train", tmp_path / "model"
    status = lead.run(*arguments, progress=come_back_when_awaited)
    assert (status.state, status.dropped, len(server.jobs)) == ("complete", {}, 2)
    assert json.loads((tmp_path / "model" / "run.json").read_text())["rounds"] == status.rounds
    with pytest.raises(InputError, match="no unfinished run"):
        lead.resume(direct.lead.root)


def test_an_absent_site_stops_a_run_unless_a_quorum_is_there(direct, server):
    direct.gone.add("site03")
    direct.propose(CONFOUNDS)
    with pytest.raises(FederationError, match="site site03 is not connected"):
        following.follow(direct.lead, direct.new_run(), silent, connecting=0)
    direct.propose(f'{CONFOUNDS}[faults]\naction = "continue"\nquorum = 2')
    status = following.follow(direct.lead, direct.new_run(), silent, connecting=0)
    assert status.dropped == {"site03": "is not connected"}


def test_ctrl_c_stops_the_job_and_the_run_can_be_resumed(direct, server, tmp_path):
    direct.propose(CONFOUNDS)
    released = threading.Event()
    direct.tamper = lambda site, body, answer: released.wait() and answer

    def interrupt(task, done, total):
        if task == "Greeting the sites":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out", progress=interrupt)
    server.jobs[0].join()
    released.set()
    assert "the lead interrupted it" in runs_of(direct.lead)[-1].status().reason
    assert not (tmp_path / "out").exists()
    assert lead.resume(direct.lead.root).state == "complete"
    assert (tmp_path / "out" / "model.json").is_file()


def stopped_late(direct, out):
    """A run in which the lead loses a reply once every site has kept some state."""

    def lose(site, body, answer):
        has_state = len(list(direct.sites["site03"].root.rglob("*.state"))) > 1
        return replace(answer, request="") if has_state and site == "site03" else answer

    direct.tamper = lose
    with pytest.raises(FederationError, match="stale reply"):
        lead.run(direct.lead.root, direct.plan_file, "train", out)
    direct.tamper = None


@pytest.mark.parametrize("mend", ["withdraw", "lose a person"])
def test_the_lead_is_not_told_to_resume_what_a_new_approval_discards(
    direct, server, tmp_path, mend
):
    study = shutil.copytree(direct.study.parent, tmp_path / "study") / "study.toml"
    folder = direct.sites["site01"]
    folder.membership().model_copy(update={"study": str(study)}).write(folder.record)
    direct.propose(STATEFUL)
    stopped_late(direct, tmp_path / "out")
    if mend == "withdraw":
        member.withdraw(folder.root)
    else:
        header, _, *rest = study.with_name("participants.tsv").read_text().splitlines(True)
        study.with_name("participants.tsv").write_text("".join([header, *rest]))
    direct.restart()
    for _ in ("before the approval", "after it"):
        with pytest.raises(FederationError, match="feddose consortium run") as stopped:
            lead.resume(direct.lead.root)
        assert "consortium resume" not in str(stopped.value)
        direct.consent(folder.root, direct.plan_file)
    assert lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out").rounds


def test_whatever_is_damaged_a_run_ends_at_the_same_model_or_says_what_is_wrong(
    direct, server, damages, tmp_path, tmp_path_factory
):
    def resume():
        direct.gates["site01"] = Gate(site)
        try:
            lead.resume(direct.lead.root)
            return (out / "weights.safetensors").read_bytes()
        except (FederationError, InputError) as error:
            return f"{error} {site.error_log.read_text() if site.error_log.exists() else ''}"
        finally:
            server.jobs[-1].join()
            shutil.rmtree(tmp_path)
            shutil.copytree(before, tmp_path)

    out, site = tmp_path / "out", direct.sites["site01"]
    direct.propose("[privacy]\nepsilon = 3", approvers=["site01"])
    digest = direct.propose(STATEFUL).digest
    stopped_late(direct, out)
    server.jobs[-1].join()
    before = shutil.copytree(tmp_path, tmp_path_factory.mktemp("before") / "copy")
    clean = resume()
    assert isinstance(clean, bytes)

    kinds = ["site.json", "sealing.key", "company", "ledger", "audit.jsonl", "audit.end.json"]
    kinds += [f"studies/{digest}/{name}" for name in ("plan.json", "holdings.json", "runs/*/run")]
    kinds += ["**/index", "**/*.state", "**/replies/*"]
    paths = [max(site.root.glob(kind), key=os.path.getmtime) for kind in kinds]
    kinds = ["consortium.json", "runs/*/plan.json", "runs/*/status.json", "**/*.round", "**/count"]
    paths += [max(direct.lead.root.glob(kind), key=os.path.getmtime) for kind in kinds]
    # Without its record, a folder is no longer known for a lead's or a run's.
    lost = "is not a lead's folder", "has no unfinished run"
    for path in paths:
        for how in damages(path, flips=1):
            outcome = resume()
            if outcome != clean:
                assert isinstance(outcome, str), how
                assert any(each in outcome for each in (path.name, *lost)), how
                assert "an error" not in outcome, how


@pytest.mark.parametrize("place", ["lead", "site02"])
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(
    direct, server, tmp_path, monkeypatch, place
):
    def write(path, content, shipped=Path.write_bytes):
        # The lead's reserve makes room for its status, and a site's log has room in its last block.
        reserved = place != "lead" or any(direct.lead.runs.glob("*/reserve"))
        if len(direct.asked) > 9 and path.is_relative_to(tmp_path / place) and reserved:
            raise OSError(errno.ENOSPC, "No space left on device")
        return shipped(path, content)

    direct.propose(CONFOUNDS)
    said = {
        "lead": r"lead/runs/.* cannot be written: No space",
        "site02": "cannot write to its disk",
    }
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write)
        with pytest.raises(FederationError, match=f"{said[place]}.* resume goes on"):
            lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out")
    # The sites may still be answering the last request.
    assert not any((tmp_path / place).rglob("*.partial"))
    assert lead.resume(direct.lead.root).state == "complete"
    whole = direct.run().result / "weights.safetensors"
    assert (tmp_path / "out" / whole.name).read_bytes() == whole.read_bytes()


@pytest.mark.long
def test_each_site_gets_the_card_with_the_figures_of_the_consortiums_evaluation(
    direct, server, tmp_path, monkeypatch
):
    def run(task, out, evaluation=None):
        results = evaluation and tmp_path / evaluation / "results.json"
        return lead.run(direct.lead.root, direct.plan_file, task, tmp_path / out, results=results)

    def cards(status):
        home = direct.sites["site02"].results(status.run)
        assert [path for path in home.rglob("*") if path.stat().st_mode & 0o077] == []
        leads, ours, site_card = (
            (folder / "MODEL_CARD.md").read_text()
            for folder in (Path(status.out), home / "model", home / "site-model")
        )
        assert ours == leads
        return ours, site_card, read_model(home / "site-model").agreement.guarantee

    monkeypatch.setattr("feddose.report.evaluation.write_evaluation_report", lambda *_: None)
    tasks = "[tasks.train]\n[tasks.evaluate]\nfolds = 2\n"
    direct.propose(tasks)
    run("evaluate", "exact")
    auc = read_results(tmp_path / "exact" / "results.json").methods["feddose"].metrics["auc"]
    assert f"| AUC | {auc.value:.3f} (" in cards(run("train", "model", "exact"))[0]
    with pytest.raises(InputError, match="evaluate makes none"):
        run("evaluate", "never", "exact")
    direct.propose(f'sites = ["site01", "site02"]\n{tasks}', approvers=[])
    with pytest.raises(InputError, match="not the plan's sites"):
        run("train", "never", "exact")

    direct.propose(f"{tasks}[privacy]\nepsilon = 3")
    with pytest.raises(InputError, match="would void the model's guarantee"):
        run("train", "never", "exact")
    run("evaluate", "noisy")
    card, site_card, guarantee = cards(run("train", "private model", "noisy"))
    assert "come from a private evaluation" in card
    assert ("does not cover it" in site_card, guarantee) == (True, None)


def test_figures_that_are_lost_on_the_way_cost_a_warning_and_not_the_training(direct):
    direct.propose(CONFOUNDS)
    run = direct.new_run()
    run.update(figures=True)
    status = direct.resume(run).status()
    assert (status.state, "The card has no metrics" in status.warnings[0]) == ("complete", True)


def test_a_run_goes_on_without_a_revoked_site_only_if_its_plan_has_a_quorum(
    direct, server, tmp_path
):
    direct.propose(CONFOUNDS)
    strict = direct.plan_file
    direct.propose(f'{CONFOUNDS}[faults]\naction = "continue"\nquorum = 2')
    lead.revoke(direct.lead.root, "site03")
    direct.gone.add("site03")
    with pytest.raises(InputError, match="'site03' was revoked"):
        lead.run(direct.lead.root, strict, "train", tmp_path / "out")
    status = lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out")
    assert list(status.dropped) == ["site03"]


@pytest.mark.parametrize(
    ("changes", "accepted"),
    [
        ({}, True),
        ({"custom/code.py": ""}, False),
        ({"config/log_config.json": "{}"}, False),
        ({"config/config_fed_client.conf": ""}, False),
        ({"../config/config_fed_server.json": "{}"}, False),
        ({"config/config_fed_server.json": " " * 200_000}, False),
        ({"config/config_fed_client.json": json.dumps(SITE_JOB | {"components": []})}, False),
    ],
)
def test_a_site_takes_only_the_one_fixed_job(changes, accepted):
    archive, files = io.BytesIO(), {"config/config_fed_client.json": json.dumps(SITE_JOB)}
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as job:
        for name, text in (files | changes).items():
            job.writestr(name, text)
    assert is_our_job(archive.getvalue()) is accepted


def test_a_site_has_no_command_that_reads_its_files_or_describes_its_machine(direct, monkeypatch):
    def topics():
        return {topic for processor in processors for topic in processor.get_topics()}

    processors = list(confinement.ClientRequestProcessors.request_processors)
    monkeypatch.setattr(confinement.ClientRequestProcessors, "request_processors", processors)
    revealing = {topic for topic in topics() if topic.startswith("sys.")}
    assert "sys.shell" in revealing
    confinement.confine_site(direct.sites["site01"])
    assert not revealing & topics()
    assert len(processors) == 7


def test_one_damaged_status_stops_neither_status_nor_resume(direct, server, monkeypatch):
    def no_server(*_):
        raise FederationError

    monkeypatch.setattr(lead, "open_console", no_server)
    direct.propose(CONFOUNDS)
    damaged, whole = direct.new_run(), direct.new_run()
    damaged.record.write_text("{")
    current = lead.status(direct.lead.root)
    assert [each.run for each in current.runs] == [whole.root.name]
    assert damaged.root.name in current.warnings[-1]
    with pytest.raises(InputError, match=r"status\.json"):
        lead.resume(direct.lead.root, damaged.root.name)
    done = lead.resume(direct.lead.root)
    assert done.state == "complete" and damaged.root.name in done.warnings[-1]


def test_a_second_run_into_one_folder_is_refused_at_once(direct, server, tmp_path):
    direct.propose(CONFOUNDS)
    refused = []

    def run_again(*_):
        with pytest.raises(InputError, match="is writing") as error:
            lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out")
        refused.append(error)

    lead.run(direct.lead.root, direct.plan_file, "train", tmp_path / "out", progress=run_again)
    assert refused and len(runs_of(direct.lead)) == 1
