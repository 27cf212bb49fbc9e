"""`user=`: commands and file operations act as another of the sandbox's users, or are refused."""

import asyncio
import os
import signal
import subprocess

import pytest
from support import IMMURE, immure, record
from support.images import file, folder, symlink

from immure import AsyncSandbox, Denied, HostUnsupported, PolicyError, Sandbox, Task
from immure.errors import UnknownUser
from immure.walls.rootfs import ids, one_user
from immure.workspace import subordinate_ids

HAS_RANGE = ids.find() is not None and (os.geteuid() == 0 or os.path.exists("/usr/bin/newuidmap"))
with_range = pytest.mark.skipif(not HAS_RANGE, reason="the caller has no subordinate ids")

APP = {"uid": 1000, "gid": 1001}
FILES = (
    file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:other,app\n"),
    file("etc/secret", "private", mode=0o600),
    folder("root", mode=0o700),
    folder("root/open", mode=0o777),
    folder("root/open/inner", mode=0o777),
    file("root/open/note", "private"),
    folder("home/app", **APP),
    symlink("home/app/secret", "/etc/secret"),
    symlink("home/app/way", "/root/open"),
)
WHO = "echo $(id -u) $(id -g) $(id -G) $HOME $USER"


@pytest.fixture
def box(named, sandbox):
    return sandbox(named(*FILES))


@with_range
def test_a_command_gets_the_users_ids_groups_and_home(box):
    expected = {
        None: "0 0 0 /root root",
        "app": "1000 1001 1001 50 /home/app app",
        1000: "1000 1001 1001 50 /home/app app",
        "app:staff": "1000 50 50 /home/app app",
        "77": "77 0 0 / 77",
    }
    assert {user: box.run(WHO, user=user).text.strip() for user in expected} == expected
    assert box.run("echo $HOME >/dev/stdout", user="app", env={"HOME": "/given"}).text == "/given\n"
    assert set(box.run("grep -E 'Cap(Eff|Prm|Amb)' /proc/self/status", user="app").text.split()[1::2]) == {"0" * 16}
    assert box.run("su app -c 'echo switched >/dev/stdout'").text == "switched\n"
    missing = box.run(["missing"], user="app")
    assert missing.exit_code == 127 and b"missing: command not found" in missing.stderr
    assert box.spawn('echo $(id -u) >"$(tty)"', user="app", pty=True).wait(30).text.strip() == "1000"


@with_range
def test_an_account_that_was_just_added_runs_reads_and_writes(box):
    with pytest.raises(UnknownUser, match="the sandbox has no user `new`"):
        box.run("true", user="new")
    box.run("echo new:x:1234:1234::/home/new:/bin/sh >>/etc/passwd; mkdir /home/new; chown new /home/new", check=True)
    box.files.write("/home/new/deep/note", "mine", mode=0o600, user="new")
    assert box.run("stat -c %U ~/deep ~/deep/note", user="new").text.split() == ["new", "new"]
    assert box.files.read("/home/new/deep/note", user="new") == b"mine"
    with pytest.raises(PermissionError):
        box.files.read("/home/new/deep/note", user="app")


@with_range
def test_modes_bind_every_file_operation(box, tmp_path):
    (tmp_path / "given").write_text("given")
    files = box.files
    for attempt in (
        lambda user: files.read("/home/app/secret", user=user),
        lambda user: files.read("/home/app/way/note", user=user),
        lambda user: files.list("/root", user=user),
        lambda user: files.stat("/root/open", user=user),
        lambda user: files.download("/etc/secret", tmp_path / "taken", user=user),
        lambda user: files.upload(tmp_path / "given", "/etc/given", user=user),
        lambda user: files.write("/etc/motd", "changed", user=user),
        lambda user: files.remove("/etc/motd", user=user),
    ):
        with pytest.raises(PermissionError):
            attempt("app")
        attempt("root")
    files.upload(tmp_path / "given", "/home/app/given", user="app")
    assert box.run("stat -c %u:%g /home/app/given").text == "1000:1001\n"


