"""Where a run starts, and what starting costs."""

import ctypes
import os
import struct
import subprocess
import time

import pytest
from support import immure

IN_ACCESS, IN_OPEN = 0x1, 0x20


@pytest.mark.parametrize("where", ["HOME", "above HOME"])
def test_a_current_folder_that_is_or_holds_home_is_refused_unless_it_is_granted(home, where):
    folder = {"HOME": home, "above HOME": home.parent}[where]
    refused = immure("run", "--", "pwd", cwd=folder)
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "--workspace empty" in refused.stderr
    granted = immure("run", "--read", folder, "--", "sh", "-c", "pwd; test ! -w .", cwd=folder)
    assert (granted.returncode, granted.stdout) == (0, f"{folder}\n"), granted.stderr
    assert immure("run", "--workspace", "empty", "--", "pwd", cwd=folder).stdout == "/workspace\n"


def test_home_is_writable_when_it_is_granted_so(home):
    assert immure("run", "--write", "~", "--", "touch", "new", cwd=home).returncode == 0
    assert (home / "new").exists()


def test_home_is_refused_by_way_of_a_link_too(home, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    assert immure("run", "--", "true", cwd=home).returncode == 125


def test_a_repository_of_dotfiles_does_not_make_home_the_workspace(home):
    subprocess.run(["git", "init", "-q", home], check=True)
    (home / "notes").mkdir()
    assert immure("run", "--", "ls", "-A", home, cwd=home / "notes").stdout == "notes\n"


def test_a_project_under_a_linked_home_is_reached_by_its_usual_name(home, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(home)
    (home / "notes").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    assert immure("run", "--", "sh", "-c", "touch ~/notes/new ~/private", cwd=home / "notes").returncode == 0
    assert (home / "notes/new").exists()
    assert not (home / "private").exists()


def watch(folders):
    libc = ctypes.CDLL(None)
    events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    for folder in folders:
        assert libc.inotify_add_watch(events, bytes(folder), IN_ACCESS | IN_OPEN) > 0
    return open(events, "rb", buffering=0)


@pytest.mark.parametrize("files", [2_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_from_the_second_run_on_no_unchanged_folder_is_listed(project, files):
    folders = [project / f"src/part{number}" for number in range(files // 1000)]
    for folder in folders:
        folder.mkdir(parents=True)
        for number in range(1000):
            os.mknod(folder / str(number))
    time.sleep(0.1)  # A folder that has only just changed is not trusted to stay as it is.
    assert immure("run", "--", "true").returncode == 0
    with watch([project / "src", *folders, *(project / ".git/objects").glob("??")]) as events:
        assert immure("run", "--hide", "README", "--", "true").returncode == 0
        assert events.read(4096) is None
        assert immure("run", "--", "ls", "src").returncode == 0
        assert struct.unpack_from("iI", events.read(4096))[1] & IN_OPEN
    (folders[-1] / ".env").write_text("TOKEN=dummy-secret\n")
    assert "immure_stand_in" in immure("run", "--", "cat", folders[-1] / ".env").stdout
