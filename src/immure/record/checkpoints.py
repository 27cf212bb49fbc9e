"""A checkpoint: the size and root of a task's tree, as a C2SP signed note."""

import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from immure.record.merkle import HASH_BYTES
from immure.record.signing import PublicKey, Signer, SoftwareSigner, decode, encode

NAME = "checkpoint"
#: A checkpoint is written under this name first. It is there from before a task's last line until that is signed.
DRAFT = "checkpoint.next"
#: Bytes. There is room for sixteen post-quantum signatures.
LONGEST = 128 << 10

_NOTE = re.compile(r"immure/([0-9a-z]{1,64})\n([1-9][0-9]{0,18})\n(\S+)\n\n((?:\u2014 [^\s\0-\x1f+]+ \S+\n)+)")


class Checkpoint(NamedTuple):
    task: str
    size: int
    root: bytes

    @property
    def origin(self) -> str:
        return f"immure/{self.task}"

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{encode(self.root)}\n"

    def signed(self, signers: Sequence[Signer]) -> str:
        """Raises `Forged` if a signer is at fault, whose work would otherwise make the record look tampered with."""
        lines = []
        for signer in signers:
            key = PublicKey.of(signer)
            stamp = b"" if key.algorithm != "ML-DSA-44" else int(time.time()).to_bytes(8)
            signature = stamp + signer.sign(self._message(key, stamp))
            if type(signer) is not SoftwareSigner and not self.is_signed_by(key, signature):
                raise Forged(f"was given a false {key.algorithm} signature by {key.name}")
            lines.append(f"\u2014 {key.name} {encode(key.id + signature)}\n")
        return f"{self.text}\n{''.join(lines)}"

    def _message(self, key: PublicKey, stamp: bytes) -> bytes:
        if key.algorithm != "ML-DSA-44":
            return self.text.encode()
        name, origin = (len(each).to_bytes(1) + each.encode() for each in (key.name, self.origin))
        return b"subtree/v1\n\0" + name + stamp + origin + (0).to_bytes(8) + self.size.to_bytes(8) + self.root

    def is_signed_by(self, key: PublicKey, signature: bytes) -> bool:
        start = 0 if key.algorithm != "ML-DSA-44" else 8
        return key.verifies(signature[start:], self._message(key, signature[:start]))


class Forged(ValueError):
    """Its message ends the sentence "the checkpoint ..."."""


class UnknownSigner(Forged):
    pass


class Note(NamedTuple):
    """Nothing in it is to be believed before `signer` has returned."""

    checkpoint: Checkpoint
    #: Each key's name, its id, and the signature.
    signatures: list[tuple[str, bytes, bytes]]
    text: str

    @classmethod
    def read(cls, data: bytes) -> "Note":
        try:
            if len(data) > LONGEST or not (match := _NOTE.fullmatch(text := data.decode())):
                raise ValueError
            checkpoint = Checkpoint(match[1], int(match[2]), decode(match[3]))
            lines = [(name, decode(blob)) for _, name, blob in map(str.split, match[4].splitlines())]
            if len(checkpoint.root) != HASH_BYTES:
                raise ValueError
        except ValueError:
            raise Forged("is not a signed note about a task") from None
        return cls(checkpoint, [(name, blob[:4], blob[4:]) for name, blob in lines], text)

    def signer(self, trusted: Collection[PublicKey]) -> str:
        """A name that has signed with every algorithm for which it is trusted. Raises `Forged`."""
        return min(key.name for key in self.signing_keys(trusted))

    def signing_keys(self, trusted: Collection[PublicKey]) -> set[PublicKey]:
        known = {(key.name, key.id): key for key in trusted}
        signed = set()
        for name, number, signature in self.signatures:
            if key := known.get((name, number)):
                if not self.checkpoint.is_signed_by(key, signature):
                    raise Forged(f"has a false {key.algorithm} signature")
                signed.add(key)
        if not signed:
            raise UnknownSigner(f"is signed by {self.signatures[0][0][:255]}, which is not a key that you trust")
        # By algorithm and not by key: a name may have had other keys, and the weaker algorithm alone is not enough.
        names, used = {key.name for key in signed}, {(key.name, key.algorithm) for key in signed}
        for key in trusted:
            if key.name in names and (key.name, key.algorithm) not in used:
                raise Forged(f"lacks its {key.algorithm} signature")
        return signed
