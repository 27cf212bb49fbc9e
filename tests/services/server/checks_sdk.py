"""Ordinary code for E2B, against a real server."""

import asyncio
import base64
import io
import os
import sys
import time
import urllib.error
import urllib.request

import e2b
import e2b_code_interpreter
import pytest
from e2b import AsyncSandbox, CommandExitException, FileType, NotFoundException, PtySize, Sandbox, SandboxException
from support import eventually
from support.island import is_an_island
from support.serving import Server, toml

assert is_an_island()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    templates = tmp_path_factory.mktemp("templates")
    own = f"[files]\nread = ['{sys.prefix}', '{sys.base_prefix}']\n[python]\nexecutable = '{sys.executable}'\n"
    toml(templates, "science", more=own + "preload = ['pandas']")
    with Server("--templates", templates, folder=tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(autouse=True)
def _variables(server, home, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def box():
    with e2b_code_interpreter.Sandbox.create(envs={"FROM_CREATE": "1"}) as made:
        yield made


def test_create_connect_and_kill(server):
    made = Sandbox.create(metadata={"a b": "c&d=%41"}, timeout=100)
    made.files.write("note", "kept")
    again = Sandbox.connect(made.sandbox_id)
    info = again.get_info()
    assert (again.files.read("/home/user/note"), again.is_running()) == ("kept", True)
    assert (info.metadata, info.template_id, info.state) == ({"a b": "c&d=%41"}, "base", "running")
    assert (made.kill(), made.is_running(), made.kill()) == (True, False, False)
    assert server.record(made.sandbox_id)[-1]["operation"] == "task.end"
    with pytest.raises(NotFoundException):
        Sandbox.connect(made.sandbox_id)
    with pytest.raises(e2b.TimeoutException):
        made.commands.run("true")
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_00")


def test_list_with_filters_and_pages():
    made = [Sandbox.create(metadata={"batch": "x=%41", "n": str(n)}) for n in range(3)]
    made[0].pause()

    def listed(**query):
        pages, found = Sandbox.list(query=e2b.SandboxQuery(**query), limit=2), []
        while pages.has_next:
            found += [each.metadata["n"] for each in pages.next_items()]
        return found

    assert listed(metadata={"batch": "x=%41"}) == ["2", "1", "0"]
    assert listed(metadata={"batch": "x=%41"}, state=[e2b.SandboxState.PAUSED]) == ["0"]
    assert listed(metadata={"batch": "x=%41", "n": "1"}) == ["1"]


def test_time_outs():
    kept, short = Sandbox.create(timeout=1), Sandbox.create()
    kept.set_timeout(100)
    short.set_timeout(1)
    eventually(lambda: not short.is_running())
    assert (kept.is_running(), 90 < kept.get_info().end_at.timestamp() - time.time() <= 100) == (True, True)


def test_pause_stops_every_process_and_connect_resumes_them(box):
    box.run_code("x = 21")
    box.commands.run("while :; do date +%s.%N >> ticks; sleep 0.02; done", background=True, timeout=0)
    eventually(lambda: box.files.exists("ticks"))
    box.pause()
    paused_at = time.time()
    assert (box.get_info().state, box.is_running()) == ("paused", False)
    time.sleep(0.3)
    resumed_at = time.time()
    box.connect()
    eventually(lambda: float(box.files.read("ticks").split()[-1]) > resumed_at)
    assert not [tick for tick in map(float, box.files.read("ticks").split()) if paused_at < tick < resumed_at]
    assert box.run_code("x * 2").text == "42"


def test_a_time_out_can_pause_and_a_command_resume():
    made = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    eventually(lambda: made.get_info().state == "paused")
    assert made.commands.run("echo awake").stdout == "awake\n"


def test_a_command_has_its_folder_variables_and_streams(box):
    heard = []
    ran = box.commands.run("pwd; whoami; echo $FROM_CREATE$OWN; echo é >&2", envs={"OWN": "2"}, on_stdout=heard.append)
    assert (ran.stdout, "".join(heard), ran.stderr, ran.exit_code) == (*["/home/user\nuser\n12\n"] * 2, "é\n", 0)
    assert box.commands.run("pwd; readlink /dev/fd/0", cwd="/tmp", user="root").stdout == "/tmp\n/dev/null\n"
    assert len(box.commands.run("head -c 20M /dev/zero").stdout) == 20 << 20


def test_a_command_that_fails(box):
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("echo why >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "why\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        box.commands.run("true", cwd="/nowhere")
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 60", timeout=0.3)
    eventually(lambda: box.commands.list() == [])


def test_a_background_command_takes_input_and_outlasts_its_client(box):
    started = box.commands.run("echo $$ > pid; read line; echo got $line; cat", background=True, stdin=True)
    started.disconnect()
    assert [(each.pid, each.cmd) for each in box.commands.list()] == [(started.pid, "/bin/bash")]
    again = box.commands.connect(started.pid)
    box.commands.send_stdin(started.pid, "one\ntwo\n")
    box.commands.close_stdin(started.pid)
    assert (again.wait().stdout, int(box.files.read("pid"))) == ("got one\ntwo\n", started.pid)


def test_a_background_command_can_be_killed(box):
    started = box.commands.run("sleep 60", background=True)
    assert started.kill()
    with pytest.raises(CommandExitException, match="code -1"):
        started.wait()
    assert (box.commands.kill(started.pid), box.commands.list()) == (False, [])


def test_a_terminal(box):
    shell, screen = box.pty.create(PtySize(rows=30, cols=100)), []
    box.pty.send_stdin(shell.pid, b"stty size; touch ready; sleep 60\n")
    eventually(lambda: "sleep" in box.commands.run("cat /proc/*/comm || true").stdout)
    box.pty.resize(shell.pid, PtySize(rows=40, cols=120))
    box.pty.send_stdin(shell.pid, b"\x03")
    eventually(lambda: "sleep" not in box.commands.run("cat /proc/*/comm || true").stdout)
    box.pty.send_stdin(shell.pid, b"stty size; exit 0\n")
    assert shell.wait(on_pty=screen.append).exit_code == 0
    assert (b"30 100" in b"".join(screen), b"40 120" in b"".join(screen)) == (True, True)


def test_files_are_written_and_read_in_every_form(box):
    data = os.urandom(3 << 20)
    info = box.files.write("deep/er/text", "héllo")
    assert (info.path, info.name, info.type) == ("/home/user/deep/er/text", "text", FileType.FILE)
    box.files.write("/tmp/stream", io.BytesIO(data))
    box.files.write("~/packed", data, gzip=True)
    odd = '/tmp/a "b" é;c.txt'
    box.files.write_files([{"path": odd, "data": "1"}, {"path": "empty", "data": b""}, {"path": "big", "data": data}])
    assert [box.files.read(name) for name in ("deep/er/text", odd, "empty")] == ["héllo", "1", ""]
    assert [box.files.read(name, format="bytes") for name in ("packed", "big")] == [data, data]
    assert b"".join(box.files.read("/tmp/stream", format="stream")) == data
    with pytest.raises(NotFoundException):
        box.files.read("missing")
    with pytest.raises(SandboxException, match="Read-only"):
        box.files.write("/usr/new", "")


def test_folders_are_made_listed_moved_and_removed(box):
    assert [box.files.make_dir("a/b"), box.files.make_dir("a/b")] == [True, False]
    box.commands.run("echo 1234 > a/b/file; chmod 640 a/b/file; ln -s b/file a/link")
    assert [each.name for each in box.files.list("a")] == ["b", "link"]
    assert [each.path for each in box.files.list("a", depth=2)] == [
        f"/home/user/a/{name}" for name in ("b", "b/file", "link")
    ]
    info = box.files.get_info("a/b/file")
    assert (info.size, info.mode, info.permissions, info.owner) == (5, 0o640, "-rw-r-----", "user")
    assert box.files.get_info("a/link").symlink_target == info.path
    assert box.files.rename("a/b", "c/d").type == FileType.DIR
    assert box.files.rename("c/d", "/tmp/e/f").path == "/tmp/e/f"
    box.files.remove("a")
    box.files.remove("a")
    assert [box.files.exists(name) for name in ("a", "c/d", "/tmp/e/f/file")] == [False, False, True]
    with pytest.raises(NotFoundException):
        box.files.rename("missing", "other")


def test_a_watch(box):
    box.files.make_dir("top/old")
    deep, flat, seen = box.files.watch_dir("top", recursive=True), box.files.watch_dir("top"), set()
    box.commands.run("cd top; echo > old/a; mkdir -p new/er; touch new/er/b; mv old/a c; chmod +x c; rm c")
    eventually(
        lambda: seen.update((each.name, each.type.value) for each in deep.get_new_events()) or ("c", "remove") in seen
    )
    assert seen >= {("old/a", "write"), ("new/er/b", "create"), ("old/a", "rename"), ("c", "create"), ("c", "chmod")}
    assert {each.name for each in flat.get_new_events()} <= {"new", "c"}
    deep.stop()
    with pytest.raises(NotFoundException):
        box.files.watch_dir("missing")


def test_a_signed_url_is_for_one_file_and_one_way(box):
    urllib.request.urlopen(urllib.request.Request(box.upload_url("shared"), b"sent")).close()
    with urllib.request.urlopen(good := box.download_url("shared", use_signature_expiration=60)) as answer:
        assert answer.read() == b"sent"
    expired = box.download_url("shared", use_signature_expiration=-5)
    for asked in (good.replace("shared", "other"), expired, urllib.request.Request(good, b"")):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(asked)


def test_cells_keep_their_state_and_stream_their_output(box):
    def release(message):
        box.files.write("go", "")

    ran = box.run_code(
        "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)", on_stdout=release
    )
    assert (ran.logs.stdout[0][:7], ran.error, ran.results, ran.execution_count) == ("waiting", None, [], 1)
    assert box.run_code("os.environ['FROM_CREATE'] + os.environ['ONCE']", envs={"ONCE": "2"}).text == "12"
    failed = box.run_code("os.environ['ONCE']").error
    assert (failed.name, failed.value, "Traceback" in failed.traceback) == ("KeyError", "'ONCE'", True)
    assert box.run_code("{'a': [1, None]}").results[0].json == {"a": [1, None]}


def test_a_notebooks_own_lines(box):
    ran = box.run_code(
        "%matplotlib inline\nfor _ in 'a':\n    !echo it\\'s $USER\n%cd /tmp\n!pwd\n'''\n!kept\n'''.strip()"
    )
    assert ("".join(ran.logs.stdout), ran.text) == ("it's user\n/tmp\n/tmp\n", "!kept")


def test_a_shell_line_takes_pythons_values_and_gives_its_lines(box):
    assert box.run_code("v = 3\nlines = !echo {v + 1} $v \\\n  '$v'; echo b\nlines").text == "['4 3 $v', 'b']"
    box.run_code("%%writefile made\ntext")
    assert (box.files.read("made"), box.run_code("%env A=b\n!echo $A").logs.stdout) == ("text\n", ["b\n"])
    assert "Wall time" in "".join(box.run_code("%time 1").logs.stdout)


def test_a_cell_whose_client_gives_up_is_interrupted(box):
    with pytest.raises(e2b.TimeoutException):
        box.run_code("x = 1\nimport time\ntime.sleep(60)", timeout=1)
    assert box.run_code("x", timeout=20).text == "1"


def test_contexts(box):
    box.run_code("x = 'usual'")
    other = box.create_code_context(cwd="/tmp")
    assert box.run_code("import os; y = 1; (os.getcwd(), 'x' in dir())", context=other).text == "('/tmp', False)"
    assert other.id in [each.id for each in box.list_code_contexts()]
    box.restart_code_context(other)
    assert box.run_code("y", context=other).error.name == "NameError"
    box.remove_code_context(other)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=other)
    assert box.run_code("x", language="python").text == "usual"


def test_rich_results():
    with e2b_code_interpreter.Sandbox.create("science") as science:
        ran = science.run_code(
            "import pandas, matplotlib.pyplot as p\np.plot([1, 2]); p.show()\npandas.DataFrame({'a': [1, 2]})"
        )
    figure, frame = ran.results
    assert (base64.b64decode(figure.png)[1:4], figure.is_main_result) == (b"PNG", False)
    assert ("<table" in frame.html, frame.data, frame.is_main_result) == (True, {"a": [1, 2]}, True)


def test_snapshots_and_forks(box):
    box.files.write("note", "kept")
    made = box.create_snapshot(name="ready")
    assert Sandbox.list_snapshots(sandbox_id=box.sandbox_id).next_items() == [made]
    for copy in (Sandbox.create("ready"), *box.fork(count=2)):
        with copy:
            assert copy.files.read("note") == "kept"
    assert [Sandbox.delete_snapshot(made.snapshot_id) for _ in range(2)] == [True, False]


def test_metadata_entries_and_metrics(box):
    box.files.make_dir("described")
    watch = box.files.watch_dir("described", include_entry=True, allow_network_mounts=True)
    assert box.files.write("described/a", "text", metadata={"k": "v"}, gzip=True).metadata == {"k": "v"}
    assert eventually(lambda: [each for each in watch.get_new_events() if each.entry.metadata == {"k": "v"}])
    watch.stop()
    assert box.files.read("described/a", gzip=True) == "text"
    sample = box.get_metrics()[-1]
    assert 0 < sample.mem_used < sample.mem_total


def test_what_is_not_supported_says_so(box):
    for attempt in (
        lambda: box.commands.run("true", user="nobody"),
        lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
    ):
        with pytest.raises(SandboxException, match="immure does not support"):
            attempt()
    with pytest.raises(SandboxException, match="no template `other`"):
        Sandbox.create("other")
    assert ".localhost:" in box.get_host(3000)


def test_the_async_sdks():
    async def work():
        made = await e2b_code_interpreter.AsyncSandbox.create()
        again, events, screen = await AsyncSandbox.connect(made.sandbox_id), asyncio.Queue(), []
        watch = await again.files.watch_dir("/home/user", on_event=events.put_nowait)
        await made.files.write("note", "text")
        assert (await asyncio.wait_for(events.get(), 20)).name == "note"
        await watch.stop()
        ran = await asyncio.gather(*(made.commands.run(f"cat note; echo {n}") for n in range(20)))
        assert [each.stdout for each in ran] == [f"text{n}\n" for n in range(20)]
        shell = await made.pty.create(PtySize(rows=24, cols=80), on_data=screen.append)
        await made.pty.send_stdin(shell.pid, b"echo $((6 * 7)); exit\n")
        await shell.wait()
        assert b"42" in b"".join(screen)
        if hasattr(made.commands, "stream_input"):
            reader = await made.commands.run("head -n 2", background=True, stdin=True)
            async with made.commands.stream_input(reader.pid) as typing:
                await typing.send("a\n")
                await typing.send("b\n")
            assert (await reader.wait()).stdout == "a\nb\n"
        await made.pause()
        await made.connect()
        assert ((await made.run_code("6 * 7")).text, await made.kill()) == ("42", True)

    asyncio.run(work())
