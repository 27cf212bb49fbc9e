import base64
import contextlib
import hashlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PYTHON, eventually, immure, protocols, record
from support.login_provider import EMAIL, LoggingIn, Provider, fields_of, query_of, visit
from support.servers import Http, Tcp

from immure import ImmureError, Policy, PolicyError, Sandbox, Task
from immure.credentials.logins import provider as protocol
from immure.credentials.logins.stored import Ended, StoredLogin
from immure.credentials.sources import Value
from immure.policy import keys, loading, schema
from immure.policy.sections.secrets import Source
from immure.runtime import delegation
from immure.state import store

POLICY = """
[[network]]
host = "127.0.0.1"
ports = [{port}]
secret = "WORK_TOKEN"
optional = {optional}

[secrets.WORK_TOKEN]
optional = {optional}
placeholder.claims = '{{"plan": "${{WORK_PLAN}}"}}'

[secrets.WORK_TOKEN.from]
login = "work"
authorization_url = "https://login.test/authorize?tenant=one"
token_url = "http://127.0.0.1:{port}/token"
revocation_url = "http://127.0.0.1:{port}/revoke"
redirect_uri = "http://127.0.0.1/back"
client_id = "app"
scopes = ["read", "write"]
account = ["id_token", "email"]
variables = {{ WORK_PLAN = ["id_token", "plan"], A = ["refresh_token"], B = ["account", "copy"] }}
"""
#: Opens a WebSocket with the token, sends one frame, and waits.
WEBSOCKET = r"""
import os, socket, sys
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
head = "GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
line.sendall(f"{head}Authorization: Bearer {os.environ['WORK_TOKEN']}\r\n\r\n".encode())
line.recv(65536)
line.sendall(b"\x81\x81\0\0\0\0a")
line.recv(65536)
"""


class Site(Http):
    """A provider, and an API that takes its tokens. `/echo` shows every token that it has ever issued."""

    def __init__(self, folder):
        super().__init__(self._answer)
        self.provider, self.file = Provider({"plan": 'the "pro" plan'}), folder / "work.toml"
        self.write()

    def _answer(self, request):
        if request.target.endswith(("/token", "/revoke")):
            return self.provider.answer(request)
        if request.target == "/echo":
            return " ".join(self.provider.issued).encode()
        return (200 if self.provider.admits(request) and request.target == "/" else 401), {}, b""

    def write(self, more="", optional="false"):
        self.file.write_text(POLICY.format(port=self.port, optional=optional) + more)

    @property
    def policy(self):
        return Policy.load(self.file)

    @property
    def client(self):
        return self.policy.secrets["WORK_TOKEN"].source

    def log_in(self, *, is_expired=False):
        """Store a login, as `immure login` does."""
        challenge = base64.urlsafe_b64encode(hashlib.sha256(b"verifier").digest()).decode().rstrip("=")
        asked = "?response_type=code&code_challenge_method=S256&client_id=app&redirect_uri=back&state=s"
        code = query_of(self.provider.approve(f"{asked}&code_challenge={challenge}"))["code"]
        tokens = protocol.redeem(self.client, code, "verifier", "back", "s")
        if is_expired:
            self.provider.access.clear()
            tokens = tokens._replace(obtained=time.time() - 7200, expires=time.time() - 3600)
        StoredLogin("work").create(self.client, tokens)
        return tokens

    def curl(self, path="/", options=""):
        header = '"Authorization: Bearer $WORK_TOKEN"'
        return f"curl -s -w '%{{http_code}}' -H {header} {options} {self.url('127.0.0.1', path)}"


@pytest.fixture
def site(tmp_path, home):
    with Site(tmp_path) as server:
        yield server


def renewals():
    return [entry.get("failed") for entry in record() if entry["operation"] == "secret.renew"]


