"""A second verifier, which follows docs/record.md and shares no code with immure: `independent.py FOLDER KEY_FILE`."""

import base64
import fcntl
import hashlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey


class Refused(Exception):
    """Its argument is the state."""


def require(condition):
    if not condition:
        raise Refused("tampered")


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def unbase64(text):
    data = base64.b64decode(text)
    require(base64.b64encode(data).decode() == text)
    return data


def split(count):
    k = 1
    while 2 * k < count:
        k *= 2
    return k


def root(leaves):
    if len(leaves) == 1:
        return sha256(b"\x00", leaves[0])
    k = split(len(leaves))
    return sha256(b"\x01", root(leaves[:k]), root(leaves[k:]))


def read_keys(text):
    """Each key's name, type and bytes, by its label."""
    keys = {}
    for line in text.splitlines():
        if line and not line.startswith("#"):
            name, number, encoded = line.split("+", 2)
            data = unbase64(encoded)
            require(sha256(name.encode(), b"\n", data)[:4].hex() == number)
            keys[f"{name}+{number}"] = name, data[0], data[1:]
    return keys


def check_checkpoint(data, keys):
    try:
        return _check_checkpoint(data, keys)
    except (ValueError, InvalidSignature):
        raise Refused("tampered") from None


def _check_checkpoint(data, keys):
    origin, size, encoded, blank, *lines, last = data.decode().split("\n")
    require(len(data) <= 128 * 1024 and lines and blank == last == "")
    require(re.fullmatch("immure/[0-9a-z]{1,64}", origin) and re.fullmatch("[1-9][0-9]{0,18}", size))
    require(len(digest := unbase64(encoded)) == 32)
    signers = set()
    for line in lines:
        dash, name, blob = line.split(" ")
        require(dash == "\u2014" and re.fullmatch(r"[^\x00-\x1f\s+]+", name) and blob)
        blob = unbase64(blob)
        if (label := f"{name}+{blob[:4].hex()}") not in keys:
            continue
        _, kind, key = keys[label]
        if kind == 0x01:
            Ed25519PublicKey.from_public_bytes(key).verify(blob[4:], f"{origin}\n{size}\n{encoded}\n".encode())
        else:
            message = b"subtree/v1\x0a\x00" + bytes([len(name)]) + name.encode() + blob[4:12]
            message += bytes([len(origin)]) + origin.encode() + bytes(8) + int(size).to_bytes(8, "big") + digest
            MLDSA44PublicKey.from_public_bytes(key).verify(blob[12:], message)
        signers.add(label)
    if not signers:
        raise Refused("untrusted")
    used = {keys[label][:2] for label in signers}
    require(all((name, kind) in used for name, kind, _ in keys.values() if name in dict(used)))
    return SimpleNamespace(task=origin.removeprefix("immure/"), size=int(size), root=digest, signers=signers)


def fields(leaves, index):
    try:
        entry = json.loads(leaves[index])
    except (ValueError, IndexError):
        return {}
    return entry if isinstance(entry, dict) else {}


def is_locked(path):
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def verdict(folder, key_text, kept=()):
    keys = read_keys(key_text)
    kept = [check_checkpoint(each, keys) for each in kept]
    try:
        return _verdict(Path(folder), keys, kept)
    except Refused as refused:
        return refused.args[0]


def _verdict(folder, keys, kept):
    log, note = folder / "log.jsonl", folder / "checkpoint"
    is_id = re.fullmatch("[0-9a-hjkmnp-tv-z]{16}", folder.name)
    if not log.exists():
        require(not note.exists() and not kept)
        if not is_id:
            raise ValueError("it is not a record")
        return "crashed"
    locked = is_locked(log)
    data = note.read_bytes() if note.exists() else None
    signed = check_checkpoint(data, keys) if data else None
    *leaves, torn = log.read_bytes().split(b"\n")
    first = fields(leaves, 0)
    is_sealed = False
    if signed:
        require(len(leaves) >= signed.size and root(leaves[: signed.size]) == signed.root)
        require(not is_id or folder.name == signed.task)
        require(all(label in signed.signers for label in first.get("keys", ()) if label in keys))
        is_sealed = fields(leaves, signed.size - 1).get("operation") == "task.end"
    if is_sealed:
        require(len(leaves) == signed.size and not torn)
    elif fields(leaves, -1).get("operation") == "task.end":
        require(locked or (folder / "checkpoint.next").exists() or data == b"")
    for each in kept:
        require(each.task == (signed.task if signed else first.get("task")))
        require(each.size <= len(leaves) and root(leaves[: each.size]) == each.root)
    if signed and first.get("format", 0) > 2:
        raise ValueError("it is in a later format")
    return "sealed" if is_sealed else "running" if locked else "crashed"


def proven(data, key_text):
    """The entry in a proof."""
    head, _, note = data.partition(b"\n\n")
    header, extra, index, *path = head.decode().split("\n")
    require(header == "c2sp.org/tlog-proof@v1" and extra.startswith("extra ") and index.startswith("index "))
    signed, leaf, index = check_checkpoint(note, read_keys(key_text)), unbase64(extra[6:]), int(index[6:])

    def climb(index, size, path):
        require(bool(path) == (size > 1))
        if size == 1:
            return root([leaf])
        if index < (k := split(size)):
            return sha256(b"\x01", climb(index, k, path[:-1]), path[-1])
        return sha256(b"\x01", path[-1], climb(index - k, size - k, path[:-1]))

    require(0 <= index < signed.size and climb(index, signed.size, [unbase64(each) for each in path]) == signed.root)
    return json.loads(leaf)


if __name__ == "__main__":
    print(state := verdict(sys.argv[1], Path(sys.argv[2]).read_text()))
    sys.exit(state != "sealed")
