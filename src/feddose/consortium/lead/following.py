"""The lead's side of a run: start a job for it, follow it, and collect its results."""

import math
import os
import secrets
import shutil
import time
from pathlib import Path

from filelock import FileLock, Timeout

from feddose.consortium.flare.certificates import expiry_warnings
from feddose.consortium.flare.console import Console, open_console
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.messages import PHRASES, Reason
from feddose.consortium.shared.plan import Plan, open_plan
from feddose.consortium.shared.runs import RunFolder, RunStatus
from feddose.core.errors import DamagedFileError, FederationError, InputError
from feddose.core.files import new_folder, write_atomically
from feddose.core.progress import Progress
from feddose.core.wording import at

#: How long the server and the sites get to connect, unless the study waits.
_SECONDS_TO_CONNECT = 60.0
#: These three are in seconds.
_LONGEST_TIMEOUT = 86_400.0
_LOOK_EVERY = 0.1
_ASK_EVERY = 1.0
_RESERVE_BYTES = 262_144
#: How a reason says that resuming cannot help.
_FINAL = "must start afresh", "Start a new run"
#: The fields of a run's status that go into ``run.json``.
_SUMMARY = {
    "format_version", "run", "task", "study", "rounds", "bytes_sent", "dropped", "sealed",
    "warnings",
}  # fmt: skip


def follow(
    lead: LeadFolder, run: RunFolder, progress: Progress, connecting: float = _SECONDS_TO_CONNECT
) -> RunStatus:
    """Carry the run on until it is complete and its results are in place, or raise."""
    try:
        with FileLock(run.root / "lead.lock", timeout=0):
            return _follow(lead, run, progress, connecting)
    except Timeout:
        raise InputError(f"Another command is following {run.root.name} already.") from None


def _follow(lead: LeadFolder, run: RunFolder, progress: Progress, connecting: float) -> RunStatus:
    plan = open_plan(run.plan)
    if run.recorded().plan not in ("", plan.digest):
        raise DamagedFileError(f"{run.plan} is damaged. Copy the plan that was approved over it.")
    # A job goes on without its follower, if that was killed.
    while (status := run.status()).state == "running":
        progress(*status.progress or ("Greeting the sites", 0, 1))
        time.sleep(_LOOK_EVERY)
    if status.state != "complete":
        run.require_same_code()
        with at(run.plan):
            plan.check()
    timeout = plan.faults.timeout
    while status.state != "complete":
        status = _attempt(lead, run, plan, timeout, connecting, progress)
        if status.state == "stopped" and not (status.silence and plan.faults.action == "wait"):
            raise FederationError(f"{status.reason} {_advice(lead, plan, status)}")
        # A site that is only slow would otherwise miss the same deadline for ever.
        timeout = min(2 * timeout, _LONGEST_TIMEOUT)
    _deliver(run, status)
    return status.model_copy(update={"warnings": (*status.warnings, *expiry_warnings(lead))})


def _of_each(sites: list[str], what: str) -> str:
    return "; ".join(f"site {site} {what}" for site in sites)


def _await_sites(
    lead: LeadFolder,
    console: Console,
    plan: Plan,
    run: RunFolder,
    seconds: float,
    progress: Progress,
) -> list[str]:
    """Return the sites that take part, once all are connected or the time is up."""
    wanted = [site for site in plan.sites if site not in run.recorded().dropped]
    deadline = time.monotonic() + seconds
    while True:
        present = console.connected(wanted)
        revoked = [site for site in lead.consortium().shut_out() if site in wanted]
        if revoked and len(wanted) - len(revoked) < (plan.faults.quorum or math.inf):
            raise FederationError(f"The run stopped: {_of_each(revoked, 'was revoked')}.")
        absent = [site for site in wanted if site not in (*present, *revoked)]
        if not absent:
            return present
        progress(f"Waiting for {', '.join(absent)} to connect", 0, 1)
        if time.monotonic() > deadline:
            if len(present) >= (plan.faults.quorum or math.inf):
                return present
            raise FederationError(f"The run stopped: {_of_each(absent, 'is not connected')}.")
        time.sleep(_ASK_EVERY / 2)