def test_one_login_in_a_browser_serves_later_tasks_until_logout(site, script, tmp_path, monkeypatch, stored, listed):
    opened = tmp_path / "opened"
    monkeypatch.setenv("BROWSER", script("browser", f'echo "$1" > {opened}'))
    site.write(optional="true")
    assert not site.policy.secrets
    assert not site.policy.network
    login = LoggingIn("work", "-p", site.file)
    eventually(lambda: opened.exists() and opened.read_text().strip() == login.login_page)
    assert query_of(login.login_page).items() >= {"tenant": "one", "scope": "read write"}.items()
    back = site.provider.approve(login.login_page)
    with pytest.raises(urllib.error.HTTPError, match="400") as forged:
        visit(back.replace("state=", "state=another"))
    forged.value.close()
    assert "terminal" in visit(back)
    status, said = login.finish()
    assert (status, EMAIL in said) == (0, True)
    with Sandbox(site.policy) as box:
        assert box.run(site.curl()).text == "200"
        assert [(item["name"], item["state"]) for item in listed("login")] == [("work", "active")]
        assert [item["source"] for item in listed()] == ["the login work"]
        assert not [token for token in site.provider.issued if token.encode() in stored() or token in said]
        assert immure("logout", "work").returncode == 0
        assert "fix: run `immure login work` on the host" in box.run(site.curl()).text
    assert not site.provider.refresh
    assert not site.policy.secrets
    assert not listed("login")


@pytest.mark.slow
def test_with_no_browser_the_address_is_pasted(site):
    login = LoggingIn("work", "-p", site.file)
    back = site.provider.approve(login.login_page)
    status, said = login.finish(f"{back[:-5]}\n\n  {back}\r\n")
    assert (status, "cut short" in said) == (0, True)
    assert StoredLogin("work").read(site.client).access.reveal().decode() in site.provider.access


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{code}", "{code}#{state}"])
def test_with_no_browser_the_providers_own_page_shows_a_code(site, form):
    site.write('paste_redirect_uri = "https://login.test/code"\njson = ["code"]\nrepeats_state = true\n')
    assert LoggingIn("work", "-p", site.file).finish()[0] != 0
    login = LoggingIn("work", "-p", site.file, "--no-browser")
    back = site.provider.approve(login.login_page)
    assert back.startswith("https://login.test/code?")
    assert login.finish(form.format(**query_of(back)) + "\n")[0] == 0
    assert json.loads(site.requests[-1].body)["state"] == query_of(back)["state"]


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "cause"), [("error=access_denied", "access_denied"), ("code=x", "invalid_grant")])
def test_a_failed_login_leaves_the_earlier_one(site, answer, cause):
    before = site.log_in()
    login = LoggingIn("work", "-p", site.file)
    status, said = login.finish(f"http://127.0.0.1/back?{answer}&state={query_of(login.login_page)['state']}\n")
    assert (status, cause in said) == (1, True)
    assert StoredLogin("work").read(site.client).obtained == before.obtained


@pytest.mark.slow
def test_the_commands_say_what_is_in_the_way(site):
    assert "no login `other`" in immure("login", "other", "-p", site.file).stderr
    assert "`immure logout NAME`" in immure("revoke", "login-work").stderr
    assert "not logged in to `../work`" in immure("logout", "../work").stderr
    with socket.create_server(("127.0.0.1", 0)) as busy:
        site.file.write_text(site.file.read_text().replace("1/back", f"1:{busy.getsockname()[1]}/back"))
        assert "must come back to port" in immure("login", "work", "-p", site.file).stderr


def test_a_task_that_needs_a_login_says_how_to_get_one(site):
    with pytest.raises(PolicyError, match="not logged in") as refusal:
        Sandbox(site.policy).close()
    assert "immure login work" in refusal.value.fix


@pytest.mark.parametrize("flags", [[], pytest.param(["--ask-hosts"], marks=pytest.mark.slow)])
def test_with_no_login_its_hosts_advise_immure_login_and_no_grant(site, project, flags):
    site.write('[[network]]\nhost = "login.test"\nsecret = "WORK_TOKEN"\noptional = true', optional="true")
    other = "" if flags else "getent hosts other.test"
    said = immure("run", "-p", site.file, *flags, "--", "sh", "-c", f"getent hosts login.test; {other}").stderr
    assert "it is for the login work" in said
    assert "fix: run `immure login work` on the host" in said
    assert "--allow login.test" not in said
    assert flags or "--allow other.test" in said


