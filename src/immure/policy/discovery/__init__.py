"""`discover`: the parts of a policy that are worked out from the host when the policy is loaded."""

import importlib
from typing import Any

#: For each name, the module of this package whose `discover(folder)` returns the policy data for a project's folder.
MODULES = {
    "package-indexes": "package_indexes",
    "github-repository": "github_repository",
}


def discover(name: str, folder: str) -> dict[str, Any]:
    data: dict[str, Any] = importlib.import_module(f"{__name__}.{MODULES[name]}").discover(folder)
    return data
