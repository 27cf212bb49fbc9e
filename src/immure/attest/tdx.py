"""Intel TDX quotes. dcap-qvl checks the signatures, against the root that it pins."""

import json
from typing import Any

from immure import extras
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.text import clipped

MAX_QUOTE_LENGTH = 64 << 10
REGISTER = 48

_TDX, _BODY_SIZE = 0x81, 584
_ATTRIBUTES, _MRTD, _RTMRS, _DATA = 120, 136, 328, 520


def _body(quote: bytes) -> bytes:
    version, kind = int.from_bytes(quote[:2], "little"), int.from_bytes(quote[4:8], "little")
    if version not in (4, 5) or kind != _TDX:
        raise Refused("it is not a TDX quote of version 4 or 5")
    start = 48 if version == 4 else 54
    if not start + _BODY_SIZE <= len(quote) <= MAX_QUOTE_LENGTH:
        raise Refused(
            f"a TDX quote has from {start + _BODY_SIZE} to {MAX_QUOTE_LENGTH} bytes, and this has {len(quote)}"
        )
    return quote[start : start + _BODY_SIZE]


def data_of(quote: bytes) -> bytes:
    return _body(quote)[_DATA:]


def measurement_of(quote: bytes) -> bytes:
    """Return MRTD (the firmware), then RTMR 0 to 2 (the firmware's settings, the kernel, its arguments and initrd)."""
    body = _body(quote)
    return body[_MRTD : _MRTD + REGISTER] + body[_RTMRS : _RTMRS + 3 * REGISTER]


def require_no_host_access(quote: bytes) -> None:
    if _body(quote)[_ATTRIBUTES]:
        raise Refused("the guest allows debugging or profiling, so its host can look into it")


def appraise(evidence: Evidence, given: Material, expected: Expected, findings: Findings) -> bytes:
    quote = evidence.report
    require_no_host_access(quote)
    verified, collateral = _verified(quote, given, int(expected.at.timestamp()))
    findings.checked += ["the quote's signature", "the chain to Intel's pinned root", "no debugging"]
    findings.checked += [f"the collateral is valid on {expected.at:%Y-%m-%d}", "revocation, by the collateral's lists"]
    advisories = f" ({', '.join(verified.advisory_ids)})" if verified.advisory_ids else ""
    findings.require(
        verified.status == "UpToDate", "the TCB is up to date", f"the TCB is {verified.status}{advisories}"
    )
    evaluation = json.loads(json.loads(collateral)["tcb_info"])["tcbEvaluationDataNumber"]
    findings.compare_tcb({"module": _body(quote)[0], "evaluation": evaluation}, expected.least_tcb)
    measurement = measurement_of(quote)
    if measurement not in expected.measurements and measurement[:REGISTER] in expected.measurements:
        findings.measurement = measurement.hex()
        findings.checked.append("the firmware's measurement (MRTD)")
        findings.note_gap("the RTMRs, so any kernel may have booted")
    else:
        findings.compare_measurement(measurement, expected.measurements)
    findings.level, findings.assurance = "hardware", "a TDX guest on a genuine Intel processor"
    return data_of(quote)


def _verified(quote: bytes, given: Material, now: int) -> tuple[Any, str]:
    """Verify a quote with the first collateral that accepts it, and return the result and that collateral."""
    with extras.required("attest", "checking TDX"):
        import dcap_qvl
    if given.revocations:
        raise Refused("for TDX, the revocation lists are those in the collateral, and no other would be used")
    problem = "there is no collateral; give Intel's, as JSON, with `--with`"
    for collateral in given.collateral:
        try:
            return dcap_qvl.verify(quote, dcap_qvl.QuoteCollateralV3.from_json(collateral), now), collateral
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic arrives as a BaseException, not an Exception.
            problem = clipped(" ".join(str(error).removeprefix("Verification failed: ").split()), 300)
    raise Refused(f"the quote does not verify: {problem}")
