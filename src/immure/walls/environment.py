"""The variables that a command starts with."""

from collections.abc import Iterable, Mapping

from immure.policy import Env
from immure.walls import paths, toolchains, view
from immure.walls.user import User

#: Passed in by default: they say how to show text, and nothing about the caller's accounts.
PRESENTATION = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    *("TZ", "TERM", "COLORTERM", "NO_COLOR"),
)

_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"


def build(env: Env, caller: Mapping[str, str], user: User, shown: Iterable[str]) -> dict[str, str]:
    """`shown` are the host paths that the sandbox has."""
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
