"""The HTTP client for immure's own requests: to key brokers, device gateways, devices, OAuth servers and registries.

It uses httpx's transport and not its `Client`, so it follows no redirect, keeps no cookie, reads no `.netrc` and logs
no URL. httpx is imported at the first request.
"""

import contextlib
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from immure import system_trust
from immure.errors import ImmureError
from immure.policy import hosts
from immure.text import clipped, escape_controls

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

_MAX_RESPONSE_BYTES = 1 << 20
_DEFAULT_HEADERS = {"User-Agent": "immure", "Accept-Encoding": "identity", "Connection": "close"}


class Unanswered(ImmureError):
    """No usable response came. The message has no subject ("could not reach ..."), and quotes no URL or header."""

    def __init__(self, message: str, *, may_have_arrived: bool = True, cause: OSError | None = None) -> None:
        super().__init__(message)
        self.may_have_arrived, self.cause = may_have_arrived, cause


class RefusalBody(msgspec.Struct):
    """The body with which one of immure's services refuses a request."""

    message: str = ""
    rule: str = ""


class Rejected(ImmureError):
    """One of immure's services refused a request."""

    def __init__(self, message: str, status: int, said: RefusalBody) -> None:
        super().__init__(message)
        self.status, self.said = status, said


class Response:
    """A response whose body is read on demand and never decompressed. It owns its connection."""

    def __init__(self, url: str, response: "httpx.Response") -> None:
        self.url, self.status = url, response.status_code
        self._response = response
        self._chunks = response.iter_raw()
        self._buffer = bytearray()

    def header(self, name: str) -> str:
        """Return the first value of a header, or an empty string."""
        return next(iter(self._response.headers.get_list(name)), "")

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer at the end of the body. Raises `Unanswered`."""
        with _translating_errors():
            while len(self._buffer) < size and (chunk := next(self._chunks, b"")):
                self._buffer += chunk
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def close(self) -> None:
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    method: str,
    url: str,
    headers: Mapping[str, str],
    *,
    tls: ssl.SSLContext | None,
    timeout: float,
    body: bytes | None = None,
    is_direct: bool = False,
    address: str | None = None,
    trace: Callable[[str, dict[str, Any]], None] | None = None,
) -> Response:
    """Send a request and return once the response's head has come. `timeout` bounds each read and write.

    Unless `is_direct`, or the host is loopback, it goes through the proxy that the environment names. With
    `address`, it goes straight to that address, and the host's name is not looked up.
    """
    import httpx

    with _translating_errors():
        encoded = httpx.Headers({**_DEFAULT_HEADERS, **headers}, encoding="latin-1")
        extensions = {"timeout": httpx.Timeout(timeout).as_dict(), "trace": trace}
        request = httpx.Request(method, url, headers=encoded, content=body, extensions=extensions)
        if address:
            request.extensions["sni_hostname"] = request.url.raw_host.decode()
            request.url = request.url.copy_with(host=address)
        proxy = None if is_direct or address else _proxy_for(url)
        return Response(url, _transport(tls, proxy).handle_request(request))


def is_proxied(url: str) -> bool:
    return _proxy_for(url) is not None


def preload() -> None:
    """Import httpx and its transport now, so that a first request does not spend its deadline on that."""
    _transport(None, None).close()


def _transport(tls: ssl.SSLContext | None, proxy: "httpx.Proxy | None") -> "httpx.HTTPTransport":
    import httpx

    # Without a context, httpx would load and trust its own bundle of authorities. An empty one trusts nobody.
    return httpx.HTTPTransport(verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), proxy=proxy, trust_env=False)


def _proxy_for(url: str) -> "httpx.Proxy | None":
    from urllib.request import getproxies, proxy_bypass

    import httpx

    parts = urllib.parse.urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or hosts.is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc):
        return None
    scheme, _, address = proxy.rpartition("://")
    if scheme.lower() == "https":
        return httpx.Proxy(proxy, ssl_context=system_trust.client_context())
    if scheme.lower() not in ("", "http"):
        raise Unanswered(f"cannot use {parts.scheme}_proxy, which is not an HTTP proxy", may_have_arrived=False)
    return httpx.Proxy(f"http://{address}")


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Raise `Unanswered` in place of httpx's errors, whose text can quote a credential or a signed URL."""
    import httpx

    try:
        yield
    except httpx.ProxyError:
        raise Unanswered("could not reach its server: the proxy refused", may_have_arrived=False) from None
    except (httpx.NetworkError, httpx.TimeoutException) as error:
        cause = next((each for each in getattr(error.__cause__, "args", ()) if isinstance(each, OSError)), None)
        is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        raise _unreachable(cause or OSError(), may_have_arrived=not is_unsent) from None
    except (httpx.LocalProtocolError, httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise Unanswered("has a URL or a header that HTTP cannot carry", may_have_arrived=False) from None
    except (httpx.HTTPError, ValueError):
        raise Unanswered("got an answer that is not HTTP") from None
    except OSError as error:
        raise _unreachable(error) from None


def _unreachable(cause: OSError, *, may_have_arrived: bool = True) -> Unanswered:
    reason = getattr(cause, "verify_message", None) or cause.strerror or type(cause).__name__
    return Unanswered(f"could not reach its server: {reason}", may_have_arrived=may_have_arrived, cause=cause)


def send(
    url: str,
    body: bytes | None,
    headers: Mapping[str, str],
    ca: str | None,
    seconds: float,
    *,
    method: str | None = None,
    is_direct: bool = False,
    ca_alone: bool = True,
    gone: Callable[[], object] | None = None,
) -> tuple[int, bytes]:
    """Return the status and the first MiB of the body, within `seconds` in all. Raises `Unanswered`.

    Unless `ca_alone`, the system's authorities are trusted beside `ca`. Once `gone` is true, the client closes its
    sending side: the server can tell that the caller has left, and can still respond.
    """
    method = method or ("GET" if body is None else "POST")
    with contextlib.closing(_Watchdog(seconds, gone)) as watchdog:
        tls = _tls_context(ca, ca_alone=ca_alone) if url.lower().startswith("https:") else None
        try:
            with stream(
                method, url, headers, tls=tls, timeout=seconds, body=body, is_direct=is_direct, trace=watchdog.trace
            ) as response:
                content = response.read(_MAX_RESPONSE_BYTES)
        except Unanswered as error:
            if watchdog.has_expired:
                raise _unreachable(TimeoutError(), may_have_arrived=error.may_have_arrived) from None
            raise
        if watchdog.has_expired:  # A body with no stated length looks complete when it is cut off.
            raise _unreachable(TimeoutError())
        return response.status, content


def _tls_context(ca: str | None, *, ca_alone: bool) -> ssl.SSLContext:
    try:
        context = system_trust.client_context(ca if ca_alone else None)
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        raise _unreachable(error, may_have_arrived=False) from None
    return context


class _Watchdog:
    """Shuts one request's socket down at its deadline, and half-closes it when the caller has gone.

    httpx's own timeouts start again at every read, so a server that sends a byte at a time would never meet them.
    """

    def __init__(self, seconds: float, gone: Callable[[], object] | None) -> None:
        self.has_expired = False
        self._deadline = time.monotonic() + seconds
        self._gone = gone
        self._is_sent = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def trace(self, event: str, details: dict[str, Any]) -> None:
        """Follow the request's progress, as httpx's `trace` extension reports it."""
        if event == "connection.connect_tcp.complete":
            # A duplicate stays usable after TLS has taken over the original.
            duplicate = details["return_value"].get_extra_info("socket").dup()
            self._expire_if_due(duplicate)
            thread = threading.Thread(target=self._watch, args=(duplicate,), name="immure-call", daemon=True)
            thread.start()
            self._thread = thread
        elif event == "http11.receive_response_headers.started" and details["request"].method != b"CONNECT":
            self._is_sent = True

    def _watch(self, connection: socket.socket) -> None:
        with connection:
            while not self.has_expired and not self._closed.wait(0.02):
                self._expire_if_due(connection)
                if self._is_sent and self._gone and self._gone():
                    self._gone = None
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_WR)

    def _expire_if_due(self, connection: socket.socket) -> None:
        if time.monotonic() >= self._deadline:
            self.has_expired = True
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()


