"""The pulling half of the OCI distribution protocol. The registry is not trusted with where requests go."""

import base64
import contextlib
import http.client
import ipaddress
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from immure.images import formats
from immure.images.formats import BadImage, Found
from immure.policy.image import Remote
from immure.text import clipped

#: Entries of the form REGISTRY=USER:PASSWORD, with white space between them.
CREDENTIALS = "IMMURE_REGISTRY_AUTH"

_PATIENCE = 60
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_REFUSALS = {
    401: f"the registry wants credentials, or refuses those in ${CREDENTIALS}",
    403: "the registry refuses access to it",
    404: "the registry does not have it",
    429: "the registry has had too many requests; try later",
}


class _Grant(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def require_permitted(url: str, registry: str) -> None:
    """Only a registry on this machine may do without TLS, or send a request to another port of this machine."""
    parts = urlsplit(url)
    is_permitted = is_loopback(registry) if is_loopback(url) else parts.scheme == "https"
    if not (is_permitted and parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc):
        place = clipped(f"{parts.scheme}://{parts.hostname}", 200)
        raise BadImage(f"the registry leads to {place}; only HTTPS is followed, and loopback only from loopback")


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def _basic(registry: str) -> str | None:
    for entry in os.environ.get(CREDENTIALS, "").split():
        name, _, login = entry.partition("=")
        if name.lower() == registry:
            return f"Basic {base64.b64encode(os.fsencode(login)).decode()}"
    return None


class Repository:
    def __init__(self, place: Remote) -> None:
        self._place = place
        self._base = f"https://{place.registry}"
        self._context = ssl.create_default_context()
        self._authorization: str | None = None

    def find(self) -> Found:
        if is_loopback(self._base) and not self._speaks_tls():
            self._base = f"http://{self._place.registry}"
        top = self.open_manifest(self._place.digest or self._place.tag or "latest")
        return formats.descend(self, formats.read_document(top, self._place.digest))

    def open_manifest(self, digest: str) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        return self._open(f"manifests/{digest}")

    def open_blob(self, digest: str) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        return self._open(f"blobs/{digest}")

    def _speaks_tls(self) -> bool:
        try:
            self._request(f"{self._base}/v2/", None).close()
        except OSError as error:
            return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
        return True

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[http.client.HTTPResponse]:
        url = f"{self._base}/v2/{self._place.repository}/{path}"
        try:
            response = self._follow(url, self._authorization)
            # Only the registry may ask for credentials, and not a place that it redirects to.
            if response.status == 401 and _origin(response.url) == _origin(url):
                response.close()
                self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
                response = self._follow(url, self._authorization)
            with response:
                yield _successful(response)
        except urllib.error.URLError as error:
            raise BadImage(f"cannot reach the registry: {error.reason}") from None
        except (http.client.HTTPException, ValueError) as error:  # Its text could quote a signed address.
            raise BadImage(f"the registry's answer is malformed or cut short ({type(error).__name__})") from None

    def _answer(self, challenge: str) -> str | None:
        """The credentials go to the registry, or to the token service that it names."""
        basic, terms = _basic(self._place.registry), dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer "):
            return basic
        realm = terms.get("realm", "")
        query = urlencode({"service": terms.get("service", ""), "scope": f"repository:{self._place.repository}:pull"})
        with self._follow(f"{realm}{'&' if '?' in realm else '?'}{query}", basic) as response:
            grant = formats.parse(formats.read_document(_successful(response)), _Grant, "registry's token")
        if not re.fullmatch(r"[!-~]+", token := grant.token or grant.access_token or ""):
            raise BadImage("the registry's token service gave no usable token")
        return f"Bearer {token}"

    def _follow(self, url: str, authorization: str | None) -> http.client.HTTPResponse:
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._request(url, authorization)
            if response.status not in _REDIRECTS:
                return response
            response.close()
            earlier, url = url, urljoin(url, response.headers.get("Location", ""))
            require_permitted(url, earlier)
            authorization = authorization if _origin(url) == _origin(earlier) else None
        raise BadImage("the registry redirects too often")

    def _request(self, url: str, authorization: str | None) -> http.client.HTTPResponse:
        """One request. With these handlers alone, urllib follows no redirect and opens no file."""
        require_permitted(url, self._base)
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(url) else None))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=self._context))
        headers = {"Accept": ", ".join(formats.MEDIA_TYPES), "User-Agent": "immure"}
        request = urllib.request.Request(
            url, headers=headers | ({"Authorization": authorization} if authorization else {})
        )
        response: http.client.HTTPResponse = opener.open(request, timeout=_PATIENCE)
        return response


def _successful(response: http.client.HTTPResponse) -> http.client.HTTPResponse:
    if response.status != 200:
        raise BadImage(_REFUSALS.get(response.status, f"the registry answers with status {response.status}"))
    return response