def test_the_sandbox_gets_the_accounts_details_and_no_token(site):
    site.log_in(is_expired=True)
    with Sandbox(site.policy) as box:
        assert box.run(site.curl()).text == "200"
        seen = box.run(f"env; {site.curl('/echo')}").text
        placeholder, plan = box.run("printenv WORK_TOKEN WORK_PLAN").text.splitlines()
    assert renewals() == [None]
    assert not [token for token in site.provider.issued if token in seen]
    assert seen.count(placeholder) == 1 + len(site.provider.issued)
    assert json.loads(base64.urlsafe_b64decode(placeholder.split(".")[1] + "==")) == {"plan": plan}
    assert plan == 'the "pro" plan'


def test_the_token_endpoint_gives_a_sandbox_only_placeholders(site):
    site.log_in()
    site.requests.clear()
    with Sandbox(site.policy) as box:
        placeholder = box.run("printenv WORK_TOKEN").text.strip()
        for body in ("grant_type=refresh_token&refresh_token=$WORK_TOKEN", '{\\"grant_type\\": \\"refresh_token\\"}'):
            answer = json.loads(box.run(site.curl("/token", f'-d "{body}"')).text.removesuffix("200"))
            assert {answer[kind] for kind in ("access_token", "refresh_token", "id_token")} == {placeholder}
        for kind in ("authorization_code", "urn:ietf:params:oauth:grant-type:token-exchange"):
            assert "rule: secret.login" in box.run(site.curl("/token?x", f"-d grant_type={kind}")).text
        assert not site.requests
        assert box.run(site.curl()).text == "200"


@pytest.mark.parametrize(("more", "rule"), [("", "secret.login"), (', "GET /"', "network.allow")])
def test_at_a_host_that_only_issues_tokens_no_new_rule_is_advised(site, more, rule):
    site.log_in()
    site.file.write_text(site.file.read_text().replace("ports =", f'allow = ["POST /token"{more}]\nports ='))
    with Sandbox(site.policy) as box:
        (denial,) = box.run(site.curl("/device", "-d x")).denials
    assert (denial.rule, "immure login work" in denial.fix) == (rule, rule == "secret.login")


@pytest.mark.slow
def test_the_token_endpoint_is_answered_over_http2_too(site, monkeypatch):
    def with_login(policy):
        token_url = f"https://{protocols.HOST}:{policy['network'][0]['ports'][0]}/token"
        policy["secrets"] = {"T": {"from": schema.to_plain(site.client) | {"token_url": token_url}}}
        StoredLogin("work").create(Policy.from_dict(policy).secrets["T"].source, site.log_in())
        return Task(policy)

    monkeypatch.setattr(protocols, "Task", with_login)
    with protocols.Stage(tls=True, alpn=["h2"], secret="T") as stage:
        url = f"https://{protocols.HOST}:{stage.server.port}/token"
        asked = stage.box.run(f"echo $T; curl -s -w '\\n%{{http_version}}' -d grant_type=refresh_token {url}")
    placeholder, answer, version = asked.text.splitlines()
    assert (json.loads(answer)["access_token"], version) == (placeholder, "2")


def test_of_many_tasks_that_find_a_token_expired_one_renews_it(site):
    stale, client = site.log_in(is_expired=True), site.client
    together = threading.Barrier(8)

    def refresh(_):
        together.wait()
        return StoredLogin("work").refresh(client, stale).access.reveal().decode()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(refresh, range(8))) == set(site.provider.access)
    assert site.provider.refreshes == 1


def test_a_refused_token_is_renewed_once_and_other_tasks_follow(site):
    site.log_in()
    with Sandbox(site.policy) as first, Sandbox(site.policy) as second:
        assert second.run(site.curl()).text == "200"
        site.provider.access.clear()
        assert first.run(f"{site.curl()}; {site.curl()}").text == "401200"
        assert second.run(site.curl()).text == "200"
        assert first.run(f"{site.curl('/never')}; {site.curl('/never')}; {site.curl()}").text == "401401200"
    assert site.provider.refreshes == 1


