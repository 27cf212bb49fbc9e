"""Decide a visit to a preview: a sandbox's port that is reached through the server. There is no socket I/O here."""

from collections.abc import Callable
from typing import NamedTuple

from immure.gate import Allow, Ask, Denial, Gate, Layer, Verdict, flow, strictest
from immure.network import budgets
from immure.network.decisions import NetworkGate
from immure.network.transport.connections import Connection
from immure.policy import hosts
from immure.policy.sections.previews import Previews
from immure.policy.values import Label
from immure.steps import Steps

_ALLOWED = Allow("previews", "the port may be previewed")


class _Term(NamedTuple):
    """What one policy over the task says about previews."""

    layer: Layer
    grant: Previews

    @property
    def entry(self) -> str:
        return self.layer.describe("[previews]")


class Visit:
    """One request to a preview, or one WebSocket. Its connection is cut if the task may no longer answer it."""

    def __init__(self, gate: Gate, network: NetworkGate, port: int, connection: Connection) -> None:
        self._gate, self._network, self._port, self._connection = gate, network, port, connection
        self._resource = f"localhost:{port}"
        self._gives = frozenset(label for term in self._terms() for label in term.grant.labels)
        self._has_upload_budget = any(term.grant.budget.upload is not None for term in self._terms())

    def _terms(self) -> list[_Term]:
        return [_Term(layer, layer.policy.previews or Previews()) for layer in reversed(self._gate.scope.layers)]

    def admit(self, gone: Callable[[], bool]) -> Steps[None]:
        """Ask the gate, and wait if a person must answer, until the visitor is `gone`. Raises `Denied`."""
        facts = [{"host": hosts.LOCALHOST, "port": self._port}]
        request = self._network.request("network.accept", self._resource, "localhost", lambda: facts)
        verdict = yield from self._gate.deciding(request, self._verdict, self._begin, gone)
        if isinstance(verdict, Denial):
            raise verdict.exception()
        self._network.label(self._gives, self._resource)

    def _verdict(self) -> Verdict:
        return self._unlisted() or strictest(_ALLOWED, self._leaks())

    def _unlisted(self) -> Denial | None:
        for term in self._terms():
            if not term.grant.has(self._port):
                reason = f"port {self._port} may not be previewed"
                return Denial(self._resource, "previews.unlisted", reason, f"add it to `ports` in {term.entry}")
        # Inside, a port that is granted on localhost leads back out, to the host's service and with the task's secrets.
        grants = (grant for policy in self._gate.scope.policies for grant in policy.network)
        if any(hosts.is_local(grant.host) and self._port in grant.ports for grant in grants):
            return Denial(self._resource, "previews.unlisted", f"port {self._port} is the host's, not the sandbox's")
        return None

    def _leaks(self) -> list[Ask | None]:
        labels, found = self._network.labels | self._gives, []
        above: set[Label] = set()
        for term in self._terms():
            above.update(term.grant.labels)
            found.append(flow.leak(labels, term.grant.accepts, above, term.entry))
        return found

    def _begin(self, commit: bool) -> Denial | None:
        denial = budgets.charge(self._terms(), self._resource, commit, requests=1)
        if commit and not denial:
            self._network.watch(
                self._connection, self._resource, self._gives, lambda: not self._unlisted(), lambda: any(self._leaks())
            )
        return denial

    def send_out(self, count: int) -> None:
        """Charge bytes that the sandbox has sent, before the visitor gets them. Raises `Denied` or OSError."""
        if self._connection.is_cut:
            raise ConnectionAbortedError("the connection was cut")
        if self._has_upload_budget:
            with self._gate.tree.lock:
                denial = budgets.charge(self._terms(), self._resource, True, upload=count)
            if denial:
                raise self._network.refusal("network.upload", denial.resource, denial.rule, denial.reason, denial.fix)
