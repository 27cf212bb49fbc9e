"""Read compose files into a `Project`: merge them, follow `include` and `extends`, and check the whole."""

import graphlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from immure.errors import PolicyError
from immure.gate import Layer
from immure.network.topology import MAX_SERVICES, Segment
from immure.policy import Policy
from immure.policy.document import read_text
from immure.runtime.compose import variables
from immure.runtime.compose.document import Node, Parser, Source
from immure.runtime.compose.host_files import HostFiles, real_path
from immure.runtime.compose.model import Project, Service
from immure.runtime.compose.service_keys import BRIDGE, read_service
from immure.runtime.launch import StrPath
from immure.runtime.results import Notice
from immure.text import did_you_mean, listed

_Document: TypeAlias = StrPath | Mapping[str, Any]
#: A file, the same structure as data, several of those to merge, or what `load` made of them.
ComposeSource: TypeAlias = _Document | Sequence[_Document] | Project

_MAX_FILES = 64
_TOP_KEYS = ("services", "networks", "volumes", "secrets", "include", "name", "version")
#: The lists that a later file replaces. It adds to any other.
_REPLACED = ("command", "entrypoint", "test")


def load(
    source: ComposeSource,
    policy: Policy,
    env: Mapping[str, str] | None = None,
    folder: StrPath | None = None,
    *,
    above: Sequence[Layer] = (),
) -> Project:
    """Read and check a project, for a task with this policy under the layers `above`. Nothing is pulled or started.

    `env` has variables for `${...}`. `folder` holds the project: builds and `include` may use it without a grant, and
    the relative paths of a document that is given as data start there.
    """
    if isinstance(source, Project):
        return source
    documents = [source] if isinstance(source, str | os.PathLike | Mapping) else source
    is_valid = isinstance(documents, list | tuple) and documents
    if not (is_valid and all(isinstance(each, str | os.PathLike | Mapping) for each in documents)):
        raise TypeError("expected a compose file's path, its content as a dict, or a list of those")
    if not all(isinstance(each, str) for pair in (env or {}).items() for each in pair):
        raise TypeError("the names and values in `env` must be str")
    own = [os.path.dirname(os.path.abspath(each)) for each in documents if not isinstance(each, Mapping)]
    base = os.path.abspath(folder or ".") if isinstance(documents[0], Mapping) else own[0]
    loader = _Loader(policy, env or {}, HostFiles(policy, above, [*own, os.fspath(folder or base)]), base)
    return loader.project(loader.merged(documents, base))


