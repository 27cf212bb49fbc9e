"""Read one service of a compose file. Each key is carried out, has no effect here, or is refused by name."""

import math
import os
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any, cast, get_args

from immure.images.formats import this_platform
from immure.network.topology import Attachment, Member
from immure.policy import Limits
from immure.policy.document import stray_in
from immure.policy.sections.image import ImagePath, ImageUser, UntrustedName
from immure.policy.values import Duration, Size
from immure.runtime.compose.document import Node
from immure.runtime.compose.host_files import HostFiles, real_path
from immure.runtime.compose.model import Build, Condition, HealthCheck, Mount, Service

#: The network of `network_mode: bridge`. No declared network can have this name.
BRIDGE = "(bridge)"

_CARRIED_OUT = (
    "build", "command", "container_name", "cpus", "depends_on", "deploy", "entrypoint", "env_file", "environment",
    "extra_hosts", "healthcheck", "hostname", "image", "links", "mem_limit", "network_mode", "networks", "pids_limit",
    "ports", "profiles", "pull_policy", "read_only", "restart", "secrets", "shm_size", "stdin_open", "tmpfs", "tty",
    "ulimits", "user", "volumes", "working_dir",
)  # fmt: skip
#: These only describe a service, tune Docker's own machinery, or ask for what every sandbox has.
_WITHOUT_EFFECT = (
    "annotations", "attach", "cpu_shares", "develop", "expose", "init", "labels", "logging", "mem_reservation",
    "mem_swappiness", "memswap_limit", "stop_grace_period", "stop_signal",
)  # fmt: skip
_WEAKENS = "it would weaken the wall"
_NO_DEVICES = "a sandbox has none of the host's devices"
_OWN_DNS = "immure answers a sandbox's DNS"
_NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true")
#: The capabilities that root has under Docker, and not here.
_NEVER_HELD = ("AUDIT_WRITE", "MKNOD", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETPCAP")
#: The keys that are refused, each with the reason, and with the values that are accepted all the same.
_REFUSED: dict[str, tuple[str, tuple[str, ...]]] = {
    "privileged": (_WEAKENS, ("false", "no")),
    "cap_add": (_WEAKENS, ()),
    "security_opt": ("only `no-new-privileges` is supported", _NO_NEW_PRIVILEGES),
    "pid": (_WEAKENS, ("",)),
    "ipc": (_WEAKENS, ("private", "shareable")),
    "uts": (_WEAKENS, ()),
    "cgroup": (_WEAKENS, ("private",)),
    "cgroup_parent": (_WEAKENS, ()),
    "userns_mode": (_WEAKENS, ()),
    "sysctls": (_WEAKENS, ()),
    "use_api_socket": (_WEAKENS, ("false",)),
    "runtime": ("`isolation` in the policy chooses the wall", ("runc",)),
    "cap_drop": ("root's capabilities are fixed; for none, set `user` and `no-new-privileges`", _NEVER_HELD),
    "devices": (_NO_DEVICES, ()),
    "device_cgroup_rules": (_NO_DEVICES, ()),
    "gpus": (_NO_DEVICES, ()),
    "dns": (_OWN_DNS, ()),
    "dns_opt": (_OWN_DNS, ()),
    "dns_search": (_OWN_DNS, ()),
    "scale": ("a service has one sandbox", ("1",)),
    "platform": (
        f"this machine runs {this_platform()}",
        ("linux", str(this_platform()), f"linux/{os.uname().machine}"),
    ),
}
_BUILD_KEYS = ("context", "dockerfile", "dockerfile_inline", "target", "args", "network")
_BUILD_KEYS_WITHOUT_EFFECT = ("cache_from", "cache_to", "labels", "platforms", "pull", "shm_size", "tags")
_TIMES = ("interval", "timeout", "start_period", "start_interval")
#: The resource limits that immure does not use itself.
_ULIMITS = ("nofile", "stack", "memlock")


def read_service(node: Node, top: Node, environment: dict[str, str], files: HostFiles) -> Service:
    """`top` is the whole file, in which volumes, networks and secrets are declared."""
    node.mapping((*_CARRIED_OUT, *_WITHOUT_EFFECT, *_REFUSED))
    for key, (reason, harmless) in _REFUSED.items():
        _refuse(node[key], reason, harmless)
    if not (node["image"].value or node["build"]):
        raise node.error("a service needs `image` or `build`")
    mounts = [*_volumes(node, top), *map(_tmpfs, node["tmpfs"].entries()), *_secrets(node["secrets"], top)]
    return Service(
        name=_named(node, node.key),
        image=node["image"].read(UntrustedName.read),
        build=_build(node["build"], files) if node["build"] else None,
        may_pull=not (node["x-local"].flag() or node["pull_policy"].value == "never"),
        entrypoint=_words(node["entrypoint"]),
        command=_words(node["command"]),
        environment=environment,
        user=node["user"].read(ImageUser.read),
        allows_set_id=not node["security_opt"].entries(),
        workdir=node["working_dir"].read(ImagePath.read),
        keeps_stdin_open=node["stdin_open"].flag() or node["tty"].flag(),
        **_restart(node["restart"]),
        depends_on={name: _condition(each) for name, each in node["depends_on"].mapping().items()},
        health_check=_health_check(node["healthcheck"]),
        limits=_limits(node),
        ulimits=dict(_ulimit(each) for key, each in node["ulimits"].mapping(_ULIMITS).items() if key in _ULIMITS),
        mounts=tuple({mount.target: mount for mount in mounts}.values()),
        shm_size=node["shm_size"].read(_size),
        is_read_only=node["read_only"].flag(),
        member=_member(node, top),
    )


def _refuse(node: Node, reason: str, harmless: Collection[str] = ()) -> None:
    values = list(node.value.values()) if isinstance(node.value, dict) else node.entries()
    if any(not isinstance(each.value, str) or each.value not in harmless for each in values):
        raise node.error(f"this is refused: {reason}", "remove it, if the service can do without")


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a name: use letters, digits, dots, dashes and underscores")
    return text


def _named(node: Node, name: str) -> str:
    """Return a name that was written at this node, once it has been checked."""
    try:
        return _name(name)
    except ValueError as error:
        raise node.error(str(error)) from None


def _count(text: str) -> int:
    if not re.fullmatch(r"-1|[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _size(text: str) -> int | None:
    return None if text in ("0", "-1") else int(Size.read(text))


def _seconds(text: str) -> float:
    return 0 if re.fullmatch(r"0[a-z]*", text) else float(Duration.read(text))


def _cpus(text: str) -> float | None:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError(f"{text!r} is not a number of CPUs, such as 0.5")
    return max(float(text), 0.01) if float(text) else None


def _words(node: Node) -> tuple[str, ...] | None:
    if not isinstance(node.value, str):
        return tuple(each.text() for each in node.entries()) if node else None
    words = tuple(node.read(shlex.split) or ())
    if words and (cause := stray_in(words[0])):
        raise node.error(f"{words[0]!r} is not a program's name", cause)
    return words


def _build(node: Node, files: HostFiles) -> Build:
    node.mapping((*_BUILD_KEYS, *_BUILD_KEYS_WITHOUT_EFFECT))
    _refuse(node["network"], "a build's network is what its policy grants", ("default", "host"))
    named = node["context"] or node.having(".")
    if re.match(r"\w+://|git@", named.text()):
        raise named.error("a build's context must be a folder", "clone it first")
    context, text = files.of_project(named), node["dockerfile_inline"].read(str)
    file = None if text else files.of_project(node["dockerfile"] or named.having("Dockerfile"), context)
    args = tuple((name, each.text()) for name, each in node["args"].mapping().items() if each)
    return Build(context, file, text, node["target"].read(str), args)


def _restart(node: Node) -> dict[str, Any]:
    text = node.read(str) or "no"
    if not (match := re.fullmatch(r"(no|false)|(always|unless-stopped)|on-failure(?::([0-9]{1,9}))?", text)):
        raise node.error("expected no, always, unless-stopped or on-failure[:COUNT]")
    return {"restarts": 0 if match[1] else int(match[3] or 0) or math.inf, "always_restarts": bool(match[2])}


def _condition(node: Node) -> Condition:
    node.mapping(("condition", "required", "restart"))
    condition = node["condition"].read(str) or "service_started"
    if condition not in get_args(Condition):
        raise node["condition"].error(f"expected one of {', '.join(get_args(Condition))}")
    return cast(Condition, condition)


def _health_check(node: Node) -> HealthCheck:
    node.mapping(("test", "retries", "disable", *_TIMES))
    test = tuple(each.text() for each in node["test"].entries())
    if isinstance(node["test"].value, str):
        test = ("CMD-SHELL", *test)
    if test and test[0] != "NONE" and not (test[0] in ("CMD", "CMD-SHELL") and test[1:]):
        raise node["test"].error("expected NONE, or else CMD or CMD-SHELL and then a command")
    times = {name: node[name].read(_seconds) or 0 for name in _TIMES}
    retries = max(node["retries"].read(_count) or 0, 0)
    return HealthCheck(("NONE",) if node["disable"].flag() else test, retries=retries, **times)


def _limits(node: Node) -> Limits:
    deploy = node["deploy"]
    deploy.mapping(("resources", "replicas", "mode", "labels", "placement", "update_config", "rollback_config"))
    deploy["resources"].mapping(("limits", "reservations"))
    _refuse(deploy["replicas"], *_REFUSED["scale"])
    limits, reservations = deploy["resources"]["limits"], deploy["resources"]["reservations"]
    _refuse(reservations["devices"], _NO_DEVICES)
    reservations.mapping(("cpus", "memory", "devices"))
    limits.mapping(("cpus", "memory", "pids"))
    memory = limits["memory"] or node["mem_limit"]
    processes = max((limits["pids"] or node["pids_limit"]).read(_count) or 0, 0)
    size = memory.read(_size)
    try:
        return Limits(Size(size) if size else None, (limits["cpus"] or node["cpus"]).read(_cpus), processes or None)
    except ValueError as error:
        raise memory.error(str(error)) from None


def _ulimit(node: Node) -> tuple[str, int]:
    if (most := (node["hard"] if isinstance(node.value, dict) else node).read(_count)) is None:
        raise node.error("expected a number, or `soft` and `hard`")
    return f"RLIMIT_{node.key.upper()}", most


def _target(node: Node) -> str:
    path = posixpath.normpath("/" + (node.read(ImagePath.read) or "").lstrip("/"))
    if path == "/":
        raise node.error("a mount needs a path inside, other than /")
    return path


def _volumes(service: Node, top: Node) -> Iterator[Mount]:
    for written in service["volumes"].entries():
        node = _long_volume(written) if isinstance(written.value, str) else written
        node.mapping(("type", "source", "target", "read_only", "bind", "volume", "tmpfs", "consistency"))
        kind, target, is_read_only = node["type"].text(), _target(node["target"]), node["read_only"].flag()
        if kind == "bind":
            yield Mount("bind", target, real_path(node["source"]), is_read_only, place=written.place)
        elif kind == "volume":
            node["volume"].mapping(("nocopy",))
            name = _declared(node["source"], top["volumes"]).key if node["source"] else f"{service.key}:{target}"
            yield Mount("volume", target, name, is_read_only, not node["volume"]["nocopy"].flag(), place=written.place)
        elif kind == "tmpfs":
            size, mode = node["tmpfs"]["size"].read(_size), node["tmpfs"]["mode"].read(_mode)
            yield Mount("tmpfs", target, size=size, mode=mode, place=written.place)
        else:
            raise node["type"].error("expected bind, volume or tmpfs")


def _long_volume(node: Node) -> Node:
    """Spell out `[SOURCE:]TARGET[:OPTIONS]`."""
    parts = node.text().split(":")
    if len(parts) > 3 or not all(parts):
        fix = f"give a value to {' and '.join(node.variables)}" if node.variables else None
        raise node.error(f"{node.text()!r} is not [SOURCE:]TARGET[:OPTIONS]", fix)
    source, target = parts[:2] if parts[1:] else (None, parts[0])
    options = set(parts[2].split(",")) if parts[2:] else set()
    if unknown := options - {"ro", "rw", "z", "Z", "nocopy", "cached", "delegated", "consistent"}:
        raise node.error(f"the option `{min(unknown)}` is not supported")
    kind = "bind" if source and source.startswith((".", "/", "~")) else "volume"
    keys = {"type": kind, "source": source, "target": target, "read_only": str("ro" in options)}
    volume = node.having({"nocopy": node.having(str("nocopy" in options))})
    return node.having({"volume": volume, **{key: node.having(value) for key, value in keys.items()}})


def _mode(text: str) -> int:
    if not re.fullmatch(r"(0o?)?[0-7]{1,4}", text):
        raise ValueError(f"{text!r} is not a mode, such as 1777")
    return int(text, 8)


def _tmpfs(node: Node) -> Mount:
    target, _, rest = node.text().partition(":")
    options = {name: node.having(value) for name, _, value in (each.partition("=") for each in rest.split(",")) if name}
    if unknown := options.keys() - {"size", "mode", "rw", "exec", "nosuid", "nodev"}:
        raise node.error(f"the option `{min(unknown)}` is not supported")
    size, mode = node.having(options)["size"].read(_size), node.having(options)["mode"].read(_mode)
    return Mount("tmpfs", _target(node.having(target)), size=size, mode=mode, place=node.place)


def _secrets(listed: Node, top: Node) -> Iterator[Mount]:
    for written in listed.entries():
        node = written.having({"source": written}) if isinstance(written.value, str) else written
        node.mapping(("source", "target"))
        secret = _declared(node["source"], top["secrets"])
        secret.mapping(("file", "name"))
        target = node.having(os.path.join("/run/secrets", (node["target"] or node["source"]).text()))
        yield Mount("bind", _target(target), real_path(secret["file"]), is_read_only=True, place=written.place)


def _declared(name: Node, table: Node) -> Node:
    if name.text() not in table.mapping():
        raise name.error(f"`{name.text()}` is not declared", f"add it under `{table.key}:` at the top of the file")
    return table[name.text()]


def _member(node: Node, top: Node) -> Member:
    links = [each.text().split(":") for each in node["links"].entries()]
    if sum(len(_ports(entry)) for entry in node["ports"].entries()) > 65535:
        raise node["ports"].error("it lists more ports than there are")
    return Member(
        networks=dict(_networks(node, top)),
        hostname=node["hostname"].read(str),
        container_name=node["container_name"].read(_name),
        links={_named(node["links"], link[-1]): link[0] for link in links},
        extra_hosts=dict(_extra_hosts(node["extra_hosts"])),
        ports=frozenset(port for entry in node["ports"].entries() for port in _ports(entry)),
    )


def _networks(node: Node, top: Node) -> Iterator[tuple[str, Attachment]]:
    mode, joined = node["network_mode"].read(str), node["networks"].mapping()
    if mode and joined:
        raise node["network_mode"].error("a service has `network_mode` or `networks`, and not both")
    if mode in ("bridge", "default"):
        yield BRIDGE, Attachment()
    elif mode not in (None, "none"):
        fix = "remove it; services then find each other by name, and the outside through --allow"
        raise node["network_mode"].error(f"`{mode}` is refused: a sandbox has a network of its own", fix)
    for name, each in ({} if mode else joined or {"default": node.having(None)}).items():
        if name != "default":
            _declared(each.having(name), top["networks"])
        each.mapping(("aliases", "ipv4_address", "priority"))
        aliases = tuple(_named(alias, alias.text()) for alias in each["aliases"].entries())
        yield name, Attachment(aliases=aliases, address=each["ipv4_address"].read(str))


def _extra_hosts(node: Node) -> Iterator[tuple[str, str]]:
    for name, each in node.mapping().items():
        # `host-gateway` stands for the host. Such a name is left to the task's grants, as any other is.
        if each.text() != "host-gateway":
            yield name, each.text().strip("[]")


def _ports(node: Node) -> range:
    text = (node["target"] if isinstance(node.value, dict) else node).text()
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(?:tcp|udp|sctp))?", text.rpartition(":")[2])
    if not (match and 0 < int(match[1]) <= int(match[2] or match[1]) < 65536):
        raise node.error(f"{text!r} is not [HOST_PORT:]PORT")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
