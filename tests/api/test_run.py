import json
import os
import pickle
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import PYTHON, eventually

from immure import Sandbox


def test_a_result_holds_both_streams_and_the_status(box):
    result = box.run("echo out; echo err >&2; exit 3")
    assert (result.exit_code, result.ended, result.stdout, result.stderr) == (3, "exited", b"out\n", b"err\n")
    assert (result.text, result.truncated, result.limits_hit, result.denials) == ("out\n", False, (), ())


def test_a_list_is_not_read_by_a_shell(box):
    result = box.run(["printf", "[%s]", "$HOME; *", "", "two words", Path("a/b"), os.fsdecode(b"\xff")])
    assert result.stdout == b"[$HOME; *][][two words][a/b][\xff]"


def test_text_replaces_bytes_that_are_not_utf8(box):
    assert box.run(r"printf 'a\377b'").text == "a\ufffdb"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGPIPE])
def test_death_by_a_signal_is_128_plus_its_number(box, number):
    result = box.run(f"kill -{number} $$")
    assert (result.exit_code, result.ended) == (128 + number, "signal")


@pytest.mark.parametrize("status", [124, 137, 255])
def test_a_status_that_looks_special_is_still_an_exit(box, status):
    result = box.run(f"exit {status}")
    assert (result.exit_code, result.ended, result.limits_hit) == (status, "exited", ())


def test_a_missing_program_is_127(box):
    result = box.run(["no-such-program"])
    assert result.exit_code == 127
    assert b"no-such-program" in result.stderr


def test_a_file_that_cannot_be_executed_is_126(box):
    box.files.write("script", "echo hello")
    assert box.run(["./script"]).exit_code == 126


def test_a_script_without_a_shebang_goes_to_the_shell(box):
    box.files.write("script", "echo $1", mode=0o755)
    assert box.run(["./script", "hello"]).text == "hello\n"


def test_a_missing_cwd_is_126_and_is_named(box):
    result = box.run(["true"], cwd="nowhere")
    assert result.exit_code == 126
    assert b"nowhere" in result.stderr


def test_cwd_and_env_hold_for_one_command(box):
    box.run("mkdir sub")
    top = box.run("pwd").text.strip()
    assert box.run("echo $PWD $WORD", cwd="sub", env={"WORD": "a=b"}).text == f"{top}/sub a=b\n"
    assert box.run("echo $PWD $WORD").text == f"{top}\n"


@pytest.mark.parametrize("data", ["é", "é".encode(), bytearray("é".encode()), memoryview("é".encode())])
def test_stdin_is_text_or_any_bytes(box, data):
    assert box.run(["cat"], stdin=data).text == "é"


def test_stdin_may_be_a_view_with_gaps(box):
    assert box.run(["cat"], stdin=memoryview(b"a-b-c")[::2]).stdout == b"abc"


@pytest.mark.parametrize("options", [{}, {"stdin": None}])
def test_without_stdin_a_reader_sees_the_end_at_once(box, options):
    result = box.run(["cat"], timeout=30, **options)
    assert (result.exit_code, result.stdout) == (0, b"")


def test_big_input_and_both_outputs_flow_together(box):
    data = random.Random(1).randbytes(5 << 20)
    result = box.run(
        [PYTHON, "-c", "import os\nwhile d := os.read(0, 4096): os.write(1, d); os.write(2, d)"], stdin=data
    )
    assert result.stdout == data
    assert result.stderr == data


def test_a_command_need_not_read_its_input(box):
    assert box.run(["true"], stdin=bytes(5 << 20)).exit_code == 0


def test_a_long_command_line_arrives_whole(box):
    assert box.run(["sh", "-c", 'printf %s "$@" | wc -c', "sh", *["x" * 1000] * 300]).text.strip() == "300000"


def test_a_timeout_is_a_result_with_the_output_so_far(box):
    result = box.run("echo early; sleep 600", timeout=1.5)
    assert (result.exit_code, result.ended, result.limits_hit, result.text) == (124, "time", ("time",), "early\n")
    assert box.run("echo alive").text == "alive\n"


