"""Find a project's immure.toml, and hand it over only once the user has trusted its exact content."""

import os
import shlex

from immure import paths
from immure.cli.messages import say
from immure.errors import PolicyError
from immure.policy import trust
from immure.policy.document import CheckedFile
from immure.text import listed
from immure.workspace.git.repository import project_of


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise PolicyError("the current folder no longer exists") from None


def find(folder: str) -> str | None:
    """Return the nearest immure.toml from a folder up to the top of its project, or a trusted one that is gone."""
    top = project_of(folder)
    places = (path for path in _places(folder) if paths.within(path, top))
    return next((path for path in places if os.path.lexists(path) or trust.is_stored(path)), None)


def _places(folder: str) -> list[str]:
    return [os.path.join(each, trust.FILE_NAME) for each in paths.lineage(os.path.realpath(folder))]


def trusted_project_policy(folder: str) -> CheckedFile | None:
    """Return the project's immure.toml for `Policy.load`, which then uses the very content that was trusted.

    If it is not trusted, a person is asked. Returns None if there is no file, or if they choose to go on without it.
    With nobody to ask this raises `PolicyError`, since going on would drop whatever the file hides or forbids.
    """
    if (path := find(folder)) is None:
        if outer := next(filter(trust.is_stored, _places(folder)), None):
            apart = f"{outer} is not used, since {project_of(folder)} is a project of its own"
            say(apart, fix=f"to use it, add -p {shlex.quote(outer)}")
        return None
    if not os.path.lexists(path):  # A task may delete a guarded file that it does not run under.
        raise PolicyError(
            f"{path} is gone, and you had trusted it, so it may have hidden or forbidden something",
            fix="put it back, or run `immure trust --withdraw` to do without it",
        )
    checked = snapshot(path)
    if (problem := why_untrusted(checked)) is None:
        return checked.file
    from immure.cli import trust_question

    fix = f"`immure trust {shlex.quote(path)}` shows what it grants, and asks; `-p /dev/null` goes on without it"
    if not trust_question.can_ask():
        raise PolicyError(problem, fix=fix)
    say(problem)
    trust_question.show_account(checked)
    answer = trust_question.ask("Trust it? [y]es, [n]o and go on without it, or [q]uit [q]: ")
    if answer in ("y", "yes"):
        trust.grant(checked)
        return checked.file
    if answer in ("n", "no"):
        say(f"going on without {path}")
        return None
    raise PolicyError(f"{path} was not trusted, so nothing ran", fix=fix)


def snapshot(path: str) -> trust.Snapshot:
    return trust.snapshot(path, project_of(os.path.dirname(path)))


def why_untrusted(checked: trust.Snapshot) -> str | None:
    if (trusted := trust.stored(checked.file)) is None:
        return f"you have not trusted {checked.file}"
    if changed := checked.changes_since(trusted):
        others = [path for path in changed if path != checked.file]
        return f"{checked.file} has changed since you trusted it" + (f", in {listed(others, 5)}" if others else "")
    return None
