"""The server's figures, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping

from immure.runtime.approvals import pending
from immure.services.hosting.service import Service
from immure.state import store

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(service: Service) -> str:
    """Return the metrics page. Labels need no escaping, since a key's name has only plain characters."""
    fleet = service.fleet
    live = Counter(f'{{key="{each.account.key.id}",state="{each.state}"}}' for each in fleet.live.values())
    quotas = {f'{{key="{each.key.id}"}}': each.key.quotas.sandboxes for each in service.accounts.all("tenant")}
    responses = {f'{{status="{status}"}}': count for status, count in service.responses.items()}
    starts = {"_count": fleet.started, "_sum": fleet.seconds_starting}
    return "".join(
        (
            *_family("sandboxes", "gauge", "Sandboxes that the server keeps.", live),
            *_family("sandboxes_quota", "gauge", "How many a key may have, once it has been used.", quotas),
            *_family("sandbox_start_seconds", "summary", "Time taken to start sandboxes.", starts),
            *_family("requests_total", "counter", "Requests, by the status of their answer.", responses),
            *_family("questions", "gauge", "Questions that wait for a person.", {"": len(store.names(pending.FOLDER))}),
        )
    )


def _family(name: str, kind: str, meaning: str, samples: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP immure_{name} {meaning}\n# TYPE immure_{name} {kind}\n"
    yield from (f"immure_{name}{rest} {value}\n" for rest, value in sorted(samples.items()))
