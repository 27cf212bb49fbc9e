"""One task's network, and each of its sandboxes' share of it."""

import functools
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from immure import steps
from immure.egress import limits
from immure.egress.circuits import Circuit, Circuits, reset_on_close
from immure.egress.judge import Judge
from immure.egress.resolver import Resolver, StandIns
from immure.gate import Gate
from immure.inside.network import RESOLVER
from immure.policy import hosts
from immure.policy.network import WEB_PORTS, Published, addresses_inside
from immure.walls.container import leave_room_above
from immure.walls.plan import Doors, Furnishing

if TYPE_CHECKING:
    from immure.credentials.lease import Lease
    from immure.egress.outward import ListKeys, Outward

_Serve = Callable[[Circuit, socket.socket], None]

_RESOLV_CONF = f"nameserver {RESOLVER}\n"
#: How long what a sandbox sent just before its end may take to arrive.
_LAST_BYTES = 0.25


class TaskNetwork:
    """What a task's sandboxes share, for as long as it is not narrowed."""

    def __init__(self, gate: Gate, task: str, leases: Mapping[str, "Lease"], list_keys: "ListKeys") -> None:
        """`leases` are all those of the root task, since any of them could be echoed."""
        self.policy, self.gate, self.leases = gate.scope.policy, gate, leases
        kept = self.policy.secrets.keys() - gate.scope.dropped.secrets
        self._lent = {name: lease for name, lease in leases.items() if name in kept}
        self.outward: Outward | None = None
        if self.policy.network or self.policy.asks_about_hosts:
            from immure.egress import outward

            self.outward = outward.Outward(gate.scope, task, list_keys)

    @functools.cached_property
    def furnishing(self) -> Furnishing:
        files, variables = self.outward.furnishings() if self.outward else ({}, {})
        replaced = {}
        if files:
            from immure.egress import trust

            replaced = {path: trust.BUNDLE for path in [trust.system_bundle()] if path}
        variables |= {name: text for lease in self._lent.values() for name, text in lease.variables().items()}
        return Furnishing(self._doors(), {"/etc/resolv.conf": _RESOLV_CONF, **files}, replaced, variables)

    def git_settings(self, remotes: Sequence[str]) -> Iterable[tuple[str, str, str, str]]:
        if not self._lent:
            return ()
        from immure.egress import gitsettings

        return gitsettings.settings(self.policy.network, self._lent, remotes)

    def _doors(self) -> Doors:
        grants = self.policy.network
        remote = [grant for grant in grants if not hosts.is_loopback(grant.host)]
        routes = {
            (str(grant.host), 128 if ":" in grant.host else 32) for grant in remote if hosts.as_address(grant.host)
        }
        routes |= {("0.0.0.0", 0) for grant in remote if grant.host == "*"}
        local = {(str(each), port) for grant in grants for each in addresses_inside(grant.host) for port in grant.ports}
        ports = {port for grant in remote for port in grant.ports}
        if self.policy.asks_about_hosts:
            routes.add(("0.0.0.0", 0))
            ports.update(WEB_PORTS)
        return Doors(tuple(sorted(routes)), tuple(sorted(ports)), tuple(sorted(local)))


class SandboxNetwork:
    def __init__(self, task: TaskNetwork, number: int, *, publishes: bool = True) -> None:
        """It takes the published ports at once, so that a clash stops the start."""
        self._task = task
        self.judge = Judge(task.gate, number, task.leases)
        self._stand_ins = StandIns()
        self._circuits = Circuits()
        self._bell = steps.Bell()
        self._is_over = False
        self._published: dict[socket.socket, Published] = {}
        try:
            for each in task.policy.publish if publishes else ():
                from immure.egress import publish

                self._published[publish.listen(each)] = each
        except BaseException:
            self.close()
            raise

    def start(self, handles: dict[str, int], lend: Callable[[bool, int], socket.socket]) -> None:
        """It takes its sockets out of `handles`."""
        if "passes-dns" in handles:
            from immure.egress.passes import Passes

            datagrams, stream = None, _adopt(handles.pop("passes-dns"), Passes)
            steps.in_background(self._accept(_adopt(handles.pop("passes-door"), Passes), self._go_out))
        else:
            datagrams, stream = _adopt(handles.pop("dns")), _adopt(handles.pop("dns-stream"))
        # Where it has no /etc/hosts of its own.
        resolver = Resolver(
            self.judge, self._stand_ins, () if datagrams else (hosts.LOCALHOST, socket.gethostname().lower())
        )
        steps.in_background(resolver.serve(datagrams, stream, self._bell, lambda: self._is_over))
        for name in [name for name in handles if name.startswith("door-")]:
            steps.in_background(self._accept(_adopt(handles.pop(name)), self._go_out))
        for listener, published in self._published.items():
            from immure.egress import publish

            # Its own copy, so that `close` can free the port at once.
            serve = functools.partial(publish.serve, self.judge, published, lend)
            steps.in_background(self._accept(listener.dup(), serve))

    def _accept(self, listener: socket.socket, serve: _Serve) -> steps.Steps[None]:
        def take(line: socket.socket) -> None:
            leave_room_above(line.fileno())
            line.setblocking(True)
            if not self._circuits.start(line, serve):
                self._turn_away(line)

        return steps.accepting(listener, self._bell, lambda: self._is_over, take)

    def _turn_away(self, line: socket.socket) -> None:
        with line:
            reset_on_close(line)
            if not self._is_over:
                reason = f"a sandbox has at most {limits.CONNECTIONS} connections open, and fewer on a crowded host"
                self.judge.over_limit("network.connect", "another connection", reason)

    def _go_out(self, circuit: Circuit, client: socket.socket) -> None:
        address, port = getattr(client, "dialled", None) or client.getsockname()[:2]
        host = self._stand_ins.name_at(hosts.normalise(address))
        if host is None or self._task.outward is None:
            raise self.judge.refusal(
                "network.connect", f"{address}:{port}", "network.unlisted", "no name has this address"
            )
        self._task.outward.serve(self.judge, host, port, circuit, client)

    def cut(self) -> None:
        """It does not wait, and `close` must still follow."""
        self._circuits.cut()

    def close(self, *, gently: bool = False) -> None:
        self._is_over = True
        for listener in self._published:
            with listener:
                listener.shutdown(socket.SHUT_RDWR)
        self._published = {}
        self._bell.ring()
        self._circuits.close(_LAST_BYTES if gently else 0)
        self.judge.turns.end()


def _adopt(descriptor: int, kind: type[socket.socket] = socket.socket) -> socket.socket:
    adopted = kind(fileno=descriptor)
    adopted.setblocking(False)
    return adopted
