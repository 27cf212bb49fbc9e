"""Add a host or a published port to a running task, at its owner's request.

The new entries go into each of the task's *own* layers: its present policy, and any that it had before it narrowed.
They must lie within every other layer, which is an ancestor's policy or a ceiling.
"""

import contextlib
from collections.abc import Callable, Iterator

import msgspec

from immure.errors import ImmureError, PolicyError, SandboxGone
from immure.gate import Allow, Denial, Layer, Request, Verdict
from immure.network import flag_grants, publish, terms
from immure.network.decisions import narrowed
from immure.policy import NetworkGrant, Policy, compare, hosts
from immure.policy.sections.network import check_claims, deciding
from immure.record import widenings
from immure.runtime.features import late_network
from immure.runtime.features.attestation import attester_of
from immure.runtime.features.network import SharedNetwork
from immure.runtime.supervisor import Caller, Message
from immure.runtime.task import TaskRuntime

_ASKED = Allow("owner", "the task's owner asked for it, and it is within every policy above the task")
_RESTART = "start a new task with it"


def allow(task: TaskRuntime, caller: Caller, request: Message) -> Message:
    """Grant the request's `host`, as `--allow` would have. The reply lists the destinations that were `added`."""
    text = str(request["host"])
    wanted, _ = flag_grants.grant_of("allow", text)

    def additions(policy: Policy) -> Policy:
        tables = flag_grants.new_hosts(policy, [("allow", text)])
        return Policy.from_dict({"network": [*tables, *flag_grants.add_labels(policy, tables)]}, base="/")

    shared = task.feature(SharedNetwork)
    with shared.lock:
        widening = _Widening(task, f"allow {text.strip()}", additions)
        _refuse_regained_host(task, widening, wanted)
        if not (added := widening.added.network):
            _require_reachable(task, widening, wanted)
            return {"added": [], "advice": None}
        _refuse_way_round_rules(widening, added[0])
        widening.check()
        for network in shared.running:
            with contextlib.suppress(SandboxGone):
                late_network.require_free_ports(network, widening.policy)
        script = None
        with widening.applied(caller.using("allow"), wanted.host):
            for network in shared.running:
                with contextlib.suppress(SandboxGone):
                    script = late_network.reach_hosts(network, widening.policy) or script
    advice = (
        "a program that was already running may not trust the task's certificates until it is started anew; "
        f"in a running shell, first run `. {script}`"
    )
    return {"added": [hosts.with_port(wanted.host, port) for port in added[0].ports], "advice": script and advice}


def publish_port(task: TaskRuntime, caller: Caller, request: Message) -> Message:
    """Publish the request's `port`, as `--publish` would have. The reply has its `address` on the host."""
    text = str(request["port"])
    port, host_port = flag_grants.published_of("publish", text).ports
    reply = {"address": f"127.0.0.1:{host_port}", "port": port, "host_port": host_port}

    def additions(policy: Policy) -> Policy:
        return Policy.from_dict({"publish": flag_grants.new_ports(policy, "publish", [text])}, base="/")

    shared = task.feature(SharedNetwork)
    with shared.lock, contextlib.ExitStack() as stack:
        widening = _Widening(task, f"publish {text}", additions)
        publishing = [any(each.ports == (port, host_port) for each in own.policy.publish) for own in widening.own]
        if any(publishing) and not publishing[0]:
            raise widening.refusal("the task has given it up")
        if publishing[0]:
            widening.require_within_others(Policy.from_dict({"publish": [{"port": port, "host_port": host_port}]}))
            return reply | {"added": []}
        widening.check()
        networks = [network for network in shared.running if network.own.publishes(port)]
        if len(networks) > 1:
            raise widening.refusal(f"it has {len(networks)} sandboxes, and a port leads to one", "close the others")
        entry = widening.added.publish[0]
        try:
            listener = stack.enter_context(publish.listen(entry))
        except ImmureError as error:
            raise type(error)(error.message, fix=f"choose another: `immure publish TASK HOST_PORT:{port}`") from None
        with widening.applied(caller.using("publish"), hosts.LOCALHOST):
            pass  # The wall needs no change: init lends a socket for each connection.
        for network in networks:
            network.own.publish(listener.dup(), entry)
    return reply | {"added": [reply["address"]]}


