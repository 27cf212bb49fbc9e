"""What a reviewer should look at first, and what would wait for a person."""

import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from immure.radius.files import within
from immure.radius.model import Flag, Radius

#: Folders of the system from which the host runs programs or takes its configuration.
SYSTEM = ("/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt", "/boot", "/var/spool/cron")
#: The same in HOME, beyond what is guarded there.
IN_HOME = (".local/bin", "bin", ".local/lib", ".local/share/applications", ".cargo/bin", ".config", ".vim", ".emacs.d")
#: What a project's own tools run. It is an agent's work to change these, so they cannot be guarded.
IN_PROJECT = (
    *("Makefile", "justfile", "package.json", "node_modules", ".venv", "setup.py", "pyproject.toml", "conftest.py"),
    *("noxfile.py", "tox.ini", "build.rs", "gradlew", "build.gradle", "pom.xml", "Dockerfile", ".github/workflows"),
    ".gitlab-ci.yml",
)


def flags(radius: Radius) -> list[Flag]:
    found = [*_trifecta(whole := _with_servers(radius)), *_executed(radius)]
    found += [flag for server in radius.servers for flag in _executed(server.sandbox)]
    for command in whole.host_commands:
        found.append(
            Flag("host-command", f"`{command.key}` runs on the host, outside any wall: {shlex.join(command.argv)}")
        )
    for tool in radius.tools:
        for name in (name for name, most in tool.most_spent.items() if most is None and not tool.asks):
            found.append(Flag("unbounded", f"nothing bounds the total of `{name}` in {tool.name}", is_severe=False))
    return sorted(found, key=lambda flag: not flag.is_severe)


def _with_servers(radius: Radius) -> Radius:
    """The model joins them: what one server reads, it can hand to another."""
    parts, replace = [radius, *(server.sandbox for server in radius.servers)], msgspec.structs.replace

    def joined(name: str, among: Sequence[object]) -> list[Any]:
        return [each for part in among for each in getattr(part, name)]

    reaches = [part.files for part in parts]
    files = replace(radius.files, read=joined("read", reaches), write=joined("write", reaches))
    return replace(radius, files=files, **{name: joined(name, parts) for name in ("network", "host_commands")})


def sources_of(radius: Radius, label: str) -> list[str]:
    found = [place.path for place in (*radius.files.write, *radius.files.read) if label in place.labels]
    found += [host.host for host in radius.network if label in host.labels]
    found += [f"port {port.port}" for port in radius.publish if label in port.labels]
    found += [f"the server {server.name}" for server in radius.servers if label in server.labels]
    return list(dict.fromkeys([*found, *(tool.name for tool in radius.tools if label in tool.labels)]))


def ways_out(radius: Radius, *, for_private: bool) -> list[str]:
    """Where data can go with no question asked. A tool that only reads counts if it accepts private data."""

    def takes(accepts: tuple[str, ...]) -> bool:
        return "private" in accepts or not for_private

    found = [host.host for host in radius.network if takes(host.accepts) and host.allow != ()]
    found += [f"port {port.port}" for port in radius.publish if takes(port.accepts)]
    for tool in radius.tools:
        sends = tool.operation != "read" or ("private" in tool.accepts and "private" not in tool.labels)
        found += [tool.name] * (sends and takes(tool.accepts) and not tool.asks)
    return list(dict.fromkeys(found))


def _trifecta(radius: Radius) -> Iterator[Flag]:
    """Whatever the labels say, anything from outside may be untrusted."""
    outside = [*sources_of(radius, "untrusted"), *(host.host for host in radius.network)]
    outside += [*(f"port {port.port}" for port in radius.publish), *(tool.name for tool in radius.tools)]
    private = sources_of(radius, "private")
    if private and outside and (out := ways_out(radius, for_private=True)):
        parts = f"private data ({_some(private)}) + untrusted input ({_some(outside)}) + a way out ({_some(out)})"
        yield Flag("trifecta", f"{parts}: a planted instruction could send that data out, with no question asked")
    readable = [place.path for place in (*radius.files.write, *radius.files.read)] + [*radius.variables]
    if not private and readable and (out := ways_out(radius, for_private=False)):
        message = (
            f"nothing is labelled private, so all that can be read ({_some(readable)}) can be sent to {_some(out)}"
        )
        yield Flag("unlabelled", message, is_severe=False)


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def guarded_names() -> list[str]:
    """Those that are read-only within a writable folder, unless a grant names them."""
    from immure.workspace import trusted

    tables = (trusted.IN_PROJECT, trusted.IN_HOME)
    names = [name for table in tables for row in table.values() for name in row.split()]
    return [*names, *(f".git/{name}" for row in trusted.IN_GIT.values() for name in row.split())]


def is_trusted_by_name(path: str) -> bool:
    return any(f"/{name}/" in f"{path}/" for name in guarded_names())


def _executed(radius: Radius) -> Iterator[Flag]:
    reach, home = radius.files, os.path.realpath(os.path.expanduser("~"))
    on_path = [os.path.realpath(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    known = dict.fromkeys([*SYSTEM, *(f"{home}/{name}" for name in IN_HOME)], "the host runs what it finds there")
    known |= dict.fromkeys(on_path, "it is on PATH")
    for place in reach.write:
        if reach.level(place.path) < 2 or reach.holds(place.path):
            continue
        hits = {path: why for path, why in known.items() if within(path, place.path) and reach.level(path) == 2}
        hits.update((place.path, why) for path, why in known.items() if within(place.path, path))
        if is_trusted_by_name(place.path):
            hits[place.path] = "naming it lifts its guard"
        for path, why in hits.items():
            if not any(within(path, other) for other in hits.keys() - {path}):
                yield Flag("host-executes", f"{path} is writable, and the host executes it: {why}")
        run = [
            name for name in IN_PROJECT if os.path.lexists(path := f"{place.path}/{name}") and reach.level(path) == 2
        ]
        if run:
            message = f"{place.path} is writable, and the host executes {', '.join(run)} when you build or test there"
            yield Flag("host-executes", message, is_severe=False)


def approvals(radius: Radius) -> list[str]:
    radius = _with_servers(radius)
    found = [f"every call of {tool.name}" for tool in radius.tools if tool.asks]
    for tool in radius.tools:
        found += [
            f"{tool.name}, when `{name}` came from neither the purpose nor a tool that vouches" for name in tool.trusted
        ]
    found += [f"{rule} at {host.host}" for host in radius.network for rule in host.ask]
    found += [f"every change to {path}, until `immure apply`" for path in radius.files.held]
    found += ["a connection to any other public host"] * radius.asks_about_hosts
    found += [f"whatever the rule {rule.name} matches" for rule in radius.rules if rule.asks]
    if sources_of(radius, "private"):
        held = [host.host for host in radius.network if "private" not in host.accepts]
        held += [f"port {port.port}" for port in radius.publish if "private" not in port.accepts]
        held += [tool.name for tool in radius.tools if "private" not in tool.accepts]
        found += [f"once it has read private data: {', '.join(dict.fromkeys(held))}"] * bool(held)
    if sources_of(radius, "untrusted"):
        held = [
            f"changes at {host.host}" for host in radius.network if host.secrets and "untrusted" not in host.accepts
        ]
        changing = [tool for tool in radius.tools if tool.operation != "read" and not tool.trusted]
        held += [tool.name for tool in changing if "untrusted" not in tool.accepts]
        found += [f"once it has read untrusted content: {', '.join(dict.fromkeys(held))}"] * bool(held)
    return found
