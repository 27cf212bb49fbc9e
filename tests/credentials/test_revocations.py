import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, immure, record

from immure import Sandbox, Task
from immure.record.tasks import is_running

SUPERVISOR = """
import json, sys
from immure import Sandbox
box = Sandbox(json.loads(sys.argv[1]))
print(box.task.id, flush=True)
sys.stdin.read()
"""


def crash(policy):
    command = [sys.executable, "-c", SUPERVISOR, json.dumps(policy)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as supervisor:
        task = supervisor.stdout.readline().strip()
        supervisor.kill()
    assert task
    eventually(lambda: not is_running(task))


def end_in_an_outage(issuer):
    with Task(issuer.policy()) as task:
        issuer.is_down = True
    issuer.is_down = False
    return task


def spellings(value):
    plain = value.encode()
    return [plain, plain.hex().encode(), *(base64.b64encode(plain[shift:])[:24] for shift in range(3))]


@pytest.mark.parametrize("retry", ["task", "revoke"])
@pytest.mark.parametrize("cause", ["crash", "outage"])
def test_a_revocation_left_undone_is_owed_sealed_and_retried(issuer, listed, stored, state, cause, retry):
    if cause == "crash":
        crash(issuer.policy())
    else:
        end_in_an_outage(issuer)
    (token,), (lease,), (debt,) = issuer.live(), listed(), (state / "owed").iterdir()
    assert lease["state"] == "owed"
    kept = stored() + base64.b64decode(json.loads(debt.read_text())["sealed"])
    assert not [each for each in spellings(token.value) + spellings(os.environ["CLIENT_SECRET"]) if each in kept]
    if retry == "task":
        Task().close()
        assert [each["resource"] for each in record() if each["operation"] == "secret.retry"] == [lease["id"]]
    else:
        assert immure("revoke", lease["id"]).returncode == 0
    assert (token.revoked, debt.exists(), listed()[0]["state"]) == (True, False, "ended")


def test_a_failed_revocation_is_announced_with_the_way_out(issuer, listed):
    (notice,) = [each for each in end_in_an_outage(issuer).notices if each.kind == "owed"]
    assert "503" in notice.message
    assert f"immure revoke {listed()[0]['id']}" in notice.message


def test_revoke_in_an_outage_stops_the_lease_and_says_that_it_is_owed(issuer, listed):
    with Sandbox(issuer.policy()) as box:
        issuer.is_down = True
        done = immure("revoke", "API_TOKEN")
        assert (done.returncode, "still owed" in done.stderr) == (1, True)
        assert (issuer.api.status(box), issuer.api.requests, listed()[0]["state"]) == (403, [], "owed")
        issuer.is_down = False
        assert (immure("revoke", "API_TOKEN").returncode, issuer.live()) == (0, [])


def test_tasks_pause_after_a_failed_retry_but_revoke_does_not(issuer):
    end_in_an_outage(issuer)
    issuer.is_down, before = True, len(issuer.login.requests)
    for _ in range(3):
        Task().close()
    assert len(issuer.login.requests) == before + 1
    issuer.is_down = False
    assert (immure("revoke", "API_TOKEN").returncode, issuer.live()) == (0, [])


def test_a_later_task_leaves_a_running_tasks_token_alone(issuer):
    with Task(issuer.policy()):
        Task().close()
        assert len(issuer.live()) == 1


def test_the_state_folder_alone_does_not_unseal_an_oauth_token(issuer, monkeypatch):
    end_in_an_outage(issuer)
    monkeypatch.setenv("CLIENT_SECRET", "dummy-other-secret")
    done = immure("revoke", "API_TOKEN")
    assert (done.returncode, "cannot be unsealed" in done.stderr) == (1, True)


def test_an_edited_debt_cannot_send_the_token_elsewhere(issuer, state):
    end_in_an_outage(issuer)
    (debt,) = (state / "owed").iterdir()
    debt.write_text(debt.read_text().replace("/revoke", "/elsewhere"))
    assert "cannot be unsealed" in immure("revoke", "API_TOKEN").stderr
    assert "/elsewhere" not in [request.target for request in issuer.login.requests]


def test_a_revoke_command_is_retried_after_a_crash_and_is_read_only_until_then(service, script, stored, tmp_path):
    revoke = Path(script("revoke", "test -e is-up && cat > revoked"))
    source = {"command": ["printenv", "API_TOKEN"], "revoke": [str(revoke)], "folder": str(tmp_path)}
    crash(service.policy(source))
    assert not [each for each in spellings(service.value) if each in stored()]
    with Sandbox({"workspace": {"path": tmp_path}}) as box:
        assert box.run("echo changed > other && ! (echo changed > revoke)").exit_code == 0
    (tmp_path / "is-up").touch()
    assert immure("revoke", "API_TOKEN").returncode == 0
    assert (tmp_path / "revoked").read_text() == f"{service.value}\n"


@pytest.mark.parametrize(("content", "said"), [('{"format": 2, "id": "x"}', "unknown format 2"), ("{", "is damaged")])
def test_a_debt_that_cannot_be_read_is_kept_and_stops_no_task(issuer, state, content, said):
    end_in_an_outage(issuer)
    (debt,) = (state / "owed").iterdir()
    debt.write_text(content)
    with Sandbox() as box:
        assert box.run("true").exit_code == 0
    done = immure("revoke", "API_TOKEN")
    assert (done.returncode, said in done.stderr, debt.read_text()) == (1, True, content)
