"""The classes that FLARE loads. A job may name two: the server's, and a site's.

They import the numerical code late, because FLARE gives a job little time to come up. Requests go
as auxiliary messages, which are pushed, where FLARE's tasks would have every site poll for them.
"""

import shlex
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.impl.controller import Controller
from nvflare.apis.job_launcher_spec import JobProcessArgs
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.app_common.job_launcher.server_process_launcher import ServerProcessJobLauncher

from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.runs import RunFolder

if TYPE_CHECKING:
    from feddose.consortium.shared.messages import Answer
    from feddose.consortium.site.gate import Gate

_PING, _REQUEST = "feddose.ping", "feddose.request"
_PING_SECONDS = 2.0
_MEMBERS_EVERY = 0.2


def _folder_of(context: Any) -> Path:
    """Return the lead's or the site's folder, in which FLARE's workspace lies."""
    return Path(context.get_workspace().get_root_dir()).resolve().parent


class SiteExecutor(Executor):  # type: ignore[misc]
    """A job's part at a site. It hands each request to the site's gate."""

    def __init__(self) -> None:
        super().__init__()
        self._gate: Gate | None = None
        self._opening = threading.Lock()

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.START_RUN:
            self._folder = SiteFolder(_folder_of(fl_ctx))
            engine = fl_ctx.get_engine()
            engine.register_aux_message_handler(_REQUEST, self._answer)
            engine.register_aux_message_handler(_PING, lambda **_: make_reply(ReturnCode.OK))
        elif event_type == EventType.END_RUN and self._gate:
            self._gate.wait()

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        return make_reply(ReturnCode.TASK_UNKNOWN)

    def _answer(self, topic: str, request: Any, fl_ctx: Any) -> Any:
        with self._opening:
            from feddose.consortium.site.gate import Gate

            self._gate = self._gate or Gate(self._folder)
        answer = self._gate.answer(_bytes(request.get("body")))
        return Shareable({"request": answer.request, "body": answer.body})


def _bytes(value: object) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else b""


class _FlareConnection:
    """The ``Connection`` through which a job at the server reaches the sites."""

    def __init__(self, controller: Any, engine: Any, abort_signal: Any, lead: LeadFolder) -> None:
        self._lead, self._identities = lead, lead.consortium().identities()
        self._members, self._read_at = self._identities, time.monotonic()
        self._controller, self._engine, self._abort_signal = controller, engine, abort_signal
        self._in_job = {client.name for client in engine.get_participating_clients().values()}
        self._reached: set[str] = set()

    def _send(self, site: str, topic: str, content: dict[str, bytes], seconds: float) -> Any:
        target = self._identities[site]
        with self._engine.new_context() as context:
            replies = self._engine.send_aux_request(
                [target], topic, Shareable(content), seconds, context, optional=True
            )
        reply = replies.get(target)
        return reply if reply is not None and reply.get_return_code() == ReturnCode.OK else None

    def call(self, site: str, body: bytes, seconds: float) -> "Answer | None":
        from feddose.consortium.shared.messages import Answer

        # A message to a job that is not up yet is lost, and would be waited for in full.
        if site not in self._reached and self._send(site, _PING, {}, _PING_SECONDS) is None:
            return None
        reply = self._send(site, _REQUEST, {"body": body}, seconds)
        if reply is None:
            self._reached.discard(site)
            return None
        self._reached.add(site)
        return Answer(str(reply.get("request")), _bytes(reply.get("body")))

    def is_gone(self, site: str) -> bool:
        name = self._identities.get(site)
        # A key that is revoked or replaced in mid-run ends its part in this job.
        if time.monotonic() - self._read_at > _MEMBERS_EVERY:
            self._members, self._read_at = self._lead.consortium().identities(), time.monotonic()
        if name != self._members.get(site):
            return True
        return name not in self._in_job or bool(self._controller.get_client_disconnect_time(name))

    def is_closed(self) -> bool:
        return bool(self._abort_signal.triggered)


class RunController(Controller):  # type: ignore[misc]
    """A job's part at the server. It conducts one attempt at a run."""

    def __init__(self, run: str, attempt: str) -> None:
        super().__init__()
        self._run, self._attempt = run, attempt

    def start_controller(self, fl_ctx: Any) -> None:
        """FLARE requires it. All happens in ``control_flow``."""

    def stop_controller(self, fl_ctx: Any) -> None:
        """FLARE requires it."""

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        from feddose.consortium.lead.conduct import conduct

        lead = LeadFolder(_folder_of(fl_ctx))
        connection = _FlareConnection(self, fl_ctx.get_engine(), abort_signal, lead)
        conduct(RunFolder(lead.runs / self._run), self._attempt, connection)


class QuotingLauncher(ServerProcessJobLauncher):  # type: ignore[misc]
    """Starts a job's process. FLARE's own would split the lead's folder name at its spaces."""

    def get_command(self, job_meta: Any, fl_ctx: Any) -> str:
        arguments = fl_ctx.get_prop(FLContextKey.JOB_PROCESS_ARGS)
        flag, path = arguments[JobProcessArgs.APP_ROOT]
        arguments[JobProcessArgs.APP_ROOT] = flag, shlex.quote(path)
        return str(super().get_command(job_meta, fl_ctx))
