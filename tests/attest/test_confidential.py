"""SEV-SNP and TDX guests, against a stand-in for the kernel's interface. None of this runs on such hardware."""

import contextlib
import json
import os
import socket
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from support import immure, need, record
from support.attesting import DER, MadeUpChip, Tsm, rules_file
from support.servers import Http
from support.serving import Server

from immure import HostUnsupported, Policy
from immure.attest import appraisal, evidence, material, records, tsm
from immure.attest.evidence import Refused
from immure.attest.findings import Expected
from immure.runtime.features.registry import start_task
from immure.services.broker import rules

VALUE = "dummy-value-from-the-broker"


@pytest.fixture
def guest(chip, tmp_path, home, monkeypatch):
    with Tsm(tmp_path / "report", "sev_guest", chip.report, chip.table()) as stand_in:
        monkeypatch.setenv(tsm.VARIABLE, str(stand_in.folder))
        yield stand_in


@contextlib.contextmanager
def broker_here(listener, path):
    """In this process, where the made-up root is pinned."""
    from support.json_api import serving

    from immure.services.broker.service import KeyBroker

    with (
        contextlib.closing(start_task(Policy())) as task,
        serving(KeyBroker(rules.load(str(path)), task).routes, listener),
    ):
        yield


def appraised(chip, folder, report, *more):
    for number, data in enumerate((chip.own.public_bytes(DER), *more)):
        Path(folder, f"{number}.der").write_bytes(data)
    given = material.load([chip.chain(folder), *(f"{folder}/{number}.der" for number in range(1 + len(more)))])
    return appraisal.appraise(evidence.read(report, "snp"), given, Expected(at=datetime.now(UTC)))


def test_a_root_that_is_not_pinned_is_refused(chip, tmp_path):
    assert appraised(chip, tmp_path, chip.report(bytes(64))).level == "hardware"
    with pytest.raises(Refused, match="AMD's roots"):
        appraised(other := MadeUpChip(), tmp_path, other.report(bytes(64)))


@pytest.mark.parametrize(
    ("wrong", "said"), [({"policy": 0x70000}, "migration"), ({"vmpl": 2}, "VMPL"), ({"snp": 10}, "`snp`")]
)
def test_a_signed_report_can_still_be_unfit(chip, tmp_path, wrong, said):
    with pytest.raises(Refused, match=said):
        appraised(chip, tmp_path, chip.report(bytes(64), **wrong))


def test_revocation_lists_are_used_when_given(chip, tmp_path):
    report, stranger = chip.report(bytes(64)), ec.generate_private_key(ec.SECP384R1())
    assert "revocation by Test ARK" in appraised(chip, tmp_path, report, chip.revoking(7)).checked
    for listing, said in (
        (chip.revoking(2), "revoked"),
        (chip.revoking(days=-1), "expired"),
        (chip.revoking(key=stranger), "false"),
    ):
        with pytest.raises(Refused, match=said):
            appraised(chip, tmp_path, report, listing)


def test_the_confidential_mode_of_run_and_serve(guest, chip, tmp_path, project):
    need("curl")
    pytest.importorskip("uvicorn")
    (tmp_path / "token").write_text(VALUE)
    with Http() as api, socket.create_server(("127.0.0.1", 0)) as listener:
        grant = "".join(
            f"{key} = {json.dumps(value)}\n" for key, value in api.grant("api.test", secret="TOKEN").items()
        )
        source = f"from = {{ broker = 'http://127.0.0.1:{listener.getsockname()[1]}' }}"
        (policy := tmp_path / "policy.toml").write_text(f"[[network]]\n{grant}[secrets.TOKEN]\n{source}")
        digests = json.loads(immure("attest", "digests", "--confidential", "-p", policy, "--json").stdout)
        plain = json.loads(immure("attest", "digests", "-p", policy, "--json").stdout)["policy_of_run"]
        rule = {"secret": "TOKEN", "from": "file:token", "kind": "snp", "with": chip.chain(tmp_path)}
        rule |= {"measurement": chip.MEASUREMENT.hex(), "runtime": digests["runtime"]}
        using = f'curl -s -H "Authorization: Bearer $TOKEN" {api.url("api.test")}'
        with broker_here(
            listener, rules_file(tmp_path, rule | {"policy": [digests["policy"], digests["policy_of_run"], plain]})
        ):
            assert "not in the confidential mode" in immure("run", "-p", policy, "--", "true").stderr
            own_state = os.environ | {"IMMURE_HOME": str(state := tmp_path / "state")}
            assert (
                immure("run", "--confidential", "-p", policy, "--", "sh", "-c", using, env=own_state).stdout
                == "hello\n"
            )
            with Server("--confidential", "-p", policy, IMMURE_HOME=str(state)) as server:
                assert server.create(memoryMB=64).run(using).output == "hello\n"
    assert [each.headers["authorization"] for each in api.requests] == [f"Bearer {VALUE}"] * 2
    assert not (state / "keys/signing.json").exists()
    assert not any(VALUE.encode() in path.read_bytes() for path in state.rglob("*") if path.is_file())
    expected = Expected(at=datetime.now(UTC), measurements=[chip.MEASUREMENT])
    found = [records.appraise(each, material.load([rule["with"]]), expected)[0] for each in (state / "tasks").iterdir()]
    assert [(each.level, each.claims.is_confidential) for each in found] == [("hardware", True)] * 2


