"""A site fetches new plans, by the route and the key of its other traffic."""

import asyncio
import shlex
import time
from http import HTTPStatus

import aiohttp

from feddose.consortium.flare.route import dialling, route_of, why_unreachable
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.outbox import LARGEST_PLAN
from feddose.consortium.site.inbox import receive, report_of
from feddose.core.errors import InputError

#: Marks the request, since FLARE's server has one path and one method.
PLANS_QUERY = "plans"
_SECONDS_BETWEEN = 5.0


async def _next_plan(folder: SiteFolder) -> bytes | None:
    report = report_of(folder).model_dump_json()
    async with dialling(folder, params=PLANS_QUERY, data=report, auto_decompress=False) as response:
        size = response.content_length
        if response.status == HTTPStatus.NO_CONTENT:
            return None
        if response.status != HTTPStatus.OK:
            raise InputError(f"the server answers {response.status}. Ask the lead why.")
        if not size or size > LARGEST_PLAN:
            raise InputError(
                f"the server offers a plan that is not of 1 to {LARGEST_PLAN:,} bytes."
            )
        return await response.content.readexactly(size)


def fetch_plans(folder: SiteFolder) -> str:
    """Take every plan that waits at the server. Returns why that failed, if it did."""
    try:
        while (plan := asyncio.run(_next_plan(folder))) and (digest := receive(folder, plan)):
            command = shlex.join(
                ["feddose", "consortium", "preview", str(folder.root), digest[:16]]
            )
            print(f"A plan waits: {command}", flush=True)
    except (aiohttp.ClientPayloadError, EOFError):
        return "a plan was cut off on its way."
    except (aiohttp.ClientError, TimeoutError) as error:
        return why_unreachable(error, route_of(folder))
    except (OSError, ValueError) as error:
        return str(error)
    return ""


def keep_fetching(folder: SiteFolder) -> None:
    """Fetch plans for ever. A failure is told once, and not at every try."""
    told = ""
    while True:
        if (failure := fetch_plans(folder)) and failure != told:
            print(f"New plans cannot be fetched, and the site keeps trying: {failure}", flush=True)
        told = failure
        time.sleep(_SECONDS_BETWEEN)
