"""E2B's routes for sandboxes' metrics."""

import math
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.services import web
from immure.services.e2b import entry
from immure.services.hosting import service
from immure.services.hosting.usage import Figures
from immure.services.web import Refusal

MAX_NAMED = 100

_UnixTime = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Range(msgspec.Struct):
    start: _UnixTime = 0
    end: _UnixTime | None = None


def _metric(moment: int, figures: Figures) -> dict[str, object]:
    return {
        "timestamp": datetime.fromtimestamp(moment, UTC),
        "timestampUnix": moment,
        "cpuCount": figures.cores,
        "cpuUsedPct": figures.cpu_percent,
        "memUsed": figures.memory,
        "memTotal": figures.memory_limit,
        "memCache": figures.cache,
        "diskUsed": figures.disk,
        "diskTotal": figures.disk_limit,
    }


async def of_one(request: Request) -> Response:
    hosted = entry.owned(request)
    wanted = web.query(request, _Range)
    end = math.inf if wanted.end is None else wanted.end
    if wanted.start > end:
        raise Refusal(400, "`start` is after `end`")
    history = await service.of(request).usage.history(hosted)
    return web.answer([_metric(*sample) for sample in history.between(wanted.start, end)])


async def latest_of_several(request: Request) -> Response:
    """Answer for the running sandboxes that are named. Another tenant's is left out, as is one that does not exist."""
    shared, account = service.of(request), entry.account(request)
    names = set(request.query_params.get("sandbox_ids", "").split(",")) - {""}
    if not 0 < len(names) <= MAX_NAMED:
        raise Refusal(400, f"`sandbox_ids` names 1 to {MAX_NAMED} sandboxes, with commas between them")
    found = {}
    for hosted in shared.fleet.of(account):
        if hosted.id in names and not hosted.is_paused and (latest := (await shared.usage.history(hosted)).latest):
            found[hosted.id] = _metric(*latest)
    return web.answer({"sandboxes": found})


#: These must come before the route of one sandbox, which would take `metrics` for an id.
ROUTES = [Route("/sandboxes/metrics", latest_of_several), Route("/sandboxes/{sandbox}/metrics", of_one)]
