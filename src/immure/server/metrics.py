"""The server's figures, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping

from immure.api import board
from immure.record import store
from immure.server.service import Service

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(service: Service) -> str:
    """A key's name has no character that would need an escape."""
    fleet = service.fleet
    live = Counter(
        f'{{key="{each.account.key.id}",state="{"paused" if each.is_paused else "running"}"}}'
        for each in fleet.live.values()
    )
    quotas = {f'{{key="{each.key.id}"}}': each.key.quotas.sandboxes for each in service.accounts.all("tenant")}
    answers = {f'{{status="{status}"}}': count for status, count in service.answers.items()}
    starts = {"_count": fleet.started, "_sum": fleet.seconds_starting}
    return "".join(
        (
            *_family("sandboxes", "gauge", "Sandboxes that the server keeps.", live),
            *_family("sandboxes_quota", "gauge", "How many a key may have, once it has been used.", quotas),
            *_family("sandbox_start_seconds", "summary", "Time taken to start sandboxes.", starts),
            *_family("requests_total", "counter", "Requests, by the status of their answer.", answers),
            *_family("questions", "gauge", "Questions that wait for a person.", {"": len(store.names(board.FOLDER))}),
        )
    )


def _family(name: str, kind: str, meaning: str, samples: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP immure_{name} {meaning}\n# TYPE immure_{name} {kind}\n"
    yield from (f"immure_{name}{rest} {value}\n" for rest, value in sorted(samples.items()))
