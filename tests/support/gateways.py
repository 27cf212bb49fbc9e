"""Policies for `immure mcp`, and the official client in front of it."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from support import IMMURE, PYTHON, immure

ERAS = ("legacy", "modern")


def scripted(name="test", era="legacy", more="", tools=("echo",)):
    """The policy's text for the test server, whose notes go to a folder with its name."""
    Path(name).mkdir()
    script = shutil.copy(Path(__file__).with_name("mcp_server.py"), Path(f"{name}.py").absolute())
    command = json.dumps([PYTHON, "-I", "-S", str(script), era, os.path.abspath(name)])
    grants = "".join(f'[tools.{name}__{tool}]\noperation = "read"\n' for tool in tools)
    return f'[mcp.{name}]\ncommand = {command}\nfiles.read = ["{name}.py"]\nfiles.write = ["{name}"]\n{more}\n{grants}'


def heard(name="test"):
    path = Path(name, "heard")
    return path.read_text().split() if path.exists() else []


def pinned(text):
    Path("policy.toml").write_text(text)
    done = immure("mcp", "-p", "policy.toml", "--pin")
    assert done.returncode == 0, done.stderr
    return done


@contextlib.asynccontextmanager
async def connected(era="legacy", **options):
    """What the gateway says goes to the file `said`."""
    mcp = pytest.importorskip("mcp")
    arguments = [*IMMURE[1:], "mcp", "-p", "policy.toml"]
    parameters = mcp.StdioServerParameters(command=IMMURE[0], args=arguments, env=dict(os.environ))
    with open("said", "a") as said:
        mode = "legacy" if era == "legacy" else "auto"
        async with mcp.Client(
            mcp.stdio_client(parameters, said), mode=mode, read_timeout_seconds=90, **options
        ) as client:
            assert (client.protocol_version == "2026-07-28") == (era == "modern")
            yield client


async def names(client):
    return {tool.name for tool in (await client.list_tools()).tools}


async def call(client, name, **arguments):
    """Its text, which begins with `!` if it is an error."""
    result = await client.call_tool(name, arguments)
    return "!" * bool(result.is_error) + "".join(each.text for each in result.content if each.type == "text")
