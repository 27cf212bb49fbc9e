import json
import os

import pytest
from support import immure, record
from support.servers import Authority, Http

from immure import PolicyError
from immure.cli import flags, parser

pytestmark = pytest.mark.usefixtures("project")

VALUE = "dummy_Value0123456789"
RULES = 'allow = ["GET /open"]'


@pytest.fixture(autouse=True)
def _token(home, monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)


@pytest.fixture
def filed(tmp_path):
    """Writes a policy that begins with a [[network]] entry, and returns its flag."""

    def write(*lines):
        (tmp_path / "policy.toml").write_text("\n".join(("[[network]]", *lines)))
        return ["-p", str(tmp_path / "policy.toml")]

    return write


def grants(*arguments):
    """Each host and port that the flags lead to, with whether it has rules, and its secrets."""
    policy = flags.policy_from(parser.parse(["run", *arguments, "--", "true"]))
    return {f"{each.host}:{port}": (bool(each.allow), *each.secret) for each in policy.network for port in each.ports}


def test_the_flag_lends_a_variable_under_the_policys_rules(filed, tmp_path):
    authority = Authority(tmp_path)
    with Http(tls=authority.context("api.test")) as server:
        policy = filed(
            'host = "api.test"', f"ports = [{server.port}]", 'address = "127.0.0.1"', f'ca = "{authority.path}"', RULES
        )
        urls = " ".join(server.url("api.test", path) for path in ("/closed", "/open"))
        script = f'echo $TOKEN; curl -fs -H "Authorization: Bearer $TOKEN" {urls}'
        done = immure("run", *policy, "--secret", "TOKEN=api.test", "--", "sh", "-c", script)
    assert [(each.target, each.headers["authorization"]) for each in server.requests] == [("/open", f"Bearer {VALUE}")]
    assert done.stdout.startswith("immure_")
    assert VALUE not in done.stdout + done.stderr + json.dumps(record())


def test_the_flag_grants_its_host_and_may_be_repeated():
    given = ["TOKEN=API.test.", "TOKEN=api.test", "OTHER=api.test:443", "TOKEN=localhost:8080"]
    assert grants(*(f"--secret={each}" for each in given)) == {
        "api.test:80": (False, "TOKEN"),
        "api.test:443": (False, "TOKEN", "OTHER"),
        "localhost:8080": (False, "TOKEN"),
    }


@pytest.mark.parametrize(
    ("host", "ports", "flagged", "expected"),
    [
        ("api.test", [443], "api.test", {"api.test:443": (True, "TOKEN")}),
        ("api.test", [443, 8443], "api.test:8443", {"api.test:443": (True,), "api.test:8443": (True, "TOKEN")}),
        ("*.a.test", [443], "api.a.test:443", {"*.a.test:443": (True,), "api.a.test:443": (True, "TOKEN")}),
        ("*.a.test", [443], "api.a.test", {"*.a.test:443": (True,), "api.a.test:443": (True, "TOKEN")}),
        ("*", [8443], "api.test", {"*:8443": (True,), "api.test:8443": (True, "TOKEN")}),
        ("api.a.test", [443], "*.a.test:443", {"api.a.test:443": (True,), "*.a.test:443": (False, "TOKEN")}),
    ],
)
def test_the_flag_keeps_the_policys_rules_and_adds_no_port_beside_them(filed, host, ports, flagged, expected):
    assert grants(*filed(f'host = "{host}"', f"ports = {ports}", RULES), "--secret", f"TOKEN={flagged}") == expected


def test_the_flag_cannot_give_a_host_a_second_budget(filed):
    with pytest.raises(PolicyError, match="shares a budget"):
        grants(*filed('host = "*.a.test"', "budget = { requests = 1 }"), "--secret", "TOKEN=api.a.test")