@with_range
def test_one_user_cannot_reach_anothers_processes_or_folders(box):
    other = box.spawn("echo ready; exec sleep 100", user="77", env={"NOTE": "private"})
    next(other.stream())
    attempts = [f"grep private /proc/{other.pid}/environ", f"echo >/proc/{other.pid}/fd/1", f"kill -0 {other.pid}"]
    assert [box.run(each, user="77").exit_code for each in attempts] == [0, 0, 0]
    assert all(box.run(each, user="app").exit_code for each in attempts)
    with pytest.raises(PermissionError):
        box.files.read(f"/proc/{other.pid}/environ", user="app")
    for user, is_allowed in (("app", False), ("root", True)):
        assert (box.run("cat note", cwd="/home/app/way", user=user).exit_code == 0) == is_allowed
        assert (box.run("mv /root/open/inner /root/open/moved", user=user).exit_code == 0) == is_allowed
    other.signal(signal.SIGTERM)
    assert other.wait(30).exit_code == 143


@with_range
def test_a_time_out_ends_another_users_processes(box):
    assert box.run("setsid sleep 100 & sleep 100", user="app", timeout=0.2).ended == "time"
    assert not box.run("grep -l '(sleep) [RS]' /proc/[0-9]*/stat").stdout


@with_range
def test_an_images_user_is_only_a_default(named, sandbox):
    box = sandbox(named(*FILES[:2], User="app"))
    assert box.run(f"{WHO}; touch ~/new here", check=True).text == "1000 1001 1001 50 /home/app app\n"
    with pytest.raises(PermissionError):
        box.files.read("/etc/secret")
    assert box.files.read("/etc/secret", user="root") == b"private"
    assert box.run(WHO, user="root").text == "0 0 0 /root root\n"


@with_range
def test_another_user_gets_further_descriptors(named):
    command = [*IMMURE, "run", "--image", named(User="app"), "--fd", "3", "--", "sh", "-c", "id -un >/dev/fd/3"]
    done = subprocess.run(["sh", "-c", '"$@" 3>&1 >/dev/null', "sh", *command], capture_output=True, text=True)
    assert done.stdout == "app\n"


def test_a_user_that_a_policy_names_is_not_escaped(named):
    with Task({"image": named(*FILES), "user": "app"}) as task:
        for box in (task.sandbox(), task.delegate({}).sandbox()):
            assert box.run("id -u", user="1000").text == "1000\n"
            for user in ("root", 0, "app:root"):
                with pytest.raises(Denied, match="only the user app"):
                    box.run("true", user=user)
                with pytest.raises(Denied, match="only the user app"):
                    box.files.read("/etc/secret", user=user)
    assert any(each.get("decision") == "deny" and each.get("uid") == 0 for each in record(task.id))


@with_range
def test_rules_and_the_record_see_the_user_however_it_is_spelt(named, sandbox, tmp_path):
    actions = '[Action::"command.start", Action::"files.read"]'
    rule = f'forbid(principal, action in {actions}, resource) when {{ context.user == "root" && context.uid == 0 }};'
    (tmp_path / "rules.cedar").write_text(rule)
    box = sandbox(named(User="app"), rules=[str(tmp_path / "rules.cedar")])
    box.run("true", check=True)
    box.files.read("/etc/motd", user="77:50")
    for attempt in (lambda: box.run("true", user=0), lambda: box.files.read("/etc/motd", user="root:staff")):
        with pytest.raises(Denied):
            attempt()
    chosen = [(each["user"], each["uid"], each["gid"], each["decision"]) for each in record() if "gid" in each]
    assert chosen == [("77", 77, 50, "allow"), ("root", 0, 0, "deny"), ("root", 0, 50, "deny")]


@with_range
def test_asyncio_a_connected_handle_and_exec_switch_too(named):
    async def check():
        async with AsyncSandbox({"image": named(*FILES)}) as box:
            await box.files.write("/home/app/note", "", user="app")
            assert (await box.run("stat -c %U ~/note; id -un", user="app")).text == "app\napp\n"
            await asyncio.to_thread(connect, box.task.id)

    def connect(task):
        assert immure("exec", task, "--user", "app", "--", "id", "-un").stdout == "app\n"
        with Sandbox.connect(task) as handle:
            assert handle.run("id -un", user="app").text == "app\n"
            assert handle.files.read("/etc/secret") == b"private"
            with pytest.raises(PermissionError):
                handle.files.read("/etc/secret", user="app")
            with pytest.raises(UnknownUser):
                handle.run("true", user="nobody-here")

    asyncio.run(check())


