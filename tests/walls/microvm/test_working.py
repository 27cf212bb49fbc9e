"""What works in a container works in a guest."""

import os
import random
import socket
from pathlib import Path

import pytest
from support import IMMURE, eventually, git, images, need, record
from support.machines import EMULATED, as_toml
from support.processes import inside, python
from support.reviewing import outside
from support.servers import Http, Tcp, free_port
from support.terminal import Terminal

from immure import Task
from immure.walls.rootfs import ids

DATA = random.Random(0).randbytes(3 << 20)


def said(box, script):
    result = box.run(script, timeout=120)
    assert result.exit_code == 0, result
    return result.text


def test_git_works_in_a_live_workspace_and_each_side_sees_the_others_changes(sandbox, project):
    box = sandbox(workspace={})
    assert said(box, "cat README; test ! -e later") == "hello\n"
    (project / "README").write_text("other\n")
    (project / "later").write_text("later\n")
    assert said(box, "cat README later; echo new > new; git add -A; git commit -qm Second") == "other\nlater\n"
    said(box, "echo harm > .git/hooks/pre-commit")
    assert not (project / ".git/hooks/pre-commit").exists()
    assert git(project, "show", "HEAD:new") == "new\n" and git(project, "status", "--porcelain") == ""


def test_review_holds_changes_and_checkpoints_and_forks_copy_them(sandbox, tmp_path):
    (tmp_path / "file").write_text("first\n")
    box = sandbox(workspace={"path": ".", "mode": "review"})
    said(box, "echo second > file; echo private > /tmp/note")
    mark = box.checkpoint()
    said(box, "echo third > file; rm /tmp/note")
    with box.fork(mark) as fork:
        assert said(fork, "cat file /tmp/note") == "second\nprivate\n"
    assert (tmp_path / "file").read_text() == "first\n"
    box.apply()
    assert (tmp_path / "file").read_text() == "third\n"


@pytest.mark.slow
def test_what_a_running_program_wrote_through_a_mapping_is_in_a_checkpoint_and_outlasts_a_close(sandbox):
    box = sandbox()
    program = """
        import mmap
        with open("mapped", "w+b") as file:
            file.truncate(5)
            (mapping := mmap.mmap(file.fileno(), 5)).write(b"dirty")
            print(flush=True)
            input()
    """
    next(box.spawn(python(program)).stream())
    box.rollback(box.checkpoint())
    assert box.files.read("mapped") == b"dirty"
    live = sandbox(workspace={"path": "."})
    next((process := live.spawn(python(program))).stream())
    live.close()
    assert (Path("mapped").read_bytes(), process.wait(20).ended) == (b"dirty", "stopped")


def test_large_data_passes_whole_through_streams_files_and_arguments(sandbox):
    box = sandbox()
    echoed = box.run("tee copy; head -c 300000 copy >&2", stdin=DATA)
    assert (echoed.stdout, echoed.stderr) == (DATA, DATA[:300000])
    box.files.write("written", DATA)
    assert box.files.read("copy") == DATA and box.run(["cmp", "copy", "written"]).exit_code == 0
    assert box.run(["printf", "%s", "x" * 100_000]).stdout == b"x" * 100_000


def test_a_command_whose_output_nobody_reads_holds_up_no_other_and_can_be_killed(sandbox):
    box = sandbox()
    flood = box.spawn(["head", "-c", "50M", "/dev/zero"])
    assert said(box, "sleep 1; echo heard; (sleep 1; head -c 1M /dev/zero; touch drained) &") == "heard\n"
    flood.kill()
    assert flood.wait(60).exit_code == 137
    eventually(lambda: box.files.exists("drained"), patience=60)


