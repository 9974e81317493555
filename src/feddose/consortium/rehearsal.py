"""``feddose consortium rehearse``: a consortium's whole life on one machine."""

import socket
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feddose.analyses.catalogue import DEFAULT_TASK, find_analysis
from feddose.analyses.running import open_task
from feddose.analyses.task import Task
from feddose.cohort.splits import Split
from feddose.consortium import lead, member
from feddose.consortium.flare.processes import running
from feddose.consortium.lead.access import sealing_keys
from feddose.consortium.lead.following import follow
from feddose.consortium.lead.proposal import require_nobody_named, with_sealing
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.membership import identity_of
from feddose.consortium.shared.plan import LEAST_SEALED, Plan
from feddose.consortium.shared.records import validated
from feddose.consortium.shared.runs import RunFolder, RunStatus, new_run
from feddose.consortium.site.approval import grant
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.records import SiteRecords
from feddose.consortium.site.spending import spending_on
from feddose.core.compute import job_count
from feddose.core.errors import FederationError, InputError
from feddose.core.files import claiming, require_free
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.core.signals import terminations_as_exits
from feddose.core.wording import at
from feddose.learning.catalogue import PLUGINS, is_installed

LOOPBACK = "127.0.0.1"
#: All the sites start at once, on one machine's cores.
_SECONDS_TO_CONNECT = 600.0
_OUTPUT = "output.log"


def rehearse(
    study: str | Path,
    out: str | Path,
    *,
    outcome: str | None = None,
    method: str = "feddose",
    seed: int = 0,
    epsilon: float | None = None,
    delta: float | None = None,
    exact: bool = False,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    sealed: bool = True,
    transcript: str | Path | None = None,
    progress: Progress = silent,
    on_plan: Callable[[Plan], None] = lambda plan: None,
) -> RunStatus:
    """Train as ``feddose train`` does, with each site in a process of its own, over mutual TLS.

    It needs ``epsilon`` or ``exact``, and consents for every site.
    The model goes into the new folder ``out``. Every process and key is gone afterwards.
    The new folder ``transcript`` gets every reply as the lead received it.
    ``on_plan`` is called with the plan, before any site approves it.
    """
    # All the arguments but three go to the call that trains, which checks them.
    arguments = dict(locals())
    del arguments["sealed"], arguments["transcript"], arguments["on_plan"]
    study, out = user_path(study), user_path(out)
    transcript = None if transcript is None else user_path(transcript)
    if not is_installed(method):
        raise InputError(
            f"The sites' processes would not find {method}. Install it, as an entry point of "
            f"{PLUGINS}."
        )
    _require_destinations(out, transcript)
    analysis = find_analysis(DEFAULT_TASK)
    call = analysis.called_with(arguments)
    task, cohort = open_task(analysis, call)
    guarantee = cohort.agreement.guarantee
    budget = (guarantee.epsilon, guarantee.delta) if guarantee else (None, None)
    plan = _plan_without_budget(task, study)
    with at(study):
        require_nobody_named(plan.with_budget(*budget))

    with terminations_as_exits(), claiming(out), ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="feddose-")))
        progress("Making keys", 0, 1)
        hub, sites = enrol(root, study, plan.sites, [*map(str, call.settings())], device)
        progress("Making keys", 1, 1)
        contributors = sum(data.trains(Split(seed=seed)).any() for data in cohort.sites())
        # In a private fit every site contributes, if only its noise.
        if sealed and (contributors >= LEAST_SEALED or guarantee):
            plan = with_sealing(plan, sealing_keys(hub))
        people = sum(data.head_count for data in cohort.sites()) if guarantee else None
        on_plan(plan := plan.with_budget(*budget).model_copy(update={"people": people}))
        for data in cohort.sites():
            site = sites[data.name]
            cap = spending_on(SiteRecords(site), plan, read_policy(site)).needed_cap
            grant(site, plan, data.people, exact=plan.exact, most_epsilon=cap)
        run = new_run(hub, plan, task.name, out)
        if transcript is not None:
            run.update(transcript=str(transcript.absolute()))
        return _run_in_processes(run, sites, progress)


def _require_destinations(out: Path, transcript: Path | None) -> None:
    require_free(out)
    if transcript is not None:
        require_free(transcript)
        first, second = out.resolve(), transcript.resolve()
        if first.is_relative_to(second) or second.is_relative_to(first):
            raise InputError("--out and --transcript need folders apart, neither in the other.")


def _plan_without_budget(task: Task[Any, Any], study: Path) -> Plan:
    scope = task.scope.under(None)
    fields = {
        "name": scope.study[:200],
        "sites": scope.sites,
        "seed": scope.seed,
        "tasks": {task.name: task.options},
        "agreement": scope.agreement,
        "exact": scope.exact,
    }
    return validated(Plan, fields, study)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def enrol(
    root: Path,
    study: Path,
    sites: Sequence[str],
    overrides: Sequence[str] = (),
    device: str = "cpu",
) -> tuple[LeadFolder, dict[str, SiteFolder]]:
    """Make a consortium on loopback in ``root``, by the calls that a lead and its sites make."""
    hub = LeadFolder(root / "lead")
    folders = {site: SiteFolder(root / identity_of(site)) for site in sites}
    with ThreadPoolExecutor(job_count(None)) as pool:
        created = pool.submit(lead.create, hub.root, host=LOOPBACK, port=free_port())

        def enrol_one(site: str) -> None:
            folder = folders[site]
            member.request(folder.root, study, site=site, overrides=overrides, device=device)
            fingerprint, admission = created.result().fingerprint, folder.root / "admission.json"
            lead.admit(hub.root, folder.request, admission)
            member.join(folder.root, admission, fingerprint=fingerprint)

        list(pool.map(enrol_one, sites))
    return hub, folders


def _run_in_processes(
    run: RunFolder, sites: Mapping[str, SiteFolder], progress: Progress
) -> RunStatus:
    """Start the server and every site, follow the run, and stop if one of them dies."""
    folders: dict[str, LeadFolder | SiteFolder] = {"The server": run.lead}
    folders |= {f"Site {name}": folder for name, folder in sites.items()}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(running(folder, output=folder.root / _OUTPUT))
            for name, folder in folders.items()
        }

        def watch(step: str, done: float, total: float) -> None:
            for name, process in processes.items():
                if process.poll() is not None:
                    last = _last_line(folders[name].root / _OUTPUT)
                    raise FederationError(f"{name} ended with status {process.returncode}. {last}")
            progress(step, done, total)

        try:
            return follow(run.lead, run, watch, _SECONDS_TO_CONNECT)
        except FederationError as error:
            # The folders are about to go, so nothing can be resumed or looked up in them.
            details = [_last_line(folder.error_log) for folder in sites.values()]
            reason = run.status().reason or str(error)
            raise FederationError(" ".join([reason, *filter(None, details)])) from None


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
