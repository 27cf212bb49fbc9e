import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually


def test_a_conversation_goes_both_ways(box):
    process = box.spawn(["cat"])
    stream = process.stream()
    for line in (b"one\n", b"two\n"):
        process.write(line)
        assert next(stream) == line
    assert process.poll() is None
    process.close_stdin()
    assert list(stream) == []
    assert process.wait().stdout == b"one\ntwo\n"
    assert process.poll() == process.wait()


def test_chunks_name_their_stream_even_after_the_end(box):
    process = box.spawn("echo out; echo err >&2")
    process.wait()
    assert {chunk.source: chunk for chunk in process.stream()} == {"stdout": b"out\n", "stderr": b"err\n"}


def test_a_command_that_nobody_reads_is_not_held_up(box):
    box.spawn("head -c 50000000 /dev/zero; touch done")
    eventually(lambda: box.files.exists("done"))


def test_leaving_a_stream_early_lets_the_command_finish(box):
    process = box.spawn("head -c 10000000 /dev/zero")
    for _ in process.stream():
        break
    assert len(process.wait(60).stdout) == 10_000_000


def test_a_write_larger_than_the_pipes_arrives_whole(box):
    data = random.Random(2).randbytes(4 << 20)
    process = box.spawn(["cat"])
    process.write(data)
    process.close_stdin()
    assert process.wait(60).stdout == data


def test_writes_from_threads_do_not_interleave(box):
    process = box.spawn(["uniq", "-c"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(process.write, [f"{letter}\n" * 100_000 for letter in "abcd"]))
    process.close_stdin()
    assert sorted(line.split() for line in process.wait(60).text.splitlines()) == [["100000", each] for each in "abcd"]


def test_writing_after_the_input_is_closed_or_the_command_has_ended_raises(box):
    closed, ended = box.spawn("sleep 600"), box.spawn("true")
    closed.close_stdin()
    ended.wait()
    for process in (closed, ended):
        with pytest.raises(BrokenPipeError):
            process.write(b"late")


def test_a_blocked_write_ends_with_its_command(box):
    process = box.spawn("sleep 600", timeout=0.3)
    with pytest.raises(BrokenPipeError):
        process.write(bytes(4 << 20))
    assert process.wait().ended == "time"


def test_a_signal_can_be_handled(box):
    process = box.spawn("trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 0.05; done")
    next(process.stream())
    process.signal(signal.SIGUSR1)
    result = process.wait(30)
    assert (result.exit_code, result.text) == (7, "ready\ncaught\n")


def test_the_default_signal_is_sigterm(box):
    process = box.spawn(["sleep", "600"])
    process.signal()
    result = process.wait(30)
    assert (result.exit_code, result.ended) == (143, "signal")


def test_a_number_that_is_no_signal_raises(box):
    process = box.spawn(["sleep", "600"])
    with pytest.raises(ValueError, match="999"):
        process.signal(999)


def test_signalling_a_finished_command_changes_nothing(box):
    process = box.spawn("exit 4")
    process.wait()
    process.signal()
    process.kill()
    assert process.wait().exit_code == 4


def test_kill_ends_a_child_that_left_the_session(box):
    process = box.spawn("setsid sleep 600 & echo $!; wait")
    child = int(next(process.stream()))
    process.kill()
    result = process.wait(30)
    assert (result.exit_code, result.ended) == (137, "stopped")
    eventually(lambda: not box.files.exists(f"/proc/{child}"))


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_that_times_out_leaves_the_command_running(box, timeout):
    process = box.spawn("read line; echo $line")
    with pytest.raises(TimeoutError):
        process.wait(timeout)
    process.write("still here\n")
    assert process.wait(30).text == "still here\n"


def test_a_wait_for_nan_seconds_is_refused(box):
    with pytest.raises(ValueError, match="timeout"):
        box.spawn("sleep 600").wait(float("nan"))


def test_a_spawn_times_out_with_nobody_waiting(box):
    assert eventually(box.spawn("sleep 600", timeout=0.1).poll).exit_code == 124


def test_every_waiting_thread_gets_the_result(box):
    process = box.spawn("read line; exit 5")
    with ThreadPoolExecutor(6) as pool:
        waits = [pool.submit(process.wait, 30) for _ in range(6)]
        process.close_stdin()
        assert [each.result().exit_code for each in waits] == [5] * 6


def test_spawning_a_missing_program_gives_127(box):
    assert box.spawn(["no-such-program"]).wait(30).exit_code == 127
