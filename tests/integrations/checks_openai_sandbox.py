"""test_frameworks.py runs this, on an island."""

import asyncio
import contextlib
import io
import json
import re
import socket
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner, ToolCallOutputItem
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.entries import Dir, File, LocalDir
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall
from support import images, immure, need

from immure import PolicyError
from immure.integrations.openai_agents import ImmureSandboxClient, ImmureSandboxClientOptions


def shell(command, **more):
    return function_call(
        "exec_command", {"cmd": command, "login": False, "yield_time_ms": 30_000, **more}, call_id=command
    )


def patch(*lines):
    text = "\n".join(["*** Begin Patch", *lines, "*** End Patch"])
    return ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id=text, input=text)


def tool_outputs(policy, *calls, **agent):
    model = ScriptedModel([*([call] for call in calls), [assistant_message("Done.")]])
    config = RunConfig(tracing_disabled=True, sandbox=SandboxRunConfig(client=ImmureSandboxClient(policy)))
    result = asyncio.run(Runner.run(SandboxAgent(name="Coder", model=model, **agent), "Go.", run_config=config))
    return [str(item.output) for item in result.new_items if isinstance(item, ToolCallOutputItem)]


@contextlib.asynccontextmanager
async def running(client, opening):
    session = await opening
    try:
        async with session:
            yield session
    finally:
        await client.delete(session)


def within(policy, act, **options):
    async def run():
        client = ImmureSandboxClient(policy)
        async with running(client, client.create(**options)) as session:
            return await act(session)

    return asyncio.run(run())


def as_saved(client, session):
    return client.deserialize_session_state(json.loads(json.dumps(client.serialize_session_state(session.state))))


def test_an_agent_with_the_default_manifest_uses_its_shell_and_patch_tools(tmp_path):
    for name in ("granted", "private"):
        (tmp_path / name).write_text(f"the {name} text\n")
    (tmp_path / "rules.cedar").write_text(
        '@reason("not that") forbid(principal, action == Action::"command.start", resource) '
        'when { context.command like "*forbidden*" };'
    )
    outputs = tool_outputs(
        {"files": {"read": [str(tmp_path / "granted")]}, "rules": [str(tmp_path / "rules.cedar")]},
        patch("*** Add File: src/a.txt", "+one"),
        patch("*** Add File: src/a.txt", "+overwritten"),
        patch("*** Update File: src/a.txt", "*** Move to: b.txt", "@@", "-one", "+two"),
        shell("pwd; cat b.txt; ls src"),
        shell(f"cat {tmp_path}/granted {tmp_path}/private"),
        shell("echo forbidden"),
        shell("true", shell="missing"),
    )
    assert "already exists" in outputs[1]
    assert "code 0" in outputs[3] and outputs[3].strip().endswith("/workspace\ntwo")
    assert "the granted text" in outputs[4] and "the private text" not in outputs[4]
    assert "code 125" in outputs[5] and "not that" in outputs[5]
    assert "missing: command not found" in outputs[6]
    [task] = immure("tasks", "--json").stdout.splitlines()
    assert immure("verify", json.loads(task)["id"]).returncode == 0


@pytest.mark.slow
def test_a_manifest_is_applied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/greet").write_text("#!/bin/sh\necho hello $WHO\n")
    (tmp_path / "tools/greet").chmod(0o755)
    entries = {"tools": LocalDir(src=Path("tools")), "notes": Dir(children={"a": File(content=b"noted\n")})}
    manifest = Manifest(entries=entries, environment=Environment(value={"WHO": "world"}))
    [output] = tool_outputs(None, shell("tools/greet; cat notes/a"), default_manifest=manifest)
    assert "hello world\nnoted" in output


@pytest.mark.slow
def test_a_command_outlives_its_call_and_takes_input():
    async def act(session):
        first = await session.pty_exec_start("read x; echo got $x; exit 3", tty=True, yield_time_s=0)
        assert first.exit_code is None
        last = await session.pty_write_stdin(session_id=first.process_id, chars="é\n", yield_time_s=30)
        assert "got é" in last.output.decode() and (last.exit_code, last.process_id) == (3, None)
        flood = await session.pty_exec_start("yes | head -c 50000000; exec sleep 600", yield_time_s=0.3)
        assert flood.exit_code is None and len(flood.output) <= 1 << 20
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.1)

    within(None, act)