@pytest.mark.parametrize(
    "action",
    [
        "file = open('f', 'w+'); os.remove('f'); file.write('x'); file.flush(); assert os.fstat(file.fileno()).st_size",
        "open('a', 'w').close(); os.link('a', 'b'); assert os.path.samefile('a', 'b'); os.symlink('a', 'c'); open('c')",
        "os.makedirs('d/e'); open('d/e/f', 'w').close(); os.chdir('d/e'); os.rename('../../d', '../../g'); open('f')",
        "os.mkfifo('p'); end = os.open('p', os.O_RDWR); os.write(end, b'x'); assert os.read(end, 1) == b'x'",
        "(s := socket.socket(socket.AF_UNIX)).bind('s'); s.listen(); socket.socket(socket.AF_UNIX).connect('s')",
        "open('t', 'w').close(); os.utime('t', ns=(1, 2)); assert os.stat('t').st_mtime_ns == 2",
        "os.symlink('no', 'l'); os.utime('l', (1, 2), follow_symlinks=False); assert os.lstat('l').st_mtime == 2",
        "import multiprocessing; lock = multiprocessing.Lock(); assert lock.acquire() and not lock.acquire(False)",
        "import sqlite3; sqlite3.connect('db').executescript('pragma journal_mode=wal; create table t(x)')",
    ],
    ids=["removed", "links", "moved folder", "fifo", "socket", "times", "times of a link", "semaphore", "sqlite"],
)
@pytest.mark.slow
def test_files_behave_as_programs_expect(sandbox, action):
    assert inside(sandbox(), action) == "ok"


def test_cells_keep_their_state_and_call_the_tasks_tools(give_guest):
    with Task({**EMULATED, "tools": {"double": {"operation": "read"}}}) as task, task.sandbox() as box:

        @task.tool
        def double(number: int) -> int:
            return 2 * number

        assert box.run_code("kept = tools.double(number=21); print('x' * 200_000)").stdout.count("x") == 200_000
        assert box.run_code("kept").value == "42"


