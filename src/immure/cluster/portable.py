"""Check policies that are read on the driver but enforced on a node, where paths and variables mean something else."""

import os
from collections.abc import Collection, Iterable

import msgspec

from immure.errors import PolicyError
from immure.policy import Policy, document
from immure.policy.keys import node_uses
from immure.policy.sections.hiding import HiddenPath

#: The order in which problems are reported: first the kinds that no option of `Cluster` can allow.
_ORDER = ("state", "project", "path", "variable")


def require_portable(policy: Policy, paths: Collection[str], variables: Collection[str]) -> None:
    """Refuse, on the driver, a policy that takes from a node anything but the `paths` and `variables` listed."""
    for use in sorted(node_uses(policy, ""), key=lambda use: _ORDER.index(use.kind)):
        where = f"{policy.source or 'policy'}: {use.key}"
        if use.kind == "state":
            problem = "a cluster has none, since each node would keep its own"
            raise PolicyError(f"{where}: {problem}", fix="remove it, or use a local `Sandbox`")
        if use.kind == "project":
            raise PolicyError(f"{where}: a node has no current project", fix="give it a `path`")
        if use.kind == "path" and not _is_beneath(use.name, paths):
            raise PolicyError(
                f"{where}: {use.name} would be the node's, and not this machine's",
                fix="if that is what you mean, list it or a folder above it in `Cluster(node_paths=...)`",
            )
        if use.kind == "variable" and use.name.upper().startswith("RAY_"):
            raise PolicyError(f"{where}: {use.name} is Ray's own, and no sandbox may have it", fix="remove it")
        if use.kind == "variable" and use.name not in variables:
            raise PolicyError(
                f"{where}: {use.name} would be read from the node's environment, and not from this one",
                fix="if that is what you mean, list it in `Cluster(node_variables=...)`",
            )


def _is_beneath(path: str, folders: Iterable[str]) -> bool:
    return ".." not in path.split("/") and any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in folders)


def for_this_node(policy: Policy, hidden: Iterable[str]) -> Policy:
    """Return the policy as this node enforces it: with the `hidden` paths added, and without its user's settings."""
    _require_the_same_rules(policy)
    hide = dict.fromkeys([*policy.files.hide, *map(HiddenPath, hidden)])
    return msgspec.structs.replace(
        policy, files=msgspec.structs.replace(policy.files, hide=tuple(hide), settings=False)
    )


def _require_the_same_rules(policy: Policy) -> None:
    """Refuse rule files that differ on this node, or that the workload could create, since a later apply reads them."""
    granted: list[str | None] = [grant.path for grant in policy.files.write]
    if policy.workspace and policy.workspace.mode != "empty":
        granted.append(policy.workspace.path)
    writable = [os.path.realpath(path) for path in granted if path]
    for file in policy.rules:
        must_match = os.path.lexists(file) or _is_beneath(os.path.realpath(file), writable)
        if must_match and document.read_text(file, "rules") != file.text:
            raise PolicyError(
                f"{file}: the node has other rules under this name than the driver read",
                fix="make the two the same, or load the policy again",
            )
