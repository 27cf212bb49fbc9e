"""Intel TDX quotes. dcap-qvl checks the signatures, against the root that it pins."""

import json
from typing import Any

from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.errors import ImmureError
from immure.text import clipped

LONGEST_QUOTE = 64 << 10
REGISTER = 48

_TDX, _BODY_SIZE = 0x81, 584
_ATTRIBUTES, _MRTD, _RTMRS, _DATA = 120, 136, 328, 520


def _body(quote: bytes) -> bytes:
    version, kind = int.from_bytes(quote[:2], "little"), int.from_bytes(quote[4:8], "little")
    if version not in (4, 5) or kind != _TDX:
        raise Refused("it is not a TDX quote of version 4 or 5")
    start = 48 if version == 4 else 54
    if not start + _BODY_SIZE <= len(quote) <= LONGEST_QUOTE:
        raise Refused(f"a TDX quote has from {start + _BODY_SIZE} to {LONGEST_QUOTE} bytes, and this has {len(quote)}")
    return quote[start : start + _BODY_SIZE]


def data_of(quote: bytes) -> bytes:
    return _body(quote)[_DATA:]


def measurement_of(quote: bytes) -> bytes:
    """MRTD, the firmware; then RTMR 0 to 2: its settings, the kernel, and the arguments and initial files."""
    body = _body(quote)
    return body[_MRTD : _MRTD + REGISTER] + body[_RTMRS : _RTMRS + 3 * REGISTER]


def require_closed(quote: bytes) -> None:
    if _body(quote)[_ATTRIBUTES]:
        raise Refused("the guest allows debugging or profiling, so its host can look into it")


def appraise(evidence: Evidence, given: Material, expected: Expected, found: Findings) -> bytes:
    quote = evidence.report
    require_closed(quote)
    verified, collateral = _verified(quote, given, int(expected.at.timestamp()))
    found.checked += ["the quote's signature", "the chain to Intel's pinned root", "no debugging"]
    found.checked += [f"the collateral is valid on {expected.at:%Y-%m-%d}", "revocation, by the collateral's lists"]
    advisories = f" ({', '.join(verified.advisory_ids)})" * bool(verified.advisory_ids)
    found.require(verified.status == "UpToDate", "the TCB is up to date", f"the TCB is {verified.status}{advisories}")
    evaluation = json.loads(json.loads(collateral)["tcb_info"])["tcbEvaluationDataNumber"]
    found.compare_tcb({"module": _body(quote)[0], "evaluation": evaluation}, expected.least_tcb)
    whole = measurement_of(quote)
    if whole not in expected.measurements and whole[:REGISTER] in expected.measurements:
        found.measurement = whole.hex()
        found.checked.append("the firmware's measurement (MRTD)")
        found.unchecked.append("the RTMRs, so any kernel may have booted")
    else:
        found.compare_measurement(whole, expected.measurements)
    found.level, found.assurance = "hardware", "a TDX guest on a genuine Intel processor"
    return data_of(quote)


def _verified(quote: bytes, given: Material, now: int) -> tuple[Any, str]:
    """By the first collateral that will."""
    try:
        import dcap_qvl
    except ModuleNotFoundError:
        raise ImmureError("checking TDX needs dcap-qvl", fix="install immure with its extra `attest`") from None
    if given.revocations:
        raise Refused("for TDX, the revocation lists are those in the collateral, and no other would be used")
    problem = "there is no collateral; give Intel's, as JSON, with `--with`"
    for collateral in given.collateral:
        try:
            return dcap_qvl.verify(quote, dcap_qvl.QuoteCollateralV3.from_json(collateral), now), collateral
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            problem = clipped(" ".join(str(error).removeprefix("Verification failed: ").split()), 300)
    raise Refused(f"the quote does not verify: {problem}")
