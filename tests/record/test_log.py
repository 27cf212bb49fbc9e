import os
import resource
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import eventually, record

from immure import HostUnsupported, ImmureError, PolicyError, Sandbox, Task, state
from immure.record import reader
from immure.record.tasks import log_path
from immure.record.writer import Record


def steps():
    return [(each["operation"], each["resource"]) for each in record() if not each["operation"].startswith("notice.")]


def test_every_start_limit_and_ending_is_a_line():
    before = datetime.now(UTC)
    with Sandbox({"agent": "bot", "limits": {"output": "1K"}}) as box:
        box.files.write("file", b"")
        box.run("seq 9999")
        box.run(["sleep", "600"], timeout=0.05)
        box.spawn("cat")
    assert steps() == [
        ("task.start", "policy"),
        ("sandbox.start", "container"),
        ("files.write", "file"),
        ("command.start", "seq 9999"),
        ("limit", "output"),
        ("command.end", "seq 9999"),
        ("command.start", "sleep 600"),
        ("limit", "time"),
        ("command.end", "sleep 600"),
        ("command.start", "cat"),
        ("command.end", "cat"),
        ("sandbox.end", "container"),
        ("task.end", box.task.id),
    ]
    entries = record()
    assert entries[0]["format"] == 2
    assert [(each["seq"], each["task"], each["agent"]) for each in entries] == [
        (number, box.task.id, "bot") for number in range(len(entries))
    ]
    assert all(before <= datetime.fromisoformat(each["time"]) <= datetime.now(UTC) for each in entries)
    assert all(each["rule"] and each["reason"] for each in entries if "decision" in each)
    ends = [
        (each["command"], each["exit_code"], each["ended"]) for each in entries if each["operation"] == "command.end"
    ]
    assert ends == [(1, 0, "exited"), (2, 124, "time"), (3, 137, "stopped")]


def test_the_tasks_time_limit_is_recorded_once_even_when_it_is_idle():
    with Sandbox({"limits": {"time": "2s"}}):
        eventually(lambda: ("limit", "time") in steps())
    assert steps().count(("limit", "time")) == 1
    assert record()[-1]["ended"] == "time"


def test_a_sandbox_that_cannot_start_is_recorded(tmp_path):
    with pytest.raises(PolicyError):
        Sandbox({"files": {"read": [tmp_path / "absent"]}})
    assert [operation for operation, _ in steps()] == ["task.start", "sandbox.failed", "task.end"]


def test_no_variables_value_and_no_content_is_recorded(monkeypatch):
    monkeypatch.setenv("PASSED", "dummy-secret")
    with Sandbox({"env": {"pass": ["PASSED"], "set": {"SET": "dummy-secret"}}}) as box:
        box.files.write("file", "dummy-secret")
        result = box.run("cat - file; echo $PASSED $SET $OWN", stdin="dummy-secret", env={"OWN": "dummy-secret"})
    assert result.text.count("dummy-secret") == 5
    assert "dummy-secret" not in str(record())


def test_lines_from_threads_are_whole_and_in_order():
    log = Record("agent")
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: log.append("test", f"{n}\n\u2028\udcff" * 50), range(400)))
    log.close()
    assert [each["seq"] for each in record()] == sorted(numbers) == list(range(400))


@pytest.mark.parametrize("details", [{"seq": 9}, {"task": "other"}, {"amount": float("nan")}, {"thing": object()}])
def test_details_that_would_spoil_a_line_are_refused(details):
    log = Record("agent")
    with pytest.raises(ImmureError, match="cannot record"):
        log.append("bad", "thing", **details)
    log.append("good", "thing")
    log.close()
    assert [(each["seq"], each["operation"]) for each in record()] == [(0, "good")]


def test_a_line_that_does_not_fit_leaves_no_trace():
    log, usual = Record("agent"), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.append("first", "thing")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(ImmureError, match="cannot write the record"):
            log.append("long", "x" * 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    log.append("second", "thing")
    log.close()
    assert [(each["seq"], each["operation"]) for each in record()] == [(0, "first"), (1, "second")]


def test_a_killed_supervisors_task_is_crashed_even_while_its_forked_child_lives():
    source = "import immure, os\ntask = immure.Task()\nif not os.fork(): print(task.id, flush=True)\nos.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        task = process.stdout.readline().decode().strip()
        assert reader.summarise(task).state == "running"
        process.kill()
        process.wait()
        assert reader.summarise(task).state == "crashed"


def ended_log():
    with Task() as task:
        return task.id, Path(log_path(task.id))


def test_half_a_last_line_is_left_out():
    task, path = ended_log()
    assert reader.summarise(task).state == "ended"
    path.write_bytes(path.read_bytes()[:-10])
    assert [each["operation"] for each in reader.entries(task)] == ["task.start"]
    assert reader.summarise(task).state == "crashed"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [(b'"format":2', b'"format":3', "unknown record format 3"), (b'"seq":1', b'"seq":"', "line 2 is not a record")],
)
def test_a_damaged_or_newer_log_is_unreadable(old, new, said):
    task, path = ended_log()
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ImmureError, match=said):
        list(reader.entries(task))
    assert reader.summarise(task).state == "unreadable"


def test_the_state_folder_is_immure_home_or_else_the_xdg_one(monkeypatch, home):
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    assert state.folder() == os.environ["IMMURE_HOME"]
    monkeypatch.delenv("IMMURE_HOME")
    assert state.folder() == "/xdg/immure"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert state.folder() == f"{home}/.local/state/immure"


def test_state_is_for_its_owner_alone():
    os.chmod(state.folder(), 0o755)
    _, path = ended_log()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:3])] == [0o600, 0o700, 0o700, 0o700]


def test_a_shared_folder_is_refused_as_the_state_folder_and_left_as_it_was():
    os.chmod(state.folder(), 0o1777)
    with pytest.raises(HostUnsupported, match="shared folder"):
        Task()
    assert stat.S_IMODE(os.stat(state.folder()).st_mode) == 0o1777
