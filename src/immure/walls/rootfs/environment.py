"""The variables that a command starts with."""

from collections.abc import Iterable, Mapping

from immure import paths
from immure.policy import Env
from immure.walls.rootfs import nix, toolchains, view
from immure.walls.rootfs.user import User

#: Passed in by default: they say how to show text, and nothing about the caller's accounts.
PRESENTATION = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    *("LC_ADDRESS", "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_NAME", "LC_PAPER", "LC_TELEPHONE", "TZ", "TIME_STYLE"),
    *("TERM", "COLORTERM", "COLORFGBG", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "VTE_VERSION"),
    *("NO_COLOR", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "LS_COLORS", "GREP_COLORS", "GCC_COLORS"),
)

_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"


def build(
    env: Env, caller: Mapping[str, str], user: User, shown: Iterable[str], settings: Mapping[str, str]
) -> dict[str, str]:
    """Return a sandbox's variables.

    `shown` are the host paths that it sees, and `settings` configure the caller's tools.
    """
    variables = {
        "PATH": caller.get("PATH") or _USUAL_PATH,
        "HOME": user.home,
        "USER": user.name,
        "LOGNAME": user.name,
        "SHELL": user.shell,
        "LANG": "C.UTF-8",
    }
    if user.uid == 0:  # As root, tar restores owners, which takes a capability.
        variables["TAR_OPTIONS"] = "--no-same-owner"
    if "/etc" in shown:
        variables["GIT_CONFIG_SYSTEM"] = f"{view.OWN_ETC}/gitconfig"
    for manager in toolchains.MANAGERS:  # XDG variables are not passed in, so name any folder that they moved.
        folder = toolchains.expand(manager.usual, caller, user.home)
        if folder != user.home + manager.usual[1:] and _leads_to(folder, shown):
            variables[manager.variable] = folder
    variables |= {**nix.variables(caller), **settings}
    locators = [name for name in toolchains.LOCATORS if name in caller and _leads_to(caller[name], shown)]
    for name in (*PRESENTATION, *toolchains.SELECTORS, *locators, *env.passed):
        if name in caller:
            variables[str(name)] = caller[name]
    return variables | env.set


def _leads_to(folder: str, shown: Iterable[str]) -> bool:
    traced = paths.trace_if_there(folder) if folder.startswith("/") else None
    return traced is not None and any(
        paths.within(traced.real, path) or paths.within(path, traced.real) for path in shown
    )
