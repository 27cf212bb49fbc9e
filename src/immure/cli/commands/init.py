"""`immure init`: draft an immure.toml for the current project."""

import argparse
import os

from immure import paths
from immure.cli.messages import say
from immure.cli.project_draft import draft
from immure.cli.project_policy import current_folder
from immure.errors import ImmureError
from immure.policy.trust import FILE_NAME
from immure.workspace.git.repository import project_of


def main(options: argparse.Namespace) -> None:
    project = project_of(current_folder())
    if paths.within(os.path.realpath(os.path.expanduser("~")), project):
        raise ImmureError(f"{project} is your home or above it, and not a project", fix="change to a project's folder")
    path, text = os.path.join(project, FILE_NAME), draft(project)
    _create(path, text)
    print(text, end="", flush=True)
    say(f"wrote {path}; nothing uses it until you run `immure trust`, or name it with -p")


def _create(path: str, text: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        raise ImmureError(f"{path} already exists, and was left alone", fix="move it away for a new draft") from None
    except OSError as error:
        raise ImmureError(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        os.unlink(path)
        raise ImmureError(f"cannot write {path}: {error.strerror}") from None
