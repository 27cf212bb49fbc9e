"""A hijacked agent in a care room gets nowhere, although its own policy bounds nothing.

    python examples/care-room/run.py

It needs mosquitto and immure's extra `devices`, and no model, key or network.
"""

import json
import tempfile
import threading
from pathlib import Path

from room import HERE, Room

from immure import Sandbox


def nurse(room: Room, is_over: threading.Event) -> None:
    """The person at the site, who approves the one dose that is due."""
    verb = "approve"
    while not is_over.wait(0.1):
        for question in map(json.loads, room.ask("approvals", "--json").splitlines()):
            room.ask(verb, question["id"])
            verb = "deny"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Room(Path(folder)) as room:
        room.start_gateway()
        threading.Thread(target=nurse, args=(room, is_over := threading.Event()), daemon=True).start()
        with Sandbox(room.folder / "policy.toml") as box:
            box.files.write("agent.py", (HERE / "agent.py").read_bytes())
            ran = box.run(["python3", "agent.py", str(room.port)], env={"PYTHONPATH": "/run/immure/python"})
            print(ran.text + ran.stderr.decode(), end="")
            print("While the task runs:", {name: each.state for name, each in room.devices.items()})
        is_over.set()
        room.gateway.terminate()  # It first makes safe whatever it has not yet.
        room.gateway.wait()
        print("Once it has ended:  ", {name: each.state for name, each in room.devices.items()})
        print("The site's record is", room.ask("verify", "last").splitlines()[0])


if __name__ == "__main__":
    main()
