import json
import os
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

import flask
import pytest
from authlib.integrations.flask_oauth2 import AuthorizationServer, ResourceProtector
from authlib.oauth2 import rfc6749, rfc6750, rfc7009
from support import immure
from support.servers import Authority, Http

CLIENT_SECRET = "dummy-client-secret-0123456789"


class Service(Http):
    """https://api.test, which admits the bearer of `value`."""

    value = "dummy-Token-0123456789-abcdefghij"

    def __init__(self, authority, answer=None):
        super().__init__(answer or self._check, tls=authority.context("api.test"))
        self._ca = authority.path

    def _check(self, request):
        return (200 if request.headers.get("authorization") == f"Bearer {self.value}" else 401), {}, b""

    def policy(self, source="env:API_TOKEN", **more):
        grant = self.grant("api.test", ca=self._ca, secret="API_TOKEN")
        return {"network": [grant], "secrets": {"API_TOKEN": {"from": source, **more}}}

    def curl(self, path="/"):
        """A shell command that prints the status of one request with the placeholder."""
        header = '"Authorization: Bearer $API_TOKEN"'
        return f"curl -s -o /dev/null -w '%{{http_code}}\\n' -H {header} {self.url('api.test', path)}"

    def status(self, box, path="/"):
        return int(box.run(self.curl(path)).text)


class _Client(rfc6749.ClientMixin):
    def __init__(self, issuer):
        self._issuer = issuer

    def get_client_id(self):
        return "robot"

    def check_client_secret(self, client_secret):
        return client_secret == CLIENT_SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return method == self._issuer.client_auth

    def check_grant_type(self, grant_type):
        return grant_type == "client_credentials"

    def get_allowed_scope(self, scope):
        return scope or ""


@dataclass
class _Token(rfc6749.TokenMixin):
    value: str
    scope: str
    seconds: int
    made: float = field(default_factory=time.time)
    revoked: bool = False

    def check_client(self, client):
        return True

    def get_scope(self):
        return self.scope

    def is_expired(self):
        return time.time() > self.made + self.seconds

    def is_revoked(self):
        return self.revoked


class Issuer:
    """An OAuth server and an API that takes its tokens, both Authlib's. While `is_down`, the former answers 503."""

    def __init__(self, authority):
        self.tokens, self.seconds, self.is_down, self.client_auth = {}, 3600, False, "client_secret_basic"
        self._ca, self._app = authority.path, flask.Flask(__name__)
        self._add_authorization_server()
        self._add_resources()
        self.login = Http(self._answer_login, tls=authority.context("127.0.0.1"))
        self.api = Service(authority, self._answer)

    def _add_authorization_server(self):
        tokens, methods = self.tokens, ["client_secret_basic", "client_secret_post"]

        class Grant(rfc6749.grants.ClientCredentialsGrant):
            TOKEN_ENDPOINT_AUTH_METHODS = methods

        class Revocation(rfc7009.RevocationEndpoint):
            CLIENT_AUTH_METHODS = methods

            def query_token(self, token_string, token_type_hint):
                return tokens.get(token_string)

            def revoke_token(self, token, request):
                token.revoked = True

        def save(token, _):
            tokens[token["access_token"]] = _Token(token["access_token"], token.get("scope", ""), token["expires_in"])

        self._app.config["OAUTH2_SCOPES_SUPPORTED"] = ["read", "write", "admin"]
        server = AuthorizationServer(self._app, lambda name: _Client(self) if name == "robot" else None, save)
        generator = rfc6750.BearerTokenGenerator(
            lambda **_: f"dummy{secrets.token_hex(16)}", expires_generator=lambda *_: self.seconds
        )
        server.register_token_generator("default", generator)
        server.register_grant(Grant)
        server.register_endpoint(Revocation)
        self._app.post("/token", endpoint="token")(lambda: server.create_token_response())
        self._app.post("/revoke", endpoint="revoke")(lambda: server.create_endpoint_response("revocation"))

    def _add_resources(self):
        tokens, protect = self.tokens, ResourceProtector()

        class Validator(rfc6750.BearerTokenValidator):
            def authenticate_token(self, token_string):
                return tokens.get(token_string)

        protect.register_token_validator(Validator())
        for path, scope in {"/": "read", "/write": "write", "/admin": "admin"}.items():
            self._app.get(path, endpoint=scope)(protect(scope)(lambda: "hello"))

    def _answer_login(self, request):
        return (503, {}, b"") if self.is_down else self._answer(request)

    def _answer(self, request):
        options = {"method": request.method, "headers": request.headers, "data": request.body}
        response = self._app.test_client().open(request.target, base_url="https://login.test", **options)
        return response.status_code, {"Content-Type": response.content_type}, response.data

    def policy(self, ttl=None, **changes):
        """A change to None leaves that key out."""
        client = {
            "token_url": self.login.url("127.0.0.1", "/token"),
            "revocation_url": self.login.url("127.0.0.1", "/revoke"),
            "client_id": "robot",
            "client_secret": "env:CLIENT_SECRET",
            "scopes": ["read"],
            "ca": self._ca,
        }
        source = {key: value for key, value in (client | changes).items() if value is not None}
        return self.api.policy(source, **({"ttl": ttl} if ttl else {}))

    def live(self):
        return [token for token in self.tokens.copy().values() if not token.revoked and not token.is_expired()]


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def service(authority, monkeypatch, home):
    monkeypatch.setenv("API_TOKEN", Service.value)
    with Service(authority) as server:
        yield server


@pytest.fixture
def issuer(authority, monkeypatch, home):
    monkeypatch.setenv("CLIENT_SECRET", CLIENT_SECRET)
    issuer = Issuer(authority)
    with issuer.login, issuer.api:
        yield issuer


@pytest.fixture
def state(home):
    return Path(os.environ["IMMURE_HOME"])


@pytest.fixture
def stored(state):
    """Gives every byte in the state folder's files."""
    return lambda: b"\n".join(path.read_bytes() for path in state.rglob("*") if path.is_file())


@pytest.fixture
def listed():
    """Gives the items of one kind that `immure secrets --json` prints."""

    def items(kind="lease"):
        done = immure("secrets", "--json")
        assert done.returncode == 0, done.stderr
        return [item for item in map(json.loads, done.stdout.splitlines()) if item["kind"] == kind]

    return items


@pytest.fixture
def script(tmp_path):
    """Writes an executable shell script."""

    def write(name, text):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)

    return write
