"""The project's own parsers, beyond the network's. Any input gives a value or that parser's own refusal.

The seeded tests and the fuzzer share this table.
"""

import base64
import contextlib
import gzip
import json
import socket
import struct
import tempfile
import tomllib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from immure import Policy, PolicyError
from immure.attest import snp, structures, tdx, tsm
from immure.attest.evidence import Refused
from immure.credentials import sigv4
from immure.images import kernel_files, kernel_modules
from immure.images.dockerfile import ignore, planning
from immure.images.dockerfile.plan import DockerfileError
from immure.images.formats import BadImage, Settings
from immure.inside.vm import fuse, multiplexer
from immure.network.secrets import compressed, redaction
from immure.policy import values
from immure.policy.cedar import rules
from immure.policy.sections import image
from immure.policy.sections.tools import Rate
from immure.record import checkpoints, proofs
from immure.record.signing import PublicKey, SoftwareSigner
from immure.services import web
from immure.services.devices import description
from immure.services.e2b import rpc
from immure.walls import replies
from immure.workspace.git import config as gitconfig
from immure.workspace.git import control_files
from immure.workspace.git import index as git_index
from immure.workspace.git import settings as git_settings
from immure.workspace.git.redaction import without_credentials

EXAMPLE = Path(__file__).parents[2] / "examples/care-room"
SECRET, STAND_IN = b"dummy-secret-value", b"placeholder-value0"
_SIGNER = SoftwareSigner("test", "Ed25519", bytes(32))
_NOTE = checkpoints.Checkpoint("abc", 1, bytes(32)).signed([_SIGNER]).encode()
_NOWHERE = control_files.Surroundings(lambda path: False, lambda path: False, ())


class Parser(NamedTuple):
    read: Callable
    refusals: tuple
    seeds: list

    def check(self, data):
        with contextlib.suppress(*self.refusals):
            self.read(data)


def _text(data):
    return data.decode(errors="surrogateescape")


def _from_a_file(read):
    def reading(data):
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(data)
            return read(file.name)

    return reading


def _git_config(data):
    text = _text(data)
    try:
        seen = without_credentials(text)
    except ValueError as error:
        raise AssertionError("hiding credentials must never fail") from error
    settings = gitconfig.parse(text)
    assert git_settings.difference(seen, seen, text) == {}
    changes = git_settings.difference("", text, "")
    git_settings.split(changes, "", "/nowhere/.git/config", _NOWHERE)
    assert gitconfig.by_key(gitconfig.parse(git_settings.merged("", changes))) == changes
    assert gitconfig.parse(git_settings.merged(text, {key: [] for key in changes})) == []
    named = [each for each in settings if each.section]
    assert [each[:4] for each in gitconfig.parse(gitconfig.render(named))] == [each[:4] for each in named]


def _git_control_file(data):
    for name in (".git", "commondir", "gitdir", "sequencer/todo", "sequencer/opts", "objects/info/alternates"):
        control_files.is_harmless(f"/nowhere/.git/worktrees/a/{name}", name, data, _NOWHERE)


def _value(data):
    for kind in (values.Size, values.Duration, Rate):
        with contextlib.suppress(ValueError):
            kind.read(_text(data))


def _image_name(data):
    name = image.ImageName.read(_text(data), "/")
    assert image.ImageName.read(str(name), "/").place == name.place


def _dockerfile(data):
    planning.plan_text(data.decode(errors="replace"), "Dockerfile", lambda name: Settings(), arguments={"A": "a"})


def _dockerignore(data):
    patterns = ignore.IgnoreRules(data.decode(errors="replace"))
    patterns.judge(patterns.judge(patterns.top, "src"), "a.py")


def _cedar(data):
    file = rules.RuleFile("rules.cedar")
    file.text = _text(data)
    assert all(rule in file.text for _, rule in file.statements())


def _policy(data):
    try:
        table = tomllib.loads(data.decode())
    except (ValueError, RecursionError):
        return
    Policy.from_dict(table, base="/")


def _sieved(make):
    def sieve(data):
        cut = len(data) // 2
        sieve = make(redaction.ResponseRedaction([(SECRET, STAND_IN)]))
        return sieve.feed(data[:cut]) + sieve.feed(data[cut:]) + sieve.flush()

    return sieve


def _compressed(data):
    passed = _sieved(lambda found: compressed.CompressedRedactor(found, is_gzip=True))(data[:2000])
    assert SECRET not in gzip.decompress(passed)


def _tpm(data):
    for read in (structures.Public.read, structures.Signature.read):
        with contextlib.suppress(Refused):
            read(data)
    structures.Statement.read(data, structures.QUOTE).as_policy()


def _reports(data):
    list(tsm.certificates_in(data))
    for read in (read for vendor in (snp, tdx) for read in (vendor.measurement_of, vendor.require_no_host_access)):
        with contextlib.suppress(Refused):
            read(data)


def _trunk(data):
    """However it is cut, the frames that come out are the start of what went in."""
    frames, (ours, theirs) = [], socket.socketpair()
    with ours, theirs:
        stream = multiplexer.Multiplexer(ours.fileno(), lambda *frame: frames.append(frame))
        for piece in (data[:7], data[7:4096]):
            theirs.sendall(piece)
            stream.run_once(0)
    assert data.startswith(b"".join(struct.pack("<BQI", *head, len(body)) + body for *head, body in frames))


def _fuse(data):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        file.seek(0)
        messages = list(fuse._messages(file.fileno(), 40))
    assert data.startswith(b"".join(messages)) and all(len(each) >= 40 for each in messages)


def _index(version):
    entry = struct.pack("!24xI32xH", 0o160000, 3) + b"\0" * (version == 4) + b"sub" + bytes(1 if version == 4 else 7)
    return struct.pack("!4sII", b"DIRC", version, 1) + entry + bytes(20)


