"""Any sequence of file operations goes as it does unconfined, and an undo then restores the tree."""

import os
import subprocess
from pathlib import Path

import pytest
import support
from support import PYTHON, need, on_the_hosts_kernel
from support.reviewing import outside, snapshot

from immure import Sandbox

PROGRAM = (Path(support.__file__).parent / "shuffle.py").read_text()
START = "mkdir -p a/a c; echo 1 > a/b; echo 2 > a/a/c; echo 3 > b; ln b c/a; ln -s a c/b; chmod 755 a/b"


def unconfined(folder, arguments):
    """Without root's right to pass over modes, which no workload has."""
    plainly = [need("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    return subprocess.run([*plainly, *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout


def check(tmp_path, seed, steps, wall, mode="live"):
    free, walled = tmp_path / "free", tmp_path / "walled"
    for folder in (free, walled):
        folder.mkdir()
        outside(START, folder)
    before = snapshot(walled)
    command = [PYTHON, "-I", "-S", "-c", PROGRAM, str(seed), str(steps)]
    with Sandbox({"isolation": wall, "workspace": {"path": walled, "mode": mode}}) as box:
        result = box.run(command, timeout=100)
    assert (result.stderr, result.denials) == (b"", ())
    assert result.text.splitlines() == unconfined(free, command).splitlines()
    after = snapshot(walled)
    assert after == snapshot(free)
    assert not [each for each in box.changes() if each.conflict or each.left_out]
    if after != before:
        box.undo()
    assert snapshot(walled) == before
    box.apply()
    ordinary = {name: each for name, each in after.items() if each[0][0] not in "ps"}
    assert {name: each for name, each in snapshot(walled).items() if name in ordinary or name not in after} == ordinary


@pytest.mark.parametrize("seed", range(12))
@on_the_hosts_kernel
def test_it_goes_as_unconfined_and_is_undone(tmp_path, wall, seed):
    check(tmp_path, seed, 40 + 60 * seed, wall)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 300))
def test_so_do_many_more(tmp_path, seed):
    check(tmp_path, seed, 20 + seed % 7 * 120, "container")


@pytest.mark.parametrize("seed", range(4))
def test_so_it_does_with_the_state_on_another_file_system(tmp_path, seed, monkeypatch):
    with support.folder_in("/dev/shm") as state:
        monkeypatch.setenv("IMMURE_HOME", state)
        check(tmp_path, 50 + seed, 300, "container")
