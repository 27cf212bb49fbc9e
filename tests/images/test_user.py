"""A user other than root is held to the image's owners and modes, whoever the caller is."""

import pytest
from support.images import file, folder

from immure import PolicyError, Task
from immure.walls.rootfs import image_user
from immure.workspace import subordinate_ids

APP = {"uid": 1000, "gid": 1001}
FILES = (
    file("etc/secret", "private", mode=0o600),
    file("etc/team", "shared", mode=0o640, gid=1001),
    file("etc/staffs", "shared", mode=0o640, gid=50),
    file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:other,app\n"),
    folder("root", mode=0o700),
    file("root/note", "private", mode=0o644),
    folder("srv/app", mode=0o755, **APP),
    file("srv/app/own", "mine", mode=0o600, **APP),
    file("srv/app/roots", "private", mode=0o600),
    folder("srv/app/fixed", mode=0o755),
    file("srv/app/fixed/code", "code", mode=0o644),
    folder("var/drop", mode=0o1777),
    file("var/drop/roots", "kept", mode=0o644),
)
FORBIDDEN = (
    "grep private /etc/secret",
    "chmod 644 /etc/secret; grep private /etc/secret",
    "grep private /root/note",
    "chmod 644 /srv/app/roots; grep private /srv/app/roots",
    "ls /root | grep note",
    "echo x >> /etc/passwd",
    "echo x >> /etc/team",
    "chmod 777 /bin/busybox",
    "touch /new",
    "touch /srv/app/fixed/new",
    "rm /srv/app/fixed/code",
    "rm /var/drop/roots",
    "mv /srv /moved",
)
ALLOWED = (
    "grep shared /etc/team && grep shared /etc/staffs",
    "echo x >> /srv/app/own && mv /srv/app/own /srv/app/moved",
    "touch /var/drop/new ~/new here /tmp/new",
)


def succeeding(box, scripts):
    return [script for script in scripts if box.run(script).exit_code == 0]


def test_root_can_do_all_of_it(named, sandbox):
    assert succeeding(sandbox(named(*FILES)), (*ALLOWED, *FORBIDDEN)) == [*ALLOWED, *FORBIDDEN]


@pytest.mark.parametrize("how", ["policy", "image", "with a workspace", "without subordinate ids"])
def test_another_user_is_held_to_the_modes(named, sandbox, tmp_path, monkeypatch, how):
    sections = {} if how == "image" else {"user": "app"}
    if how == "with a workspace":
        (tmp_path / "project").mkdir()
        sections["workspace"] = {"path": str(tmp_path / "project")}
    if how == "without subordinate ids":
        monkeypatch.setattr(subordinate_ids, "find", lambda: None)
    box = sandbox(named(*FILES, User="app" if how == "image" else ""), **sections)
    assert succeeding(box, (*ALLOWED, *FORBIDDEN)) == list(ALLOWED)


@pytest.mark.parametrize("has_one_id", [False, True])
def test_the_modes_hold_after_a_rollback_and_in_a_fork(named, sandbox, monkeypatch, has_one_id):
    if has_one_id:
        monkeypatch.setattr(subordinate_ids, "find", lambda: None)
    box = sandbox(named(*FILES), user="app")
    box.run("echo kept > ~/note")
    box.rollback(box.checkpoint())
    with box.fork() as fork:
        for each in (box, fork):
            assert each.files.read("/home/app/note") == b"kept\n"
            assert succeeding(each, (*ALLOWED, *FORBIDDEN)) == list(ALLOWED)


def test_a_grant_beneath_a_closed_folder_is_reached(named, sandbox, tmp_path):
    (shown := tmp_path / "shown").mkdir()
    (shown / "note").write_text("granted")
    box = sandbox(
        named(folder(tmp_path.parts[1] + "/" + tmp_path.parts[2], mode=0o700)), user="app", files={"read": [str(shown)]}
    )
    assert box.run(["cat", f"{shown}/note"]).text == "granted"


def test_a_child_cannot_become_root(named):
    with Task({"image": named(*FILES), "user": "app"}) as task:
        with task.delegate({}) as child, child.sandbox() as box:
            assert box.run("id -un").text == "app\n"
        with pytest.raises(PolicyError, match="only the user app"), task.delegate({"user": "root"}) as child:
            child.sandbox()


def test_what_cannot_be_enforced_is_refused(named, sandbox, monkeypatch):
    monkeypatch.setattr(subordinate_ids, "find", lambda: None)
    monkeypatch.setattr(image_user, "MAX_PLACES", 2)
    with pytest.raises(PolicyError, match="can be enforced"):
        sandbox(named(*FILES), user="app")
