"""What outlasts a pause, a restart, a kill and a full disk."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import IMMURE, eventually, images, immure, need, serving
from support.previews import Preview
from support.processes import Sleeper, cgroups_of
from support.servers import Http
from support.serving import KEY, Box, fetching, new_key, toml

slow = pytest.mark.slow


def act(box, action, key=KEY, **fields):
    return box.server.api("POST", f"/sandboxes/{box.id}/{action}", fields, key)


def pause(box, key=KEY, **fields):
    answer = act(box, "pause", key, **fields)
    assert answer.status == 204, answer.body


def on(server, box):
    """The same sandbox, with the token that its client already has, on another server."""
    return Box(server, box.described)


def connected(server, box, key=KEY):
    answer = act(box := on(server, box), "connect", key)
    assert answer.status in (200, 201), answer.body
    return box


def listed(server, key=KEY):
    return {each["sandboxID"]: each for each in server.api("GET", "/v2/sandboxes", key=key).json}


def kill(server):
    server.process.kill()
    server.process.wait()


def stored():
    """The files that the state folder has for saved sandboxes."""
    home = Path(os.environ["IMMURE_HOME"])
    return [*home.glob("saved/*"), *home.glob("server-sandboxes/*/*")]


def tasks():
    return sorted(os.listdir(Path(os.environ["IMMURE_HOME"], "tasks")))


def test_running_and_paused_sandboxes_come_back_after_a_restart(serve):
    first, sleeper, other = serve(), Sleeper(), new_key("other")
    running = first.create(metadata={"job": "7"}, envVars={"COLOUR": "dummy-teal"}, timeout=600, memoryMB=128)
    paused = first.create()
    running.run(f"echo one > note; echo two > /tmp/note; {sleeper.daemon}")
    sleeper.started()
    paused.run("echo three > note")
    pause(paused)
    before = listed(first)
    assert listed(first) == before
    first.stop()
    assert (first.process.returncode, sleeper.pids()) == (0, [])
    secrets = (b"dummy-teal", running.headers["x_access_token"].encode())
    files = [path for top in stored() for path in (top, *top.rglob("*")) if path.is_file()]
    assert files and not [path for path in files if any(each in path.read_bytes() for each in secrets)]

    second = serve()
    assert (listed(second), listed(second, other)) == (before, {})
    assert act(on(second, paused), "connect", other).status == 404
    assert on(second, running).run("cat note /tmp/note; echo $COLOUR").output == "one\ntwo\ndummy-teal\n"
    assert listed(second) == before
    assert "paused" in on(second, paused).run("true").error["message"]
    assert connected(second, paused).run("cat note").output == "three\n"
    links = {line["operation"]: line for line in second.record(tasks()[2])}
    assert (links["task.resume"]["of"], links["sandbox.continue"]["resource"]) == (running.id, running.id)
    assert [second.api("DELETE", f"/sandboxes/{each.id}").status for each in (running, paused)] == [204, 204]
    assert stored() == []


def test_a_kill_leaves_the_last_saved_state(serve):
    first = serve()
    paused, resumed, unsaved = first.create(), first.create(), first.create()
    resumed.run("echo saved > note")
    pause(resumed)
    connected(first, resumed).run("echo later > note")
    paused.run("echo saved > note")
    pause(paused)
    kill(first)
    second = serve()
    assert {name: each["state"] for name, each in listed(second).items()} == {paused.id: "paused", resumed.id: "paused"}
    assert on(second, resumed).run("true").error and on(second, unsaved).run("true").error
    assert [connected(second, each).run("cat note").output for each in (paused, resumed)] == ["saved\n"] * 2


@slow
def test_files_and_the_interpreter_come_back_behind_each_wall(serve, tmp_path, wall):
    policy = toml(tmp_path, "policy", more=f"isolation = '{wall}'\n[vm]\nemulate = true")
    first = serve("-p", policy)
    box = first.create()
    box.ask("POST", "/execute", {"code": "open('note', 'w').write('kept'); number = 1"})
    first.stop()
    box = on(serve("-p", policy), box)
    assert box.run("cat note").output == "kept"
    assert b"kept False" in box.ask("POST", "/execute", {"code": "print(open('note').read(), 'number' in dir())"}).body


@slow
def test_changes_to_an_image_come_back_even_without_the_template(serve, tmp_path):
    toml(tmp_path, "busy", more=f"image = '{images.Image(images.busybox()).write(tmp_path / 'layout')}'")
    first = serve("--templates", tmp_path)
    box = first.create(templateID="busy")
    assert box.run("echo mine >> /etc/motd").exit_code == 0
    first.stop()
    assert on(serve(), box).run("cat /etc/motd").output == "from the image\nmine\n"


@slow
def test_a_paused_sandbox_gives_back_its_memory_and_keeps_its_place(serve):
    server, sleeper = serve("--keep-processes", "0.1s"), Sleeper()
    key = new_key("small", "--memory", "128M", "--sandboxes", "2")
    box = server.create(key, memoryMB=128, autoResume={"enabled": True})
    box.run(f"echo kept > note; {sleeper.daemon}")
    sleeper.started()
    assert server.api("POST", "/sandboxes", {"memoryMB": 128}, key).status == 429
    pause(box, key)
    second = eventually(lambda: server.api("POST", "/sandboxes", {"memoryMB": 128}, key).json.get("sandboxID"))
    assert not sleeper.pids()
    assert act(box, "connect", key).status == 429
    assert server.api("POST", f"/sandboxes/{second}/pause", {"memory": False}, key).status == 204
    assert "2 sandboxes" in server.api("POST", "/sandboxes", {"memoryMB": 128}, key).json["message"]
    assert box.run("cat note").output == "kept\n"


@slow
def test_processes_stay_stopped_through_the_save_and_go_on_at_a_prompt_resume(serve):
    server, sleeper = serve(), Sleeper()
    box = server.create()
    box.run(sleeper.daemon)
    sleeper.started()

    def states():
        return {Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in sleeper.pids()}

    pause(box)
    assert states() == {"T"}
    connected(server, box)
    eventually(lambda: states() == {"S"})


@slow
def test_the_disk_quota_refuses_a_pause_and_never_a_shutdown(serve):
    first, key = serve(), new_key("small", "--disk", "1M")
    box = first.create(key)
    pause(box, key)
    connected(first, box, key).run("head -c 2M /dev/urandom > big")
    refused = act(box, "pause", key)
    assert (refused.status, box.run("wc -c < big").output) == (429, "2097152\n")
    first.stop()
    second = serve()
    assert second.api("POST", "/sandboxes", {}, key).status == 429
    assert on(second, box).run("wc -c < big").output == "2097152\n"
    second.api("DELETE", f"/sandboxes/{box.id}", key=key)
    second.create(key)


@slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_budgets_labels_and_a_narrowed_network_carry_on(serve, tmp_path, is_killed):
    need("curl")
    with Http() as site:
        grants = [site.grant("a.test", labels=["untrusted"]), site.grant("b.test")]
        policy = toml(tmp_path, "policy", *grants)
        policy.write_text(policy.read_text().replace('"a.test"', '"a.test"\nbudget.requests = 3'))
        first = serve("-p", policy)
        box, control = first.create(), first.create()

        def reaches(box, host):
            return box.run(fetching(site.url(host))).exit_code == 0

        assert reaches(box, "a.test")
        pause(box, memory=False)
        pause(control)
        assert reaches(connected(first, box), "a.test")
        only = {"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}
        assert first.api("PUT", f"/sandboxes/{box.id}/network", only).status == 204
        kill(first) if is_killed else first.stop()
        second = serve("-p", policy)
        box = connected(second, box)
        assert "untrusted" in [line["resource"] for line in second.record(tasks()[-1])]
        assert [reaches(box, host) for host in ("b.test", "a.test", "a.test")] == [False, True, False]
        assert reaches(connected(second, control), "b.test")


@slow
def test_what_a_resumed_sandbox_spends_is_written_down_unasked(serve, tmp_path):
    need("curl")
    with Http() as site:
        policy = toml(tmp_path, "policy", site.grant("a.test"))
        policy.write_text(policy.read_text() + "budget.requests = 1\n")
        first = serve("-p", policy)
        pause(box := first.create())
        connected(first, box)
        before = (facts := stored()[-1]).read_bytes()
        assert box.run(fetching(site.url("a.test"))).exit_code == 0
        eventually(lambda: facts.read_bytes() != before)
        kill(first)
        assert "budget" in connected(serve("-p", policy), box).run(fetching(site.url("a.test"))).error


@slow
def test_a_narrowed_ceiling_binds_a_saved_sandbox_and_gives_it_nothing(serve, tmp_path):
    need("curl")
    (templates := tmp_path / "templates").mkdir()
    with Http() as site:
        a, b, c = (site.grant(f"{name}.test") for name in "abc")
        toml(templates, "web", a, b)
        options = ("--templates", templates, "-p", toml(tmp_path, "ceiling", a, b, c))
        first = serve(*options)
        boxes = [first.create(), first.create(templateID="web")]
        for box in boxes:
            box.run("echo kept > note")
        first.stop()
        toml(tmp_path, "ceiling", a, c, more="[limits]\nmemory = '128M'")
        second = serve(*options)
        boxes = [connected(second, box) for box in boxes]
        assert [box.run("cat note").output for box in boxes] == ["kept\n"] * 2
        got = [[name for name in "abc" if box.run(fetching(site.url(f"{name}.test"))).exit_code == 0] for box in boxes]
        assert got == [["a", "c"], ["a"]]
        assert [each["memoryMB"] for each in listed(second).values()] == [128, 128]


@slow
def test_time_outs_retention_and_the_time_limit_hold_on_disk(serve, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    toml(templates, "hour", more="[limits]\ntime = '1h'")
    first = serve("--templates", templates)
    limited, running = first.create(templateID="hour", timeout=7200), first.create()
    pausing = first.create(autoPause=True)
    pause(first.create(pausedRetentionSeconds=1), memory=False)
    eventually(lambda: len(listed(first)) == 3 and not stored())
    ends = listed(first)[limited.id]["endAt"]
    first.stop()
    second = serve("--templates", templates)
    assert listed(connected(second, limited).server)[limited.id]["endAt"] == ends
    assert [act(on(second, box), "timeout", timeout=0).status for box in (running, pausing)] == [204, 204]
    expected = {limited.id: "running", pausing.id: "paused"}
    eventually(lambda: {name: each["state"] for name, each in listed(second).items()} == expected)


@slow
def test_a_revoked_keys_sandboxes_go_and_a_damaged_keys_stay(serve):
    first, keys = serve(), {name: new_key(name) for name in ("early", "late", "damaged")}
    boxes = {name: first.create(key) for name, key in keys.items()}
    file = Path(os.environ["IMMURE_HOME"], "server-keys/damaged.json")
    boxes["damaged"].run("echo kept > note")
    whole = file.read_text()
    file.write_text("{")
    eventually(lambda: "sandbox.release" in [line["operation"] for line in first.record(boxes["damaged"].id)])
    file.write_text(whole)
    first.stop()
    immure("serve", "keys", "revoke", "early")
    again = new_key("early")
    second = serve()
    assert (listed(second, again), list(listed(second, keys["late"]))) == ({}, [boxes["late"].id])
    immure("serve", "keys", "revoke", "late")
    eventually(lambda: [boxes["damaged"].id in path.name for path in stored()] == [True, True])
    assert connected(second, boxes["damaged"], keys["damaged"]).run("cat note").output == "kept\n"


@slow
def test_a_key_that_the_server_made_lasts_while_it_has_sandboxes(serve):
    def started():
        server = serve(IMMURE_API_KEY="")
        return server, re.search(r"E2B_API_KEY=(\S+)", server.said)[1]

    first, key = started()
    box = first.create(key)
    first.stop()
    stranger = serve()
    assert (listed(stranger), stranger.api("GET", "/sandboxes", key=key).status) == ({}, 401)
    assert "lacks the key" in stranger.stop()
    second, same = started()
    assert (same, second.api("DELETE", f"/sandboxes/{box.id}", key=key).status) == (key, 204)
    second.stop()
    assert started()[1] != key


@slow
def test_a_second_server_takes_a_sandbox_over_only_when_the_first_has_gone(serve):
    first = serve()
    box = first.create()
    box.run("echo kept > note")
    pause(box, memory=False)
    second = serve()
    assert (listed(second), act(on(second, box), "connect").status) == ({}, 404)
    first.stop()
    eventually(lambda: listed(second))
    assert connected(second, box).run("cat note").output == "kept\n"


@slow
def test_further_signals_do_not_cut_a_shutdown_short(serve):
    first = serve()
    boxes = [first.create() for _ in range(6)]
    for box in boxes:
        box.run(f"echo {box.id} > note")

    def has_ended():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            first.process.send_signal(number)
        return first.process.poll() is not None

    eventually(has_ended, 60)
    second = serve()
    assert [on(second, box).run("cat note").output for box in boxes] == [f"{box.id}\n" for box in boxes]


@slow
def test_pauses_resumes_and_a_kill_may_race(serve):
    server = serve("--keep-processes", "0.05s")
    box = server.create(autoResume={"enabled": True})

    def step(number):
        if number % 3 == 2:
            return number if box.ask("POST", f"/files?path=n{number}", b"x", **octets).status == 200 else None
        status = act(box, ("pause", "connect")[number % 3], memory=number % 2 == 0).status
        assert status in (200, 201, 204, 404, 409)
        return None

    octets = {"content_type": "application/octet-stream"}
    with ThreadPoolExecutor(6) as pool:
        written = {f"n{number}" for number in pool.map(step, range(90)) if number} | {f"n{step(92)}"}
        assert written <= set(connected(server, box).run("ls").output.split())
        racing = [pool.submit(step, number) for number in range(12)]
        assert server.api("DELETE", f"/sandboxes/{box.id}").status == 204
        for each in racing:
            each.result()
    assert (listed(server), stored()) == ({}, [])
    assert {server.record(task)[-1]["operation"] for task in tasks()} == {server.record(box.id)[-1]["operation"]}


#: Files that are hard to copy, and that a copy must have.
AWKWARD = """
import os
os.mkdir('closed'); open('closed/one', 'w').write('linked'); os.mkdir('shut'); os.link('closed/one', 'shut/two')
os.chmod('closed', 0); os.chmod('shut', 0)
for _ in range(30): os.mkdir('n' * 250); os.chdir('n' * 250)
open('first', 'w').close(); os.link('first', 'second')
"""
#: Files that no copy has, or not on every kind of disk.
ODD = """
import contextlib, os
os.truncate(os.open('vast', os.O_CREAT | os.O_WRONLY), 1 << 62)
with contextlib.suppress(OSError): os.setxattr('note', 'user.long', bytes(30000))
for _ in range(230): os.mkdir('d'); os.chdir('d')
"""


@slow
def test_odd_files_refuse_a_pause_and_cost_a_shutdown_nothing_else(serve):
    first = serve()
    box, timed = first.create(), first.create(autoPause=True, autoPauseMemory=False)
    assert box.run(f"echo kept > note; python3 -c {shlex.quote(AWKWARD)}").exit_code == 0
    pause(box, memory=False)
    for each in (connected(first, box), timed):
        assert each.run(f"echo later > note; python3 -c {shlex.quote(ODD)}").exit_code == 0
    refused = act(box, "pause")
    assert (refused.status, "home/" in refused.json["message"], "room" in refused.json["message"]) == (507, True, False)
    act(timed, "timeout", timeout=0)
    eventually(lambda: "sandbox.release" in [line["operation"] for line in first.record(timed.id)])
    assert ("odd files" in first.stop(), first.process.returncode) == (True, 0)
    assert any("200 folders deep" in line.get("message", "") for line in first.record(timed.id))
    second = serve()
    ran = on(second, box).run(
        "chmod 700 closed shut; cat note shut/two; stat -c %h closed/one; find -name second | wc -l"
    )
    assert ran.output == "later\nlinked2\n1\n"
    assert connected(second, timed).run("cat note").output == "later\n"


@slow
def test_empty_files_and_folders_count_against_the_disk_quota(serve):
    server, key = serve(), new_key("small", "--disk", "1M")
    box = server.create(key)
    box.run("mkdir many; cd many; seq 600 | xargs mkdir; seq 601 1200 | xargs touch")
    assert act(box, "pause", key).status == 429
    box.run("rm -r many")
    pause(box, key)


@slow
@pytest.mark.parametrize("has_image", [False, True])
def test_restored_files_count_against_the_sandboxs_own_memory(serve, tmp_path, has_image):
    image = images.Image(images.busybox()).write(tmp_path / "layout")
    server, sleeper = serve("-p", toml(tmp_path, "policy", more=f"image = '{image}'" * has_image)), Sleeper()
    box = server.create(memoryMB=64)
    assert box.run("head -c 54000000 /dev/urandom > /dev/shm/big").exit_code == 0
    before = box.run("md5sum /dev/shm/big").output
    pause(box, memory=False)
    assert connected(server, box).run("md5sum /dev/shm/big").output == before
    box.run(sleeper.daemon)
    sleeper.started()
    counts = [file for each in cgroups_of(min(sleeper.pids())) for file in each.glob("memory.stat")]
    for each in counts:
        assert int(re.search(r"(?m)^shmem (\d+)", each.read_text())[1]) > 50 << 20
    if not counts:  # The watcher counts the private folders, whoever wrote them.
        assert box.run("x=$(head -c 30000000 /dev/zero | tr '\\0' x); sleep 20").exit_code != 0


@slow
@pytest.mark.parametrize("quarantine", [False, True])
def test_the_operator_can_stop_a_sandbox_that_is_on_disk(serve, quarantine):
    server = serve()
    box, other = server.create(), server.create()
    box.run("echo kept > note")
    for each in (box, other):
        pause(each, memory=False)
    assert server.operator(f"tasks/{box.id}").json["sandbox"] == box.id
    assert server.operator(f"tasks/{box.id}/stop", {"quarantine": quarantine}).status == 204
    assert (list(listed(server)), [path for path in stored() if box.id in path.name]) == ([other.id], [])
    (stop,) = (line for line in server.record(tasks()[-1]) if line["operation"] == "task.stop")
    assert (stop["outcome"], "the key" in stop["by"]) == ("quarantined" if quarantine else "stopped", True)
    evidence = Path(os.environ["IMMURE_HOME"], "tasks", tasks()[-1]).glob("evidence/*/home/note")
    assert [each.read_text() for each in evidence] == ["kept\n"] * quarantine
    assert server.operator(f"tasks/{box.id}/stop", {}).status == 409


@slow
def test_preview_budgets_and_denials_carry_on(serve, tmp_path):
    need("curl")
    policy = toml(tmp_path, "policy", more="previews.budget.requests = 2\nquarantine.denials = 12")
    first = serve("-p", policy)
    visited, denied = first.create(), first.create()
    assert Preview(visited).get().status == 200

    def denials(task):
        return [line.get("decision") for line in first.record(task)].count("deny")

    while denials(denied.id) < 6:
        denied.run(fetching(f"http://n{denials(denied.id)}.test"))
    first.stop()
    second = serve("-p", policy)
    preview = Preview(on(second, visited))
    assert [preview.get().status for _ in range(2)] == [200, 403]
    for number in range(12):
        on(second, denied).run(fetching(f"http://n{number}.test"))
    eventually(lambda: list(listed(second)) == [visited.id])
    (stop,) = (line for line in second.record(tasks()[-1]) if line["operation"] == "task.stop")
    assert "after 12 denials" in stop["by"] and denials(tasks()[-1]) < 12


@slow
def test_a_kill_in_the_middle_of_a_save_leaves_the_last_one_whole(serve):
    first = serve()
    box = first.create()
    box.run("echo saved > note")
    pause(box)
    connected(first, box).run("echo later > note; mkdir many; cd many; seq 30000 | xargs touch")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(act, box, "pause")
        eventually(lambda: next(stored()[0].glob("*/*/home/many"), None))
        kill(first)
    # On a busy machine the save may have won the race, and must then be whole.
    found = connected(serve(), box).run("cat note; ls many 2>/dev/null | wc -l").output
    assert found in ("saved\n0\n", "later\n30000\n")
    assert len(os.listdir(stored()[0])) == 2


@pytest.fixture
def small_disk(monkeypatch):
    """Servers get a state folder of 8M, in a mount namespace of the test's. Gives a path that leads to it."""
    (home := Path(os.environ["IMMURE_HOME"])).mkdir(exist_ok=True)
    script = f"mount -t tmpfs -o size=8M,mode=700 small {home} && echo mounted && cat"
    user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
    command = [need("unshare"), *user, "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        monkeypatch.setattr(serving, "IMMURE", [need("nsenter"), "-t", str(holder.pid), *user, "--mount", *IMMURE])
        yield Path(f"/proc/{holder.pid}/root{home}")


@slow
def test_a_full_disk_leaves_the_last_saved_state_whole(small_disk, serve):
    first = serve()
    box = first.create()
    box.run("echo saved > note")
    pause(box)
    connected(first, box).run("echo later > note; head -c 16M /dev/urandom > big")
    refused = act(box, "pause")
    assert (refused.status, "No space" in refused.json["message"]) == (507, True)
    assert box.run("cat note; rm big").output == "later\n"
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(8 << 20))
    assert act(box, "pause").status >= 400
    assert "could not be saved" in first.stop()
    assert first.process.returncode != 0
    (small_disk / "filler").unlink()
    second = serve()
    assert listed(second)[box.id]["state"] == "paused"
    assert connected(second, box).run("cat note").output == "saved\n"
