import asyncio
import pickle

import pytest

from immure import AsyncSandbox, CommandFailed, ImmureError, Sandbox


def failure(box, command, **options):
    with pytest.raises(CommandFailed) as caught:
        box.run(command, check=True, **options)
    return caught.value


def test_only_a_checked_failure_raises_and_it_says_how_the_command_ended(box):
    assert box.run("echo fine", check=True).text == "fine\n"
    assert box.run("exit 3").exit_code == 3
    assert str(failure(box, "exit 3")) == "the command exited with 3"
    assert str(failure(box, "kill -TERM $$")) == "the command was killed by signal 15 (Terminated)"
    assert str(failure(box, "sleep 60", timeout=0.05)) == "the command timed out"
    assert "no-such-program: command not found" in str(failure(box, ["no-such-program"]))
    assert str(failure(box, "echo 2 tests failed; exit 1")).endswith("its stdout:\n    | 2 tests failed")


def test_the_message_has_the_end_of_stderr_as_harmless_text(box):
    error = failure(box, r"seq 5000 >&2; printf '\033[2Jlast\rwords \377\n' >&2; echo out; exit 1")
    assert str(error).endswith("    | 5000\n    | \\x1b[2Jlast\\rwords \ufffd")
    assert len(str(error).splitlines()) == 22
    assert error.result.stderr.startswith(b"1\n2\n") and error.result.text == "out\n"


def test_a_denial_is_named_with_its_fix_and_the_error_survives_pickling(tmp_path):
    with Sandbox({"workspace": {"path": str(tmp_path), "mode": "readonly"}, "network": [{"host": "a.test"}]}) as box:
        error = failure(box, "getent hosts unlisted.test")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ImmureError)
    assert (type(copy), str(copy), copy.result, copy.fix) == (CommandFailed, str(error), error.result, error.fix)
    assert "denied unlisted.test: " in str(copy) and f"fix: {copy.fix}" in str(copy)
    assert copy.fix == "--allow unlisted.test"


def test_an_awaited_command_is_checked():
    async def main():
        async with AsyncSandbox() as box:
            await box.run("exit 4", check=True)

    with pytest.raises(CommandFailed, match="exited with 4"):
        asyncio.run(main())