class _Loader:
    def __init__(self, policy: Policy, env: Mapping[str, str], files: HostFiles, folder: str) -> None:
        self._files, self._parser, self._file_count = files, Parser(self._expand), 0
        #: The variables that were wanted and have no value, and those of them that have no default either.
        self._missing: dict[str, None] = {}
        self._unset: dict[str, None] = {}
        self._passed = {name: os.environ[name] for name in policy.env.from_caller if name in os.environ.keys() - env}
        self._variables: dict[str, str] = {**self._passed, **policy.env.set, **env}
        #: The project's `.env`, if it has one that is not granted.
        self._unread: str | None = None
        if os.path.isfile(dotenv := os.path.realpath(f"{folder}/.env")):
            if files.is_readable(dotenv):
                outer = {**policy.env.set, **env}
                self._variables = self._env_file(Node(dotenv, Source(".env", folder)), outer) | self._variables
            else:
                self._unread = dotenv

    def _expand(self, text: str) -> tuple[str, tuple[str, ...]]:
        used: dict[str, None] = {}

        def look_up(name: str) -> str | None:
            used[name] = None
            return self._value(name)

        return variables.interpolate(text, look_up, self._unset.setdefault), tuple(used)

    def _value(self, name: str) -> str | None:
        if name not in self._variables:
            self._missing[name] = None
        return self._variables.get(name)

    def _env_file(self, node: Node, outer: Mapping[str, str]) -> dict[str, str]:
        path = _regular_file(node, self._files.readable(node))
        try:
            return variables.read_env_file(read_text(path, "variables"), outer, self._unset.setdefault)
        except ValueError as error:
            raise node.error(f"{path}: {error}") from None

    def merged(self, documents: Sequence[_Document], folder: str) -> Node:
        """Merge documents as `docker compose -f A -f B` does. The relative paths of all start in `folder`."""
        top = Node(None, Source("compose", folder))
        for document in documents:
            parsed = self._parse(document, folder)
            parsed.mapping(_TOP_KEYS)
            if len(parsed["services"].mapping()) > 2 * MAX_SERVICES:  # Some may be of other profiles.
                raise parsed["services"].error(f"a project has at most {MAX_SERVICES} services")
            services = {name: self._extended(parsed, each) for name, each in parsed["services"].mapping().items()}
            parsed = parsed.having(parsed.mapping() | {"services": parsed["services"].having(services)})
            for entry in parsed["include"].entries():
                top = _merge(top, self._included(entry))
            top = _merge(top, parsed)
        return top

    def _parse(self, document: _Document, folder: str) -> Node:
        if isinstance(document, Mapping):
            return self._parser.from_data(document, Source("compose", folder, is_trusted=True))
        return self._parser.from_text(read_text(os.fspath(document), "YAML"), Source(os.fspath(document), folder))

    def _other_file(self, node: Node) -> str:
        self._file_count += 1
        if self._file_count > _MAX_FILES:
            raise node.error(f"files lead to each other in a circle, or to more than {_MAX_FILES} others")
        return _regular_file(node, self._files.of_project(node))

    def _included(self, entry: Node) -> Node:
        if isinstance(entry.value, dict):
            entry.mapping(("path",))
        named = entry["path"].entries() if isinstance(entry.value, dict) else [entry]
        if not (files := [self._other_file(each) for each in named]):
            raise entry.error("expected a compose file's path")
        return self.merged(files, os.path.dirname(files[0]))

    def _extended(self, top: Node, service: Node, depth: int = 0) -> Node:
        """Return a service in its long form, on top of the one that it `extends`."""
        keys = _spelt_out(service)
        if not (extends := keys.pop("extends", None)):
            return service.having(keys)
        if depth > 16:
            raise extends.error("services extend each other in a circle")
        extends = extends.having({"service": extends}) if isinstance(extends.value, str) else extends
        extends.mapping(("service", "file"))
        if extends["file"]:
            path = self._other_file(extends["file"])
            top = self._parse(path, os.path.dirname(path))
        if not (parent := top["services"][extends["service"].text()]):
            raise extends.error(f"{top.source.name} has no service `{parent.key}`")
        return _merge(self._extended(top, parent, depth + 1), service.having(keys), keeps_resets=True)

    def project(self, top: Node) -> Project:
        nodes = {name: node for name, node in top["services"].mapping().items() if self._is_active(node)}
        if not 0 < len(nodes) <= MAX_SERVICES:
            raise top["services"].error(f"a project has from 1 to {MAX_SERVICES} services, and this has {len(nodes)}")
        for volume in top["volumes"].mapping().values():
            volume.mapping(("driver", "name", "labels"))
            _require_driver(volume, "local")
        marked = [name for name, node in nodes.items() if node["x-default"].flag()]
        default = next(name for name in (*marked, "default", "main", *nodes) if name in nodes)
        try:
            services = {name: self._service(nodes[name], top) for name in {default: None, **nodes}}
        except PolicyError as error:
            raise PolicyError(error.message, fix="; ".join(filter(None, (error.fix, self._advice()))) or None) from None
        networks = {"default": Segment(), **{name: _segment(node) for name, node in top["networks"].mapping().items()}}
        networks[BRIDGE] = Segment(has_names=False)
        notices = [Notice("compose", f"{top.source.name}:", advice)] if (advice := self._advice()) else []
        project = Project(_linked(services, nodes), networks, tuple(notices))
        try:
            project.topology()
        except PolicyError as error:
            raise Node(None, top.source).error(error.message, error.fix) from None
        return project

    def _is_active(self, service: Node) -> bool:
        own = {each.text() for each in service["profiles"].entries()}
        return not own or not {*own, "*"}.isdisjoint((self._value("COMPOSE_PROFILES") or "").split(","))

    def _advice(self) -> str | None:
        """Say which variables were not set, and how to set them."""
        if self._unread and (missing := list(self._missing | self._unset)):
            grant = f"`--read {shlex.quote(self._unread)}`"
            return f"the project's .env is not granted, so it does not set {listed(missing, 5)}; to use it, add {grant}"
        if self._unset:
            return f"nothing sets {listed(list(self._unset), 5)}, which is left empty; use `--env NAME=VALUE`"
        return None

    def _service(self, node: Node, top: Node) -> Service:
        # The supervisor sends an image's name to a registry of the file's choosing, whatever the task's network grants.
        for each in (node["image"], *_scalars(node["build"])):
            if passed := self._passed.keys() & each.variables:
                problem = f"{min(passed)} is passed in from your environment, so it cannot name or build an image"
                raise each.error(problem, f"if it is no secret, use `--env {min(passed)}=VALUE`")
        environment: dict[str, str] = {}
        for entry in node["env_file"].entries():
            path = entry["path"] if isinstance(entry.value, dict) else entry
            is_required = path is entry or not entry["required"] or entry["required"].flag()
            if path is not entry:
                entry.mapping(("path", "required"))
            if is_required or os.path.exists(real_path(path)):
                environment |= self._env_file(path, self._variables)
        for name, each in node["environment"].mapping().items():
            if not name or "=" in name:
                raise each.error("a variable's name is empty, or has `=` in it")
            if (value := each.text() if each else self._value(name)) is not None:
                environment[name] = value
        service = read_service(node, top, environment, self._files)
        if service.build:
            bare = (
                name for name, each in node["build"]["args"].mapping().items() if not (each or name in self._passed)
            )
            args = (*service.build.args, *((name, value) for name in bare if (value := self._value(name)) is not None))
            return msgspec.structs.replace(service, build=msgspec.structs.replace(service.build, args=args))
        return service


