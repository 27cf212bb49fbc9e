"""Metadata on files, and the entries in watch events."""

import json
import os

import pytest
from support import eventually
from support.serving import toml

FILES = "/filesystem.Filesystem"


@pytest.fixture
def box(server):
    made = server.create()
    yield made
    server.api("DELETE", f"/sandboxes/{made.id}")


def write(box, path, content=b"text", **metadata):
    return box.ask("POST", f"/files?path={path}", content, **{f"x_metadata_{k}": v for k, v in metadata.items()})


def metadata_of(box, path):
    return box.call(f"{FILES}/Stat", path=path).json["entry"].get("metadata")


def python(box, code):
    box.ask("POST", "/files?path=/tmp/code.py", f"import os\n{code}".encode())
    ran = box.run("python3 /tmp/code.py")
    assert ran.exit_code == 0, ran.output
    return ran.output


def test_metadata_follows_its_file_until_an_upload_replaces_it(server, box):
    assert write(box, "a/note", Author="Ada", empty="").json[0]["metadata"] == {"author": "Ada", "empty": ""}
    assert box.call(f"{FILES}/Move", source="a/note", destination="/tmp/note").status == 200
    assert box.call(f"{FILES}/Move", source="/tmp/note", destination="a/moved").status == 200
    server.api("POST", f"/sandboxes/{box.id}/pause", {"memory": False})
    server.api("POST", f"/sandboxes/{box.id}/connect", {})
    listed = box.call(f"{FILES}/ListDir", path="a").json["entries"]
    assert [each["metadata"] for each in listed] == [{"author": "Ada", "empty": ""}]
    write(box, "a/moved", stage="2")
    assert metadata_of(box, "a/moved") == {"stage": "2"}
    write(box, "a/moved")
    assert metadata_of(box, "a/moved") is None


def test_the_workload_shares_metadata_and_keeps_its_other_attributes(box):
    write(box, "note", author="Ada")
    code = "os.setxattr('note', 'user.e2b.raw', b'\\xff'); os.setxattr('note', 'user.own', b'1')"
    assert python(box, f"{code}; print(os.getxattr('note', 'user.e2b.author'))") == "b'Ada'\n"
    assert metadata_of(box, "note") == {"author": "Ada", "raw": "\ufffd"}
    write(box, "note")
    assert python(box, "print(os.listxattr('note'))") == "['user.own']\n"


def test_the_longest_details_fit_in_a_listing(box):
    code = """
for n in range(20):
    open(name := f"{n:02}" + "\\1" * 250, "w").close()
    os.setxattr(name, "user.e2b.full", b"\\1" * 4000)
    os.setxattr(name, "user.e2b.over", b"\\1" * 30000)
    os.symlink("\\1" * 4000, name + "-")
"""
    python(box, f"os.mkdir('a'); os.chdir('a'){code}")
    listed = box.call(f"{FILES}/ListDir", path="a").json["entries"]
    assert [each.get("metadata") for each in listed] == [{"full": "\1" * 4000}, None] * 20
    assert listed[1]["symlinkTarget"] == "/home/user/a/" + "\1" * 4000


@pytest.mark.parametrize("bad", [{"": "a"}, {"k" * 247: "a"}, {"k": "é"}, {"k": "a\tb"}, {"k": "a" * 4087}])
def test_bad_metadata_changes_nothing(box, bad):
    assert write(box, "note", b"old", k="a" * 4086).status == 200
    assert write(box, "note", b"new", **bad).status == 400
    assert (box.ask("GET", "/files?path=note").body, metadata_of(box, "note")) == (b"old", {"k": "a" * 4086})


def test_events_carry_entries_only_on_request_and_while_the_file_exists(box):
    write(box, "a/b/note", author="Ada")
    plain, full = (
        box.call(f"{FILES}/CreateWatcher", path="a", recursive=True, includeEntry=on) for on in (False, True)
    )

    def next_events(watcher):
        return eventually(lambda: box.call(f"{FILES}/GetWatcherEvents", **watcher.json).json["events"])

    box.run("echo >> a/b/note")
    assert next_events(plain) == [{"name": "b/note", "type": "EVENT_TYPE_WRITE"}]
    assert [each["entry"] for each in next_events(full)] == [box.call(f"{FILES}/Stat", path="a/b/note").json["entry"]]
    box.run("rm a/b/note")
    assert next_events(full) == [{"name": "b/note", "type": "EVENT_TYPE_REMOVE"}]


@pytest.mark.slow
def test_a_wall_without_attributes_refuses_metadata_and_loses_nothing(serve, tmp_path, wall):
    box = serve("-p", toml(tmp_path, "policy", more=f"isolation = '{wall}'\n[vm]\nemulate = true")).create()
    assert write(box, "old", b"old").status == 200
    statuses = [write(box, name, b"new", author="Ada").status for name in ("old", "new")]
    found = statuses, box.run("cat *").output, metadata_of(box, "old")
    assert found == (([200, 200], "newnew", {"author": "Ada"}) if wall == "container" else ([501, 501], "old", None))


def test_metadata_reaches_a_granted_folder_and_none_is_read_beyond_the_grants(serve, tmp_path, wall):
    for name in ("granted", "private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "note").touch()
        os.setxattr(tmp_path / name / "note", "user.e2b.secret", name.encode())
    more = f"isolation = '{wall}'\n[vm]\nemulate = true\n[files]\nwrite = [{json.dumps(f'{tmp_path}/granted')}]"
    box = serve("-p", toml(tmp_path, "policy", more=more)).create()
    assert b'"secret"' not in box.call(f"{FILES}/Stat", path=f"{tmp_path}/private/note").body
    if wall == "container":
        assert metadata_of(box, f"{tmp_path}/granted/note") == {"secret": "granted"}
        assert write(box, f"{tmp_path}/granted/note", author="Ada").status == 200
        assert os.listxattr(tmp_path / "granted/note") == ["user.e2b.author"]


@pytest.mark.parametrize("content", ["é".encode(), b"\xff\0"])
def test_a_forms_plain_field_is_uploaded_as_it_is_with_its_metadata(box, content):
    form = b'--edge\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + content + b"\r\n--edge--\r\n"
    headers = {"content_type": "multipart/form-data; boundary=edge", "x_metadata_k": "v"}
    assert [box.ask("POST", path, form, **headers).status for path in ("/files", "/files?path=note")] == [400, 200]
    assert (box.ask("GET", "/files?path=note").body, metadata_of(box, "note")) == (content, {"k": "v"})


@pytest.mark.slow
def test_metadata_outlasts_a_restart_and_reaches_a_snapshots_sandboxes(serve):
    first = serve()
    box = first.create()
    write(box, "note", author="Ada")
    first.stop()
    box.server = second = serve()
    assert second.api("POST", f"/sandboxes/{box.id}/connect", {}).status in (200, 201)
    assert metadata_of(box, "note") == {"author": "Ada"}
    snapshot = second.api("POST", f"/sandboxes/{box.id}/snapshots", {}).json
    assert metadata_of(second.create(templateID=snapshot["snapshotID"]), "note") == {"author": "Ada"}
