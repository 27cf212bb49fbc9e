"""A task's socket: who may use it, what crosses it, and clients and supervisors of other versions."""

import contextlib
import json
import os
import socket
import threading
from pathlib import Path

import pytest
from support import eventually, on_the_hosts_kernel, record
from support.machines import behind
from support.processes import finish, python

from immure import Conflict, Denied, HostUnsupported, ImmureError, Policy, Sandbox, SandboxGone
from immure.record.tasks import is_running
from immure.record.writer import Record
from immure.runtime import supervisor
from immure.runtime.features.registry import start_task
from immure.runtime.supervisor import Supervisor

NOBODY = 65534
#: All that the first release's `immure stop` sends.
RELEASED_STOP = {"op": "stop", "quarantine": False, "by": None}


@pytest.fixture
def task():
    with contextlib.closing(start_task(Policy())) as task:
        yield task


def socket_of(task):
    return Path(os.environ["IMMURE_HOME"], "running", task)


def caller(path, request, first=""):
    """A command that sends a request to a socket, and prints the reply, or the error that kept it out."""
    return python(f"""
        import errno, os, socket
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
            try:
                address = "/proc/self/fd/%d" % os.open({str(path)!r}, os.O_PATH)
                {first}
                channel.connect(address)
            except OSError as error:
                print(errno.errorcode[error.errno])
            else:
                channel.send({json.dumps(request).encode()!r})
                print(channel.recv(4096).decode())
    """)


def stop_from_outside(task):
    assert finish(*caller(socket_of(task), RELEASED_STOP)).stdout == "{}\n"
    eventually(lambda: not is_running(task))


def test_the_first_releases_stop_is_obeyed(task):
    stop_from_outside(task.record.task)
    assert [each["outcome"] for each in record() if each["operation"] == "task.stop"] == ["stopped"]


def test_a_supervisor_of_the_first_release_is_stopped_and_is_named_for_what_it_lacks():
    """It reads one message, looks its `op` up, and hangs up if there is no such handler."""
    old = Record("old")
    socket_of(old.task).parent.mkdir()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.chdir(socket_of(old.task).parent):
        listener.bind(old.task)
    listener.listen()
    requests = []

    def serve():
        with listener, contextlib.closing(old):
            while not requests or requests[-1]["op"] != "stop":
                with listener.accept()[0] as channel:
                    requests.append(json.loads(channel.recv(65536)))
                    if requests[-1]["op"] == "stop":
                        channel.send(b"{}")

    threading.Thread(target=serve, daemon=True).start()
    with pytest.raises(ImmureError, match="is run by an older immure"):
        Supervisor(old.task).open("exec")
    Supervisor(old.task).stop(quarantine=False)
    assert (requests[0]["op"], requests[1].items() >= RELEASED_STOP.items()) == ("hello", True)


def test_a_supervisor_that_dies_during_the_greeting_is_gone_and_not_old(monkeypatch):
    """Its lock outlasts its sockets: here, until the client has seen it held."""
    dying = Record("dying")
    socket_of(dying.task).parent.mkdir()
    is_running, has_hung_up = supervisor.is_running, threading.Event()

    def running_once_more(task):
        answer = is_running(task)
        if answer and has_hung_up.is_set():
            dying.close()
        return answer

    def hang_up():
        with listener.accept()[0] as channel:
            channel.recv(65536)
            has_hung_up.set()

    monkeypatch.setattr(supervisor, "is_running", running_once_more)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with contextlib.chdir(socket_of(dying.task).parent):
            listener.bind(dying.task)
        listener.listen()
        threading.Thread(target=hang_up, daemon=True).start()
        with pytest.raises(SandboxGone):
            Supervisor(dying.task).open("exec")


