"""Signals, input and output: `immure run` stands in for its command in a script."""

import random
import shlex
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, eventually, immure, need, record

pytestmark = pytest.mark.usefixtures("project")

RUN = [*IMMURE, "run", "--"]
MEGABYTES = 1024
#: Far below what passes through, and well above what an interpreter needs.
FLAT = 150 << 20
FLOOD = [
    PYTHON,
    "-c",
    "import random, sys\nblock = random.Random(0).randbytes((1 << 20) - 4)\n"
    f"for n in range({MEGABYTES}): sys.stdout.buffer.write(n.to_bytes(4, 'big') + block)",
]


@pytest.fixture(scope="module")
def flood_checksum():
    block, checksum = random.Random(0).randbytes((1 << 20) - 4), 0
    for number in range(MEGABYTES):
        checksum = zlib.crc32(number.to_bytes(4, "big") + block, checksum)
    return checksum


@pytest.fixture
def start():
    """Start `immure run` with its input and output on pipes."""
    processes = []

    def start(*command, before=(), options=()):
        line = [need("env"), "--default-signal", *before, *IMMURE, "run", *options, "--", *command]
        processes.append(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def shell(script):
    """What a bash script prints. In it, `run` is `immure run --`."""
    command = [need("bash"), "-c", f'run() {{ {shlex.join(RUN)} "$@"; }}; {script}']
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def peak_memory(status):
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"])
def test_a_signal_reaches_the_command_whose_own_status_is_returned(start, name):
    process = start("sh", "-c", f"trap 'echo caught; exit 9' {name}; echo ready; while :; do sleep 0.05; done")
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert (process.wait(30), process.stdout.read()) == (9, b"caught\n")


def test_sigterm_that_is_not_handled_gives_143_and_a_finished_record(start):
    process = start("sh", "-c", "echo ready; exec sleep 600")
    process.stdout.readline()
    process.terminate()
    assert process.wait(30) == 143
    assert record()[-1]["operation"] == "task.end"


def test_sigterm_ends_a_run_whose_reader_is_stuck(start):
    process = start("yes")
    process.stdout.read(1)
    process.terminate()
    assert process.wait(30) == 143


def test_the_time_limit_ends_a_run_whose_reader_is_stuck(start):
    assert start("yes", options=["--time", "2s"]).wait(30) == 124


def test_under_nohup_a_hangup_is_ignored(start):
    process = start("sh", "-c", "echo ready; cat", before=[need("nohup")])
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert (process.communicate(b"alive", timeout=30)[0], process.returncode) == (b"alive", 0)


def test_a_gigabyte_passes_through_the_command_line_exactly_and_in_flat_memory(start, flood_checksum):
    process, checksum = start("sh", "-c", '"$@"; cat', "sh", *FLOOD), 0
    for _ in range(MEGABYTES):
        checksum = zlib.crc32(process.stdout.read(1 << 20), checksum)
    assert peak_memory(Path(f"/proc/{process.pid}/status").read_text()) < FLAT
    assert (process.communicate(timeout=30)[0], process.returncode, checksum) == (b"", 0, flood_checksum)


def supervise(body):
    """Run lines that use `box`, in a supervisor of their own. Returns the words they print, and its peak memory."""
    source = f"import zlib, immure\nbox = immure.Sandbox()\n{body}\nprint('|', open('/proc/self/status').read())"
    printed, _, status = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=100).partition("|")
    return printed.split(), peak_memory(status)


def test_a_gigabyte_streams_through_the_api_exactly_and_in_flat_memory(flood_checksum):
    printed, peak = supervise(
        f"checksum = 0\nfor chunk in box.spawn({FLOOD!r}).stream(): checksum = zlib.crc32(chunk, checksum)\n"
        "print(checksum)"
    )
    assert printed == [str(flood_checksum)]
    assert peak < FLAT


@pytest.mark.parametrize("call", ["box.run(command)", "box.spawn(command).wait()"])
def test_a_flood_that_is_not_streamed_keeps_its_start_and_end_in_flat_memory(call):
    printed, peak = supervise(
        f"command = 'yes | head -c 500M'\nresult = {call}\n"
        "print(result.exit_code, result.truncated, len(result.stdout), result.stdout.count(b'left out'))"
    )
    assert printed == ["0", "True", str(16 << 20), "1"]
    assert peak < FLAT


def test_binary_input_from_a_pipe_is_exact():
    data = random.Random(4).randbytes(5 << 20)
    assert immure("run", "--", "cat", input=data, text=False).stdout == data


def test_input_from_a_file_starts_where_the_caller_left_it():
    assert shell("seq 100000 > lines; { read first; run cat; } < lines").split() == [str(n) for n in range(2, 100001)]


def test_closed_input_reads_as_empty():
    assert shell("run cat <&-; echo status=$?") == "status=0\n"


def test_closed_outputs_leave_the_status_and_the_record_intact():
    assert shell("run sh -c 'echo out; echo err >&2; exit 3' >&- 2>&-; echo $?") == "3\n"
    assert record()[-1]["operation"] == "task.end"


def test_input_that_stays_open_does_not_hold_up_the_exit(start):
    assert start("true").wait(30) == 0


@pytest.mark.parametrize("feed", ["seq 50000 | {}", "seq 50000 > lines; {} < lines"], ids=["pipe", "file"])
@pytest.mark.parametrize(("command", "first"), [("true", 1), ("sh -c 'read line'", 2)])
def test_unread_input_is_left_for_the_next_command(feed, command, first):
    assert shell(feed.format(f"{{ run {command}; cat; }}")).split() == [str(n) for n in range(first, 50001)]


def test_input_that_arrives_after_the_commands_last_read_is_left_too():
    writer = "echo mine; until [ -e taken ]; do sleep 0.02; done; echo next; sleep 0.3; touch sent"
    reader = "read line; touch taken; until [ -e sent ]; do sleep 0.02; done"
    assert shell(f"{{ {writer}; }} | {{ run sh -c '{reader}'; cat; }}") == "next\n"


def test_a_reader_that_leaves_ends_the_command_with_sigpipe():
    assert shell("run yes | head -n 2; echo ${PIPESTATUS[0]}") == "y\ny\n141\n"


@pytest.mark.parametrize("redirection", ["2>&1", "> both 2>&1; cat both"], ids=["pipe", "file"])
def test_merged_outputs_keep_their_order(redirection):
    printed = shell(f"run true; run sh -c 'for n in $(seq 500); do echo o$n; echo e$n >&2; done' {redirection}")
    assert [line for line in printed.splitlines() if not line.startswith("immure: ")] == [
        f"{stream}{n}" for n in range(1, 501) for stream in "oe"
    ]


def test_output_is_appended_to_a_file_without_disturbing_it():
    assert shell("echo before > log; run sh -c 'echo during > /dev/stdout' >> log; cat log") == "before\nduring\n"


def test_a_slow_reader_gets_all_that_a_finished_command_wrote(start):
    process = start("sh", "-c", "head -c 100000 /dev/zero; touch done")
    eventually(Path("done").exists)
    eventually(lambda: record()[-1]["operation"] in ("sandbox.end", "task.end"))
    assert (process.stdout.read(), process.wait(30)) == (bytes(100_000), 0)


def test_output_that_cannot_be_written_is_not_a_success():
    assert shell("run echo lost 2>&1 > /dev/full; echo $?").endswith("output was lost: No space left on device\n125\n")


def test_a_background_job_does_not_hold_up_the_exit():
    assert shell("run sh -c 'setsid sleep 600 & echo done'") == "done\n"
