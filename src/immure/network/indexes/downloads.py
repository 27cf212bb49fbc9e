"""Learn from an index where its files are, and whether it is on a private network.

A package's author can put any link on its page. So links are taken only from the page of the tool's own package, whose
makers the user already trusts. For any other package, only a redirect by the index's own server counts.
"""

import html
import json
import os
import re
import socket
import time
import urllib.parse
from collections.abc import Collection, Iterator

import msgspec

from immure import http_client, system_trust
from immure.network.indexes import rules
from immure.network.indexes.ceiling import Ceiling
from immure.network.indexes.index import Index, Origin
from immure.policy import addresses, hosts
from immure.policy.requests import RequestRule
from immure.workspace.git.redaction import STAND_IN

SECONDS = 6.0

_MAX_REDIRECTS = 4
_MAX_BYTES = 256 << 10
_PRIVATE = {"private", "loopback"}
_LINK = re.compile(r"""<a\s[^<>]*?href=["']([^"'#]+)""", re.IGNORECASE)
_FILE_OF_PIP = re.compile(r"/pip-\d[^/?]*\.(?:whl|tar\.gz)(?:\?|\Z)")
_TARBALL = re.compile(r'"tarball"\s*:\s*("[^"]+")')
#: The markers in a cargo registry's `dl`, filled in for a release of cargo itself.
_CRATE = {"crate": "cargo", "version": "0.1.0", "prefix": "ca/rg", "lowerprefix": "ca/rg", "sha256-checksum": "0" * 64}


class Server(msgspec.Struct):
    """A server that reading an index needs."""

    origin: Origin
    rules: list[str]
    #: The kinds of its addresses, such as "public" and "private".
    kinds: list[str] = []
    #: Whether the tool sends it the index's credential.
    takes_credential: bool = False

    @property
    def is_private(self) -> bool:
        return bool(_PRIVATE.intersection(self.kinds))

    @property
    def keeps_secrets(self) -> bool:
        """Whether a credential may travel there, as it may over TLS or to this machine."""
        return self.origin.is_tls or self.kinds == ["loopback"]


def own_server(index: Index) -> Server:
    """Describe an index's own server, as far as that needs no network."""
    host = index.origin.host
    kinds = _kinds_of(host) if hosts.is_local(host) or hosts.as_address(host) else []
    return Server(index.origin, rules.of_index(index), kinds, takes_credential=True)


def may_follow(index: Server, other: Server) -> bool:
    """Whether an index may lead to another server. That must be no nearer to this machine, and no less encrypted."""
    reachable = {"public", *(["private"] if index.is_private else []), *_PRIVATE.intersection(index.kinds)}
    return reachable.issuperset(other.kinds) and (other.keeps_secrets or not index.origin.is_tls)


def _kinds_of(host: str) -> list[str]:
    if hosts.is_local(host):
        return ["loopback"]
    try:
        found: Collection[str] = [str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError:  # Behind a proxy, often only the proxy can resolve it.
        found = []
    return sorted(set(map(addresses.classify, found)))


class Survey:
    """A few reading requests to one index. `servers` has what is known so far, with the index's own first."""

    def __init__(self, index: Index, authorization: str, ceiling: Ceiling) -> None:
        self._index, self._authorization, self._ceiling = index, authorization, ceiling
        self._deadline = time.monotonic() + SECONDS
        self._own = own_server(index)
        self.servers = [self._own]
        self.is_complete = False

    def run(self) -> None:
        self._own.kinds = _kinds_of(self._own.origin.host)
        steps = {"python": self._python, "npm": self._npm, "cargo": self._cargo}
        is_askable = STAND_IN not in self._index.url and {"public", *_PRIVATE}.issuperset(self._own.kinds)
        if not is_askable or self._index.kind not in steps:
            self.is_complete = bool(self._own.kinds)
            return
        try:
            steps[self._index.kind]()
        except (http_client.Unanswered, OSError, ValueError, RecursionError):
            return
        self.is_complete = True

    def _python(self) -> None:
        if files := list(filter(_FILE_OF_PIP.search, self._links(f"{self._index.url}/pip/", "pip"))):
            self._fetch(files[-1], "pip", most=0)
            return
        for page in list(self._links(f"{self._index.url}/", "/"))[:1]:
            package = page.rstrip("/").rpartition("/")[2]
            files = list(self._links(page, package)) if self._is_own(page) else []
            if own := list(filter(self._is_own, files)):
                self._fetch(own[-1], package, most=0)

    def _links(self, url: str, package: str) -> Iterator[str]:
        url, page = self._fetch(url, package, accept="text/html")
        return (urllib.parse.urljoin(url, html.unescape(link)) for link in _LINK.findall(page))

    def _npm(self) -> None:
        accept = "application/vnd.npm.install-v1+json, application/json"
        if tarball := _TARBALL.search(self._fetch(f"{self._index.url}/npm", "npm", accept=accept)[1]):
            self._fetch(json.loads(tarball[1]), "npm", most=0)

    def _cargo(self) -> None:
        config = json.loads(self._fetch(f"{self._index.url}/config.json", "config.json")[1])
        if not isinstance(config, dict) or not isinstance(template := config.get("dl"), str):
            return
        if server := self._admit(template, rules.of_crates(template)):
            server.takes_credential = config.get("auth-required") is True
            template += "" if "{" in template else "/{crate}/{version}/download"
            self._fetch(re.sub(r"\{([\w-]+)\}", lambda marker: _CRATE.get(marker[1], ""), template), "cargo", server, 0)

    def _is_own(self, url: str) -> bool:
        return url.startswith(("http://", "https://")) and Origin.of(url) == self._own.origin

    def _admit(self, url: str, allowed: list[str]) -> Server | None:
        """Add the server of a URL that the index gave, unless it is one that an index may not lead to."""
        origin = Origin.of(url)
        allowed = [str(RequestRule.read(rule)) for rule in allowed]
        if not self._ceiling.lists(origin):  # It is not even looked up. A task's refusal will name it.
            return None
        server = Server(origin, allowed, self._own.kinds if origin == self._own.origin else _kinds_of(origin.host))
        if not may_follow(self._own, server):
            return None
        self.servers.append(server)
        return server

    def _fetch(
        self, url: str, package: str, server: Server | None = None, most: int = _MAX_BYTES, accept: str = "*/*"
    ) -> tuple[str, str]:
        """Follow a URL of `package`, adding each server on the way. Returns the last URL, and its body's start."""
        for _ in range(_MAX_REDIRECTS):
            if server is None and url.startswith(f"{self._index.url}/") and most:
                server = self._own
            if not (server := server or self._admit(url, rules.of_sample(self._index, url, package))):
                break
            if not self._ceiling.allows(url, is_private=server.is_private):
                break
            headers = {"Accept": accept}
            if self._authorization and server.keeps_secrets and (server.takes_credential or self._is_own(url)):
                headers["Authorization"] = self._authorization
            with self._get(url, headers, server.origin) as response:
                if response.status in (401, 429) or response.status >= 500:
                    raise ConnectionError("the answer may be another later")
                if not 300 <= response.status < 400:
                    return url, response.read(most if response.status == 200 else 0).decode(errors="replace")
                url, server = urllib.parse.urljoin(url, response.header("location")), None
        return url, ""

    def _get(self, url: str, headers: dict[str, str], origin: Origin) -> http_client.Response:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        tls = system_trust.client_context() if origin.is_tls else None
        for path in (self._index.ca, *system_trust.named_by_caller()):
            if tls and os.path.isfile(path):
                tls.load_verify_locations(path)
        return http_client.stream("GET", url, headers, tls=tls, timeout=seconds)