def test_a_revoked_login_says_what_to_do_and_a_new_one_reaches_a_running_task(site):
    site.log_in()
    with Sandbox(site.policy) as box:
        site.provider.revoke_all()
        first = box.run(site.curl())
        assert (first.text, [each.fix for each in first.denials]) == ("401", ["run `immure login work` on the host"])
        told = box.run(site.curl()).text
        assert "it was revoked" in told
        assert not [token for token in site.provider.issued if token in told]
        site.write(optional="true")
        assert not site.policy.secrets
        site.write()
        site.log_in()
        assert box.run(site.curl()).text == "200"


def test_a_logout_cuts_an_open_websocket(site):
    def accept(line):
        line.recv(65536)
        line.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            while line.recv(65536):
                heard.set()
        hung_up.set()

    heard, hung_up = threading.Event(), threading.Event()
    site.log_in()
    with Tcp(accept) as server:
        site.file.write_text(site.file.read_text().replace("ports = [", f"ports = [{server.port}, "))
        with Sandbox(site.policy) as box:
            box.spawn([PYTHON, "-c", WEBSOCKET, str(server.port)])
            assert heard.wait(60)
            assert not hung_up.is_set()
            StoredLogin("work").log_out()
            assert hung_up.wait(60)


@pytest.mark.slow
def test_an_outage_loses_no_login(site):
    site.log_in(is_expired=True)
    site.provider.is_down = True
    with Sandbox(site.policy) as box:
        assert "could not be renewed: its provider answered with status 503" in box.run(site.curl()).text
    assert "503" in renewals()[0]
    site.provider.is_down = False
    with Sandbox(site.policy) as box:
        assert box.run(site.curl()).text == "200"


def test_a_logout_during_an_outage_ends_all_use_and_can_be_finished_later(site):
    site.log_in()
    site.provider.is_down = True
    with pytest.raises(ImmureError, match="503"):
        StoredLogin("work").log_out()
    with pytest.raises(Ended, match="not logged in"):
        StoredLogin("work").read(site.client)
    site.provider.is_down = False
    assert StoredLogin("work").log_out() is None
    assert not site.provider.refresh


def test_a_refresh_token_is_not_spent_if_nothing_can_be_saved(site, monkeypatch):
    stale = site.log_in(is_expired=True)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        with pytest.raises(ImmureError, match="No space"):
            StoredLogin("work").refresh(site.client, stale)
    assert site.provider.refreshes == 0
    assert StoredLogin("work").refresh(site.client, stale).obtained > stale.obtained


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "is_spent"), [("SIGKILL", False), ("SIGKILL", True), ("SIGTERM", True)])
def test_the_end_of_a_task_in_the_middle_of_a_refresh(site, project, ending, is_spent):
    site.log_in(is_expired=True)
    arrived, ended = threading.Event(), threading.Event()

    def hold():
        site.provider.on_refresh = lambda: None
        arrived.set()
        ended.wait(60)
        if not is_spent:
            raise ConnectionResetError

    site.provider.on_refresh = hold
    command = [sys.executable, "-m", "immure", "run", "-p", site.file, "--", "sh", "-c", site.curl()]
    with subprocess.Popen(command) as task:
        assert arrived.wait(60)
        task.send_signal(getattr(signal, ending))
        if ending == "SIGKILL":
            task.wait()
        else:
            eventually(lambda: "secret.end" in [entry["operation"] for entry in record()])
        ended.set()
    eventually(lambda: site.provider.refreshes == is_spent)
    with Sandbox(site.policy) as box:
        expected = "its last renewal was lost" if ending == "SIGKILL" and is_spent else "200"
        assert expected in box.run(site.curl()).text


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [("/token", "/other", "another `token_url`"), ('"app"', '"other"', "`client_id`"), (', "write"', "", "`scopes`")],
)
def test_a_login_serves_only_the_client_that_made_it(site, old, new, why):
    site.log_in()
    site.file.write_text(site.file.read_text().replace(old, new))
    with pytest.raises(Ended, match=why):
        StoredLogin("work").read(site.client)