def test_in_that_mode_no_other_source_of_secrets_is_accepted(guest, project):
    assert immure("run", "--confidential", "--", "true").returncode == 0
    done = immure("run", "--confidential", "--secret", "HOME=api.test", "--", "true")
    assert (done.returncode, "from a broker alone" in done.stderr) == (125, True)


@pytest.mark.skipif(os.path.isdir(tsm.ROOT), reason="this is a confidential guest")
def test_outside_a_guest_that_mode_does_not_start_even_with_a_tpm(tpm, project):
    pytest.importorskip("uvicorn")
    done = immure("run", "--confidential", "--", "touch", "ran"), immure("serve", "--confidential", "--port", "0")
    assert [(each.returncode, "confidential guest is required" in each.stderr) for each in done] == [
        (125, True),
        (1, True),
    ]
    assert not (project / "ran").exists()


def a_tdx_quote(data, attributes=0):
    return b"\4\0\2\0\x81".ljust(168, b"\0") + bytes([attributes]).ljust(400, b"\0") + data


def test_a_tdx_guest_puts_its_claims_into_the_quote(tmp_path, monkeypatch, project):
    with Tsm(tmp_path / "report", "tdx_guest", a_tdx_quote) as stand_in:
        monkeypatch.setenv(tsm.VARIABLE, str(stand_in.folder))
        assert immure("run", "--confidential", "--", "true").returncode == 0
    made = evidence.read(json.dumps(record()[1]["evidence"]).encode(), "tdx")
    assert made.report == a_tdx_quote(evidence.binding(made.claims, "tdx"))


@pytest.mark.parametrize(
    ("provider", "answer", "step", "said"),
    [
        ("tdx_guest", lambda data: a_tdx_quote(data, attributes=1), 1, "debugging"),
        ("tdx_guest", lambda data: a_tdx_quote(bytes(64)), 1, "something else wrote"),
        ("tdx_guest", a_tdx_quote, 2, "something else wrote"),
        ("sev_guest", lambda data: data, 1, "has 1184 bytes"),
        ("arm_cca_guest", bytes, 1, "neither SEV-SNP nor TDX"),
    ],
)
def test_a_report_that_is_of_no_use_stops_the_start(tmp_path, monkeypatch, provider, answer, step, said):
    with Tsm(tmp_path / "report", provider, answer, step=step) as stand_in:
        monkeypatch.setenv(tsm.VARIABLE, str(stand_in.folder))
        with pytest.raises(HostUnsupported, match=said):
            tsm.report(b"\1" * 64)


def test_root_makes_a_folder_of_its_own_and_removes_it(tmp_path, monkeypatch):
    """As in configfs, making the folder fills it."""
    made, removed, real_mkdir = [], [], os.mkdir
    monkeypatch.setattr(tsm, "ROOT", str(tmp_path))
    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:

        def mkdir(path):
            patch.setattr(os, "mkdir", real_mkdir)
            made.append(stack.enter_context(Tsm(path, "tdx_guest", a_tdx_quote)).folder)

        patch.setattr(os, "mkdir", mkdir)
        patch.setattr(os, "rmdir", lambda path: removed.append(Path(path)))
        assert tsm.report(b"\1" * 64).content == a_tdx_quote(b"\1" * 64)
    assert (removed, made[0].parent) == (made, tmp_path)
