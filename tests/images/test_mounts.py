"""Private folders, volumes and host paths, mounted over an image."""

import contextlib
import os
from pathlib import Path

import pytest
from support import eventually
from support.images import file, folder, symlink

from immure import ImmureError, PolicyError, Sandbox, Task
from immure.policy.sections.image import ImageName
from immure.runtime.features.mounts import HostFolder, Mounts, Tmpfs, Volume
from immure.runtime.features.registry import start_sandbox
from immure.runtime.operations import SandboxOperations
from immure.runtime.variant import Variant
from immure.walls.rootfs import ids

SECRET = "dummy-Zk3v9Qw7Lm2Xp5Rt8Yb1"


@pytest.fixture
def task():
    with contextlib.ExitStack() as stack:
        yield lambda **sections: stack.enter_context(Task(sections))


@pytest.fixture
def project(tmp_path):
    (place := tmp_path / "project/src").mkdir(parents=True)
    (place / "a").write_text("host")
    return place


def start(task, image, *mounts, **options):
    variant = Variant(image=ImageName.read(image, "/"), features=lambda sandbox: [Mounts(sandbox, mounts, **options)])
    box = Sandbox.__new__(Sandbox)
    box._attach(task, SandboxOperations(start_sandbox(task._runtime, variant=variant)), owns_task=False)
    return box


def said(box, script):
    result = box.run(script, timeout=60)
    assert result.exit_code == 0, result
    return result.text.split()


def test_a_private_folder_has_its_size_and_is_in_a_checkpoint(named, task):
    image = named(file("data/old"), symlink("link", "/data"))
    box = start(task(), image, Tmpfs("/link", 1 << 20, 0o700), Tmpfs("/run"), shm_size=2 << 20)
    assert said(box, "ls /data; stat -c %a /data /run; echo kept > /data/a") == ["700", "1777"]
    box.rollback(box.checkpoint())
    assert said(box, "cat /data/a") == ["kept"]
    fill = "head -c 1500000 /dev/zero > {}/big"
    assert [box.run(fill.format(place)).exit_code for place in ("/data", "/dev/shm", "/run")] == [1, 0, 0]


