"""Credentials never reach the record, whatever kind of entry carries them."""

import json
import os
import re
from pathlib import Path

import pytest
from support import immure, need
from support.gating import echo, entries
from support.servers import Http

from immure import Sandbox, Task
from immure.record import keys
from immure.record.redaction import Redactor
from immure.text import clipped

SECRET = "dummy-0pen-sesame"
RANDOM = "Zx81kfLq0PzR7mWv3TnB5cYd"


def on_disk():
    return "".join(path.read_text() for path in Path(os.environ["IMMURE_HOME"], "tasks").rglob("log.jsonl"))


def stand_in(value):
    return f"[{keys.keyed_hash(value)}]"


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("curl -H 'Authorization: Bearer {}' https://a.test/", SECRET),
        ('curl -H "Authorization: token {}"', SECRET),
        ("curl -H 'X-Api-Key: {}'", SECRET),
        ("curl -H 'Cookie: session={}'", SECRET),
        ("curl -u me:{} a.test", SECRET),
        ("git clone https://me:{}@a.test/repo", SECRET),
        ("git clone https://me:{}@a.test/repo", "dummy@with#signs"),
        ("git clone https://{}@a.test/repo", SECRET),
        ("curl 'https://a.test/?page=2&sig={}&n=1'", "d0"),
        ("curl a.test/path?anything={}", SECRET),
        ("open https://a.test/back#access_token={}", SECRET),
        ("GET a.test:443/services/T000/B000/{}", RANDOM),
        ("POST a.test:443/bot123456:{}/send", "AAHdummyDummy0123456789-_dummy"),
        ("POST a.test:443/v3/{}", "0123456789abcdef" * 2),
        ("tool --password={} next", SECRET),
        ("tool --api-key {} next", SECRET),
        ("tool --password '{}' next", "two dummy words"),
        ("mysql -u root -p{} shop", SECRET),
        ("API_TOKEN={} make", SECRET),
        ('token = "{}"', SECRET),
        ("Client(api_key='{}')", SECRET),
        ('{{"user": "me", "password": "{}"}}', SECRET),
        ('{{"Authorization": "Bearer {}"}}', SECRET),
        ("login {}", "ghp_dummy0123456789abcdef"),
        ("login {}", RANDOM),
    ],
)
def test_a_credential_becomes_the_hash_of_its_bare_value(template, value):
    shown = Redactor().command(template.format(value))
    assert shown == template.format(stand_in(value))
    assert Redactor().command(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "git commit --author=Someone -m 'fix the token: it expired'",
        "curl -H \"Authorization: Bearer $TOKEN\" 'https://a.test/?page=2&key=$KEY'",
        "client.create(max_tokens=100, api_key=os.environ['KEY'])",
        "GET token-service:8443/v2/blobs/sha256:" + "ab12" * 16,
        "GET a.test:443/packages/PyYAML-6.0.1-cp311-cp311-manylinux_2_17_x86_64.whl",
        "docker pull asia-northeast1-docker.example.com/app; echo $npm_config_cache_folder_name",
        "git clone ssh://git@a.test/repo && docker run -u 1000:1000 app",
        "class AbstractSingletonProxyFactoryBean: pass",
        "curl -H 'Authorization: Bearer [the secret API_TOKEN]'",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().command(text) == text


@pytest.mark.parametrize("prefix", ["true cookie: x1", "true token=x", "true https://a.test/?key=x", "true --token x"])
@pytest.mark.parametrize("rest", ["; rm -rf data", "|rm -rf data", "$(rm -rf data)", "`rm -rf data`"])
def test_a_command_cannot_pass_for_a_credential(prefix, rest):
    assert "rm -rf data" in Redactor().command(prefix + rest)


def test_a_file_cannot_hide_behind_a_telling_name():
    path = "/project/token=/src/main.py"
    assert Redactor().entry("file.write", path, {}) == (path, {})


@pytest.mark.parametrize("text", [f"echo {SECRET}", "curl https://me:dummy-password@a.test"])
def test_a_credential_that_was_cut_short_is_hashed_too(text):
    assert "dummy" not in Redactor([SECRET]).command(clipped(text, len(text) - 8))


def test_commands_cells_and_paths_are_redacted_and_run_as_given(monkeypatch):
    monkeypatch.setenv("PASSED", "dummy-passed")
    with Sandbox({"env": {"pass": ["PASSED"], "set": {"SOME_TOKEN": "dummy-set"}}}) as box:
        assert box.run(["echo", f"--password={SECRET}", "dummy-passed"]).text == f"--password={SECRET} dummy-passed\n"
        box.run(["echo", "dummy-own-value"], env={"OWN": "dummy-own-value"})
        box.run_code(f"{'pass; ' * 9}url = 'https://me:{SECRET}@a.test'")
        box.files.write("dummy-set", "")
    assert "dummy" not in on_disk() and "--password=" in on_disk()
    assert immure("keys", "--hash", SECRET).stdout.strip() in on_disk()
    assert immure("verify", "last").returncode == 0


def test_an_approver_sees_the_arguments_that_the_record_hashes():
    asked = []
    given = {"url": f"https://a.test/?key={SECRET}", "login": {"user": "me", "password": "dummy words"}}
    policy = {"tools": {"fetch": {"operation": "read", "ask": True}}}
    with Task(policy, approver=lambda question: asked.append(question.arguments) or True) as task:
        assert echo(task, "fetch")(**given) == given
    assert asked == [given] and "dummy" not in on_disk()
    assert entries(task, "read")[-1]["arguments"]["login"] == {"user": "me", "password": stand_in("dummy words")}


def test_the_policy_is_recorded_without_its_credentials():
    server = {"command": ["serve", "--token", "dummy-argument"], "env": {"set": {"ANY": "dummy-variable"}}}
    policy = {"purpose": f"Fetch https://me:{SECRET}@a.test", "mcp": {"tracker": server}}
    with Task(policy) as task, task.delegate({"purpose": f"Use --password {SECRET}"}):
        pass
    assert "dummy" not in on_disk()
    assert entries(task, "task.start")[0]["policy"]["mcp"]["tracker"]["command"][2] == stand_in("dummy-argument")


def test_a_request_is_recorded_without_the_key_in_its_path_or_query():
    need("curl")
    key = "0123456789abcdef" * 2
    with Http() as site, Sandbox({"network": [site.grant("api.test", allow=["GET /open/**"])]}) as box:
        for path in (f"/open/{key}?key={SECRET}", f"/closed/{key}"):
            box.run(["curl", "-s", site.url("api.test", path)])
    assert len(site.requests) == 1 and key not in on_disk() and SECRET not in on_disk()
    assert [each["resource"].rpartition("/")[2] for each in entries(box.task, "network.request")] == [stand_in(key)] * 2
    assert "hmac" not in immure("suggest", "last").stdout


def test_reasons_and_notices_are_redacted():
    details = {"reason": f"GET https://a.test/?key={SECRET} is not allowed", "message": f"see a.test/x?t={SECRET}"}
    shown = json.dumps(Redactor().entry("notice.git", "remote", details))
    assert len(re.findall("hmac-sha256", shown)) == 2 and SECRET not in shown
