"""Root and the image's other users. Each test holds for a caller with subordinate ids, and for one without."""

import os
import subprocess
from pathlib import Path

import pytest
from support import IMMURE, immure, record
from support.images import file, folder

from immure import Sandbox, Task
from immure.walls.limits.cgroups import SupervisorCgroups
from immure.walls.rootfs import ids

HAS_RANGE = ids.find() is not None and (os.geteuid() == 0 or os.path.exists("/usr/bin/newuidmap"))
#: The user and group of the image's account `app`, as they come out.
APP = "1000:1001" if HAS_RANGE else "0:0"
CLOSED = "mkdir -m 700 /closed /dev/shm/closed && chown app:app /closed /dev/shm/closed"
FILL = f"{CLOSED} && su app -c 'umask 77; echo 1 > /closed/a; echo 2 > /dev/shm/closed/b; ln -s a /closed/link'"


def said(box, script):
    result = box.run(script, timeout=60)
    assert result.exit_code == 0, result
    return result.text.split()


def state(pattern):
    return list(Path(os.environ["IMMURE_HOME"]).glob(pattern))


def capabilities(box, prefix=""):
    return {int(word, 16) for word in said(box, f"{prefix} 'grep -E \"Cap(Eff|Prm)\" /proc/self/status'")[1::2]}


def test_root_has_other_users_only_with_a_range(named, sandbox):
    box = sandbox(named(folder("data", uid=1000, gid=1001), file("data/own", uid=1000, gid=1001)))
    owners = said(box, "touch /new; chown app:app /new; stat -c %u:%g /new /data /data/own /etc/motd")
    assert owners == [APP, APP, APP, "0:0"]
    assert said(box, "su app -c 'echo 1 > /data/own; echo $(id -u):$(id -g)'") == [APP]
    assert (box.run("su app -c 'echo 1 > /etc/motd'").exit_code != 0) == HAS_RANGE
    assert capabilities(box, "sh -c") == {1 << 18 | 0b11111011 if HAS_RANGE else 0}
    assert capabilities(box, "su app -c") == {0}
    start = next(each for each in record() if each["operation"] == "sandbox.start")
    assert start["layers"]["capabilities"] == (list(ids.CAPABILITIES) if HAS_RANGE else "none")
    assert ("subordinate_ids" if HAS_RANGE else "one_id") in start["image"]


def test_roots_capabilities_reach_nothing_of_the_walls(named, sandbox, tmp_path):
    (tmp_path / "shown").mkdir()
    box = sandbox(named(), files={"read": [str(tmp_path / "shown")]})
    said(box, f"ls {tmp_path}/shown && cat /proc/self/environ && mkfifo /fifo")
    for script in ("mknod /null c 1 3", "unshare -U true", "cat /proc/1/environ", "umount /proc/keys"):
        assert box.run(script).exit_code, script
    box.run(f"chown app {tmp_path}/shown; touch {tmp_path}/shown/new; kill -9 1")
    assert (tmp_path / "shown").stat().st_uid == os.geteuid() and not os.listdir(tmp_path / "shown")
    said(box, "true")


def test_there_is_one_id_wherever_more_could_do_harm(named, sandbox, tmp_path):
    for sections in ({"files": {"home": "kept"}}, {"workspace": {"path": ".", "mode": "review"}}):
        assert capabilities(sandbox(named(), **sections), "sh -c") == {0}
    assert capabilities(sandbox(named(file("far", uid=70000))), "sh -c") == {0}


def test_a_closed_folder_does_not_undo_a_hide(named, sandbox, tmp_path):
    (closed := tmp_path / "shown/closed").mkdir(parents=True)
    (closed / "note").write_text("private")
    files = {"read": [str(closed.parent)]}
    assert said(sandbox(named(), files=files), f"cat {closed}/note") == ["private"]
    closed.chmod(0)
    try:
        assert sandbox(named(), files=files | {"hide": [str(closed / "note")]}).run(f"cat {closed}/note").exit_code
    finally:
        closed.chmod(0o700)


def test_a_closed_folder_does_not_undo_a_parents_hide(named, tmp_path):
    (closed := tmp_path / "shown/closed").mkdir(parents=True)
    (closed / "note").write_text("private")
    files = {"read": [str(closed.parent)]}
    closed.chmod(0)
    try:
        with Task({"image": named(), "files": files | {"hide": [str(closed / "note")]}}) as task:
            assert "private" not in task.delegate({"files": files}).sandbox().run(f"cat {closed}/note").text
    finally:
        closed.chmod(0o700)


