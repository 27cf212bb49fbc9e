"""Held changes are a workload's, and can be made to do harm."""

import os
import stat

import pytest
from support.processes import attempt, inside
from support.reviewing import REVIEW, do, held, held_folder, names, outside, snapshot

from immure import HostUnsupported, ImmureError, Sandbox


def room(top):
    return sum({(status := path.lstat()).st_ino: status.st_blocks * 512 for path in top.rglob("*")}.values())


@pytest.mark.parametrize(
    ("there", "script"),
    [
        ("ln -s ../victim way", "rm way; mkdir way; echo in > way/file"),
        ("ln -s ../victim/file way", "rm way; echo in > way; chmod 777 way"),
        ("ln -s ../victim way", "rm way"),
        ("mkdir way; : > way/file", "rm -r way; ln -s ../victim way"),
        (":", "ln -s ../victim/file way"),
        ("ln ../victim/file way", "echo in > way; chmod 777 way"),
    ],
)
def test_no_link_is_followed(folder, tmp_path, there, script):
    outside(f"mkdir ../victim; echo secret > ../victim/file; {there}")
    victim, original = snapshot(tmp_path / "victim", exact=True), snapshot(folder, exact=True)
    box = held(script)
    assert "+secret" not in box.diff()
    box.apply()
    assert snapshot(folder, exact=True) != original
    assert snapshot(tmp_path / "victim", exact=True) == victim
    box.undo()
    assert (snapshot(tmp_path / "victim", exact=True), snapshot(folder, exact=True)) == (victim, original)


def test_undo_follows_no_link_that_has_taken_a_folders_place(folder, tmp_path):
    box = held("echo in > src/c; echo in > src/new")
    box.apply()
    outside("mv src ../victim; ln -s ../victim src")
    victim = snapshot(tmp_path / "victim")
    with pytest.raises(ImmureError):
        box.undo(overwrite=True)
    assert snapshot(tmp_path / "victim") == victim
    outside("rm src; mv ../victim src")
    box.undo()
    assert outside("cat src/c") == "src/c\n"


def test_no_set_id_file_pipe_or_socket_is_made(folder):
    with Sandbox(REVIEW) as box:
        do(box, "echo x > program; mkfifo pipe")
        assert inside(box, "socket.socket(socket.AF_UNIX).bind('socket')") == "ok"
        assert inside(box, "os.mknod('device', 0o20666, os.makedev(1, 3))") in ("EPERM", "EACCES")
    (held_folder(box) / "upper-0/program").chmod(0o6755)  # Root's workload cannot do that itself.
    assert names(box.apply().held) == ["pipe", "socket"]
    assert stat.S_IMODE(os.stat("program").st_mode) == 0o755
    assert not os.path.lexists("pipe")
    assert not os.path.lexists("socket")


def test_a_real_pipe_comes_back_with_an_undo(folder):
    os.mkfifo("pipe")
    original = snapshot(folder)
    box = held("rm pipe")
    assert names(box.apply().applied) == ["pipe"]
    box.undo()
    assert snapshot(folder) == original


def test_a_workload_cannot_forge_the_overlays_marks(folder):
    with Sandbox(REVIEW) as box:
        assert inside(box, "os.setxattr('src', 'user.plain', b'y')") == "ok"
        inside(box, "os.setxattr('src', 'user.overlay.opaque', b'y')")
        inside(box, "os.mknod('a.new', 0o20000, 0); os.rename('a.new', 'a')")
    assert box.changes() == []


def test_holes_and_hard_links_take_no_more_room_once_applied(folder):
    with Sandbox(REVIEW) as box:
        bombs = """
            with open('holes', 'wb') as file:
                for n in range(200): os.pwrite(file.fileno(), b'x', n << 20)
                file.truncate(1 << 30)
            open('big', 'wb').write(b'x' * (1 << 20))
            for n in range(200): os.link('big', f'big{n}')
        """
        assert inside(box, bombs) == "ok"
    assert "too large to show" in box.diff("holes")
    box.apply()
    assert (os.path.getsize("holes"), os.stat("big").st_nlink) == (1 << 30, 201)
    with open("holes", "rb") as file:
        assert os.pread(file.fileno(), 3, (199 << 20) - 1) == b"\0x\0"
    assert room(folder) < 3 << 20


def test_what_is_too_deep_is_left_out_and_can_be_discarded(folder):
    with Sandbox(REVIEW) as box:
        assert inside(box, "open('x', 'w')\nfor _ in range(230): os.mkdir('d'); os.chdir('d')") == "ok"
    assert ["too deep" in each.left_out for each in box.apply().held] == [True]
    assert (folder / "x").exists()
    box.undo()
    box.discard()
    assert (box.changes(), (folder / "d").exists()) == ([], False)


@pytest.mark.parametrize("keeps_name", [True, False])
@pytest.mark.parametrize(("limit", "is_hit"), [("4M", True), ("64M", False)])
def test_held_changes_count_towards_the_disk_limit(folder, keeps_name, limit, is_hit):
    hog = f"""
        import time
        open('a', 'w').write('kept'); file = open('big', 'wb', 0)
        if not {keeps_name}: os.unlink('big')
        file.write(b'x' * (16 << 20)); time.sleep({20 if is_hit else 0.3})
    """
    with Sandbox({**REVIEW, "limits": {"disk": limit}}) as box:
        result = box.run(attempt(hog))
        assert ("disk" in result.limits_hit, result.exit_code != 0) == (is_hit, is_hit)
        box.apply("a")
    assert (folder / "a").read_text() == "kept"


def test_a_sandbox_that_ended_at_a_limit_with_no_changes_has_nothing_to_apply(folder):
    with Sandbox({**REVIEW, "limits": {"disk": "4M"}}) as box:
        hog = "exec 3> big; rm big; head -c 16M /dev/zero >&3; sleep 20"
        assert "disk" in box.run(hog).limits_hit
        assert box.apply().applied == ()


def test_a_writable_grant_around_or_within_the_workspace_is_no_way_past_it(folder, tmp_path):
    original = snapshot(folder, exact=True)
    with Sandbox({**REVIEW, "files": {"write": [str(tmp_path), "src"]}}) as box:
        do(box, "echo in > ../beside; echo in > ../folder/a; echo in > src/c")
        box.run("ln b ../alias && echo in > ../alias; mv ../folder ../moved")
    assert (tmp_path / "beside").exists()
    assert snapshot(folder, exact=True) == original
    assert names(each for each in box.changes() if not each.live) == ["a", "src/c"]


def test_a_state_folder_within_the_workspace_is_refused(folder, monkeypatch):
    monkeypatch.setenv("IMMURE_HOME", str(folder / "state"))
    Sandbox({"workspace": {"mode": "live"}}).close()
    with pytest.raises(HostUnsupported, match="lies within it"):
        Sandbox(REVIEW)
