"""Admission to the server: only the keys of today's members get in, or stay in.

FLARE trusts any certificate that the root ever signed. Its ``disable_client`` needs a running
server, and leaves a site's connection and its running job as they are.
"""

import asyncio
import json
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web
from nvflare.fuel.f3.drivers.aio_http_driver import AioHttpDriver
from nvflare.fuel.hci.security import get_certificate_common_name

from feddose.consortium.flare.courier import QUERY
from feddose.consortium.flare.kits import LEAD_USER
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.outbox import Outbox, Report
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.study.limits import MEGABYTE

_LOOK_EVERY = 0.2


def _list(lead: LeadFolder) -> Path:
    return lead.workspace / "connections.json"


def connected_since(lead: LeadFolder) -> dict[str, float]:
    """For each identity with an open connection, when its oldest was made."""
    try:
        return dict(json.loads(_list(lead).read_bytes()))
    except (OSError, ValueError):
        return {}


class _Admission:
    def __init__(self, lead: LeadFolder) -> None:
        self._lead = lead
        self._welcome: set[str] = set()
        self._sites: dict[str, str] = {}
        self._outbox = Outbox(lead)
        self._open: dict[Any, tuple[str, float]] = {}
        self._listed: dict[str, float] | None = None
        self._watch: asyncio.Task[None] | None = None

    def look(self) -> None:
        try:
            consortium = self._lead.consortium()
            self._sites = {name: site for site, name in consortium.identities().items()}
            self._welcome = {LEAD_USER, consortium.host, *self._sites}
        except (InputError, OSError):
            # Without the list of members, nobody is one.
            self._welcome = set()
        for transport, (name, _) in list(self._open.items()):
            if name not in self._welcome:
                transport.abort()
                del self._open[transport]
        oldest = dict(reversed(self._open.values()))
        if oldest != self._listed:
            with suppress(OSError):
                write_atomically(_list(self._lead), json.dumps(oldest), durable=False)
                self._listed = oldest

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self.look()

    async def _deliver(self, site: str, request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=MEGABYTE).read()
            plan = self._outbox.next_plan(site, Report.model_validate_json(body))
        except (ValueError, OSError):
            raise web.HTTPBadRequest from None
        return web.Response(body=plan, status=HTTPStatus.OK if plan else HTTPStatus.NO_CONTENT)

    async def serve(self, request: web.Request, handler: Any) -> Any:
        self._watch = self._watch or asyncio.create_task(self._keep_looking())
        name = get_certificate_common_name(request.get_extra_info("peercert"))
        self.look()
        if name not in self._welcome:
            raise web.HTTPForbidden(reason="This key was revoked or replaced")
        if QUERY in request.query and name in self._sites:
            return await self._deliver(self._sites[name], request)
        self._open[transport := request.transport] = name, time.time()
        try:
            return await handler(request)
        finally:
            self._open.pop(transport, None)


def guard_server(lead: LeadFolder) -> None:
    admission, shipped = _Admission(lead), AioHttpDriver._websocket_handler
    admission.look()

    async def guarded(driver: Any, request: web.Request) -> Any:
        return await admission.serve(request, lambda asked: shipped(driver, asked))

    AioHttpDriver._websocket_handler = guarded
