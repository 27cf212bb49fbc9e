"""init's side of a file's details: its owner, a link's target, and its extended attributes in one namespace."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

#: The most bytes of names and values that are reported for one file.
MAX_ATTRIBUTE_BYTES = 4096


def examine(path: str, name: str, namespace: str, forbidden_devices: set[int]) -> dict[str, object]:
    """Describe a file as `replies.FileDetails`. Of one on a forbidden device, only what `lstat` gives is told."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status = os.fstat(handle)
        details: dict[str, object] = {
            "name": name,
            "mode": status.st_mode,
            "size": status.st_size,
            "modified": status.st_mtime,
            "uid": status.st_uid,
            "gid": status.st_gid,
        }
        if status.st_dev not in forbidden_devices:
            with contextlib.suppress(OSError):  # The link dangles, or the attributes cannot be read.
                if stat.S_ISLNK(status.st_mode):
                    details["target"] = os.readlink("", dir_fd=handle)
                    details["target_mode"] = os.stat(path).st_mode
                else:
                    details["attributes"] = _attributes(path, namespace)
        return details
    finally:
        os.close(handle)


def _attributes(path: str, namespace: str) -> dict[str, str]:
    """Read a file's attributes, leaving out each that would pass `MAX_ATTRIBUTE_BYTES`."""
    found, room = {}, MAX_ATTRIBUTE_BYTES
    for name in sorted(os.listxattr(path, follow_symlinks=False)):
        if name.startswith(namespace):
            value = os.getxattr(path, name, follow_symlinks=False)
            if (size := len(os.fsencode(name)) + len(value)) <= room:
                room -= size
                found[name.removeprefix(namespace)] = value.decode(errors="replace")
    return found


def replace_attributes(file: int, namespace: str, values: dict[str, str]) -> None:
    """Make `values` an open file's only attributes in a namespace. If they cannot be stored, the old ones stay."""
    try:
        old = {name: os.getxattr(file, name) for name in os.listxattr(file) if name.startswith(namespace)}
    except OSError as error:
        if values or error.errno not in (errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise
        return
    try:
        _set_only(file, namespace, {namespace + key: value.encode() for key, value in values.items()})
    except OSError:
        with contextlib.suppress(OSError):
            _set_only(file, namespace, old)
        raise


def _set_only(file: int, namespace: str, values: dict[str, bytes]) -> None:
    for name in os.listxattr(file):
        if name.startswith(namespace):
            os.removexattr(file, name)
    for name, value in values.items():
        os.setxattr(file, name, value)
