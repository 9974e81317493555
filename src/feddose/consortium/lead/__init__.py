"""What the lead of a consortium does. Each call is the ``feddose consortium`` command of its name.

``folder`` is the lead's folder, on the machine that runs the server. The numerical code is
imported late, so that ``revoke`` and ``status`` do not wait for it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from feddose.consortium.flare.certificates import expiry_warnings
from feddose.consortium.flare.console import open_console
from feddose.consortium.lead.access import add_key as add_key
from feddose.consortium.lead.access import admit as admit
from feddose.consortium.lead.access import create as create
from feddose.consortium.lead.access import known_keys, require_current
from feddose.consortium.lead.access import renew as renew
from feddose.consortium.lead.access import revoke as revoke
from feddose.consortium.shared.folders import Consortium, LeadFolder
from feddose.consortium.shared.outbox import (
    PlanStatus,
    by_prefix,
    digests,
    is_hash,
    keep,
    plan_statuses,
    stored_plan,
)
from feddose.consortium.shared.runs import RunFolder, RunStatus, new_run, runs_of
from feddose.core.errors import FederationError, InputError
from feddose.core.files import claiming, write_atomically
from feddose.core.paths import expand_in_calls
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, quote, some

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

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

    lead = LeadFolder(Path(folder))
    plan = read_proposal(Path(study), lead.consortium().sites, known_keys(lead))
    plan = with_exposed_sites(without_paths(plan, lead), lead)
    if out is not None:
        if Path(out).suffix != ".json":
            raise InputError(f"A plan is JSON, so end its name in .json, unlike {out}.")
        plan.write_new(Path(out))
    keep(lead, plan, send=send or out is None)
    return plan


def _statuses(lead: LeadFolder) -> tuple[dict[RunFolder, RunStatus], list[str]]:
    """Of every run that can be read, oldest first, and a warning for each that cannot."""
    found, warnings = {}, []
    for each in runs_of(lead):
        try:
            found[each] = each.status()
        except InputError as error:
            warnings.append(f"The run {each.root.name} is left out. {error}")
    return found, warnings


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

    lead = LeadFolder(Path(folder))
    if is_hash(plan) and not Path(plan).exists():
        plan = stored_plan(lead, by_prefix(str(plan), digests(lead), str(folder)))
    agreed = read_plan(Path(plan))
    with at(plan):
        require_current(lead.consortium(), agreed)
    if task not in agreed.tasks.names():
        raise InputError(f"{plan} has no task {quote(task)}. It has {some(agreed.tasks.names())}.")
    if results is not None:
        citing = agreed.task(task, cited_results=Path(results))
        if not citing.is_handed_on:
            raise InputError(f"--results is for the card of a model, and {task} makes none.")
        citing.check()
    # A job goes on without its command, if that was killed.
    for other in _statuses(lead)[0].values():
        if other.state == "running" and Path(other.out).resolve() == Path(out).resolve():
            raise InputError(f"The run {other.run} is writing {out}. Choose another --out.")
    with claiming(Path(out)):
        begun = new_run(lead, agreed, task, Path(out))
        if results is not None:
            write_atomically(begun.figures, Path(results).read_bytes(), private=True)
            begun.update(figures=True)
        return follow(lead, begun, progress)


def resume(folder: str | Path, run: str | None = None, *, progress: Progress = silent) -> RunStatus:
    """Go on with a stopped run, by default the latest, from its last finished round."""
    from feddose.consortium.lead.following import follow

    lead = LeadFolder(Path(folder))
    lead.consortium()
    runs, damaged = _statuses(lead)
    unfinished = [k for k, own in runs.items() if own.state != "complete" or k.result.exists()]
    chosen = [each for each in unfinished if run in (None, each.root.name)]
    if not chosen:
        named = "" if run is None else f" named {quote(run)}"
        raise InputError(
            " ".join(
                [
                    f"{folder} has no unfinished run{named}.",
                    *damaged,
                    "See feddose consortium status.",
                ]
            )
        )
    with claiming(Path(runs[chosen[-1]].out)):
        done = follow(lead, chosen[-1], progress)
    return done.model_copy(update={"warnings": (*done.warnings, *damaged)})


@dataclass(frozen=True)
class Status:
    """``connected`` is ``None`` when the server does not answer. ``runs`` has the oldest first."""

    consortium: Consortium
    connected: list[str] | None
    runs: list[RunStatus]
    #: Of certificates that end soon, and of runs whose status is damaged.
    warnings: tuple[str, ...] = ()
    plans: tuple[PlanStatus, ...] = ()


def status(folder: str | Path) -> Status:
    """The members, which of them are connected, who has approved each plan, and every run."""
    lead = LeadFolder(Path(folder))
    consortium = lead.consortium()
    try:
        with open_console(lead, _STATUS_SECONDS) as console:
            connected = console.connected(consortium.sites)
    except FederationError:
        connected = None
    runs, damaged = _statuses(lead)
    warnings = *expiry_warnings(lead), *damaged
    return Status(consortium, connected, list(runs.values()), warnings, tuple(plan_statuses(lead)))


expand_in_calls(globals())
