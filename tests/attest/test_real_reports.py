"""Reports from real chips."""

import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import immure
from support.apart import needs
from support.attesting import DER

from immure.attest import appraisal, evidence, material
from immure.attest.evidence import Refused
from immure.attest.findings import Expected

DATA = Path(__file__).parents[3] / "shared/data"
MILAN = "snp/report_milan.hex", "snp/vcek_milan.der", "snp/cert_chain_milan.pem"
TDX = "tdx/tdx_quote", "tdx/tdx_quote_collateral.json"

pytestmark = [pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data"), needs("dcap_qvl")]


def verdict(files, *options, at="2025-07-01"):
    kind, paths = "tdx" if "tdx" in str(files[1]) else "snp", [DATA / each for each in files]
    done = immure("attest", "verify", paths[0], "--kind", kind, "--with", *paths[1:], "--at", at, *options)
    word = json.loads(done.stdout)["verdict"] if "--json" in options else done.stdout.partition(":")[0]
    status = {"verified": 0, "refused": 1, "partial": 3, "signature-only": 3}[word]
    assert (done.returncode, "Warning" in done.stderr) == (status, False), done.stderr
    return done.stdout


def appraised(report, files, **expected):
    read = evidence.read(report, files[0][:3])
    given = material.load(DATA / each for each in files[1:])
    return appraisal.appraise(read, given, Expected(at=datetime(2025, 7, 1, tzinfo=UTC), **expected))


def binary(files):
    return evidence.read((DATA / files[0]).read_bytes(), files[0][:3]).report


@pytest.mark.parametrize(
    ("files", "at", "said"),
    [
        (MILAN, "2026-01-01", "signature-only: an SEV-SNP guest on a genuine AMD Milan"),
        (MILAN, "2023-01-01", "refused: the certificate SEV-VCEK is valid from 2023-04-03"),
        (MILAN, "2030-05-01", "refused: the certificate SEV-VCEK is valid from 2023-04-03"),
        (("snp/debug_report.bin", "snp/debug_vcek.der", MILAN[2]), "2026-01-01", "refused: the guest allows debugging"),
        ((*MILAN[:2], "snp/cert_chain_genoa.pem"), "2026-01-01", "refused: the chip's certificate does not lead"),
        ((*MILAN[:2], "snp/cert_chain_turin.pem"), "2026-01-01", "refused: the chip's certificate does not lead"),
        ((MILAN[0], "snp/debug_vcek.der", MILAN[2]), "2026-01-01", "refused: the report's signature is false"),
        (TDX, "2025-07-01", "signature-only: a TDX guest on a genuine Intel processor"),
        (TDX, "2025-07-20", "refused: the quote does not verify: TCBInfo expired"),
        (("tdx/tdx_quote_outdated", "tdx/tdx_quote_outdated_collateral.json"), "2026-03-01", "No matching TCB level"),
    ],
)
def test_each_gives_its_listed_result(files, at, said):
    assert said in verdict(files, at=at)


def test_it_says_what_it_did_not_check():
    unchecked = [line for line in verdict(MILAN).splitlines() if "not checked" in line]
    assert all(
        any(word in line for line in unchecked) for word in ("measurement", "nonce", "revocation", "minimum TCB")
    )
    report = binary(MILAN)
    given = "--measurement", report[0x90:0xC0].hex().upper(), "--nonce", report[0x50:0x90].hex(), "--min-tcb", "snp=8"
    found = json.loads(verdict(MILAN, *given, "--json"))
    assert ({"the nonce", "the measurement"} <= set(found["checked"]), found["level"]) == (True, "hardware")


def test_only_a_nonce_and_a_whole_measurement_make_it_verified():
    report = binary(MILAN)
    measurement, nonce = ("--measurement", report[0x90:0xC0].hex()), ("--nonce", report[0x50:0x90].hex())
    found = [json.loads(verdict(MILAN, *each, "--json")) for each in ((), nonce, measurement, (*nonce, *measurement))]
    assert [(each["verdict"], each["verified"], len(each["gaps"])) for each in found] == [
        ("signature-only", False, 2),
        ("partial", False, 1),
        ("partial", False, 1),
        ("verified", True, 0),
    ]
    firmware = bytes.fromhex(appraised(binary(TDX), TDX).measurement)[:48]
    assert "any kernel may have booted" in appraised(binary(TDX), TDX, measurements=[firmware]).summary()


@pytest.mark.parametrize("files", [MILAN, TDX], ids=["snp", "tdx"])
def test_what_is_expected_is_compared(files):
    found = appraised(report := binary(files), files)
    name, number = next(iter(found.tcb.items()))
    appraised(report, files, measurements=[bytes.fromhex(found.measurement)], least_tcb={name: number})
    for wrong in (
        {"measurements": [bytes(48)]},
        {"nonce": b"\1"},
        {"least_tcb": {name: number + 1}},
        {"least_tcb": {"x": 0}},
    ):
        with pytest.raises(Refused):
            appraised(report, files, **wrong)


def test_tdx_firmware_alone_is_not_taken_for_the_whole_boot():
    found = appraised(quote := binary(TDX), TDX, measurements=[quote[184:232]])
    assert any("any kernel" in each for each in found.unchecked)


@pytest.mark.parametrize(("files", "signed"), [(MILAN, 0x4A0), (TDX, 632)], ids=["snp", "tdx"])
def test_a_flipped_bit_in_any_signed_byte_is_refused(files, signed):
    report, chance = binary(files), random.Random(0)
    given, expected = material.load(DATA / each for each in files[1:]), Expected(at=datetime(2025, 7, 1, tzinfo=UTC))
    for place in range(signed):
        (changed := bytearray(report))[place] ^= 1 << chance.randrange(8)
        with pytest.raises(Refused):
            appraisal.appraise(evidence.read(bytes(changed), files[0][:3]), given, expected)


@pytest.mark.parametrize("files", [MILAN, TDX], ids=["snp", "tdx"])
def test_evidence_of_the_wrong_size_gets_a_clear_refusal(files, tmp_path):
    report = binary(files)
    for data in (
        report[:1],
        report[:47],
        report[:700],
        report[:1183],
        report + b"\1" * 70_000,
        report.hex()[:-1].encode(),
    ):
        with pytest.raises(Refused):
            appraised(data, files)
    for data, said in ((b"", "is empty"), (report * 1000, "longer than 1 MiB")):
        (tmp_path / "report").write_bytes(data)
        assert said in verdict([tmp_path / "report", *files[1:]])


def test_each_usual_encoding_is_read(tmp_path):
    report = binary(MILAN)
    for data in (
        report,
        b"0x" + report.hex().upper().encode(),
        report.hex("\n", 32).replace("\n", "\r\n").encode("utf-16"),
    ):
        assert appraised(data, MILAN).level == "hardware"
    for number, each in enumerate(material.load([DATA / MILAN[2]]).certificates):
        (tmp_path / f"{number}.der").write_bytes(each.public_bytes(DER))
    assert verdict([*MILAN[:2], tmp_path / "1.der", tmp_path / "0.der"]).startswith("signature-only")
    (tmp_path / "cut.pem").write_bytes((DATA / MILAN[2]).read_bytes()[:-200])
    assert "cut short" in verdict([*MILAN[:2], tmp_path / "cut.pem"])
