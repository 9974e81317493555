"""The lead's session with its server."""

import logging
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.flare_api import new_secure_session

from feddose.consortium.flare.admission import connected_since
from feddose.consortium.flare.certificates import require_valid
from feddose.consortium.flare.confinement import keep_address_private
from feddose.consortium.flare.kits import LEAD_USER
from feddose.consortium.flare.settings import configure_console, home_address, write_job
from feddose.consortium.shared.folders import LeadFolder
from feddose.core.errors import FederationError
from feddose.core.progress import Progress, silent

_COMMAND_SECONDS = 60.0
_RETRY_EVERY = 0.3
#: In seconds. A site's heart beats every 10, and a cut cable closes no connection.
_SILENCE = 25.0


@contextmanager
def _asking() -> Iterator[None]:
    """FLARE prints as it goes, and raises classes without a common base."""
    try:
        with redirect_stdout(StringIO()):
            yield
    except Exception as error:
        raise FederationError(f"The server did not take the command: {error!r}.") from error


class Console:
    """The lead's commands to its running server."""

    def __init__(self, session: Any, lead: LeadFolder) -> None:
        self.session, self._lead = session, lead

    def connected(self, sites: Sequence[str]) -> list[str]:
        """Name those of ``sites`` that are connected now."""
        # FLARE lists a dead site for a minute, so its connection and heartbeat decide.
        with _asking():
            clients = self.session.get_connected_client_list()
        since, lately = connected_since(self._lead), time.time() - _SILENCE
        present = {
            each.name
            for each in clients
            if each.name in since and each.last_connect_time >= max(since[each.name], lately)
        }
        identities = self._lead.consortium().identities()
        return [site for site in sites if identities.get(site) in present]

    def submit(self, run: str, attempt: str, sites: Sequence[str]) -> str:
        """Submit a job for one attempt at a run, and return the job's id."""
        members = self._lead.consortium().identities()
        identities = [members[site] for site in sites if site in members]
        with tempfile.TemporaryDirectory() as scratch, _asking():
            write_job(Path(scratch) / "job", run, attempt, identities)
            return str(self.session.submit_job(str(Path(scratch) / "job")))

    def ending(self, job: str) -> str | None:
        """Say how a job ended, in FLARE's words, if it has."""
        with _asking():
            meta = self.session.get_job_meta(job)
        if not meta["status"].startswith("FINISHED"):
            return None
        details = meta.get("job_deploy_detail") or meta.get("schedule_history", [])[-2:]
        return "; ".join([meta["status"], *details])


def _log_in(lead: LeadFolder, seconds: float, progress: Progress) -> Any:
    consortium, deadline = lead.consortium(), time.monotonic() + seconds
    while True:
        try:
            # FLARE takes its whole timeout to notice that nothing listens.
            socket.create_connection(home_address(consortium), seconds).close()
            with _asking():
                kit = str(lead.console.absolute())
                return new_secure_session(
                    LEAD_USER, kit, timeout=seconds, command_timeout=_COMMAND_SECONDS
                )
        except (OSError, FederationError) as error:
            if time.monotonic() > deadline:
                raise FederationError(
                    f"The server at {consortium.host}:{consortium.port} does not answer. Start "
                    "it with feddose consortium start."
                ) from error
        progress("Waiting for the server", 0, 1)
        time.sleep(_RETRY_EVERY)


@contextmanager
def open_console(
    lead: LeadFolder, seconds: float, progress: Progress = silent
) -> Iterator[Console]:
    """Log in to the server, which gets ``seconds`` to answer, or raise ``FederationError``."""
    require_valid(lead)
    configure_console(lead)
    keep_address_private()
    # Its connections warn as they close, which would otherwise reach standard error.
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)
    session = _log_in(lead, seconds, progress)
    try:
        yield Console(session, lead)
    finally:
        with suppress(FederationError), _asking():
            session.close()
