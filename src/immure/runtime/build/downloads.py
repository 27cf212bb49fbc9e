"""Fetch the file of an `ADD URL`. Each request, and each redirect, passes the task's gate as a sandbox's would."""

import contextlib
import hashlib
import http.client
import urllib.parse
from collections.abc import Iterator
from typing import IO

from immure import text
from immure.errors import ImmureError
from immure.network.decisions import NetworkGate
from immure.network.own_requests import OwnConnections
from immure.policy import hosts
from immure.runtime.build.copying import over_the_limit
from immure.runtime.features.credentials import leases_of
from immure.runtime.task import TaskRuntime

_PORTS = {"http": 80, "https": 443}
_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10
_BLOCK = 1 << 16
#: Seconds for which a server may stay silent.
_PATIENCE = 300


def fetch(task: TaskRuntime, url: str, file: IO[bytes], most: int) -> str:
    """Write what a URL holds to `file`, up to `most` bytes, and return its digest."""
    for _ in range(_MAX_REDIRECTS):
        with _get(task, url) as response:
            if response.status in _REDIRECTS and (location := response.getheader("Location")):
                url = urllib.parse.urljoin(url, location)
                continue
            if response.status != 200:
                raise http.client.HTTPException(f"the server answered {response.status}")
            digest = hashlib.sha256()
            while block := response.read1(_BLOCK):
                task.require_running()
                digest.update(block)
                file.write(block)
                if file.tell() > most:
                    raise over_the_limit(most)
            if response.length:
                raise http.client.HTTPException("the server broke off")
            return f"sha256:{digest.hexdigest()}"
    raise ImmureError(f"the server redirected more than {_MAX_REDIRECTS} times")


@contextlib.contextmanager
def _get(task: TaskRuntime, url: str) -> Iterator[http.client.HTTPResponse]:
    try:
        parts = urllib.parse.urlsplit(url)
        host, port = hosts.normalise(parts.hostname or ""), parts.port or _PORTS[parts.scheme]
        if parts.username or parts.scheme not in _PORTS:
            raise ValueError
    except (ValueError, KeyError):
        raise ImmureError("the URL, or one that it leads to, must be HTTP or HTTPS, with no user's name") from None
    target = urllib.parse.quote(urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, "")), "%/?&=:@+,;!$*")
    gate = NetworkGate(task.gate, 0, leases_of(task))
    try:
        with (
            contextlib.closing(OwnConnections(gate, host, port, is_tls=parts.scheme == "https")) as connections,
            connections.open() as sock,
            contextlib.closing(http.client.HTTPConnection(host, port)) as client,
        ):
            sock.settimeout(_PATIENCE)
            client.sock = sock
            client.request("GET", target, headers={"Host": parts.netloc, "User-Agent": "immure", "Connection": "close"})
            with client.getresponse() as response:
                yield response
    except (OSError, http.client.HTTPException, ValueError) as error:
        # The gate is asked for the reason, since a server could imitate the proxy's own responses.
        for denial in gate.denials():
            raise ImmureError(f"denied {denial.resource}: {denial.reason}", fix=denial.fix) from None
        reason = next(iter(gate.failures.values()), None) or text.clipped(str(error), 200)
        raise ImmureError(f"cannot fetch from {hosts.with_port(host, port)}: {reason}") from None