def _start_job(
    console: Console, run: RunFolder, sites: list[str], attempt: str, progress: Progress
) -> None:
    job = console.submit(run.root.name, attempt, sites)
    ask_at = time.monotonic() + _ASK_EVERY
    while run.recorded().state == "starting":
        progress("Starting the run", 0, 1)
        if time.monotonic() > ask_at:
            ask_at = time.monotonic() + _ASK_EVERY
            if (ending := console.ending(job)) and run.recorded().state == "starting":
                raise FederationError(f"The run did not start: {ending}.")
        time.sleep(_LOOK_EVERY)


def _attempt(
    lead: LeadFolder,
    run: RunFolder,
    plan: Plan,
    timeout: float,
    connecting: float,
    progress: Progress,
) -> RunStatus:
    """Start one job for the run, and return the status with which it ends."""
    attempt = secrets.token_hex(8)
    write_atomically(run.reserve, os.urandom(_RESERVE_BYTES), durable=False)
    with FileLock(run.lock):
        run.update(state="starting", attempt=attempt, timeout=timeout, reason="", silence=False)
    try:
        try:
            with open_console(lead, connecting, progress) as console:
                patience = math.inf if plan.faults.action == "wait" else connecting
                sites = _await_sites(lead, console, plan, run, patience, progress)
                _start_job(console, run, sites, attempt, progress)
        except FederationError as error:
            if run.recorded().state == "starting":
                run.update(state="stopped", reason=str(error))
        while (status := run.status()).state == "running":
            if status.awaited:
                progress(f"Waiting for {', '.join(status.awaited)}", 0, 1)
            progress(*status.progress or ("Greeting the sites", 0, 1))
            time.sleep(_LOOK_EVERY)
        return status
    except BaseException:
        run.stop_request(attempt).touch()
        raise


def _advice(lead: LeadFolder, plan: Plan, status: RunStatus) -> str:
    """Say what the lead should do about a run that stopped."""

    def says(*reasons: Reason) -> bool:
        return any(PHRASES[reason] in status.reason for reason in reasons)

    if gone := [site for site in lead.consortium().shut_out() if f"site {site} " in status.reason]:
        return f"Propose a plan without {', '.join(gone)}, whose access was revoked."
    if says("ended", "unstated", "key", "outdated"):
        return "Propose a new plan, for the sites to approve."
    if says("exact"):
        return "Its officer previews the plan, and approves it with --exact. Then start a new run."
    if says("bound", "error", "halted"):
        return (
            "That site answers no more of this plan until its officer has read its errors.log and "
            f"approved the plan again. Then feddose consortium resume goes on with {status.run}."
        )
    # A withdrawal, and an approval for other people, each discard the site's side of the run.
    if says("changed", "study") and status.rounds:
        return (
            "This run cannot go on. Once that site has approved again, start a new one with "
            "feddose consortium run."
        )
    if any(words in status.reason for words in _FINAL):
        return "It cannot be resumed: use feddose consortium run."
    return (
        f"When that is mended, feddose consortium resume goes on with {status.run} after round "
        f"{status.rounds}."
    )


def _deliver(run: RunFolder, status: RunStatus) -> None:
    """Copy the results to the lead's ``out``. The run keeps them until all are in place."""
    if not run.result.is_dir():
        raise DamagedFileError(f"{run.result} is missing. Start a new run.")
    with new_folder(Path(status.out), private=True) as staging:
        for path in filter(Path.is_file, run.result.rglob("*")):
            target = staging / path.relative_to(run.result)
            write_atomically(target, path.read_bytes(), durable=False)
        write_atomically(staging / "run.json", status.model_dump_json(include=_SUMMARY, indent=1))
    shutil.rmtree(run.result)
    run.reserve.unlink(missing_ok=True)
