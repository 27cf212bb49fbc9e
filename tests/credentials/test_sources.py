import codecs
import os
from pathlib import Path

import pytest
from support import immure, record

from immure import Policy, PolicyError, Sandbox, Task
from immure.credentials import lease, sources
from immure.credentials.placeholders import Placeholders


def test_a_variable_is_used_outside_and_each_task_has_its_own_placeholder(service):
    seen = set()
    for _ in range(2):
        with Sandbox(service.policy()) as box:
            assert service.status(box) == 200
            seen.add(box.run("printenv API_TOKEN").text.strip())
    assert len(seen - {service.value, ""}) == 2


def test_a_source_variable_with_another_name_is_not_inside(service, monkeypatch):
    monkeypatch.setenv("ORIGIN", os.environ.pop("API_TOKEN"))
    with Sandbox(service.policy("env:ORIGIN")) as box:
        assert (service.status(box), box.run("printenv ORIGIN").exit_code) == (200, 1)


@pytest.mark.parametrize(
    ("mark", "form", "encoding"),
    [
        (b"", "{}", "utf-8"),
        (b"", "\n  {} \t\n\n", "utf-8"),
        (b"", "\u00a0{}\u200b\u00a0\n", "utf-8"),
        (codecs.BOM_UTF8, "{}\r\n", "utf-8"),
        (codecs.BOM_UTF16_LE, "{}\r\n", "utf-16-le"),
        (codecs.BOM_UTF16_BE, "{}\r\n", "utf-16-be"),
    ],
)
def test_a_file_is_read_as_people_save_it(service, tmp_path, mark, form, encoding):
    (tmp_path / "token").write_bytes(mark + form.format(service.value).encode(encoding))
    with Sandbox(service.policy(f"file:{tmp_path}/token")) as box:
        assert service.status(box) == 200


@pytest.mark.parametrize("name", ["token", "link"])
def test_a_source_file_in_the_workspace_is_hidden_and_cannot_be_replaced(service, project, name):
    (project / "token").write_text(service.value)
    (project / "link").symlink_to("token")
    with Sandbox(service.policy(f"file:{name}") | {"workspace": {"path": "."}}) as box:
        assert service.status(box) == 200
        assert box.run("cat README token link").text == "hello\n"
        box.run("echo other > token; mv token moved; rm -f token")
    assert (project / "token").read_text() == service.value


def test_a_command_runs_once_in_the_policys_folder_and_revoke_gets_its_value_at_the_end(service, script, tmp_path):
    script("mint", f"echo ran >> minted; echo {service.value}")
    script("revoke", "cat >> revoked")
    policy = Policy.from_dict(service.policy({"command": ["./mint"], "revoke": ["./revoke"]}), base=tmp_path)
    with Task(policy) as task:
        assert [service.status(task.sandbox()) for _ in range(2)] == [200, 200]
        assert not (tmp_path / "revoked").exists()
    assert [(tmp_path / name).read_text() for name in ("minted", "revoked")] == ["ran\n", f"{service.value}\n"]


def test_the_scripts_of_a_source_are_read_only_inside(service, script, tmp_path):
    paths = [Path(script("mint", f"echo {service.value}")), Path(script("revoke", "true"))]
    before = [path.read_text() for path in paths]
    policy = service.policy({"command": ["./mint"], "revoke": ["sh", "revoke"]}) | {"workspace": {"path": "."}}
    with Sandbox(Policy.from_dict(policy, base=tmp_path)) as box:
        box.run("for name in mint revoke other; do echo changed >> $name; echo new > new; mv new $name; done")
    assert [path.read_text() for path in paths] == before
    assert (tmp_path / "other").read_text() == "new\n"


