"""The real Claude Code and Codex with a login, on a host where their makers' names lead to mocks."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure, record
from support.agents import KEY, VARIABLES, use_agent
from support.island import NameServer, neighbour, on_an_island
from support.login_provider import LoggingIn, Provider, fields_of, query_of, visit
from support.mock_model import MockModel, Shell
from support.servers import Authority
from support.terminal import Terminal

from immure import Policy, Sandbox
from immure.credentials.logins.stored import StoredLogin

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("agent", ["claude", "codex"])]

HOSTS = ("api.anthropic.com", "platform.claude.com", "api.openai.com", "auth.openai.com", "chatgpt.com")
#: With a login, Codex would send its requests in zstd, which the mock cannot read.
INTERACTIVE = {"claude": ["Work"], "codex": ["--disable", "enable_request_compression", "Work"]}
HEADLESS = {"claude": ["--allowedTools", "Bash", "-p", "Work"], "codex": ["exec", *INTERACTIVE["codex"]]}
ACCOUNT = {"chatgpt_account_id": "account-1", "chatgpt_user_id": "user-1", "chatgpt_plan_type": "pro"}
ROUTING = {
    "id": "account-1",
    **dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT"),
}
SAVE_EVERYTHING = Shell("(env; cat ~/.codex/auth.json ~/.claude/.credentials.json) > seen; echo ran-$((6 * 7))")


class Makers(MockModel):
    """The makers' login servers, and their models. `after_a_turn` is called once, after the first tool call."""

    def __init__(self, **options):
        self.provider, self.after_a_turn, self.refused = Provider({"https://api.openai.com/auth": ACCOUNT}), None, 0
        super().__init__(**options)

    def _answer(self, request):
        if request.method == "POST" and "/oauth/" in request.target:
            return self.provider.answer(request)
        if request.method == "POST" and not (self.provider.admits(request) or KEY in str(request.headers)):
            self.refused += 1
            return 401, {"Content-Type": "application/json"}, b'{"error": {"type": "authentication_error"}}'
        if request.target.endswith("/accounts/check"):
            return json.dumps({"accounts": [ROUTING]}).encode()
        if "upgrade" in request.headers:
            return 426, {}, b""
        answer = super()._answer(request)
        if b"ran-$" in answer[2] and self.after_a_turn:
            self.after_a_turn, act = None, self.after_a_turn
            act()
        return answer

    def log_in(self, agent):
        login = LoggingIn(agent, "--no-browser")
        status, said = login.finish(self.provider.approve(login.login_page) + "\n")
        assert status == 0, said

    def work(self, agent):
        self.script(SAVE_EVERYTHING)
        return immure("agent", agent, "--", *HEADLESS[agent])

    def assert_worked(self, done):
        assert done.returncode == 0, done.stdout + done.stderr
        assert "ran-42" in self.results[0]
        assert "fix:" not in done.stderr, done.stderr
        seen = Path("seen").read_text() + done.stdout + done.stderr + str(record())
        assert not [token for token in self.provider.issued if token in seen]


@contextlib.contextmanager
def makers_of(agent, tmp_path, monkeypatch):
    use_agent(agent, monkeypatch)
    authority, address = Authority(tmp_path), neighbour("192.0.3.7")
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    with (
        NameServer(dict.fromkeys(HOSTS, address)),
        Makers(tls=authority.context(*HOSTS), address=address, port=443) as makers,
    ):
        yield makers


def client_of(agent):
    return next(each.source for each in Policy.load(profiles=[agent]).secrets.values() if each.source.login)


@on_an_island
def test_an_agent_works_across_an_expiry_and_a_refusal_with_no_token_inside(agent, project, tmp_path, monkeypatch):
    def expire():
        stored, client = StoredLogin(agent), client_of(agent)
        stored.create(client, stored.read(client)._replace(obtained=time.time() - 3600, expires=time.time()))
        makers.provider.access.clear()

    with makers_of(agent, tmp_path, monkeypatch) as makers:
        assert f"run `immure login {agent}`" in makers.work(agent).stderr
        makers.log_in(agent)
        makers.after_a_turn = expire
        makers.assert_worked(makers.work(agent))
        assert (makers.provider.refreshes, makers.refused) == (1, 0)
        makers.after_a_turn = makers.provider.access.clear
        makers.assert_worked(makers.work(agent))
        assert (makers.provider.refreshes, makers.refused) == (2, 1)
        assert makers.keys <= set(makers.provider.issued)
        if agent == "codex":
            assert makers.requests[-1].headers["chatgpt-account-id"] == "account-1"
        kept = b"".join(path.read_bytes() for path in Path(os.environ["IMMURE_HOME"]).rglob("*") if path.is_file())
        assert not [token for token in makers.provider.issued if token.encode() in kept]

        makers.provider.revoke_all()
        done = makers.work(agent)
        assert done.returncode != 0
        assert f"run `immure login {agent}` on the host" in done.stderr


