"""Whether old tasks slow the command line."""

import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bench import table, timing
from immure.record.writer import new_task_id

PEERS = ()

_IMMURE = [sys.executable, "-m", "immure"]
_RUN = ["run", "--workspace", "empty", "--", "true"]
_FEW, _MANY = 20, 20_000
_TARGET = 1.25


def measure(folder: Path, effort: float) -> Iterator[str]:
    commands = [_commands(folder / str(count), count) for count in (_FEW, _MANY)]
    rows = []
    for name in commands[0]:
        few, many = (timing.Contender(name, functools.partial(_given, each[name])) for each in commands)
        timing.interleave([few, many], 20 * effort)
        ratio = many.median / few.median
        verdict = f"at most {_TARGET}: {'met' if ratio <= _TARGET else 'MISSED'}"
        rows.append((name, table.times(few)[0], table.times(many)[0], f"{ratio:.2f}", verdict))
    figures = table.markdown(("", f"with {_FEW}, ms", f"with {_MANY:,}, ms", "ratio", "target"), rows)
    yield f"### The command line, among old tasks\n\nMedians of {len(few.seconds)} rounds.\n\n{figures}"


def _given(action: timing.Action) -> timing.Action:
    return action


def _commands(state: Path, count: int) -> dict[str, timing.Action]:
    """Fill a state folder with copies of one real task, and return the commands to time in it."""

    def immure(*words: str) -> timing.Action:
        options = {"cwd": state.parent, "env": os.environ | {"IMMURE_HOME": str(state)}}
        return functools.partial(timing.run, [*_IMMURE, *words], **options)

    immure(*_RUN)()
    [original] = (state / "tasks").iterdir()
    for _ in range(count - 1):
        shutil.copytree(original, original.with_name(new_task_id()), copy_function=os.link)
    return {
        "`immure tasks`": immure("tasks"),
        "`immure log last`": immure("log", "last"),
        "`immure log PREFIX`": immure("log", original.name[:-1]),
        "`immure log ID`": immure("log", original.name),
        "`immure run -- true`": immure(*_RUN),
    }