class _Widening:
    """One request's changes to a task's own layers, which take effect only in `applied`."""

    def __init__(self, task: TaskRuntime, action: str, additions: Callable[[Policy], Policy]) -> None:
        """`action` is for messages. `additions` returns a policy with only the entries that another policy lacks."""
        task.require_running()
        self._task, self._action, self._revision = task, action, task.scope.revision
        self._shared = task.feature(SharedNetwork)
        inherited = task.parent.scope.layers if task.parent and task.root is not task else ()
        layers = task.scope.layers
        #: The task's own layers, from the newest.
        self.own = [layer for layer in layers if not layer.is_ceiling and layer not in inherited]
        self._others = [layer for layer in layers if layer not in self.own]
        self._additions = {layer: additions(layer.policy) for layer in self.own}
        self.added = self._additions[self.own[0]]
        self._policies: dict[Layer, Policy] = {}

    @property
    def policy(self) -> Policy:
        """The task's policy to be. `check` makes it."""
        return self._policies[self.own[0]]

    def refusal(self, reason: str, fix: str | None = None) -> PolicyError:
        return PolicyError(f"cannot {self._action} in task {self._task.record.task}: {reason}", fix=fix)

    def check(self) -> None:
        """Raise unless the task may be widened, and the result is a valid policy within all the others."""
        # A child's evidence is about its root's policy, which it stays within.
        if self._task.root is self._task and attester_of(self._task):
            raise self.refusal("it is attested, and its evidence vouches for the policy that it started with", _RESTART)
        self.require_within_others(self.added)
        for layer, more in self._additions.items():
            network, published = layer.policy.network + more.network, layer.policy.publish + more.publish
            try:
                check_claims(network, published)
            except ValueError as error:
                raise self.refusal(str(error)) from None
            for grant in self.added.network:
                if not all(deciding(network, grant.host, port) for port in grant.ports):
                    raise self.refusal(f"an earlier policy of its own has rules for {grant.host}", "name a port")
            self._policies[layer] = msgspec.structs.replace(layer.policy, network=network, publish=published)

    def require_within_others(self, entries: Policy) -> None:
        for layer in self._others:
            name = f"the ceiling {layer.policy.source or 'of its key'}" if layer.is_ceiling else "a task above it"
            outer = Policy(network=layer.policy.network, secrets=layer.policy.secrets, publish=layer.policy.publish)
            try:
                compare.require_within(entries, outer, name, is_ceiling=layer.is_ceiling)
            except PolicyError as error:
                fix = "ask whoever keeps the ceiling" if layer.is_ceiling else "widen the tasks above it first"
                raise self.refusal(error.message.split(": ", 2)[-1], fix) from None

    @contextlib.contextmanager
    def applied(self, by: str, resource: str) -> Iterator[None]:
        """Have the gate decide and record the widening, which takes effect if the block then succeeds."""
        task = self._task
        tables = {key: value for key, value in self.added.to_dict().items() if key in ("network", "publish")}

        def verdict() -> Verdict:
            return _ASKED if task.scope.revision == self._revision else narrowed(resource)

        task.gate.require(Request(widenings.WIDEN, str(resource), {"by": by, **tables}, arguments=tables), verdict)
        try:
            yield
            task.require_running()
        except BaseException as error:
            task.note(widenings.FAILED, str(resource), reason=getattr(error, "message", type(error).__name__))
            raise
        with task.scope.tree.lock:
            for layer, policy in self._policies.items():
                layer.policy = policy  # In place, so that its budgets keep what has been spent.
        self._shared.note_widening()


def _refuse_regained_host(task: TaskRuntime, widening: _Widening, wanted: NetworkGrant) -> None:
    """Raise if the grant has anything that the task gave up, by name or by narrowing to another policy."""
    present, *earlier = (layer.policy.network for layer in widening.own)
    lost = [str(wanted.host)] if terms.is_dropped(task.scope, wanted.host) else []
    for grant in (grant for grants in earlier for grant in grants):
        if host := _common_host(grant, wanted):
            ports = [port for port in wanted.ports if port in grant.ports and not deciding(present, host, port)]
            lost += [hosts.with_port(host, port) for port in ports]
    if lost:
        raise widening.refusal(f"it has given up {lost[0]}, or a task above it has", _RESTART)


def _require_reachable(task: TaskRuntime, widening: _Widening, wanted: NetworkGrant) -> None:
    """Raise if the task's own policy has the grant already, and another policy no longer does."""
    for port in (port for port in wanted.ports if deciding(task.policy.network, wanted.host, port)):
        if isinstance(terms.for_destination(task.scope, wanted.host, port), Denial):
            raise widening.refusal(f"a policy above it does not allow {hosts.with_port(wanted.host, port)}")


def _refuse_way_round_rules(widening: _Widening, new: NetworkGrant) -> None:
    """Raise if a new entry would reach a host that has request rules, without them.

    On loopback each port is a service of its own. Anywhere else, another port may be the same server.
    """
    for policy in (layer.policy for layer in widening.own):
        for grant in (grant for grant in policy.network if grant.has_rules):
            if not (host := _common_host(grant, new)):
                continue
            is_local = hosts.is_local(host)
            for port in new.ports:
                if port in grant.ports if is_local else not deciding(policy.network, host, port):
                    reason = f"{grant.host} has request rules, which {hosts.with_port(host, port)} would be a way round"
                    fix = f"allow only other hosts, or start a new task with this in the entry for {grant.host}"
                    raise widening.refusal(reason, fix)


def _common_host(grant: NetworkGrant, wanted: NetworkGrant) -> str | None:
    """Return the narrower of two grants' hosts, if one covers the other. All names for loopback count as one host."""
    if grant.host.covers(wanted.host):
        return wanted.host
    if wanted.host.covers(grant.host) or (hosts.is_local(grant.host) and hosts.is_local(wanted.host)):
        return grant.host
    return None