def test_a_secret_is_used_at_its_host_and_never_held(sandbox, monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy-guest-0123456789")
    with Http() as server:
        box = sandbox(network=[server.grant("api.test", secret="TOKEN")], secrets={"TOKEN": {"from": "env:TOKEN"}})
        heard = said(box, f'curl -fsH "Authorization: Bearer $TOKEN" {server.url("api.test")}; echo $TOKEN')
        assert heard.startswith("hello\n") and "dummy-guest" not in heard
        assert [each.headers["authorization"] for each in server.requests] == ["Bearer dummy-guest-0123456789"]
        assert [each.rule for each in box.run(["curl", server.url("other.test")]).denials] == ["network.unlisted"]


@pytest.mark.slow
def test_what_a_command_sends_just_before_the_close_arrives(sandbox):
    heard = []
    with Tcp(lambda line: heard.append(line.makefile("rb").read())) as server:
        box = sandbox(network=[server.grant("sink.test")])
        box.run(["bash", "-c", f"head -c 6000000 /dev/zero > /dev/tcp/sink.test/{server.port}"])
        box.close()
        assert eventually(lambda: heard) == [bytes(6000000)]


@pytest.mark.parametrize("address", ["127.0.0.1", pytest.param("::1", marks=pytest.mark.slow)])
def test_a_published_port_carries_both_ways_and_keeps_a_half_close(sandbox, address):
    port = free_port()
    box = sandbox(publish=[{"port": 3000, "host_port": port}])
    program = f"""
        import socket
        server = socket.create_server(({address!r}, 3000), family={int(socket.AF_INET6 if ":" in address else 2)})
        print(flush=True)
        line = server.accept()[0]
        line.sendall(line.makefile("rb").read()[::-1])
    """
    next(box.spawn(python(program)).stream())
    with socket.create_connection(("127.0.0.1", port), 60) as visitor:
        visitor.sendall(DATA)
        visitor.shutdown(socket.SHUT_WR)
        assert visitor.makefile("rb").read() == DATA[::-1]


def test_a_shell_has_a_terminal_with_its_size_and_its_signals(give_guest):
    Path("policy.toml").write_text(as_toml("microvm"))
    command = [*IMMURE, "run", "-p", "policy.toml", "--env", "PS1=inner> ", "--", need("dash"), "-i"]
    with Terminal(command, size=(30, 100)) as terminal:
        terminal.expect("inner> ", patience=120)
        terminal.type("stty size; until stty size | grep -x '40 90'; do sleep 0.1; done; sleep 100\r")
        terminal.expect("30 100\r\n")
        terminal.resize(40, 90)
        terminal.expect("40 90\r\n")
        terminal.type("\x03")
        terminal.expect("inner> ")
        terminal.type("seq 20000; exit 7\r")
        terminal.expect("19999\r\n20000\r\n")
        assert terminal.wait() == 7


@pytest.mark.parametrize("user", ["root", pytest.param("app", marks=pytest.mark.slow)])
def test_an_image_is_the_root_and_its_layer_is_private(sandbox, tmp_path, user):
    owned = images.file("etc/motd", uid=1000, gid=1001), images.file("etc/secret", "private", mode=0o600)
    image = images.Image(images.busybox(), images.layer(*owned), Env=["PATH=/bin", "FROM=image"])
    box = sandbox(image=image.write(tmp_path / "layout"), user=user)
    script = "echo $FROM $(id -un); test ! -e /usr/bin/python3; echo changed > /etc/motd; chown $(id -u) /etc/motd"
    assert said(box, script) == f"image {user}\n"
    for roots_alone in ("grep private /etc/secret", "touch /etc/new"):
        assert (box.run(roots_alone).exit_code == 0) == (user == "root")
    with box.fork() as fork:
        assert said(fork, "cat /etc/motd") == "changed\n"
    assert "changed" not in said(sandbox(image=box.task.policy.to_dict()["image"]), "cat /etc/motd")
    start = next(entry for entry in record(box.task.id) if "vm" in entry)
    assert start["image"]["digest"] == image.digest


@pytest.mark.slow
@pytest.mark.skipif(not ids.find(), reason="the caller has no subordinate ids")
def test_a_command_and_a_file_operation_switch_user(sandbox, tmp_path):
    image = images.Image(images.busybox(), images.layer(images.file("etc/secret", "private", mode=0o600)), User="app")
    box = sandbox(image=image.write(tmp_path / "layout"))
    box.files.write("/home/app/note", "mine", mode=0o600)
    assert said(box, "id -un >/dev/stdout; stat -c %U ~/note; ! cat /etc/secret") == "app\napp\n"
    assert box.spawn('id -u >"$(tty)"', user="77", pty=True).wait(120).text.strip() == "77"
    assert box.files.read("/etc/secret", user="root") == b"private"
    for user, path in ((None, "/etc/secret"), ("77", "/home/app/note")):
        with pytest.raises(PermissionError):
            box.files.read(path, user=user)


def test_a_memory_hog_is_killed_in_the_guest_which_goes_on(sandbox):
    box = sandbox(limits={"memory": "64M"})
    hog = ["dd", "if=/dev/zero", f"of={os.devnull}", "count=1"]
    result = box.run([*hog, "bs=128M"])
    assert (result.ended, result.limits_hit) == ("memory", ("memory",))
    assert box.run([*hog, "bs=16M"]).exit_code == 0


def test_what_the_host_replaces_or_appends_meanwhile_is_not_harmed(sandbox, tmp_path):
    program = """
        import os
        open("a", "w").close(); os.link("a", "b"); os.mkdir("d"); os.mkdir("e"); open("d/x", "w").close()
        folder, log, plain = os.open("d", os.O_RDONLY), open("log", "a+", 1), os.open("plain", os.O_CREAT | os.O_RDWR)
        os.chdir("e")
        print(flush=True)
        input()
        try:
            open("y", "w")
        except OSError:
            pass
        os.chdir(os.environ["PWD"])
        open("b", "w").write("guest"); os.unlink("x", dir_fd=folder); log.write("guest\\n"); os.fchmod(plain, 0o400)
    """
    process = sandbox(workspace={"path": "."}).spawn(python(program))
    next(process.stream())
    outside("for f in a plain; do echo host > new; mv new $f; done; echo host >> log")
    outside("mv d d.old; mv e e.old; mkdir d e; touch d/x")
    mode = Path("plain").stat().st_mode
    process.write("\n")
    assert process.wait(120).exit_code == 0
    assert [Path(name).read_text() for name in ("a", "b", "log")] == ["host\n", "guest", "host\nguest\n"]
    assert [os.listdir(name) for name in ("d", "d.old", "e")] == [["x"], [], []]
    assert Path("plain").stat().st_mode == mode
