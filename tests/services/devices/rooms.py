"""The example's room, for tests."""

import contextlib
import importlib.util
import json
from pathlib import Path

import pytest
from support import need

from immure import Denied, Task

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/care-room"


@contextlib.contextmanager
def care_room(folder):
    need("mosquitto")
    pytest.importorskip("aiomqtt")
    spec = importlib.util.spec_from_file_location("room", EXAMPLE / "room.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with module.Room(folder) as room:
        edit(room, 'hours = ["07:00-22:00"]\n', "")
        yield room
    log = folder / "gateway.log"
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


def edit(room, old, new, name="site.toml"):
    text = (room.folder / name).read_text()
    assert old in text
    (room.folder / name).write_text(text.replace(old, new))


def task_in(room, **options):
    return Task(room.folder / "policy.toml", **options)


def said(action, *value, **arguments):
    """Its outcome, or the rule that refused it."""
    try:
        return action(*value, **arguments).status
    except Denied as denied:
        return denied.rule


def crash(process):
    process.kill()
    process.communicate()


def site_record(room):
    """The entries of every task of the site's, in order."""
    logs = sorted((room.folder / "site-state/tasks").glob("*/log.jsonl"))
    return [json.loads(line) for log in logs for line in log.read_text().splitlines(True) if line.endswith("\n")]


def questions(room):
    return [json.loads(path.read_text())["question"] for path in (room.folder / "site-state/questions").glob("*.json")]
