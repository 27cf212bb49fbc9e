"""Parse and check AMD SEV-SNP reports."""

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from immure.attest import chains, material
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.attest.structures import Signature

#: The SHA-256 of each of AMD's root keys.
ROOTS = {
    "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9": "Milan",
    "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831": "Genoa",
    "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08": "Turin",
}

_REPORT_SIZE, _SIGNED_SIZE, _SCALAR_SIZE = 0x4A0, 0x2A0, 72
_DEBUGGING, _MIGRATION = 1 << 19, 1 << 18
_AMD_OID, _CHIP_ID = "1.3.6.1.4.1.3704.1.", "4"
#: For each component of the TCB version: its extension in the chip's certificate, the offset of its byte in a report,
#: and that offset on Turin processors.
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
    if len(report) != _REPORT_SIZE:
        raise Refused(f"an SEV-SNP report has {_REPORT_SIZE} bytes, and this has {len(report)}")
    return report[0x50:0x90]


def measurement_of(report: bytes) -> bytes:
    return report[0x90:0xC0]


def require_no_host_access(report: bytes) -> None:
    """Refuse a guest whose memory its host could read."""
    if (policy := _number(report, 0x08, 8)) & _DEBUGGING:
        raise Refused("the guest allows debugging, so its host can read its memory")
    if policy & _MIGRATION:
        raise Refused("the guest allows a migration agent, which can read its memory")


def appraise(evidence: Evidence, given: Material, expected: Expected, findings: Findings) -> bytes:
    """Check an SEV-SNP report, and return the data that the guest put into it."""
    data = data_of(evidence.report)
    report = evidence.report
    if not 2 <= _number(report, 0, 4) <= 5 or _number(report, 0x34, 4) != 1:
        raise Refused("it is not an SEV-SNP report of versions 2 to 5, signed with ECDSA P-384")
    if _number(report, 0x48, 4) >> 2 & 7:
        raise Refused("the report is not signed by a chip's own key (VCEK), and no other kind is supported")
    chain = _chain(report, [*given.certificates, *map(material.certificate, evidence.certificates)])
    product = ROOTS[chains.fingerprint(chain[-1])]
    findings.checked += ["the report's signature", f"the chain to AMD's pinned root for {product}"]
    chains.check(chain, given.revocations, expected.at, findings)
    tcb = _tcb(report, chain[0], product)
    require_no_host_access(report)
    findings.checked += ["the certificate is for this chip and TCB", "no debugging, and no migration agent"]
    findings.require(_number(report, 0x30, 4) == 0, "VMPL 0", "the report was not asked for at the guest's VMPL 0")
    findings.compare_tcb(tcb, expected.least_tcb)
    findings.compare_measurement(measurement_of(report), expected.measurements)
    findings.level, findings.assurance = "hardware", f"an SEV-SNP guest on a genuine AMD {product}"
    return data


def _chain(report: bytes, pool: list[x509.Certificate]) -> list[x509.Certificate]:
    chips = [each for each in pool if _CHIP_ID in _extensions(each)]
    if not chips:
        raise Refused("there is no certificate for the chip (VCEK)", fix="give it, and AMD's chain, with `--with`")
    if not (signers := [each for each in chips if _has_signed(each, report)]):
        raise Refused("the report's signature is false, or is that of another chip")
    chain = chains.build(signers[0], pool, lambda each: chains.fingerprint(each) in ROOTS)
    if chain is None or len(chain) != 3:
        fix = "give its product's ASK and ARK"
        raise Refused("the chip's certificate does not lead to one of AMD's roots", fix=fix)
    return chain


def _has_signed(chip: x509.Certificate, report: bytes) -> bool:
    signature = utils.encode_dss_signature(
        *(_number(report, _SIGNED_SIZE + at, _SCALAR_SIZE) for at in (0, _SCALAR_SIZE))
    )
    if not isinstance(key := chip.public_key(), ec.EllipticCurvePublicKey) or any(
        report[_SIGNED_SIZE + 2 * _SCALAR_SIZE :]
    ):
        return False
    return Signature(hashes.SHA384(), signature).is_by(key, report[:_SIGNED_SIZE])


def _extensions(chip: x509.Certificate) -> dict[str, bytes]:
    ours = (each for each in chip.extensions if each.oid.dotted_string.startswith(_AMD_OID))
    return {each.oid.dotted_string.removeprefix(_AMD_OID): each.value.public_bytes() for each in ours}


def _tcb(report: bytes, chip: x509.Certificate, product: str) -> dict[str, int]:
    """Return the report's TCB versions, checked against the chip's certificate. The chip's key derives from them."""
    certified = _extensions(chip)
    tcb = {}
    for name, (extension, usual_offset, turin_offset) in _TCB.items():
        offset = turin_offset if product == "Turin" else usual_offset
        if offset is not None:
            tcb[name] = report[0x180 + offset]
            if extension not in certified or int.from_bytes(certified[extension][2:]) != tcb[name]:
                raise Refused(f"the chip's certificate is for another version of `{name}` than the report gives")
    if any(identity := report[0x1A0:0x1E0]) and not identity.startswith(certified[_CHIP_ID]):  # A host may zero the id.
        raise Refused("the certificate is that of another chip")
    return tcb
