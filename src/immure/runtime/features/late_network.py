"""Bring a running sandbox's wall up to a policy that has gained hosts or ports.

Nothing here grants anything. A connection that the wall steers to the supervisor is still decided by the gate.
"""

import os
import shlex
from typing import Protocol

import msgspec

from immure import system_trust
from immure.network import publish
from immure.network.task_network import SandboxNetwork, TaskNetwork
from immure.network.terms import opens_tls
from immure.network.tls import browsers, trust
from immure.policy import Policy
from immure.runtime.sandbox import SandboxRuntime
from immure.walls import planning
from immure.walls.plan import Listeners, NetworkChange
from immure.walls.rootfs.view import OWN_FOLDER

#: The script with which a shell that is already running sets the variables that later commands start with.
_SCRIPT = "variables.sh"


class RunningNetwork(Protocol):
    """What this module uses of a sandbox's `Network` feature."""

    sandbox: SandboxRuntime
    shared: TaskNetwork
    own: SandboxNetwork
    files: dict[str, str]
    kept_home: str | None


def require_free_ports(network: RunningNetwork, policy: Policy) -> None:
    """Raise if a program inside listens on a loopback port that the policy would lead to the host's."""
    if local := network.own.listeners(policy).local:
        network.sandbox.wall.reconfigure(NetworkChange(Listeners(local=local), is_trial=True))


def reach_hosts(network: RunningNetwork, policy: Policy) -> str | None:
    """Steer a sandbox's connections to the policy's hosts, and have it trust whatever they need.

    Returns the path of a script inside, if there are new variables, which running programs lack.
    """
    if not network.own.has_way_out:
        return None
    sandbox = network.sandbox
    is_opened = any(grant.opens_tls(port) for grant in policy.network for port in grant.ports)
    outbound = network.shared.open_outbound(opens_tls=is_opened or opens_tls(sandbox.task.scope.layers))
    files, variables = outbound.trust_configuration()
    change = NetworkChange(network.own.listeners(policy))
    if files and files[trust.BUNDLE] != network.files.get(trust.BUNDLE):
        change = _with_trust(change, network, files, {} if trust.BUNDLE in network.files else variables)
    network.own.take_listeners(sandbox.wall.reconfigure(change))
    network.files = network.files | files
    for _, port in change.listeners.local:
        sandbox.host_services.note(port, is_own=True)
    if not change.variables:
        return None
    with sandbox.init.handle("scratch") as private:
        database = f"{sandbox.wall.late_folder}/{trust.NSS_FOLDER}"
        browsers.register(network.kept_home or f"/proc/self/fd/{private}/home", database)
    return f"{sandbox.wall.late_folder}/{_SCRIPT}"


def _with_trust(
    change: NetworkChange, network: RunningNetwork, files: dict[str, str], variables: dict[str, str]
) -> NetworkChange:
    """Add the files and variables that a sandbox would have started with, moved to its wall's folder for late files."""
    sandbox = network.sandbox
    names = {path: os.path.relpath(path, OWN_FOLDER) for path in files if path.startswith(f"{OWN_FOLDER}/")}
    contents = {name: files[path] for path, name in names.items()}
    replaced = dict.fromkeys(system_trust.BUNDLES, names[trust.BUNDLE]) | names
    if variables:
        moved = {name: value.replace(OWN_FOLDER, sandbox.wall.late_folder) for name, value in variables.items()}
        whole = trust.with_certifi_hook(planning.with_network(sandbox.plan.environment, moved))
        variables = {name: value for name, value in whole.items() if sandbox.plan.environment.get(name) != value}
        contents[_SCRIPT] = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return msgspec.structs.replace(change, files=contents, replaced=replaced, variables=variables)


def catch_up(network: RunningNetwork) -> None:
    """Give a sandbox that has just started what its task gained while it was starting."""
    policy = network.sandbox.task.policy
    if policy.network:
        reach_hosts(network, policy)
    for entry in policy.publish:
        if network.own.publishes(entry.port) and entry not in network.own.published:
            network.own.publish(publish.listen(entry), entry)
