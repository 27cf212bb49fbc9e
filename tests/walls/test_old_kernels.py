"""Kernels that lack a part of Landlock or seccomp, made by using less of this one."""

import errno
import json
import os
import select
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, SYSTEM_PATH, git, images, immure, on_the_hosts_kernel, record
from support.filters import failing
from support.machines import EMULATED
from support.processes import finish

from immure import HostUnsupported, Sandbox
from immure.inside.core import calls, linux, wire
from immure.walls import landlock, launcher, seccomp, syscalls

#: Where `make clients` puts cargo and uv.
CLIENTS = Path(__file__).parents[2] / "build/clients"
#: The prefix for a command on a kernel without WAIT_KILLABLE_RECV and SYNC_WAKE_UP.
LINUX_5_15 = [
    *failing("seccomp", argument=1, has=1 << 5, code=errno.EINVAL),
    *failing("ioctl", argument=1, equals=0x40082104, code=errno.EINVAL),
]
#: Hands its `mkdirat` calls over, makes one for each name from the same buffer, and prints each error number.
CALLER = """
import ctypes, signal, sys
from immure.inside.core import linux, wire
signal.signal(signal.SIGUSR1, lambda *_: None); signal.siginterrupt(signal.SIGUSR1, sys.argv[3] == "False")
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
wire.send(wire.adopt(0), {}, [linux.seccomp_listener(bytes.fromhex(sys.argv[1]))])
libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(8)
for name in sys.argv[4:]:
    buffer.value = name.encode()
    arguments = map(ctypes.c_long, (int(sys.argv[2]), -100, ctypes.addressof(buffer), 0, 0, 0, 0))
    print(ctypes.get_errno() if libc.syscall(*arguments) else 0)
"""
#: Prints how each rename and link between two folders ends, and then what is left.
MOVES = """
import ctypes, errno, os, sys
os.makedirs(top := os.path.abspath(os.path.expandvars(sys.argv[1])) + "/moves"); os.chdir(top)
for folder in ("a/tree/inner", "b/full/inner"): os.makedirs(folder)
for name in ("a/one", "a/two", "a/three", "b/old"): open(name, "w").write(name)
os.symlink("two", "a/link")
libc = ctypes.CDLL(None, use_errno=True)
def renameat2(old, new, flags):
    if libc.renameat2(-100, old, -100, new, flags): raise OSError(ctypes.get_errno(), "")
def name_unnamed():
    file = os.open("a", os.O_TMPFILE | os.O_WRONLY)
    os.link(f"/proc/self/fd/{file}", "named", dst_dir_fd=os.open("b", os.O_PATH))
for action in (
    lambda: os.rename("a/one", "b/one"),
    lambda: os.rename(top + "/b/one", "a/../b/full/one"),
    lambda: os.rename("a/tree", "b/full"),
    lambda: os.rename("a/tree/", "b/tree/"),
    lambda: os.rename("b", "b/tree/b"),
    lambda: os.rename("a/two/", "b/two"),
    lambda: os.rename("a/missing", "b/missing"),
    lambda: os.rename("a/two", "missing/two"),
    lambda: renameat2(b"a/three", b"b/old", 1),
    lambda: renameat2(b"a/three", b"b/old", 2),
    lambda: os.link("a/two", "b/two"),
    lambda: os.link("a/two", "b/old"),
    lambda: os.link("a/link", "b/link", follow_symlinks=False),
    lambda: os.link("b/tree", "a/tree"),
    name_unnamed,
):
    try: action(); print("done")
    except OSError as error: print(errno.errorcode[error.errno])
for folder, _, files in sorted(os.walk(".")):
    statuses = {name: os.lstat(f"{folder}/{name}") for name in sorted(files)}
    print(folder, [(name, status.st_size, status.st_nlink) for name, status in statuses.items()])
"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def abi_1(monkeypatch):
    """A ruleset of ABI 1 makes any kernel refuse renames and links between folders, as Linux 5.15 does."""
    monkeypatch.setattr(landlock, "abi", lambda: 1)


@pytest.fixture
def reporting(monkeypatch):
    """Replaces the kernel's answer about its ABI."""
    landlock.abi.cache_clear()
    yield lambda answer: monkeypatch.setattr(linux, "landlock_abi", answer)
    landlock.abi.cache_clear()