def test_a_sandbox_with_one_user_says_why(named, sandbox, tmp_path, monkeypatch):
    with Sandbox() as plain:
        assert plain.run("true", user=os.geteuid()).exit_code == 0
        with pytest.raises(HostUnsupported, match="it has no image"):
            plain.run("true", user="77")
    (tmp_path / "shared").mkdir()
    writing = sandbox(named(), files={"write": [str(tmp_path / "shared")]})
    monkeypatch.setattr(subordinate_ids, "find", lambda: None)
    for box, reason in ((writing, "writes to a host folder"), (sandbox(named()), "no subordinate ids")):
        assert box.run("id -u", user="root").text == "0\n"
        with pytest.raises(HostUnsupported, match=reason):
            box.run("true", user="app")
        with pytest.raises(HostUnsupported, match=reason):
            box.files.write("/new", "", user="app")


@with_range
def test_several_users_change_nothing_about_a_granted_file(named, sandbox, tmp_path, monkeypatch):
    (shown := tmp_path / "shown").mkdir(0o755)
    (note := shown / "note").write_text("granted")
    files = {"read": [str(shown)]}
    note.chmod(0o600)
    box = sandbox(named(), files=files)
    assert [box.run(["cat", note], user=user).text for user in ("root", "app")] == ["granted", ""]
    assert sandbox(named(User="app"), files=files).run(["cat", note]).text == "granted"
    if os.geteuid() == 0:
        os.chown(note, 1000, 1001)
        assert [box.run(["cat", note], user=user).text for user in ("root", "app")] == ["", ""]
        os.chown(note, 0, 0)
        note.chmod(0)
        assert sandbox(named(), files=files).run(["cat", note]).exit_code
    note.chmod(0o644)
    assert sandbox(named(User="app"), files=files).run(["cat", note], user="77").text == "granted"
    monkeypatch.setattr(one_user, "MAX_ENTRIES", 0)
    with pytest.raises(HostUnsupported, match="too many files"):
        sandbox(named(User="app"), files=files).run("true", user="77")


@pytest.mark.slow
@with_range
def test_saved_files_stay_their_users(named, tmp_path):
    (tmp_path / "shared").mkdir()
    writing = {"files": {"write": [str(tmp_path / "shared")]}}
    for name, policy in {"root": {}, "app": {"user": "app"}, "one": {"user": "app", **writing}}.items():
        with Sandbox({"image": named(*FILES[:2], FILES[6]), **policy}) as box:
            box.files.write("/home/app/note", "kept", mode=0o600, user="app")
            box.save(name)
    for name, policy in (("root", writing), ("app", None), ("one", {})):
        with Sandbox.resume(name, policy) as box:
            box.run("echo more >>/home/app/note", check=True)
    with pytest.raises(HostUnsupported, match="several owners"):
        Sandbox.resume("app", writing)


@with_range
def test_a_malformed_user_is_refused(box):
    for user, error in (("", ValueError), ("a:b:c", ValueError), ("app\n", ValueError), (True, TypeError)):
        with pytest.raises(error, match="USER:GROUP"):
            box.run("true", user=user)
    for user in (70000, "app:70000", -1, "app:missing"):
        with pytest.raises(PolicyError):
            box.files.read("/etc/secret", user=user)


def test_roots_range_must_be_nobody_elses(monkeypatch):
    first = ids._FIRST_FOR_ROOT
    for path, row, is_taken in (
        ("/etc/subuid", ["other", "100000", "65536"], False),
        ("/etc/subuid", ["other", str(first - 10), "11"], True),
        ("/etc/passwd", ["other", "x", str(first + 5), "1"], True),
    ):
        monkeypatch.setattr(ids, "_rows", lambda _, row=row: [row])
        assert ids._has_roots_ids(path) == is_taken
