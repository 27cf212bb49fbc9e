"""The tasks that hold tokens."""

import hashlib
import os
import threading
import time

from immure.api.lifetime import Lifetime
from immure.credentials import sources
from immure.devices.plan import Plan
from immure.errors import PolicyError
from immure.gate import Allow, Denial, Gate, Request, Scope
from immure.policy import Policy
from immure.policy.servers import JOINT
from immure.policy.tools import Tool
from immure.tools import sites
from immure.web.small import Refusal

#: At once, for each client.
MOST_SESSIONS = 256
SHORTEST_KEY = 16


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("latin-1", "replace")).digest()


class Session:
    def __init__(self, client: str, wish: sites.Wish, policy: Policy, site: Lifetime) -> None:
        """Its gate has two layers: what the task asked for, and the site's."""
        self.client, self.purpose, self.name = client, wish.purpose, f"{client}/{wish.task}"
        self.named = {"client": client, "for": wish.task}
        self.gate = Gate(site.record, deadline=site.deadline, scope=Scope(policy, parent=site.scope))
        self.gate.is_halted = lambda: site.stopped
        #: The digests of its two latest tokens, each with its end.
        self.tokens: dict[bytes, float] = {}

    @property
    def is_live(self) -> bool:
        return any(time.monotonic() < until for until in list(self.tokens.values()))


class Sessions:
    def __init__(self, plan: Plan, task: Lifetime) -> None:
        self._plan, self._task, self._lock = plan, task, threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._clients: dict[bytes, str] = {}
        for name, client in plan.site.clients.items():
            key = sources.read(client.key).reveal().decode("latin-1")
            if len(key) < SHORTEST_KEY or self._clients.setdefault(_digest(key), str(name)) != name:
                raise PolicyError(
                    f"clients.{name}.key: a key is one client's, and has at least {SHORTEST_KEY} characters"
                )

    def client(self, bearer: str, address: str) -> str:
        if (name := self._clients.get(_digest(bearer))) is None:
            denial = Denial("(unknown)", "key", "the key is not one of this site's")
            self._task.gate.decide(
                Request("device.token", "(unknown)", {"address": address}, "(unknown)"), lambda: denial
            )
            raise Refusal(403, denial.reason)
        return name

    def holding(self, bearer: str) -> Session:
        digest = _digest(bearer)
        with self._lock:
            for session in self._sessions.values():
                if time.monotonic() < session.tokens.get(digest, 0):
                    return session
        raise Refusal(401, "the token is unknown or has expired")

    def grant(self, client: str, wish: sites.Wish) -> sites.Token:
        """A task that asks again keeps the bounds that it first asked for, and what it has spent of them."""
        token, seconds = os.urandom(24).hex(), float(self._plan.site.token_ttl)
        with self._lock:
            if (session := self._sessions.get(f"{client}/{wish.task}")) is None:
                session = self._admitted(client, wish)
                self._sessions[session.name] = session
            session.tokens = dict(list(session.tokens.items())[-1:]) | {_digest(token): time.monotonic() + seconds}
        return sites.Token(token, seconds, {name: self._plan.offer(name) for name in session.gate.scope.policy.tools})

    def _admitted(self, client: str, wish: sites.Wish) -> Session:
        details = {"for": wish.task, "tools": sorted(wish.tools)[:100]}
        try:
            policy, problem = self._policy(client, wish), None
        except PolicyError as error:
            policy, problem = Policy(), error.message
        denial = Denial(client, "unexposed", problem) if problem else None
        request = Request("device.token", client, details, coarse=client if denial else None)
        self._task.gate.require(request, lambda: denial or Allow("clients", "the site has this client"))
        return Session(client, wish, policy, self._task)

    def _policy(self, client: str, wish: sites.Wish) -> Policy:
        things, exposed = self._plan.site.clients[client].things, self._task.policy.tools
        if sum(each.client == client for each in self._sessions.values()) >= MOST_SESSIONS:
            raise PolicyError(f"a client may have {MOST_SESSIONS} tasks at once")
        for name in wish.tools:
            if name not in exposed or (things is not None and name.partition(JOINT)[0] not in things):
                raise PolicyError(f"the site does not expose {name} to this client")
        policy = Policy.from_dict({"agent": f"{client}/{wish.agent}"[:200], "tools": wish.tools}, base="/")
        for name, tool in policy.tools.items():
            is_plain = not any(
                each.pattern or each.beneath or each.trusted or each.hashed for each in tool.args.values()
            )
            if not is_plain or tool != Tool(exposed[name].operation, tool.args, tool.budget):
                raise PolicyError(f"for {name}, a token can have only ranges, choices and budgets")
        return policy

    def end(self, name: str, why: str) -> None:
        with self._lock:
            if session := self._sessions.pop(name, None):
                session.tokens = {}
        if session:
            self._task.note("device.release", session.client, **{"for": session.named["for"], "why": why})

    def sweep(self) -> None:
        with self._lock:
            lapsed = [name for name, session in self._sessions.items() if not session.is_live]
        for name in lapsed:
            self.end(name, "its token expired")

    def has(self, name: str) -> bool:
        return name in self._sessions

    def end_all(self, why: str) -> None:
        for name in list(self._sessions):
            self.end(name, why)