def test_sizes_do_not_raise_the_limit(named, task):
    box = start(task(limits={"disk": "8M"}), named(), Tmpfs("/a", 5 << 20), Tmpfs("/b", 1 << 30))
    assert said(box, "stat -f -c %b /a /b") == [str((5 << 20) // 4096), str((3 << 20) // 4096)]


def test_a_read_only_root_leaves_the_mounts_writable(named, task):
    box = start(task(), named(), Tmpfs("/tmp"), Volume("v", "/data"), read_only=True)
    said(box, "touch /tmp/a /data/a")
    assert b"Read-only" in box.run("touch /a").stderr


def test_a_volume_starts_with_the_images_content_is_shared_and_ends_with_the_task(named, task):
    own = {"uid": 1000, "gid": 1001}
    image = named(folder("data", mode=0o750, **own), file("data/in/a", "image", **own), symlink("data/link", "in/a"))
    running = task()
    reader = start(running, named(), Volume("v", "/seen", read_only=True))
    writer = start(running, image, Volume("v", "/data"))
    assert said(reader, "cat /seen/link") == ["image"]
    owner = "1000" if ids.find() else "0"
    assert said(reader, "stat -c %u:%a /seen /seen/in/a") == [f"{owner}:750", f"{owner}:644"]
    said(writer, "echo changed > /data/in/a")
    writer.close()
    assert said(start(running, image, Volume("v", "/data")), "cat /data/in/a") == ["changed"]
    assert b"Read-only" in reader.run("touch /seen/b").stderr
    assert said(start(running, image, Volume("w", "/data", copies=False)), "ls /data") == []
    assert said(start(task(), image, Volume("v", "/data")), "cat /data/in/a") == ["image"]
    running.close()
    assert not list(Path(os.environ["IMMURE_HOME"]).glob(f"layers/{running.id}*"))


def test_a_writable_volume_is_not_forked_and_a_checkpoint_says_that_it_is_left_out(named, task):
    running, image = task(), named()
    start(running, image, Volume("v", "/data", read_only=True)).fork().close()
    box = start(running, image, Volume("v", "/data"))
    with pytest.raises(ImmureError, match="both would write to the volume at /data"):
        box.fork()
    box.checkpoint()
    assert any("the volume at /data" in str(notice) for notice in running._runtime.notices)


def test_a_quarantine_keeps_a_volume_as_evidence(named, task):
    running = task()
    box = start(running, named(), Volume("v", "/data"))
    said(box, "echo seen > /data/a; chmod 600 /data/a; chown app /data/a")
    box.close()
    running.stop(quarantine=True)
    assert (Path(running._runtime.record.folder) / "evidence/volumes/0/a").read_text() == "seen\n"


def test_the_starting_folder_is_made_in_a_volume(named, task):
    assert said(start(task(), named(WorkingDir="/data/work"), Volume("v", "/data")), "pwd") == ["/data/work"]


def test_the_disk_limit_counts_a_volume(named, task):
    box = start(task(limits={"disk": "4M"}), named(), Volume("v", "/data"))
    said(box, "head -c 1000000 /dev/zero > /data/small")
    assert box.run("head -c 8000000 /dev/zero > /data/big; sleep 50", timeout=60).ended == "disk"


def test_a_host_path_is_read_only_unless_both_grant_and_mount_allow(named, task, project):
    mounts = HostFolder(str(project), "/app"), HostFolder(str(project), "/view", read_only=True)
    files = HostFolder(str(project / "a"), "/etc/motd"), HostFolder(str(project / "a"), "/etc/fixed", read_only=True)
    box = start(task(files={"read": [str(project.parent)]}), named(), *mounts, *files)
    assert said(box, "cat /app/a /etc/motd; echo; realpath /app /etc/motd") == ["hosthost", "/app", "/etc/motd"]
    assert all(box.run(f"echo new > {path}").exit_code for path in ("/app/a", "/app/b", "/etc/motd"))

    (project / "cache").mkdir()
    box = start(task(files={"write": [str(project.parent)]}), named(), *mounts, *files, Tmpfs("/app/cache"))
    assert all(box.run(f"echo new > {path}").exit_code for path in ("/view/a", "/etc/fixed"))
    said(box, "echo 1 > /etc/motd; cd /app; mkdir d; echo 2 > d/../b; mv b c; chmod 600 c; echo 3 > cache/private")
    assert {each.name: each.read_text() for each in project.rglob("*") if each.is_file()} == {"a": "1\n", "c": "2\n"}
    assert box.run("mv /app /elsewhere").exit_code and project.exists()


def test_what_is_hidden_or_masked_in_a_grant_is_so_at_its_second_place(named, task, project):
    (project / ".env").write_text(f"TOKEN={SECRET}\n")
    (project / "private").write_text(SECRET)
    hidden = {"hide": [str(project / "private"), "**/*.later"]}
    running = task(workspace={"path": str(project.parent)}, files=hidden)
    box = start(running, named(), HostFolder(str(project), "/app"), HostFolder(str(project / ".env"), "/env"))
    shown = box.run("cat /app/a /app/.env /env /app/private").text
    assert shown.startswith("hostTOKEN=") and shown.count("TOKEN=") == 2 and SECRET not in shown
    (project / "made.later").write_text(SECRET)
    eventually(lambda: SECRET not in box.run("cat /app/made.later").text)
    with pytest.raises(PolicyError, match="hidden"):
        start(running, named(), HostFolder(str(project / "private"), "/private"))


def test_a_mount_is_refused_without_a_grant_or_a_free_place(named, task, project):
    running, image = task(files={"read": [str(project)]}), named(symlink("trap", "/proc/sys"))
    (project / "out").symlink_to(project.parent)
    for source in (project.parent, project / "out"):
        with pytest.raises(PolicyError, match="not granted"):
            start(running, image, HostFolder(str(source), "/app"))
    for mount in (Tmpfs("/"), Tmpfs("/trap"), Volume("v", "/etc"), Volume("v", f"{project}/in")):
        with pytest.raises(PolicyError, match="cannot mount at"):
            start(running, image, mount)
