"""The files that users keep beside their code: a policy, its radius and its MCP lock."""

import json

from support import immure

from immure import Policy
from released import assert_as_released, output, rows


def test_a_policy_means_what_it_did(restore, tmp_path):
    released = restore("policy")["policy"]
    assert Policy.load(tmp_path / "policy.toml").to_dict() == released
    assert Policy.from_dict(released).to_dict() == released


def test_radius_still_has_every_key_and_value(restore, tmp_path):
    released = restore("policy")["radius"]
    [today] = rows("radius", tmp_path / "policy.toml")
    released["servers"][0]["sandbox"]["files"]["private"].sort()  # One of them is HOME, which has moved.
    # A later release may find more to say.
    for key in ("flags", "approvals"):
        said = today.pop(key)
        assert [each for each in released.pop(key) if each not in said] == []
    assert_as_released(today, released)


def test_a_lock_file_still_pins_its_tool(restore, tmp_path):
    restore("mcp-lock")
    policy, lock = tmp_path / "policy.toml", tmp_path / "policy.lock"
    pinned = json.loads(lock.read_text())
    output("mcp", "-p", policy, "--check")

    server = tmp_path / "project/server.py"
    server.write_text((source := server.read_text()).replace("Greet", "Obey"))
    changed = immure("mcp", "-p", policy, "--check")
    assert changed.returncode == 1 and "desk__greet has changed" in changed.stdout + changed.stderr

    server.write_text(source)
    output("mcp", "-p", policy, "--pin")
    assert_as_released(json.loads(lock.read_text())["servers"], pinned["servers"])