class Service:
    """A client of a key broker or a device gateway. `name` is what messages call it."""

    def __init__(self, url: str, ca: str | None, name: str) -> None:
        self._url = url.rstrip("/")
        self._ca = ca
        self.name = name

    def call(
        self,
        path: str,
        message: object,
        model: type[T],
        *,
        bearer: str = "",
        seconds: float = 30,
        gone: Callable[[], object] | None = None,
    ) -> T:
        """Post `message` as JSON and decode the response as `model`. Raises `Rejected` or `Unanswered`."""
        headers = {"Content-Type": "application/json"}
        if bearer:
            headers["Authorization"] = f"Bearer {bearer}"
        try:
            status, body = send(self._url + path, msgspec.json.encode(message), headers, self._ca, seconds, gone=gone)
        except Unanswered as error:
            raise Unanswered(
                f"the call to {self.name} {error.message}", may_have_arrived=error.may_have_arrived
            ) from None
        try:
            if status == 200:
                return msgspec.json.decode(body, type=model)
            said = msgspec.json.decode(body, type=RefusalBody)
        except (ValueError, RecursionError):
            raise Unanswered(f"{self.name} answered {status}, with what cannot be read") from None
        said = RefusalBody(escape_controls(clipped(said.message, 1000)), escape_controls(clipped(said.rule, 100)))
        raise Rejected(f"{self.name} refused: {said.message}", status, said)
