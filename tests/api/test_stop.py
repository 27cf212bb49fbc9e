import asyncio
import concurrent.futures
import hashlib
import json
import os
import stat
import threading
from pathlib import Path

import pytest
from support import eventually, record
from support.gating import echo, entries, refusal
from support.person import Person
from support.processes import Sleeper, python
from support.servers import Http, Tcp

from immure import AsyncTask, Sandbox, SandboxGone, Task
from immure.record import keys, verify
from immure.record.tasks import is_running
from immure.runtime import quarantine
from immure.runtime.features.credentials import TaskCredentials
from immure.runtime.features.workspace import Workspace
from immure.runtime.pruning import removal

PAY = {"tools": {"pay": {"operation": "write"}}}
KEPT = {"files": {"home": "kept"}}


def folder_of(task):
    return Path(os.environ["IMMURE_HOME"], "tasks", task.id)


def ending(task):
    """How its record says that it ended. That must be sealed."""
    eventually(lambda: not is_running(task.id))
    trusted = [key for path in keys.public_files() for key in keys.read_public(path)]
    assert verify.verify(str(folder_of(task)), trusted).state == "sealed"
    return record(task.id)[-1]["ended"]


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def test_processes_end_with_the_childrens_and_nothing_more_happens():
    sleepers = Sleeper(), Sleeper()
    with Task(PAY) as task:
        family = [task, child := task.delegate(PAY), child.delegate()]
        boxes = [member.sandbox() for member in family[::2]]
        jobs = [box.spawn(f"{each.daemon}; sleep 90") for box, each in zip(boxes, sleepers, strict=True)]
        assert all(sleeper.started() for sleeper in sleepers)
        assert refusal(echo(child, "pay")) is None
        task.stop()
        assert [sleeper.pids() for sleeper in sleepers] == [[], []]
        assert [job.wait().ended for job in jobs] == ["stopped"] * 2
        assert [ending(member) for member in family] == ["stopped"] * 3
        assert refusal(echo(task, "pay")) == refusal(echo(child, "pay")) == "task.ended"
        for attempt in (task.sandbox, child.delegate, lambda: boxes[1].run("true")):
            with pytest.raises(SandboxGone, match="was stopped"):
                attempt()
        task.stop(quarantine=True)
    assert [each["by"] for each in entries(task, "task.stop")] == ["its caller"]
    assert not (folder_of(task) / "evidence").exists()


def test_a_task_that_is_only_closed_is_not_called_stopped():
    with Task() as task:
        pass
    task.stop()
    assert ending(task) == "closed"


def test_an_async_task_stops():
    async def main():
        async with AsyncTask() as task, task.sandbox() as box:
            await box.run("echo kept > /tmp/file")
            await task.stop(quarantine=True)
        return task

    task = asyncio.run(main())
    assert (ending(task), (folder_of(task) / "evidence/sandbox-1/tmp/file").read_text()) == ("quarantined", "kept\n")


def test_an_open_connection_is_closed():
    opened, closed = threading.Event(), threading.Event()

    def serve(line):
        try:
            while line.recv(100):
                opened.set()
        finally:
            closed.set()

    with Tcp(serve) as server, Task({"network": [server.grant("a.test")]}) as task, task.sandbox() as box:
        box.spawn(["bash", "-c", f"exec 3<>/dev/tcp/a.test/{server.port}; echo hello >&3; sleep 90"])
        assert (opened.wait(20), closed.is_set()) == (True, False)
        task.stop()
        assert closed.wait(20)


