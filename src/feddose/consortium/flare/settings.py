"""FLARE's configuration, written at each start so that nobody edits it, and our one job."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feddose.consortium.flare.route import is_loopback
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.membership import MOST_SITES, Consortium
from feddose.core.errors import DamagedFileError
from feddose.core.files import write_atomically

_CONTROLLER = "feddose.consortium.flare.components.RunController"
_EXECUTOR = "feddose.consortium.flare.components.SiteExecutor"
_LAUNCHER = "feddose.consortium.flare.components.QuotingLauncher"
#: In seconds: how long a site may miss its heartbeats before the server counts it as gone.
_HEARTBEAT_TIMEOUT = 60

#: No role may bring code, run shell commands or operate a process.
_AUTHORISATION = {
    "format_version": "1.0",
    "permissions": {
        "lead": {
            "submit_job": "any",
            "manage_job": "any",
            "view": "any",
            "byoc": "none",
            "shell_commands": "none",
            "operate": "none",
        }
    },
}

SITE_JOB = {
    "format_version": 2,
    "max_runner_sync_timeout": 600,
    "executors": [{"tasks": ["feddose"], "executor": {"path": _EXECUTOR, "args": {}}}],
}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        raise DamagedFileError(f"{path} is damaged or missing. Restore it from a backup.") from None


def _write(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1))


def _configure(workspace: Path, allowed: str, resources: dict[str, Any]) -> None:
    resources |= {"class_list_enforcement_mode": "enforce", "class_allow_list": [allowed]}
    # These two stream a site's error log, with its paths and ids, to the server.
    resources["components"] = [
        each for each in resources["components"] if ".logging." not in each["path"]
    ]
    _write(workspace / "local" / "resources.json", resources)
    _write(workspace / "local" / "authorization.json", _AUTHORISATION)


def _shipped(workspace: Path) -> dict[str, Any]:
    return _read(workspace / "local" / "resources.json.default")


def configure_site(workspace: Path, *, proxied: bool) -> None:
    # A job's process dials the server itself, unless told to go through the site's, which alone
    # knows the proxy.
    _write(workspace / "local" / "comm_config.json", {"backbone_conn_gen": 1 if proxied else 2})
    _configure(workspace, _EXECUTOR, _shipped(workspace) | {"allow_log_streaming": False})


def home_address(consortium: Consortium) -> tuple[str, int]:
    """Say where the server's own machine reaches it. Behind NAT, its public address may fail."""
    host = consortium.host if is_loopback(consortium.host) else "127.0.0.1"
    return host, consortium.listen_port or consortium.port


def configure_console(lead: LeadFolder) -> None:
    path = lead.console / "startup" / "fed_admin.json"
    kit, (host, port) = _read(path), home_address(lead.consortium())
    if (kit["admin"]["host"], kit["admin"]["port"]) != (host, port):
        _write(path, kit | {"admin": kit["admin"] | {"host": host, "port": port}})


def _use_listen_port(lead: LeadFolder) -> None:
    consortium, path = lead.consortium(), lead.workspace / "startup" / "fed_server.json"
    if consortium.listen_port:
        kit = _read(path)
        kit["servers"][0]["service"]["target"] = f"{consortium.host}:{consortium.listen_port}"
        kit["servers"][0]["admin_port"] = consortium.listen_port
        _write(path, kit)


def configure_server(lead: LeadFolder) -> None:
    _use_listen_port(lead)
    workspace = lead.workspace
    resources, stores = _shipped(workspace), workspace.absolute() / "stores"
    resources["servers"][0] |= {
        "max_num_clients": MOST_SITES,
        "heart_beat_timeout": _HEARTBEAT_TIMEOUT,
        "admin_timeout": 60.0,
    }
    # As shipped, both stores lie in the temporary folder that all users share.
    storage = resources["snapshot_persistor"]["args"]["storage"]
    storage["args"]["root_dir"] = str(stores / "snapshots")
    components = {each["id"]: each for each in resources["components"]}
    components["job_manager"]["args"]["uri_root"] = str(stores / "jobs")
    components["process_launcher"]["path"] = _LAUNCHER
    components["job_scheduler"]["args"] |= {"max_schedule_count": 3, "min_schedule_interval": 2}
    _configure(workspace, _CONTROLLER, resources)


def write_job(folder: Path, run: str, attempt: str, identities: Sequence[str]) -> None:
    """Write our one job: three JSON files and no code. The requests travel as messages."""
    controller = {"id": "run", "path": _CONTROLLER, "args": {"run": run, "attempt": attempt}}
    server = {"format_version": 2, "dead_client_grace_period": 5, "workflows": [controller]}
    places = ["server", *identities]
    _write(folder / "meta.json", {"name": run, "min_clients": 1, "deploy_map": {"app": places}})
    _write(folder / "app" / "config" / "config_fed_server.json", server)
    _write(folder / "app" / "config" / "config_fed_client.json", SITE_JOB)
