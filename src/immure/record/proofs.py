"""The proof of one entry, as a C2SP tlog-proof. It discloses no other entry."""

import itertools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from immure.errors import ImmureError
from immure.record import checkpoints, merkle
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
    note, log = note_in(folder), Log(folder)
    if note is None or not 0 <= seq < note.checkpoint.size:
        signed = f"entries 0 to {note.checkpoint.size - 1} are" if note else "none is"
        raise ImmureError(f"entry {seq} is not signed: {signed}")
    path = merkle.roots_of(merkle.inclusion_spans(seq, note.checkpoint.size), log.leaves())
    with open_plain(log.path) as file:
        line = next(itertools.islice(file, seq, None)).removesuffix(b"\n")
    return "\n".join([HEADER, f"extra {encode(line)}", f"index {seq}", *map(encode, path), "", note.text])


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


def kept_checkpoint(path: str, task: str | None) -> Note:
    """From a copy of a checkpoint, or the newest of that task's in what a `forward` command was given."""
    newest = None
    try:
        with open(path, "rb") as file:
            if not file.peek(1).startswith(b"{"):
                return Note.read(_as_written(file.read(2 * checkpoints.LONGEST)).encode())
            for line in file:
                if line.startswith(b'{"checkpoint":') and line.endswith(b"\n"):
                    note = Note.read(json.loads(line)["checkpoint"].encode())
                    newest = note if note.checkpoint.task == task else newest
    except OSError as error:
        raise ImmureError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise ImmureError(f"{path} is not a checkpoint, or is damaged") from None
    if newest is None:
        raise ImmureError(f"{path} has no checkpoint of task {task}")
    return newest