def test_a_lease_is_revoked_at_its_issuer(monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", "dummy-client-secret")
    token = {"access_token": "dummy-token-0123456789", "token_type": "Bearer", "expires_in": 3600}
    with Http(json.dumps(token).encode()) as issuer:
        urls = {f"{name}_url": issuer.url("127.0.0.1", f"/{name}") for name in ("token", "revocation")}
        source = {**urls, "client_id": "robot", "client_secret": "env:CLIENT_SECRET"}
        with Task({"network": [{"host": "a.test", "secret": "T"}], "secrets": {"T": {"from": source}}}) as task:
            task.delegate().stop()
            assert [request.target for request in issuer.requests] == ["/token"]
            task.stop()
            assert [request.target for request in issuer.requests] == ["/token", "/revocation"]
            assert b"dummy-token-0123456789" in issuer.requests[1].body
    assert ending(task) == "stopped"


@pytest.mark.parametrize("stops", [True, False])
def test_a_waiting_question_is_denied_and_a_late_yes_does_nothing(stops):
    policy = {"tools": {"pay": {"operation": "write", "ask": True}}}
    with Person() as person, Task(policy, approver=person) as task, concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(refusal, echo(task.delegate(policy), "pay"))
        question = person.next()
        if stops:
            task.stop()
            call.result(20)
        person.answer(question, True)
        assert call.result(20) in (("tools.ask", "task.ended") if stops else (None,))


@pytest.mark.parametrize("quarantine", [False, True])
def test_stopping_a_child_spares_its_parent_and_its_sibling(quarantine):
    sleeper = Sleeper()
    with Task(PAY) as task, task.sandbox() as box:
        child, sibling = task.delegate(PAY), task.delegate(PAY)
        doomed = child.sandbox().spawn("sleep 90")
        box.run(sleeper.daemon)
        sleeper.started()
        child.stop(quarantine=quarantine)
        assert (doomed.wait().ended, ending(child)) == ("stopped", "quarantined" if quarantine else "stopped")
        assert (len(sleeper.pids()), box.run("true").exit_code, refusal(echo(sibling, "pay"))) == (1, 0, None)
    assert (ending(task), (folder_of(task) / "evidence").exists()) == ("closed", False)


def test_a_quarantine_freezes_first_so_that_nothing_can_cover_its_tracks():
    sleeper = Sleeper()
    with Task() as task:
        box = (child := task.delegate()).sandbox()
        watchman = f"echo proof > /tmp/proof; trap 'rm /tmp/proof' EXIT HUP TERM; {sleeper.command}"
        job = box.spawn(["sh", "-c", watchman])
        os.kill(sleeper.started(), 9)
        job.wait()
        assert not box.files.exists("/tmp/proof")
        box.spawn(["sh", "-c", watchman])
        sleeper.started()
        task.stop(quarantine=True)
    kept = folder_of(child) / "evidence/sandbox-1"
    assert ((kept / "tmp/proof").read_text(), sleeper.pids()) == ("proof\n", [])
    assert sleeper.command.split() in [each.get("command") for each in manifest(kept)]
    assert ending(task) == ending(child) == "quarantined"


def test_processes_are_stopped_while_they_are_listed(monkeypatch):
    sleeper, listing, states = Sleeper(), quarantine.processes, []

    def once_stopped(*given):
        states.append(eventually(lambda: all(each["state"] == "T" for each in listing(*given))))
        return listing(*given)

    monkeypatch.setattr(quarantine, "processes", once_stopped)
    with Task() as task, task.sandbox() as box:
        box.spawn(sleeper.command.split())
        assert "T (stopped)" not in Path(f"/proc/{sleeper.started()}/status").read_text()
        task.stop(quarantine=True)
    assert (states, entries(task, "evidence")[0]["processes"]) == ([True], 1)


HOSTILE_FILES = """
import os, sys
os.chdir(os.environ["HOME"])
def write(path, mode=0o644):
    with open(path, "w") as file:
        file.write("proof")
    os.chmod(path, mode)
write("program", 0o755)
write("unreadable", 0)
write(b"\\x1b\\n\\xff")
os.symlink(sys.argv[1], "link")
os.symlink(os.path.dirname(sys.argv[1]), "link-to-folder")
os.mkfifo("pipe")
write("linked-0")
for number in range(1, 20):
    os.link("linked-0", f"linked-{number}")
with open("holes", "w") as file:
    file.seek(1 << 30)
    file.write("proof")
os.mkdir("closed")
write("closed/inner")
os.chmod("closed", 0)
for _ in range(int(sys.argv[2])):
    os.mkdir("d" * 100)
    os.chdir("d" * 100)
write("bottom")
"""


@pytest.fixture
def bait(tmp_path):
    """A file of the host's, to which the workload leaves links."""
    (tmp_path / "bait").write_text("of the host")
    yield tmp_path / "bait"
    assert (tmp_path / "bait").read_text() == "of the host"


@pytest.mark.parametrize(("policy", "place"), [({}, "sandbox-1"), (KEPT, "home-kept")])
def test_hostile_files_are_kept_inert_and_the_record_covers_them(bait, policy, place):
    with Task(policy) as task, task.sandbox() as box:
        assert box.run([*python(HOSTILE_FILES), str(bait), "3"]).exit_code == 0
        task.stop(quarantine=True)
    kept = folder_of(task) / "evidence" / place
    listed = {each["path"].removeprefix("home/"): each for each in manifest(kept) if "path" in each}
    copies = [path for path in kept.rglob("*") if path.name != "manifest.jsonl"]
    assert {stat.filemode(path.lstat().st_mode) for path in copies} == {"drwx------", "-r--------"}
    assert sum(path.lstat().st_blocks for path in copies) * 512 < 1 << 20
    digest = hashlib.sha256(b"proof").hexdigest()
    for name in ("program", "unreadable", "closed/inner", "\x1b\n\udcff", "linked-0", f"{'d' * 100}/" * 3 + "bottom"):
        assert ((kept / "home" / name).read_text(), listed[name]["sha256"]) == ("proof", digest)
    assert (listed["link"]["to"], listed["pipe"]["mode"][0]) == (str(bait), "p")
    assert (listed["program"]["mode"], listed["linked-7"]["same_as"]) == ("-rwxr-xr-x", "home/linked-0")
    assert ((kept / "home/holes").stat().st_size, listed["holes"]["sha256_without_zeros"]) == ((1 << 30) + 5, digest)
    (line,) = [each for each in entries(task, "evidence") if each["resource"] == f"evidence/{place}"]
    assert (line["manifest_sha256"], line["missed"], ending(task)) == (
        hashlib.sha256((kept / "manifest.jsonl").read_bytes()).hexdigest(),
        0,
        "quarantined",
    )


@pytest.mark.parametrize(("policy", "depth"), [({}, 1200), (KEPT, 230)])
def test_what_is_too_deep_to_copy_is_said_to_be_missed_and_can_be_pruned(bait, policy, depth):
    with Task(policy) as task, task.sandbox() as box:
        assert box.run([*python(HOSTILE_FILES), str(bait), str(depth)]).exit_code == 0
        task.stop(quarantine=True)
    assert (sum(each["missed"] for each in entries(task, "evidence")), ending(task)) == (1, "quarantined")
    assert (folder_of(task) / "evidence/home-kept/original/home/link").is_symlink() == bool(policy)
    removal.prune([task.id])
    assert not folder_of(task).exists()


@pytest.mark.parametrize(("quarantine", "found"), [(False, "planted\n"), (True, "")])
def test_a_quarantined_home_is_never_used_again(quarantine, found):
    with Task(KEPT) as task, task.sandbox() as box:
        box.run("echo planted > ~/.profile")
        task.stop(quarantine=quarantine)
    with Sandbox(KEPT) as box:
        assert box.run("cat ~/.profile").stdout.decode() == found


def test_a_quarantined_home_is_taken_before_the_wait_for_issuers(monkeypatch):
    home, close, was_there = Path(os.environ["IMMURE_HOME"], "homes/kept"), TaskCredentials.close, []
    monkeypatch.setenv("TOKEN", "dummy-secret-for-the-test")
    monkeypatch.setattr(TaskCredentials, "close", lambda self: (was_there.append(home.exists()), close(self)))
    grant = {"host": "api.test", "secret": "TOKEN"}
    for is_quarantined in (False, True):
        with Task(KEPT | {"secrets": {"TOKEN": {"from": "env:TOKEN"}}, "network": [grant]}) as task:
            task.sandbox().run("echo planted > ~/.profile")
            task.stop(quarantine=is_quarantined)
    assert was_there == [True, False]


def test_evidence_is_kept_and_the_end_recorded_even_if_a_feature_fails_to_stop(monkeypatch):
    def fail(self, *, gently):
        raise OSError("the broker could not finish")

    task = Task()
    task.sandbox().run("echo planted > /tmp/file")
    monkeypatch.setattr(Workspace, "stop", fail)
    with pytest.raises(OSError, match="could not finish"):
        task.stop(quarantine=True)
    assert (folder_of(task) / "evidence/sandbox-1/tmp/file").read_text() == "planted\n"
    assert len(entries(task, "sandbox.end")) == 1


def test_a_task_that_shares_the_home_can_neither_read_nor_change_the_evidence():
    with Sandbox(KEPT) as neighbour, Task(KEPT) as task, task.sandbox() as box:
        box.run("echo planted > ~/file")
        assert neighbour.run("cat ~/file").stdout == b"planted\n"
        task.stop(quarantine=True)
        assert neighbour.run("cat ~/file; echo forged > ~/file").stdout == b""
    assert (folder_of(task) / "evidence/home-kept/home/file").read_text() == "planted\n"


def test_a_policy_quarantines_its_task_at_the_nth_denial_its_childrens_included():
    with Task(PAY | {"quarantine": {"denials": 3}}) as task, task.sandbox() as box:
        child, job = task.delegate(), box.spawn("sleep 90")
        assert refusal(echo(task, "other")) == refusal(echo(child, "pay")) == "tools.unlisted"
        assert refusal(echo(task, "pay")) is None
        refusal(echo(child, "pay"))
        assert refusal(echo(task, "pay")) == "task.ended"
        assert (job.wait().ended, ending(task), ending(child)) == ("stopped", "quarantined", "quarantined")
    assert [each["by"] for each in entries(task, "task.stop")] == ["its policy, after 3 denials"]


def test_a_childs_own_count_spares_its_parent():
    with Task(PAY) as task:
        child = task.delegate({"quarantine": {"denials": 1}})
        refusal(echo(child, "pay"))
        assert (ending(child), refusal(echo(task, "pay"))) == ("quarantined", None)


def test_what_a_stopped_child_is_denied_does_not_count_against_its_parent():
    with Task(PAY | {"quarantine": {"denials": 1}}) as task:
        child = task.delegate(PAY)
        child._order_stop(quarantine=False)  # As `stop` leaves it for a moment, while calls can still arrive.
        assert (refusal(echo(child, "pay")), refusal(echo(task, "pay"))) == ("task.ended", None)


DENIED_TWICE = """
import contextlib, os, socket
with open("/tmp/proof", "w"):
    for name in ("one.test", "two.test"):
        with contextlib.suppress(OSError):
            socket.gethostbyname(name)
os._exit(0)
"""


@pytest.mark.parametrize(("denials", "expected"), [(2, "quarantined"), (3, "closed")])
def test_a_command_that_exits_right_after_the_nth_denial_is_quarantined_all_the_same(denials, expected):
    for _ in range(3):
        with Task({"quarantine": {"denials": denials}}) as task, task.sandbox() as box:
            box.run(python(DENIED_TWICE))
        assert ending(task) == expected
        assert (folder_of(task) / "evidence/sandbox-1/tmp/proof").exists() == (expected == "quarantined")