@pytest.mark.parametrize(
    ("source", "content", "said"),
    [
        ("env:UNSET", "", "the variable UNSET is not set"),
        ("env:GIVEN", "", "the variable GIVEN is empty"),
        ("env:GIVEN", " \n", "the variable GIVEN is empty"),
        ("env:GIVEN", "dummy-value\r\nX-Other: 1", "the variable GIVEN has more than one line"),
        ("file:absent", "", "absent: No such file"),
        ("file:.", "", "Is a directory"),
        ("file:fifo", "", "fifo is empty"),
        ("file:given", "\ufeff\r\n", "given is empty"),
        ("file:given", "dummy-value\nsecond", "given has more than one line"),
        ("file:/dev/zero", "", "/dev/zero holds more than 16K"),
        ("dotenv:given", "OTHER=dummy-value", "given does not set API_TOKEN"),
        ("dotenv:given", "API_TOKEN=", "given is empty"),
        ("dotenv:/dev/zero", "", "/dev/zero holds more than 1M"),
        ({"command": ["no-such-program"]}, "", "the command no-such-program was not found"),
        ({"command": ["true"]}, "", "the command true is empty"),
        ({"command": ["true"], "revoke": ["./absent"]}, "", "the command ./absent was not found"),
        ({"command": ["sh", "-c", "cat given; cat given >&2; exit 3"]}, "dummy-value", "sh failed with status 3"),
        ({"command": ["head", "-c", "1M", "/dev/zero"]}, "", "the command head holds more than 16K"),
    ],
)
def test_an_unusable_secret_stops_the_task_and_names_only_its_source(
    service, tmp_path, monkeypatch, stored, capfd, source, content, said
):
    monkeypatch.setenv("GIVEN", content)
    (tmp_path / "given").write_text(content)
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(PolicyError, match="the secret API_TOKEN") as refusal:
        Sandbox(Policy.from_dict(service.policy(source), base=tmp_path))
    assert said in str(refusal.value)
    assert "dummy-value" not in f"{refusal.value}{refusal.value!r}{capfd.readouterr()}{stored()}"
    assert "sandbox.start" not in [entry["operation"] for entry in record()]


def test_a_missing_secret_is_status_125_and_nothing_runs(project):
    done = immure("run", "--secret", "API_TOKEN=api.test", "--", "touch", "started")
    assert (done.returncode, (project / "started").exists()) == (125, False)
    assert "the variable API_TOKEN is not set" in done.stderr


def test_a_missing_secret_revokes_those_that_were_minted_before_it(issuer):
    policy = issuer.policy()
    policy["secrets"]["SECOND"] = {"from": "env:UNSET"}
    policy["network"][0]["secret"] = ["API_TOKEN", "SECOND"]
    with pytest.raises(PolicyError, match="UNSET"):
        Task(policy)
    assert [token.revoked for token in issuer.tokens.values()] == [True]


def test_a_command_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(sources, "COMMAND_SECONDS", 0.1)
    with pytest.raises(PolicyError, match="the command sleep did not finish"):
        sources.run(["sleep", "30"], "/", os.defpath)


def test_another_variable_cannot_carry_the_value_inside(service, monkeypatch):
    monkeypatch.setenv("COPY", f"Bearer {service.value}")
    with pytest.raises(PolicyError, match="COPY would carry") as refusal:
        Sandbox(service.policy() | {"env": {"pass": ["COPY"]}})
    assert service.value not in str(refusal.value)


def test_a_dotenv_file_gives_the_variable_with_the_secrets_name(service, tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "dummy-other")
    (tmp_path / ".env").write_text(f'PORT=1\nexport API_TOKEN="{service.value}" # A note.\n')
    with Sandbox(service.policy(f"dotenv:{tmp_path}/.env")) as box:
        assert service.status(box) == 200


@pytest.mark.parametrize(("more", "session"), [("", None), ("AWS_SESSION_TOKEN=dummy-session", b"dummy-session")])
def test_the_parts_of_an_aws_key_come_from_the_same_dotenv_file(tmp_path, monkeypatch, more, session):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-other")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-other")
    (tmp_path / ".env").write_text(f"AWS_SECRET_ACCESS_KEY=dummy-key\nAWS_ACCESS_KEY_ID=dummy-id\n{more}")
    name = "AWS_SECRET_ACCESS_KEY"
    data = {"network": [{"host": "s3.test", "secret": name}], "secrets": {name: {"from": "dotenv:.env"}}}
    key_id, token, _ = lease._aws_key(Policy.from_dict(data, base=tmp_path).secrets[name], Placeholders(name, None))
    assert (key_id.reveal(), token and token.reveal()) == (b"dummy-id", session)


def test_a_value_in_damaged_utf16_is_refused_without_being_shown():
    whole = "dummy-value".encode("utf-16")
    assert sources.checked(whole, "the file").reveal() == b"dummy-value"
    with pytest.raises(PolicyError, match="the file is not valid text") as refusal:
        sources.checked(whole + b"\n", "the file")
    assert "dummy" not in str(refusal.value)


def test_a_command_may_leave_a_daemon_that_keeps_its_output_open(tmp_path):
    os.mkfifo(tmp_path / "stop")
    output = sources.run(["sh", "-c", "echo dummy-value; timeout 60 cat stop &"], str(tmp_path), os.defpath)
    (tmp_path / "stop").write_text("")
    assert output == b"dummy-value\n"
