"""The whole path: quote, verify, release, use, and verify the record."""

import contextlib
import json
import os
from pathlib import Path

import msgspec
import pytest
from support import eventually, immure, need, record
from support.attesting import Broker, Swtpm, rules_file
from support.servers import Authority, Http, free_port

from immure import Policy, PolicyError, Sandbox, Task
from immure.attest import digests, protocol, sealing
from immure.attest.attester import Attester
from immure.attest.evidence import Refused
from immure.http_client import Rejected, Service
from immure.policy.sections.attestation import Attestation

VALUE = "dummy-value-from-the-broker"
WANTED = Attestation(allow_emulator=True)


class Scene:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.port = folder, stack, free_port()
        self.api = stack.enter_context(Http())
        (folder / "token").write_text(VALUE)
        (folder / "key.pem").write_text(immure("attest", "enrol").stdout)
        self.policy = self.policy_with(broker=f"http://127.0.0.1:{self.port}")

    def policy_with(self, **source):
        network, secrets = [self.api.grant("api.test", secret="TOKEN")], {"TOKEN": {"from": source}}
        return {"attestation": {"allow_emulator": True}, "network": network, "secrets": secrets}

    def attester(self):
        return Attester(WANTED, digests.of_policy(Policy.from_dict(self.policy), ()))

    def rule(self, **changes):
        rule = {"secret": "TOKEN", "from": "file:token", "kind": "tpm", "with": "key.pem", "allow_emulator": True}
        rule |= {"runtime": digests.of_runtime(), "policy": digests.of_policy(Policy.from_dict(self.policy), ())}
        return rule | {"measurement": self.attester().measurement().hex(), **changes}

    def broker(self, *options, **changes):
        pytest.importorskip("uvicorn")
        return self._stack.enter_context(Broker(self.folder, self.port, self.rule(**changes), options=options))

    def use(self, box):
        return box.run(f'{need("curl")} -sf -H "Authorization: Bearer $TOKEN" {self.api.url("api.test")}')


@pytest.fixture
def scene(tpm, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Scene(tmp_path, stack)


def test_the_whole_path_over_tls(scene, tmp_path):
    authority = Authority(tmp_path)
    scene.policy = scene.policy_with(broker=f"https://127.0.0.1:{scene.port}", ca=authority.path)
    broker = scene.broker("--tls-cert", authority.issue("127.0.0.1"))
    with Sandbox(scene.policy) as box:
        assert (scene.use(box).text, VALUE in box.run("env").text) == ("hello\n", False)
    assert scene.api.requests[0].headers["authorization"] == f"Bearer {VALUE}"
    rule = scene.rule()
    expected = [f"--{name}={rule[name]}" for name in ("measurement", "runtime", "policy")]
    said = immure("verify", box.task.id, "--with", tmp_path / "key.pem", *expected)
    assert (said.returncode, "assurance: partial: a TPM emulator" in said.stdout) == (0, True)
    assert [(each["decision"], each["for"], each["level"]) for each in broker.decisions()] == [
        ("allow", box.task.id, "emulator")
    ]
    broker.stop()
    assert immure("verify", "last", env=broker.env).returncode == 0
    kept = [
        path for state in (broker.env, os.environ) for path in Path(state["IMMURE_HOME"]).rglob("*") if path.is_file()
    ]
    assert not any(VALUE.encode() in path.read_bytes() for path in kept)


def refusal(policy):
    with pytest.raises(PolicyError, match="the secret TOKEN has no value") as raised:
        Task(policy)
    return raised.value.message


def test_a_changed_policy_a_changed_pcr_and_another_tpm_are_each_refused(scene, tpm, monkeypatch):
    broker = scene.broker()
    Task(scene.policy).close()
    assert "the policy's digest" in refusal(
        scene.policy | {"network": [*scene.policy["network"], {"host": "evil.test"}]}
    )
    tpm.tool("pcrextend", f"7:sha256={'ab' * 32}")
    assert "the measurement is" in refusal(scene.policy)
    with Swtpm() as other:
        monkeypatch.setenv("TPM2TOOLS_TCTI", other.address)
        assert "have not enrolled" in refusal(scene.policy)
    assert [each["decision"] for each in broker.decisions()] == ["allow", "deny", "deny", "deny"]
    assert not any(each["operation"] == "sandbox.start" for each in record())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"allow_emulator": False}, "is an emulator"),
        ({"runtime": "00" * 32}, "the runtime's digest"),
        ({"image": "00" * 32}, "the image's digest"),
        ({"min_tcb": {"firmware": 2**62}}, "below"),
        ({"secret": "OTHER"}, "no rule releases"),
    ],
)
def test_each_part_of_a_rule_must_be_met(scene, changes, said):
    scene.broker(**changes)
    assert said in refusal(scene.policy)


