"""Builds rewrite their stamps and lock files on every run. Several runs can be undone all the same."""

import os

import pytest
from support.reviewing import do, outside

from immure import Conflict, Sandbox

REBUILDS = {
    "touched": ["touch stamp"],
    "written again": ["echo 1 > stamp"],
    "replaced": ["echo 1 > new; mv new stamp"],
    "all of those in turn": ["touch stamp", "touch stamp", "echo 1 > stamp", "rm stamp; echo 1 > stamp"],
}


def run(script):
    with Sandbox({"workspace": {"path": "."}}) as box:
        do(box, script)
    outside("true")  # The next run's files get a later time.
    return box


@pytest.mark.parametrize("rebuild", REBUILDS)
def test_a_later_run_that_changed_no_content_is_no_conflict(project, rebuild):
    first = run("echo 1 > stamp")
    for script in REBUILDS[rebuild]:
        run(script)
    first.undo()
    assert sorted(os.listdir(project)) == [".git", "README"]


@pytest.mark.parametrize("rebuild", REBUILDS)
def test_the_users_own_edit_afterwards_still_is(project, rebuild):
    first = run("echo 1 > stamp")
    for script in REBUILDS[rebuild]:
        run(script)
    outside("echo 2 > stamp")
    with pytest.raises(Conflict):
        first.undo()
    assert (project / "stamp").read_text() == "2\n"
