"""A review workspace's changes, both still held and already applied."""

import os
import time
from pathlib import Path

import pytest
from support import immure

from released import assert_as_released, contents, output, rows

ORIGINAL = {
    **{
        name: (0o644, f"old {name}\n".encode())
        for name in ("conflicted", "deleted", "edited", "gone/inner", "renamed", "replaced/old", "script", "untouched")
    },
    "gone": 0o755,
    "replaced": 0o755,
    "link": "edited",
}
APPLIED = {
    os.fsdecode(b"bytes-\xff"): (0o644, b"\0\xff"),
    "conflicted": (0o644, b"new conflicted\n"),
    "edited": (0o644, b"new edited\n"),
    "empty": 0o755,
    "link": "untouched",
    "moved": (0o644, b"old renamed\n"),
    "replaced": 0o755,
    "replaced/new": (0o644, b"new\n"),
    "script": (0o755, b"old script\n"),
    "untouched": (0o644, b"old untouched\n"),
}
GUARDED = {".envrc": (0o644, b"export A=1\n")}


def test_held_changes_are_listed_applied_and_undone(restore):
    released = restore("held")
    task, users = released["tasks"][0]["id"], ORIGINAL | {"conflicted": (0o644, b"the user's\n")}
    assert_as_released(rows("diff", task), released["diff"])
    assert "-old edited\n+new edited\n" in output("diff", task)

    refused = immure("apply", task)
    assert refused.returncode != 0 and "conflicted" in refused.stderr
    assert contents(Path.cwd()) == users

    output("apply", task, "--overwrite", "--guarded")
    assert contents(Path.cwd()) == APPLIED | GUARDED
    output("undo", task)
    assert contents(Path.cwd()) == users


def test_an_apply_is_undone_and_made_again(restore):
    released = restore("applied")
    task = released["task"]
    assert contents(Path.cwd()) == APPLIED
    assert_as_released(rows("diff", task), released["diff"])
    output("undo", task)
    assert contents(Path.cwd()) == ORIGINAL
    output("apply", task, "--guarded")
    assert contents(Path.cwd()) == APPLIED | GUARDED


@pytest.mark.parametrize("name", ["held", "applied"])
def test_later_runs_expire_nothing_however_old_it_is(restore, tmp_path, name):
    task = restore(name)["tasks"][0]["id"]
    held, long_ago = tmp_path / "state/held" / task, time.time() - 400 * 86400
    folders = [held, held / "1", *held.glob("1/apply-*"), tmp_path / "state/tasks" / task]
    for path in [*folders, *held.rglob("*.json"), *folders[-1].iterdir()]:
        os.utime(path, (long_ago, long_ago))
    before = sorted(held.rglob("*"))
    (other := tmp_path / "other").mkdir()
    assert immure("run", "--", "touch", "new", cwd=other).returncode == 0
    assert sorted(held.rglob("*")) == before


def test_a_quarantined_tasks_changes_are_shown_and_refused(restore):
    released = restore("quarantine")
    task = released["tasks"][0]["id"]
    assert_as_released(rows("diff", task), released["diff"])
    refused = immure("apply", task)
    assert refused.returncode != 0 and "quarantined" in refused.stderr
    assert contents(Path.cwd()) == {}
