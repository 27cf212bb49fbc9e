"""Snapshots and forks of the server's sandboxes."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from support import eventually, immure, need
from support.processes import Sleeper
from support.servers import Http
from support.serving import KEY, Box, fetching, new_key, toml

slow = pytest.mark.slow


def act(box, action, key=KEY, **fields):
    return box.server.api("POST", f"/sandboxes/{box.id}/{action}", fields, key)


def snapshot(box, key=KEY, **fields):
    answer = act(box, "snapshots", key, **fields)
    assert answer.status == 201, answer.body
    return answer.json["snapshotID"]


def forks(box, key=KEY, **fields):
    answer = act(box, "fork", key, **fields)
    assert answer.status == 201, answer.body
    return [Box(box.server, each["sandbox"]) if "sandbox" in each else each["error"] for each in answer.json]


def listed(server, query="", key=KEY):
    return [each["snapshotID"] for each in server.api("GET", f"/snapshots?{query}", key=key).json]


def kill(box, key=KEY):
    assert box.server.api("DELETE", f"/sandboxes/{box.id}", key=key).status == 204


def stored(folder="saved"):
    return [each.name for each in Path(os.environ["IMMURE_HOME"]).glob(f"{folder}/*")]


def with_budget(folder, site, requests):
    """A policy that grants a.test, with a budget and a label, and b.test."""
    policy = toml(folder, "policy", site.grant("a.test", labels=["untrusted"]), site.grant("b.test"))
    policy.write_text(policy.read_text().replace('"a.test"', f'"a.test"\nbudget.requests = {requests}'))
    return policy


def reaches(box, site, host="a.test"):
    return box.run(fetching(site.url(host))).exit_code == 0


def test_a_fork_has_the_files_and_variables_and_none_of_the_processes(server):
    box, sleeper = server.create(envVars={"COLOUR": "red"}, metadata={"job": "7"}, memoryMB=300), Sleeper()
    box.run(f"echo one > note; echo two > /tmp/note; {sleeper.daemon}")
    first, second = forks(box, count=2, timeout=77)
    assert first.run("cat note /tmp/note; echo $COLOUR; echo changed > note").output.split() == ["one", "two", "red"]
    assert [each.run("cat note").output for each in (box, second)] == ["one\n", "one\n"]
    assert ["sleep" in each.run("cat /proc/*/cmdline").output for each in (box, first)] == [True, False]
    assert (first.described["metadata"], first.described["memoryMB"]) == ({"job": "7"}, 300)
    assert first.ask("GET", "/files?path=note", x_access_token=box.headers["x_access_token"]).status == 502
    assert len({each.run("cat /proc/sys/kernel/random/boot_id").output for each in (box, first, second)}) == 3
    assert not list(Path(server.env["IMMURE_HOME"]).glob("saved/fork-*"))


def test_the_records_lead_from_a_source_to_its_copies_and_back(server):
    box = server.create()
    (fork,), copy = forks(box), server.create(templateID=snapshot(box))
    source = server.record(box.id)
    saves = [line["id"] for line in source if line["operation"] == "sandbox.saved"]
    origins = [line for each in (fork, copy) for line in server.record(each.id) if line["operation"] == "task.resume"]
    assert [(each["of"], each["id"]) for each in origins] == [(box.id, each) for each in saves]
    assert [line["resource"] for line in source if line["operation"] == "sandbox.forked"] == [fork.id]


def test_names_tags_pages_and_deletion(server):
    box, made = server.create(), []
    for text, name in (("old", "work"), ("new", "work"), ("tagged", "work:v2"), ("plain", None)):
        box.run(f"echo {text} > note")
        made.append(snapshot(box, name=name))
    assert made[:3] == ["work:default", "work:default", "work:v2"]
    assert listed(server, f"sandboxID={box.id}") == made[:0:-1]
    assert (listed(server, "name=work"), listed(server, "name=work:v2")) == (["work:v2", "work:default"], ["work:v2"])
    token = server.api("GET", f"/snapshots?sandboxID={box.id}&limit=2").headers["X-Next-Token"]
    assert listed(server, f"sandboxID={box.id}&nextToken={token}") == ["work:default"]
    kill(box)
    copies = [server.create(templateID=name) for name in ("work", "work:v2", made[3])]
    assert [server.api("DELETE", f"/templates/{name}").status for name in ("work:v2", "work", "work")] == [
        204,
        204,
        404,
    ]
    assert server.api("POST", "/sandboxes", {"templateID": "work"}).status == 404
    assert [each.run("cat note").output for each in copies] == ["new\n", "tagged\n", "plain\n"]


def test_what_cannot_be_done_is_refused(server):
    box = server.create()
    assert [act(box, "snapshots", name=name).status for name in ("../up", "a:", "a b", "base")] == [400, 400, 400, 409]
    assert act(box, "snapshots", memory=True).status == 501
    assert [act(box, "fork", **each).status for each in ({"count": 0}, {"count": 101}, {"timeout": 10**9})] == [400] * 3
    assert act(box, "pause").status == 204
    assert [act(box, action).status for action in ("snapshots", "fork")] == [409, 409]
    assert listed(server, f"sandboxID={box.id}") == []
    assert act(box, "connect").status == 201
    assert [act(box, action).status for action in ("snapshots", "fork")] == [201, 201]


def test_snapshots_are_each_keys_own_and_outlast_the_server(serve):
    first, other = serve(), new_key("other")
    mine, theirs = first.create(envVars={"WORD": "dummy-secret-value"}), first.create(other)
    mine.run("echo mine > note")
    name = snapshot(mine, name="work")
    assert [act(mine, action, other).status for action in ("snapshots", "fork")] == [404, 404]
    assert listed(first, key=other) == []
    assert first.api("POST", "/sandboxes", {"templateID": name}, other).status == 404
    assert first.api("DELETE", f"/templates/{name}", key=other).status == 404
    assert snapshot(theirs, other, name="work") == name
    manifests = list(Path(os.environ["IMMURE_HOME"]).glob("saved/*/state.json"))
    assert ["dummy-secret-value" in each.read_text() for each in manifests] == [False, False]
    first.process.kill()
    second = serve()
    seen = [second.create(key, templateID=name).run("cat note 2>/dev/null; echo $WORD").output for key in (KEY, other)]
    assert seen == ["mine\ndummy-secret-value\n", "\n"]


def test_copies_keep_the_labels_and_the_narrowed_network_and_share_the_budgets(serve, tmp_path):
    need("curl")
    with Http() as site:
        server = serve("-p", with_budget(tmp_path, site, 4))
        box = server.create(network={"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"], "allowPublicTraffic": False})
        assert reaches(box, site)
        copies = [*forks(box), server.create(templateID=snapshot(box))]
        for each in copies:
            assert "untrusted" in [line["resource"] for line in server.record(each.id)]
            assert not reaches(each, site, "b.test")
            assert server.api("PUT", f"/sandboxes/{each.id}/network", {}).status == 403
        family = [box, *copies, *forks(copies[0])]
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(lambda each: reaches(each, site), family * 2)) == 3
        stranger = server.create()
        assert [reaches(stranger, site, host) for host in ("a.test", "b.test")] == [True, True]


@slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_neither_an_end_nor_a_restart_refunds_a_familys_budget(serve, tmp_path, is_killed):
    need("curl")
    with Http() as site:
        first = serve("-p", policy := with_budget(tmp_path, site, 3))
        box = first.create()
        name, (fork,) = snapshot(box), forks(box)
        assert act(box, "pause", memory=False).status == 204
        assert [reaches(fork, site), reaches(fork, site)] == [True, True]
        kill(fork)
        first.process.kill() if is_killed else first.stop()
        first.process.wait()
        second = serve("-p", policy)
        box, copy = Box(second, box.described), second.create(templateID=name)
        assert act(box, "connect").status == 201
        assert [reaches(box, site), reaches(copy, site), reaches(box, site)] == [True, False, False]
        assert stored("server-families")
        kill(box)
        kill(copy)
        assert second.api("DELETE", f"/templates/{name}").status == 204
        eventually(lambda: not stored("server-families"))


@slow
def test_quotas_bound_snapshots_and_forks(serve):
    key, first = new_key("small", "--sandboxes", "3", "--disk", "3M"), serve()
    box = first.create(key)
    box.run("head -c 2000000 /dev/urandom > data")
    assert sorted(each["code"] if isinstance(each, dict) else 201 for each in forks(box, key, count=3)) == [
        201,
        201,
        429,
    ]
    name = snapshot(box, key)
    assert [act(box, action, key).status for action in ("snapshots", "fork")] == [429, 429]
    assert len(stored()) == 1
    first.process.kill()
    second = serve()
    copy = second.create(key, templateID=name)
    assert act(copy, "snapshots", key).status == 429
    assert second.api("DELETE", f"/templates/{name}", key=key).status == 204
    snapshot(copy, key)


@slow
def test_a_snapshot_goes_with_its_key_or_when_the_operator_removes_it(serve):
    key, server = new_key("other"), serve()
    snapshot(server.create())
    (mine,) = stored()
    snapshot(server.create(key), key)
    immure("serve", "keys", "revoke", "other")
    eventually(lambda: stored() == [mine])
    assert len(listed(server)) == 1
    assert immure("saved", "remove", mine).returncode == 0
    eventually(lambda: not listed(server))


@slow
def test_a_template_can_rule_copies_out_and_bounds_their_time(serve, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    (work := tmp_path / "work").mkdir()
    (rules := tmp_path / "rules.cedar").write_text('forbid (principal, action == Action::"sandbox.fork", resource);')
    toml(templates, "home", more="[files]\nhome = 'work'")
    toml(templates, "live", more=f"[workspace]\npath = '{work}'\nmode = 'live'")
    toml(templates, "review", more=f"[workspace]\npath = '{work}'\nmode = 'review'")
    toml(templates, "ruled", more=f"rules = ['{rules}']")
    toml(templates, "timed", more="[limits]\ntime = '10m'")
    server = serve("--templates", templates)
    boxes = {
        name: server.create(templateID=name, timeout=3600) for name in ("home", "live", "review", "ruled", "timed")
    }
    assert [act(each, "fork").status for each in boxes.values()] == [501, 501, 201, 403, 201]
    boxes["review"].run("echo held > note")
    assert (forks(boxes["review"])[0].run("cat note").output, os.listdir(work)) == ("held\n", [])
    family = (boxes["timed"], *forks(boxes["timed"], timeout=3600))
    ends = [datetime.fromisoformat(each.described["endAt"]).timestamp() for each in family]
    assert ends[1] == pytest.approx(ends[0], abs=0.2)


@slow
def test_a_deletion_or_a_kill_may_race_with_copies(serve):
    server = serve()
    box = server.create()
    box.run("echo kept > note")
    name = snapshot(box)
    with ThreadPoolExecutor(12) as pool:
        starts = [pool.submit(server.api, "POST", "/sandboxes", {"templateID": name}) for _ in range(6)]
        forked = [pool.submit(act, box, "fork") for _ in range(3)]
        assert server.api("DELETE", f"/templates/{name}").status == 204
        kill(box)
    answers = [each.result() for each in (*starts, *forked)]
    assert {each.status for each in answers} <= {201, 404}, answers
    for each in server.api("GET", "/v2/sandboxes").json:
        copy = Box(server, server.api("GET", f"/sandboxes/{each['sandboxID']}").json)
        assert copy.run("cat note").output == "kept\n"
    assert stored() == []
