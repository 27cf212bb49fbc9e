"""Helpers for comparing today's output with the released version's."""

import json
import os
import stat

from support import immure


def output(*arguments, status=0):
    done = immure(*arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def rows(*arguments, status=0):
    return [json.loads(line) for line in output(*arguments, "--json", status=status).splitlines()]


def assert_as_released(today, released, place="output"):
    """A later release may add keys to an object. It may not drop or change one, or change the length of a list."""
    if isinstance(today, dict) and isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{place} has lost `{key}`"
            assert_as_released(today[key], value, f"{place}.{key}")
    elif isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        for index, value in enumerate(released):
            assert_as_released(today[index], value, f"{place}[{index}]")
    else:
        assert today == released, f"{place} is {today!r}, and was {released!r}"


def contents(folder):
    """By path: a link's target, a folder's mode, or a file's mode and bytes."""
    found = {}
    for path in folder.rglob("*"):
        name, mode = str(path.relative_to(folder)), stat.S_IMODE(path.lstat().st_mode)
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_dir():
            found[name] = mode
        else:
            found[name] = mode, path.read_bytes()
    return found
