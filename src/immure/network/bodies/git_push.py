"""Read the ref updates in the body of a `git-receive-pack` request. There is no I/O here."""

import re

from immure.network.bodies import packs
from immure.policy.requests import Action

MAX_LINES = 1000

#: The old id, the new id and the ref's name, in which git allows none of the characters that are left out.
_UPDATE = re.compile(rb"([0-9a-f]{40}(?:[0-9a-f]{24})?) ([0-9a-f]{40}(?:[0-9a-f]{24})?) (refs/[^\0- \x7f~^:?*\[\\]+)")
_SHALLOW = re.compile(rb"shallow [0-9a-f]{40}(?:[0-9a-f]{24})?")


def actions(body: bytes) -> list[Action]:
    """Return `git:VERB/REF` for each update, and `git:option/TEXT` for each push option. Raises ValueError.

    A server makes an update only if the ref is at the old id that the request gives, so that id can be believed.
    """
    lines, end = _section(body, 0)
    commands = [line.partition(b"\0") for line in lines if not _SHALLOW.fullmatch(line)]
    updates = [_update(command) for command, _, _ in commands]
    options: list[bytes] = []
    if any(b"push-options" in capabilities for _, _, capabilities in commands):
        options, end = _section(body, end)
    if body[end : end + 4] not in (b"", b"PACK"):
        raise ValueError("what follows its ref updates is not a pack")
    moved = [old for old, new, _ in updates if old.strip("0") and new.strip("0")]
    history = packs.History(memoryview(body)[end:], len(moved[0])) if moved else None
    found = [Action("git", (_verb(old, new, history), *ref.split(b"/"))) for old, new, ref in updates]
    return found + [Action("git", (b"option", option)) for option in options]


def _verb(old: str, new: str, history: packs.History | None) -> bytes:
    if not new.strip("0"):
        return b"delete"
    if not old.strip("0"):
        return b"create"
    return b"update" if history and history.leads_back(new, old) else b"force"


def _update(command: bytes) -> tuple[str, str, bytes]:
    match = _UPDATE.fullmatch(command)
    if not match or len(match[1]) != len(match[2]) or len(match[3]) > 1000 or re.search(rb"\.\.|/[./]|/\Z", match[3]):
        raise ValueError("it has a line that is not a plain ref update")
    return match[1].decode(), match[2].decode(), match[3]


def _section(body: bytes, place: int) -> tuple[list[bytes], int]:
    """Return the pkt-lines from `place` to the next flush, and the place after that."""
    lines: list[bytes] = []
    while (header := body[place : place + 4]) != b"0000":
        length = int(header, 16) if re.fullmatch(rb"[0-9a-f]{4}", header) else 0
        if length <= 4 or place + length > len(body):
            raise ValueError("it is not in git's pkt-line format")
        if len(lines) == MAX_LINES:
            raise ValueError(f"it has more than {MAX_LINES:,} ref updates or other lines")
        lines.append(body[place + 4 : place + length].removesuffix(b"\n"))
        place += length
    return lines, place + 4
