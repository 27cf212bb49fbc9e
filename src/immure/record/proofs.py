"""Export and verify a proof that one entry is in a signed record, as a C2SP tlog-proof. It reveals no other entry."""

import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from immure import text
from immure.errors import ImmureError
from immure.record import merkle
from immure.record.checkpoints import Forged, Note
from immure.record.signing import PublicKey, decode, encode
from immure.record.verify import Log, note_in, open_plain

HEADER = "c2sp.org/tlog-proof@v1"

_PROOF = re.compile(
    re.escape(HEADER) + r"\nextra (\S+)\nindex (0|[1-9][0-9]{0,18})\n((?:\S+\n){0,64})\n(.*)", re.DOTALL
)


class Proven(NamedTuple):
    entry: dict[str, Any]
    task: str
    key: str


def export(folder: str, seq: int) -> str:
    """Return the proof of entry `seq`. The caller has verified the record."""
    try:
        note = note_in(folder)
        log = Log(folder)
    except Forged as error:
        raise ImmureError(f"the checkpoint in {folder} {error}") from None
    if note is None or not 0 <= seq < note.checkpoint.size:
        signed = f"entries 0 to {note.checkpoint.size - 1} are" if note else "none is"
        raise ImmureError(f"entry {seq} is not signed: {signed}")
    path = merkle.roots_of(merkle.inclusion_spans(seq, note.checkpoint.size), log.leaves())
    with open_plain(log.path) as file:
        line = next(itertools.islice(file, seq, None)).removesuffix(b"\n")
    return "\n".join([HEADER, f"extra {encode(line)}", f"index {seq}", *map(encode, path), "", note.text])


def is_meant_as_one(data: bytes) -> bool:
    return HEADER in text.decode(data[:4096], "replace")


def check(data: bytes, trusted: Collection[PublicKey]) -> Proven:
    """Verify a proof and return its entry. Raises `Forged`, whose message ends the sentence "the proof ..."."""
    try:
        if not (match := _PROOF.fullmatch(_normalised(data))):
            raise ValueError
        line = decode(match[1])
        path = [decode(each) for each in match[3].split()]
    except ValueError:
        raise Forged("is damaged") from None
    note = Note.read(match[4].encode())
    key = note.signer(trusted)
    signed = note.checkpoint
    if not merkle.proves_inclusion(merkle.leaf_hash(line), int(match[2]), signed.size, path, signed.root):
        raise Forged("does not lead from its entry to the root that was signed")
    return Proven(json.loads(line), signed.task, key)


def _normalised(data: bytes) -> str:
    """Undo changes that a mail, a shell or an editor makes to encoding and line ends, which are not signed."""
    return "\n".join(line.strip() for line in text.decode(data).strip().splitlines()) + "\n"


def kept_checkpoints(path: str, task: str) -> Iterator[Note]:
    """Read a saved checkpoint, or all of a task's checkpoints from the saved input of a `record.forward` command.

    Checking only the last is not enough: whoever can append could repeat an early one, or sign a rewritten history.
    """
    try:
        with open(path, "rb") as file:
            encoding = text.encoding_of(file.peek(4))
            lines = filter(None, map(str.strip, io.TextIOWrapper(file, encoding, errors="replace")))
            first = next(lines, "")
            if first.startswith("{"):
                yield from _forwarded(itertools.chain([first], lines), path, task)
            else:
                yield _copied([first, *itertools.islice(lines, 1000)])
    except OSError as error:
        raise ImmureError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except ValueError:
        raise ImmureError(f"{path} is not a checkpoint, or is damaged") from None


def _copied(lines: list[str]) -> Note:
    return Note.read("\n".join([*lines[:3], "", *lines[3:], ""]).encode())


def _forwarded(lines: Iterator[str], path: str, task: str) -> Iterator[Note]:
    """Yield a task's checkpoints from forwarded lines. A crash may have cut one short and joined it to the next."""
    start, is_found = f'{{"checkpoint":"immure/{task}\\n', False
    for line in lines:
        if line.startswith(start) and line.endswith(f'"task":"{task}"}}'):
            is_found = True
            yield Note.read(json.loads(line)["checkpoint"].encode())
    if not is_found:
        raise ImmureError(f"{path} has no checkpoint of task {task}")
