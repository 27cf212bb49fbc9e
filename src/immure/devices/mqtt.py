"""One thing's connection to an MQTT 5 broker.

Commands go with QoS 0, unretained, in a session that ends with its connection. So neither the gateway nor the broker
keeps one, to deliver after a reconnect.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import socket
import ssl
import threading
import time
from urllib.parse import SplitResult

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from immure.credentials import sources
from immure.devices.site import Thing
from immure.errors import ImmureError
from immure.tools.sites import Outcome

_RETRY, _PATIENCE, _KEEPALIVE = 0.3, 5, 10
_LARGEST_PACKET = 128 << 10


class Line:
    def __init__(self, url: SplitResult, thing: Thing, replies: str) -> None:
        #: Those of its readings. Add them before `start`.
        self.topics: set[str] = set()
        self._url, self._thing, self._replies = url, thing, replies
        self._password = sources.read(thing.password) if thing.password else None
        try:
            self._tls = ssl.create_default_context(cafile=thing.ca) if url.scheme == "mqtts" else None
        except OSError as error:
            raise ImmureError(f"cannot use the authority {thing.ca}: {error.strerror}") from None
        self._news = threading.Condition()
        self._heard: dict[str, tuple[bytes, float]] = {}
        self._waiting: dict[bytes, concurrent.futures.Future[tuple[Outcome, float]]] = {}
        self._client: aiomqtt.Client | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="immure-mqtt", daemon=True)

    def start(self) -> None:
        self._task = self._loop.create_task(self._stay_connected())
        self._thread.start()

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(self._loop):
            self._loop.run_until_complete(self._task)

    async def _stay_connected(self) -> None:
        said = ""
        while True:
            try:
                await self._converse()
            except (aiomqtt.MqttError, OSError, ValueError) as error:
                if said != (said := str(error)):
                    logging.getLogger("immure").warning("immure: %s: %s", self._url.netloc, said)
            finally:
                with self._news:  # What it said before is no guide to what happened meanwhile.
                    self._client, self._heard = None, {}
            await asyncio.sleep(_RETRY)

    async def _converse(self) -> None:
        limits = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        limits.MaximumPacketSize = _LARGEST_PACKET
        async with aiomqtt.Client(
            self._url.hostname or "",
            self._url.port or (8883 if self._tls else 1883),
            username=self._thing.username,
            password=self._password.reveal().decode() if self._password else None,
            protocol=aiomqtt.ProtocolVersion.V5,
            clean_start=True,
            properties=limits,
            tls_context=self._tls,
            timeout=_PATIENCE,
            keepalive=_KEEPALIVE,
            max_queued_incoming_messages=1000,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        ) as client:
            await client.subscribe([(topic, 0) for topic in (self._replies, *self.topics)])
            with self._news:
                self._client = client
                self._news.notify_all()
            async for message in client.messages:
                self._hear(message)

    def _hear(self, message: aiomqtt.Message) -> None:
        payload = message.payload if isinstance(message.payload, bytes) else b""
        with self._news:
            if (topic := message.topic.value) in self.topics:
                self._heard[topic] = payload, -math.inf if message.retain else time.monotonic()
                self._news.notify_all()
            elif waiter := self._waiting.pop(getattr(message.properties, "CorrelationData", b""), None):
                said = dict(getattr(message.properties, "UserProperty", ())).get("status", "confirmed")
                outcomes = {
                    "confirmed": Outcome("confirmed", value=payload),
                    "failed": Outcome("failed", detail="the device refused"),
                }
                unreadable = Outcome("unknown", detail="the device's answer cannot be read")
                waiter.set_result((outcomes.get(said, unreadable), time.monotonic()))

    def latest(self, topic: str, since: float, patience: float) -> tuple[bytes, float] | None:
        with self._news:
            self._news.wait_for(lambda: topic in self._heard and self._heard[topic][1] >= since, patience)
            return self._heard.get(topic)

    def send(self, topic: str, name: str, payload: bytes, seconds: float, expiry: str) -> tuple[Outcome, float]:
        """With the moment of the reply, which is the outcome's `value` as it came."""
        deadline, properties = time.monotonic() + seconds, Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.ResponseTopic, properties.CorrelationData = self._replies, name.encode()
        properties.MessageExpiryInterval, properties.ContentType = math.ceil(seconds), "application/json"
        properties.UserProperty = [("id", name), ("expires", expiry)]
        with self._news:
            if (client := self._client) is None:
                return Outcome("failed", detail="the gateway is not connected to the broker"), time.monotonic()
            waiter = self._waiting[name.encode()] = concurrent.futures.Future()
        publishing = asyncio.run_coroutine_threadsafe(client.publish(topic, payload, 0, False, properties), self._loop)
        try:
            return waiter.result(deadline - time.monotonic())
        except TimeoutError:
            return Outcome("unknown", detail="the device did not answer in time"), deadline
        finally:
            publishing.cancel()
            with self._news:
                self._waiting.pop(name.encode(), None)

    def close(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._thread.is_alive() and time.monotonic() < deadline:  # The client can swallow a cancellation.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(0.2)
