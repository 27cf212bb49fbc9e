"""A root task's tokens at the gateways of its devices. No token or key goes inside the wall."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from immure.credentials import sources
from immure.errors import Denied, ImmureError, PolicyError
from immure.policy import Policy, schema
from immure.policy.devices import DeviceGrant
from immure.policy.tools import Tool
from immure.tools import sites
from immure.tools.guard import Offered
from immure.tools.sites import Outcome
from immure.web.calling import Rejected, Service, Unanswered

#: A person at the site may take long to answer, and the site says how long.
_LONGEST_WAIT = 86_400.0
_LOOK_AGAIN = 0.1


class Site:
    def __init__(
        self,
        policy: Policy,
        grants: list[DeviceGrant],
        task: str,
        note: Callable[..., None],
        is_running: Callable[[], bool],
    ) -> None:
        """Raises unless the site exposes all that the grants list."""
        url, key, ca = grants[0].site
        if url is None or key is None:
            raise PolicyError(f"{policy.source or 'policy'}: devices: `{grants[0].thing}` needs `gateway` and `key`")
        self._service, self._key = Service(url, ca, f"the gateway at {url}"), sources.read(key)
        tools = {name: _for_the_site(tool) for grant in grants for name, tool in grant.tools()}
        self._wish = sites.Wish(task, policy.agent, policy.purpose[:1000], tools)
        self._note, self._is_running = note, is_running
        self._is_over, self._renewing = threading.Event(), threading.Lock()
        try:
            self._token = self._ask_for_token()
        except ImmureError as error:
            raise PolicyError(f"the task has no token for its devices: {error.message}") from None
        self.offers = {name: offer for name, offer in self._token.offers.items() if name in tools}
        #: Its task refers to these weakly.
        self.offered = {name: _Ordering(self, name) for name, offer in self.offers.items()}
        self._keeper = threading.Thread(target=self._keep, name="immure-site", daemon=True)
        self._keeper.start()

    def _bearer(self) -> str:
        return self._key.reveal().decode("latin-1")

    def _ask_for_token(self) -> sites.Token:
        return self._service.call(sites.TOKEN, self._wish, sites.Token, bearer=self._bearer(), seconds=5)

    def _renew(self) -> None:
        with self._renewing:
            if not self._is_over.is_set():
                self._token = self._ask_for_token()

    def _keep(self) -> None:
        """Once this stops, the site takes the task to have vanished."""
        due = time.monotonic() + self._token.seconds / 3
        while not self._is_over.wait(_LOOK_AGAIN) and self._is_running():
            if time.monotonic() >= due:
                try:
                    self._renew()
                    due = time.monotonic() + self._token.seconds / 3
                except ImmureError:
                    due = time.monotonic() + min(self._token.seconds / 10, 1)
        with self._renewing, contextlib.suppress(ImmureError):
            self._is_over.set()
            self._service.call(sites.END, self._wish, sites.Nothing, bearer=self._bearer(), seconds=5)

    def call(self, name: str, arguments: dict[str, Any], gone: Callable[[], object]) -> Outcome:
        """Once the task's own gate has allowed it. The site drops what it has not yet sent when `gone` is true."""
        try:
            outcome = self._send(sites.Order(name, arguments), gone)
        except Rejected as error:
            rule = f"site.{error.said.rule or 'refused'}"
            self._note("device.end", name, outcome="refused", rule=rule, reason=error.said.message)
            raise Denied(f"the site refused: {error.said.message}", resource=name, rule=rule) from None
        except (TypeError, OverflowError, UnicodeError):
            raise Denied("its arguments are not plain data", resource=name, rule="tools.arguments") from None
        except Unanswered as error:
            outcome = Outcome("unknown" if error.may_have_arrived else "failed", detail=error.message)
        self._note("device.end", name, outcome=outcome.status, **({"command": outcome.id[:64]} if outcome.id else {}))
        return outcome

    def _send(self, order: sites.Order, gone: Callable[[], object]) -> Outcome:
        """It is sent again only where the site, after a restart, did not know the token, and so did nothing."""
        try:
            return self._service.call(
                sites.CALL, order, Outcome, bearer=self._token.token, seconds=_LONGEST_WAIT, gone=gone
            )
        except Rejected as error:
            if error.status != 401:
                raise
        try:
            self._renew()
        except Unanswered as error:
            return Outcome("failed", detail=error.message)
        return self._service.call(
            sites.CALL, order, Outcome, bearer=self._token.token, seconds=_LONGEST_WAIT, gone=gone
        )

    def emergency_stop(self, reason: str) -> None:
        self._service.call(sites.STOP, sites.Alarm(reason[:1000]), sites.Nothing, bearer=self._bearer(), seconds=10)

    def close(self) -> None:
        self._is_over.set()
        self._keeper.join()


class _Ordering(Offered):
    def __init__(self, site: Site, name: str) -> None:
        self._site, self._name = site, name
        super().__init__(self.for_caller(bool), ())

    def for_caller(self, gone: Callable[[], object]) -> Callable[..., Outcome]:
        def call(**arguments: Any) -> Outcome:
            return self._site.call(self._name, arguments, gone)

        call.__name__, call.__doc__ = self._name, self._site.offers[self._name].description
        return call


def _for_the_site(tool: Tool) -> dict[str, Any]:
    """The bounds that a site holds a token to. The rest is for the task's own gate alone."""
    plain = schema.to_plain(tool)
    kept = ("type", "min", "max", "choices", "max_length", "optional")
    args = {name: {key: check[key] for key in kept if key in check} for name, check in plain.get("args", {}).items()}
    return {"operation": tool.operation, "args": args, "budget": plain.get("budget", {})}


def by_site(policy: Policy) -> list[list[DeviceGrant]]:
    found: dict[object, list[DeviceGrant]] = {}
    for grant in policy.devices:
        found.setdefault(grant.site, []).append(grant)
    return list(found.values())
