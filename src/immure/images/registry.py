"""A client that pulls images by the OCI distribution protocol. Every URL that a registry supplies is checked."""

import base64
import contextlib
import ipaddress
import os
import re
import ssl
from collections.abc import Iterator
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from immure import http_client, system_trust
from immure.images import formats
from immure.images.formats import BadImage, Found
from immure.policy.sections.image import Remote
from immure.text import clipped

#: Entries of the form REGISTRY=USER:PASSWORD, with white space between them.
CREDENTIALS = "IMMURE_REGISTRY_AUTH"

#: Seconds to wait for more data from a registry. There is no limit on the total time of a download.
_TIMEOUT = 60
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_REFUSALS = {
    401: f"the registry wants credentials, or refuses those in ${CREDENTIALS}",
    403: "the registry refuses access to it",
    404: "the registry does not have it",
    429: "the registry has had too many requests; try later",
}


class _TokenResponse(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def require_permitted(url: str, registry: str) -> None:
    """Refuse a URL unless it is HTTPS and not on loopback, or both it and the registry are on loopback."""
    parts = urlsplit(url)
    is_permitted = is_loopback(registry) if is_loopback(url) else parts.scheme == "https"
    if not (is_permitted and parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc):
        place = clipped(f"{parts.scheme}://{parts.hostname}", 200)
        raise BadImage(f"the registry leads to {place}; only HTTPS is followed, and loopback only from loopback")


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def _basic_authorization(registry: str) -> str | None:
    for entry in os.environ.get(CREDENTIALS, "").split():
        name, _, login = entry.partition("=")
        if name.lower() == registry:
            return f"Basic {base64.b64encode(os.fsencode(login)).decode()}"
    return None


class Repository:
    """One repository of a registry. It authenticates when the registry asks."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._base = f"https://{remote.registry}"
        self._context = system_trust.client_context()
        self._authorization: str | None = None

    def find(self) -> Found:
        if is_loopback(self._base) and not self._speaks_tls():
            self._base = f"http://{self._remote.registry}"
        top = self.open_manifest(self._remote.digest or self._remote.tag or "latest")
        return formats.descend(self, formats.read_document(top, self._remote.digest))

    def open_manifest(self, digest: str) -> contextlib.AbstractContextManager[http_client.Response]:
        return self._open(f"manifests/{digest}")

    def open_blob(self, digest: str) -> contextlib.AbstractContextManager[http_client.Response]:
        return self._open(f"blobs/{digest}")

    def _speaks_tls(self) -> bool:
        try:
            self._request(f"{self._base}/v2/", None).close()
        except http_client.Unanswered as error:
            return isinstance(error.cause, ssl.SSLCertVerificationError)
        return True

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[http_client.Response]:
        url = f"{self._base}/v2/{self._remote.repository}/{path}"
        try:
            response = self._follow(url, self._authorization)
            # Only the registry may ask for credentials, and not a place that it redirects to.
            if response.status == 401 and _origin(response.url) == _origin(url):
                response.close()
                self._authorization = self._authorize(response.header("WWW-Authenticate"))
                response = self._follow(url, self._authorization)
            with response:
                yield _successful(response)
        except http_client.Unanswered as error:
            if error.cause:
                raise BadImage(f"cannot reach the registry: {error.cause}") from None
            raise BadImage(f"the request to the registry {error.message}") from None
        except ValueError:  # The error's message is dropped, since it could quote a signed URL.
            raise BadImage("the registry's answer is malformed") from None

    def _authorize(self, challenge: str) -> str | None:
        """Return the Authorization header for a challenge. The password goes to the registry or its token service."""
        basic = _basic_authorization(self._remote.registry)
        parameters = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer "):
            return basic
        realm = parameters.get("realm", "")
        query = urlencode(
            {"service": parameters.get("service", ""), "scope": f"repository:{self._remote.repository}:pull"}
        )
        with self._follow(f"{realm}{'&' if '?' in realm else '?'}{query}", basic) as response:
            grant = formats.parse(formats.read_document(_successful(response)), _TokenResponse, "registry's token")
        if not re.fullmatch(r"[!-~]+", token := grant.token or grant.access_token or ""):
            raise BadImage("the registry's token service gave no usable token")
        return f"Bearer {token}"

    def _follow(self, url: str, authorization: str | None) -> http_client.Response:
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._request(url, authorization)
            if response.status not in _REDIRECTS:
                return response
            response.close()
            previous = url
            url = urljoin(url, response.header("Location"))
            require_permitted(url, previous)
            authorization = authorization if _origin(url) == _origin(previous) else None
        raise BadImage("the registry redirects too often")

    def _request(self, url: str, authorization: str | None) -> http_client.Response:
        """Send one request, and follow no redirect."""
        require_permitted(url, self._base)
        headers = {"Accept": ", ".join(formats.MEDIA_TYPES)}
        if authorization:
            headers["Authorization"] = authorization
        return http_client.stream("GET", url, headers, tls=self._context, timeout=_TIMEOUT, is_direct=is_loopback(url))


def _successful(response: http_client.Response) -> http_client.Response:
    if response.status != 200:
        raise BadImage(_REFUSALS.get(response.status, f"the registry answers with status {response.status}"))
    return response