def test_the_flag_cannot_send_a_policys_secret_somewhere_new(filed):
    policy = filed('host = "api.test"', 'secret = "TOKEN"', "[secrets.TOKEN]", 'from = "env:TOKEN"')
    assert grants(*policy, "--secret", "TOKEN=api.test") == grants(*policy)
    for place in ("other.test", "api.test:8443"):
        with pytest.raises(PolicyError, match="no flag loosens"):
            grants(*policy, "--secret", f"TOKEN={place}")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--secret", ""], "a variable's name and a host"),
        (["--secret", "TOKEN"], "a variable's name and a host"),
        (["--secret", "=api.test"], "a variable's name and a host"),
        (["--secret", VALUE], "not the value"),
        (["--secret", f"TOKEN={VALUE}"], "not the value"),
        (["--secret", f"{VALUE}=api.test"], "not the value"),
        (["--secret", f"TOKEN=https://me:{VALUE}@api.test/"], "a variable's name and a host"),
        (["--secret", "TOKEN=localhost"], "needs a port"),
        (["--secret", "TOKEN=*"], "any host"),
        (["--secret", "AWS_ACCESS_KEY_ID=s3.test"], "AWS_SECRET_ACCESS_KEY=HOST"),
        (["--secret", "TOKEN=api.test", "--env", "TOKEN"], "cannot go inside"),
        (["--secret", "TOKEN=api.test", "--env", f"TOKEN={VALUE}"], "cannot be passed, set"),
        (["--secret", "TOKEN=api.test", "--env", f"COPY={VALUE}"], "would carry the value"),
    ],
)
def test_a_bad_flag_is_refused_and_no_value_is_repeated(arguments, said):
    done = immure("run", *arguments, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "")
    assert said in done.stderr
    assert "dummy" not in done.stderr.lower()


def test_a_value_that_the_callers_shell_expanded_is_announced_and_not_recorded():
    done = immure("run", "--secret", "TOKEN=api.test", "--", "true", f"Bearer {VALUE}")
    assert "use single quotes" in done.stderr
    assert VALUE not in done.stderr + json.dumps(record())


def source_of(name):
    policy = flags.policy_from(parser.parse(["run", "--secret", f"{name}=api.test", "--", "true"]))
    return str(policy.secrets[name].source)


def test_the_flag_prefers_the_environment_and_then_the_nearest_dotenv_in_the_project(project, monkeypatch):
    (project / "app").mkdir()
    (project.parent / ".env").write_text("OUTSIDE=dummy\n")
    (project / ".env").write_text("NEAR=dummy\nFAR=dummy\n")
    (project / "app/.env").write_text("TOKEN=dummy\nNEAR=dummy\n")
    monkeypatch.chdir(project / "app")
    assert [source_of(name) for name in ("TOKEN", "NEAR", "FAR", "OUTSIDE")] == [
        "env:TOKEN",
        f"dotenv:{project}/app/.env",
        f"dotenv:{project}/.env",
        "env:OUTSIDE",
    ]


def test_the_flag_follows_a_link_only_within_the_project(project):
    for folder, expected in ((project, f"dotenv:{project}/values"), (project.parent, "env:OTHER")):
        (folder / "values").write_text("OTHER=dummy\n")
        (project / ".env").unlink(missing_ok=True)
        (project / ".env").symlink_to(folder / "values")
        assert source_of("OTHER") == expected


def test_the_flag_passes_over_a_fifo(project):
    os.mkfifo(project / ".env")
    assert source_of("OTHER") == "env:OTHER"


def test_a_value_from_dotenv_is_not_taken_for_a_host(project):
    (project / ".env").write_text("OTHER=api.test\n")
    with pytest.raises(PolicyError, match="not the value"):
        source_of("OTHER")


def test_a_variable_that_is_nowhere_is_reported_with_both_places():
    done = immure("run", "--secret", "OTHER=api.test", "--", "true")
    assert done.returncode == 125
    assert "export OTHER" in done.stderr
    assert ".env" in done.stderr
