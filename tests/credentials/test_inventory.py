import json
from datetime import datetime

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from support import immure

from immure import Sandbox, Task

STRICT = JsonStrictValidator(SchemaVersion.V1_6)


def test_a_lease_is_listed_with_its_task_destination_use_expiry_and_state(service, listed):
    with Sandbox(service.policy(ttl="1h")) as box:
        (unused,) = listed()
        assert [service.status(box) for _ in range(3)] == [200] * 3
    (lease,) = listed()
    assert (unused["state"], unused["uses"], unused["last_use"]) == ("active", 0, None)
    assert (lease["state"], lease["uses"], lease["task"]) == ("ended", 3, box.task.id)
    assert (lease["name"], lease["source"], lease["algorithm"]) == ("API_TOKEN", "env:API_TOKEN", "bearer token")
    assert lease["destinations"] == [f"api.test:{service.port}"]
    created, used, expires = (datetime.fromisoformat(lease[key]) for key in ("created", "last_use", "expires"))
    assert created <= used < expires
    assert 3600 <= (expires - created).total_seconds() < 3700


def test_immures_own_keys_are_listed(issuer, listed):
    with Sandbox(issuer.policy()) as box:
        assert issuer.api.status(box) == 200
    keys = listed("key")
    assert all(key["last_use"] for key in keys if key["name"] != "record signing key")
    assert sorted((key["algorithm"], key["task"], key["state"]) for key in keys) == [
        ("AES-256-GCM", None, "active"),
        *[("ECDSA-P256-SHA256", box.task.id, "ended")] * 2,
        ("Ed25519", None, "active"),
        ("ML-DSA-44", None, "active"),
    ]


def test_every_form_shows_the_lease_and_neither_its_value_nor_its_placeholder(service, listed):
    with Sandbox(service.policy()) as box:
        placeholder = box.run("printenv API_TOKEN").text.strip()
        wanted = [listed()[0]["id"], "API_TOKEN", box.task.id, "active", f"api.test:{service.port}"]
        for flags in ([], ["--json"], ["--cbom"]):
            shown = immure("secrets", *flags).stdout
            assert [each for each in (*wanted, service.value, placeholder) if each in shown] == wanted


def test_an_empty_inventory_is_no_error():
    table, lines, bill = (immure("secrets", *flags) for flags in ([], ["--json"], ["--cbom"]))
    assert (table.returncode, table.stdout, lines.returncode, lines.stdout) == (0, "", 0, "")
    assert STRICT.validate_str(bill.stdout) is None


def test_the_cbom_passes_the_strict_schema_and_marks_what_a_quantum_computer_breaks(issuer, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYKEYID0123456789")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-aws-secret-0123456789")
    policy = issuer.policy(ttl="1h")
    policy["secrets"]["AWS_SECRET_ACCESS_KEY"] = {"from": "env:AWS_SECRET_ACCESS_KEY"}
    policy["network"].append(issuer.api.grant("s3.test", secret="AWS_SECRET_ACCESS_KEY"))
    with Sandbox(policy):
        issuer.is_down = True
    text = immure("secrets", "--cbom").stdout
    assert STRICT.validate_str(text) is None
    assert STRICT.validate_str(text.replace('"assetType"', '"kind"')) is not None
    components = json.loads(text)["components"]
    notes = {each["name"]: {note["name"]: note["value"] for note in each["properties"]} for each in components}
    broken = {name for name in notes if notes[name]["immure:quantum-vulnerable"] == "true"}
    assert broken >= {"ECDSA-P256-SHA256", "task's certificate authority", "X25519", "TLS to destinations", "API_TOKEN"}
    assert notes.keys() - broken >= {"AES-256-GCM", "AWS4-HMAC-SHA256", "AWS_SECRET_ACCESS_KEY", "ML-DSA-44"}
    assert notes["API_TOKEN"]["immure:state"] == "owed"
    materials = [each["cryptoProperties"].get("relatedCryptoMaterialProperties", {}) for each in components]
    references = {each["algorithmRef"] for each in materials if "algorithmRef" in each}
    assert len(references & {each["bom-ref"] for each in components}) == len(references) == 5


def test_stored_files_have_a_format_version_and_are_the_owners_alone(issuer, state):
    with Task(issuer.policy()):
        files = [*state.glob("inventory/*"), *state.glob("owed/*")]
        assert {path.parent.name for path in files} == {"inventory", "owed"}
        assert {json.loads(path.read_text())["format"] for path in files} == {1}
        assert {path.stat().st_mode & 0o777 for path in (*files, state / "keys/sealing-key")} == {0o600}


@pytest.mark.parametrize(("content", "said"), [('{"format": 2, "id": "x"}', "unknown format 2"), ("", "is damaged")])
def test_a_file_that_cannot_be_read_is_named_and_hides_no_other(service, state, content, said):
    Task(service.policy()).close()
    (state / "inventory/bad.json").write_text(content)
    done = immure("secrets")
    assert (done.returncode, "API_TOKEN" in done.stdout) == (1, True)
    assert "bad.json" in done.stderr
    assert said in done.stderr
