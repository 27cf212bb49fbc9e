"""The official client, in front of the reference servers."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import git, need
from support.gateways import ERAS, call, connected, names, pinned

#: Where `make servers` puts those from npm.
MODULES = Path(__file__).parents[3] / "build/servers/node_modules"
GRANTS = {
    "git": {"git_log": "read", "git_add": "write", "git_commit": "write"},
    "time": {"convert_time": "read"},
    "files": {"read_text_file": "read", "write_file": "write"},
    "all": dict.fromkeys(
        ["get-sum", "get-tiny-image", "trigger-long-running-operation", "trigger-elicitation-request"], "read"
    ),
}


@pytest.mark.parametrize("era", ERAS)
async def test_git_time_filesystem_and_everything(project, tmp_path, monkeypatch, era):
    types = pytest.importorskip("mcp_types")
    if not (MODULES.exists() and Path(sys.executable).with_name("mcp-server-git").exists()):
        pytest.skip("needs the `test-agents` extra and `make servers`")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    node = [need("node"), f"{MODULES}/@modelcontextprotocol/server-{{}}/dist/index.js"]
    grants = (f'[tools.{name}__{tool}]\noperation = "{kind}"' for name in GRANTS for tool, kind in GRANTS[name].items())
    pinned(f"""
        gateway.tools = []
        [mcp.git]
        command = ["mcp-server-git"]
        workspace.path = "project"
        [mcp.time]
        command = ["mcp-server-time", "--local-timezone", "UTC"]
        [mcp.files]
        command = {json.dumps([node[0], node[1].format("filesystem"), "/"])}
        files = {{ read = ["{MODULES}"], write = ["project"] }}
        [mcp.all]
        command = {json.dumps([node[0], node[1].format("everything")])}
        files.read = ["{MODULES}"]
        resources = ["demo://resource/static/*"]
        prompts = ["simple-prompt"]
        may_ask = ["elicitation"]
        {chr(10).join(grants)}""")
    reports = []

    async def report(progress, *_):
        reports.append(progress)

    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": "Test User"})

    async with connected(era, elicitation_callback=elicit) as client:
        assert await names(client) == {f"{name}__{tool}" for name in GRANTS for tool in GRANTS[name]}
        await call(client, "files__write_file", path=f"{project}/new", content="text")
        await call(client, "git__git_add", repo_path=str(project), files=["new"])
        await call(client, "git__git_commit", repo_path=str(project), message="Second")
        assert "Second" in await call(client, "git__git_log", repo_path=str(project))
        assert git(project, "show", "HEAD:new") == "text"
        assert "tools.unlisted" in await call(client, "git__git_reset", repo_path=str(project))
        assert await call(client, "files__read_text_file", path=f"{project}/README") == "hello\n"
        assert (await call(client, "files__read_text_file", path=f"{tmp_path}/policy.toml")).startswith("!")
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        assert "T21:00" in await call(client, "time__convert_time", time="12:00", **zones)
        assert "42" in await call(client, "all__get-sum", a=40, b=2)
        assert "image" in [each.type for each in (await client.call_tool("all__get-tiny-image")).content]
        await client.call_tool(
            "all__trigger-long-running-operation", {"duration": 0.3, "steps": 3}, progress_callback=report
        )
        assert reports[:2] == [1, 2]
        assert "Test User" in await call(client, "all__trigger-elicitation-request")
        assert (await client.read_resource((await client.list_resources()).resources[0].uri)).contents[0].text
        assert (await client.get_prompt("all__simple-prompt")).messages