@pytest.mark.parametrize("closed", [".", ".git", ".git/config"])
def test_a_mode_does_not_expose_a_repositorys_password(named, sandbox, tmp_path, closed):
    (project := tmp_path / "project").joinpath(".git").mkdir(parents=True)
    (project / ".git/config").write_text('[remote "origin"]\nurl = https://me:dummy-password@example.com/x\n')
    (project / closed).chmod(0)
    try:
        box = sandbox(named(), workspace={"path": str(project), "mode": "readonly"})
        assert "dummy-password" not in box.run(["cat", f"{project}/.git/config"], cwd="/").text
    finally:
        (project / closed).chmod(0o700)


def test_other_users_files_are_copied_and_then_removed(named):
    with Sandbox({"image": named()}) as box:
        said(box, FILL)
        mark = box.checkpoint()
        said(box, "rm -r /closed /dev/shm/closed")
        box.rollback(mark)
        for each in (box, box.fork()):
            assert said(each, "cat /closed/link /dev/shm/closed/b") == ["1", "2"]
            assert set(said(each, "stat -c %u:%g /closed /closed/* /dev/shm/closed /dev/shm/closed/b")) == {APP}
    assert not state("layers/*") and not state("held/*")


@pytest.mark.skipif(not HAS_RANGE, reason="the caller has no subordinate ids")
def test_a_checkpoint_keeps_set_id_bits(named, sandbox):
    box = sandbox(named())
    said(box, "touch /program && chown app:staff /program && chmod 6755 /program")
    assert said(box.fork(), "stat -c %a:%U:%G /program") == ["6755:app:staff"]


def test_other_users_files_go_after_a_crash(named):
    command = [*IMMURE, "run", "--image", named(), "--", "sh", "-c", f"{FILL} && echo filled; sleep 100"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as supervisor:
        assert supervisor.stdout.readline() == b"filled\n"
        supervisor.kill()
    assert state("layers/*")
    assert immure("prune").returncode == 0
    assert not state("layers/*")


def test_other_users_files_are_kept_as_evidence(named):
    with Task({"image": named()}) as task:
        said(task.sandbox(), FILL)
        assert immure("stop", task.id, "--quarantine").returncode == 0
    assert sorted(path.read_text() for path in state("tasks/*/evidence/sandbox-1/*/closed/?")) == ["1\n", "2\n"]


def test_the_disk_limit_counts_another_users_closed_folder(named, sandbox):
    box = sandbox(named(), limits={"disk": "8M"})
    said(box, f"{CLOSED} && su app -c 'dd if=/dev/zero of=/closed/small bs=1M count=2' && sleep 0.3")
    assert "disk" in box.run("su app -c 'dd if=/dev/zero of=/closed/large bs=1M count=32'; sleep 20").limits_hit


def test_the_disk_limit_counts_what_another_user_deletes_while_open(named, sandbox):
    box, fill = sandbox(named(User="app"), limits={"disk": "8M"}), "exec 3> /tmp/a; rm /tmp/a; head /dev/zero >&3 -c"
    said(box, f"{fill} 2000000 && sleep 0.3")
    assert box.run(f"{fill} 32000000; sleep 50", timeout=60).ended == "disk"


@pytest.mark.parametrize(("each", "is_over"), [(2, False), (15, True)])
def test_the_process_limit_counts_every_user_together(named, sandbox, monkeypatch, each, is_over):
    monkeypatch.setattr(SupervisorCgroups, "place", lambda *_: None)
    box, crowd = sandbox(named(), limits={"processes": 24}), f"for n in $(seq {each}); do sleep 1 & done; wait"
    assert ("processes" in box.run(f"su app -c '{crowd}' & {crowd}", timeout=60).limits_hit) == is_over


def test_a_folder_of_the_image_is_renamed_with_its_owners_and_modes(named, sandbox):
    mine = {"uid": 1000, "gid": 1001}
    box = sandbox(named(folder("data", **mine), folder("data/deep", **mine), file("data/deep/own", **mine)))
    describe = "find . -exec stat -c %n:%u:%g:%a:%s:%F {} + | grep -v directory; stat -c %u:%g:%a . deep"
    before = said(box, f"cd /data; {describe}")
    # `mv` would copy if the rename failed, and a file that is open would then be left behind.
    assert said(box, "exec 3> /data/open; mv /data /moved; echo late >&3; cat /moved/open; rm /moved/open") == ["late"]
    assert said(box, f"cd /moved; {describe}") == before
    assert not box.files.exists("/data")
