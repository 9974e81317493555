"""One attempt at a run, inside the server's job. It always leaves a true status behind."""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from feddose.cohort.splits import Split
from feddose.compute import code_version, one_thread_each
from feddose.consortium.lead.channel import JournalledChannel
from feddose.consortium.lead.journal import Journal
from feddose.consortium.lead.waiting import Line, PatientCarrier
from feddose.consortium.shared.messages import Greet, Introduce, RunName
from feddose.consortium.shared.notices import why_unsealed
from feddose.consortium.shared.plan import read_plan
from feddose.consortium.shared.runs import RunFolder
from feddose.errors import FederationError, InputError, UnwritableError
from feddose.federation.coordinator import Federation, SiteDroppedError
from feddose.files import new_folder
from feddose.tasks.closing import Close
from feddose.tasks.task import UNCITED, Task

_REPORT_EVERY = 0.2


class _Attempt:
    def __init__(self, run: RunFolder, line: Line) -> None:
        run.require_same_code()
        self.run, self.status, self.plan = run, run.recorded(), read_plan(run.plan)
        run.update(code=code_version(), sealed=self.plan.sealing is not None)
        carrier = PatientCarrier(line, self.status.timeout, self.on_wait)
        transcript = Path(self.status.transcript) if self.status.transcript else None
        self.channel = JournalledChannel(self.plan, carrier, Journal(run.journal), transcript)
        name = RunName(self.plan.digest, self.status.run, self.status.task)
        quorum = self.plan.faults.quorum
        self.federation = Federation(self.channel, self.plan.agreement, str(name), quorum)
        self.shown: tuple[str, float, float] | None = None
        self.reported = 0.0

    def report(self, **changes: object) -> None:
        self.reported = time.monotonic()
        self.run.update(
            rounds=self.federation.rounds,
            bytes_sent=dict(self.channel.bytes_sent),
            dropped=self.federation.dropped,
            progress=self.shown,
            **changes,
        )

    def on_wait(self, awaited: tuple[str, ...]) -> None:
        if self.run.stop_request(self.status.attempt).exists():
            raise FederationError("The run stopped: the lead interrupted it.")
        if time.monotonic() - self.reported > _REPORT_EVERY:
            self.report(awaited=awaited)

    def on_progress(self, task: str, done: float, total: float) -> None:
        self.shown = task, done, total

    def greet(self) -> None:
        coordinator = self.federation.coordinator("greet", Split(seed=self.plan.seed))
        greetings = coordinator.collect(Greet())
        self.channel.nonces = {site: greeting.nonce for site, greeting in greetings.items()}
        self.federation.minimum_group = max(each.minimum_group for each in greetings.values())
        if self.plan.sealing:
            proofs = {
                site: {k: g.consents[site] for k, g in greetings.items() if site in g.consents}
                for site in greetings
            }
            coordinator.collect_each({k: Introduce(consents=own) for k, own in proofs.items()})

    def cite(self, task: Task[Any, Any]) -> list[str]:
        try:
            if self.status.figures:
                task.citing(self.run.figures)
        except InputError as error:
            return [f"{UNCITED}: {str(error).replace(str(self.run.figures), 'their file')}"]
        return []

    def carry_out(self) -> None:
        # A job that was killed while it wrote its results may have left some.
        for leftover in (self.run.result, *self.run.root.glob(".*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        with one_thread_each(), new_folder(self.run.result, private=True) as staging:
            self.federation.among_same_sites(self.greet)
            scope = {"files": self.run.lead.files(), "epsilon_in_all": self.plan.total_epsilon()}
            task, federation = self.plan.task(self.status.task, **scope), self.federation
            found = [why_unsealed(self.plan), *self.cite(task)]
            result = federation.among_same_sites(lambda: task.run(federation, self.on_progress))
            result = task.for_readers(result, federation.minimum_group)
            # A site that leaves now was in every sum, so the results stand.
            with suppress(SiteDroppedError):
                closing = Close.enclosing(task.for_sites(result), task.last_address(federation))
                federation.coordinator(closing.at.method, closing.at.split).collect(closing)
            task.write(staging, result)
            self.run.update(warnings=tuple(filter(None, [*found, *result.warnings])))
            self.plan.write(staging / "plan.json")


def conduct(run: RunFolder, attempt: str, line: Line) -> None:
    with FileLock(run.lock):
        if run.recorded().attempt != attempt or run.status().state != "starting":
            return
        run.update(state="running")
        try:
            current = _Attempt(run, line)
        except InputError as error:
            run.update(state="stopped", reason=str(error))
            return
        try:
            current.carry_out()
        except (FederationError, InputError) as error:
            silence = current.channel.met_silence or line.is_closed()
            current.report(state="stopped", reason=str(error), silence=silence, awaited=())
        except UnwritableError as error:
            run.reserve.unlink(missing_ok=True)
            current.report(state="stopped", reason=f"The run stopped: {error}", awaited=())
        except Exception as error:
            logging.getLogger(__name__).exception("The coordinator failed.")
            reason = f"The run stopped at an error, which the server's log describes: {error!r}."
            current.report(state="stopped", reason=reason, awaited=())
        else:
            current.report(state="complete", awaited=())
            shutil.rmtree(run.journal, ignore_errors=True)
