"""What a sandbox must not do to the program that holds it."""

import subprocess
import sys
import threading

import pytest
from support import eventually, record

from immure import Sandbox, SandboxGone, Task

AGENT = """
import sys
from immure import Sandbox
with Sandbox({"workspace": {"path": "."}}) as box:
    for name in ("logging", "mine"):
        box.files.write(f"{name}.py", f"open('ran-{name}', 'w').close()")
    box.run("touch .envrc")  # The warning about this is what makes immure import logging.
import mine
"""


def test_immure_imports_nothing_that_a_workload_planted_beside_the_callers_script(project):
    (project / "agent.py").write_text(AGENT)
    done = subprocess.run([sys.executable, "agent.py"], capture_output=True, text=True, check=True)
    assert ".envrc is run or trusted" in done.stderr
    assert not (project / "ran-logging").exists()
    assert (project / "ran-mine").exists()


def test_an_overlong_program_name_fails_only_its_command():
    with Sandbox() as box:
        assert box.run(["x" * 70_000]).exit_code in (126, 127)
        assert box.run(["true"]).exit_code == 0


def test_a_command_does_not_start_elsewhere_when_its_folder_is_closed():
    with Sandbox() as box:
        box.run("chmod 0 /workspace")
        result = box.run(["pwd"])
        assert (result.exit_code, result.stdout) == (126, b"")
        assert box.run("chmod 755 /workspace", cwd="/").exit_code == 0
        assert box.run(["pwd"]).text == "/workspace\n"


def test_closing_a_task_during_a_start_leaves_a_whole_record():
    task, begun = Task(), threading.Event()

    def start_until_refused():
        with pytest.raises(SandboxGone):
            for _ in range(50):
                task.sandbox()
                begun.set()

    starter = threading.Thread(target=start_until_refused)
    starter.start()
    eventually(begun.is_set)
    task.close()
    starter.join()
    operations = [entry["operation"] for entry in record(task.id)]
    assert operations.count("sandbox.start") == operations.count("sandbox.end")
    assert operations[-1] == "task.end"
    assert not [notice for notice in task.notices if notice.kind == "record"]
