"""The changes that `immure doctor --fix` offers and `--revert` takes back. Each is shown, and made only after a yes."""

import os
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from immure.cli.probes import PROCESS_WALL, Check
from immure.errors import ImmureError
from immure.policy import settings
from immure.state import store
from immure.text import escape_controls
from immure.walls import apparmor, diagnosis


class Change(NamedTuple):
    question: str
    #: Everything that the change does, with its benefits and risks.
    description: str
    apply: Callable[[], None]


def offers(checks: Sequence[Check], named: str | None) -> list[Change]:
    """List the fixes that suit this machine, the narrowest first, or only the `named` one."""
    statuses = {check.layer: check.status for check in checks}
    if named == "process" and statuses[PROCESS_WALL] != "ok":
        raise ImmureError("the process wall does not work here, so nothing was changed", fix="see the fixes above")
    if named == "apparmor" and not os.path.exists(apparmor.parser_path()):
        raise ImmureError(f"there is no {apparmor.parser_path()}, so nothing was changed", fix="see the fixes above")
    if named:
        return [_install_launcher() if named == "apparmor" else _default_to_process_wall()]
    if "untried" not in statuses.values():  # The container wall has started.
        return [_remove_settings()] if _defaults_to_process_wall() else []
    found = [_install_launcher()] if any(diagnosis.APPARMOR_FIX in (check.fix or "") for check in checks) else []
    if statuses[PROCESS_WALL] == "ok" and not _defaults_to_process_wall():
        found.append(_default_to_process_wall())
    return found


def reversals() -> list[Change]:
    """List what would take back each fix that is in place."""
    # The setting comes first, so that a refusal by sudo does not leave the weaker wall as the default.
    found = [_remove_settings()] if os.path.lexists(settings.path()) else []
    if apparmor.is_installed() or os.path.exists(apparmor.profile_path(os.geteuid())):
        found.append(_remove_launcher())
    return found


def is_accepted(change: Change, *, assume_yes: bool) -> bool:
    """Show a change and ask about it. With no terminal to ask on, the answer is no."""
    print("", *map(escape_controls, change.description.splitlines()), sep="\n", flush=True)
    if assume_yes or not can_ask():
        return assume_yes
    print(f"\n{change.question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def can_ask() -> bool:
    """Return whether a person can both read the question and answer it."""
    return os.isatty(0) and os.isatty(1)


def _defaults_to_process_wall() -> bool:
    return settings.load().isolation == "process"


def _install_launcher() -> Change:
    user = os.geteuid()
    command = apparmor.root_command("install")
    description = f"""\
AppArmor: give user namespaces to a root-owned copy of immure's launcher, and not to Python. As root,
    {shlex.join(command)}
copies the launcher into {apparmor.folder(user)}, which only root can change and only you can enter,
and writes and loads {apparmor.profile_path(user)}:

{textwrap.indent(apparmor.profile(user), "    ")}
Root runs that script from this installation of immure, so agree only if you trust all who can change it.
A program of yours that sets out to can then get user namespaces through the launcher. So can another user's through
`aa-exec`, as with each such profile that Ubuntu ships. Sandboxes still cannot. Run this again after upgrading immure.
`immure doctor --revert` removes it."""
    return Change("Install the launcher and its profile?", description, lambda: _as_root("install", command))


def _remove_launcher() -> Change:
    user = os.geteuid()
    command = apparmor.root_command("remove")
    description = f"""\
AppArmor: as root,
    {shlex.join(command)}
removes {apparmor.folder(user)}, and unloads and removes {apparmor.profile_path(user)}."""
    return Change("Remove the launcher and its profile?", description, lambda: _as_root("remove", command))


def _as_root(action: str, command: list[str]) -> None:
    # sudo is not looked up on PATH, where a sandbox may have planted one that steals the password.
    sudo = [f"{apparmor.PREFIX}/usr/bin/sudo"] if os.geteuid() else []
    try:
        status = subprocess.run([*sudo, *command], check=False).returncode
        problem = f"it ended with status {status}" if status else None
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}"
    if problem:
        fix = f"have root run `{shlex.join(command)}`"
        if action == "install":
            fix += ", or use `immure doctor --fix process`, which needs no root"
        raise ImmureError(f"cannot {action} the launcher: {problem}", fix=fix)


def _default_to_process_wall() -> Change:
    content = f'version = {settings.FORMAT_VERSION}\nisolation = "process"\n'
    description = f"""\
The process wall: make it your default, by writing {settings.path()}:

{textwrap.indent(content, "    ")}
It is weaker than the container wall: a command shares this machine's namespaces, and can tell which files exist.
A wall that a flag or a policy names, `min_isolation` and a ceiling still come first.
`immure doctor --revert` removes it."""

    def write() -> None:
        try:
            store.write(settings.path(), content.encode(), durable=True)
        except ImmureError as error:
            raise ImmureError(error.message, fix="set XDG_CONFIG_HOME to a folder of your own") from None

    return Change("Make the weaker wall your default?", description, write)


def _remove_settings() -> Change:
    def remove() -> None:
        try:
            os.unlink(settings.path())
        except OSError as error:
            raise ImmureError(f"cannot remove {settings.path()}: {error.strerror}") from None

    description = f"The container wall: make it your default again, by removing {settings.path()}."
    return Change("Remove that file?", description, remove)
