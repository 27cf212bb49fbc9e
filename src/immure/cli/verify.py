"""`immure verify` and `immure keys`."""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING

import msgspec

from immure.cli.speech import print_json
from immure.errors import ImmureError
from immure.record import checkpoints, keys, proofs, verify
from immure.record.checkpoints import Forged, UnknownSigner
from immure.record.signing import PublicKey
from immure.record.tasks import LOG_NAME, find_task, log_path
from immure.record.writer import is_task_id
from immure.text import harmless

if TYPE_CHECKING:
    from immure.attest.findings import Findings

_LONGEST_PROOF = 64 << 20
_EXPECTATIONS = ("at", "nonce", "measurement", "pcrs", "min_tcb", "runtime", "policy", "image")


def main(options: argparse.Namespace) -> int:
    path = _locate(options.task)
    if not os.path.isdir(path):
        return _check_proof(path, options)
    compares = options.checkpoint is not None
    kept = proofs.kept_checkpoints(options.checkpoint, _claimed_task(path)) if compares else ()
    try:
        attested, vouched_for = _attested(path, options)
    except Forged as error:
        print(
            json.dumps({"state": "untrusted", "detail": str(error)})
            if options.json
            else harmless(f"untrusted: {error}")
        )
        return 1
    found = verify.verify(path, vouched_for or _trusted(options.key, path), kept)
    assurance = attested.assurance if attested else _unchecked_assurance(path)
    is_sound = found.state in ("sealed", "running", "crashed")
    if options.proof is not None:
        if not is_sound:
            raise ImmureError(f"the record is {found.state}: {found.detail}")
        sys.stdout.buffer.write(proofs.export(path, options.proof).encode())  # UTF-8, whatever the locale.
        return 0
    if options.json:
        print_json(msgspec.to_builtins(found) | {"assurance": assurance, "attestation": msgspec.to_builtins(attested)})
    else:
        agrees = ", and it agrees with the checkpoint that was kept" if compares and is_sound else ""
        print(harmless(f"{found.state}: {found.detail}{agrees}"))
        if is_sound:
            print(harmless(f"assurance: {assurance}"))
        if is_sound and attested:
            from immure.cli.attest import show

            show(attested)
    return int(found.state != "sealed")


def _attested(folder: str, options: argparse.Namespace) -> "tuple[Findings | None, set[PublicKey]]":
    """With `--with`, the keys to trust are those that the hardware vouches for. Raises `Forged`."""
    asked = [f"--{name.replace('_', '-')}" for name in _EXPECTATIONS if getattr(options, name) not in (None, [])]
    if not options.given:
        if asked:
            raise ImmureError(f"`{asked[0]}` is about evidence, which only `--with` checks")
        return None, set()
    if options.key or not options.measurement:
        raise ImmureError(
            "`--with` takes the place of `--key`, and needs `--measurement`: any machine can make evidence"
        )
    from immure.attest import evidence, material, records
    from immure.cli.attest import expected_from

    _refuse_from_within(options.given, folder)
    given, expected = material.load(options.given), expected_from(options)
    try:
        return records.appraise(folder, given, expected)
    except evidence.Refused as refusal:
        raise Forged(refusal.message) from None


def _unchecked_assurance(folder: str) -> str:
    if entry := verify.attestation_in(folder):
        kind = entry.get("resource") if entry.get("resource") in ("tpm", "snp", "tdx") else "unknown"
        return f"software, since its {kind} evidence was not checked; give `--with` and `--measurement`"
    return "software: it rests on the signing machine and its root"


def _locate(name: str) -> str:
    """A task's name wins over a file that happens to have it, which a workload could have made."""
    if os.sep not in name and not name.startswith("."):
        try:
            return os.path.dirname(log_path(find_task(name)))
        except ImmureError:
            if not os.path.lexists(name):
                raise
    if not os.path.exists(name):
        raise ImmureError(f"{name} does not exist")
    path = os.path.abspath(name)
    return os.path.dirname(path) if os.path.basename(path) in (LOG_NAME, checkpoints.NAME) else path


def _claimed_task(folder: str) -> str:
    if is_task_id(name := os.path.basename(folder)):
        return name
    try:
        with verify.open_plain(os.path.join(folder, LOG_NAME)) as file:
            return str(json.loads(file.readline(_LONGEST_PROOF))["task"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return name


def _trusted(given: list[str], folder: str | None) -> set[PublicKey]:
    _refuse_from_within(paths := given or keys.public_files(), folder)
    return {key for path in paths for key in keys.read_public(path)}


def _refuse_from_within(paths: list[str], folder: str | None) -> None:
    """Whoever could change a record could put a key of their own beside it."""
    for path in paths if folder else ():
        places = (os.path.realpath(path), os.path.realpath(os.path.dirname(os.path.abspath(path))))
        if any(f"{place}{os.sep}".startswith(os.path.join(os.path.realpath(folder or ""), "")) for place in places):
            problem = f"the key {path} lies in the record's own folder, so it proves nothing"
            raise ImmureError(problem, fix="get the key from the signer by another way")


def _check_proof(path: str, options: argparse.Namespace) -> int:
    if any(getattr(options, name) not in (None, []) for name in ("checkpoint", "proof", "given", *_EXPECTATIONS)):
        raise ImmureError(f"{path} is a file, and every option but `--key` and `--json` needs a record's folder")
    try:
        with open(path, "rb") as file:
            data = file.read(_LONGEST_PROOF)
        if not proofs.is_meant_as_one(data):
            raise ImmureError(f"{path} is neither a record's folder nor the proof of an entry")
        proven = proofs.check(data, _trusted(options.key, None))
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None
    except Forged as error:
        state = "untrusted" if isinstance(error, UnknownSigner) else "tampered"
        detail = f"the proof {error}"
        print(json.dumps({"state": state, "detail": detail}) if options.json else harmless(f"{state}: {detail}"))
        return 1
    if options.json:
        print_json({"state": "proven", **proven._asdict()})
    else:
        print(f"proven: this entry is in the record of task {proven.task}, signed by {proven.key}")
        print(json.dumps(proven.entry))
    return 0


def show_keys(options: argparse.Namespace) -> int:
    if options.hash is not None:
        print(keys.keyed_hash(options.hash))
        return 0
    if options.rotate:
        keys.rotate()
    present = keys.publish(keys.signers())
    for key in dict.fromkeys(key for path in keys.public_files() for key in keys.read_public(path)):
        if options.json:
            print_json({"name": key.name, "algorithm": key.algorithm, "current": key in present, "key": str(key)})
        else:
            print(key)
    return 0
