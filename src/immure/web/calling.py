"""Call a service that a policy names."""

import contextlib
import http.client
import socket
import ssl
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from immure.errors import ImmureError
from immure.policy import hosts
from immure.text import clipped, harmless

T = TypeVar("T")

_LONGEST_ANSWER = 1 << 20


class Unanswered(ImmureError):
    def __init__(self, message: str, *, may_have_arrived: bool = True) -> None:
        super().__init__(message)
        self.may_have_arrived = may_have_arrived


class Rejected(ImmureError):
    def __init__(self, message: str, status: int, said: "Said") -> None:
        super().__init__(message)
        self.status, self.said = status, said


class Said(msgspec.Struct):
    """The body of a refusal."""

    message: str = ""
    rule: str = ""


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
    """The status and the body. An error's message completes a sentence about the caller.

    Unless it `is_direct`, it goes through the proxy that the environment names. Unless `ca_alone`, the system's
    authorities are trusted beside `ca`. Once `gone` is true, the server sees a hang-up, and can still answer.
    """
    try:
        request = urllib.request.Request(url, body, dict(headers), method=method)
        with _opener(url, ca, is_direct=is_direct, ca_alone=ca_alone, gone=gone).open(
            request, timeout=seconds
        ) as response:
            return response.status, bytes(response.read(_LONGEST_ANSWER))
    except OSError as error:
        cause = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
        reason = getattr(cause, "verify_message", None) or getattr(cause, "strerror", None) or type(cause).__name__
        is_unsent = isinstance(cause, ConnectionRefusedError | socket.gaierror | ssl.SSLCertVerificationError)
        raise Unanswered(f"could not reach its server: {reason}", may_have_arrived=not is_unsent) from None
    except (http.client.HTTPException, ValueError):
        raise Unanswered("got an answer that is not HTTP") from None


def _opener(
    url: str, ca: str | None, *, is_direct: bool, ca_alone: bool, gone: Callable[[], object] | None
) -> urllib.request.OpenerDirector:
    """It follows no redirect, which would carry a credential elsewhere."""
    opener = urllib.request.OpenerDirector()
    if not (is_direct or hosts.is_loopback(urllib.parse.urlsplit(url).hostname or "")):
        opener.add_handler(urllib.request.ProxyHandler())
    if url.startswith("https:"):
        context = ssl.create_default_context(cafile=ca if ca_alone else None)
        if ca:
            context.load_verify_locations(ca)
        opener.add_handler(_leaving(urllib.request.HTTPSHandler, gone)(context=context))
    opener.add_handler(_leaving(urllib.request.HTTPHandler, gone)())
    return opener


def _leaving(handler: Any, gone: Callable[[], object] | None) -> Any:
    class Leaving(handler):  # type: ignore[misc]
        def do_open(self, connection: Any, request: object, **options: object) -> Any:
            class Watched(connection):  # type: ignore[misc]
                def getresponse(self) -> Any:
                    with _watching(self.sock, gone or bool):
                        return super().getresponse()

            return super().do_open(Watched, request, **options)

    return Leaving if gone else handler


@contextlib.contextmanager
def _watching(line: socket.socket, gone: Callable[[], object]) -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        while not gone():
            if is_over.wait(0.02):
                return
        with contextlib.suppress(OSError):
            socket.socket.shutdown(line, socket.SHUT_WR)

    (watcher := threading.Thread(target=watch, name="immure-call", daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


class Service:
    """One of immure's own, which speaks JSON."""

    def __init__(self, url: str, ca: str | None, name: str) -> None:
        self._url, self._ca, self.name = url.rstrip("/"), ca, name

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
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {bearer}"} if bearer else {})}
        try:
            status, body = send(self._url + path, msgspec.json.encode(message), headers, self._ca, seconds, gone=gone)
        except Unanswered as error:
            raise Unanswered(
                f"the call to {self.name} {error.message}", may_have_arrived=error.may_have_arrived
            ) from None
        try:
            if status == 200:
                return msgspec.json.decode(body, type=model)
            said = msgspec.json.decode(body, type=Said)
        except (ValueError, RecursionError):
            raise Unanswered(f"{self.name} answered {status}, with what cannot be read") from None
        said = Said(harmless(clipped(said.message, 1000)), harmless(clipped(said.rule, 100)))
        raise Rejected(f"{self.name} refused: {said.message}", status, said)
