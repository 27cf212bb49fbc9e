"""Behind the process wall, init acts for the workload. It must lend none of its own rights, and never be held up."""

import os
import subprocess

import pytest
from support.processes import inside, python, unconfined

from immure import Sandbox
from immure.inside.core import linux
from immure.inside.process import reads, terminals, view

pytestmark = [pytest.mark.suite("system"), pytest.mark.usefixtures("no_user_namespaces")]


def test_a_socket_is_made_in_the_callers_open_folder_and_never_in_one_of_inits(project):
    action = """
        folder = os.open('/tmp', os.O_RDONLY)
        for number in range(10, 60):
            socket.socket(socket.AF_UNIX).bind(f'/proc/self/fd/{os.dup2(folder, number)}/{number}')
        assert len(os.listdir('/tmp')) == 50
    """
    with Sandbox({"isolation": "process", "workspace": {"path": project}}) as box:
        outcome = inside(box, action)
        assert inside(box, "socket.socket(socket.AF_UNIX).bind('named')") == "ok"
    assert (outcome, [each.name for each in project.iterdir() if each.is_socket()]) == ("ok", ["named"])


def test_a_socket_gets_no_name_outside_the_writable_folders(tmp_path):
    binding = "socket.socket(socket.AF_UNIX).bind('{}')".format
    with Sandbox({"isolation": "process", "files": {"read": [tmp_path]}}) as box:
        assert inside(box, binding(tmp_path / "socket")) == "EACCES"
        assert inside(box, binding("./")) == "EADDRINUSE"
    assert unconfined(binding(tmp_path / "socket")) == "ok"


def test_commands_start_while_others_keep_entering_tmp():
    program = """
        import os, threading, time
        def enter():
            while not os.path.exists('/tmp/stop') and time.monotonic() < end:
                for _ in range(20):
                    os.chdir('/tmp')
        end, threads = time.monotonic() + 20, [threading.Thread(target=enter) for _ in range(16)]
        [each.start() for each in threads], open('/tmp/busy', 'w'), [each.join() for each in threads]
        print(os.path.exists('/tmp/stop'))
    """
    with Sandbox({"isolation": "process"}) as box:
        job = box.spawn(python(program))
        box.run("until test -e /tmp/busy; do sleep 0.02; done; touch /tmp/stop", timeout=120)
        assert job.wait().text == "True\n"


@pytest.mark.parametrize(("mebibytes", "is_ended"), [(1, False), (32, True)])
def test_the_disk_limit_holds_while_a_repeated_call_waits(project, mebibytes, is_ended):
    program = f"""
        import os, threading, time
        os.mkfifo('/tmp/pipe'); os.symlink(f'/proc/self/fd/{{os.open("/tmp/pipe", os.O_PATH)}}', '/tmp/link')
        file = open('big', 'wb', buffering=0)
        threading.Thread(target=open, args=('/tmp/link',), daemon=True).start(); time.sleep(0.2)
        file.write(bytes({mebibytes} << 20)); time.sleep({20 if is_ended else 0}); file.truncate(0)
        print('finished', flush=True); os._exit(0)
    """
    with Sandbox({"isolation": "process", "workspace": {"path": project}, "limits": {"disk": "8M"}}) as box:
        result = box.run(python(program), timeout=120)
    assert ("disk" in result.limits_hit, result.text) == ((True, "") if is_ended else (False, "finished\n"))


def test_no_lease_can_be_taken_since_init_would_wait_for_it(tmp_path):
    leasing = "fcntl.fcntl(os.open('{}/file', os.O_WRONLY | os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_WRLCK)".format
    with Sandbox({"isolation": "process"}) as box:
        assert (inside(box, leasing("/tmp")), unconfined(leasing(tmp_path))) == ("EINVAL", "ok")


def test_a_terminal_counts_for_as_long_as_either_end_is_open():
    action = "for _ in range({}):\n    ends = os.openpty(); [os.close(each) for each in ends[:{}]]".format
    with Sandbox({"isolation": "process"}) as box:
        outcomes = [inside(box, action(terminals.MAX_TERMINALS + 64, closed)) for closed in (2, 1, 2)]
    assert outcomes == ["ok", "ENOSPC", "ok"]


def test_a_caller_that_has_just_ended_fails_only_its_own_call():
    with subprocess.Popen(["true"]) as ended:
        pass
    assert reads.terminal_of(os.getpid()) >= 0
    with pytest.raises(ProcessLookupError):
        reads.terminal_of(ended.pid)


def test_a_project_is_a_folder_when_it_is_named_from_the_one_above(home):
    (project := home / "code/app").mkdir(parents=True)
    (project / "file").write_text("text")
    with Sandbox({"isolation": "process", "workspace": {"path": project}}) as box:
        result = box.run("cd ..; stat -c %F app; tar -c app | tar -t", timeout=120)
    assert result.text.split() == ["directory", "app/", "app/file"], result.stderr


@pytest.mark.parametrize("is_granted", [True, False])
def test_links_are_followed_in_a_project_that_lies_in_a_system_folder(tmp_path, monkeypatch, is_granted):
    """A project in a container image is often /usr/src/app."""
    monkeypatch.setattr(view, "_SYSTEM", (f"{tmp_path}/",))
    (tmp_path / "link").symlink_to("/tmp")
    plan = {"replaced": {}, "kept": [], "process_list": "/private/processes", "writable": []}
    seen = view.View(plan | {"brokered": [f"{tmp_path}/app"] if is_granted else []})
    assert seen.is_plain(os.getpid(), linux.AT_FDCWD, f"{tmp_path}/link/file", follows=True) != is_granted