_QUOTE = struct.pack(">IHHH17xQIHB3xH32x", 0xFF544347, structures.QUOTE, 0, 0, 1, 1, structures.SHA256, 3, 32)
_POLICY = b"""
agent = "a"
limits = { memory = "1G", time = "1h" }
secrets.A.from = "env:A"
network = [{ host = "*.a.test", ports = [1], allow = ["GET /a"], secret = "A", budget = { upload = "1M" } }]
tools.b = { operation = "write", args.c = { min = 1, pattern = "a+" }, budget = { rate = "1/m", sum.c = 2 } }
mcp.d.command = ["e"]
memory.f.read = true
devices = [{ thing = "g", gateway = "https://a.test", key = "env:K", actions = ["h"] }]
"""
_DOCKERFILES = [
    b'# escape=\\\nARG A B=${A:-b}\nFROM a:$B AS c\nENV D="${A%%a*}" \\\n E=${D//a/b}',
    b"FROM a AS b\nFROM b\nCOPY --from=0 --chmod=7 a* /b/",
    b"FROM a\nRUN --mount=type=cache,target=/a <<-A cat\n\tb\nA\nADD <<B /\n$C\nB\nEXPOSE 1-2/udp\nSTOPSIGNAL 9",
    b'FROM scratch\nHEALTHCHECK --interval=1m2s CMD ["a"]\nSHELL ["b"]\nLABEL c=d\nVOLUME ["/e"]\nWORKDIR f\nCMD g',
]

PARSERS = {
    "git-config": Parser(
        _git_config, (ValueError,), [b'[remote "o"]\n\turl = "https://u:p@a.test/\\\nx" # c\n[a.b]c\n']
    ),
    "git-index": Parser(lambda data: git_index.tracked_beneath(data, [b"sub"]), (), [_index(2), _index(4)]),
    "git-control-file": Parser(
        _git_control_file, (), [b"gitdir: ../a\n", b"/a/.git\n", b"pick a\nx b\n", b"[options]\n\tstrategy = ort\n"]
    ),
    "values": Parser(_value, (), [b"1.5 GiB", b"1h30m", b"10/1m"]),
    "image-name": Parser(
        _image_name, (ValueError,), [b"a.test:1/b/c:d@sha256:" + b"a" * 64, b"oci:./a:b", b".@sha256/:" + b"a" * 64]
    ),
    "dockerfile": Parser(_dockerfile, (DockerfileError,), _DOCKERFILES),
    "dockerignore": Parser(_dockerignore, (DockerfileError,), [b"# a\n**/*.py\n!src/[^a-c]?\\*\n/b/../c/**"]),
    "cedar": Parser(_cedar, (PolicyError,), [b'// a\n@id("b;") forbid(principal, action, resource) when { true };']),
    "policy": Parser(_policy, (PolicyError,), [_POLICY]),
    "description": Parser(_from_a_file(description.load), (PolicyError,), [(EXAMPLE / "dispenser.json").read_bytes()]),
    "replies": Parser(
        replies.parse, (replies.Garbled,), [json.dumps({"kind": "entries", "entries": [["\udc80", 1, 1, 1]]}).encode()]
    ),
    "checkpoint": Parser(
        lambda data: checkpoints.Note.read(data).signer([PublicKey.of(_SIGNER)]), (checkpoints.Forged,), [_NOTE]
    ),
    "proof": Parser(
        lambda data: proofs.check(data, [PublicKey.of(_SIGNER)]),
        (checkpoints.Forged,),
        [b"%s\nextra e30=\nindex 0\n%s\n\n%s" % (proofs.HEADER.encode(), base64.b64encode(bytes(32)), _NOTE)],
    ),
    "gzip": Parser(_compressed, (ConnectionError,), [gzip.compress(b"a %s b" % SECRET, 0, mtime=0)]),
    "grpc": Parser(_sieved(redaction.GrpcMessages), (ConnectionError,), [b"\0\0\0\0\x12" + SECRET]),
    "websocket": Parser(
        _sieved(redaction.WebSocketFrames), (ConnectionError,), [b"\x01\x12%s\x89\0\x80\x7e\0\1a" % SECRET]
    ),
    "sigv4": Parser(
        sigv4.parse,
        (),
        [b"AWS4-HMAC-SHA256 Credential=A/20260101/r/s/aws4_request, SignedHeaders=host, Signature=" + b"a" * 64],
    ),
    "connect": Parser(lambda data: list(rpc.take_frames(bytearray(data))), (web.Refusal,), [b"\0\0\0\0\2{}\0\0"]),
    "tpm": Parser(_tpm, (Refused,), [_QUOTE, struct.pack(">HHH32xH32x", 0x18, structures.SHA256, 32, 32)]),
    "reports": Parser(
        _reports, (), [b"\2" + bytes(1183), b"\4\0\2\0\x81" + bytes(700), uuid.UUID(int=1).bytes + bytes(32)]
    ),
    "trunk": Parser(_trunk, (OSError,), [struct.pack("<BQI2sBQI", 0, 3, 2, b"ab", 3, 3, 0)]),
    "fuse": Parser(_fuse, (OSError,), [struct.pack("I36x2sI36x", 42, b"a", 40)]),
    "deb": Parser(
        _from_a_file(kernel_files._data_of), (BadImage, ValueError), [b"!<arch>\n%-48s%-10d`\nab" % (b"data.tar", 2)]
    ),
    "module": Parser(
        kernel_modules._modinfo, (ValueError, IndexError, OverflowError, struct.error), [b"\x7fELF\2\1" + bytes(200)]
    ),
}