def test_abi_1_alone_refuses_a_rename_between_folders(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    rules = landlock.rules((landlock.Scratch(str(tmp_path), "all"),), 1)
    confine = "from immure.inside.core import confine, linux; import json, os, sys; linux.prctl(38, 1)"
    program = f"{confine}; confine.landlock(json.loads(sys.argv[1])); os.rename('a/b', 'b')"
    fields = {name: getattr(rules, name) for name in rules.__struct_fields__}
    assert "Invalid cross-device link" in finish(sys.executable, "-c", program, json.dumps(fields)).stderr


@on_the_hosts_kernel
@pytest.mark.parametrize("sections", [{}, {"workspace": {}, "files": {"home": "kept"}}], ids=["bare", "with a project"])
def test_on_abi_1_renames_and_links_end_as_they_do_outside(abi_1, wall, project, tmp_path, sections):
    outside = finish(PYTHON, "-c", MOVES, str(tmp_path)).stdout
    assert outside.count("done") == 7
    with Sandbox({"isolation": wall, **sections}) as box:
        for place in (".", "$HOME", box.run("echo ${TMPDIR:-/tmp}").text.strip()):
            done = box.run([PYTHON, "-c", MOVES, place])
            assert done.text == outside, (place, done.stderr)


@on_the_hosts_kernel
def test_on_abi_1_git_mv_works_and_is_undone(abi_1, wall, project):
    with Sandbox({"isolation": wall, "workspace": {}}) as box:
        assert box.run("mkdir docs && git mv README docs && git commit -qm Move").exit_code == 0
    assert git(project, "ls-files") == "docs/README\n"
    assert immure("undo", "last").returncode == 0
    assert (project / "README").read_text() == "hello\n" and not (project / "docs").exists()


@pytest.mark.slow
@on_the_hosts_kernel
@pytest.mark.parametrize("place", [".", "$HOME", "${TMPDIR:-/tmp}"])
def test_on_abi_1_cargo_builds_and_uv_installs(abi_1, wall, project, monkeypatch, place):
    if not (CLIENTS / "bin/cargo").exists():
        pytest.skip("needs the programs that `make clients` installs")
    monkeypatch.setenv("PATH", f"{CLIENTS}/bin:{SYSTEM_PATH}")
    with zipfile.ZipFile(wheel := project / "sample-1-py3-none-any.whl", "w") as archive:
        archive.writestr("sample.py", "print('installed')")
        archive.writestr("sample-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1\n")
        archive.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("sample-1.dist-info/RECORD", "")
    script = f"""cd {place} && cargo new -q --vcs none --lib one && cd one && cargo build -q --offline
        uv pip install -q --offline --python {PYTHON} --target . {wheel}
        {PYTHON} -m sample && ls target/debug/*.rlib"""
    with Sandbox({"isolation": wall, "workspace": {}, "files": {"read": [str(CLIENTS)]}}) as box:
        done = box.run(script, timeout=600)
        assert done.text == "installed\ntarget/debug/libone.rlib\n", done.stderr


@on_the_hosts_kernel
def test_on_abi_1_nothing_else_is_moved_or_linked(abi_1, wall, project, home, tmp_path):
    for folder in (shown := home / "within/shown", unseen := tmp_path / "unseen"):
        (folder / "inner").mkdir(parents=True)
        (folder / "file").write_text("dummy")
    (project / ".env").write_text("API_TOKEN=dummy-0123456789abcdef\n")
    attempt = "import os, sys; getattr(os, sys.argv[1])(*map(os.path.expandvars, sys.argv[2:]))"
    with Sandbox({"isolation": wall, "workspace": {}, "files": {"read": [str(shown)]}}) as box:

        def works(*arguments):
            return box.run([PYTHON, "-c", attempt, *map(str, arguments)]).exit_code == 0

        box.run("mkdir ~/a ~/b ~/empty && touch ~/a/own")
        for call in ("link", "rename"):
            for folder in (shown, unseen):
                assert not works(call, folder / "file", folder / "inner/file")
                assert not works(call, folder / "file", "$HOME/b/taken")
                assert not works(call, "$HOME/a/own", folder / "planted")
            assert not works(call, ".env", "$HOME/b/taken")
            assert not works(call, "$HOME/a/own", ".git/hooks/pre-commit")
            assert works(call, "$HOME/a/own", f"$HOME/b/{call}")
        assert not works("rename", shown, "$HOME/b/shown") and not works("rename", "$HOME/empty", shown)
        assert box.run(["cat", str(shown / "file")]).text == "dummy"
    for folder in (shown, unseen):
        assert sorted(path.name for path in folder.rglob("*")) == ["file", "inner"]


def test_on_abi_1_an_images_files_and_folders_are_moved(abi_1, tmp_path):
    layer = images.layer(images.file("srv/tree/inner/file", "text"), images.folder("opt"))
    name = images.Image(images.busybox(), layer, compress=bytes).write(tmp_path / "layout")
    # `mv` would copy at EXDEV, and the copy would be another file.
    script = "ln /srv/tree/inner/file /opt/link && mv /srv/tree /opt/tree && stat -c %h /opt/tree/inner/file && ls /srv"
    with Sandbox({"image": name}) as box:
        assert box.run(script).text == "2\n"


@pytest.mark.slow
def test_on_abi_1_a_micro_vm_starts_and_moves_files(abi_1, give_guest):
    with Sandbox(EMULATED) as box:
        assert box.run("mkdir a b && touch a/one && ln a/one b/two && mv a b && stat -c %h b/a/one").text == "2\n"


def test_the_mover_acts_only_within_the_folders_that_it_was_given(tmp_path):
    for name in ("given/a", "given/b", "other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_text(name)
    with launcher.current().start_init(op="mover") as mover:
        wire.send(mover, {"writable": [str(tmp_path / "given")], "seccomp": seccomp.for_the_broker().hex()})

        def ask(source, target, **request):
            descriptors = [os.open(each, os.O_PATH) for each in (source, target)]
            wire.send(mover, {"flags": 0, "new": "new", **request}, descriptors)
            wire.close_all(descriptors)
            return wire.read_trusted(mover)[0]["errno"]

        assert ask("other", "given/a", old="file") == ask("given/a", "other", old="file") == errno.EXDEV
        assert ask("other/file", "given/a") == ask("given/a/file", "other") == errno.EXDEV
        assert ask("given", "given/a", old="../other/file") == errno.EXDEV
        assert ask("given/a/file", "given/a", new=str(tmp_path / "other/new")) == errno.EXDEV
        assert ask("given/a", "given/b", old="file") == ask("given/b/new", "given/a") == 0
    assert os.listdir("other") == ["file"] and os.path.samefile("given/a/new", "given/b/new")


@on_the_hosts_kernel
def test_a_kernel_that_reports_abi_6_without_the_signal_scope_is_used_as_5(reporting, wall, monkeypatch):
    create = linux.landlock_create_ruleset

    def without_the_signal_scope(files, network, scopes):
        return create(files, network, scopes | 1 << 63 if scopes & 2 else scopes)  # No kernel knows that bit.

    reported = min(linux.landlock_abi(), 6)
    reporting(lambda: 6)
    assert landlock.abi() == reported
    landlock.abi.cache_clear()
    monkeypatch.setattr(linux, "landlock_create_ruleset", without_the_signal_scope)
    with Sandbox({"isolation": wall}) as box:
        assert box.run("true").exit_code == 0
    rules = next(entry["plan"]["landlock"] for entry in record() if "plan" in entry)
    assert (rules["abi"], rules["scopes"]) == (min(reported, 5), 0)


@pytest.mark.parametrize(
    ("code", "cause", "fix"),
    [
        (errno.ENOSYS, "was built without Landlock", "RHEL 9.6"),
        (errno.EOPNOTSUPP, "was started without it", "`lsm=`"),
        (errno.EPERM, "Operation not permitted", "in a container"),
    ],
)
def test_without_landlock_nothing_starts_and_the_error_says_why(reporting, code, cause, fix):
    def refuse():
        raise OSError(code, os.strerror(code))

    reporting(refuse)
    with pytest.raises(HostUnsupported, match=cause) as raised:
        Sandbox({"isolation": "process"})
    assert fix in raised.value.fix and "5.14" not in raised.value.fix


@pytest.mark.parametrize("isolation", ["container", "process"])
def test_a_project_is_written_without_the_seccomp_flags_of_linux_5_19_and_6_6(project, isolation):
    command = [*LINUX_5_15, *IMMURE, "run", "--isolation", isolation]
    done = finish(*command, "--", "sh", "-c", "mkdir made && mv README made && echo more >>made/README")
    assert done.returncode == 0, done.stderr
    assert (project / "made/README").read_text() == "hello\nmore\n"


@pytest.mark.parametrize(
    ("restarts", "is_read_first", "names", "made", "errors"),
    [
        pytest.param(True, True, ["one"], ["one"], [0], id="a finished call is not made twice"),
        pytest.param(True, False, ["one"], ["one"], [0], id="an unfinished one is made afresh"),
        pytest.param(False, True, ["one", "one"], ["one"], [errno.EINTR, 0], id="a retry gets the result"),
        pytest.param(False, True, ["one", "two"], ["one", "two"], [errno.EINTR, 0], id="another path does not"),
        pytest.param(False, False, ["one", "two"], ["two"], [errno.EINTR, 0], id="reused memory is not acted on"),
    ],
)
def test_before_linux_5_19_a_signal_interrupts_a_call_that_is_being_answered(
    restarts, is_read_first, names, made, errors
):
    program, numbers = seccomp.handing_over([syscalls.HandOver("mkdirat", "")], [])
    seen, interrupted = [], []

    def interrupt(call):
        if not interrupted:
            interrupted.append(call)
            caller.send_signal(signal.SIGUSR1)
            assert select.select([listener.descriptor], [], [], 60)[0]  # Its next call has arrived.

    def handle(call):
        if not is_read_first:
            interrupt(call)
        seen.append(call.text(call.arguments[1]).decode())
        interrupt(call)
        return 0

    ours, theirs = wire.pair()
    command = [*LINUX_5_15, sys.executable, "-B", "-c", CALLER, program.hex(), *numbers, str(restarts), *names]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE) as caller:
        ours.settimeout(60)
        listener = calls.Listener(wire.receive(ours)[1][0], numbers, {"mkdirat": handle})
        try:
            listener.answer_next()
            listener.answer_next()
        finally:
            os.close(listener.descriptor)
        assert (seen, [int(line) for line in caller.stdout]) == (made, errors)
