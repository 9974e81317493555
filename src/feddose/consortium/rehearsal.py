"""``feddose consortium rehearse``: a consortium's whole life on one machine."""

import socket
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from feddose.analyses.catalogue import DEFAULT_TASK, find_analysis
from feddose.analyses.running import open_task
from feddose.cohort.splits import Split
from feddose.consortium import lead, member
from feddose.consortium.flare.processes import running, terminations_as_exits
from feddose.consortium.lead import access as keys
from feddose.consortium.lead.following import follow
from feddose.consortium.lead.proposal import require_nobody_named
from feddose.consortium.shared.folders import LeadFolder, SiteFolder, identity_of
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import validated
from feddose.consortium.shared.runs import RunStatus, new_run
from feddose.consortium.shared.sealing import LEAST_SEALED
from feddose.consortium.site.approval import grant
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.spending import spending_on
from feddose.core.compute import job_count
from feddose.core.errors import FederationError, InputError
from feddose.core.files import claiming, require_free
from feddose.core.paths import expand_in_calls
from feddose.core.progress import Progress, silent
from feddose.core.wording import at
from feddose.learning.catalogue import PLUGINS, is_installed

LOOPBACK = "127.0.0.1"
#: In seconds. All the sites start at once, on one machine's cores.
_CONNECTING = 600.0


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
    """A consortium on loopback in ``root``, made by the calls that a lead and its sites make."""
    hub = LeadFolder(root / "lead")
    folders = {site: SiteFolder(root / identity_of(site)) for site in sites}
    with ThreadPoolExecutor(job_count(None)) as pool:
        created = pool.submit(lead.create, hub.root, host=LOOPBACK, port=free_port())

        def enrol_one(site: str) -> None:
            folder = folders[site].root
            member.request(folder, study, site=site, overrides=overrides, device=device)
            fingerprint, admission = created.result().fingerprint, folder / "admission.json"
            lead.admit(hub.root, folder / member.REQUEST_FILE, admission)
            member.join(folder, admission, fingerprint=fingerprint)

        list(pool.map(enrol_one, sites))
    return hub, folders


def _require_destinations(out: Path, transcript: Path | None) -> None:
    require_free(out)
    if transcript is not None:
        require_free(transcript)
        first, second = out.resolve(), transcript.resolve()
        if first.is_relative_to(second) or second.is_relative_to(first):
            raise InputError("--out and --transcript need folders apart, neither in the other.")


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
) -> RunStatus:
    """Train as ``feddose train`` does, with each site in a process of its own, over mutual TLS.

    It needs ``epsilon`` or ``exact``, and consents for every site.
    The model goes into the new folder ``out``. Every process and key is gone afterwards.
    The new folder ``transcript`` gets every reply as the lead received it.
    """
    if not is_installed(method):
        raise InputError(
            f"The sites' processes would not find {method}. Install it, as an entry point of "
            f"{PLUGINS}."
        )
    _require_destinations(Path(out), None if transcript is None else Path(transcript))
    given: dict[str, object] = {
        "study": study,
        "out": out,
        "outcome": outcome,
        "method": method,
        "seed": seed,
    }
    given |= {"epsilon": epsilon, "delta": delta, "exact": exact, "overrides": overrides}
    analysis = find_analysis(DEFAULT_TASK)
    call = analysis.called_with(given | {"device": device, "progress": progress})
    task, cohort = open_task(analysis, call)
    guarantee, scope = cohort.agreement.guarantee, task.scope.under(None)
    budget = (guarantee.epsilon, guarantee.delta) if guarantee else (None, None)
    people = {data.name: data.people for data in cohort.sites()}
    fields = {"name": scope.study[:200], "sites": scope.sites, "agreement": scope.agreement}
    fields["exact"] = scope.exact
    plan = validated(Plan, fields | {"seed": seed, "tasks": {task.name: task.options}}, study)
    with at(study):
        require_nobody_named(plan.with_budget(*budget))

    with terminations_as_exits(), claiming(Path(out)), ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="feddose-")))
        progress("Making keys", 0, 1)
        hub, sites = enrol(root, Path(study), plan.sites, [*map(str, call.settings())], device)
        progress("Making keys", 1, 1)
        contributing = sum(data.trains(Split(seed=seed)).any() for data in cohort.sites())
        # In a private fit every site contributes, if only its noise.
        if sealed and (contributing >= LEAST_SEALED or budget[0]):
            plan = keys.sealed(plan, keys.known_keys(hub))
        plan = plan.with_budget(*budget)
        for name, folder in sites.items():
            cap = spending_on(folder, plan, read_policy(folder)).needed_cap
            grant(folder, plan, people[name], exact=scope.exact, most_epsilon=cap)
        folders: dict[str, LeadFolder | SiteFolder] = {"The server": hub}
        folders |= {f"Site {name}": folder for name, folder in sites.items()}
        processes = {
            name: stack.enter_context(running(folder, output=folder.root / "output.log"))
            for name, folder in folders.items()
        }

        def watch(task: str, done: float, total: float) -> None:
            for name, process in processes.items():
                if process.poll() is not None:
                    last = _last_line(folders[name].root / "output.log")
                    raise FederationError(f"{name} ended with status {process.returncode}. {last}")
            progress(task, done, total)

        run = new_run(hub, plan, task.name, Path(out))
        if transcript is not None:
            run.update(transcript=str(Path(transcript).absolute()))
        try:
            return follow(hub, run, watch, _CONNECTING)
        except FederationError as error:
            # The folders are about to go, so nothing can be resumed or looked up in them.
            details = [_last_line(folder.error_log) for folder in sites.values()]
            reason = run.status().reason or str(error)
            raise FederationError(" ".join([reason, *filter(None, details)])) from None


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""


expand_in_calls(globals())
