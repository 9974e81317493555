"""Starting a server or a site, and leaving no process of it behind."""

import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from feddose.consortium.flare import certificates
from feddose.consortium.flare.route import is_loopback, route_of
from feddose.consortium.flare.settings import configure_server, configure_site, home_address
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.membership import Consortium
from feddose.core.cache import cache_folder
from feddose.core.errors import InputError


def kill_descendants(pid: int) -> None:
    """Kill a process's descendants. FLARE's jobs have their own sessions, outside its group."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


def _stop(process: subprocess.Popen[bytes]) -> None:
    # Frozen first, so that it starts no job between the listing and the kill.
    process.send_signal(signal.SIGSTOP)
    if process.poll() is None:
        kill_descendants(process.pid)
    process.kill()


def _require_port(consortium: Consortium) -> None:
    """Refuse a port that is taken on any address, which FLARE would retry without a word."""
    host, port = home_address(consortium)
    everywhere = [(socket.AF_INET, "0.0.0.0"), (socket.AF_INET6, "::")]
    for family, address in [(socket.AF_INET, host)] if is_loopback(consortium.host) else everywhere:
        try:
            socket.create_server((address, port), family=family).close()
        except OSError as error:
            # A machine need not have IPv6.
            if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                raise InputError(
                    f"The server cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                    f"ss -ltnp 'sport = :{port}' shows what holds it."
                ) from None


def _prepare(folder: LeadFolder | SiteFolder) -> list[str]:
    """Write FLARE's configuration, and return the arguments of ``launch``."""
    certificates.require_valid(folder)
    if isinstance(folder, LeadFolder):
        _require_port(folder.consortium())
        configure_server(folder)
        return ["server"]
    configure_site(folder.workspace, proxied=route_of(folder).proxy is not None)
    identity = certificates.credential(certificates.read(folder.certificate)).identity
    return ["client", f"uid={identity}"]


@contextmanager
def process_lock(folder: LeadFolder | SiteFolder, fix: str = "") -> Iterator[None]:
    """Hold the lock of the folder's process, which a change of its key needs too."""
    lock = FileLock(folder.root / "process.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder.root} is running already. {fix}".strip()) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def running(
    folder: LeadFolder | SiteFolder, output: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the folder's process. It ends with the block, or with this process if that dies."""
    if not folder.workspace.is_dir():
        raise InputError(f"{folder.root} has not joined yet. Run feddose consortium join first.")
    if any(character.isspace() for character in sys.executable):
        raise InputError(f"FLARE cannot start {sys.executable}. Install in a path without spaces.")
    with ExitStack() as stack:
        stack.enter_context(process_lock(folder))
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "feddose.consortium.flare.launch", *_prepare(folder)],
            cwd=folder.workspace,
            env=os.environ | {"FEDDOSE_CACHE": str(cache_folder().parent.absolute())},
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(output.open("ab")) if output else None,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(_stop, process)
        yield process
