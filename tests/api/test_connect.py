"""`Sandbox.connect`, and the methods that steer a task. `conftest.py` also runs the other tests over such a handle."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IMMURE, PYTHON, eventually, immure, record, slow_elsewhere
from support.leaks import require_no_leak
from support.machines import as_toml
from support.processes import Sleeper, is_running
from support.servers import Http, free_port

from immure import AsyncSandbox, CommandFailed, Denied, ImmureError, PolicyError, Sandbox, SandboxGone, Task
from immure.record import tasks
from immure.runtime.supervisor import user_name

WAITS = "import time; open('/tmp/begun', 'w').close(); time.sleep(60)"
UNTIL_BEGUN = "until test -e /tmp/begun; do sleep 0.01; done"


@pytest.fixture
def start():
    """Starts `dev` under a supervisor of its own, and gives that process's pid."""
    pids = []

    def start(*options):
        done = immure("start", "dev", *(options or ("--workspace", "empty")))
        assert done.returncode == 0, done.stderr
        pids.append(record(done.stdout.strip())[0]["pid"])
        return pids[-1]

    yield start
    if tasks.running_ids():
        os.kill(pids[-1], signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def entries(task, operation):
    return [entry for entry in record(task) if entry["operation"] == operation]


def is_idle(box):
    return box.task._runtime.idle_since is not None


@slow_elsewhere
def test_a_named_sandbox_keeps_its_files_jobs_and_variables_between_handles(wall, start, project, tmp_path):
    (tmp_path / "wall.toml").write_text(as_toml(wall))
    start("-p", tmp_path / "wall.toml", "--workspace", "live")
    with Sandbox.connect("dev") as box:
        box.files.write("new", "written\n")
        box.run("(until test -e ~/go; do sleep 0.01; done; echo printed && touch ~/done) &", check=True)
        box.run_code("kept = 21")
        shell = box.spawn("stty size; echo $$", pty=True, size=(30, 100))
        assert shell.wait(60).text.split() == ["30", "100", str(shell.pid)]
    with pytest.raises(SandboxGone, match="was closed"):
        box.run("true")

    with Sandbox.connect(box.task.id) as box:
        box.run("touch ~/go; until test -e ~/done; do sleep 0.01; done", timeout=60, check=True)
        assert box.run_code("kept * 2").value == "42"
        assert [(each.path, each.action) for each in box.changes()] == [("new", "added")]
        assert "+written" in box.diff(["new"])
        box.files.upload(project / "README", "folder/copy")
        assert box.files.download("folder", tmp_path / "back").size == 6
        assert (tmp_path / "back/copy").read_text() == "hello\n"
        assert box.task.policy.isolation == wall
        box.run("echo x > .envrc")
        box.stop()
        assert not tasks.is_running(box.task.id)
        assert any(".envrc" in str(notice) for notice in box.notices)
    assert entries(box.task.id, "task.stop")[0]["by"] == f"{user_name()}, from Python"
    with pytest.raises(SandboxGone, match="dev has ended"):
        Sandbox.connect("dev")


@pytest.mark.parametrize("connect", [Sandbox.connect, AsyncSandbox.connect])
def test_an_unknown_name_is_refused_at_once(connect):
    with pytest.raises(ImmureError, match="nobody") as raised:
        connect("nobody")
    assert "immure tasks" in raised.value.fix
    with pytest.raises(TypeError, match="name"):
        connect(None)


def test_results_denials_and_errors_are_those_of_the_owner(tmp_path):
    (tmp_path / "rules.cedar").write_text(
        'forbid(principal, action, resource) when { context has command && context.command like "*forbidden*" };'
        'forbid(principal, action, resource) when { context has path && context.path like "*/forbidden" };'
    )
    shows = "class Shown:\n def __repr__(_): return 'it'\n def _repr_png_(_): return b'\\x89PNG'\ndisplay(Shown()); 1/0"

    def outcomes(box):
        result = box.run([PYTHON, "-c", "import socket; print('x' * 2000); socket.gethostbyname('out.test')"])
        assert (result.truncated, result.limits_hit, len(result.denials)) == (True, ("output",), 1)
        cell = box.run_code(shows)
        assert cell.results[0].png == b"\x89PNG"
        found = [result.report() | {"usage": None}, result.stdout, cell.results, cell.error.name]
        for kind, call in (
            (Denied, lambda: box.run("echo forbidden", stdin="shown")),
            (Denied, lambda: box.run_code("'forbidden'")),
            (Denied, lambda: box.files.write("forbidden", "text")),
            (FileNotFoundError, lambda: box.files.read(os.fsdecode(b"missing \xff"))),
            (ValueError, lambda: box.files.write("file", "", mode=0o4755)),
            (CommandFailed, lambda: box.run("no-such-program", check=True)),
            (ImmureError, box.changes),
        ):
            with pytest.raises(kind) as raised:
                call()
            found.append((type(raised.value), str(raised.value), getattr(raised.value, "rule", None)))
        return [*found, box.task.policy.rules[0].text, box.task.policy.limits, box.task.labels, box.notices]

    policy = {"rules": [str(tmp_path / "rules.cedar")], "limits": {"output": "1K"}}
    with Sandbox(policy) as own, Sandbox.connect(own.task.id) as box:
        assert outcomes(box) == outcomes(own)


def test_closing_a_handle_ends_only_its_own_commands_and_cells(box):
    first, second, sleeper = Sandbox.connect(box.task.id), Sandbox.connect(box.task.id), Sleeper()
    first.run_code("kept = 1")
    ended, spared = first.spawn(sleeper.command), second.spawn(["cat"])
    with second, ThreadPoolExecutor() as pool:
        cell = pool.submit(first.run_code, WAITS)
        second.run(UNTIL_BEGUN, timeout=60, check=True)
        sleeper.started()
        first.close()
        assert not sleeper.pids()
        assert (ended.wait(60).ended, cell.result(60).ended) == ("stopped", "stopped")
        spared.write("still here")
        spared.close_stdin()
        assert spared.wait(60).text == "still here"
        assert (second.run_code("kept").value, box.run_code("kept").value) == ("1", "1")


def test_a_task_is_not_idle_until_its_handles_are_closed_or_collected(box):
    assert is_idle(box)
    with Sandbox.connect(box.task.id):
        assert not is_idle(box)
    eventually(lambda: is_idle(box))
    files = Sandbox.connect(box.task.id).files
    gc.collect()
    assert not is_idle(box) and files.exists(".")
    del files
    eventually(lambda: is_idle(box))
    assert box.run("true").exit_code == 0


def test_a_killed_client_takes_its_command_with_it_even_if_it_had_forked(box):
    sleeper = Sleeper()
    source = f"""
import os, sys, immure
box = immure.Sandbox.connect({box.task.id!r})
process = box.spawn({sleeper.command!r})
if not os.fork():
    try:
        box.run("true")
    except immure.SandboxGone as error:
        print(error.message, flush=True)
sys.stdin.read()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert b"forked" in client.stdout.readline()
        sleeper.started()
        client.kill()
        eventually(lambda: not sleeper.pids() and is_idle(box))
    assert entries(box.task.id, "command.end")[0]["ended"] == "stopped"
    assert box.run("true").exit_code == 0


def test_every_call_raises_once_the_supervisor_is_killed(start):
    supervisor = start()
    with Sandbox.connect("dev") as box, ThreadPoolExecutor() as pool:
        process = box.spawn("sleep 600")
        calls = [pool.submit(box.run, "touch running; sleep 600"), pool.submit(box.run_code, WAITS)]
        box.run(f"{UNTIL_BEGUN}; until test -e running; do sleep 0.01; done", timeout=60, check=True)
        os.kill(supervisor, signal.SIGKILL)
        for call in (*(each.result for each in calls), process.wait):
            with pytest.raises(SandboxGone):
                call(60)
        for call in (lambda: box.run("true"), lambda: box.files.read("x"), lambda: box.allow("example.com"), box.diff):
            with pytest.raises(SandboxGone):
                call()
        with pytest.raises(SandboxGone):
            assert not box.task.labels


def test_the_record_tells_a_handles_work_from_the_owners(box, tmp_path):
    def work(user):
        begun = len(record(box.task.id))
        user.files.write("file", "text")
        user.files.download("file", tmp_path / "file")
        user.files.upload(tmp_path / "file", "copy")
        user.run_code("1")
        asked = ("files.write", "files.stat", "files.read", "code.run")
        return [each.get("by") for each in record(box.task.id)[begun:] if each["operation"] in asked]

    with Sandbox.connect(box.task.id) as handle:
        assert work(handle) == [f"{user_name()}, from Python"] * 5
    assert work(box) == [None] * 5


def test_the_owner_closing_ends_a_handles_work_as_it_does_its_own(box):
    with Sandbox.connect(box.task.id) as handle, ThreadPoolExecutor() as pool:
        process, cell = handle.spawn("sleep 600"), pool.submit(handle.run_code, WAITS)
        box.run(UNTIL_BEGUN, timeout=60, check=True)
        box.close()
        assert (process.wait(60).ended, cell.result(60).ended) == ("stopped", "stopped")
        with pytest.raises(SandboxGone):
            handle.run("true")


def test_what_would_replace_the_wall_is_refused_with_the_way_to_do_it(box):
    job, checkpoint = box.spawn("sleep 600"), box.checkpoint()
    with Sandbox.connect(box.task.id) as handle:
        for call, way in (
            *((call, "save") for call in (handle.checkpoint, handle.fork, lambda: handle.rollback(checkpoint))),
            *((getattr(handle, name), f"immure {name} {box.task.id}") for name in ("apply", "undo", "discard")),
            *((getattr(handle.task, name), "made the task") for name in ("sandbox", "delegate", "narrow")),
            (lambda: handle.task.tool(print), "made the task"),
        ):
            with pytest.raises(ImmureError) as raised:
                call()
            assert way in raised.value.fix
        assert job.poll() is None
        handle.files.write("later", "")
        box.rollback(checkpoint)
        assert not handle.files.exists("later")


def test_one_of_several_sandboxes_is_chosen_by_its_number():
    with Task() as task:
        task.sandbox()
        task.sandbox().files.write("second", "")
        with pytest.raises(ImmureError, match="sandbox=1"):
            Sandbox.connect(task.id)
        for number in (1, 2):
            with Sandbox.connect(task.id, sandbox=number) as box:
                assert (box.files.exists("second"), box.run("ls").text) == [(False, ""), (True, "second\n")][number - 1]


@pytest.mark.parametrize("handle", ["local", "connected"], indirect=True)
def test_a_handle_allows_publishes_saves_and_stops(box):
    with Http() as server:
        fetch = [PYTHON, "-c", f"import socket; socket.create_connection(('localhost', {server.port}))"]
        assert box.run(fetch).exit_code != 0
        box.allow(f"localhost:{server.port}")
        assert box.run(fetch).exit_code == 0
    with pytest.raises(PolicyError):
        box.allow("not a host")

    box.files.write("index.html", "served")
    next(box.spawn([PYTHON, "-u", "-m", "http.server", "-b", "127.0.0.1", "3000"]).stream())
    address = box.publish(3000, host_port=free_port())
    with urllib.request.urlopen(f"http://{address}/") as response:
        assert response.read() == b"served"

    assert box.save("kept").name == "kept"
    box.stop()
    with pytest.raises(SandboxGone):
        box.allow("example.com")
    with Sandbox.resume("kept") as later:
        assert later.files.read("index.html") == b"served"


def test_asyncio_has_the_same_and_cancelling_ends_the_work(box, tmp_path):
    sleeper = Sleeper()

    async def cancel(handle, work):
        running = asyncio.ensure_future(work)
        await handle.run(f"{UNTIL_BEGUN}; rm /tmp/begun", timeout=60, check=True)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    async def main():
        async with AsyncSandbox.connect(box.task.id) as handle:
            meeting = "touch {0}; until [ $(ls | wc -l) = 5 ]; do sleep 0.01; done; echo {0}".format
            results = await asyncio.gather(*(handle.run(meeting(number), timeout=60) for number in range(5)))
            assert [int(each.text) for each in results] == list(range(5))
            await handle.files.write("big", bytes(3 << 20))
            await handle.files.download("big", tmp_path / "big")
            await handle.files.upload(tmp_path / "big", "copy")
            assert await handle.files.read("copy") == bytes(3 << 20)

            await cancel(handle, handle.run(f"{sleeper.daemon}; touch /tmp/begun; {sleeper.command}"))
            assert not sleeper.pids()
            await cancel(handle, handle.run_code(f"kept = 1; {WAITS}"))
            assert (await handle.run_code("kept", timeout=20)).value == "1"
            with pytest.raises(ImmureError, match="cannot fork"):
                await handle.fork()
        handle = await AsyncSandbox.connect(box.task.id)
        await handle.allow("example.com")
        await handle.save("kept")
        await handle.stop()
        async with await AsyncSandbox.resume("kept") as later:
            assert await later.files.exists("copy")
            assert [grant.host for grant in later.task.policy.network] == ["example.com"]

    asyncio.run(main())
    assert not tasks.running_ids()


@pytest.mark.slow
def test_a_suspended_supervisor_holds_up_no_event_loop(start):
    supervisor = start()

    async def main():
        async with AsyncSandbox.connect("dev") as box:
            os.kill(supervisor, signal.SIGSTOP)
            calls = [asyncio.ensure_future(call) for call in (box.run("true"), box.files.read("x"), box.run_code("1"))]
            await asyncio.sleep(0)
            assert not any(call.done() for call in calls)
            errors = await asyncio.gather(*calls, return_exceptions=True)
            os.kill(supervisor, signal.SIGCONT)
            assert all("is suspended" in str(error) for error in errors)
            assert (await box.run("true")).exit_code == 0

    asyncio.run(main())


@pytest.mark.slow
def test_a_handle_works_beside_a_foreground_run(project):
    command = [*IMMURE, "run", "--", "sh", "-c", "echo ready; until test -e /tmp/go; do sleep 0.01; done; cat /tmp/go"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        with Sandbox.connect("last") as box:
            box.files.write("/tmp/word", "beside")
            with pytest.raises(ImmureError, match="cannot undo"):
                box.undo()
            box.run("mv /tmp/word /tmp/go")
        assert (run.stdout.read(), run.wait(60)) == (b"beside", 0)


@pytest.mark.slow
def test_cancelling_a_call_that_awaits_approval_withdraws_its_question(tmp_path):
    (tmp_path / "rules.cedar").write_text(
        '@ask forbid(principal, action, resource) when { context has command && context.command like "*slow*" };'
        '@ask forbid(principal, action, resource) when { context has path && context.path like "*/slow" };'
    )

    async def main():
        asked, withdrawn = asyncio.Queue(), asyncio.Queue()

        async def never(question):
            asked.put_nowait(question.operation)
            try:
                await asyncio.Event().wait()
            finally:
                withdrawn.put_nowait(question.operation)

        async with (
            AsyncSandbox({"rules": [str(tmp_path / "rules.cedar")]}, approver=never) as own,
            AsyncSandbox.connect(own.task.id) as box,
        ):
            for work in (box.run("touch slow"), box.files.write("slow", "x"), box.files.upload(tmp_path, "slow")):
                call = asyncio.ensure_future(work)
                operation = await asked.get()
                call.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await call
                assert await withdrawn.get() == operation
            assert await box.files.list() == []

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.slow
def test_handles_and_their_calls_leak_nothing_at_either_end(box, tmp_path):
    def work():
        with Sandbox.connect(box.task.id) as handle:
            handle.spawn("sleep 600", pty=True)
            handle.files.write("file", handle.run("echo text").stdout)
            handle.files.download("file", tmp_path / "file")
            handle.files.upload(tmp_path / "file", "copy")
            assert handle.run_code("open('copy').read()").value == repr(handle.files.read("file").decode())
            with pytest.raises(FileNotFoundError):
                handle.files.download("missing", tmp_path / "missing")

    require_no_leak(work)
