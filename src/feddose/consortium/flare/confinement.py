"""What we take away from FLARE, beyond what its configuration can.

A site checks its authorisation file only when the server's message asks it to. So the commands
that the file denies are removed from the site's process as well.
"""

import io
import json
import re
import zipfile
from typing import Any

from nvflare.private.admin_defs import error_reply
from nvflare.private.defs import RequestHeader
from nvflare.private.fed import authenticator
from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors
from nvflare.private.fed.client.training_cmds import DeployProcessor

from feddose.consortium.flare.settings import SITE_JOB
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.site.audit import AuditLog, LogEntry, Parcel

_NEEDED_COMMANDS = {
    "AbortAppProcessor",
    "CancelResourceProcessor",
    "CheckResourceProcessor",
    "ClientStatusProcessor",
    "NotifyJobStatusProcessor",
    "StartJobProcessor",
}
_SITE_CONFIG = "config/config_fed_client.json"
_JOB_FILE = re.compile(
    r"(config/)?(config_fed_(client|server)\.json|\.__nvfl_sig\.json|\.__nvfl_submitter\.crt|)"
)
_JOB_ID = re.compile(r"[0-9a-f-]{36}")
_LARGEST_JOB = 100_000
FOREIGN_JOB = "refused a job that is not FedDOSE's own"


def keep_address_private() -> None:
    """Stop FLARE from telling the server a member's local address, which it finds by dialling."""
    authenticator._get_client_ip = lambda: "127.0.0.1"


def is_our_job(archive: bytes) -> bool:
    """Whether a deployed job is our fixed configuration, its signatures, and nothing else."""
    if len(archive) > _LARGEST_JOB:
        return False
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as job:
            names = job.namelist()
            return (
                len(set(names)) == len(names)
                and all(_JOB_FILE.fullmatch(name) for name in names)
                and "config_fed_client.json" not in names
                and sum(each.file_size for each in job.infolist()) <= _LARGEST_JOB
                and json.loads(job.read(_SITE_CONFIG)) == SITE_JOB
            )
    except (zipfile.BadZipFile, LookupError, ValueError, RuntimeError):
        return False


class _OurJobOnly(DeployProcessor):  # type: ignore[misc]
    def __init__(self, log: AuditLog) -> None:
        super().__init__()
        self._log = log

    def process(self, req: Any, app_ctx: Any) -> Any:
        archive = bytes(req.body)
        if is_our_job(archive) and _JOB_ID.fullmatch(str(req.get_header(RequestHeader.JOB_ID))):
            return super().process(req, app_ctx)
        job = Parcel.of("Job", archive)
        self._log.append(LogEntry(event="refused", request=job, outcome=FOREIGN_JOB))
        return error_reply(FOREIGN_JOB)


def confine_site(folder: SiteFolder) -> None:
    """Leave this process only the commands that our own job needs."""
    shipped = ClientRequestProcessors.request_processors
    shipped[:] = [each for each in shipped if type(each).__name__ in _NEEDED_COMMANDS]
    shipped.append(_OurJobOnly(AuditLog(folder.audit_log)))
