import base64
import hmac
import json
import os
from pathlib import Path

import pytest
from support import immure
from support.gating import echo, entries, refusal

from immure import Task
from immure.record import keys

NAME = "Dummy Patient \u00e9"


def policy(**checks):
    return {"tools": {"look_up": {"operation": "read", "args": {"name": checks}}}}


def recorded(value):
    with Task(policy(hashed=True)) as task:
        assert echo(task, "look_up")(name=value, ward=3) == {"name": value, "ward": 3}
    [entry] = entries(task, "read")
    assert entry["arguments"]["ward"] == 3
    return entry["arguments"]["name"]


def is_on_disk():
    return any(b"Dummy Patient" in path.read_bytes() for path in Path(os.environ["IMMURE_HOME"]).rglob("*.json*"))


@pytest.mark.parametrize("value", [NAME, "x" * 5000, 42, [NAME, {"born": 1970}]], ids=["text", "long", "int", "list"])
def test_a_hashed_argument_is_the_hmac_of_its_whole_value(value):
    found, text = recorded(value), value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    [secret] = json.loads(Path(os.environ["IMMURE_HOME"], "keys", "hashing.json").read_text())["secrets"]
    assert found == "hmac-sha256:" + hmac.new(base64.b64decode(secret), text.encode(), "sha256").hexdigest()


def test_a_hash_can_be_looked_for_after_a_rotation_and_only_in_its_own_state_folder(monkeypatch, tmp_path):
    found = recorded(NAME)
    keys.rotate()
    assert immure("keys", "--hash", NAME).stdout == f"{found}\n"
    monkeypatch.setenv("IMMURE_HOME", str(tmp_path))
    assert recorded(NAME) != found


@pytest.mark.parametrize("hashed", [True, False])
@pytest.mark.parametrize(
    ("checks", "rule"), [({"max_length": 3}, "tools.args.name"), ({"trusted": True}, "tools.trusted")]
)
def test_neither_a_denial_nor_a_question_records_the_value(hashed, checks, rule):
    shown = []
    with Task(policy(hashed=hashed, **checks), approver=lambda question: shown.append(question.arguments)) as task:
        assert refusal(echo(task, "look_up"), name=NAME) == rule
    assert is_on_disk() != hashed
    assert shown == [{"name": NAME}] * ("trusted" in checks)


@pytest.mark.parametrize("hashed", [True, False])
def test_a_child_cannot_record_what_its_parent_hashes(hashed):
    with Task(policy(hashed=hashed)) as task, task.delegate({"tools": {"look_up": {"operation": "read"}}}) as child:
        echo(child, "look_up")(name=NAME)
    assert is_on_disk() != hashed
