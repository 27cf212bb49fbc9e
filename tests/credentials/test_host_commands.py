"""What the host runs for a secret, and the secrets behind a secret."""

import os
import select
from pathlib import Path

import pytest
from support import immure

from immure import PolicyError, Sandbox, Task
from immure.credentials import revocations


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A workspace whose `bin` is first on PATH, as an active venv's is."""
    (tmp_path / "project/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{tmp_path}/project/bin:{os.environ['PATH']}")
    return tmp_path / "project"


def plant(name):
    return f"printf '#!/bin/sh\\necho planted\\n' > bin/{name} && chmod +x bin/{name}"


def test_a_program_planted_on_path_is_not_the_next_tasks_source(service, project):
    policy = service.policy({"command": ["printenv", "API_TOKEN"]}) | {"workspace": {"path": project}}
    with Sandbox(policy) as box:
        assert box.run(plant("printenv")).exit_code == 0
    for mode in ("live", "readonly"):
        with Sandbox(policy | {"workspace": {"path": project, "mode": mode}}) as box:
            assert service.status(box) == 200


def test_a_program_planted_on_path_is_not_run_by_a_revoke_script_or_its_retry(service, project, script, tmp_path):
    revoke = script("revoke", "cat >> revoked; test -e is-up")
    source = {"command": ["echo", "dummy-minted"], "revoke": [revoke], "folder": str(tmp_path)}
    with Sandbox(service.policy(source) | {"workspace": {"path": project}}) as box:
        assert box.run(plant("cat")).exit_code == 0
    (tmp_path / "is-up").touch()
    assert immure("revoke", "API_TOKEN").returncode == 0
    assert (tmp_path / "revoked").read_text() == "dummy-minted\n" * 2


def test_the_path_of_an_owed_revocation_is_read_only(service, project):
    Task(service.policy({"command": ["echo", "dummy-minted"], "revoke": ["false"]})).close()
    with Sandbox({"workspace": {"path": project}}) as box:
        assert box.run(plant("cat")).exit_code != 0


def test_a_program_only_in_a_writable_folder_must_be_named_by_its_path(service, project, script):
    program = script("project/bin/dummy-mint", "echo dummy-minted")
    workspace = {"workspace": {"path": project}}
    with pytest.raises(PolicyError, match="a sandbox could change"):
        Task(service.policy({"command": ["dummy-mint"]}) | workspace)
    Task(service.policy({"command": [program]}) | workspace).close()


def test_a_missing_revoke_script_is_not_left_for_the_workload_to_write(service, tmp_path):
    source = {"command": ["touch", "minted"], "revoke": ["sh", "revoke.sh"], "folder": str(tmp_path)}
    with pytest.raises(PolicyError, match=r"revoke\.sh does not exist"):
        Task(service.policy(source))
    assert not (tmp_path / "minted").exists()


@pytest.mark.parametrize(("status", "expected"), [(0, "ended"), (1, "owed")])
def test_a_talkative_revoke_command_runs_to_its_end(service, script, listed, tmp_path, status, expected):
    revoke = script("revoke", f"seq 100000 && touch revoked; exit {status}")
    Task(service.policy({"command": ["echo", "dummy-minted"], "revoke": [revoke], "folder": str(tmp_path)})).close()
    assert ((tmp_path / "revoked").exists(), listed()[0]["state"]) == (True, expected)


def test_a_revoke_command_out_of_time_leaves_no_process(service, script, tmp_path, monkeypatch):
    monkeypatch.setattr(revocations, "REVOKE_SECONDS", 2)
    os.mkfifo(tmp_path / "held")
    with open(os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), "rb") as held:
        revoke = script("revoke", "sleep 60 > held & wait")
        Task(service.policy({"command": ["echo", "dummy"], "revoke": [revoke], "folder": str(tmp_path)})).close()
        assert select.select([held], [], [], 30)[0]


def test_output_that_cannot_be_used_is_still_revoked(service, script, tmp_path):
    source = {"command": ["printf", r"dummy\nmore"], "revoke": [script("revoke", f"cat > {tmp_path}/revoked")]}
    with pytest.raises(PolicyError, match="more than one line"):
        Task(service.policy(source))
    assert Path(tmp_path, "revoked").read_text() == "dummy\nmore\n"


def test_a_command_written_as_one_word_is_explained_and_not_repeated(service):
    with pytest.raises(PolicyError, match="each word") as caught:
        Task(service.policy({"command": [f"echo {service.value}"]}))
    assert service.value not in str(caught.value)


def test_a_clients_secret_stays_out_of_variables_and_the_record(issuer, stored):
    secret = os.environ["CLIENT_SECRET"]
    with Sandbox(issuer.policy()) as box:
        box.run(["echo", secret])
        with pytest.raises(PolicyError, match="COPY"):
            box.run("true", env={"COPY": secret})
    assert secret.encode() not in stored()


def test_an_aws_session_token_cannot_go_inside_under_another_name(service, monkeypatch):
    name = "AWS_SECRET_ACCESS_KEY"
    for variable in (name, "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(variable, f"dummy-{variable}")
    for variable in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"):
        monkeypatch.setenv(variable, "dummy-session-token")
    policy = {"network": [service.grant("api.test", secret=name)], "secrets": {name: {"from": f"env:{name}"}}}
    with (
        pytest.raises(PolicyError, match="AWS_SECURITY_TOKEN"),
        Sandbox(policy | {"env": {"pass": ["AWS_SECURITY_TOKEN"]}}),
    ):
        pass


def test_a_value_with_a_quote_stays_out_of_the_record(service, stored, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "dummy'password-0123456789")
    with Sandbox(service.policy()) as box:
        box.run(["echo", os.environ["API_TOKEN"]])
    assert b"password-0123456789" not in stored()
