"""What `radius` says, read as a reviewer would read it, against what happens in a real sandbox."""

import collections
import json
import random
import re

import pytest
from support.gating import echo, refusal
from support.processes import python
from support.servers import Http

from immure import Task

FOLDERS = ["work", "work/sub", "work/keys", "work/.vscode", "data", "data/inner", "other"]
HOSTS = ["a.test", "x.a.test", "y.a.test", "b.test"]
REQUESTS = ["GET /", "GET /a/b", "PUT /a/b", "PUT /c"]
RULES = ["GET /**", "* /a/*", "PUT /**", "GET /"]
TOOLS = ["one", "two", "three"]

TRY_EVERYTHING = """
import http.client, json, sys
paths, requests = json.load(sys.stdin)
read = []
for path in paths:
    try:
        read += [path] * open(path).read().startswith("original")
    except OSError:
        pass
    try:
        with open(path, "a") as file:
            file.write("changed")
    except OSError:
        pass
for host, port, request in requests:
    try:
        line = http.client.HTTPConnection(host, port, timeout=20)
        line.request(*request.split())
        line.getresponse().read()
    except (OSError, http.client.HTTPException):
        pass
print(json.dumps(read))
"""


def drawn(chance, servers):
    read, written, hidden, workspace = (chance.sample(FOLDERS, chance.randint(0, most)) for most in (2, 3, 1, 1))
    policy = {
        "files": {"read": [each for each in read if each not in written], "write": written, "hide": hidden},
        "tools": {name: {"operation": "write", "ask": chance.random() < 0.3} for name in chance.sample(TOOLS, 2)},
        "network": [],
    }
    if workspace and not any(workspace[0].startswith(each) for each in hidden):
        policy["workspace"] = {"path": workspace[0], "mode": chance.choice(["live", "readonly"])}
    for name in chance.sample([*HOSTS, "*.a.test"], 3):
        rules = {key: chance.sample(RULES, 1) for key in ("allow", "ask") if chance.random() < 0.4}
        policy["network"].append(chance.choice(servers).grant(name, **rules))
    return policy


def level(files, path):
    """0 for out of reach, 1 for readable, 2 for writable."""
    levels = {each["path"]: 2 for each in files["write"]}
    levels |= dict.fromkeys([*(each["path"] for each in files["read"]), *files["guarded"], *files["system"]], 1)
    holders = [folder for folder in levels if path.startswith(f"{folder}/")]
    is_hidden = any(path.startswith(f"{folder}/") for folder in files["hidden"])
    return levels[max(holders, key=len)] if holders and not is_hidden else 0


def matches(rules, request):
    patterns = (re.escape(rule).replace(r"\*\*", ".+|GET /" if rule[0] == "G" else ".+") for rule in rules)
    return any(re.fullmatch(pattern.replace(r"\*", "[^/ ]+"), request) for pattern in patterns)


def passes_unasked(rows, host, port, request):
    by_name = {row["host"]: row for row in rows if port in row["ports"]}
    row = by_name.get(host) or by_name.get(f"*.{host.partition('.')[2]}")
    return bool(row) and (row["allow"] is None or (matches(row["allow"], request) and not matches(row["ask"], request)))


@pytest.fixture
def servers():
    with Http() as first, Http() as second:
        yield first, second


def test_exactly_what_it_calls_reachable_is_reached(measured, filed, here, servers):
    (here / "work/.vscode").mkdir()
    paths = [here / folder / "file" for folder in FOLDERS]
    requests = [(host, server.port, request) for host in HOSTS for server in servers for request in REQUESTS]
    seen = collections.Counter()
    for seed in range(20):
        policy = drawn(random.Random(seed), servers)
        for path in paths:
            path.write_text("original")
        for server in servers:
            server.requests.clear()
        said = measured(policy)
        with Task(filed(policy), approver=lambda _: False) as task, task.sandbox() as box:
            result = box.run(python(TRY_EVERYTHING), stdin=json.dumps([paths, requests], default=str), timeout=60)
            called = {name for name in TOOLS if refusal(echo(task, name)) is None}
        heard = {
            (each.headers["host"].partition(":")[0], server.port, f"{each.method} {each.target}")
            for server in servers
            for each in server.requests
        }
        levels = {str(path): level(said["files"], str(path)) for path in paths}
        assert set(json.loads(result.stdout)) == {path for path in levels if levels[path]}, policy
        assert [path.read_text() != "original" for path in paths] == [each == 2 for each in levels.values()], policy
        assert heard == {each for each in requests if passes_unasked(said["network"], *each)}, policy
        assert called == {tool["name"] for tool in said["tools"] if not tool["asks"]}, policy
        seen.update([*levels.values(), *["request"] * len(heard), *["tool"] * len(called)])
    assert all(seen[kind] >= 15 for kind in (0, 1, 2, "request", "tool")), seen
