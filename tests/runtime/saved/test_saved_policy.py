"""A resumed task's policy, labels and secrets."""

import pytest
from support import record
from support.gating import echo, refusal
from support.servers import Http

from immure import Denied, ImmureError, Policy, PolicyError, Sandbox, Task
from immure.runtime import delegation
from immure.runtime.delegation import Tenant
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.saved import resuming, saving
from immure.runtime.saved.contents import SavedPolicy
from immure.state import saved

TOKEN = "dummy-token-0123456789-abcdefghij"
TOOLS = {name: {"operation": "read"} for name in ("one", "two", "three")}
READS_PRIVATE = {"tools": {"read": {"operation": "read", "labels": ["private"]}}}


@pytest.fixture
def service(monkeypatch):
    """A server that says which token it was shown, spelt backwards so that the gate lets it through."""
    monkeypatch.setenv("API_TOKEN", TOKEN)
    with Http(lambda request: request.headers["authorization"][::-1].encode()) as server:
        server.policy = {
            "network": [{"host": "127.0.0.1", "ports": [server.port], "secret": "API_TOKEN"}],
            "secrets": {"API_TOKEN": {"from": "env:API_TOKEN"}},
        }
        server.ask = f'curl -s -H "Authorization: Bearer $(cat ~/token)" {server.url("127.0.0.1")}'
        yield server


def test_labels_hold_before_anything_runs_or_is_leased(tmp_path, service):
    (rules := tmp_path / "rules.cedar").write_text(
        'forbid(principal, action == Action::"secret.lease", resource) when { context.labels.contains("private") };'
    )
    with Sandbox({**READS_PRIVATE, **service.policy, "rules": [str(rules)]}) as box:
        box.save("clean")
        echo(box.task, "read")()
        assert box.save("kept").labels == ["private"]
    with Sandbox.resume("clean") as clean:
        assert clean.task.labels == set()
    rules.write_text("// A workload has emptied this file.")
    with pytest.raises(Denied):
        Sandbox.resume("kept")
    with Sandbox.resume("kept", {}) as again:
        assert again.task.labels == {"private"}
    assert [each["operation"] for each in record(again.task.id)[1:4]] == ["task.resume", "label.add", "sandbox.start"]


def test_a_narrowed_task_stays_so():
    with Sandbox({"tools": TOOLS}) as box:
        box.task.narrow({"tools": {name: TOOLS[name] for name in ("one", "two")}}, drop_tools=["two"])
        box.save("kept")
    with Sandbox.resume("kept") as again:
        assert [refusal(echo(again.task, name)) is None for name in TOOLS] == [True, False, False]


@pytest.mark.slow
def test_a_child_keeps_the_rules_of_its_parent(tmp_path):
    (rules := tmp_path / "rules.cedar").write_text('@id("no") forbid(principal, action, resource == Tool::"two");')
    with Task({"tools": TOOLS, "rules": [str(rules)]}) as task:
        task.delegate({"tools": TOOLS}).sandbox().save("kept")
    with Sandbox.resume("kept") as again:
        assert [refusal(echo(again.task, name)) for name in ("one", "two")] == [None, "rules.no"]


@pytest.mark.slow
def test_a_rule_can_forbid_saving(tmp_path, store):
    (rules := tmp_path / "rules.cedar").write_text('forbid(principal, action == Action::"sandbox.save", resource);')
    with Sandbox({"rules": [str(rules)]}) as box, pytest.raises(Denied):
        box.save("kept")
    assert not store.exists()


def test_a_saved_placeholder_stands_for_the_secret_that_is_fetched_now(service, save_after, sh, store, monkeypatch):
    save_after("printenv API_TOKEN > ~/token", {**service.policy, "env": {"set": {"GIVEN": "dummy-given-value"}}})
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert TOKEN.encode() not in stored and b"dummy-given-value" not in stored
    monkeypatch.setenv("API_TOKEN", rotated := f"{TOKEN}-rotated")
    with Sandbox.resume("kept") as again:
        assert sh(again, f"{service.ask}; echo; printenv GIVEN") == f"Bearer {rotated}"[::-1] + "\ndummy-given-value\n"
    monkeypatch.delenv("API_TOKEN")
    with pytest.raises(PolicyError, match="API_TOKEN has no value"):
        Sandbox.resume("kept")


@pytest.mark.slow
def test_a_dropped_secret_is_not_fetched_again(service, sh, monkeypatch):
    with Sandbox(service.policy) as box:
        assert TOKEN[::-1] in sh(box, f"printenv API_TOKEN > ~/token; {service.ask}")
        box.task.narrow(drop_secrets=["API_TOKEN"])
        box.save("kept")
    monkeypatch.delenv("API_TOKEN")
    with Sandbox.resume("kept") as again:
        assert again.run(service.ask).denials and again.run("printenv API_TOKEN").exit_code == 1


def test_todays_ceiling_holds_and_a_new_policy_is_the_way_out(save_after, sh, tmp_path, monkeypatch):
    save_after("echo kept > note", {"network": [{"host": "a.test"}]})
    (ceiling := tmp_path / "ceiling.toml").write_text("[limits]\nprocesses = 50\n")
    monkeypatch.setattr(delegation, "CEILING", str(ceiling))
    with pytest.raises(PolicyError, match="the site's ceiling"):
        Sandbox.resume("kept")
    with Sandbox.resume("kept", {}) as again:
        assert sh(again, "cat note") == "kept\n" and again.task._runtime.limits.processes == 50


@pytest.mark.slow
def test_a_new_policy_must_have_a_place_for_every_saved_file(save_after):
    save_after("echo kept > ~/note")
    with pytest.raises(PolicyError, match="has files in HOME"):
        Sandbox.resume("kept", {"files": {"home": "own"}})
    with pytest.raises(PolicyError, match="was made on the host"):
        Sandbox.resume("kept", {"image": "registry.example.com/python"})


@pytest.mark.slow
def test_a_tenants_state_has_metadata_and_is_only_for_that_tenant():
    task = start_task(Policy(), tenant=Tenant("alice"))
    try:
        saving.save(start_sandbox(task), "kept", metadata={"tags": ("a", 1.5)})
    finally:
        task.close()
    assert [(each.owner, each.metadata) for each in saved.entries([])] == [("alice", {"tags": ["a", 1.5]})]
    for other in (None, Tenant("bob")):
        with pytest.raises(ImmureError, match="belongs to the server's key `alice`"):
            resuming.resume("kept", tenant=other)
    resuming.resume("kept", tenant=Tenant("alice")).task.close()


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["aider", "claude", "codex", "gemini", "opencode"])
def test_a_profiles_policy_is_the_same_when_it_is_read_back(profile, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, TOKEN)
    policy = Policy.load(profiles=[profile])
    again = SavedPolicy.of(policy, None).policy("kept")
    assert (again.to_dict(), again.loaded_files()) == (policy.to_dict(), policy.loaded_files())
