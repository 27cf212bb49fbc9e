"""Merge the file grants of two policies, so that neither makes writable what the other keeps read-only."""

import os

from immure.paths import within
from immure.policy.joins import Conflict, Data
from immure.policy.sections.basic import join_file_grants


def settle(earlier: Data, later: Data, result: Data, key: str) -> Data:
    """Adjust `result`, the merge of two policies or servers, so that no path is under both `read` and `write`."""
    if files := result.get("files"):
        result["files"] = _made_read_only(files, _paths(later, "read"))
        _refuse_reopening(earlier, later, result, f"{key}.files.write".lstrip("."))
    return result


def _paths(policy: Data, access: str) -> list[str]:
    return [os.path.realpath(grant["path"]) for grant in policy.get("files", {}).get(access, ())]


def _made_read_only(files: Data, narrowed: list[str]) -> Data:
    """Make read-only each writable path that a later policy grants only to read. Its labels stay."""
    moved = [grant for grant in files.get("write", ()) if os.path.realpath(grant["path"]) in narrowed]
    kept = [grant for grant in files.get("write", ()) if grant not in moved]
    return {**files, "read": join_file_grants(files.get("read", []), moved, "files.read"), "write": kept}


def _refuse_reopening(earlier: Data, later: Data, result: Data, key: str) -> None:
    """Raise `Conflict` if one policy's `write` would undo a read-only restriction that the other policy makes."""
    writable = [*_paths(earlier, "write"), *_paths(later, "write"), *_writable_workspace(result)]
    for restricting, granting in ((earlier, later), (later, earlier)):
        read_only = _paths(restricting, "read")
        for path in _paths(granting, "write"):
            holders = [each for each in (*read_only, *_paths(restricting, "write")) if within(path, each)]
            if (holder := max(holders, key=len, default="")) not in read_only:
                continue
            if holder == path:
                is_reopened = restricting is earlier
            else:
                is_reopened = any(each != holder and within(holder, each) for each in writable)
            if is_reopened:
                raise Conflict(key, f"one policy makes {holder} read-only, and another would make {path} writable")


def _writable_workspace(policy: Data) -> list[str]:
    """Return the workspace if it is writable. Without a path it is the nearest repository, or else this folder."""
    workspace = policy.get("workspace", {})
    if workspace.get("mode") in ("readonly", "empty"):
        return []
    if "path" in workspace:
        return [os.path.realpath(workspace["path"])]
    folder = os.getcwd()
    while folder != "/" and not os.path.lexists(f"{folder}/.git"):
        folder = os.path.dirname(folder)
    return [os.getcwd() if folder == "/" else folder]
