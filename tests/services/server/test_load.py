"""Many tenants' sandboxes through pauses, a flood and a restart.

IMMURE_LOAD_SANDBOXES=500 gives the full size, and `-s` shows the figures.
"""

import contextlib
import itertools
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.serving import Box

from immure.services.hosting import keys

SANDBOXES = int(os.environ.get("IMMURE_LOAD_SANDBOXES", "50"))
TENANTS, CLIENTS, FLOODERS = 20, 8, 32
#: The flooding key's quota, and the requests that it sends at most.
FLOOD_SANDBOXES, FLOOD_REQUESTS = 8, 200_000


@contextlib.contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.1f} s")


@contextlib.contextmanager
def flood(server, key):
    """One tenant creates, pauses and kills as fast as it can. Gives the statuses that it has had."""
    statuses, ending = [], threading.Event()

    def one():
        while not ending.is_set() and len(statuses) < FLOOD_REQUESTS:
            statuses.append((made := server.api("POST", "/sandboxes", {}, key)).status)
            if made.status == 201:
                server.api("POST", f"/sandboxes/{made.json['sandboxID']}/pause", {"memory": False}, key)
                server.api("DELETE", f"/sandboxes/{made.json['sandboxID']}", key=key)

    with ThreadPoolExecutor(FLOODERS) as pool:
        running = [pool.submit(one) for _ in range(FLOODERS)]
        try:
            yield statuses
        finally:
            ending.set()
    for each in running:
        each.result()


@pytest.mark.slow
def test_no_file_is_lost_no_tenant_sees_anothers_and_a_flood_holds_nobody_up(serve):
    tenants = [keys.add(f"tenant{number}", "tenant", None, keys.Quotas()) for number in range(TENANTS)]
    flooder = keys.add("flooder", "tenant", None, keys.Quotas(sandboxes=FLOOD_SANDBOXES))
    owners = list(itertools.islice(itertools.cycle(tenants), SANDBOXES))
    server, waits = serve("--keep-processes", "5s"), []

    def create(number):
        """Of each four, one stays running, two are paused, and one is paused, resumed and written to again."""
        began, key, kind = time.monotonic(), owners[number], (number + number // TENANTS) % 4
        box = server.create(key, timeout=3600, metadata={"number": str(number)})
        waits.append(time.monotonic() - began)
        assert box.run(f"yes {box.id} | head -c 100000 > data; echo {number} > /tmp/number").exit_code == 0
        if kind:
            assert server.api("POST", f"/sandboxes/{box.id}/pause", {"memory": kind != 1}, key).status == 204
        if kind == 3:
            assert server.api("POST", f"/sandboxes/{box.id}/connect", {"timeout": 3600}, key).status == 201
        if kind in (0, 3):
            assert box.run("echo again > later").exit_code == 0
        return box.described, "again\n" if kind in (0, 3) else ""

    def check(number):
        described, later = made[number]
        box, path = Box(server, described), f"/sandboxes/{described['sandboxID']}"
        assert server.api("POST", f"{path}/connect", {}, owners[number - 1]).status == 404
        assert box.run("true", x_access_token=made[number - 1][0]["envdAccessToken"]).error
        assert server.api("POST", f"{path}/connect", {"timeout": 3600}, owners[number]).status in (200, 201)
        read = box.run(f"yes {box.id} | head -c 100000 | cmp - data && cat /tmp/number && cat later 2>/dev/null")
        assert read.output == f"{number}\n{later}"

    def report(what):
        print(f"a create {what}: median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s")
        waits.clear()

    first, second = SANDBOXES * 2 // 5, SANDBOXES * 4 // 5
    with ThreadPoolExecutor(CLIENTS) as pool:
        with timed(f"{first} sandboxes"):
            made = list(pool.map(create, range(first)))
        report("without the flood")
        with flood(server, flooder) as statuses, timed(f"{second - first} more, in the flood"):
            made += pool.map(create, range(first, second))
            assert len(statuses) < FLOOD_REQUESTS, "the others were served only once the flood was over"
        assert set(statuses) == {201, 429}
        assert statuses.count(201) < 10 * (second - first), "the flood took nearly every turn"
        print(f"the flood: {len(statuses)} creates, of which {statuses.count(201)} were admitted")
        report("in the flood")
        with timed("the shutdown"):
            server.process.terminate()
            assert server.process.wait(60 + SANDBOXES) == 0
        with timed("the restart"):
            server = serve()
        made += pool.map(create, range(second, SANDBOXES))
        for key in tenants:
            seen = server.api("GET", "/v2/sandboxes?limit=1000", key=key).json
            own = {str(number): made[number][0]["sandboxID"] for number in range(SANDBOXES) if owners[number] == key}
            assert {each["metadata"]["number"]: each["sandboxID"] for each in seen} == own
        with timed(f"connecting to all {SANDBOXES} and reading their files"):
            list(pool.map(check, range(SANDBOXES)))
        with timed(f"the shutdown with all {SANDBOXES} running"):
            server.process.terminate()
            assert server.process.wait(60 + SANDBOXES) == 0
