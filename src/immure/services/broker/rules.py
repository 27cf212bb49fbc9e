"""The key broker's configuration file, whose rules say which attested runtime may receive which secret."""

import os
from datetime import datetime
from typing import Annotated, Literal, Self

import msgspec

from immure.attest import evidence, material, tdx
from immure.attest.evidence import Kind
from immure.attest.findings import Expected
from immure.errors import ImmureError, PolicyError
from immure.policy import document, schema
from immure.policy.schema import Section
from immure.policy.sections.attestation import USUAL_PCRS, Pcrs
from immure.policy.sections.secrets import Source
from immure.policy.values import Duration, HostPath, VariableName

_MEASUREMENTS = {"tpm": 32, "snp": 48, "tdx": 4 * tdx.REGISTER}
_LISTS = ("with", "measurement", "runtime", "policy", "image")


class Hex(str):
    @classmethod
    def read(cls, value: object) -> Self:
        try:
            return cls(evidence.from_hex(value.strip().removeprefix("sha256:")).hex())  # type: ignore[attr-defined]
        except (ValueError, AttributeError):
            raise ValueError("expected whole bytes of hex, in quotes") from None


class Rule(Section, frozen=True):
    secret: VariableName
    source: Source = msgspec.field(name="from")
    kind: Kind
    #: Keys, certificates, revocation lists and collateral. They are read anew for each request.
    files: Annotated[tuple[HostPath, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="with")
    measurement: tuple[Hex, ...]
    runtime: tuple[Hex, ...]
    policy: tuple[Hex, ...]
    #: The accepted image digests. If there are none, the task must have no image.
    image: tuple[Hex, ...] = ()
    pcrs: Pcrs = USUAL_PCRS
    min_tcb: dict[str, int] = msgspec.field(default_factory=dict)
    allow_emulator: bool = False
    ttl: Duration = Duration(900)

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        table.update({key: [table[key]] for key in _LISTS if isinstance(table.get(key), str)})
        for key in ("measurement", "runtime", "policy"):
            if not table.get(key):
                raise ValueError(
                    f"with no expected `{key}`, it would release to anything; `immure attest digests` gives it"
                )

    def __post_init__(self) -> None:
        if any(len(each) != 2 * _MEASUREMENTS[self.kind] for each in self.measurement):
            whole = ": MRTD, then RTMR 0 to 2" if self.kind == "tdx" else ""
            raise ValueError(f"a `measurement` for {self.kind} has {_MEASUREMENTS[self.kind]} bytes{whole}")
        if any(len(each) != 64 for each in (*self.runtime, *self.policy, *self.image)):
            raise ValueError("the digest of a runtime, a policy or an image has 32 bytes")
        if self.source.broker:
            raise ValueError("a broker's secret cannot come from a broker")

    def expected(self, nonce: bytes, at: datetime) -> Expected:
        return Expected(
            at=at,
            nonce=nonce,
            measurements=[bytes.fromhex(each) for each in self.measurement],
            pcrs=self.pcrs if self.kind == "tpm" else (),
            least_tcb=self.min_tcb,
            runtimes=self.runtime,
            policies=self.policy,
            images=self.image or ("none",),
        )


class Rules(Section, frozen=True):
    release: Annotated[tuple[Rule, ...], msgspec.Meta(min_length=1)]
    version: Literal[1] = 1


def load(path: str) -> Rules:
    rules = schema.convert(document.read(path), Rules, base=os.path.dirname(os.path.abspath(path)), origin=path)
    for number, rule in enumerate(rules.release):
        try:
            material.load(rule.files)
        except ImmureError as error:
            raise PolicyError(f"{path}: release[{number}].with: {error.message}") from None
    return rules
