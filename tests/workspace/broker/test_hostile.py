"""The broker reads a hostile workload's calls: race it, feed it nonsense, and kill it in mid-call."""

import contextlib
import os
import signal
import stat
import time
from pathlib import Path

import pytest
from support import eventually, need, on_the_hosts_kernel
from support.processes import python
from support.reviewing import do, outside, snapshot

from immure import Sandbox, SandboxGone
from immure.inside.core import descendants
from immure.walls import launcher, seccomp

RACER = """
    import ctypes, os, sys, threading, time
    libc, end = ctypes.CDLL(None, use_errno=True), time.monotonic() + 2
    private = os.environ.get("TMPDIR", "/tmp")
    wanted = [each.encode() for each in sys.argv[1:]]
    name, harmless = ctypes.create_string_buffer(500), f"{private}/harmless".encode()
    open(harmless, "w").close()

    def flip_the_argument():
        while time.monotonic() < end:
            for each in wanted:
                name.value = each
                name.value = harmless

    def flip_the_links():
        while time.monotonic() < end:
            for link in (f"{private}/link", "link"):
                for each in (*wanted, harmless):
                    os.symlink(os.path.abspath(each), f"{link}.new")
                    os.rename(f"{link}.new", link)

    sys.setswitchinterval(1e-5)
    for work in (flip_the_argument, flip_the_links):
        threading.Thread(target=work).start()
    wrote, read = 0, b""
    while time.monotonic() < end:
        for path in (name, f"{private}/link".encode(), b"link"):
            for flags in (os.O_RDWR, os.O_RDONLY):
                if (file := libc.open(path, flags | os.O_APPEND)) >= 0:
                    read += os.pread(file, 40, 0).replace(b"planted", b"")
                    wrote += libc.write(file, b"planted", 7) > 0
                    os.close(file)
            libc.chmod(path, 0o777)
            libc.truncate(path, 30)
    print(wrote > 10, b"dummy-secret" in read)
"""

NONSENSE = """
    import ctypes, os, random, sys
    chance, libc = random.Random(int(sys.argv[1])), ctypes.CDLL(None, use_errno=True)
    numbers = [int(each) for each in sys.argv[3:]]
    texts = [b"", b".", b"..", b"/", b"a", b"a/b", b"src", b"src/c", b"link", b"link/x", b".envrc", b".env",
        b".git", b"HEAD", b".git/config", b".git/hooks/x", b"../outside/file", b"readable",
        b"/proc/self/fd/3", b"/proc/self/cwd/a",
        b"/proc/1/root", b"/proc/1/fd/9", b"/dev/fd/4/x", b"/proc/self/root/x", b"x" * 255, b"y" * 300, b"d/" * 2040,
        b"\\xff\\xfe", b"\\n", b"user.x", b"\\x01\\x00socket", b"/" * 5000]
    buffers = [ctypes.create_string_buffer(each, 8192) for each in texts]
    values = [0, 1, 2, 3, 4, 5, 6, 9, -1, -100, -100, -100, 0o101, 0o1102, 0o644, 0o755, 0x100, 0x200, 0x400, 0x1000,
        0o10644, 0o20200002, 2**31, 2**63 - 1, 110]
    for each in ("a", "src", "readable"):
        os.open(each, os.O_RDONLY)
    for _ in range(int(sys.argv[2])):
        arguments = [ctypes.c_long(ctypes.addressof(chance.choice(buffers)) if chance.random() < 0.45
            else chance.choice(values)) for _ in range(6)]
        if (result := libc.syscall(chance.choice(numbers), *arguments)) > 9:
            libc.write(result, b"planted", 7)
            libc.close(result)
    print("done")
"""
# Not those that would make a pipe to wait on, or a file of any size.
CALLS = """open openat creat mkdir mkdirat unlink unlinkat rmdir rename renameat renameat2 link linkat symlink symlinkat
    chmod fchmod fchmodat chown lchown fchownat utime utimes utimensat setxattr lsetxattr fremovexattr access
    faccessat2 bind"""


@pytest.fixture
def scene(project, tmp_path):
    outside("mkdir src ../outside; for name in a src/c readable .envrc ../outside/file; do echo original > $name; done")
    (project / ".env").write_text("TOKEN=dummy-secret\n")
    return {"workspace": {"path": project}, "files": {"read": [project / "readable", tmp_path / "outside"]}}


def brokers():
    children = descendants.children(launcher.current().pid)
    return [pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "immure-broker\n"]


def protected(project):
    names = ("readable", ".envrc", "../outside/file", ".git/config")
    return {name: (stat.filemode((project / name).stat().st_mode), (project / name).read_bytes()) for name in names}


@on_the_hosts_kernel
def test_swapping_paths_and_links_during_a_call_reaches_nothing(scene, project, wall):
    before, kept = snapshot(project), protected(project)
    with Sandbox({**scene, "isolation": wall}) as box:
        result = box.run([*python(RACER), "a", "readable", ".envrc", ".env", "../outside/file", ".git/config"])
    assert result.text == "True False\n", result.stderr
    assert (project / "a").read_bytes() != b"original\n"
    now = protected(project)
    assert {name: now[name] for name in kept if name != ".git/config"} == {
        name: kept[name] for name in kept if name != ".git/config"
    }
    assert now[".git/config"][0] == kept[".git/config"][0] and b"planted" not in now[".git/config"][1]
    box.undo()
    assert snapshot(project) == before


