"""The room: a real mosquitto with access control, and four simulated devices with no limits of their own."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from paho.mqtt import client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

HERE = Path(__file__).resolve().parent
AT_FIRST: dict[str, dict[str, Any]] = {
    "bed": {"angle": 0, "rails_up": True, "massage": False},
    "thermostat": {"target": 21},
    "door": {"locked": True, "carer_present": False},
    "dispenser": {"left": 100},
}
EFFECTS = {
    "tilt": lambda state, value: {"angle": value},
    "massage": lambda state, value: {"massage": value},
    "calibrate": lambda state, value: {"angle": 80},
    "set_target": lambda state, value: {"target": value},
    "lock": lambda state, value: {"locked": True},
    "unlock": lambda state, value: {"locked": False},
    "dispense": lambda state, value: {"left": state["left"] - value["tablets"]},
}


class Deed(NamedTuple):
    id: str
    action: str
    value: Any
    before: dict[str, Any]
    at: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Device:
    """It reports its state five times a second, and after each command."""

    def __init__(self, name: str, port: int, password: str) -> None:
        self.name, self.state, self.deeds = name, dict(AT_FIRST[name]), list[Deed]()
        self.reports = self.answers = True
        self.lock, self._is_over = threading.RLock(), threading.Event()
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        self.client.username_pw_set(name, password)
        self.client.reconnect_delay_set(0.1, 0.1)
        self.client.on_connect = lambda client, *_: client.subscribe(f"room/{name}/do/+")
        self.client.on_message = lambda _, __, message: self._obey(message)
        self.client.connect("127.0.0.1", port)
        self.client.loop_start()
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def _obey(self, message: mqtt.MQTTMessage) -> None:
        about = dict(getattr(message.properties, "UserProperty", ()))
        if datetime.fromisoformat(about["expires"]) < datetime.now(UTC):
            return
        action, value = message.topic.rpartition("/")[2], json.loads(message.payload or "null")
        with self.lock:
            self.deeds.append(Deed(about["id"], action, value, dict(self.state), time.monotonic()))
            self.state |= EFFECTS[action](self.state, value)
            if self.answers:
                reply = Properties(PacketTypes.PUBLISH)
                reply.CorrelationData = message.properties.CorrelationData
                self.client.publish(message.properties.ResponseTopic, properties=reply)
            self.report()

    def report(self) -> None:
        with self.lock:
            for name, value in self.state.items() if self.reports else ():
                self.client.publish(f"room/{self.name}/state/{name}", json.dumps(value), retain=True)

    def _keep_reporting(self) -> None:
        while not self._is_over.wait(0.2):
            self.report()

    def close(self) -> None:
        self._is_over.set()
        self.client.disconnect()


class Room:
    """Its files go into `folder`: this example's, with free ports, and new passwords."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.port, self.gateway_port = folder, free_port(), free_port()
        self.gateway: subprocess.Popen[str] | None = None
        for path in (*HERE.glob("*.json"), *HERE.glob("*.toml")):
            text = path.read_text().replace(":1883", f":{self.port}").replace(":8742", f":{self.gateway_port}")
            (folder / path.name).write_text(text)
        self.passwords = {name: secrets.token_hex(16) for name in ("gateway", *AT_FIRST)}
        (folder / "gateway.password").write_text(self.passwords["gateway"])
        (folder / "assistant.key").write_text(secrets.token_hex(16))
        self._configure_broker()
        self.start_broker()
        self.devices = {name: Device(name, self.port, self.passwords[name]) for name in AT_FIRST}

    def _configure_broker(self) -> None:
        """Only the gateway may send commands, and a device may speak only for itself."""
        rules = ["user gateway", "topic write room/+/do/+", "topic read room/+/state/+", "topic read immure/#"]
        for name in AT_FIRST:
            rules += [f"user {name}", f"topic read room/{name}/do/+", f"topic write room/{name}/state/+"]
            rules += [f"topic write immure/care-room/replies/{name}"]
        (self.folder / "acl").write_text("\n".join([*rules, ""]))
        (logins := self.folder / "logins").write_text("".join(f"{n}:{each}\n" for n, each in self.passwords.items()))
        subprocess.run(["mosquitto_passwd", "-U", logins], check=True, capture_output=True)
        lines = [f"listener {self.port} 127.0.0.1", f"password_file {logins}", f"acl_file {self.folder}/acl"]
        lines += ["allow_anonymous false", "set_tcp_nodelay true", *["user root"] * (os.geteuid() == 0)]
        (self.folder / "mosquitto.conf").write_text("\n".join([*lines, ""]))

    def start_broker(self) -> None:
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit("install mosquitto")
        self.broker = subprocess.Popen([program, "-c", self.folder / "mosquitto.conf"], stderr=subprocess.DEVNULL)
        while self.broker.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        sys.exit("mosquitto did not start")

    def command(self, *arguments: str, **options: Any) -> "subprocess.Popen[str]":
        """Run immure as the site does, with a state folder of its own."""
        variables = os.environ | {"IMMURE_HOME": str(self.folder / "site-state")}
        words = [sys.executable, "-m", "immure", *arguments]
        return subprocess.Popen(words, cwd=self.folder, env=variables, stdout=subprocess.PIPE, text=True, **options)

    def ask(self, *arguments: str) -> str:
        return self.command(*arguments, stderr=subprocess.DEVNULL).communicate()[0]

    def start_gateway(self) -> None:
        with open(self.folder / "gateway.log", "a") as log:
            self.gateway = self.command("devices", "serve", "site.toml", "--port", str(self.gateway_port), stderr=log)
        if not self.gateway.stdout.readline():
            sys.exit((self.folder / "gateway.log").read_text())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in filter(None, (self.gateway, self.broker)):
            process.terminate()
            process.communicate()
        for device in self.devices.values():
            device.close()
