"""test_frameworks.py runs this, on an island."""

import asyncio
import os

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import PYTHON, SYSTEM_PATH, eventually
from support.processes import Sleeper

from immure import Sandbox, SandboxGone
from immure.integrations.deepagents import ImmureBackend


class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory):
        programs = tmp_path_factory.mktemp("programs")
        (programs / "python").symlink_to(PYTHON)  # The suite calls it by a name that Debian lacks.
        with pytest.MonkeyPatch.context() as patch:  # This outlives each test's own environment.
            patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
            patch.setenv("IMMURE_HOME", str(tmp_path_factory.mktemp("state")))
            patch.setenv("PATH", f"{programs}:{SYSTEM_PATH}")
            with Sandbox({"files": {"read": [str(programs)]}}) as box:
                yield ImmureBackend(box)


@pytest.fixture
def backend():
    with Sandbox() as box:
        yield ImmureBackend(box)


class Script(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_an_agent_reads_what_is_granted_and_nothing_else(tmp_path):
    for name in ("granted", "other"):
        (tmp_path / name).write_text(f"the {name} text\n")
    calls = [
        ("write_file", {"file_path": "/workspace/sum.py", "content": "print(6 * 7)"}),
        ("execute", {"command": "python3 sum.py"}),
        ("read_file", {"file_path": f"{tmp_path}/granted"}),
        ("read_file", {"file_path": f"{tmp_path}/other"}),
    ]
    turns = [AIMessage("", tool_calls=[{"name": n, "args": a, "id": str(i)}]) for i, (n, a) in enumerate(calls)]
    with Sandbox({"files": {"read": [str(tmp_path / "granted")]}}) as box:
        agent = create_deep_agent(Script(messages=iter([*turns, AIMessage("done")])), backend=ImmureBackend(box))
        messages = agent.invoke({"messages": "Go."})["messages"]
    _, ran, granted, other = (message.text for message in messages if isinstance(message, ToolMessage))
    assert ran.startswith("42\n")
    assert "the granted text" in granted
    assert "the other text" not in other
    assert "not_found" in other


def test_glob_and_write_keep_deepagents_contract_where_the_suite_contradicts_it(backend):
    for name in ("a1.txt", "a2.txt", "b3.txt", ".hidden", "folder/c.py"):
        backend.write(f"/workspace/{name}", "first")
    expected = {
        "*": ["a1.txt", "a2.txt", "b3.txt", "folder/c.py"],
        "a?.txt": ["a1.txt", "a2.txt"],
        "*[13].txt": ["a1.txt", "b3.txt"],
        ".*": [".hidden"],
    }
    for pattern, names in expected.items():
        found = sorted(match["path"] for match in backend.glob(pattern, "/workspace").matches)
        assert found == [f"/workspace/{name}" for name in names]
    assert backend.write("/workspace/a1.txt", "second").error is None
    assert backend.box.files.read("a1.txt") == b"second"


def test_the_model_hears_of_a_time_out(backend):
    response = ImmureBackend(backend.box, timeout=1).execute("printf begun; sleep 30")
    assert (response.exit_code, response.output) == (124, "begun\nimmure: the command timed out\n")


def test_a_time_out_of_zero_is_none(backend):
    assert ImmureBackend(backend.box, timeout=0.01).execute("sleep 0.3", timeout=0).exit_code == 0


def test_the_model_hears_of_a_denied_host():
    with Sandbox({"network": [{"host": "granted.test"}]}) as box:
        response = ImmureBackend(box).execute("python3 -c 'import socket; socket.gethostbyname(\"other.test\")'")
    assert "\nimmure: denied other.test" in response.output


async def test_a_forbidden_command_is_a_response(tmp_path):
    (tmp_path / "rules.cedar").write_text('@reason("not that") forbid(principal, action, resource == Command::"id");')
    with Sandbox({"rules": [str(tmp_path / "rules.cedar")]}) as box:
        backend = ImmureBackend(box)
        for response in backend.execute("id"), await backend.aexecute("id"):
            assert response.exit_code == 125
            assert "not that" in response.output
        assert (await backend.aexecute("cat")).exit_code == 0


def test_bad_input_is_an_error_for_that_item_alone(backend):
    uploads = backend.upload_files([("/usr/new", b""), ("/tmp/a\0b", b""), ("/tmp/fine", b"")])
    assert [upload.error for upload in uploads] == ["permission_denied", "invalid_path", None]
    assert backend.execute("echo \0").exit_code == 125


def test_cut_output_is_marked():
    with Sandbox({"limits": {"output": "4K"}}) as box:
        response = ImmureBackend(box).execute("head -c 5000 /dev/zero")
    assert (len(response.output), response.truncated) == (4096, True)


async def test_cancelling_kills_the_command(backend):
    sleeper = Sleeper()
    running = asyncio.create_task(backend.aexecute(sleeper.command))
    pid = await asyncio.to_thread(sleeper.started)
    running.cancel()
    await asyncio.to_thread(eventually, lambda: not os.path.exists(f"/proc/{pid}"))
    assert running.cancelled()


def test_a_closed_sandbox_ends_the_run(backend):
    backend.box.close()
    with pytest.raises(SandboxGone):
        backend.execute("true")
