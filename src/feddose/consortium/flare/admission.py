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

from feddose.consortium.flare.courier import PLANS_QUERY
from feddose.consortium.flare.kits import LEAD_USER
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.outbox import Outbox, SiteReport
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.study.limits import MEGABYTE

_REFRESH_SECONDS = 0.2


def _connections_file(lead: LeadFolder) -> Path:
    return lead.workspace / "connections.json"


def connected_since(lead: LeadFolder) -> dict[str, float]:
    """Return when each connected identity's oldest connection was made, in Unix time."""
    try:
        return dict(json.loads(_connections_file(lead).read_bytes()))
    except (OSError, ValueError):
        return {}


class _Doorkeeper:
    """Stands before FLARE's one handler, and also serves the sites their plans."""

    def __init__(self, lead: LeadFolder) -> None:
        self._lead = lead
        #: The identities that may connect, and the site of each that is a site's.
        self._welcome: set[str] = set()
        self._sites: dict[str, str] = {}
        self._outbox = Outbox(lead)
        #: The identity and the start of each open connection.
        self._open: dict[Any, tuple[str, float]] = {}
        self._listed: dict[str, float] | None = None
        self._watch: asyncio.Task[None] | None = None

    def refresh(self) -> None:
        """Read the members again, cut off whoever is none, and note who is connected."""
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
                write_atomically(_connections_file(self._lead), json.dumps(oldest), durable=False)
                self._listed = oldest

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            self.refresh()

    async def _deliver(self, site: str, request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=MEGABYTE).read()
            plan = self._outbox.next_plan(site, SiteReport.model_validate_json(body))
        except (ValueError, OSError):
            raise web.HTTPBadRequest from None
        return web.Response(body=plan, status=HTTPStatus.OK if plan else HTTPStatus.NO_CONTENT)

    async def serve(self, request: web.Request, handler: Any) -> Any:
        self._watch = self._watch or asyncio.create_task(self._keep_refreshing())
        name = get_certificate_common_name(request.get_extra_info("peercert"))
        self.refresh()
        if name not in self._welcome:
            raise web.HTTPForbidden(reason="This key was revoked or replaced")
        if PLANS_QUERY in request.query and name in self._sites:
            return await self._deliver(self._sites[name], request)
        self._open[transport := request.transport] = name, time.time()
        try:
            return await handler(request)
        finally:
            self._open.pop(transport, None)


def guard_server(lead: LeadFolder) -> None:
    """Put the check of membership before every connection to this process's server."""
    doorkeeper, shipped = _Doorkeeper(lead), AioHttpDriver._websocket_handler
    doorkeeper.refresh()

    async def guarded(driver: Any, request: web.Request) -> Any:
        return await doorkeeper.serve(request, lambda asked: shipped(driver, asked))

    AioHttpDriver._websocket_handler = guarded
