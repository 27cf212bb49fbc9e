"""`immure trust`: trust a project's immure.toml, withdraw that, or list what is trusted."""

import argparse
import os

from immure.cli import project_policy
from immure.cli.messages import print_json, print_table, report_errors, say
from immure.errors import ImmureError, PolicyError
from immure.policy import trust
from immure.policy.document import similar_path
from immure.workspace.git.repository import project_of


def main(options: argparse.Namespace) -> int:
    if options.list and options.path:
        raise ImmureError("`--list` lists every trusted file, and takes no path")
    if options.json and not options.list:
        raise ImmureError("`--json` goes with `--list`", fix="`immure radius immure.toml --json` says what it grants")
    if options.list:
        return _list(options.json)
    path = _file_at(options.path or project_policy.current_folder())
    if options.withdraw:
        say(f"{path} is no longer trusted" if trust.withdraw(path) else f"{path} was not trusted")
        return 0
    if not os.path.lexists(path):
        raise ImmureError(f"there is no {path}", fix="`immure init` drafts one")
    return _grant(project_policy.snapshot(path), assume_yes=options.yes)


def _file_at(given: str) -> str:
    """Return the path under which trust in a file, or in a folder's file, is kept. It need not exist any more."""
    given = os.path.abspath(os.path.expanduser(given))
    folder, name = os.path.split(given)
    if os.path.isdir(given) and name != trust.FILE_NAME:
        return project_policy.find(given) or os.path.join(project_of(given), trust.FILE_NAME)
    if name != trust.FILE_NAME:
        raise ImmureError(
            f"{given} is neither a folder nor an {trust.FILE_NAME}{similar_path(given)}",
            fix="any other policy file needs no trust, since it is used only when you name it with -p",
        )
    return os.path.join(os.path.realpath(folder), name)


def _grant(checked: trust.Snapshot, *, assume_yes: bool) -> int:
    from immure.cli import trust_question

    trust_question.show_account(checked)
    if project_policy.why_untrusted(checked) is None:
        say(f"{checked.file} is already trusted")
        return 0
    if not (assume_yes or trust_question.can_ask()):
        raise ImmureError(
            "there is no terminal to ask on, so nothing was trusted", fix="add --yes to agree to all this"
        )
    if not assume_yes and trust_question.ask("Trust it? [y/N] ") not in ("y", "yes"):
        say("nothing was trusted")
        return 1
    trust.grant(checked)
    say(f"`immure agent` will use {checked.file} until it changes")
    return 0


def _list(as_json: bool) -> int:
    damaged: list[ImmureError] = []
    rows = [(_state_of(each), each.path) for each in trust.all_stored(damaged)]
    if as_json:
        print_json(*({"path": path, "state": state} for state, path in rows))
    elif rows:
        print_table(("STATE", "FILE"), rows, {"trusted": "green", "changed": "yellow"})
    else:
        say("no project's file is trusted")
    return report_errors(damaged)


def _state_of(trusted: trust.Trusted) -> str:
    if not os.path.lexists(trusted.path):
        return "gone"
    try:
        return "changed" if project_policy.snapshot(trusted.path).changes_since(trusted) else "trusted"
    except PolicyError:  # It loaded when it was trusted.
        return "changed"
