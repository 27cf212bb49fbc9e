"""The proof of one entry, as a C2SP tlog-proof. It discloses no other entry."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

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
    """Of a record that has been verified."""
    try:
        note, log = note_in(folder), Log(folder)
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
    return any(HEADER.encode(encoding) in data[:4096] for encoding in ("utf-8", "utf-16-le"))


def check(data: bytes, trusted: Collection[PublicKey]) -> Proven:
    """Raises `Forged`, whose message then ends the sentence "the proof ..."."""
    try:
        if not (match := _PROOF.fullmatch(_as_written(data))):
            raise ValueError
        line, path = decode(match[1]), [decode(each) for each in match[3].split()]
    except ValueError:
        raise Forged("is damaged") from None
    note = Note.read(match[4].encode())
    key, signed = note.signer(trusted), note.checkpoint
    if not merkle.proves_inclusion(merkle.leaf_hash(line), int(match[2]), signed.size, path, signed.root):
        raise Forged("does not lead from its entry to the root that was signed")
    return Proven(json.loads(line), signed.task, key)


def _as_written(data: bytes) -> str:
    """A mail, a shell or an editor may have changed the encoding and the ends of the lines. None of that is signed."""
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    return "\n".join(line.strip() for line in text.strip().splitlines()) + "\n"


def kept_checkpoints(path: str, task: str) -> Iterator[Note]:
    """A copy of a checkpoint, or all of that task's in what a `forward` command was given.

    The last alone would not do: whoever can add to the copy could repeat an early one, or sign a rewritten history.
    """
    try:
        with open(path, "rb") as file:
            encoding = "utf-16" if file.peek(2).startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig"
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
    """A line may have been cut short by a crash, and the next task's first line may follow directly."""
    start, is_found = f'{{"checkpoint":"immure/{task}\\n', False
    for line in lines:
        if line.startswith(start) and line.endswith(f'"task":"{task}"}}'):
            is_found = True
            yield Note.read(json.loads(line)["checkpoint"].encode())
    if not is_found:
        raise ImmureError(f"{path} has no checkpoint of task {task}")
