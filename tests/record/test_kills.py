"""G10 and G7 together: whenever a supervisor dies, its records open and hold all that it let happen."""

import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import need
from support.servers import Http

from immure.record import keys, reader, verify
from immure.record.tasks import log_path, task_ids

# Short tasks, signed often, so that a kill is likely to land in a start, a checkpoint or a seal. No path is used
# twice, because repeats may be counted rather than written.
SUPERVISOR = """
import http.client, json, sys
from immure import Task
from immure.record import notary

notary.INTERVAL = 0.005
grant, curl = json.loads(sys.argv[1]), sys.argv[2]
port = grant["ports"][0]

def fetch(path):
    line = http.client.HTTPConnection(grant["address"], port)
    line.request("GET", path)
    line.getresponse().read()
    line.close()

print(flush=True)
for _ in range(100):
    with Task({"network": [grant], "tools": {"fetch": {"operation": "read"}}}) as task:
        for number in range(5):
            task.tool(fetch)(f"/{task.id}/tool/{number}")
        with task.sandbox() as box:
            box.run([curl, "-s", f"http://site.test:{port}/{task.id}/curl/[1-20]"])
"""


def allowed_paths(task):
    for entry in reader.entries(task):
        if entry.get("decision") == "allow" and entry["operation"] == "read":
            yield entry["arguments"]["path"]
        elif entry.get("decision") == "allow" and entry["operation"] == "network.request":
            yield "/" + entry["resource"].partition("/")[2]


def kill_one(server, chance):
    grant = json.dumps(server.grant("site.test", allow=["GET /**"]))
    with subprocess.Popen([sys.executable, "-c", SUPERVISOR, grant, need("curl")], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            # Most kills are timed from an effect, so that a slow machine does not spend them all on imports.
            before, deadline = len(server.requests), time.monotonic() + 30
            wanted = chance.choice([0, 1, chance.randrange(6, 60), chance.randrange(6, 60), 25])
            while len(server.requests) < before + wanted and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.02 if wanted > 1 else 0.2))
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("kills", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_after_a_kill_every_record_opens_and_has_each_effect_that_was_seen(kills, tmp_path, monkeypatch):
    chance, states, recorded = random.Random(kills), Counter(), set()
    with Http() as server:
        for group in range(kills // 5):  # Five share a state folder: one makes its keys, and the others recover it.
            monkeypatch.setenv("IMMURE_HOME", str(tmp_path / str(group)))
            for _ in range(5):
                kill_one(server, chance)
            trusted = [key for path in keys.public_files() for key in keys.read_public(path)]
            for task in task_ids():
                log = Path(log_path(task))
                found = verify.verify(str(log.parent), trusted)
                assert found.state in ("sealed", "crashed"), (log, found)
                states[found.state] += 1
                recorded.update(allowed_paths(task) if log.exists() else ())
    seen = [request.target for request in server.requests]
    print(f"{kills} kills: {dict(states)}, {len(seen)} effects seen, {len(recorded)} recorded")
    assert set(seen) - recorded == set()
    assert len(seen) == len(set(seen))
    assert {path.split("/")[2] for path in seen} == {"tool", "curl"}
    assert states["sealed"] and states["crashed"]
