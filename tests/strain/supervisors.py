"""Supervisors under strain. Each runs in a process of its own, as `python supervisors.py NAME ROUNDS`."""

import contextlib
import faulthandler
import gc
import itertools
import os
import random
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import eventually, leaks

import immure
from immure import Denied, ImmureError, Sandbox, Task
from immure.walls import launcher

STATE = Path(os.environ["IMMURE_HOME"])
NETWORK = {"network": [{"host": "a.test"}], "limits": {"time": "1h"}}


def plain():
    with Sandbox() as box:
        assert box.run(["echo", "x"]).stdout == b"x\n"


def with_files():
    with Sandbox({"workspace": {"path": "."}}) as box:
        box.files.write("/tmp/a", "x")
        assert box.files.read("/tmp/a") == b"x"


def with_a_daemon():
    with Sandbox(NETWORK) as box:
        box.spawn("setsid sleep 60 & sleep 60")
        assert box.run("exit 3").exit_code == 3


def with_a_time_out():
    with Task() as task:
        assert task.sandbox().run("sleep 60", timeout=0.01).ended == "time"


def never_closed():
    assert Sandbox().run(["true"]).exit_code == 0


KINDS = (plain, with_files, plain, with_a_daemon, with_a_time_out, never_closed)


def holdings():
    """All that a sandbox could leave behind, but its record."""
    gc.collect()
    current = launcher.current()
    return {
        **leaks.holdings(),
        "the launcher's descriptors": len(os.listdir(f"/proc/{current.pid}/fd")),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "cgroups": sum(each.is_dir() for nest in current.nest._locks for each in Path(nest).iterdir()),
        "files": sum(len(os.listdir(each)) for each in (STATE / "running", os.environ["TMPDIR"], ".")),
    }


@contextlib.contextmanager
def leaving_nothing():
    for kind in KINDS:
        kind()
    eventually(lambda: not gc.collect() and not os.listdir(STATE / "running") and leaks.holdings()["processes"] == 1)
    time.sleep(0.1)
    before = holdings()
    yield
    grown = {}

    def is_as_before():
        """One reading decides. A second could catch a short-lived thread, such as the one that builds spare walls."""
        nonlocal grown
        grown = {name: (before[name], count) for name, count in holdings().items() if count > before[name]}
        return not grown

    with contextlib.suppress(AssertionError):
        eventually(is_as_before)
    assert not grown, grown