def test_a_fault_of_the_brokers_is_recorded_and_not_told(scene, tmp_path):
    broker = scene.broker()
    (tmp_path / "key.pem").unlink()
    assert "key.pem" not in refusal(scene.policy)
    assert [each["decision"] for each in broker.decisions()] == ["deny"]
    assert "key.pem" in immure("log", "last", env=broker.env).stdout


def test_a_changed_authority_changes_the_policys_digest(tmp_path):
    policy = Policy.from_dict({"network": [{"host": "api.test", "ca": Authority(tmp_path).path}]})
    before = digests.of_policy(policy, ())
    Authority(tmp_path)
    assert len({before, digests.of_policy(policy, ()), digests.of_policy(policy, [Policy()])}) == 3


def test_a_replayed_nonce_and_a_swapped_key_are_refused(scene):
    broker, attester, thief = scene.broker(), scene.attester(), sealing.Receiver()
    service = Service(broker.url, None, "the broker")

    def nonce():
        return service.call(protocol.CHALLENGE, protocol.ChallengeRequest("TOKEN"), protocol.Challenge).nonce

    def release(nonce, evidence):
        return service.call(protocol.RELEASE, protocol.Proof(nonce, evidence), protocol.Release).sealed

    first, second = nonce(), nonce()
    honest, fresh = (attester.evidence("task", bytes.fromhex(each)) for each in (first, second))
    sealed, purpose = release(first, honest), sealing.purpose("task", "TOKEN", first)
    assert msgspec.json.decode(attester.receiver.open(sealed, purpose), type=protocol.Content).value == VALUE.encode()
    for receiver, meant in ((thief, purpose), (attester.receiver, sealing.purpose("other", "TOKEN", first))):
        with pytest.raises(Refused):
            receiver.open(sealed, meant)
    claims = json.dumps(json.loads(fresh.claims) | {"receiving_key": msgspec.to_builtins(thief.public_key)})
    for attempt, said in (
        ((first, honest), "unknown, used or expired"),
        ((nonce(), honest), "another nonce"),
        ((second, msgspec.structs.replace(fresh, claims=claims)), "not those that were signed"),
        ((second, fresh), "unknown, used or expired"),
        ((nonce(), {"format": "one"}), "cannot be read"),
    ):
        with pytest.raises(Rejected, match=said):
            release(*attempt)
    assert [each["decision"] for each in broker.decisions()] == ["allow", *["deny"] * 5]


def test_a_release_lasts_only_its_time_and_is_then_revoked_at_its_issuer(scene, tmp_path):
    source = {"command": ["cat", "token"], "revoke": ["sh", "-c", "cat > revoked"]}
    scene.broker(ttl="4s", **{"from": source})
    with Sandbox(scene.policy) as box:
        assert scene.use(box).exit_code == 0
        eventually(lambda: any(each["operation"] == "secret.end" for each in record(box.task.id)))
        assert (scene.use(box).exit_code, len(scene.api.requests)) == (22, 1)
    eventually(lambda: (tmp_path / "revoked").exists() and (tmp_path / "revoked").read_text() == f"{VALUE}\n")


def test_the_broker_can_go_by_a_makers_root(home, tmp_path, monkeypatch):
    with Swtpm(is_endorsed=True) as chip, Swtpm() as other, contextlib.ExitStack() as stack:
        monkeypatch.setenv("TPM2TOOLS_TCTI", chip.address)
        (scene := Scene(tmp_path, stack)).broker(**{"with": chip.roots})
        with Sandbox(scene.policy) as box:
            assert scene.use(box).exit_code == 0
        monkeypatch.setenv("TPM2TOOLS_TCTI", other.address)
        assert "nothing endorses" in refusal(scene.policy)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"measurement": None}, "no expected `measurement`"),
        ({"measurement": []}, "no expected `measurement`"),
        ({"measurement": [""]}, "has 32 bytes"),
        ({"policy": None}, "no expected `policy`"),
        ({"kind": "tdx", "measurement": "00" * 48}, "then RTMR 0 to 2"),
        ({"with": "broker.toml"}, "is not a certificate"),
    ],
)
def test_a_rule_that_would_release_to_anything_is_refused(tmp_path, changes, said):
    pytest.importorskip("uvicorn")
    rule = {"secret": "T", "from": "env:T", "kind": "tpm", "with": Authority(tmp_path).path}
    rule |= dict.fromkeys(("measurement", "runtime", "policy"), "00" * 32) | changes
    done = immure("broker", rules_file(tmp_path, {key: value for key, value in rule.items() if value is not None}))
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr
