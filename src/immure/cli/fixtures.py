"""What `demo` and `doctor` need in order to run a script of their own in a sandbox."""

import os
import sys
from typing import Any


def python() -> list[str]:
    """The command for this very interpreter, outside any virtual environment."""
    return [os.path.realpath(getattr(sys, "_base_executable", sys.executable)), "-I", "-S"]


def policy_with_python(**sections: Any) -> dict[str, Any]:
    """A policy under which `python()` runs, whether or not it is on PATH."""
    files = sections.pop("files", {})
    return {"files": {**files, "read": [sys.base_prefix, *files.get("read", ())]}, **sections}
