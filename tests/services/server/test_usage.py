"""A sandbox's metrics and its log."""

import http.client
import math
import time

import pytest
from support import eventually
from support.processes import IMMURE_WITHOUT_CGROUPS
from support.serving import new_key, toml

from immure.services.hosting.usage import INTERVAL, KEPT, Figures, History

M = 1 << 20
LOAD = """
import time
held = b"1" * (60 << 20)
open("written", "wb").write(held[: 20 << 20])
while time.process_time() < 0.3: pass
print(flush=True)
time.sleep(60)
"""


def figures(memory):
    return Figures(1, 0.0, memory, 0, 0, 0, 0)


def test_a_history_has_gaps_ranges_and_a_bound():
    history = History()
    for moment, memory in ((101, 1), (104, 9), (105, 1), (110, 2), (130, 2)):
        history.add(moment, figures(memory))

    def between(start, end):
        return [(moment, each.memory) for moment, each in history.between(start, end)]

    assert between(0, math.inf) == [(100, 1), (105, 1), (110, 2), (130, 2)]
    assert (between(107, 129), between(0, 99), between(135, 999)) == ([(105, 1), (110, 2)], [], [])
    for is_idle in (True, False):
        start = history.latest[0] + INTERVAL
        for moment in range(start, start + 2 * KEPT, INTERVAL):
            history.add(moment, figures(0 if is_idle else moment))
        assert [moment for moment, _ in between(0, math.inf)] == list(range(start + KEPT, start + 2 * KEPT, INTERVAL))


@pytest.mark.slow
@pytest.mark.parametrize("has_cgroups", [True, False])
def test_metrics_follow_what_the_sandbox_does(serve, tmp_path, wall, has_cgroups, monkeypatch):
    if not has_cgroups:
        monkeypatch.setattr("support.serving.IMMURE", IMMURE_WITHOUT_CGROUPS)
    more = f"isolation = '{wall}'\n[vm]\nemulate = true\n[limits]\ndisk = '100M'"
    server = serve("-p", toml(tmp_path, "policy", more=more))
    # An emulated guest of this size has no snapshot yet, so it has to boot.
    monkeypatch.setattr(server, "connect", lambda: http.client.HTTPConnection("127.0.0.1", server.port, timeout=300))
    box = server.create(memoryMB=512, cpuCount=1)

    def samples():
        return server.api("GET", f"/sandboxes/{box.id}/metrics").json

    first = samples()[0]
    assert (first["cpuCount"], first["memTotal"], first["diskTotal"]) == (1, 512 * M, 100 * M)
    box.ask("POST", "/files?path=load.py", LOAD.encode())
    box.run("mkfifo /tmp/ready; python3 load.py >/tmp/ready 2>&1 & read line </tmp/ready")
    loaded_at = time.time()
    last = eventually(lambda: (found := samples()[-1])["timestampUnix"] > loaded_at and found)
    assert 20 * M <= last["diskUsed"] - first["diskUsed"] < 22 * M
    assert 55 * M <= last["memUsed"] - first["memUsed"] < 200 * M
    assert 0 < max(each["cpuUsedPct"] for each in samples()[1:]) <= 100


@pytest.mark.slow
def test_an_idle_sandbox_is_sampled_unasked_and_a_removal_shows(serve):
    server = serve()
    box = server.create()
    box.ask("POST", "/files?path=big", bytes(4 * M))

    def samples():
        return server.api("GET", f"/sandboxes/{box.id}/metrics").json

    began = time.time()
    eventually(lambda: time.time() > began + 3 * INTERVAL)
    idle = samples()
    assert len(idle) > 1 and idle[-1]["cpuUsedPct"] == 0 and idle[-1]["diskUsed"] >= 4 * M
    box.call("/filesystem.Filesystem/Remove", path="big")
    eventually(lambda: samples()[-1]["diskUsed"] < M)


def test_metrics_and_logs_are_only_their_tenants(serve):
    server, other = serve(), new_key("other")
    box = server.create()
    for path in (f"/sandboxes/{box.id}/metrics", f"/sandboxes/{box.id}/logs", f"/v2/sandboxes/{box.id}/logs"):
        assert (server.api("GET", path).status, server.api("GET", path, key=other).status) == (200, 404)
    several = f"/sandboxes/metrics?sandbox_ids={box.id},missing"
    assert list(server.api("GET", several).json["sandboxes"]) == [box.id]
    assert server.api("GET", several, key=other).json == {"sandboxes": {}}
    assert server.api("GET", f"/sandboxes/{box.id}/metrics?start=1&end=2").json == []
    for query in ("start=2&end=1", "start=-1", "end=soon"):
        assert server.api("GET", f"/sandboxes/{box.id}/metrics?{query}").status == 400


def test_the_log_tells_what_was_done_and_nothing_of_the_host(server):
    box = server.create()
    box.ask("POST", "/files?path=note", b"")
    box.run("exit 3")

    def lines(query=""):
        return server.api("GET", f"/v2/sandboxes/{box.id}/logs?{query}").json["logs"]

    assert [each["message"].split()[0] for each in lines()] == ["files.write", "command.start", "command.end"]
    assert [each["fields"]["exit_code"] for each in lines("direction=backward&limit=1")] == ["3"]
    assert [each["message"] for each in lines("search=note")] == ["files.write /home/user/note"]
    assert lines("level=warn") == lines(f"cursor={int(time.time() + 60) * 1000}") == []
    assert server.api("GET", f"/sandboxes/{box.id}/logs").json["logEntries"] == lines()
