"""What a saved state brings back: private files behind each wall, host folders, and an image's layer."""

import asyncio
import os
import shutil
import stat

import pytest
from support import eventually, images, immure, record, slow_elsewhere
from support.machines import behind
from support.processes import Sleeper

from immure import AsyncSandbox, HostUnsupported, ImmureError, PolicyError, Sandbox, state
from immure.walls.rootfs import ids

FURNISH = """set -e; for place in . ~ "${TMPDIR:-/tmp}"; do (cd "$place"; mkdir -p made/deep made/closed; cd made
echo one > deep/file; ln deep/file twin; ln -s /nowhere link; echo two > closed/file; echo three > unreadable
echo odd > "$(printf 'new\\nline\\377')"; truncate -s 1G sparse; chmod 751 twin; chmod 0 unreadable closed); done"""
SURVEY = """set -e; for place in . ~ "${TMPDIR:-/tmp}"; do (cd "$place/made"; stat -c '%a' unreadable
chmod 500 closed unreadable; find . ! -type d -printf '%p %y %m %n %s %T@ %l\\n' | sort | cat -v
cat twin closed/file unreadable; chmod 0 closed unreadable); done"""


@slow_elsewhere
def test_private_files_come_back_as_they_were_and_processes_do_not(wall, sh):
    sleeper = Sleeper()
    with Sandbox(behind(wall)) as box:
        sh(box, f"{FURNISH}; {sleeper.daemon} >&- 2>&-")
        before, saved = sh(box, SURVEY), box.save("kept")
        sh(box, "echo later > later")
    assert (saved.name, saved.task, saved.workspace) == ("kept", box.task.id, None) and 0 < saved.size < 1 << 20
    for _ in range(2):
        with Sandbox.resume("kept") as again:
            assert sh(again, SURVEY) == before and again.task.policy.isolation == wall
            sh(again, "test ! -e later && echo changed > made/twin && ! cat /proc/[0-9]*/comm | grep -x sleep")
    first, second = record(again.task.id)[:2]
    assert again.task.id != box.task.id and first["operation"] == "task.start"
    assert [second[key] for key in ("operation", "resource", "of", "id")] == [
        "task.resume",
        "kept",
        saved.task,
        saved.id,
    ]


def test_the_async_sandbox_saves_and_resumes():
    async def job():
        async with AsyncSandbox() as box:
            await box.files.write("note", "kept")
            await box.save("kept")
        async with await AsyncSandbox.resume("kept") as again:
            return await again.files.read("note")

    assert asyncio.run(job()) == b"kept"


@slow_elsewhere
def test_a_live_workspace_and_a_kept_home_are_used_where_they_are(wall, project, save_after, sh, monkeypatch):
    policy = {**behind(wall), "workspace": {}, "files": {"home": "own"}}
    save_after('echo one > first; echo home > ~/note; echo tmp > "${TMPDIR:-/tmp}/note"', policy)
    (project / "first").write_text("edited\n")
    monkeypatch.chdir(project.parent)
    with Sandbox.resume("kept") as again:
        assert sh(again, 'cat first ~/note "${TMPDIR:-/tmp}/note"; echo two > second') == "edited\nhome\ntmp\n"
    assert [each.path for each in again.undo()] == ["second"]
    assert (project / "first").exists() and not (project / "second").exists()


@pytest.mark.slow
def test_a_read_only_workspace_stays_so(project, save_after, sh):
    save_after("echo kept > ~/note", {"workspace": {"mode": "readonly"}})
    with Sandbox.resume("kept") as again:
        assert sh(again, "cat README ~/note; ! touch new") == "hello\nkept\n"


@pytest.mark.slow
def test_a_workspace_that_a_link_has_replaced_is_refused(project, save_after, tmp_path):
    save_after("true", {"workspace": {}})
    project.rename(tmp_path / "moved")
    project.symlink_to(tmp_path / "moved")
    with pytest.raises(PolicyError, match="a link has taken its place"):
        Sandbox.resume("kept")
    Sandbox.resume("kept", {"workspace": {"path": str(tmp_path / "moved")}}).close()


