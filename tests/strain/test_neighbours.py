"""A hog meets its own limit, and the sandbox beside it goes on working. Each hog stops by itself."""

import pytest
from support import need
from support.processes import python
from support.servers import Http

from immure import Sandbox

LIMITS = {"memory": "96M", "processes": 32, "disk": "16M", "output": "1M"}
HOGS = {
    "memory": "held = [bytearray(b'x') * (8 << 20) for _ in range(40)]",
    "processes": """
        import contextlib, os, time
        for _ in range(100):
            with contextlib.suppress(BlockingIOError):
                if os.fork() == 0:
                    time.sleep(0.3)
                    os._exit(0)
        time.sleep(0.3)
        raise SystemExit(1)
    """,
    "disk": "open('/tmp/hog', 'wb').write(bytes(48 << 20))",
    "output": "import os\nfor _ in range(200): os.write(1, bytes(1 << 20))",
    "connections": """
        import contextlib, socket, time
        held = []
        for _ in range(400):
            with contextlib.suppress(OSError):
                held.append(socket.create_connection(("a.test", PORT), 5))
        time.sleep(0.3)
    """,
}


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_does_not_disturb_its_neighbour(hog, rounds):
    need("curl")
    with Http(lambda request: b"hello") as server:
        policy = {"limits": LIMITS, "network": [server.grant("a.test")]}
        work = f"head -c 4M /dev/zero > /tmp/own && (true & true & wait) && curl -sS {server.url('a.test')}"
        with Sandbox(policy) as neighbour:
            bystander = neighbour.spawn(["sleep", "600"])
            for _ in range(rounds):
                with Sandbox(policy) as box:
                    hogging, said = box.spawn(python(HOGS[hog].replace("PORT", str(server.port)))), set()
                    while not (said and hogging.poll()):
                        result = neighbour.run(work, timeout=60)
                        said.add((result.text, result.limits_hit, result.denials))
                    ended = hogging.wait()
                assert said == {("hello", (), ())}
                # Connections wait their turn, so that hog meets no refusal.
                assert hog in ended.limits_hit or (hog, ended.exit_code) == ("connections", 0), ended
            assert bystander.poll() is None
