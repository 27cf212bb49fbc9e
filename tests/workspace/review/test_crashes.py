"""An apply or an undo that stops at any step can be finished, or taken back."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
from support import immure
from support.processes import finish
from support.reviewing import held, held_folder, names, outside, snapshot

from immure import ImmureError
from immure.inside.core import linux
from immure.workspace.held import Held
from immure.workspace.review import review

SCRIPT = """echo new > a; rm b; mkdir b; echo new > b/x; rm -r src; ln -s a src; chmod 500 docs; ln -sf b link
git add a"""
CHANGING = ["rename", "replace", "unlink", "rmdir", "mkdir", "link", "symlink", "chmod", "pwrite", "utime"]
FIXTURE = Path(__file__).parent / "fixtures/format-1"


class Open:
    """A gate that allows everything, so that the only files written are those of the apply."""

    def require(self, *_):
        pass


def act(changes, verb):
    with changes.locked():
        found = review.Review(changes)
        return found.undo(Open(), overwrite=False) if verb == "undo" else found.apply(Open(), None, **PLAIN)


PLAIN = {"guarded_by": None, "overwrite": False}


def stops_early(changes, verb, step, fault):
    """In a process of its own, in which the call that would be the `step`th to change a file meets a fault."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def faulty(real):
            def call(*arguments, **options):
                if next(calls) == step:
                    if fault == "SIGKILL":
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError(errno.EIO, "a fault")
                return real(*arguments, **options)

            return call

        for name in CHANGING:
            setattr(os, name, faulty(getattr(os, name)))
        linux.renameat2 = faulty(linux.renameat2)
        try:
            with contextlib.suppress(ImmureError):
                act(changes, verb)
            os._exit(next(calls) > step)
        finally:
            traceback.print_exc()
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 2
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fault", ["SIGKILL", pytest.param("an error", marks=pytest.mark.slow)])
@pytest.mark.parametrize("verb", ["apply", "undo"])
def test_after_a_fault_at_any_step_it_goes_either_way(folder, monkeypatch, verb, fault):
    # What a killed process has written is not lost, so waiting for the disk would only be slow.
    for module, name in ((linux, "syncfs"), (os, "fsync")):
        monkeypatch.setattr(module, name, lambda _: None)
    outside("git init -q --template=; git add b")
    original = snapshot(folder, exact=True)
    changes = Held(held(SCRIPT).task.id, 1)
    act(changes, "apply")
    applied = snapshot(folder)
    act(changes, "undo")
    for step in itertools.count():
        for goes_forward in (True, False):
            if verb == "undo":
                act(changes, "apply")
            was_stopped = stops_early(changes, verb, step, fault)
            if goes_forward:
                act(changes, "apply")
                assert snapshot(folder) == applied, step
            if review.can_undo(changes):
                act(changes, "undo")
            assert snapshot(folder, exact=True) == original, step
        if not was_stopped:
            break
    assert step > 20


KILLED_APPLY = """
import os, runpy, sys
real = os.rename
def rename(old, new, **options):
    if new.startswith(".immure-") and new.endswith(".1"): os.kill(os.getpid(), 9)
    real(old, new, **options)
os.rename, sys.argv = rename, ["immure", "apply", "last"]
runpy.run_module("immure", run_name="__main__")
"""


@pytest.mark.parametrize(("verb", "contents"), [("apply", "1\n2\n"), ("undo", "a\nb\n")])
def test_the_command_line_finishes_or_takes_back_a_killed_apply(folder, state_anywhere, verb, contents):
    held("echo 1 > a; echo 2 > b")
    assert finish(sys.executable, "-c", KILLED_APPLY).returncode == -signal.SIGKILL
    assert outside("cat a b") == "1\nb\n"
    assert "interrupted" in immure("discard", "last").stderr
    assert immure(verb, "last").returncode == 0
    assert outside("cat a b; ls -A") == f"{contents}a\nb\ndocs\nlink\nsrc\n"


def test_finishing_stops_at_what_has_been_edited_since_the_crash(folder):
    box = held("echo 1 > a; echo 2 > b")
    finish(sys.executable, "-c", KILLED_APPLY)
    outside("echo mine >> b")
    for verb in (box.apply, box.undo):
        with pytest.raises(ImmureError, match="outside to b"):
            verb()
    assert outside("cat b") == "b\nmine\n"


@pytest.fixture
def stored(folder):
    """An apply of format 1 that changed `a` and added `new`, and was killed before it did either."""
    box = held("echo 1 > a; echo 2 > new")
    (there := held_folder(box) / "apply-1").mkdir()
    os.utime("a", ns=(10**18, 10**18))
    shutil.copy2("a", there / "0")
    for path in (there / "plan.json", there.parent / "notes.json"):
        path.write_text((FIXTURE / path.name).read_text().replace("/project", str(folder)))
    return box


def test_format_1_can_still_be_finished_and_undone(folder, stored):
    assert names(stored.apply().applied) == ["a", "new"]
    assert outside("cat a new") == "1\n2\n"
    stored.undo()
    assert ((folder / "a").read_text(), (folder / "new").exists()) == ("a\n", False)


def test_what_is_written_now_has_the_fields_of_format_1(folder):
    box = held("echo 1 > a; echo 2 > new")
    box.apply()
    for name in ("notes.json", "apply-1/plan.json"):
        now, then = (json.loads(path.read_text()) for path in (held_folder(box) / name, FIXTURE / Path(name).name))
        assert (now["format"], now.keys()) == (then["format"], then.keys())
    assert now["steps"][0].keys() == then["steps"][0].keys()


@pytest.mark.parametrize("name", ["notes.json", "apply-1/plan.json"])
@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "unknown format 2"), ('{"form', "damaged")])
def test_a_newer_or_damaged_format_is_refused(folder, stored, name, text, message):
    (held_folder(stored) / name).write_text(text)
    with pytest.raises(ImmureError, match=message):
        stored.apply()
    assert (folder / "a").read_text() == "a\n"
