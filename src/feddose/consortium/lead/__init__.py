"""What the lead of a consortium does. Each call is the ``feddose consortium`` command of its name.

``folder`` is the lead's folder, on the machine that runs the server. The numerical code is
imported late, so that ``revoke`` and ``status`` do not wait for it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from feddose.consortium.flare.certificates import expiry_warnings
from feddose.consortium.flare.console import open_console
from feddose.consortium.lead.access import (
    admit,
    create,
    renew,
    require_current,
    revoke,
    sealing_keys,
)
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.membership import Consortium
from feddose.consortium.shared.outbox import (
    PlanStatus,
    by_prefix,
    names_a_hash,
    plan_statuses,
    proposed_digests,
    store_plan,
)
from feddose.consortium.shared.runs import RunFolder, RunStatus, new_run, runs_of
from feddose.core.errors import FederationError, InputError
from feddose.core.files import claiming, write_atomically
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, quote, some

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

__all__ = ["admit", "create", "propose", "renew", "resume", "revoke", "run", "status"]

#: How long ``status`` waits for the server.
_STATUS_SECONDS = 5.0


def propose(
    folder: str | Path, study: str | Path, out: str | Path | None = None, *, send: bool = False
) -> "Plan":
    """Turn the lead's study file into the plan that each site approves.

    A plan that sends anything needs ``epsilon`` or ``exact`` under ``[privacy]``.
    It goes to the sites over their connections, unless ``out`` names a new file for it.
    ``send`` does both.
    """
    from feddose.consortium.lead.proposal import read_proposal, with_exposed_sites, without_paths

    lead = LeadFolder.open(folder)
    plan = read_proposal(user_path(study), lead.consortium().sites, sealing_keys(lead))
    plan = with_exposed_sites(without_paths(plan, lead), lead)
    if out is not None:
        if (out := user_path(out)).suffix != ".json":
            raise InputError(f"A plan is JSON, so end its name in .json, unlike {out}.")
        plan.write_new(out)
    store_plan(lead, plan, send=send or out is None)
    return plan


def run(
    folder: str | Path,
    plan: str | Path,
    task: str,
    out: str | Path,
    *,
    results: str | Path | None = None,
    progress: Progress = silent,
) -> RunStatus:
    """Run a plan's task, and write its results into ``out``.

    ``plan`` is a file, or the start of the hash of a plan that this lead proposed.
    ``results`` names the ``results.json`` of an evaluation, for the card of a training.
    Raises ``FederationError`` if the run stops. ``resume`` then goes on with it.
    """
    from feddose.consortium.lead.following import follow
    from feddose.consortium.shared.plan import read_plan

    lead, out = LeadFolder.open(folder), user_path(out)
    if names_a_hash(plan):
        plan = lead.plan(by_prefix(str(plan), proposed_digests(lead), str(lead.root)))
    agreed = read_plan(plan := user_path(plan))
    with at(plan):
        require_current(lead.consortium(), agreed)
    if task not in agreed.tasks.names():
        raise InputError(f"{plan} has no task {quote(task)}. It has {some(agreed.tasks.names())}.")
    if results is not None:
        with_results = agreed.task(task, cited_results=(results := user_path(results)))
        if not with_results.is_handed_on:
            raise InputError(f"--results is for the card of a model, and {task} makes none.")
        with_results.check()
    # A job goes on without its command, if that was killed.
    for other in _run_statuses(lead)[0].values():
        if other.state == "running" and Path(other.out).resolve() == out.resolve():
            raise InputError(f"The run {other.run} is writing {out}. Choose another --out.")
    with claiming(out):
        run_folder = new_run(lead, agreed, task, out)
        if results is not None:
            write_atomically(run_folder.cited_results, results.read_bytes(), private=True)
            run_folder.update(figures=True)
        return follow(lead, run_folder, progress)


def resume(folder: str | Path, run: str | None = None, *, progress: Progress = silent) -> RunStatus:
    """Go on with a stopped run, by default the latest, from its last finished round."""
    from feddose.consortium.lead.following import follow

    lead = LeadFolder.open(folder)
    statuses, warnings = _run_statuses(lead)
    unfinished = [
        each
        for each in statuses
        if run in (None, each.root.name)
        and (statuses[each].state != "complete" or each.result.exists())
    ]
    if not unfinished:
        named = "" if run is None else f" named {quote(run)}"
        problem = f"{lead.root} has no unfinished run{named}."
        raise InputError(" ".join([problem, *warnings, "See feddose consortium status."]))
    with claiming(Path(statuses[unfinished[-1]].out)):
        done = follow(lead, unfinished[-1], progress)
    return done.model_copy(update={"warnings": (*done.warnings, *warnings)})


@dataclass(frozen=True)
class Status:
    """The state of a consortium, as its lead sees it."""

    consortium: Consortium
    #: The sites that are connected, or ``None`` if the server does not answer.
    connected: list[str] | None
    #: Oldest first.
    runs: list[RunStatus]
    #: Of certificates that end soon, and of runs whose status is damaged.
    warnings: tuple[str, ...] = ()
    plans: tuple[PlanStatus, ...] = ()


def status(folder: str | Path) -> Status:
    """List the members, which of them are connected, who has approved each plan, and every run."""
    lead = LeadFolder.open(folder)
    consortium = lead.consortium()
    try:
        with open_console(lead, _STATUS_SECONDS) as console:
            connected = console.connected(consortium.sites)
    except FederationError:
        connected = None
    runs, run_warnings = _run_statuses(lead)
    warnings = *expiry_warnings(lead), *run_warnings
    return Status(consortium, connected, list(runs.values()), warnings, tuple(plan_statuses(lead)))


def _run_statuses(lead: LeadFolder) -> tuple[dict[RunFolder, RunStatus], list[str]]:
    """Return each run's status, oldest first, and a warning for each that cannot be read."""
    statuses, warnings = {}, []
    for each in runs_of(lead):
        try:
            statuses[each] = each.status()
        except InputError as error:
            warnings.append(f"The run {each.root.name} is left out. {error}")
    return statuses, warnings
