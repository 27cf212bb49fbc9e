"""Make HTTP requests to a remote MCP server's URL, with its task's grant and secret, and explain their failures."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

import h11

from immure.network.decisions import NetworkGate
from immure.network.own_requests import OwnConnections
from immure.policy.sections.servers import ServerUrl
from immure.runtime.features.credentials import leases_of
from immure.runtime.task import TaskRuntime
from immure.version import __version__

_READ_SIZE = 1 << 14


class HttpFailure(Exception):
    """A request got no usable response. The message has no subject, and has no text from the server."""


class Response:
    def __init__(self, parser: h11.Connection, reader: asyncio.StreamReader, task: TaskRuntime) -> None:
        self._parser, self._reader, self._task = parser, reader, task
        self.status = 0
        self.headers: dict[str, str] = {}

    async def _next(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self._reader.read(_READ_SIZE))
            if self._task.ending.is_set():
                raise HttpFailure("has been stopped, or its time is up")
        return event

    async def read_head(self) -> None:
        while not isinstance(head := await self._next(), h11.Response):
            await asyncio.sleep(0.01)  # An interim response, of which a server could send any number.
        self.status = head.status_code
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def pieces(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next(), h11.Data):
            yield bytes(event.data)


class HttpEndpoint:
    def __init__(self, task: TaskRuntime, url: ServerUrl, secret: str | None) -> None:
        self._task, self._url, self._secret = task, url.parts, secret
        leases = leases_of(task)
        self._gate = NetworkGate(task.gate, 0, leases)
        self._connections = OwnConnections(self._gate, self._url.host, self._url.port, is_tls=self._url.is_tls)
        self._headers = {"Host": self._url.authority, "User-Agent": f"immure/{__version__}", "Connection": "close"}
        if secret:
            header, placeholder = leases[secret].secret.header or "Authorization", leases[secret].placeholder
            self._headers[header] = f"Bearer {placeholder}" if header.lower() == "authorization" else placeholder

    @contextlib.asynccontextmanager
    async def request(self, method: str, headers: Mapping[str, str], body: bytes = b"") -> AsyncIterator[Response]:
        """Yield the response to a request, on a connection of its own. Raises `HttpFailure`."""
        length = {"Content-Length": str(len(body))} if body else {}
        fields = list({**headers, **self._headers, **length}.items())
        parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=1 << 17)
        denied_before = self._gate.denials()
        try:
            with self._connections.open() as sock:
                reader, writer = await asyncio.open_unix_connection(sock=sock)
                try:
                    for event in (h11.Request(method=method, target=self._url.target, headers=fields), h11.Data(body)):
                        writer.write(parser.send(event) or b"")
                    response = Response(parser, reader, self._task)
                    await response.read_head()
                    if response.status in (403, 502) and self._gate.denials() != denied_before:
                        raise ConnectionRefusedError
                    self._require_usable(response.status)
                    yield response
                finally:
                    writer.transport.abort()
        except (OSError, h11.ProtocolError):
            # The gate is asked for the reason, since a server could imitate the proxy's own responses.
            for denial in self._gate.denials() - denied_before:
                fix = f"; {denial.fix}" if denial.fix else ""
                raise HttpFailure(f"was not asked ({denial.rule}): {denial.reason}{fix}") from None
            if self._gate.failures:
                raise HttpFailure(f"could not be reached: {self._gate.failures.popitem()[1]}") from None
            raise HttpFailure("broke off its answer") from None

    def _require_usable(self, status: int) -> None:
        if status == 502 and self._gate.failures:
            raise ConnectionRefusedError
        if 300 <= status < 400:
            raise HttpFailure(f"redirects elsewhere (HTTP {status}), which is never followed; give its final `url`")
        if status in (401, 403) and self._secret:
            advice = "check that it is current, and is meant for this server"
            raise HttpFailure(f"refused the secret {self._secret} (HTTP {status}); {advice}")
        if status in (401, 403):
            raise HttpFailure(f"wants a token (HTTP {status}); name the variable that holds one as its `secret`")

    def close(self) -> None:
        self._connections.close()
