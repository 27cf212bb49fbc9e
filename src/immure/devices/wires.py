"""Reach devices over HTTP or MQTT. A command is sent at most once."""

import base64
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from immure.credentials import sources
from immure.devices.description import Place
from immure.devices.plan import Plan, SensorName
from immure.devices.site import Thing
from immure.errors import ImmureError
from immure.tools.sites import Outcome
from immure.web import calling

if TYPE_CHECKING:
    from immure.devices.mqtt import Line

#: Seconds for which a good enough reading is awaited.
READING_PATIENCE = 2.0
LONGEST_VALUE = 64 << 10


class Command(NamedTuple):
    id: str
    payload: bytes
    #: Seconds from now.
    lasts: float

    def expiry(self) -> str:
        return datetime.fromtimestamp(time.time() + self.lasts, UTC).isoformat(timespec="milliseconds")


class Heard(NamedTuple):
    value: Any
    #: On the monotonic clock; minus infinity if nobody knows.
    at: float


def value_in(payload: bytes) -> Any:
    """None if it has none."""
    try:
        return msgspec.json.decode(payload) if len(payload) <= LONGEST_VALUE else None
    except (ValueError, RecursionError):
        return None


class Wires:
    def __init__(self, plan: Plan) -> None:
        """Raises unless every credential has a value."""
        self._plan = plan
        self._headers = {name: _authorisation(thing) for name, thing in plan.site.things.items()}
        self._lines: dict[tuple[str, str], Line] = {}
        actions = [*plan.actions.values(), *(action for commands in plan.safe.values() for action, _ in commands)]
        for thing, place in [*((name[0], each.place) for name, each in plan.readings.items())]:
            if place.is_mqtt:
                self._line(thing, place).topics.add(place.topic)
        for action in (action for action in actions if action.place.is_mqtt):
            self._line(action.thing, action.place)
        for line in self._lines.values():
            line.start()

    def _line(self, thing: str, place: Place) -> "Line":
        if (key := (thing, f"{place.url.scheme}://{place.url.netloc}")) not in self._lines:
            try:
                from immure.devices.mqtt import Line
            except ModuleNotFoundError:
                raise ImmureError("MQTT needs aiomqtt", fix="install immure with its extra `devices`") from None
            site = self._plan.site
            self._lines[key] = Line(place.url, site.things[thing], f"immure/{site.name}/replies/{thing}")
        return self._lines[key]

    def read(self, name: SensorName, since: float) -> Heard | None:
        """One from after `since`, if that comes soon; or else the latest."""
        place = self._plan.readings[name].place
        if place.is_mqtt:
            heard = self._line(name[0], place).latest(place.topic, since, READING_PATIENCE)
            return heard and Heard(value_in(heard[0]), heard[1])
        time.sleep(min(max(since - time.monotonic(), 0), READING_PATIENCE))
        asked = time.monotonic()
        try:
            status, body = self._request(name[0], place, None, {"Cache-Control": "no-cache"}, READING_PATIENCE)
        except calling.Unanswered:
            return None
        return Heard(value_in(body), asked) if status == 200 else None

    def send(self, thing: str, place: Place, command: Command) -> tuple[Outcome, float]:
        """With the moment of the answer. A reading that was heard after that is from after the command."""
        if place.is_mqtt:
            outcome, at = self._line(thing, place).send(
                place.topic, command.id, command.payload, command.lasts, command.expiry()
            )
            return msgspec.structs.replace(outcome, id=command.id, value=value_in(outcome.value or b"")), at
        return self._post(thing, place, command), time.monotonic()

    def _post(self, thing: str, place: Place, command: Command) -> Outcome:
        headers = {"Content-Type": "application/json", "Command-Id": command.id, "Command-Expires": command.expiry()}
        try:
            status, body = self._request(thing, place, command.payload, headers, command.lasts)
        except calling.Unanswered as error:
            return Outcome(
                "unknown" if error.may_have_arrived else "failed", command.id, detail=f"the gateway {error.message}"
            )
        if status in (200, 204):
            return Outcome("confirmed", command.id, value_in(body))
        return Outcome(
            "failed" if 400 <= status < 500 else "unknown", command.id, detail=f"the device answered {status}"
        )

    def _request(
        self, thing: str, place: Place, body: bytes | None, headers: dict[str, str], seconds: float
    ) -> tuple[int, bytes]:
        headers, ca = headers | self._headers[thing], self._plan.site.things[thing].ca
        return calling.send(place.url.geturl(), body, headers, ca, seconds, method=place.method, is_direct=True)

    def close(self) -> None:
        for line in self._lines.values():
            line.close()


def _authorisation(thing: Thing) -> dict[str, str]:
    if thing.token:
        return {"Authorization": f"Bearer {sources.read(thing.token).reveal().decode('latin-1')}"}
    if thing.password:
        pair = f"{thing.username}:".encode() + sources.read(thing.password).reveal()
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return {}