@pytest.mark.parametrize(("count", "truncated"), [(1024, False), (1025, True)])
def test_each_stream_is_cut_at_the_output_limit(count, truncated):
    with Sandbox({"limits": {"output": "1K"}}) as box:
        result = box.run(f"head -c {count} /dev/zero; echo err >&2")
    assert (len(result.stdout), result.stderr, result.exit_code) == (1024, b"err\n", 0)
    assert (b" bytes left out]" in result.stdout) == truncated
    assert (result.truncated, "output" in result.limits_hit) == (truncated, truncated)


def test_cut_output_keeps_its_end_in_a_result_and_in_a_late_stream():
    command = "echo first; head -c 1000000 /dev/zero; echo last"
    with Sandbox({"limits": {"output": "1K"}}) as box:
        process = box.spawn(command)
        outputs = [box.run(command).stdout, process.wait().stdout, b"".join(process.stream())]
    for output in outputs:
        start, count, end = re.split(rb"\n\[immure: (\d+) bytes left out\]\n", output)
        assert start + bytes(int(count)) + end == b"first\n" + bytes(1000000) + b"last\n"


def test_usage_counts_what_the_command_used(box):
    usage = box.run([PYTHON, "-c", "import time\nx = b'x' * (60 << 20)\nwhile time.process_time() < 0.2: pass"]).usage
    assert usage.peak_memory >= 60 << 20
    assert usage.cpu_seconds >= 0.19
    assert usage.seconds >= 0.19


def test_a_result_is_a_frozen_value(box):
    result = box.run("head -c 100000 /dev/zero | tr '\\0' x")
    assert pickle.loads(pickle.dumps(result)) == result
    assert len(repr(result)) < 2000
    assert json.loads(json.dumps(result.report())).keys() == {
        *("exit_code", "ended", "truncated", "usage", "limits_hit", "denials")
    }
    with pytest.raises(AttributeError):
        result.exit_code = 1


def test_files_are_kept_between_commands_but_not_between_sandboxes(box):
    box.run("echo a > here; echo b > ~/home; echo c > /tmp/tmp")
    assert box.run("cat here ~/home /tmp/tmp").text == "a\nb\nc\n"
    with Sandbox() as other:
        assert other.run("cat here ~/home /tmp/tmp").text == ""


def test_a_background_job_outlasts_its_command_and_may_go_on_printing(box):
    box.run("(until [ -e go ]; do sleep 0.02; done; head -c 1000000 /dev/zero && touch done) &", timeout=30)
    box.files.write("go", b"")
    eventually(lambda: box.files.exists("done"))


def test_a_timeout_spares_the_jobs_of_other_commands(box):
    pid = box.run("sleep 600 & echo $!").text.strip()
    assert box.run("sleep 600", timeout=0.1).ended == "time"
    assert box.run(f"kill -0 {pid}").exit_code == 0


def test_threads_share_a_sandbox_without_mixing_their_results(box):
    def work(number):
        box.files.write(f"{number}.txt", f"file {number} ")
        result = box.run(f"cat {number}.txt -; exit {number}", stdin=f"input {number}")
        return result.exit_code, result.text

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(work, range(120))) == [(n, f"file {n} input {n}") for n in range(120)]


@pytest.mark.parametrize(
    ("command", "options", "error"),
    [
        ([], {}, ValueError),
        ([""], {}, ValueError),
        (None, {}, TypeError),
        (b"true", {}, TypeError),
        (["echo", 1], {}, TypeError),
        (["echo", "a\0b"], {}, ValueError),
        (["echo", "\ud800"], {}, ValueError),
        ("echo \0", {}, ValueError),
        (["echo", "x" * (3 << 20)], {}, ValueError),
        ("true", {"timeout": 0}, ValueError),
        ("true", {"timeout": -1}, ValueError),
        ("true", {"timeout": float("nan")}, ValueError),
        ("true", {"timeout": "5"}, TypeError),
        ("true", {"stdin": 5}, TypeError),
        ("true", {"env": {"A": 1}}, TypeError),
        ("true", {"env": {"A=B": "c"}}, ValueError),
        ("true", {"env": {"": "c"}}, ValueError),
        ("true", {"cwd": "a\0"}, ValueError),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_argument_raises_and_the_sandbox_still_works(box, command, options, error):
    with pytest.raises(error):
        box.run(command, **options)
    assert box.run("true").exit_code == 0
