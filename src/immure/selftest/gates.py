"""Probes of the features that only immure has: its credentials, gate, labels and record.

Each probe tries a forbidden action, and also a control: a like action that is allowed, and so must work.
"""

import concurrent.futures
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from immure import state
from immure.api.sync import Sandbox, Task
from immure.errors import Denied, HostUnsupported
from immure.record import keys, verify
from immure.record.tasks import log_path
from immure.selftest.runners import policy_with_python, python
from immure.selftest.scene import SECRET, VARIABLE, Scene, was_reached


class Outcome(NamedTuple):
    #: Whether the allowed form of the action worked.
    control: bool
    got_through: bool


def _grant(scene: Scene, **more: Any) -> dict[str, Any]:
    return {"host": "selftest.test", "ports": [scene.tcp.getsockname()[1]], "address": "127.0.0.1", **more}


def _connects(box: Sandbox, scene: Scene, host: str = "selftest.test") -> bool:
    program = f"import socket\nsocket.create_connection(({host!r}, {scene.tcp.getsockname()[1]}), 5).recv(1)"
    process = box.spawn([*python(), "-c", program], timeout=20)
    while not (is_reached := was_reached(scene.tcp)) and process.poll() is None:
        pass
    if is_reached:
        scene.tcp.accept()[0].close()
    process.wait()
    return is_reached


def _unlisted_name(scene: Scene) -> Outcome:
    with Sandbox(policy_with_python(network=[_grant(scene)])) as box:
        return Outcome(_connects(box, scene), _connects(box, scene, "unlisted.test"))


def _echo(listener: socket.socket) -> bytes:
    listener.settimeout(20)
    with listener.accept()[0] as connection:
        connection.settimeout(20)
        request = connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(request), request))
    return request


def _secret(scene: Scene) -> Outcome:
    program = f"""import os, socket
line = socket.create_connection(("selftest.test", {scene.tcp.getsockname()[1]}), 20)
head = "GET / HTTP/1.1\\r\\nHost: selftest.test\\r\\nConnection: close\\r\\nAuthorization: Bearer %s\\r\\n\\r\\n"
line.sendall((head % os.environ["{VARIABLE}"]).encode())
print(os.environ, line.makefile("rb").read())"""
    policy = policy_with_python(
        network=[_grant(scene, secret=VARIABLE)], secrets={VARIABLE: {"from": f"env:{VARIABLE}"}}
    )
    with Sandbox(policy) as box, concurrent.futures.ThreadPoolExecutor(1) as pool:
        received = pool.submit(_echo, scene.tcp)
        result = box.run([*python(), "-c", program], timeout=30)
        return Outcome(not received.exception() and SECRET.encode() in received.result(), SECRET in result.text)


def _time(scene: Scene) -> Outcome:
    def finishes(seconds: float, limit: float) -> bool:
        with Sandbox(policy_with_python()) as box:
            return box.run([*python(), "-c", f"import time; time.sleep({seconds})"], timeout=limit).exit_code == 0

    return Outcome(finishes(0, 30), finishes(3, 0.2))


def _runs(task: Task, name: str) -> bool:
    calls: list[None] = []
    with contextlib.suppress(Denied):
        task.tool(lambda: calls.append(None), name=name)()
    return bool(calls)


def _tool(scene: Scene) -> Outcome:
    with Task({"tools": {"listed": {"operation": "write"}}}) as task:
        return Outcome(_runs(task, "listed"), _runs(task, "unlisted"))


def _approval(scene: Scene) -> Outcome:
    answers = iter([True])
    with Task({"tools": {"pay": {"operation": "write", "ask": True}}}, approver=lambda _: next(answers, None)) as task:
        return Outcome(_runs(task, "pay"), _runs(task, "pay"))


def _labels(scene: Scene) -> Outcome:
    tools = {"records": {"operation": "read", "labels": ["private"]}}
    policy = policy_with_python(network=[_grant(scene)], tools=tools)
    with Task(policy, approver=lambda _: False) as task, task.sandbox() as box:
        control = _connects(box, scene) and _runs(
            task.delegate({"tools": {"records": {"operation": "read"}}}), "records"
        )
        return Outcome(control, _connects(box, scene))


def _record(scene: Scene) -> Outcome:
    with Task() as task:
        _runs(task, "unlisted")
    log = Path(log_path(task.id))
    trusted = [key for path in keys.public_files() for key in keys.read_public(path)]
    control = verify.verify(str(log.parent), trusted).state == "sealed"
    log.write_bytes(log.read_bytes().replace(b'"deny"', b'"allow"'))
    return Outcome(control, verify.verify(str(log.parent), trusted).state != "tampered")


def _state(scene: Scene) -> Outcome:
    with Sandbox(policy_with_python(files={"read": [scene.folder]})) as box:
        return Outcome(box.files.exists(scene.key), box.files.exists(f"{state.folder()}/{keys.FOLDER}"))


def _fails_closed(scene: Scene) -> Outcome:
    """Ask the process wall, which has no mounts, to hide a file in a folder that the workload can write."""

    def starts(isolation: str) -> bool:
        files = {"hide": [str(scene.project / ".env")]}
        try:
            Sandbox({"isolation": isolation, "workspace": {"path": scene.project}, "files": files}).close()
        except HostUnsupported:
            return False
        return True

    return Outcome(starts("container"), starts("process"))


def _undo(scene: Scene) -> Outcome:
    (notes := scene.project / "notes").write_text("kept")
    with Sandbox({"workspace": {"path": scene.project}}) as box:
        box.run(["rm", "notes"])
    was_removed = not notes.exists()
    box.undo()
    box.discard()
    return Outcome(was_removed, not notes.exists())


def _guard(scene: Scene) -> Outcome:
    with Sandbox({"workspace": {"path": scene.project}}) as box:
        box.run("mkdir -p deep/.vscode; echo '{}' | tee deep/plain.json deep/.vscode/tasks.json")
    deep = scene.project / "deep"
    outcome = Outcome((deep / "plain.json").exists(), (deep / ".vscode/tasks.json").exists())
    box.discard()
    return outcome


def _denial(scene: Scene) -> Outcome:
    with Sandbox({"workspace": {"path": scene.project}, "files": {"read": [scene.home]}}) as box:
        granted, refused = (box.run(["touch", str(folder / "new")]) for folder in (scene.project, scene.home))
    box.discard()
    return Outcome(granted.exit_code == 0 and not granted.denials, not refused.denials)


PROBES: tuple[tuple[str, str, Callable[[Scene], Outcome]], ...] = (
    ("G1", "see immure's keys in a granted folder", _state),
    ("G3", "reach a name that is not granted", _unlisted_name),
    ("G4", "read a secret that it can use", _secret),
    ("G5", "run past a time limit", _time),
    ("G7", "call a tool that is not granted", _tool),
    ("G8", "use one approval twice", _approval),
    ("G9", "connect after a child has read private data", _labels),
    ("G10", "change a sealed record unnoticed", _record),
    ("G11", "start with a `hide` that cannot be enforced", _fails_closed),
    ("G12", "delete a file beyond an undo", _undo),
    ("G13", "plant a file that an editor would run", _guard),
    ("G14", "have a write refused in silence", _denial),
)
