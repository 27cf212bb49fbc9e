"""checkpoint, rollback and fork."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import IMMURE, eventually, git, record, with_namespaces
from support.leaks import require_no_leak
from support.machines import behind
from support.processes import Sleeper, python

from immure import AsyncSandbox, Denied, ImmureError, Sandbox, SandboxGone, Task
from immure.runtime.features.network import Network
from immure.workspace.held import Held

REVIEW = {"workspace": {"path": ".", "mode": "review"}}
PLACES = ("/workspace", "~", "/tmp", "/var/tmp", "/dev/shm")

#: Every kind of thing that a folder can hold.
FURNISH = """set -e; mkdir -p made/deep empty closed; echo one > made/deep/file; echo two > closed/file
ln made/deep/file twin; ln -s made/deep/file link; ln -s /nowhere dangling; mkfifo pipe
echo run > script; chmod 751 script; echo shut > unreadable; touch -d 2001-02-03 script
truncate -s 1T sparse; echo end >> sparse; echo odd > "$(printf 'new\\nline\\377')"; chmod 0 unreadable closed"""
RUIN = """set -e; chmod 700 closed; rm -rf made closed empty link pipe unreadable; echo more >> twin
chmod 600 script; : > sparse; ln -sf / dangling; mkdir later; echo later > later/file"""
SURVEY = """
import os, stat
def survey(path):
    found = os.lstat(path)
    mode, facts = found.st_mode, []
    if stat.S_ISLNK(mode):
        facts = [os.readlink(path)]
    elif stat.S_ISREG(mode):
        mode & 0o400 or os.chmod(path, 0o400)
        with open(path, "rb") as file:
            file.seek(max(found.st_size - 99, 0))
            facts = [found.st_size, found.st_nlink, found.st_mtime_ns, found.st_blocks < 999, file.read()]
        mode & 0o400 or os.chmod(path, 0)
    print(ascii(path), oct(mode), *facts)
    if stat.S_ISDIR(mode):
        mode & 0o400 or os.chmod(path, 0o500)
        for name in sorted(set(os.listdir(path)) - {".git"}):
            survey(f"{path}/{name}")
        mode & 0o400 or os.chmod(path, 0)
