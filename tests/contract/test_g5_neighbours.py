"""G5: nothing that one task does holds up another's limits or look-ups."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import pytest
from support import container_only, eventually
from support.gating import refusal
from support.processes import python

from immure import AsyncSandbox, Task, steps
from immure.record import keys, notary
from immure.record.writer import Record
from immure.runtime import forwarding

LOOK_UPS = """
    import socket
    for number in range(3000):
        try:
            socket.gethostbyname(f"{'n' * 60}.n{number}.nothing.test")
        except OSError:
            pass
"""
#: It makes them once it is told to, and each denial is a line for the record.
ASKER = ["sh", "-c", 'read go; exec "$@"', "sh", *python(LOOK_UPS)]


def forwarded(tmp_path):
    return {"record": {"forward": ["sh", "-c", f"echo $$ > {tmp_path}/pid; exec cat"]}}


@contextlib.contextmanager
def forwarder_stopped(tmp_path, monkeypatch):
    """Gives an event that is set once a line waits, with its task's locks held, for room in the pipe."""
    waits, ready_now = threading.Event(), forwarding.ready_now
    monkeypatch.setattr(forwarding, "WRITE_TIMEOUT", 120)
    monkeypatch.setattr(forwarding, "ready_now", lambda wait: waits.set() or ready_now(wait))
    pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    os.kill(pid, signal.SIGSTOP)
    try:
        yield waits
    finally:
        os.kill(pid, signal.SIGCONT)


@container_only
def test_a_stalled_forwarder_holds_up_no_other_task(sandbox, no_cgroup, sleeper, tmp_path, monkeypatch):
    asker = sandbox(**forwarded(tmp_path)).spawn(ASKER)
    with forwarder_stopped(tmp_path, monkeypatch) as waits:
        asker.write("go\n")
        assert waits.wait(60)
        hog = python("import time; hoard = b'x' * (192 << 20); time.sleep(20)")
        assert sandbox(limits={"memory": "64M"}).run(hog).ended == "memory"
        assert sandbox().spawn(sleeper.command, timeout=0.1).wait(20).ended == "time"
        granted = sandbox(network=[{"host": "ok.test", "address": "127.0.0.1", "ports": [1]}])
        assert granted.run("getent hosts ok.test").exit_code == 0


@container_only
def test_a_stalled_forwarder_does_not_hold_up_an_event_loop(wall, tmp_path, monkeypatch):
    async def main():
        async with AsyncSandbox(forwarded(tmp_path)) as stalled, AsyncSandbox() as other:
            asker = await stalled.spawn(ASKER)
            with forwarder_stopped(tmp_path, monkeypatch) as waits:
                await asker.write("go\n")
                assert waits.wait(60)
                waiting = asyncio.ensure_future(stalled.run("echo late"))
                assert ((await other.run("echo prompt")).text, waiting.done()) == ("prompt\n", False)
            assert (await waiting).text == "late\n"

    asyncio.run(main())


def test_a_signer_that_hangs_stops_no_other_record(monkeypatch):
    monkeypatch.setattr(notary, "INTERVAL", 0.01)
    monkeypatch.setattr(notary, "SIGNING_TIMEOUT", 0.01)
    key, mended = keys.signers()[0], threading.Event()

    class Hanging:
        name, algorithm, public_key = key.name, key.algorithm, key.public_key

        def sign(self, message):
            mended.wait(60)
            return key.sign(message)

    with contextlib.closing(Record("stuck", signers=[Hanging()])) as stuck:
        try:
            stuck.begin("policy")
            eventually(lambda: stuck.fault)
            monkeypatch.setattr(notary, "SIGNING_TIMEOUT", 30)
            with Task({"tools": {"act": {"operation": "write"}}}) as task:
                eventually(lambda: os.path.exists(f"{os.path.dirname(stuck.folder)}/{task.id}/checkpoint"))
                assert refusal(task.tool(lambda: None, name="act")) is None
        finally:
            mended.set()


@container_only
def test_a_timeout_holds_while_the_event_loop_is_held_up(wall, sleeper):
    async def main():
        async with AsyncSandbox() as box:
            running = asyncio.ensure_future(box.run(sleeper.command, timeout=2))
            while not (sleeper.pids() or running.done()):
                await asyncio.sleep(0.01)
            eventually(lambda: not sleeper.pids())
            return await running

    assert asyncio.run(main()).ended == "time"


@pytest.mark.parametrize("pause", [0, 0.4], ids=["busy", "after falling idle"])
def test_background_steps_that_block_hold_up_no_others(pause):
    release, blocked, ran = threading.Event(), threading.Semaphore(0), threading.Event()

    def then(action):
        yield steps.Wait(until=0)
        yield steps.Wait(until=time.monotonic() + pause)
        action()

    try:
        for _ in range(20):
            steps.in_background(then(lambda: (blocked.release(), release.wait(60))))
        assert all(blocked.acquire(timeout=20) for _ in range(20))
        steps.in_background(then(ran.set))
        assert ran.wait(20)
    finally:
        release.set()


def test_background_steps_go_on_when_no_thread_can_start(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    def twice():
        yield steps.Wait(until=0)
        yield steps.Wait(until=0)
        ran.set()

    ran = threading.Event()
    steps.in_background(each for each in ())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    steps.in_background(twice())
    assert ran.wait(20)
