"""What the process wall does in place of namespaces. Every test runs where no user namespace can be made."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, eventually, git, immure, need, record
from support.island import on_an_island
from support.processes import IMMURE_WITHOUT_CGROUPS, Sleeper, finish, inside, is_running, keepers, python, unconfined
from support.servers import Http, Tcp, free_port

from immure import HostUnsupported, PolicyError, Sandbox, SandboxGone, Task
from immure.inside.core import descendants
from immure.runtime import delegation
from immure.walls import landlock, process

PROCESS = {"isolation": "process"}
RUN = ("run", "--isolation", "process")


@pytest.fixture(autouse=True)
def _here(no_user_namespaces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sandbox():
    boxes = []
    yield lambda **sections: boxes.append(Sandbox(PROCESS | sections)) or boxes[-1]
    for box in boxes:
        box.close()


@pytest.fixture(params=[2, 99], ids=["old Landlock", "this Landlock"])
def either_landlock(request, monkeypatch):
    """ABI 2, as in Debian 12, knows nothing of truncation, ioctls, signals or sockets."""
    abi = min(landlock.abi(), request.param)
    monkeypatch.setattr(landlock, "abi", lambda: abi)


@pytest.fixture
def sleeper():
    yield (sleeper := Sleeper())
    sleeper.kill()


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "90"], start_new_session=True) as started:
        yield started.pid
        started.kill()


def test_only_this_wall_starts_here_and_it_is_never_chosen_silently():
    with pytest.raises(HostUnsupported) as caught:
        Sandbox()
    assert "--isolation process" in caught.value.fix
    assert [immure(*words, "--", "true").returncode for words in (["run"], RUN)] == [125, 0]
    assert record()[0]["layers"]["namespaces"] == []
    assert any(entry["operation"] == "notice.weaker" and entry["resource"] == "the process wall" for entry in record())


@pytest.mark.parametrize(
    "action",
    [
        "os.chmod(path, 0o600)",
        "os.chmod('link', 0o600)",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
        "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o600)",
        "os.chmod('file', 0o600, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
        "os.chown(path, -1, os.getgid())",
        "os.utime(path, (0, 0))",
        "os.truncate(path, 1)",
    ],
)
def test_modes_owners_times_and_lengths_change_only_in_a_writable_grant(sandbox, either_landlock, tmp_path, action):
    (file := tmp_path / "file").write_text("dummy")
    before, action = file.stat(), f"path = '{file}'\nos.symlink(path, 'link')\n{action}"
    for files in ({}, {"read": [tmp_path]}):
        assert inside(sandbox(files=files), action) in ("EPERM", "EACCES")
    assert file.stat().st_ctime_ns == before.st_ctime_ns
    assert inside(sandbox(files={"write": [tmp_path]}), action) == "ok"


def test_opening_a_file_for_reading_does_not_empty_it(sandbox, either_landlock, tmp_path):
    (file := tmp_path / "file").write_text("dummy")
    action = f"os.open('{file}', os.O_RDONLY | os.O_TRUNC)"
    assert (inside(sandbox(files={"read": [tmp_path]}), action), file.read_text()) == ("EACCES", "dummy")
    assert (unconfined(action), file.read_text()) == ("ok", "")


def test_a_terminal_of_the_hosts_cannot_be_opened_even_for_ioctls_alone(sandbox, either_landlock):
    master, slave = os.openpty()
    with open(master), open(slave):
        action = f"termios.tcsetwinsize(os.open('{os.ttyname(slave)}', os.O_ACCMODE | os.O_NOCTTY), (7, 7))"
        assert (inside(sandbox(), action), os.get_terminal_size(slave).lines) == ("EACCES", 0)
        assert (unconfined(action), os.get_terminal_size(slave).lines) == ("ok", 7)


def test_a_file_that_is_not_granted_shows_its_size_but_not_its_contents(sandbox, tmp_path):
    (file := tmp_path / "file").write_text("dummy")
    box = sandbox()
    assert box.run(["stat", "-c", "%s", file]).text == "5\n"
    assert inside(box, f"open('{file}')") == inside(box, f"os.listdir('{tmp_path}')") == "EACCES"
    assert inside(box, f"libc('inotify_add_watch', ctypes.CDLL(None).inotify_init(), b'{tmp_path}', 0x100)") == "ok"


@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)", "EPROTONOSUPPORT"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)", "EAFNOSUPPORT"),
        ("socket.socket().setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, bytes([1] * 4))", "ENOPROTOOPT"),
        ("socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'lo')", "ENOPROTOOPT"),
        ("os.listdir('/dev/pts')", "EACCES"),
        ("os.listxattr('.')", "ENOTSUP"),
    ],
)
def test_what_would_be_shared_with_the_host_is_missing(sandbox, action, error):
    assert (unconfined(action), inside(sandbox(), action)) == ("ok", error)


def test_a_socket_gives_no_handle_on_the_process_at_its_other_end(sandbox):
    action = "socket.socketpair()[0].getsockopt(socket.SOL_SOCKET, 77)"  # SO_PEERPIDFD, from Linux 6.5.
    has_it = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 5)
    assert (unconfined(action), inside(sandbox(), action)) == ("ok" if has_it else "ENOPROTOOPT", "ENOPROTOOPT")


@pytest.mark.slow
@on_an_island
def test_a_host_server_on_every_address_is_unreachable(sandbox):
    with Tcp(address="0.0.0.0") as server:
        box, port = sandbox(), server.port
        own = "socket.create_server(('127.0.0.1', 0)).getsockname()[0]"
        for host in ("'127.0.0.1'", "'0.0.0.0'", "'127.9.9.9'", "'::ffff:127.0.0.1'", own):
            assert inside(box, f"socket.create_connection(({host}, {port}))") == "ECONNREFUSED"
        assert inside(box, f"socket.create_server(('', {port}))") == "EADDRINUSE"
        assert inside(box, f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))") == "ENOTSUP"
        assert server.connections == 0
        assert unconfined(f"socket.create_connection(('127.9.9.9', {port}))") == "ok"


def test_a_host_socket_in_a_writable_folder_is_unreachable_under_any_name(sandbox, either_landlock, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("host")
        listener.listen()
        box, connect = sandbox(workspace={"path": tmp_path}), "socket.socket(socket.AF_UNIX).connect('{}')".format
        own = "server = socket.socket(socket.AF_UNIX); server.bind('{}'); server.listen()\n".format
        assert inside(box, connect("host")) == "EACCES"
        assert inside(box, own("own") + connect("own")) == "ok"
        assert inside(box, own("moved") + "os.replace('host', 'moved')\n" + connect("moved")) == "EACCES"
        assert unconfined(connect("moved")) == "ok"


@pytest.mark.parametrize("rounds", [5000, pytest.param(300_000, marks=pytest.mark.slow)])
def test_calls_with_senseless_arguments_are_answered_and_reach_nothing(sandbox, tmp_path, rounds):
    (file := tmp_path / "file").write_text("dummy")
    # A granted folder, because closing a private one while its size is being counted ends the sandbox.
    (work := tmp_path / "work").mkdir()
    box, before = sandbox(files={"write": [str(work)]}), file.stat()
    (work / "babble.py").write_text((Path(__file__).parents[1] / "support/babble.py").read_text())
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener, Tcp() as server:
        listener.bind("host")
        listener.listen()
        arguments = (rounds, file, tmp_path / "host", server.port)
        result = box.run([PYTHON, "-I", "babble.py", *map(str, arguments)], cwd=str(work), timeout=600)
        assert result.exit_code == 0, result
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert server.connections == 0
    outcomes = json.loads(result.text)
    assert all(outcomes[name]["ok"] for name in ("chmod", "fchownat", "utimensat", "truncate", "bind", "listen"))
    assert outcomes["chmod"]["EPERM"] and not any("ENOSYS" in each for each in outcomes.values())
    assert file.stat().st_ctime_ns == before.st_ctime_ns


def test_abstract_names_are_the_sandboxs_own(sandbox, either_landlock):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        box, name = sandbox(), listener.getsockname()
        connect = f"socket.socket(socket.AF_UNIX).connect({name})"
        assert (unconfined(connect), inside(box, connect)) == ("ok", "ECONNREFUSED")
        assert inside(box, f"own = socket.socket(socket.AF_UNIX); own.bind({name}); own.listen(); {connect}") == "ok"


def test_a_server_is_reached_from_its_own_sandbox_and_where_it_is_published(sandbox):
    port, outer = free_port(), free_port()
    box = sandbox(publish=[{"port": port, "host_port": outer}])
    box.files.write("page", b"served")
    box.spawn([PYTHON, "-m", "http.server", str(port)])
    fetch = ["curl", "-s", f"localhost:{port}/page"]
    eventually(lambda: box.run(fetch).text == "served")
    assert (sandbox().run(fetch).text, finish(*fetch).stdout) == ("", "")
    assert finish(need("curl"), "-s", f"127.0.0.1:{outer}/page").stdout == "served"


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(pid, 0)",
        "libc('tgkill', pid, pid, 0)",
        "libc('sigqueue', pid, 0, None)",
        "os.pidfd_open(pid)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
        "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    ],
)
def test_a_call_that_names_a_process_reaches_only_the_workloads(sandbox, either_landlock, bystander, sleeper, action):
    def state():
        return os.getpriority(os.PRIO_PROCESS, bystander), resource.prlimit(bystander, resource.RLIMIT_NOFILE)

    box, before = sandbox(), state()
    box.run(sleeper.daemon)
    assert (inside(box, f"pid = {bystander}; {action}"), state()) == ("ESRCH", before)
    assert inside(box, f"pid = os.getppid(); {action}") == "ESRCH"
    assert inside(box, f"pid = {sleeper.started()}; {action}") == "ok"


def in_a_pid_namespace(script, *options):
    """There a signal to a group or to everybody can reach only what the script has started."""
    unshare = [need("unshare"), *["--map-root-user"] * (os.geteuid() != 0), "--pid", "--fork", "--kill-child"]
    return finish(*unshare, *options, "sh", "-c", f"test $$ = 1 || exit\n{script}", "sh", *IMMURE)


@pytest.mark.parametrize("abi", [2, 99])
def test_a_signal_to_everybody_or_to_a_group_stays_inside(abi):
    older = f"from immure.walls import landlock; abi = min(landlock.abi(), {abi}); landlock.abi = lambda: abi"
    Path("older.py").write_text(f"{older}\nimport runpy; runpy.run_module('immure', run_name='__main__')")
    workload = "setsid sleep 60 & kill -s KILL -- -$1; kill -s KILL -- -1; wait $!; echo own $?"
    script = f"""
        setsid sleep 60 &
        {sys.executable} older.py {" ".join(RUN)} --workspace empty -- sh -c '{workload}' sh $!
        kill -s TERM -- -$!; wait $!; echo bystander $?
    """
    assert in_a_pid_namespace(script, "--mount-proc").stdout == "own 137\nbystander 143\n"


def test_a_command_in_a_workspace_signals_anothers_job_and_neither_init_nor_a_stranger(sandbox, project, bystander):
    box = sandbox(workspace={"path": project})
    job = box.spawn(["sleep", "90"])
    assert [inside(box, f"os.kill({pid}, 0)") for pid in ("os.getppid()", bystander)] == ["ESRCH", "ESRCH"]
    assert inside(box, "os.open(f'/proc/{os.getppid()}', os.O_RDONLY)") == "EACCES"  # It would serve as a pidfd.
    assert inside(box, f"os.kill({job.pid}, {signal.SIGTERM:d})") == "ok"
    assert job.wait(60).exit_code == 128 + signal.SIGTERM


def test_it_refuses_the_proc_of_another_pid_namespace():
    script = f'"$@" {" ".join(RUN)} --workspace empty -- echo ran'
    assert in_a_pid_namespace(script, "--mount-proc").stdout == "ran\n"
    done = in_a_pid_namespace(script)
    assert (done.returncode, done.stdout) == (125, "") and "another PID namespace" in done.stderr


def test_an_id_that_has_passed_to_a_stranger_is_not_signalled(bystander):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated:
        descendants.send_signal(bystander, signal.SIGKILL, unrelated.pid)
    descendants.send_signal(bystander, signal.SIGTERM, os.getpid())
    assert os.waitid(os.P_PID, bystander, os.WEXITED | os.WNOWAIT).si_status == signal.SIGTERM


def test_the_children_of_a_stranger_with_inits_id_are_not_taken_for_the_workload(bystander):
    workload = process._Descendants()
    workload._pid, workload._birth = os.getpid(), [b"0"]
    assert workload.pids() == []
    workload._birth = descendants.stat_fields(os.getpid())[19:20]
    assert str(bystander) in workload.pids()


@pytest.mark.parametrize("name", ["environ", "cmdline", "status", "mem", "root/etc/passwd"])
def test_another_process_is_closed_to_commands_and_to_the_file_api(sandbox, either_landlock, bystander, name):
    box, path = sandbox(), f"/proc/{bystander}/{name}"
    assert (unconfined(f"open('{path}')"), inside(box, f"open('{path}')")) == ("ok", "EACCES")
    with pytest.raises(PermissionError):
        box.files.read(path)


def test_the_hosts_lists_of_mounts_and_sockets_show_through(sandbox):
    assert inside(sandbox(), "open('/proc/self/mountinfo'); open('/proc/self/net/tcp')") == "ok"


def test_a_command_on_a_terminal_is_confined_and_holds_only_its_streams(tmp_path, bystander):
    (file := tmp_path / "file").touch()
    script = f"test -t 2 && ls /proc/$$/fd; exec 2>/dev/null; kill -0 {bystander} || chmod 600 {file} || echo stopped"
    master, slave = os.openpty()
    with open(master), open(slave):
        command = [need("setsid"), "--ctty", "--wait", *IMMURE, *RUN, "--workspace", "empty", "--", "sh", "-c", script]
        assert subprocess.check_output(command, stdin=slave, stderr=slave, timeout=60) == b"0\n1\n2\nstopped\n"


def test_the_process_limit_holds_without_a_cgroup_while_init_is_held_up(sandbox, sleeper, monkeypatch):
    monkeypatch.setattr("immure.walls.limits.cgroups.SupervisorCgroups.place", lambda *_: None)
    script = f"{sleeper.command} & read go; for n in 1 2 3 4 5; do sleep 20 & done; wait"
    job = sandbox(limits={"processes": 4}).spawn(script)
    init = keepers(pid := sleeper.started(), os.getpid())["init"]
    os.kill(init, signal.SIGSTOP)
    try:
        job.write("go\n")
        eventually(lambda: not is_running(pid))
    finally:
        os.kill(init, signal.SIGCONT)


def test_a_daemon_survives_if_the_launcher_and_init_are_killed_together(sleeper):
    with subprocess.Popen([*IMMURE_WITHOUT_CGROUPS, *RUN, "--", "sh", "-c", f"exec {sleeper.command}"]) as supervisor:
        above = keepers(pid := sleeper.started(), supervisor.pid)
        eventually(lambda: "nanosleep" in Path(f"/proc/{pid}/wchan").read_text())  # Until then it needs init, to load.
        try:
            # Any one of the three kills the workload if it can still run when another dies.
            for each in above.values():
                os.kill(each, signal.SIGSTOP)
            eventually(lambda: {state for each in above.values() for state in states_of_threads(each)} == {b"T"})
            for role in ("init", "launcher"):
                os.kill(above[role], signal.SIGKILL)
            eventually(lambda: not is_running(above["init"]) and not is_running(above["launcher"]))
            assert is_running(pid)
        finally:
            sleeper.kill()
            supervisor.send_signal(signal.SIGCONT)


def states_of_threads(pid):
    return [each for name in os.listdir(f"/proc/{pid}/task") for each in descendants.stat_fields(name)[:1]]


@pytest.mark.parametrize(
    ("sections", "refusal"),
    [
        ({"workspace": {"path": ".", "mode": "review"}}, "hold changes for review"),
        ({"python": {"preload": ["json"]}}, "preload modules"),
        ({"files": {"write": ["."], "hide": ["folder"]}}, "hide .* which is writable"),
        ({"files": {"write": ["."], "hide": ["not-yet"]}}, "hide .* which is writable"),
        ({"files": {"read": ["."], "hide": ["folder"]}}, "hide the names"),
        ({"files": {"write": ["."]}, "secrets": {"T": {"from": "file:token"}}}, "hide .*token"),
    ],
)
def test_what_it_cannot_enforce_is_refused(sandbox, sections, refusal):
    os.mkdir("folder")
    Path("token").write_text("dummy-token-0123456789")
    network = [{"host": "a.test", "secret": "T"}] * ("secrets" in sections)
    with pytest.raises(HostUnsupported, match=f"the process wall cannot {refusal}"):
        sandbox(network=network, **sections)


def test_the_folder_that_holds_private_folders_cannot_be_writable(sandbox, tmp_path, monkeypatch):
    sandbox(files={"write": [tmp_path]})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(HostUnsupported, match="private folders apart"):
        sandbox(files={"write": [tmp_path]})
    assert list(tmp_path.glob("immure-*")) == []


def test_git_works_and_a_planted_hook_is_held(project):
    quiet = immure(*RUN, "--", "sh", "-c", "echo more >> README && git commit -qam Second")
    assert (quiet.returncode, git(project, "log", "-1", "--format=%s")) == (0, "Second\n")
    assert "held" not in quiet.stderr.replace("held by a watcher", "")
    done = immure(*RUN, "--", "sh", "-c", "echo : > .git/hooks/pre-commit; touch -d 2001-01-01 .git/hooks/pre-commit")
    assert "changes are held for review: .git/hooks/pre-commit" in done.stderr
    assert not (project / ".git/hooks/pre-commit").exists()


def test_a_held_file_is_described_and_run_as_it_is_read(project):
    hook = ".git/hooks/pre-commit"
    script = f"printf '#!/bin/sh\\necho checked' > {hook}; chmod 751 {hook}; stat -c '%a %s' {hook}; {hook}"
    assert immure(*RUN, "--", "sh", "-ec", script).stdout == "751 22\nchecked\n"
    assert not (project / hook).exists()


def test_with_secrets_in_the_project_files_are_read_as_they_are_without(project, sandbox, tmp_path):
    """init then opens every file itself."""
    (tmp_path / "outside").write_text("private")
    script = f"""cat README /dev/null; echo piped | cat /dev/stdin; head -c 4 /proc/self/status
        grep -c MemTotal /proc/meminfo; mkfifo pipe; (sleep 0.1; echo late > pipe) & cat pipe; rm pipe
        flock $TMPDIR/lock true; flock lock true; rm lock
        cat {tmp_path}/outside /proc/1/status /proc/$PPID/status"""
    plain = sandbox(workspace={"path": project}).run(["sh", "-c", script])
    (project / ".env").write_text("TOKEN=dummy-secret\n")
    masked = sandbox(workspace={"path": project}).run(["sh", "-c", script])
    assert plain.text == "hello\npiped\nName1\nlate\n" == masked.text
    assert plain.stderr.count(b"Permission denied") == masked.stderr.count(b"Permission denied") == 3


def test_it_refuses_a_proc_that_hides_the_workload_from_the_watchers(sandbox, monkeypatch):
    monkeypatch.setattr(descendants, "stat_fields", lambda _: [])
    with pytest.raises(HostUnsupported, match="cannot watch"):
        sandbox()


def test_a_flag_cannot_choose_a_wall_below_the_policys_least(tmp_path):
    for least, status in (("process", 0), ("container", 125)):
        (tmp_path / "policy.toml").write_text(f'min_isolation = "{least}"')
        done = immure(*RUN, "-p", "policy.toml", "--workspace", "empty", "--", "true")
        assert (done.returncode, "min_isolation" in done.stderr) == (status, bool(status))


def test_a_child_has_its_parents_wall_and_goes_no_lower_unless_allowed():
    with Task() as strict, Task({"min_isolation": "process"}) as lenient, Task(PROCESS) as weak:
        with pytest.raises(PolicyError, match="no wall weaker than `container`"):
            strict.delegate(PROCESS)
        assert lenient.delegate({}).policy.isolation == "container"
        for child in (lenient.delegate(PROCESS), weak.delegate({})):
            assert child.sandbox().run("true").exit_code == 0


def test_a_ceiling_forbids_this_wall_unless_it_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(delegation, "CEILING", str(ceiling := tmp_path / "ceiling.toml"))
    ceiling.write_text("")
    with pytest.raises(PolicyError, match="no wall weaker than `container`"):
        Task(PROCESS)
    ceiling.write_text('min_isolation = "process"')
    Task(PROCESS).close()


def test_curl_node_and_python_reach_a_granted_host_with_no_settings(sandbox):
    with Http() as server:
        box, url = sandbox(network=[server.grant("a.test")]), server.url("a.test")
        for command in (
            [need("curl"), "-sS", url],
            [need("node"), "-e", f"fetch('{url}').then(reply => reply.text()).then(console.log)"],
            python(f"import urllib.request; print(urllib.request.urlopen('{url}').read().decode())"),
        ):
            assert box.run(command, timeout=60).text.strip() == "hello"


def test_a_virtual_environment_works(sandbox):
    script = f"{PYTHON} -m venv --without-pip env && env/bin/python -c 'import sys; print(sys.prefix)'"
    assert sandbox().run(script).text.endswith("/env\n")


def test_cells_keep_their_state_and_call_tools():
    with Task({**PROCESS, "tools": {"add": {"operation": "read"}}}) as task, task.sandbox() as box:
        task.tool(lambda number: number + 1, name="add")
        box.run_code("x = 41")
        assert box.run_code("tools.add(x)").value == "42"


def test_files_roll_back_and_fork(sandbox):
    box = sandbox()
    box.run("echo first | tee file ~/file $TMPDIR/file")
    mark, show = box.checkpoint(), "cat file ~/file $TMPDIR/file"
    box.run("echo second | tee file ~/file $TMPDIR/file")
    with box.fork() as twin:
        box.rollback(mark)
        assert (box.run(show).text, twin.run(show).text) == ("first\n" * 3, "second\n" * 3)


def test_a_quarantine_ends_the_workload_and_keeps_only_its_evidence(sandbox, sleeper, bystander):
    box = sandbox()
    private = box.run(f"echo proof > proof; {sleeper.daemon}; printf %s $PWD").text
    sleeper.started()
    assert immure("stop", box.task.id, "--quarantine").returncode == 0
    assert (sleeper.pids(), is_running(bystander), os.path.exists(private)) == ([], True, False)
    evidence = Path(os.environ["IMMURE_HOME"], "tasks", box.task.id, "evidence/sandbox-1")
    assert (evidence / "workspace/proof").read_text() == "proof\n"
    assert [entry["processes"] for entry in record() if entry["operation"] == "evidence"] == [1]
    with pytest.raises(SandboxGone):
        box.run("true")
