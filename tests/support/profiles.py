"""Profiles of the test user's own, and the command line run in the test's process."""

from pathlib import Path
from typing import NamedTuple

from immure import cli
from immure.policy import profiles


class Done(NamedTuple):
    status: int
    out: str
    err: str


def write_profile(name, text):
    path = Path(profiles.users_folder(), f"{name}.toml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def call(capfd, *arguments):
    """Run a command that starts no sandbox, without the cost of a new interpreter."""
    return Done(cli.main([*map(str, arguments)]), *capfd.readouterr())
