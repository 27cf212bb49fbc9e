"""Authenticate the clients of a device gateway, and keep a session with short-lived tokens for each of their tasks."""

import hashlib
import os
import threading
import time

from immure.credentials import sources
from immure.errors import PolicyError
from immure.gate import Allow, Denial, Gate, Request, Scope
from immure.policy import Policy
from immure.policy.sections.servers import SEPARATOR
from immure.policy.sections.tools import Tool
from immure.runtime.task import TaskRuntime
from immure.services.devices.plan import SitePlan
from immure.services.web import Refusal
from immure.tools.device_protocol import Token, TokenRequest

#: The most sessions that one client may have at once.
MAX_SESSIONS = 256
MIN_KEY_LENGTH = 16


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("latin-1", "replace")).digest()


class Session:
    """One client task's access to a site. Its gate applies the bounds that the task asked for, and the site's."""

    def __init__(self, client: str, token_request: TokenRequest, policy: Policy, site: TaskRuntime) -> None:
        self.client, self.purpose, self.name = client, token_request.purpose, f"{client}/{token_request.task}"
        #: The fields that name this session in the record.
        self.identity = {"client": client, "for": token_request.task}
        self.gate = Gate(site.record, deadline=site.deadline, scope=Scope(policy, parent=site.scope))
        self.gate.is_halted = lambda: site.stopped
        #: The digests of the session's two latest tokens, each with its expiry.
        self.tokens: dict[bytes, float] = {}

    @property
    def is_live(self) -> bool:
        return any(time.monotonic() < until for until in list(self.tokens.values()))


class Sessions:
    """A site's open sessions, and the keys of the clients that may open one."""

    def __init__(self, plan: SitePlan, task: TaskRuntime) -> None:
        self._plan = plan
        self._task = task
        self._lock = threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._clients: dict[bytes, str] = {}
        for name, client in plan.site.clients.items():
            key = sources.read(client.key).reveal().decode("latin-1")
            if len(key) < MIN_KEY_LENGTH or self._clients.setdefault(_digest(key), str(name)) != name:
                raise PolicyError(
                    f"clients.{name}.key: a key is one client's, and has at least {MIN_KEY_LENGTH} characters"
                )

    def client(self, bearer: str, address: str) -> str:
        """Return the name of the client whose key this is. An unknown key is recorded and refused."""
        if (name := self._clients.get(_digest(bearer))) is None:
            denial = Denial("(unknown)", "key", "the key is not one of this site's")
            request = Request("device.token", "(unknown)", {"address": address}, "(unknown)")
            self._task.gate.decide(request, lambda: denial)
            raise Refusal(403, denial.reason)
        return name

    def by_token(self, bearer: str) -> Session:
        digest = _digest(bearer)
        with self._lock:
            for session in self._sessions.values():
                if time.monotonic() < session.tokens.get(digest, 0):
                    return session
        raise Refusal(401, "the token is unknown or has expired")

    def grant(self, client: str, token_request: TokenRequest) -> Token:
        """Issue a token. A task that asks again keeps the bounds that it first asked for, and what it has spent."""
        token = os.urandom(24).hex()
        seconds = float(self._plan.site.token_ttl)
        with self._lock:
            if (session := self._sessions.get(f"{client}/{token_request.task}")) is None:
                session = self._admit(client, token_request)
                self._sessions[session.name] = session
            session.tokens = dict(list(session.tokens.items())[-1:]) | {_digest(token): time.monotonic() + seconds}
        offers = {name: self._plan.offer(name) for name in session.gate.scope.policy.tools}
        return Token(token, seconds, offers)

    def _admit(self, client: str, token_request: TokenRequest) -> Session:
        details = {"for": token_request.task, "tools": sorted(token_request.tools)[:100]}
        try:
            policy = self._policy(client, token_request)
            problem = None
        except PolicyError as error:
            policy = Policy()
            problem = error.message
        denial = Denial(client, "unexposed", problem) if problem else None
        request = Request("device.token", client, details, coarse=client if denial else None)
        self._task.gate.require(request, lambda: denial or Allow("clients", "the site has this client"))
        return Session(client, token_request, policy, self._task)

    def _policy(self, client: str, token_request: TokenRequest) -> Policy:
        """Build the policy that a client asks for. Raises `PolicyError` if the site does not offer that much."""
        devices = self._plan.site.clients[client].things
        exposed = self._task.policy.tools
        if sum(each.client == client for each in self._sessions.values()) >= MAX_SESSIONS:
            raise PolicyError(f"a client may have {MAX_SESSIONS} tasks at once")
        for name in token_request.tools:
            if name not in exposed or (devices is not None and name.partition(SEPARATOR)[0] not in devices):
                raise PolicyError(f"the site does not expose {name} to this client")
        agent = f"{client}/{token_request.agent}"[:200]
        policy = Policy.from_dict({"agent": agent, "tools": token_request.tools}, base="/")
        for name, tool in policy.tools.items():
            is_simple = not any(
                each.pattern or each.beneath or each.trusted or each.hashed for each in tool.args.values()
            )
            if not is_simple or tool != Tool(exposed[name].operation, tool.args, tool.budget):
                raise PolicyError(f"for {name}, a token can have only ranges, choices and budgets")
        return policy

    def end(self, name: str, why: str) -> None:
        with self._lock:
            if session := self._sessions.pop(name, None):
                session.tokens = {}
        if session:
            self._task.note("device.release", session.client, **{"for": session.identity["for"], "why": why})

    def end_expired(self) -> None:
        with self._lock:
            expired = [name for name, session in self._sessions.items() if not session.is_live]
        for name in expired:
            self.end(name, "its token expired")

    def has(self, name: str) -> bool:
        return name in self._sessions

    def end_all(self, why: str) -> None:
        for name in list(self._sessions):
            self.end(name, why)
