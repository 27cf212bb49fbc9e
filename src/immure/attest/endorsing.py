"""Tie a TPM's attestation key to its manufacturer's certificate, by a challenge that only that TPM can decrypt."""

import os
from datetime import datetime

import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from immure.attest import material, quotes, tpm
from immure.attest.evidence import FORMAT_VERSION, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Challenge, Material
from immure.attest.structures import Public


class Identity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A TPM's keys as its machine reports them. They are unverified until the TPM has decrypted a challenge."""

    format: int
    attestation_key: bytes
    endorsement_certificate: bytes | None


def identity_of(chip: tpm.Tpm) -> Identity:
    return Identity(FORMAT_VERSION, chip.attestation_key, chip.endorsement_certificate)


def challenge(identity: Identity, given: Material, at: datetime) -> tuple[bytes, Challenge]:
    """Return the credential to send to the TPM, and the secret that the verifier keeps."""
    if identity.format != FORMAT_VERSION or not identity.endorsement_certificate:
        raise Refused("the TPM has no endorsement certificate, in a known format", fix="enrol its key instead")
    try:
        leaf = material.certificate(identity.endorsement_certificate)
        quotes.endorsement_chain(leaf, given, Expected(at=at), Findings(kind="tpm"))
        if not isinstance(key := leaf.public_key(), rsa.RSAPublicKey):
            raise ValueError
    except material.UNREADABLE:
        raise Refused("the endorsement certificate cannot be read, or is not for an RSA key") from None
    name = Public.read(identity.attestation_key).name
    secret = os.urandom(32)
    public = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    with tpm.tool_session(None) as tools:
        arguments = "-u", "key", "-G", "rsa", "-n", name.hex(), "-s", "text", "-o", "out"
        tools.run("makecredential", *arguments, key=public, text=secret)
        credential = tools.read("out")
    return credential, Challenge(FORMAT_VERSION, identity.endorsement_certificate, identity.attestation_key, secret)
