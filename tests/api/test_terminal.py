"""`spawn` with a terminal, and the pid of what it starts."""

import asyncio

import pytest
from support import PYTHON, need
from support.machines import behind

from immure import AsyncSandbox, Sandbox

PATIENCE = 60


@pytest.fixture
def box(wall, handle):
    with Sandbox(behind(wall)) as own, handle(own) as box:
        yield box


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(stream)
    return seen


@pytest.mark.parametrize("pty", [False, True])
def test_the_pid_is_the_one_that_other_commands_see(box, pty):
    process = box.spawn("echo $$; exec sleep 600", pty=pty)
    assert int(read_until(process.stream(), b"\n")) == process.pid
    box.run(f"kill {process.pid}", check=True)
    assert process.wait(PATIENCE).exit_code == 143
    unstarted = box.spawn("true", cwd="missing", pty=pty)
    assert (unstarted.pid, unstarted.wait(PATIENCE).exit_code) == (None, 126)


def test_input_that_is_written_at_once_reaches_a_terminal_of_the_given_size(box):
    process = box.spawn('read word; test -t 0 -a -t 1 && echo "got $word $TERM" >&2; stty size', pty=True, size=(7, 91))
    process.write("early\n")
    result = process.wait(PATIENCE)
    assert (result.stdout, result.stderr) == (b"early\r\ngot early xterm\r\n7 91\r\n", b"")
    assert box.spawn("stty size", pty=True).wait(PATIENCE).text == "24 80\r\n"
    assert box.spawn("test -t 0 -o -t 1").wait(PATIENCE).exit_code == 1


def test_a_resize_signals_the_command_and_ctrl_c_interrupts_it(box):
    process = box.spawn("trap 'stty size' WINCH; echo ready; while :; do sleep 0.02; done", pty=True)
    stream = process.stream()
    read_until(stream, b"ready")
    process.resize(50, 132)
    read_until(stream, b"50 132")
    process.write("\x03")
    assert process.wait(PATIENCE).exit_code == 130


def test_closing_the_input_ends_every_reader_even_after_half_a_line(box):
    process = box.spawn("cat > typed; cat; echo done", pty=True)
    process.write("one\nhalf")
    process.close_stdin()
    with pytest.raises(BrokenPipeError):
        process.write("more")
    assert process.wait(PATIENCE).text.endswith("done\r\n")
    assert box.files.read("typed") == b"one\nhalf"


@pytest.mark.parametrize(
    ("command", "line"), [(["bash", "--norc"], "echo $((6 * 7))\n"), ([PYTHON, "-q"], "print(6 * 7)\n")]
)
def test_closing_the_input_ends_a_line_editor_that_had_not_started(box, command, line):
    need(command[0])
    process = box.spawn(command, pty=True)
    process.write(line)
    process.close_stdin()
    result = process.wait(PATIENCE)
    assert result.exit_code == 0 and "42\r\n" in result.text


def test_a_bad_size_is_refused():
    with Sandbox() as box:
        for size in ((0, 80), (24, 1 << 16), (24,), (24.0, 80)):
            with pytest.raises(ValueError, match="rows and its columns"):
                box.spawn("true", pty=True, size=size)
        with pytest.raises(ValueError, match="pty=True"):
            box.spawn("true", size=(24, 80))
        with pytest.raises(ValueError, match="pty=True"):
            box.spawn("cat").resize(24, 80)


def test_the_same_with_asyncio():
    async def main():
        async with AsyncSandbox() as box:
            process = await box.spawn("cat >/dev/null; echo $$; stty size", pty=True)
            await process.resize(30, 40)
            await process.close_stdin()
            assert (await process.wait(PATIENCE)).text.split() == [str(process.pid), "30", "40"]

    asyncio.run(main())
