"""`beneath` on the tools of servers, and on the gateway's own."""

import asyncio
import os
from pathlib import Path

import pytest
from support import eventually
from support.gateways import call, connected, heard, pinned, scripted


def confining(tool, folder, operation="write"):
    return f'[tools.{tool}]\noperation = "{operation}"\nargs.path.beneath = "{folder}"\n'


async def test_a_servers_path_is_guarded_and_stays_free_of_links_while_it_works():
    pinned('files.write = ["test"]\n' + scripted(tools=()) + confining("test__slow", "test"))
    folder = os.path.realpath("test")
    async with connected() as client:
        assert "is guarded" in await call(client, "test__slow", path=".git/hooks/pre-commit", seconds=0)
        work = asyncio.create_task(call(client, "test__slow", path="note", seconds=60))
        await asyncio.to_thread(eventually, lambda: "slow" in heard())
        assert await call(client, "run_command", command=f"ln -s /etc/passwd {folder}/other") == ""
        assert "a tool is using that path" in await call(client, "run_command", command=f"ln -s /etc {folder}/note")
        work.cancel()
        await asyncio.to_thread(eventually, lambda: "cancelled" in heard())
        assert "a tool is using that path" in await call(client, "run_command", command=f"ln -s /etc {folder}/note")


@pytest.mark.parametrize(("mode", "is_checked"), [("live", True), ("review", False), ("empty", False)])
async def test_a_path_is_refused_where_the_sandbox_sees_other_links_than_the_host(mode, is_checked):
    Path("project").mkdir()
    Path("project/note").write_text("text")
    workspace = f'workspace.mode = "{mode}"\n' + ('workspace.path = "project"\n' if mode != "empty" else "")
    Path("policy.toml").write_text(workspace + confining("read_file", "project", "read"))
    async with connected() as client:
        said = await call(client, "read_file", path="note")
    assert said == "text" if is_checked else "cannot be checked" in said
