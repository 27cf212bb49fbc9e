"""Copy the records of a driver's tasks from their nodes, and verify the copies. No name is taken on trust."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from immure.errors import ImmureError, SandboxGone
from immure.record import checkpoints, verify
from immure.record.signing import PublicKey
from immure.record.tasks import LOG_NAME
from immure.record.writer import is_task_id
from immure.text import clipped, harmless, size

_PIECE = 4 << 20


class Source(Protocol):
    """What collecting needs of a link."""

    node: str
    keys: list[PublicKey]
    tasks: list[str]

    def call(self, method: str, /, *arguments: object) -> Any: ...


class Collected(msgspec.Struct, frozen=True):
    task: str
    node: str
    #: As `immure verify` says; or "missing", if there is no copy.
    state: verify.State | Literal["missing"]
    detail: str
    #: The copy.
    folder: str | None = None


def collect(links: Collection[Source], current: Mapping[str, Source], folder: Path, limit: int) -> list[Collected]:
    """`current` has the link that now reaches each node, through which the records of an earlier one can be read."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    owners = {task: link for link in links for task in _listed(link)}
    owners |= {task: link for link in links for task in list(link.tasks)}  # What the driver saw start beats any claim.
    found = (_one(task, link, current.get(link.node, link), folder, limit) for task, link in owners.items())
    return sorted(found, key=lambda each: each.task)


def _listed(link: Source) -> Iterator[str]:
    with contextlib.suppress(SandboxGone):
        yield from map(str, link.call("records") if link.keys else ())


def _one(task: str, owner: Source, reader: Source, folder: Path, limit: int) -> Collected:
    if not (isinstance(task, str) and is_task_id(task)):
        return Collected(harmless(clipped(str(task), 80)), owner.node, "missing", "that is not the id of a task")
    copy = folder / task
    try:
        earlier = _verified(copy, owner) if copy.is_dir() and not copy.is_symlink() else None
    except ImmureError:
        earlier = None
    if earlier and earlier.state == "sealed":
        return earlier
    try:
        is_running = _fetch(reader, copy, limit)
        found = _verified(copy, owner)
    except (ImmureError, OSError, TypeError, ValueError) as error:
        return earlier or Collected(task, owner.node, "missing", harmless(clipped(str(error), 500)))
    if is_running and found.state == "crashed":  # A copy has no lock to show the difference.
        return msgspec.structs.replace(found, state="running")
    return found


def _verified(copy: Path, owner: Source) -> Collected:
    finding = verify.verify(str(copy), owner.keys)
    return Collected(copy.name, owner.node, finding.state, harmless(finding.detail), str(copy))


def _fetch(link: Source, copy: Path, limit: int) -> bool:
    """The files' names are ours, and the copy takes its place only once it is whole."""
    checkpoint, length, is_sealing, is_running = link.call("snapshot", copy.name)
    if length > limit or len(checkpoint or b"") > checkpoints.LONGEST:
        raise ImmureError(f"the record is larger than {size(limit)}", fix="raise `limit`")
    with tempfile.TemporaryDirectory(prefix=".", dir=copy.parent) as holder:
        (draft := Path(holder, copy.name)).mkdir(mode=0o700)
        with open(draft / LOG_NAME, "xb") as log:
            while (count := min(length - log.tell(), _PIECE)) > 0:
                if not log.write(link.call("piece", copy.name, log.tell(), count)[:count]):
                    break
        if checkpoint is not None:
            (draft / checkpoints.NAME).write_bytes(checkpoint)
        if is_sealing:
            (draft / checkpoints.DRAFT).touch()
        if os.path.lexists(copy):
            shutil.rmtree(copy)  # It refuses a link.
        draft.rename(copy)
    return is_running is True