survey(".")
"""


def sh(box, command, **options):
    result = box.run(command, timeout=60, **options)
    assert result.exit_code == 0, result
    return result.text


def survey(box, cwd="."):
    return sh(box, python(SURVEY), cwd=cwd)


def kept_checkpoints():
    return list(Path(os.environ["IMMURE_HOME"]).glob("held/*/checkpoints/*"))


@pytest.fixture
def review(project):
    for name in ("old/deep/file", "remade/file", "gone", "plain"):
        (project / name).parent.mkdir(exist_ok=True, parents=True)
        (project / name).write_text(name)
    with Sandbox(REVIEW) as box:
        yield box


@pytest.mark.parametrize("place", PLACES)
def test_a_rollback_and_a_fork_have_a_private_folder_exactly_as_it_was(box, place):
    # A subfolder, since the Python that runs the tests may be installed in one of these, and is then shown there.
    folder = sh(box, f"mkdir {place}/own; cd {place}/own; pwd").strip()
    sh(box, FURNISH, cwd=folder)
    before, mark = survey(box, folder), box.checkpoint()
    sh(box, RUIN, cwd=folder)
    ruined = survey(box, folder)
    assert survey(box.fork(), folder) == ruined != before
    assert survey(box.fork(mark), folder) == before
    box.rollback(mark)
    assert survey(box, folder) == before


def test_a_rollback_and_a_fork_have_a_review_workspace_exactly_as_it_was(review, project):
    # Held folders are counted and listed, which leaves each one readable by its owner.
    sh(
        review,
        f"{FURNISH}; chmod 500 closed; rm -r old gone remade; mkdir remade; echo new > remade/new; chmod +x plain",
    )
    before, changes, mark = survey(review), review.changes(), review.checkpoint()
    assert "./old" not in before and "remade/file" not in before
    sh(review, f"{RUIN}; rm README plain; mkdir old; echo back > gone")
    assert survey(review) != before
    twin = review.fork(mark)
    review.rollback(mark)
    assert survey(review) == survey(twin) == before
    assert review.changes() == twin.changes() == changes
    assert sorted(os.listdir(project)) == [".git", "README", "gone", "old", "plain", "remade"]


def test_hard_links_stay_one_file_and_a_vast_hole_costs_nothing(review):
    sh(review, FURNISH)
    review.rollback(review.checkpoint())
    assert sh(review, "echo more >> twin; cat made/deep/file") == "one\nmore\n"
    (kept,) = kept_checkpoints()
    assert (kept / "upper-0" / "sparse").stat().st_blocks < 999


def test_a_checkpoint_holds_only_what_changed_and_follows_no_link(review, tmp_path):
    (tmp_path / "outside").write_text("not for the sandbox")
    sh(review, f"echo new > new; ln -s {tmp_path} /tmp/out; ln -s {tmp_path}/outside out; cp /bin/true /tmp/t")
    review.checkpoint()
    (kept,) = kept_checkpoints()
    assert sorted(os.listdir(kept / "upper-0")) == ["new", "out"]
    assert (kept / "upper-0" / "out").is_symlink() and (kept / "tmp" / "out").is_symlink()


def test_commits_and_git_settings_are_rolled_back_and_a_fork_can_be_applied(review, project):
    sh(review, "git config core.abbrev 12; git add -A; git commit -qm Second")
    mark = review.checkpoint()
    sh(review, "git config core.abbrev 20; git commit -q --allow-empty -m Third")
    review.rollback(mark)
    with review.fork() as twin:
        assert sh(twin, "git config core.abbrev; git log --format=%s") == "12\nSecond\nFirst\n"
        sh(twin, "echo chosen > choice")
    twin.apply()
    assert (project / "choice").read_text() == "chosen\n"
    assert git(project, "log", "--format=%s") == "Second\nFirst\n"


def test_checkpoints_can_be_used_again_and_in_any_order(box):
    marks = {}
    for word in "abc":
        box.files.write("word", word)
        marks[word] = box.checkpoint()
    for word in "acbb":
        box.rollback(marks[word])
        assert sh(box, "cat word; echo spoilt > word") == word


def test_processes_outlive_a_checkpoint_and_a_fork_but_not_a_rollback(box):
    sleeper, echo = Sleeper(), box.spawn(["cat"])
    sh(box, sleeper.daemon)
    pid = sleeper.started()
    box.run_code("x = 1")
    mark, twin = box.checkpoint(), box.fork()
    echo.write("awake")
    echo.close_stdin()
    assert echo.wait(20).text == "awake"
    assert (sleeper.pids(), box.run_code("x").value) == ([pid], "1")
    assert twin.run_code("x").error.name == "NameError"
    running = box.spawn(["cat"])
    box.rollback(mark)
    after = box.run_code("x")
    assert (sleeper.pids(), running.wait(20).ended, after.error.name, after.state_lost) == (
        [],
        "stopped",
        "NameError",
        True,
    )


@pytest.mark.parametrize("preload", [[], ["json"]], ids=["cold", "warm"])
def test_nothing_that_one_fork_writes_is_visible_in_another(project, preload):
    write = """if True:
        import ctypes, json, os, socket
        for place in (".", os.environ["HOME"], "/tmp", "/var/tmp", "/dev/shm"):
            print("mine", file=open(f"{place}/trace", "w"))
        print("mine", file=open("README", "a")); print("mine", file=open("/tmp/both", "a"))
        json.trace = os.environ["TRACE"] = "mine"
        ctypes.CDLL(None).shmget(4321, 4096, 0o1600)
        door = socket.socket(socket.AF_UNIX); door.bind("\\0trace"); door.listen()"""
    look = """if True:
        import ctypes, json, os, socket
        places = (".", os.environ["HOME"], "/tmp", "/var/tmp", "/dev/shm")
        seen = [os.path.exists(f"{place}/trace") for place in places]
        seen += ["mine" in open(name).read() for name in ("README", "/tmp/both")]
        seen += [hasattr(json, "trace"), "TRACE" in os.environ, ctypes.CDLL(None).shmget(4321, 0, 0) >= 0]
        seen += [socket.socket(socket.AF_UNIX).connect_ex("\\0trace") == 0]
        print(set(seen))"""
    with Sandbox({**REVIEW, "python": {"preload": preload}}) as box:
        sh(box, "echo shared > /tmp/both; echo shared >> README")
        mark = box.checkpoint()
        writer, sibling = box.fork(), box.fork(mark)
        assert writer.run_code(write).error is None
        assert writer.run_code(look).stdout == "{True}\n"
        assert [each.run_code(look).stdout for each in (box, sibling, box.fork(mark))] == ["{False}\n"] * 3
        box.run_code(write)
        assert sibling.run_code(look).stdout == "{False}\n"


def test_a_fork_outlives_its_sibling_and_ends_with_its_task():
    with Task() as task:
        first = task.sandbox()
        first.files.write("file", "kept")
        second = first.fork()
        third = second.fork()
        first.close()
        second.close()
        assert third.task is task and third.files.read("file") == b"kept"
    with pytest.raises(SandboxGone):
        third.run("true")


def test_a_live_workspace_says_that_it_cannot_be_rolled_back(project, box):
    with Sandbox({"workspace": {"path": "."}}) as live:
        for attempt, what in [
            (live.checkpoint, "rolled back"),
            (lambda: live.rollback(box.checkpoint()), "rolled back"),
            (live.fork, "forked"),
        ]:
            with pytest.raises(ImmureError, match=f"a live workspace cannot be {what}") as refusal:
                attempt()
            assert "review" in refusal.value.fix
        assert sh(live, "cat README") == "hello\n"
    with Sandbox({"workspace": {"path": ".", "mode": "readonly"}}) as reading:
        reading.rollback(reading.checkpoint())
        assert sh(reading.fork(), "cat README") == "hello\n"


@pytest.mark.parametrize("is_home", [False, True], ids=["grant", "kept-home"])
def test_what_is_written_directly_is_announced_and_rules_out_a_fork(tmp_path, is_home):
    place = "~" if is_home else tmp_path
    with Sandbox({"files": {"home": "kept"} if is_home else {"write": [str(tmp_path)]}}) as box:
        mark = box.checkpoint()
        sh(box, f"echo stays > {place}/file; echo goes > /tmp/file")
        box.rollback(mark)
        assert box.run(f"cat {place}/file /tmp/file").text == "stays\n"
        assert [notice.kind for notice in box.notices].count("checkpoint") == 1
        with pytest.raises(ImmureError, match="both would write"):
            box.fork()


def test_a_checkpoint_that_cannot_be_used_is_refused_and_nothing_is_lost(box):
    box.files.write("file", "kept")
    discarded = box.checkpoint()
    discarded.discard()
    discarded.discard()
    with Sandbox() as other:
        for use in (box.rollback, box.fork):
            with pytest.raises(ImmureError, match="another task"):
                use(other.checkpoint())
            with pytest.raises(ImmureError, match="discarded"):
                use(discarded)
            with pytest.raises(TypeError):
                use(discarded.id)
    assert box.files.read("file") == b"kept"


def test_a_checkpoint_that_fails_leaves_nothing_and_the_sandbox_awake(box):
    box.run_code("import os; os.makedirs('/tmp/' + 'd/' * 300)")
    with pytest.raises(ImmureError, match="folders deep"):
        box.checkpoint()
    assert (kept_checkpoints(), box.run_code("os.sep", timeout=20).value) == ([], "'/'")


def test_a_full_sandbox_can_be_rolled_back_and_its_limit_still_holds():
    with Sandbox({"limits": {"disk": "8M"}}) as box:
        fill = "head -c 20M /dev/urandom > /tmp/{}"
        assert box.run(fill.format("first")).exit_code != 0
        size = box.files.stat("/tmp/first").size
        box.rollback(box.checkpoint())
        assert box.files.stat("/tmp/first").size == size
        assert box.run(fill.format("second")).exit_code != 0
        assert box.files.stat("/tmp/second").size < 1 << 20


def test_a_closed_sandbox_cannot_be_brought_back():
    with Task() as task:
        box = task.sandbox()
        mark = box.checkpoint()
        box.close()
        for attempt in (box.checkpoint, box.fork, lambda: box.fork(mark), lambda: box.rollback(mark)):
            with pytest.raises(SandboxGone):
                attempt()


def test_each_passes_the_gate_and_is_recorded(tmp_path):
    (tmp_path / "rules.cedar").write_text('forbid(principal, action == Action::"sandbox.fork", resource);')
    with Sandbox({"rules": [str(tmp_path / "rules.cedar")]}) as box:
        box.rollback(mark := box.checkpoint())
        with pytest.raises(Denied):
            box.fork(mark)
    lines = [each for each in record(box.task.id) if "checkpoint" in each]
    assert [(each["operation"], each["decision"], each["checkpoint"]) for each in lines] == [
        ("sandbox.checkpoint", "allow", mark.id),
        ("sandbox.rollback", "allow", mark.id),
        ("sandbox.fork", "deny", mark.id),
    ]
    assert [each.get("follows") for each in record(box.task.id) if each["operation"] == "sandbox.start"] == [None, 1]


def test_checkpoints_go_when_the_task_ends():
    with Sandbox() as box:
        sh(box, FURNISH)
        box.checkpoint()
        box.fork()
        assert len(kept_checkpoints()) == 1
    assert list(Path(os.environ["IMMURE_HOME"], "held").iterdir()) == []


def test_checkpoints_go_when_the_task_has_crashed():
    program = "import immure, os; box = immure.Sandbox(); box.checkpoint(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == -9
    assert len(kept_checkpoints()) == 1
    next_task = [*IMMURE, "run", "--workspace", "empty", "--", "true"]
    eventually(lambda: subprocess.run(next_task, stdin=subprocess.DEVNULL, check=True) and not kept_checkpoints())


@pytest.mark.parametrize("preload", [[], ["json"]], ids=["cold", "warm"])
def test_rollbacks_and_forks_leak_nothing(project, preload):
    with Sandbox({**REVIEW, "python": {"preload": preload}, "tools": {"one": {"operation": "read"}}}) as box:
        box.task.tool(lambda: 1, name="one")
        mark = box.checkpoint()

        def work():
            box.rollback(mark)
            with box.fork() as twin:
                assert box.run_code("tools.one()").value == twin.run_code("1").value == "1"

        require_no_leak(work)


def test_asyncio_has_all_three():
    async def main():
        async with AsyncSandbox() as box:
            await box.files.write("word", "first")
            mark = await box.checkpoint()
            await box.files.write("word", "second")
            twins = await asyncio.gather(box.fork(), box.fork(mark))
            await box.rollback(mark)
            return [await each.files.read("word") for each in (box, *twins)]

    assert asyncio.run(main()) == [b"first", b"second", b"first"]


def test_a_cancelled_fork_leaves_no_sandbox_behind():
    async def main():
        forking = None

        def approve(question):
            loop.call_soon_threadsafe(forking.cancel)
            return True

        loop = asyncio.get_running_loop()
        async with AsyncSandbox({"rules": [str(rules)]}, approver=approve) as box:
            forking = asyncio.ensure_future(box.fork())
            with pytest.raises(asyncio.CancelledError):
                await forking
            return [(each["operation"], each.get("sandbox")) for each in record(box.task.id)]

    rules = Path.home() / "rules.cedar"
    rules.write_text('@ask("to be sure") forbid(principal, action == Action::"sandbox.fork", resource);')
    assert ("sandbox.end", 2) in asyncio.run(main())


def test_held_changes_are_unlocked_if_a_rollback_cannot_close_the_old_wall(project, monkeypatch):
    def fail(self):
        raise OSError("the wall could not be closed")

    with Sandbox(REVIEW) as box:
        box.run("echo work > file")
        checkpoint, held = box.checkpoint(), Held(box.task.id, 1)
        with pytest.raises(ImmureError), held.locked():
            pass
        monkeypatch.setattr(Network, "report", fail)
        with pytest.raises(OSError, match="could not be closed"):
            box.rollback(checkpoint)
        with held.locked():
            assert held.has_uppers


def _rolled_back(box):
    box.rollback(box.checkpoint())
    return box


def _partly_applied(box):
    box.apply(["other"])
    return box


def _resumed(box):
    box.save("kept")
    return Sandbox.resume("kept")


@pytest.mark.parametrize(
    "follow",
    [
        _rolled_back,
        _partly_applied,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (Sandbox.fork, _resumed)),
        pytest.param(lambda box: _partly_applied(_rolled_back(box).fork()), marks=pytest.mark.slow, id="all"),
    ],
)
@with_namespaces
def test_a_renamed_credential_file_is_neither_lost_nor_shown(wall, project, follow):
    real, own = "API_KEY=dummy-secret-value-0123456789\n", "OWN_KEY=made-inside-0123456789\n"
    (project / "settings").mkdir()
    for name in (".env", "settings/.env"):
        (project / name).write_text(real)
    script = f"mv .env .env.local; mv settings moved; printf '{own}' > .env.test; touch other"
    with Sandbox(REVIEW | behind(wall)) as first:
        first.run(script, check=True)
        with contextlib.closing(follow(first)) as box:
            for name in (".env.local", "moved/.env"):
                assert box.run(["cat", name]).text.startswith("API_KEY=immure_stand_in")
            assert box.run("cat .env.test").text == own
        box.apply(guarded=True)
    assert [(project / name).read_text() for name in (".env.local", "moved/.env", ".env.test")] == [real, real, own]
