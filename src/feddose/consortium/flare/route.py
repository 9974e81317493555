"""A site's way to the server: through which proxy, and whether it is open."""

import asyncio
import ipaddress
import json
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from feddose.consortium.shared.folders import SiteFolder
from feddose.core.errors import DamagedFileError, InputError

_SECONDS = 10.0
#: OpenSSL's codes for a certificate that is not valid yet, and one that no longer is.
_OUT_OF_DATE = 9, 10
#: Its codes for a certificate of another name, and of another address.
_OF_ANOTHER = 62, 64


class ShutOutError(InputError):
    """The server knows the certificate, and no longer takes its key."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Route:
    """The server's address, and the proxy through which a site dials it."""

    host: str
    port: int
    proxy: URL | None

    def __str__(self) -> str:
        through = f" through the proxy {self.proxy.host}:{self.proxy.port}" if self.proxy else ""
        return f"{self.host}:{self.port}{through}"


def _proxy(host: str, port: int) -> URL | None:
    named = urllib.request.getproxies().get("https")
    if not named or is_loopback(host) or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    try:
        proxy = URL(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.host and proxy.port:
            return proxy
    except ValueError:
        pass
    # Its text may hold a password.
    raise InputError(
        "https_proxy is not of the form http://HOST:PORT, the only kind that a site can use. Ask "
        f"IT for one that allows CONNECT to {host}:{port}, or add {host} to no_proxy."
    )


def server_of(folder: SiteFolder) -> tuple[str, int]:
    """Return the server's host and port, from the site's start-up kit."""
    path = folder.workspace / "startup" / "fed_client.json"
    try:
        host, port = json.loads(path.read_bytes())["servers"][0]["service"]["target"].split(":")
        return host, int(port)
    except (OSError, ValueError, LookupError):
        raise DamagedFileError(f"{path} is damaged or missing. Restore it from a backup.") from None


def route_of(folder: SiteFolder) -> Route:
    host, port = server_of(folder)
    return Route(host, port, _proxy(host, port))


def use_proxy(folder: SiteFolder) -> None:
    """Make FLARE dial through the proxy, which it never does itself. TLS stays end to end."""
    if proxy := route_of(folder).proxy:
        aiohttp.ClientSession = partial(aiohttp.ClientSession, proxy=proxy)  # type: ignore[misc,assignment]


def _context(folder: SiteFolder) -> ssl.SSLContext:
    key = folder.certificate.with_suffix(".key")
    try:
        context = ssl.create_default_context(cafile=folder.root_certificate)
        context.load_cert_chain(folder.certificate, key)
    except OSError:
        raise DamagedFileError(
            f"{key} or its certificate is damaged or missing. Restore it from a backup, or run "
            "feddose consortium renew with --new-keys."
        ) from None
    return context


@asynccontextmanager
async def dialling(folder: SiteFolder, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
    """Make one request to the server, with the site's key."""
    route, context = route_of(folder), _context(folder)
    url = f"https://{route.host}:{route.port}/f3"
    # The limit is on silence, so that a large plan can cross a slow link.
    limit = aiohttp.ClientTimeout(connect=_SECONDS, sock_read=_SECONDS)
    async with (
        aiohttp.ClientSession(timeout=limit) as session,
        session.get(url, ssl=context, proxy=route.proxy, allow_redirects=False, **options) as reply,
    ):
        yield reply


async def _ask(folder: SiteFolder) -> tuple[int, str | None]:
    async with dialling(folder) as response:
        return response.status, response.headers.get("Date")


def why_unreachable(error: Exception, route: Route) -> str:
    """Explain a failed connection, with what to ask of IT or of the lead."""
    target = f"{route.host}:{route.port}"
    allow = f"Ask IT to allow outbound TCP to {target}"
    match error:
        case aiohttp.ClientHttpProxyError(status=HTTPStatus.PROXY_AUTHENTICATION_REQUIRED):
            return "the proxy wants a login. Set https_proxy=http://USER:PASSWORD@HOST:PORT."
        case aiohttp.ClientHttpProxyError():
            return (
                f"the proxy answers {error.status}. Ask IT to allow CONNECT to {target}, and the "
                "lead whether the server is running."
            )
        case aiohttp.ClientConnectorCertificateError():
            if (code := getattr(error.certificate_error, "verify_code", None)) in _OF_ANOTHER:
                return (
                    f"what answers has a certificate of this consortium, but is not {route.host}. "
                    "Tell the lead, and ask IT where that name leads."
                )
            if code in _OUT_OF_DATE:
                return (
                    "the server's certificate is out of date by this machine's clock. Ask IT to "
                    "check the clock, and the lead to run feddose consortium renew."
                )
            return (
                "what answers has no certificate of this consortium. Ask IT to exempt "
                f"{target} from TLS inspection."
            )
        case aiohttp.ClientConnectorSSLError():
            return f"what answers does not speak TLS. {allow}, without inspection."
        case aiohttp.ClientConnectorError() if route.proxy and error.host == route.proxy.host:
            return "the proxy cannot be reached. Ask IT for its address, and set https_proxy."
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return f"the name is unknown here. Ask IT to resolve {route.host}, or for a proxy."
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return (
                f"the connection is refused. Ask the lead whether the server runs. If so: {allow}."
            )
        case aiohttp.ClientConnectorError() | TimeoutError():
            return f"nothing answers. {allow}, or for a proxy to set as https_proxy."
    return (
        "the connection was cut after it opened, as when the server refuses a certificate. If "
        f"this site's is valid, ask the lead to check the server's clock. If that is right: "
        f"{allow}."
    )


def knock(folder: SiteFolder) -> float | None:
    """Reach the server as the site does. Returns by how many seconds our clock is ahead of its."""
    route = route_of(folder)
    try:
        status, date = asyncio.run(_ask(folder))
    except (aiohttp.ClientError, OSError) as error:
        raise InputError(f"No route to {route}: {why_unreachable(error, route)}") from None
    if status == HTTPStatus.FORBIDDEN:
        raise ShutOutError(
            f"The server at {route} refuses this site's key, which was revoked or replaced. Ask "
            "the lead. To come back, run feddose consortium renew with --new-keys."
        )
    return (datetime.now(UTC) - parsedate_to_datetime(date)).total_seconds() if date else None