def _regular_file(node: Node, path: str) -> str:
    if not os.path.isfile(path):
        raise node.error(f"there is no file {path}")
    return path


def _scalars(node: Node) -> Iterator[Node]:
    """Yield a mapping's values, and those of the mappings among them."""
    for each in node.mapping().values():
        yield from each.value.values() if isinstance(each.value, dict) else [each]


def _spelt_out(service: Node) -> dict[str, Node]:
    """Return a service's keys, with a mapping for each that can be written as a mapping or in a shorter way."""
    keys = dict(service.mapping())
    for key, separator in (("environment", "="), ("extra_hosts", "[=:]"), ("depends_on", None), ("networks", None)):
        if key in keys:
            keys[key] = _as_mapping(keys[key], separator)
    for key in ("env_file", "tmpfs"):
        if isinstance(service[key].value, str):
            keys[key] = keys[key].having(keys[key].entries())
    if isinstance((build := service["build"]).value, str):
        keys["build"] = build.having({"context": build})
    elif build["args"]:
        keys["build"] = build.having(build.mapping() | {"args": _as_mapping(build["args"], "=")})
    return keys


def _as_mapping(node: Node, separator: str | None) -> Node:
    if not isinstance(node.value, list):
        return node
    found = {}
    for entry in node.entries():
        name, *value = re.split(separator, entry.text(), maxsplit=1) if separator else [entry.text()]
        found[name] = entry.having(value[0] if value else None)
    return node.having(found)


def _merge(earlier: Node, later: Node, depth: int = 0, *, keeps_resets: bool = False) -> Node:
    """Put `later` on top of `earlier`. A key that has `!reset` is removed, unless it is kept for a further merge."""
    if depth > 8:  # Only `x-` keys go so deep.
        return later
    below = None if later.tag in ("!override", "!reset") else earlier.value
    if isinstance(later.value, dict) or (isinstance(below, dict) and not later):
        earlier = earlier.having(below if isinstance(below, dict) else None)
        both = dict(earlier.mapping())
        for key, each in later.mapping().items():
            both[key] = _merge(earlier[key], each, depth + 1, keeps_resets=keeps_resets)
        return later.having({key: each for key, each in both.items() if keeps_resets or each.tag != "!reset"})
    if isinstance(below, list) and isinstance(later.value, list) and later.key not in _REPLACED:
        return later.having([*below, *later.value])
    return later


def _require_driver(node: Node, driver: str) -> None:
    if node["driver"].value not in (None, driver):
        raise node["driver"].error(f"only `{driver}` is supported")


def _segment(node: Node) -> Segment:
    node.mapping(("driver", "internal", "ipam", "name", "labels", "attachable"))
    _require_driver(node, "bridge")
    node["ipam"].mapping(("driver", "config"))
    _require_driver(node["ipam"], "default")
    if len(pools := node["ipam"]["config"].entries()) > 1:
        raise pools[1].error("a network has one subnet")
    for pool in pools:
        pool.mapping(("subnet", "gateway"))
    return Segment(internal=node["internal"].flag(), subnet=pools[0]["subnet"].read(str) if pools else None)


def _linked(services: dict[str, Service], nodes: dict[str, Node]) -> dict[str, Service]:
    """Check the services' dependencies, and add those that `links` implies."""
    for name, node in nodes.items():
        wanted = {other: each for other, each in node["depends_on"].mapping().items() if not _is_optional(each)}
        linked = dict.fromkeys(services[name].member.links.values(), node["links"])
        for other, each in (wanted | linked).items():
            if other not in services:
                raise each.error(f"there is no service `{other}`{did_you_mean(other, services)}")
        stated = {other: condition for other, condition in services[name].depends_on.items() if other in services}
        depends_on = dict.fromkeys(linked, "service_started") | stated
        services[name] = msgspec.structs.replace(services[name], depends_on=depends_on)
    try:
        graphlib.TopologicalSorter({name: each.depends_on for name, each in services.items()}).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        raise nodes[circle[0]].error(f"services depend on each other in a circle: {', '.join(circle)}") from None
    return services


def _is_optional(dependency: Node) -> bool:
    return bool(dependency["required"]) and not dependency["required"].flag()