def test_the_file_tools_stay_in_the_workspace():
    async def act(session):
        await session.write(Path("a"), io.BytesIO(b"\xff\0"))
        await session.exec("ln -s a inner; ln -s /etc/passwd outer", shell=["sh", "-c"])
        assert (await session.read(Path("inner"))).read() == b"\xff\0"
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("outer"))
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))

    within(None, act)


@pytest.mark.slow
@pytest.mark.parametrize("wall", ["container", "process"])
def test_a_saved_session_resumes_from_its_snapshot(tmp_path, wall):
    manifest = Manifest(entries={"kept": File(content=b"old "), "fresh": File(content=b"fresh", ephemeral=True)})

    async def run():
        client = ImmureSandboxClient({"isolation": wall})
        opening = client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path / "snapshots"))
        async with running(client, opening) as first:
            await first.exec("printf 'new ' | tee kept fresh; ln -s /bin/cat show; echo > /tmp/own", shell=["sh", "-c"])
            again = await client.resume(as_saved(client, first))
            assert client.box(again) is client.box(first)
        assert not await first.running()
        client = ImmureSandboxClient({"isolation": wall})
        async with running(client, client.resume(as_saved(client, first))) as second:
            return await second.exec("cat kept fresh; readlink show", shell=["sh", "-c"])

    assert asyncio.run(run()).stdout == b"new fresh/bin/cat\n"


def test_no_snapshot_replaces_the_files_of_a_live_workspace(tmp_path):
    (project := tmp_path / "project").mkdir()
    manifest = Manifest(entries={"given": File(content=b"given")})

    async def run():
        client = ImmureSandboxClient({"workspace": {"path": str(project)}})
        opening = client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path / "snapshots"))
        async with running(client, opening) as first:
            assert (project / "given").read_text() == "given"
        (project / "given").write_text("edited since")
        async with running(client, client.resume(as_saved(client, first))) as second:
            assert (await second.read(Path("given"))).read() == b"edited since"
        with pytest.raises(PolicyError, match="would first delete"):
            async with running(client, client.create(snapshot=first.state.snapshot)):
                pass

    asyncio.run(run())
    assert (project / "given").read_text() == "edited since"


def test_a_manifest_grants_nothing(tmp_path):
    (tmp_path / "file").write_text("text")

    async def read(session):
        return (await session.read(tmp_path / "file")).read()

    manifest = Manifest(extra_path_grants=(SandboxPathGrant(path=str(tmp_path), read_only=True),))
    assert within({"files": {"read": [str(tmp_path / "file")]}}, read, manifest=manifest) == b"text"
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        within(None, read, manifest=manifest)
    moved = Manifest(extra_path_grants=(SandboxPathGrant(path="/data", host_path=str(tmp_path)),))
    with pytest.raises(PolicyError, match="grants nothing"):
        within(None, read, manifest=moved)


@pytest.mark.slow
def test_an_exposed_port_is_published():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    async def act(session):
        await session.write(Path("page"), io.BytesIO(b"served"))
        assert (await session.exec(need("busybox"), "httpd", "-p", f"127.0.0.1:{port}", shell=False)).ok()
        url = (await session.resolve_exposed_port(port)).url_for("http")
        return await asyncio.to_thread(lambda: urllib.request.urlopen(f"{url}page").read())

    assert within(None, act, options=ImmureSandboxClientOptions(exposed_ports=(port,))) == b"served"


@pytest.mark.slow
def test_run_as_needs_an_image_and_there_changes_user(tmp_path):
    with pytest.raises(PolicyError, match="run_as"):
        tool_outputs(None, run_as="coder")
    useradd = images.file("bin/useradd", '#!/bin/sh\necho "$5:x:1234:1234::/:/bin/sh" >> /etc/passwd\n', mode=0o755)
    image = images.Image(images.busybox(), images.layer(useradd)).write(tmp_path / "layout")
    [output] = tool_outputs({"image": image}, shell("exec 2>&1; pwd; id -un; echo >> /etc/motd"), run_as="coder")
    assert re.search(r"/workspace\ncoder\n.*Permission denied", output)
