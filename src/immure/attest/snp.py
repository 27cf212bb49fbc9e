"""AMD SEV-SNP reports."""

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from immure.attest import chains, material
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material

#: The SHA-256 of each of AMD's root keys.
ROOTS = {
    "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9": "Milan",
    "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831": "Genoa",
    "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08": "Turin",
}

_SIZE, _SIGNED, _NUMBER = 0x4A0, 0x2A0, 72
_DEBUGGING, _MIGRATION = 1 << 19, 1 << 18
_AMD, _CHIP = "1.3.6.1.4.1.3704.1.", "4"
#: Each part of the TCB: its extension in the chip's certificate, its byte in a report, and its byte in Turin's.
_TCB = {
    "fmc": ("3.9", None, 0),
    "bootloader": ("3.1", 0, 1),
    "tee": ("3.2", 1, 2),
    "snp": ("3.3", 6, 3),
    "microcode": ("3.8", 7, 7),
}


def _number(report: bytes, start: int, size: int) -> int:
    return int.from_bytes(report[start : start + size], "little")


def data_of(report: bytes) -> bytes:
    if len(report) != _SIZE:
        raise Refused(f"an SEV-SNP report has {_SIZE} bytes, and this has {len(report)}")
    return report[0x50:0x90]


def measurement_of(report: bytes) -> bytes:
    return report[0x90:0xC0]


def require_closed(report: bytes) -> None:
    """To the host, that is."""
    if (policy := _number(report, 0x08, 8)) & _DEBUGGING:
        raise Refused("the guest allows debugging, so its host can read its memory")
    if policy & _MIGRATION:
        raise Refused("the guest allows a migration agent, which can read its memory")


def appraise(evidence: Evidence, given: Material, expected: Expected, found: Findings) -> bytes:
    """Returns the data that the guest put into the report."""
    data, report = data_of(evidence.report), evidence.report
    if not 2 <= _number(report, 0, 4) <= 5 or _number(report, 0x34, 4) != 1:
        raise Refused("it is not an SEV-SNP report of versions 2 to 5, signed with ECDSA P-384")
    if _number(report, 0x48, 4) >> 2 & 7:
        raise Refused("the report is not signed by a chip's own key (VCEK), and no other kind is supported")
    chain = _chain(report, [*given.certificates, *map(material.certificate, evidence.certificates)])
    product = ROOTS[chains.fingerprint(chain[-1])]
    found.checked += ["the report's signature", f"the chain to AMD's pinned root for {product}"]
    chains.check(chain, given.revocations, expected.at, found)
    tcb = _tcb(report, chain[0], product)
    require_closed(report)
    found.checked += ["the certificate is for this chip and TCB", "no debugging, and no migration agent"]
    found.require(_number(report, 0x30, 4) == 0, "VMPL 0", "the report was not asked for at the guest's VMPL 0")
    found.compare_tcb(tcb, expected.least_tcb)
    found.compare_measurement(measurement_of(report), expected.measurements)
    found.level, found.assurance = "hardware", f"an SEV-SNP guest on a genuine AMD {product}"
    return data


def _chain(report: bytes, pool: list[x509.Certificate]) -> list[x509.Certificate]:
    chips = [each for each in pool if _CHIP in _extensions(each)]
    if not chips:
        raise Refused("there is no certificate for the chip (VCEK)", fix="give it, and AMD's chain, with `--with`")
    if not (signers := [each for each in chips if _has_signed(each, report)]):
        raise Refused("the report's signature is false, or is that of another chip")
    chain = chains.build(signers[0], pool, lambda each: chains.fingerprint(each) in ROOTS)
    if chain is None or len(chain) != 3:
        raise Refused(
            "the chip's certificate does not lead to one of AMD's roots", fix="give its product's ASK and ARK"
        )
    return chain


def _has_signed(chip: x509.Certificate, report: bytes) -> bool:
    signature = utils.encode_dss_signature(*(_number(report, _SIGNED + at, _NUMBER) for at in (0, _NUMBER)))
    if not isinstance(key := chip.public_key(), ec.EllipticCurvePublicKey) or any(report[_SIGNED + 2 * _NUMBER :]):
        return False
    try:
        key.verify(signature, report[:_SIGNED], ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        return False
    return True


def _extensions(chip: x509.Certificate) -> dict[str, bytes]:
    ours = (each for each in chip.extensions if each.oid.dotted_string.startswith(_AMD))
    return {each.oid.dotted_string.removeprefix(_AMD): each.value.public_bytes() for each in ours}


def _tcb(report: bytes, chip: x509.Certificate, product: str) -> dict[str, int]:
    """The key is derived from the TCB, so it is the certificate that proves it."""
    certified, tcb = _extensions(chip), {}
    for name, (extension, *places) in _TCB.items():
        if (place := places[product == "Turin"]) is not None:
            tcb[name] = report[0x180 + place]
            if extension not in certified or int.from_bytes(certified[extension][2:]) != tcb[name]:
                raise Refused(f"the chip's certificate is for another version of `{name}` than the report gives")
    if any(identity := report[0x1A0:0x1E0]) and not identity.startswith(certified[_CHIP]):  # A host may mask it.
        raise Refused("the certificate is that of another chip")
    return tcb