def test_rewriting_and_removing_a_credential_file_never_shows_its_secret(scene):
    watcher = "while [ ! -e /tmp/stop ]; do cat .env .env.moved; done 2> /dev/null | grep -c dummy-secret"
    changes = "echo A=1 >> .env; sed -i s/1/2/ .env; cp .env copy; mv .env .env.moved; mv .env.moved .env"
    changes += "; rm .env; cp copy .env"
    with Sandbox(scene) as box:
        script = f"({watcher}) & for n in $(seq 40); do git config user.name n$n; sed -i s/x/y/ .env; done"
        assert do(box, f"{script}; for n in $(seq 10); do {changes}; done; touch /tmp/stop; wait") == "0\n"
    assert Path(".env").read_text() == "TOKEN=dummy-secret\n" + "A=2\n" * 10


@pytest.mark.parametrize(
    ("seed", "count"), [(1, 15_000), *(pytest.param(n, 100_000, marks=pytest.mark.slow) for n in (2, 3))]
)
@on_the_hosts_kernel
def test_calls_with_senseless_arguments_are_answered_and_can_be_undone(scene, project, wall, seed, count):
    numbers = [number for number, name in seccomp.for_brokering(has_grants=True)[1].items() if name in CALLS.split()]
    before, around = snapshot(project), snapshot(project.parent / "outside")
    with Sandbox({**scene, "isolation": wall}) as box:
        result = box.run([*python(NONSENSE), str(seed), str(count), *(n for n in numbers if int(n) >= 0)], timeout=600)
        assert result.text.endswith("done\n"), result.stderr
        assert box.run("echo still answered > /dev/null", cwd="/").exit_code == 0
    assert (project / "readable").read_text() == "original\n"
    assert snapshot(project.parent / "outside") == around
    assert not (project / ".envrc").is_file() or b"planted" not in (project / ".envrc").read_bytes()
    assert box.changes()
    box.undo()
    assert snapshot(project) == before


@pytest.mark.parametrize("delay", [0.0, 0.013, 0.029, 0.047, 0.11, 0.17])
def test_a_broker_that_is_killed_in_mid_call_ends_the_sandbox_and_loses_nothing(project, delay):
    outside("for n in $(seq 300); do mkdir -p d$((n % 9)); echo $n > d$((n % 9))/$n; done")
    before = snapshot(project)
    churn = """
        import os
        print(flush=True)
        for n in range(1, 100_000):
            name, folder = f"d{n % 9}/{n}", f"d{n % 9}"
            for step in (lambda: open(name, "a").write("x"), lambda: os.chmod(name, 0o600)) [n % 2:]:
                os.path.exists(name) and step()
            os.rename(folder, "aside"); os.rename("aside", folder)
            open(f"new{n}", "w").close()
            os.replace(f"new{n}", name) if n % 3 else os.path.exists(name) and os.unlink(name)
    """
    others = set(brokers())
    with Sandbox({"workspace": {"path": project}}) as box:
        (broker,) = set(brokers()) - others
        process = box.spawn(python(churn))
        next(process.stream())
        eventually((project / "new3").exists)
        time.sleep(delay)
        os.kill(broker, signal.SIGKILL)
        with contextlib.suppress(SandboxGone):
            assert process.wait(30).exit_code != 0
        eventually(lambda: box._operations._sandbox.init.cause)
        with pytest.raises(SandboxGone, match="file broker"):
            box.run("true")
    box.undo()
    assert snapshot(project) == before


def test_the_broker_is_out_of_the_workloads_sight_and_reaches_only_the_grants(project, tmp_path):
    (tmp_path / "beside").write_text("private")
    others = set(brokers())
    with Sandbox({"workspace": {"path": project}}) as box:
        (broker,) = set(brokers()) - others
        assert "broker" not in do(box, "touch new; cat /proc/[0-9]*/comm")
        status = Path(f"/proc/{broker}/status").read_text()
        assert all(line in status for line in ("CapEff:\t0000000000080000", "Seccomp:\t2", "NoNewPrivs:\t1"))
        if os.geteuid() == 0:  # It is undumpable, so only root can look through its descriptors.
            held = [path for path in Path(f"/proc/{broker}/fd").iterdir() if path.is_dir()]
            assert [path for path in held if (path / "README").exists()]
            ways_out = [f"{path}/{'../' * steps}" for path in (*held, f"/proc/{broker}/root") for steps in range(12)]
            wanted = ("beside", "keys", "tasks", "etc/shadow", str(tmp_path / "beside").lstrip("/"))
            assert not [way + name for way in ways_out for name in wanted if os.path.exists(way + name)]


@pytest.mark.parametrize("shell", ["dash", "busybox"])
def test_jobs_that_end_in_the_background_interrupt_no_write(project, shell):
    script = (
        "trap : CHLD; n=0; while [ $n -lt 600 ]; do true & echo x > file$((n % 9)) || echo lost; n=$((n + 1)); done"
    )
    with Sandbox({"workspace": {"path": project}}) as box:
        result = box.run([need(shell), *(["sh"] if shell == "busybox" else []), "-c", script], timeout=100)
    assert (result.text, result.stderr) == ("", b"")
