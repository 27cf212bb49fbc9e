"""`immure attest`."""

import argparse
import json
import os
import sys
from datetime import UTC, datetime

import msgspec

from immure.attest import appraisal, evidence, material
from immure.attest.evidence import Refused
from immure.attest.findings import Expected, Findings
from immure.cli.speech import print_json, say
from immure.errors import ImmureError
from immure.text import harmless


def _hex(flag: str, text: str) -> bytes:
    try:
        if data := evidence.from_hex(text.strip().removeprefix("sha256:")):
            return data
    except ValueError:
        pass
    raise ImmureError(f"{flag}: expected whole bytes of hex")


def _moment(text: str | None) -> datetime:
    try:
        if text is None:
            return datetime.now(UTC)
        moment = (
            datetime.fromtimestamp(int(text), UTC)
            if text.isdigit() and len(text) > 8
            else datetime.fromisoformat(text.strip())
        )
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError, OSError):
        raise ImmureError("--at: expected a time such as 2026-03-01 or 2026-03-01T12:00:00Z") from None


def expected_from(options: argparse.Namespace) -> Expected:
    try:
        pairs = [part.split("=") for text in options.min_tcb for part in text.split(",")]
        least = {name.strip().lower(): int(number, 0) for name, number in pairs}
        pcrs = [int(each) for each in options.pcrs.split(",")] if options.pcrs is not None else []
    except ValueError:
        raise ImmureError("write `--min-tcb` like snp=8,microcode=115, and `--pcrs` like 0,2,4,7") from None
    return Expected(
        at=_moment(options.at),
        nonce=None if options.nonce is None else _hex("--nonce", options.nonce),
        measurements=[_hex("--measurement", each) for each in options.measurement],
        pcrs=pcrs,
        least_tcb=least,
        runtimes=[_hex("--runtime", each).hex() for each in options.runtime],
        policies=[_hex("--policy", each).hex() for each in options.policy],
        images=[_hex("--image", each).hex() for each in options.image],
    )


def verify(options: argparse.Namespace) -> int:
    expected = expected_from(options)
    try:
        read = evidence.read(evidence.content(options.evidence), options.kind)
        found = appraisal.appraise(read, material.load(options.given), expected)
    except Refused as refusal:
        if options.json:
            print_json({"verified": False, "reason": refusal.message})
        else:
            print(harmless(f"refused: {refusal.message}"), flush=True)
        if refusal.fix and not options.json:
            say(refusal.fix)
        return 1
    if options.json:
        print_json({"verified": True, **msgspec.to_builtins(found)})
    else:
        print(harmless(f"verified: {found.assurance}"))
        show(found)
    return 0


def show(found: Findings) -> None:
    rows = [("measurement", found.measurement), ("tcb", ",".join(f"{name}={n}" for name, n in found.tcb.items()))]
    if claims := found.claims:
        rows += [(name, getattr(claims, name) or "none") for name in ("task", "runtime", "policy", "image")]
        rows += [("mode", "confidential" if claims.is_confidential else "not confidential")]
    rows += [*(("checked", each) for each in found.checked), *(("not checked", each) for each in found.unchecked)]
    print("\n".join(harmless(f"  {name:<12} {text}") for name, text in rows))


def digests(options: argparse.Namespace) -> int:
    from immure.api import attesting, lineage
    from immure.attest import digests
    from immure.attest.attester import Attester
    from immure.cli.flags import policy_from
    from immure.images import pull
    from immure.policy import Policy, requirement
    from immure.policy.attestation import Attestation

    policy, for_run = (policy_from(options, has_workspace=each) for each in (False, True))
    keys = [Policy.load(options.ceiling)] if options.ceiling else []
    ceilings = [
        *(each.as_confidential() if options.confidential else each for each in keys),
        *lineage.ceilings_over(policy),
    ]
    found = {"runtime": digests.of_runtime(), "policy": attesting.digest_of(policy, ceilings)}
    found |= {"policy_of_run": attesting.digest_of(for_run, ceilings)}
    if policy.image:
        with pull.use(policy.image) as image:
            found["image"] = image.id.removeprefix("sha256:")
    try:
        wanted = requirement.required(policy, ceilings) or Attestation()
        found["measurement"] = (
            Attester(msgspec.structs.replace(wanted, allow_emulator=True), found["policy"]).measurement().hex()
        )
    except ImmureError as error:
        say(f"there is no measurement: {error.message}")
    print(json.dumps(found) if options.json else "\n".join(f'{name} = "{value}"' for name, value in found.items()))
    return 0


def enrol(options: argparse.Namespace) -> int:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    from immure.attest import attester, endorsing, structures

    chip = attester.this_tpm()
    if options.identity:
        print_json(msgspec.to_builtins(endorsing.identity_of(chip)))
    else:
        key = structures.Public.read(chip.attestation_key).key
        sys.stdout.write(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode())
    return 0


def challenge(options: argparse.Namespace) -> int:
    from immure.attest import endorsing

    text = evidence.as_text(evidence.content(options.identity)) or ""
    identity = evidence.parsed(text, endorsing.Identity, options.identity)
    sent, kept = endorsing.challenge(identity, material.load(options.given), datetime.now(UTC))
    try:
        with open(os.open(options.keep, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(msgspec.json.encode(kept))
    except OSError as error:
        raise ImmureError(f"--keep: cannot make {options.keep}: {error.strerror}") from None
    print(sent.hex())
    return 0


def show_evidence(options: argparse.Namespace) -> int:
    from immure.api import control
    from immure.record import tasks
    from immure.record.verify import attestation_in

    task = tasks.find_task(options.task)
    if (reply := attestation_in(os.path.dirname(tasks.log_path(task)))) is None:
        raise ImmureError(f"task {task} has no evidence", fix="give its policy an [attestation] section")
    if options.nonce is not None:
        if len(nonce := _hex("--nonce", options.nonce)) > 64:
            raise ImmureError("--nonce has at most 64 bytes")
        opened = _hex("--challenge", options.challenge) if options.challenge else b""
        reply = control.ask(task, {"op": "attest", "nonce": nonce.hex(), "challenge": opened.hex()})
        if reply is None or "failed" in reply:
            raise ImmureError(reply["failed"] if reply else f"task {task} has ended, so it can answer no nonce")
    elif options.challenge:
        raise ImmureError("`--challenge` needs `--nonce`")
    print_json(reply["evidence"])
    return 0