def lifetimes(count):
    marks = []
    with leaving_nothing():
        for fifth in range(5):
            with immure.prepare_ahead(4) if fifth % 2 else contextlib.nullcontext(), ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda kind: kind(), itertools.islice(itertools.cycle(KINDS), count // 5)))
            eventually(lambda: not gc.collect() and not os.listdir(STATE / "running"))
            time.sleep(0.7)  # The last checkpoints were due.
            gc.collect()
            marks.append((sys.getallocatedblocks(), int(Path("/proc/self/statm").read_text().split()[1]) * 4))
    print("blocks and resident kB after each fifth:", marks)
    assert marks[-1][0] - marks[1][0] < 4000, "in the long form, that is less than one for each lifetime"


def _clearly(work, seen):
    """It works, or raises one of immure's errors."""
    try:
        seen[work() or "worked"] += 1
    except ImmureError as error:
        assert error.message and "damaged" not in error.message
        seen[type(error).__name__] += 1


def _some_work():
    with Sandbox() as box:
        box.files.write("a", "x")
        result = box.run("cat a; sleep 0.01")
        assert (result.exit_code, result.stdout) == (0, b"x") or result.ended != "exited"
        return result.ended


def kills(count):
    """Its own launcher, or an init of that, at any moment."""
    chance, seen, nests = random.Random(0), Counter(), set()

    def kill(is_init):
        victim = launcher.current().pid
        with contextlib.suppress(OSError, IndexError):
            if is_init:
                victim = int(Path(f"/proc/{victim}/task/{victim}/children").read_text().split()[0])
            os.kill(victim, signal.SIGKILL)

    with leaving_nothing(), contextlib.ExitStack() as later:
        for number in range(count):
            if number == count // 2:
                later.enter_context(immure.prepare_ahead(1))
            began = time.monotonic()
            assert _some_work() == "exited"
            nests.update(launcher.current().nest._locks)
            (timer := threading.Timer(chance.random() * (time.monotonic() - began), kill, [number % 3])).start()
            _clearly(_some_work, seen)
            timer.join()
            _clearly(_some_work, Counter())  # The launcher may be only just dying.
        plain()
    print(dict(seen))
    assert seen.keys() - {"exited"}
    assert not any(map(os.path.exists, nests - launcher.current().nest._locks.keys()))


def until_killed(_):
    def work():
        while True:
            with Sandbox() as box:
                box.run(sys.argv[3])
                os.write(1, b"\n")

    for _ in range(3):
        threading.Thread(target=work).start()


def _act(name):
    with Sandbox({"workspace": {"path": "."}}) as box:
        return "failed" if box.run(["touch", name]).exit_code else "worked"


def _recorded(name):
    return any(f'"touch {name}"' in log.read_text() for log in STATE.glob("tasks/*/log.jsonl"))


def full_disk(count):
    """In a mount namespace of its own. The room that is left grows by a page each time."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16M,mode=700", "state", STATE], check=True)
    seen = Counter()
    for pages in range(count):
        with open(STATE / "ballast", "wb", 0) as ballast:
            with contextlib.suppress(OSError):
                while True:
                    ballast.write(bytes(1 << 20))
            ballast.truncate(ballast.tell() - pages % 10 * 4096)
        _clearly(lambda: _act(f"made-{pages}"), seen)  # noqa: B023
        assert _recorded(f"made-{pages}") or not os.path.exists(f"made-{pages}")
    os.unlink(STATE / "ballast")
    plain()
    subprocess.run(["cp", "-a", STATE / "tasks", STATE / "keys", os.environ["TMPDIR"]], check=True)
    print(dict(seen))
    assert "worked" in seen and len(seen) > 1


def no_descriptors(count):
    """One more is free each time, at the start of a sandbox and in one that is open."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    seen = Counter()

    @contextlib.contextmanager
    def with_only(free):
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(free):
            os.close(taken.pop())
        try:
            yield
        finally:
            list(map(os.close, taken))

    def run_and_spawn(box):
        box.files.write("a", "x")
        assert box.run(["cat", "a"]).stdout == box.spawn(["cat", "a"]).wait().stdout == b"x"

    with leaving_nothing(), contextlib.ExitStack() as later:
        for free in range(count):
            if free == 200:
                later.enter_context(immure.prepare_ahead(2))
            for work in (with_files, with_a_daemon):
                time.sleep(0.005)  # What the last one had is closed in the background.
                with with_only(free % 40):
                    _clearly(work, seen)
            box = Sandbox(NETWORK)
            with with_only(free % 12):
                _clearly(lambda: run_and_spawn(box), seen)  # noqa: B023
                box.close()
    print(dict(seen))
    assert "worked" in seen and len(seen) > 1


def jumping_clock(count):
    """Under libfaketime, which reads the wall clock's offset from a file."""
    clock, chance = Path(os.environ["FAKETIME_TIMESTAMP_FILE"]), random.Random(0)

    time.sleep = lambda seconds: select.select([], [], [], seconds)  # libfaketime 0.9.10 breaks the usual one.

    def jump(days):
        before = time.time() - time.monotonic()
        clock.with_suffix(".new").write_text(f"{days:+}d")
        clock.with_suffix(".new").replace(clock)
        assert abs(time.time() - time.monotonic() - before) > 3600

    os.environ["TOKEN"] = "dummy-secret-value"
    policy = {
        "limits": {"time": "1.5s"},
        "tools": {
            "act": {"operation": "write", "budget": {"rate": "1/1h"}},
            "ask": {"operation": "write", "ask": True},
        },
        "approvals": {"wait": "0.2s"},
        "network": [{"host": "a.test", "secret": "TOKEN"}],
        "secrets": {"TOKEN": {"from": "env:TOKEN"}},
    }
    for number in range(count):
        with Task(policy) as task:
            box, act = task.sandbox(), task.tool(lambda: "done", name="act")
            assert act() == "done"
            jump((-1) ** number * chance.randrange(1, 400))
            for tool in (act, task.tool(lambda: "done", name="ask")):
                with contextlib.suppress(Denied):
                    raise AssertionError(tool())
            assert box.run("sleep 60").ended == "time"


def forks(count):
    """Its threads use sandboxes all the while. Each child tries one of those, and then uses its own."""
    is_over, chance = threading.Event(), random.Random(0)

    def work():
        for kind in itertools.cycle(KINDS):
            if is_over.is_set():
                return
            kind()

    def in_the_child(inherited):
        faulthandler.register(signal.SIGALRM, chain=True)  # If it hangs, it says where.
        signal.alarm(60)
        with contextlib.suppress(immure.SandboxGone):
            raise AssertionError(inherited.run(["true"]))
        inherited.close()
        with_a_daemon()

    with leaving_nothing(), immure.prepare_ahead(2), Sandbox() as box, ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        try:
            for _ in range(count):
                time.sleep(chance.random() / 50)
                if (child := os.fork()) == 0:
                    try:
                        in_the_child(box)
                        launcher.current().stop()
                    except BaseException:
                        sys.excepthook(*sys.exc_info())
                        os._exit(1)
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
                assert box.run(["true"]).exit_code == 0
        finally:
            is_over.set()
        for worker in workers:
            worker.result()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
