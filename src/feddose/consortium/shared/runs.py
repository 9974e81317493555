"""A run's folder at the lead, through which the server and the lead's commands meet."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock, Timeout
from pydantic import Field

from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.records import Record, read_record
from feddose.core.compute import code_version
from feddose.core.errors import InputError

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan


class RunStatus(Record):
    """How far a run has come. The job writes it, and the lead's commands read it."""

    checksummed = True
    run: str
    task: str
    study: str
    #: Where the lead's results go.
    out: str
    state: Literal["starting", "running", "stopped", "complete"] = "starting"
    #: Why it stopped.
    reason: str = ""
    #: Whether it stopped at a silent site, for which waiting may help.
    silence: bool = False
    #: Names the job that may carry the run on. Any other job leaves it alone.
    attempt: str = ""
    #: How long that job waits for a reply, in seconds.
    timeout: float = 0
    rounds: int = 0
    bytes_sent: dict[str, int] = Field(default_factory=dict)
    #: Why each dropped site was dropped.
    dropped: dict[str, str] = Field(default_factory=dict)
    #: The sites that the round has long been waiting for.
    awaited: tuple[str, ...] = ()
    #: The step's name, the work done, and the total.
    progress: tuple[str, float, float] | None = None
    #: Which version of the code wrote the journal.
    code: str = ""
    sealed: bool = False
    #: What the lead should know: why the run is unsealed, or that a solver did not converge.
    warnings: tuple[str, ...] = ()
    #: A folder that keeps every reply.
    transcript: str | None = None
    #: The hash of its plan. It is empty in a run of the first release.
    plan: str = ""
    #: Whether its folder has an evaluation's metrics for the card.
    figures: bool = False


@dataclass(frozen=True)
class RunFolder:
    """What lies where in one run's folder, and the reading and writing of its status."""

    root: Path

    @property
    def lead(self) -> LeadFolder:
        return LeadFolder(self.root.parent.parent)

    @property
    def record(self) -> Path:
        return self.root / "status.json"

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def result(self) -> Path:
        return self.root / "result"

    @property
    def lock(self) -> Path:
        """The lock that the run's job holds, so that a killed job is seen to be gone."""
        return self.root / "job.lock"

    @property
    def cited_results(self) -> Path:
        """A copy of an evaluation's results, for the card of a training."""
        return self.root / "figures.json"

    @property
    def reserve(self) -> Path:
        """A file to delete when the disk is full, to make room for the status that says so."""
        return self.root / "reserve"

    def stop_request(self, attempt: str) -> Path:
        return self.root / f"stop-{attempt}"

    def recorded(self) -> RunStatus:
        return read_record(self.record, RunStatus, "a run's status")

    def require_same_code(self) -> None:
        """Refuse another version's journal, whose replay would not lead to where it stopped."""
        if any(self.journal.glob("*")) and self.recorded().code != code_version():
            raise InputError(
                f"{self.root.name} was begun by another version of FedDOSE or its libraries, and "
                "cannot go on under this one. Nothing was deleted: install that version again to "
                "finish it, or start a new run."
            )

    def update(self, **changes: object) -> None:
        self.recorded().model_copy(update=changes).write(self.record)

    def status(self) -> RunStatus:
        """Return the recorded status, unless the job died before it could record its end."""
        status = self.recorded()
        if status.state == "starting" and self.stop_request(status.attempt).exists():
            return status.model_copy(update={"state": "stopped"})
        if status.state != "running":
            return status
        try:
            with FileLock(self.lock, timeout=0):
                status = self.recorded()
        except Timeout:
            return status
        ended = {
            "state": "stopped",
            "reason": "The run stopped: its server ended.",
            "silence": False,
        }
        return status.model_copy(update=ended) if status.state == "running" else status


def new_run(lead: LeadFolder, plan: "Plan", task: str, out: Path) -> RunFolder:
    """Make the folder of a run that has not begun, whose results will go to ``out``."""
    run = RunFolder(lead.runs / f"{task}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    plan.write(run.plan)
    status = RunStatus(
        run=run.root.name,
        task=task,
        study=plan.name,
        out=str(out.absolute()),
        state="stopped",
        plan=plan.digest,
    )
    status.write(run.record)
    return run


def _creation_time(run: RunFolder) -> int:
    # The plan is written once, when the run is made.
    return (run.plan if run.plan.exists() else run.record).stat().st_mtime_ns


def runs_of(lead: LeadFolder) -> list[RunFolder]:
    """List the lead's runs, oldest first."""
    folders = [RunFolder(path.parent) for path in lead.runs.glob("*/status.json")]
    return sorted(folders, key=_creation_time)