@pytest.mark.parametrize("request_", [{"op": "hello", "protocol": supervisor.PROTOCOL + 1}, {"op": "mark"}])
def test_a_client_of_another_version_is_refused_before_its_call(task, request_):
    marks = []
    task.listen("mark", lambda *_: marks.append(1) or {})
    assert "with `immure stop` and start it again" in finish(*caller(socket_of(task.record.task), request_)).stdout
    assert not marks
    with Supervisor(task.record.task).open("mark") as connection:
        assert (connection.receive(), marks) == (({}, []), [1])


def test_another_user_is_refused_by_the_sockets_mode_and_again_by_the_supervisor(task, monkeypatch):
    path = socket_of(task.record.task)
    assert path.stat().st_mode & 0o777 == 0o600
    with monkeypatch.context() as patch:
        if os.geteuid() == 0:
            other = caller(path, RELEASED_STOP, first=f"os.setuid({NOBODY})")
            assert finish(*other).stdout == "EACCES\n"
            path.chmod(0o666)
        else:  # Only root can be somebody else, so the supervisor is made to take itself for another user.
            other = caller(path, RELEASED_STOP)
            patch.setattr(os, "geteuid", lambda: NOBODY)
        assert "belongs to another user" in finish(*other).stdout
    assert task.is_running
    stop_from_outside(task.record.task)


@on_the_hosts_kernel
def test_a_workload_cannot_reach_the_socket_though_the_folder_around_it_is_granted(wall, tmp_path, monkeypatch):
    monkeypatch.setenv("IMMURE_HOME", str(tmp_path / "state"))
    (beside := tmp_path / "beside").mkdir()
    files = {"write": [str(tmp_path)]}
    if wall == "process":
        with pytest.raises(HostUnsupported, match="cannot hide"):
            Sandbox(behind(wall) | {"files": files})
        files = {"read": [str(tmp_path)], "write": [str(beside)]}
    with Sandbox(behind(wall) | {"files": files}) as box:
        (path,) = socket_of("").iterdir()
        assert box.run(caller(path, RELEASED_STOP)).text in ("ENOENT\n", "EACCES\n")
        assert box.run(["touch", beside / "file"]).exit_code == 0
        stop_from_outside(path.name)


@on_the_hosts_kernel
def test_a_workload_that_is_granted_a_supervisors_socket_is_refused_by_that_supervisor(wall, task, tmp_path):
    os.link(socket_of(task.record.task), link := tmp_path / "socket")
    with Sandbox(behind(wall) | {"files": {"write": [str(link)]}}) as box:
        for request in (RELEASED_STOP, {"op": "hello", "protocol": supervisor.PROTOCOL}):
            assert "cannot be controlled from inside a sandbox" in box.run(caller(link, request)).text
    assert task.is_running
    stop_from_outside(task.record.task)


@pytest.mark.parametrize(
    "error",
    [
        Denied("it is forbidden", resource="ls", rule="rules.x", fix="ask"),
        Conflict("changed", paths=("a", "b")),
        SandboxGone("gone"),
        FileNotFoundError(2, "No such file or directory", "a\udcff"),
        ValueError("bad"),
    ],
)
def test_an_error_crosses_the_socket_as_itself(task, error):
    def fail(*_):
        raise error

    task.listen("fail", fail)
    with Supervisor(task.record.task).open("fail") as connection, pytest.raises(type(error)) as raised:
        connection.receive()
    assert (type(raised.value), str(raised.value), vars(raised.value)) == (type(error), str(error), vars(error))


def test_a_client_is_attached_until_it_leaves_and_its_descriptors_cross(task):
    def echo(caller, request):
        while True:
            message, (descriptor,) = caller.connection.receive()
            caller.connection.send(message, [descriptor])
            os.close(descriptor)

    task.listen("echo", echo)
    before, long = task.idle_since, {"text": "x" * 1_000_000}
    with Supervisor(task.record.task).open("echo") as connection, open(__file__) as file:
        connection.send(long, [file.fileno()])
        message, (descriptor,) = connection.receive()
        with open(descriptor) as copy:
            assert (message, os.path.sameopenfile(file.fileno(), copy.fileno()), task.idle_since) == (long, True, None)
    assert eventually(lambda: task.idle_since) > before
