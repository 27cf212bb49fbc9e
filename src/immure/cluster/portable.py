"""A policy is read on the driver and enforced on a node, where its paths and variables mean something else."""

import os
from collections.abc import Collection, Iterable, Iterator

import msgspec

from immure.errors import PolicyError
from immure.policy import Policy, document
from immure.policy.values import HostPath

#: What a node would keep for itself, so that the next sandbox might not find it.
_KEPT_BY_ONE_MACHINE = "a cluster has none, since each node would keep its own"


def require_portable(policy: Policy, paths: Collection[str], variables: Collection[str]) -> None:
    """On the driver. `paths` and `variables` are those that the caller means as a node's."""
    origin = policy.source or "policy"
    for key, value in {
        "files.home": policy.files.home,
        "memory": policy.memory,
        "mcp": policy.mcp,
        "devices": policy.devices,
    }.items():
        if value:
            raise PolicyError(f"{origin}: {key}: {_KEPT_BY_ONE_MACHINE}", fix="remove it, or use a local `Sandbox`")
    if policy.workspace and policy.workspace.mode != "empty" and not policy.workspace.path:
        raise PolicyError(f"{origin}: workspace: a node has no current project", fix="give it a `path`")
    for key, path in _paths(policy):
        if not _is_beneath(path, paths):
            raise PolicyError(
                f"{origin}: {key}: {path} would be the node's, and not this machine's",
                fix="if that is what you mean, list it or a folder above it in `Cluster(node_paths=...)`",
            )
    for key, name in _variables(policy):
        if name.upper().startswith("RAY_"):
            raise PolicyError(f"{origin}: {key}: {name} is Ray's own, and no sandbox may have it", fix="remove it")
        if name not in variables:
            raise PolicyError(
                f"{origin}: {key}: {name} would be read from the node's environment, and not from this one",
                fix="if that is what you mean, list it in `Cluster(node_variables=...)`",
            )


def _paths(policy: Policy) -> Iterator[tuple[str, str]]:
    """Not `hide`, which only takes away, nor `rules`, whose text travels."""
    sources = [secret.source for secret in policy.secrets.values()]
    named: dict[str, Iterable[str | None]] = {
        "workspace.path": [_workspace(policy)],
        "files.read": [grant.path for grant in policy.files.read],
        "files.write": [grant.path for grant in policy.files.write],
        "image": [policy.image.path if policy.image else None],
        "network.ca": [grant.ca for grant in policy.network],
        "secrets": [*policy.secret_files(), *(path for each in sources for path in (each.ca, each.folder))],
        "approvals.folder": [policy.approvals.folder if policy.approvals else None],
        "record.folder": [policy.record.folder],
    }
    return ((key, path) for key, paths in named.items() for path in paths if path)


def _variables(policy: Policy) -> Iterator[tuple[str, str]]:
    yield from (("env.pass", name) for name in policy.env.passed)
    for name, secret in policy.secrets.items():
        yield from ((f"secrets.{name}", store.variable) for store in secret.stores(name) if store.variable)


def _workspace(policy: Policy) -> str | None:
    return policy.workspace.path if policy.workspace and policy.workspace.mode != "empty" else None


def _is_beneath(path: str, folders: Iterable[str]) -> bool:
    return ".." not in path.split("/") and any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in folders)


def for_this_node(policy: Policy, hidden: Iterable[str]) -> Policy:
    """On the node."""
    _require_the_same_rules(policy)
    hide = dict.fromkeys([*policy.files.hide, *map(HostPath, hidden)])
    return msgspec.structs.replace(policy, files=msgspec.structs.replace(policy.files, hide=tuple(hide)))


def _require_the_same_rules(policy: Policy) -> None:
    """An apply after the task has ended reads them by path, so none may differ here, or be the workload's to make."""
    granted = [_workspace(policy), *(grant.path for grant in policy.files.write)]
    writable = [os.path.realpath(path) for path in granted if path]
    for file in policy.rules:
        must_match = os.path.lexists(file) or _is_beneath(os.path.realpath(file), writable)
        if must_match and document.read_text(file, "rules") != file.text:
            raise PolicyError(
                f"{file}: the node has other rules under this name than the driver read",
                fix="make the two the same, or load the policy again",
            )
