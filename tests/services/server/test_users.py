"""The user that a request names: switched to in an image with several ids, and otherwise the same one or refused."""

import base64
import os

import pytest
from support import eventually, images
from support.images import file, folder
from support.serving import Server, toml

from immure.walls.rootfs import ids

HAS_RANGE = ids.find() is not None and (os.geteuid() == 0 or os.path.exists("/usr/bin/newuidmap"))
with_range = pytest.mark.skipif(not HAS_RANGE, reason="the caller has no subordinate ids")

PASSWD = "root:x:0:0::/root:/bin/sh\napp:x:1000:50::/home/app:/bin/sh\nhomeless:x:7:7::/none:/bin/sh\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("uvicorn")
    templates = tmp_path_factory.mktemp("templates")
    accounts = images.layer(
        file("etc/passwd", PASSWD),
        file("etc/group", "root:x:0:\nstaff:x:50:\n"),
        folder("root", mode=0o700),
        file("root/secret", "private"),
        folder("home/app", uid=1000, gid=50),
    )
    for name, default, more in (("root", "", ""), ("app", "app", ""), ("bound", "", "user = 'app'")):
        image = images.Image(images.busybox(), accounts, compress=bytes, User=default).write(templates / name)
        toml(templates, name, more=f"image = '{image}'\n{more}")
    with Server("--templates", templates, folder=tmp_path_factory.mktemp("server")) as running:
        yield running


def acting_as(user):
    return {"authorization": "Basic " + base64.b64encode(f"{user}:".encode()).decode()}


def call(box, user, method, **message):
    route = f"/filesystem.Filesystem/{method}"
    return box.ask("POST", route, message, content_type="application/json", **acting_as(user))


@with_range
def test_a_command_runs_as_the_named_user_in_their_home(server):
    box = server.create(templateID="root")
    expected = {"root": "0 /home/user", "user": "0 /home/user", "app": "1000 /home/app", "homeless": "7 /"}
    assert {user: box.run("echo $(id -u) $PWD", **acting_as(user)).output.strip() for user in expected} == expected
    refused = box.run("true", **acting_as("stranger")).error
    assert (refused["code"], "no user `stranger`" in refused["message"]) == ("unauthenticated", True)
    assert box.ask("GET", "/files?path=a&username=a:b:c").status == 400


@with_range
def test_file_calls_have_the_users_rights_and_show_true_owners(server):
    box = server.create(templateID="root")
    assert (
        box.ask("POST", "/files?path=a/note&username=app", b"text", x_metadata_k="v").json[0]["path"]
        == "/home/app/a/note"
    )
    box.run("cd /home/app/a; touch by-root numbered; chown 77:78 numbered")
    listed = call(box, "app", "ListDir", path="~/a").json["entries"]
    assert [(each["owner"], each["group"], each.get("metadata")) for each in listed] == [
        ("root", "root", None),
        ("app", "staff", {"k": "v"}),
        ("77", "78", None),
    ]
    for user, status in (("app", 403), ("root", 200)):
        assert box.ask("GET", f"/files?path=/root/secret&username={user}").status == status
        assert box.ask("POST", f"/files?path=/root/new&username={user}", b"").status == status
        for method, path in (("Stat", "/root/secret"), ("ListDir", "/root"), ("CreateWatcher", "/root")):
            assert call(box, user, method, path=path).status == status
        assert call(box, user, "MakeDir", path="/root/made").status == status
        assert call(box, user, "Move", source="/root/new", destination="/root/moved").status == status
        assert call(box, user, "Remove", path="/root/secret").status == status


@with_range
def test_another_users_watch_names_owners(server):
    box = server.create(templateID="root")
    watcher = call(box, "app", "CreateWatcher", includeEntry=True).json
    call(box, "app", "MakeDir", path="made")
    entry = eventually(lambda: call(box, "app", "GetWatcherEvents", **watcher).json["events"])[0]["entry"]
    assert (entry["path"], entry["owner"]) == ("/home/app/made", "app")


@with_range
def test_root_leaves_an_images_default_user_but_not_a_policys(server):
    free, bound = (server.create(templateID=name) for name in ("app", "bound"))
    assert [box.run("id -u", **acting_as("root")).output for box in (free, bound)] == ["0\n", "1000\n"]
    assert [bound.run("true", **acting_as(user)).error["code"] for user in ("0", "homeless")] == [
        "permission_denied"
    ] * 2


def test_with_one_id_root_is_the_same_user_and_others_are_refused(server):
    box = server.create()
    assert [box.run("whoami", **acting_as(user)).output for user in ("user", "root")] == ["user\n"] * 2
    assert call(box, "root", "MakeDir", path="made").json["entry"]["owner"] == "user"
    for user in ("nobody", "stranger"):
        refused = call(box, user, "Stat", path="made")
        assert (refused.status, "only one user" in refused.json["message"]) == (501, True)