def test_an_edited_file_sends_no_token_elsewhere(site, state):
    site.log_in()
    file = state / "logins/work.json"
    assert (file.stat().st_mode & 0o777, json.loads(file.read_text())["format"]) == (0o600, 1)
    file.write_text(file.read_text().replace("/revoke", "/else/revoke"))
    assert "cannot be unsealed" in StoredLogin("work").log_out()
    assert [fields_of(each).get("grant_type") for each in site.requests] == ["authorization_code"]
    assert not store.names("logins")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"work"', '"../work"', "a login's name"),
        ("http://127.0.0.1/back", "http://example.com/back", "a URL on loopback"),
        ("https://login.test", "http://login.test", "must be https"),
        ('client_id = "app"', "", "needs `client_id`"),
        ('client_id = "app"', 'client_secret = "env:A"', "does not go with `login`"),
        ("account =", 'parameters.state = "x"\naccount =', "sets `state` itself"),
        ('A = ["refresh_token"]', 'A = "email"', "a list of keys"),
        ("A = [", "WORK_TOKEN = [", "belongs to the secret"),
    ],
)
def test_a_bad_login_is_refused(site, old, new, message):
    site.file.write_text(site.file.read_text().replace(old, new))
    with pytest.raises(PolicyError, match=message):
        Policy.load(site.file)


def log_in_to(name):
    """Store dummy tokens as a built-in profile's login."""
    (client,) = (
        secret["from"]
        for data in loading.read_unresolved([], [name], Policy)
        for secret in data["secrets"].values()
        if "login" in secret["from"]
    )
    tokens = protocol.Tokens({"access_token": Value(b"dummy-access-token")}, time.time(), math.inf, {})
    StoredLogin(name).create(schema.convert(client, Source, base="/", origin=name), tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "base_url"), [("claude", "ANTHROPIC_BASE_URL"), ("codex", "OPENAI_BASE_URL")])
def test_a_built_in_login_shows_in_the_radius_and_is_bounded_by_a_ceiling(name, base_url, tmp_path, monkeypatch):
    log_in_to(name)
    policy = Policy.load(profiles=[name])
    assert f"from the login {name}" in immure("radius", "--profile", name).stdout
    monkeypatch.setattr(delegation, "CEILING", str(ceiling := tmp_path / "ceiling.toml"))
    ceiling.write_text(f'profiles = ["{name}"]')
    assert delegation.ceilings_over(policy)
    ceiling.write_text('[[network]]\nhost = "api.anthropic.com"\n[[network]]\nhost = "api.openai.com"')
    with pytest.raises(PolicyError, match="ceiling"):
        delegation.ceilings_over(policy)
    assert "state" in {use.kind for use in keys.node_uses(next(iter(policy.secrets.values())), "secrets")}
    monkeypatch.setenv(base_url, "https://gateway.test/v1")
    assert [grant.secret for grant in Policy.load(profiles=[name]).network if grant.host == "gateway.test"] == [
        tuple(policy.secrets)
    ]


@pytest.mark.parametrize(
    ("name", "base_url", "model", "account"),
    [
        ("claude", "ANTHROPIC_BASE_URL", "/v1/messages", "/api/oauth/claude_cli/create_api_key"),
        ("codex", "OPENAI_BASE_URL", "/responses", "/conversations"),
    ],
)
def test_at_a_base_url_a_login_works_for_the_model_alone(site, monkeypatch, name, base_url, model, account):
    log_in_to(name)
    monkeypatch.setenv(base_url, site.url("127.0.0.1", "/team/one"))
    policy = Policy.load(profiles=[f"{name}-login"])
    post = f'curl -s -d x -H "Authorization: Bearer ${next(iter(policy.secrets))}" ${base_url}'
    with Sandbox(policy) as box:
        assert [each.rule for each in box.run(f"{post}{account}; {post}{model}").denials] == ["network.allow"]
    assert [(each.target, each.headers["authorization"]) for each in site.requests] == [
        (f"/team/one{model}", "Bearer dummy-access-token")
    ]


def test_a_token_in_the_environment_takes_the_place_of_claudes_login(monkeypatch):
    log_in_to("claude")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "dummy-token")
    assert [str(each.source) for each in Policy.load(profiles=["claude"]).secrets.values()] == [
        "env:CLAUDE_CODE_OAUTH_TOKEN"
    ]
