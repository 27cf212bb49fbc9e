"""`%pip`: install packages where this interpreter finds them, although its own installation is read-only."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from immure.guest.cells import Cells

_PIP_SETTINGS = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "PIP_NO_WARN_SCRIPT_LOCATION": "0",  # pip reads this as the value of `warn_script_location`.
    "PIP_RETRIES": "2",
}
_UNREACHABLE = re.compile(rb"ConnectionError|ProxyError|NameResolutionError|HTTP error 403|Failed to fetch")
_NO_INDEX = (
    "pip could not reach a package index. The sandbox's policy must grant one: whoever runs the sandbox or the server "
    'can add `profiles = ["packages"]` to the policy or template, or the index\'s hosts under [network]'
)


class PipError(Exception):
    """pip failed, or there is none."""


def shell(command: str, **streams: Any) -> subprocess.Popen[bytes]:
    program = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    return subprocess.Popen([program, "-c", command], env={**_PIP_SETTINGS, **os.environ}, **streams)


def pip(cells: Cells, arguments: str) -> None:
    is_unreachable = False
    with shell(f"{_installer(cells.overlay())} {arguments}", stderr=subprocess.PIPE) as process:
        for line in process.stderr or ():
            is_unreachable = is_unreachable or bool(_UNREACHABLE.search(line))
            sys.stderr.write(line.decode(errors="replace"))
    cells.find_packages()
    if process.returncode:
        raise PipError(_NO_INDEX if is_unreachable else f"pip ended with status {process.returncode}")


def _installer(overlay: str) -> str:
    """Return the shell command that stands for `pip`."""
    is_open = not _is_protected()
    is_writable = is_open and os.access(sysconfig.get_path("purelib"), os.W_OK)
    has_user_site = is_open and site.ENABLE_USER_SITE and _can_make(site.getusersitepackages())
    python = sys.executable if is_writable or has_user_site else _make_overlay(overlay)
    if importlib.util.find_spec("pip"):
        return f"{shlex.quote(python)} -m pip"
    for folder in (f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", "/usr/share/python-wheels"):
        for wheel in glob.glob(f"{folder}/pip-*.whl"):
            return f"{shlex.quote(python)} {shlex.quote(wheel)}/pip"
    if shutil.which("uv"):  # It cannot install into the user's site-packages.
        return f"UV_PYTHON={shlex.quote(python if is_writable else _make_overlay(overlay))} uv pip"
    raise PipError(f"{sys.executable} has no pip, and uv is not on PATH: install either on the host or in the image")


def _is_protected() -> bool:
    """Check whether pip will refuse to install for this Python, as it is externally managed (PEP 668)."""
    is_marked = sys.prefix == sys.base_prefix and os.path.exists(f"{sysconfig.get_path('stdlib')}/EXTERNALLY-MANAGED")
    return is_marked and os.environ.get("PIP_BREAK_SYSTEM_PACKAGES", "").lower() not in ("1", "true", "yes", "on")


def _can_make(folder: str) -> bool:
    return os.access(folder, os.W_OK) if os.path.exists(folder) else _can_make(os.path.dirname(os.path.abspath(folder)))


def _make_overlay(folder: str) -> str:
    """Make a virtual environment that also has this interpreter's packages, and return its Python."""
    link = f"{folder}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages/immure.pth"
    if not os.path.exists(link):
        subprocess.run([sys.executable, "-I", "-m", "venv", "--without-pip", folder], check=True)
        with open(link, "w", encoding="utf-8") as file:
            for path in sys.path:
                if path.endswith("-packages") and not path.startswith(folder):
                    file.write(f"import site; site.addsitedir({path!a})\n")
    return f"{folder}/bin/python"