@pytest.mark.slow
def test_a_hostile_tree_leads_nowhere(sh, store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("the host's")
    with Sandbox() as box:
        sh(box, f"ln -s {outside} folder; ln -s {outside}/file file; cp /bin/true program; chmod 6755 program || :")
        box.save("kept")
        sh(box, "mkdir -p $(printf 'd/%.0s' $(seq 300))")
        with pytest.raises(ImmureError, match="folders deep"):
            box.save("kept")
    modes = [os.lstat(f"{top}/{name}").st_mode for top, _, names in os.walk(store) for name in names]
    assert not any(mode & (stat.S_ISUID | stat.S_ISGID) for mode in modes)
    with Sandbox.resume("kept") as again:
        assert sh(again, "readlink folder; ./program; ! cat file && ! test -e d") == f"{outside}\n"
    assert immure("saved", "remove", "kept").returncode == 0
    assert (outside / "file").read_text() == "the host's" and not os.listdir(store)


@slow_elsewhere
def test_no_workload_reaches_a_saved_state(wall, save_after, store, tmp_path, monkeypatch, request):
    (shared := tmp_path / "shared").mkdir()
    (shared / "control").write_text("seen")
    monkeypatch.setenv("IMMURE_HOME", str(shared / "state"))
    if wall == "microvm":
        request.getfixturevalue("give_guest")()
    save_after("echo private > note", behind(wall))
    manifest = f"{state.folder()}/saved/kept/state.json"
    try:
        box = Sandbox({**behind(wall), "files": {"write": [str(shared)]}})
    except HostUnsupported:
        assert wall == "process"  # It cannot hide a folder within a grant, so it does not start.
        return
    with box:
        assert box.run(f"cat {shared}/control && echo more >> {shared}/control").exit_code == 0
        for script in (f"cat {manifest}", f"echo >> {manifest}", f"mkdir -p {state.folder()}/saved/forged"):
            assert box.run(script).exit_code, script


def _image(place, text):
    return images.Image(images.busybox(), images.layer(images.file("version", text)), compress=bytes).write(place)


@pytest.mark.parametrize("wall", ["container", pytest.param("microvm", marks=pytest.mark.slow)])
def test_a_layer_comes_back_on_the_very_image_that_it_had(wall, save_after, sh, tmp_path):
    name = _image(tmp_path / "layout", "old\n")
    owned = "mkdir -m 700 /closed; echo own > /closed/file; chown -R app:app /closed"
    survey = "cat /version /added /closed/file; stat -c %u /closed/file; test ! -e /etc/motd"
    with Sandbox({"image": name, **behind(wall)}) as box:
        before = sh(box, f"echo new > /added; rm /etc/motd; {owned}; {survey}")
        box.save("kept")
    assert _image(tmp_path / "layout", "newer\n") == name
    with Sandbox({"image": name}) as fresh:
        assert sh(fresh, "cat /version") == "newer\n"
    pruned = immure("image", "prune")
    assert "`kept` needs it" in pruned.stderr and pruned.stderr.count("removed") == 1
    (tmp_path / "layout").rename(tmp_path / "away")
    with Sandbox.resume("kept") as again:
        assert sh(again, survey) == before and before.startswith("old\nnew\nown\n")
    assert immure("saved", "remove", "kept").returncode == 0
    assert "removed" in immure("image", "prune").stderr


@pytest.mark.slow
def test_an_image_that_left_the_cache_is_fetched_by_its_digest(save_after, sh, tmp_path):
    save_after("echo new > /added", {"image": _image(tmp_path / "layout", "old\n")})
    _image(tmp_path / "layout", "newer\n")
    shutil.rmtree(f"{state.folder()}/images")
    with Sandbox.resume("kept") as again:
        assert sh(again, "cat /version /added") == "old\nnew\n"


@pytest.mark.slow
def test_files_of_subordinate_ids_need_the_same_ids(save_after, tmp_path, monkeypatch):
    had_ids = ids.find() is not None and os.path.exists("/usr/bin/newuidmap")
    save_after("touch /own; chown app /own", {"image": _image(tmp_path / "layout", "")})
    monkeypatch.setattr(ids, "find", lambda: None)
    if had_ids:
        with pytest.raises(HostUnsupported, match="subordinate ids that you no longer have"):
            Sandbox.resume("kept")
    else:
        Sandbox.resume("kept").close()


@pytest.mark.slow
def test_a_save_pauses_the_workload_and_lets_it_go_on(sh):
    with Sandbox() as box:
        writer = box.spawn("n=0; while [ $n -lt 999999 ]; do n=$((n+1)); echo $n >> ~/a; echo $n >> /tmp/b; done")
        eventually(lambda: box.files.exists("/tmp/b"))
        box.save("kept")
        size = box.files.stat("/tmp/b").size
        eventually(lambda: box.files.stat("/tmp/b").size > size)
        writer.kill()
    with Sandbox.resume("kept") as again:
        first, second = map(int, sh(again, "tail -qn 1 ~/a /tmp/b").split())
    assert first - second in (0, 1)
