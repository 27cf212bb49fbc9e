"""Reach devices over HTTP or MQTT. A command is sent at most once."""

import base64
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from immure import extras, http_client
from immure.credentials import sources
from immure.services.devices.description import Endpoint
from immure.services.devices.plan import SensorName, SitePlan
from immure.services.devices.site import Thing
from immure.tools.device_protocol import Outcome

if TYPE_CHECKING:
    from immure.services.devices.mqtt import MqttConnection

#: Seconds to wait for a reading that is fresh enough.
READING_TIMEOUT = 2.0
MAX_VALUE_LENGTH = 64 << 10


class Command(NamedTuple):
    id: str
    payload: bytes
    #: Seconds from now until the command expires.
    lifetime: float

    def expiry(self) -> str:
        return datetime.fromtimestamp(time.time() + self.lifetime, UTC).isoformat(timespec="milliseconds")


class Sample(NamedTuple):
    value: Any
    #: When it was taken, on the monotonic clock. It is minus infinity if that is unknown.
    at: float


def value_in(payload: bytes) -> Any:
    """Decode a payload, or return None if it is too long or is not JSON."""
    try:
        return msgspec.json.decode(payload) if len(payload) <= MAX_VALUE_LENGTH else None
    except (ValueError, RecursionError):
        return None


class Transports:
    def __init__(self, plan: SitePlan) -> None:
        """Read the devices' credentials and start the MQTT connections. Raises if a credential has no value."""
        http_client.preload()
        self._plan = plan
        self._headers = {name: _authorization(thing) for name, thing in plan.site.things.items()}
        self._connections: dict[tuple[str, str], MqttConnection] = {}
        actions = [*plan.actions.values(), *(action for commands in plan.safe.values() for action, _ in commands)]
        for (thing, _), reading in plan.readings.items():
            if reading.endpoint.is_mqtt:
                self._connection_to(thing, reading.endpoint).topics.add(reading.endpoint.topic)
        for action in actions:
            if action.endpoint.is_mqtt:
                self._connection_to(action.thing, action.endpoint)
        for connection in self._connections.values():
            connection.start()

    def _connection_to(self, thing: str, endpoint: Endpoint) -> "MqttConnection":
        if (key := (thing, f"{endpoint.url.scheme}://{endpoint.url.netloc}")) not in self._connections:
            with extras.required("devices", "MQTT"):
                from immure.services.devices.mqtt import MqttConnection
            site = self._plan.site
            replies = f"immure/{site.name}/replies/{thing}"
            self._connections[key] = MqttConnection(endpoint.url, site.things[thing], replies)
        return self._connections[key]

    def read(self, name: SensorName, since: float) -> Sample | None:
        """Return a reading from after `since` if one comes soon, or else the latest."""
        endpoint = self._plan.readings[name].endpoint
        if endpoint.is_mqtt:
            sample = self._connection_to(name[0], endpoint).latest(endpoint.topic, since, READING_TIMEOUT)
            return sample and Sample(value_in(sample[0]), sample[1])
        time.sleep(min(max(since - time.monotonic(), 0), READING_TIMEOUT))
        requested_at = time.monotonic()
        try:
            status, body = self._request(name[0], endpoint, None, {"Cache-Control": "no-cache"}, READING_TIMEOUT)
        except http_client.Unanswered:
            return None
        return Sample(value_in(body), requested_at) if status == 200 else None

    def send(self, thing: str, endpoint: Endpoint, command: Command) -> tuple[Outcome, float]:
        """Send a command. Return its outcome and the time of the reply, after which readings reflect it."""
        if endpoint.is_mqtt:
            outcome, at = self._connection_to(thing, endpoint).send(
                endpoint.topic, command.id, command.payload, command.lifetime, command.expiry()
            )
            return msgspec.structs.replace(outcome, id=command.id, value=value_in(outcome.value or b"")), at
        return self._post(thing, endpoint, command), time.monotonic()

    def _post(self, thing: str, endpoint: Endpoint, command: Command) -> Outcome:
        headers = {"Content-Type": "application/json", "Command-Id": command.id, "Command-Expires": command.expiry()}
        try:
            status, body = self._request(thing, endpoint, command.payload, headers, command.lifetime)
        except http_client.Unanswered as error:
            detail = f"the gateway {error.message}"
            return Outcome("unknown" if error.may_have_arrived else "failed", command.id, detail=detail)
        if status in (200, 204):
            return Outcome("confirmed", command.id, value_in(body))
        detail = f"the device answered {status}"
        return Outcome("failed" if 400 <= status < 500 else "unknown", command.id, detail=detail)

    def _request(
        self, thing: str, endpoint: Endpoint, body: bytes | None, headers: dict[str, str], seconds: float
    ) -> tuple[int, bytes]:
        headers, ca = headers | self._headers[thing], self._plan.site.things[thing].ca
        return http_client.send(
            endpoint.url.geturl(), body, headers, ca, seconds, method=endpoint.method, is_direct=True
        )

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def _authorization(thing: Thing) -> dict[str, str]:
    if thing.token:
        return {"Authorization": f"Bearer {sources.read(thing.token).reveal().decode('latin-1')}"}
    if thing.password:
        pair = f"{thing.username}:".encode() + sources.read(thing.password).reveal()
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return {}
