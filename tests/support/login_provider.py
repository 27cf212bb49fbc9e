"""An OAuth provider for logins: codes with PKCE, and refresh tokens that work once."""

import base64
import hashlib
import json
import secrets
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request

EMAIL = "someone@example.com"


def _encoded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _json(status, data):
    return status, {"Content-Type": "application/json"}, json.dumps(data).encode()


def query_of(url):
    return dict(urllib.parse.parse_qsl(url.partition("?")[2]))


def fields_of(request):
    is_json = request.headers["content-type"].startswith("application/json")
    return json.loads(request.body) if is_json else dict(urllib.parse.parse_qsl(request.body.decode()))


class Provider:
    """Give `answer` to an `Http` server. A refresh ends the old access token, and a second use ends the whole login."""

    def __init__(self, claims=None):
        self.seconds, self.is_down, self.refreshes = 3600, False, 0
        #: Every token so far, and the access and refresh tokens that still work.
        self.issued, self.access, self.refresh = [], {}, set()
        #: Called in the middle of a refresh, before the refresh token is spent.
        self.on_refresh = lambda: None
        self._claims, self._codes, self._lock = {"email": EMAIL, **(claims or {})}, {}, threading.Lock()

    def approve(self, login_page):
        """Do as a person does at the login page. Returns the address to which their browser is sent."""
        asked, code = query_of(login_page), secrets.token_hex(8)
        assert (asked["response_type"], asked["code_challenge_method"]) == ("code", "S256")
        self._scope = asked.get("scope", "")
        self._codes[code] = asked["client_id"], asked["redirect_uri"], asked["code_challenge"]
        return f"{asked['redirect_uri']}?code={code}&state={asked['state']}"

    def admits(self, request):
        return time.time() < self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "), 0)

    def revoke_all(self):
        self.access.clear()
        self.refresh.clear()

    def answer(self, request):
        if self.is_down:
            return 503, {}, b""
        fields = fields_of(request)
        if fields.get("grant_type") == "refresh_token":
            self.on_refresh()
        with self._lock:
            if request.target.endswith("/revoke"):
                if fields["token"] in self.refresh:
                    self.revoke_all()
                return _json(200, {})
            return self._issue() if self._accepts(fields) else _json(400, {"error": "invalid_grant", "sent": fields})

    def _accepts(self, fields):
        if fields["grant_type"] == "authorization_code":
            challenge = _encoded(hashlib.sha256(fields["code_verifier"].encode()).digest())
            return self._codes.pop(fields["code"], None) == (fields["client_id"], fields["redirect_uri"], challenge)
        if fields["grant_type"] != "refresh_token":
            return False
        self.refreshes += 1
        is_good = fields["refresh_token"] in self.refresh
        self.revoke_all()
        return is_good

    def _issue(self):
        access, refresh = (f"dummy-{kind}-{secrets.token_hex(24)}" for kind in ("access", "refresh"))
        identity = f"e30.{_encoded(json.dumps(self._claims).encode())}.{secrets.token_hex(16)}"
        self.issued += [access, refresh, identity]
        self.access[access] = time.time() + self.seconds
        self.refresh.add(refresh)
        tokens = {"access_token": access, "refresh_token": refresh, "id_token": identity, "scope": self._scope}
        return _json(200, {**tokens, "expires_in": self.seconds, "account": {"email_address": EMAIL, "copy": refresh}})


class LoggingIn(subprocess.Popen):
    """`immure login`, once it has printed `login_page`."""

    def __init__(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__([sys.executable, "-m", "immure", "login", *map(str, arguments)], text=True, **pipes)
        self.login_page = next((line.strip() for line in self.stdout if line.strip()), None)
        assert self.login_page, self.stderr.read()

    def finish(self, pasted=""):
        """Paste some text, and return the exit status and the messages."""
        try:
            said = self.communicate(pasted, timeout=60)[1]
        finally:
            self.kill()
        return self.returncode, said


def visit(url):
    with urllib.request.urlopen(url, timeout=30) as page:
        return page.read().decode()