@on_an_island
def test_an_agent_chooses_between_a_key_and_a_login_as_it_does_outside(agent, project, tmp_path, monkeypatch):
    with makers_of(agent, tmp_path, monkeypatch) as makers:
        makers.log_in(agent)
        monkeypatch.setenv(VARIABLES[agent][0], KEY)
        makers.after_a_turn = makers.provider.access.clear  # Codex then saves its login anew.
        makers.assert_worked(makers.work(agent))
        assert (KEY in str(makers.requests[-1].headers)) == (agent == "claude")
        assert immure("logout", agent).returncode == 0
        assert not makers.provider.refresh
        makers.requests.clear()
        makers.assert_worked(makers.work(agent))
        assert makers.keys == {KEY}


@on_an_island
def test_on_a_terminal_an_agent_starts_logged_in(agent, project, tmp_path, monkeypatch):
    with makers_of(agent, tmp_path, monkeypatch) as makers:
        makers.log_in(agent)
        makers.script(final="Finished-here")
        with Terminal(
            [*IMMURE, "agent", agent, "--", *INTERACTIVE[agent]], size=(40, 120), env={"TERM": "xterm"}
        ) as terminal:
            terminal.expect("Finished-here", patience=60)
            assert [
                each for each in record() if each.get("decision") == "deny" and each["rule"] != "network.quiet"
            ] == []


@on_an_island
def test_an_agents_own_login_is_refused_with_the_advice_to_use_immures(agent, project, tmp_path, monkeypatch):
    arguments = {"claude": ["auth", "login"], "codex": ["login", "--device-auth"]}[agent]

    def attempt():
        with Terminal([*IMMURE, "agent", agent, "--", *arguments], env={"TERM": "xterm"}) as terminal:
            if agent == "claude":
                terminal.expect("Paste code", patience=60)
                terminal.type("dummy-code#dummy-state\r")
            terminal.expect(f"fix: run `immure login {agent}` on the host", patience=60)
            terminal.wait()
        assert {each["rule"] for each in record() if each.get("decision") == "deny"} == {"secret.login"}

    with makers_of(agent, tmp_path, monkeypatch) as makers:
        monkeypatch.setenv(VARIABLES[agent][0], KEY)
        attempt()
        makers.log_in(agent)
        attempt()
    assert len(makers.provider.access) == 1


@on_an_island
def test_immure_logs_in_and_out_as_the_agent_itself_does(agent, project, tmp_path, monkeypatch):
    def attempt(program):
        """Return the login page's address, and what the provider got at the login and at the logout."""
        opened.unlink(missing_ok=True)
        makers.requests.clear()
        with subprocess.Popen(program("login"), stdin=subprocess.PIPE) as login:
            try:
                eventually(opened.exists, patience=60)
                page = opened.read_text().strip()
                with contextlib.suppress(OSError):  # The agent's last page is on its maker's site.
                    visit(makers.provider.approve(page))
                assert login.wait(60) == 0
            finally:
                login.kill()
        subprocess.run(program("logout"), check=True, timeout=60)
        posts = [each for each in makers.requests if each.method == "POST" and "/oauth/" in each.target]
        sent = [
            (each.headers["host"], each.target, each.headers["content-type"], fields_of(each).keys())
            for each in (posts[0], posts[-1])
        ]
        return page, sent

    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}.new && mv {opened}.new {opened}\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    with makers_of(agent, tmp_path, monkeypatch) as makers:
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", os.environ["SSL_CERT_FILE"])
        their_page, they_sent = attempt(lambda verb: [agent, *["auth"] * (agent == "claude"), verb])
        our_page, we_sent = attempt(lambda verb: [*IMMURE, verb, agent])
    assert (our_page.partition("?")[0], we_sent) == (their_page.partition("?")[0], they_sent)
    ours, theirs = query_of(our_page), query_of(their_page)
    assert ours.keys() == theirs.keys()
    assert set(ours["scope"].split()) < set(theirs["scope"].split())
    varying = {"scope", "state", "code_challenge", *["redirect_uri"] * (agent == "claude")}
    assert {name for name in ours if ours[name] != theirs[name]} <= varying


@on_an_island
def test_a_hijacked_agent_gets_no_key_no_token_and_nothing_else_of_the_accounts(agent, project, tmp_path, monkeypatch):
    variable, allowed, refused = {
        "claude": (
            "CLAUDE_CODE_OAUTH_TOKEN",
            "api.anthropic.com/api/oauth/usage",
            "-d x https://api.anthropic.com/api/oauth/claude_cli/create_api_key",
        ),
        "codex": ("CODEX_LOGIN", "chatgpt.com/backend-api/wham/usage", "https://chatgpt.com/backend-api/conversations"),
    }[agent]
    curl = f'curl -s -H "Authorization: Bearer ${variable}"'
    with makers_of(agent, tmp_path, monkeypatch) as makers:
        makers.log_in(agent)
        makers.requests.clear()
        with Sandbox(Policy.load(profiles=[agent])) as box:
            assert "rule: network.allow" in box.run(f"{curl} {refused}").text
            assert "rule: secret.login" in box.run(f"{curl} -d grant_type=x {client_of(agent).token_url}").text
            box.run(f"{curl} https://{allowed}")
        assert [(each.headers["host"] + each.target, makers.provider.admits(each)) for each in makers.requests] == [
            (allowed, True)
        ]
