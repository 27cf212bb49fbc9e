"""Parse a compose file's YAML into nodes that know where they were written.

Every scalar stays text until a key asks for a type. So `yes`, `22:22` and `0755` mean what they do to Compose, and not
what they do in YAML 1.1.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml  # type: ignore[import-untyped, unused-ignore]

from immure.errors import PolicyError
from immure.policy.document import stray_in
from immure.runtime.compose.variables import LONGEST_VALUE
from immure.text import clipped, did_you_mean, escape_controls

T = TypeVar("T")

_DEEPEST = 50
#: The most values that a project's files may have together, once each alias is written out. A long text counts as many.
MAX_VALUES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_TAGS = (None, "!", "!reset", "!override", *(f"tag:yaml.org,2002:{each}" for each in ("str", "int", "float", "bool")))


class Source(NamedTuple):
    name: str
    #: Where its relative paths start.
    folder: str
    #: Whether the caller's own code gave it, as data.
    is_trusted: bool = False


class Node(msgspec.Struct, frozen=True):
    value: "str | list[Node] | dict[str, Node] | None"
    source: Source
    line: int = 0
    key: str = ""
    #: `!reset` or `!override`, which say how it merges with an earlier file's.
    tag: str | None = None
    #: The variables that were put into its text.
    variables: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        return ": ".join(
            filter(None, (self.source.name, f"line {self.line}" if self.line else "", clipped(self.key, 80)))
        )

    def error(self, problem: str, fix: str | None = None) -> PolicyError:
        return PolicyError(escape_controls(f"{self.place}: {clipped(problem, 500)}"), fix=fix and escape_controls(fix))

    def having(self, value: "str | list[Node] | dict[str, Node] | None") -> "Node":
        return msgspec.structs.replace(self, value=value)

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Node":
        """Return the node under a key of this mapping. That of a missing key is null, and so false."""
        return self.mapping().get(key, Node(None, self.source, self.line, key))

    def mapping(self, known: Collection[str] | None = None) -> "dict[str, Node]":
        """Return a mapping's entries. With `known`, other keys are refused, but for those that start with `x-`."""
        if isinstance(self.value, str | list):
            raise self.error("expected keys and values")
        for key, node in (self.value or {}).items() if known is not None else ():
            if key not in (known or ()) and not key.startswith("x-"):
                raise node.error(f"this key is not supported{did_you_mean(key[:80], known or ())}")
        return self.value or {}

    def entries(self) -> "list[Node]":
        """Return a list's entries. One text counts as a list of one."""
        if isinstance(self.value, dict):
            raise self.error("expected a list")
        nodes = [self] if isinstance(self.value, str) else self.value or []
        return [msgspec.structs.replace(node, key=self.key) for node in nodes]

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("expected one value", "if it has `: ` in it, put it in quotes" if self else None)
        return self.value

    def flag(self) -> bool:
        word = self.text().lower() if self else "false"
        if word not in ("true", "yes", "y", "on", "false", "no", "n", "off"):
            raise self.error("expected true or false")
        return word in ("true", "yes", "y", "on")

    def read(self, parse: Callable[[str], T]) -> T | None:
        """Return what `parse` makes of the text, or None if there is none. Its ValueError gets this node's place."""
        try:
            return parse(self.text()) if self.value not in (None, "") else None
        except ValueError as error:
            raise self.error(str(error)) from None


class Parser:
    """Makes the nodes of one project's files. `expand` gives a text after interpolation, and the variables in it."""

    def __init__(self, expand: Callable[[str], tuple[str, tuple[str, ...]]]) -> None:
        self._expand = expand
        self._count = 0

    def from_data(self, data: object, source: Source, key: str = "", depth: int = 0) -> Node:
        node = Node(None, source, key=key)
        self._spend(node, 1, depth)
        if isinstance(data, Mapping):
            return node.having({str(k): self.from_data(v, source, str(k), depth + 1) for k, v in data.items()})
        if isinstance(data, list | tuple):
            return node.having([self.from_data(each, source, key, depth + 1) for each in data])
        if isinstance(data, str | int | float | os.PathLike):
            return self._scalar(node, str(data).lower() if isinstance(data, bool) else str(data))
        if data is not None:
            raise node.error(f"expected plain data, and not {type(data).__name__}")
        return node

    def from_text(self, text: str, source: Source) -> Node:
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        try:
            events = yaml.parse(text, loader)
            starts = (event for event in events if isinstance(event, yaml.NodeEvent))
            nodes = [node for start in starts if (node := self._node(start, events, source, {}, 0))]
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or getattr(error, "reason", "")
            fix = "indent with spaces, not tabs" if "\n\t" in text else stray_in(text)
            raise Node(None, source, mark.line + 1 if mark else 0).error(f"not valid YAML: {problem}", fix) from None
        if len(nodes) > 1:
            raise nodes[1].error("a compose file has one YAML document", "remove the `---` above this line")
        return nodes[0] if nodes else Node(None, source)

    def _node(
        self, event: Any, events: Iterator[Any], source: Source, anchors: dict[str, tuple[Node, int]], depth: int
    ) -> Node:
        """Read the node that starts with `event`. `anchors` has each earlier anchor's node, and its count of values."""
        node, before = Node(None, source, event.start_mark.line + 1, tag=getattr(event, "tag", None)), self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise node.error(f"no anchor `{event.anchor}` ends above this line")
            self._spend(node, anchors[event.anchor][1], depth)
            return anchors[event.anchor][0]
        self._spend(node, 1, depth)
        if node.tag not in _TAGS:
            raise node.error(f"the tag {node.tag} is not supported")
        if isinstance(event, yaml.ScalarEvent):
            if event.style or node.tag == "tag:yaml.org,2002:str":
                node = self._scalar(node, event.value)
            elif event.value not in _NULLS:
                node = self._scalar(node, _BOOLEANS.get(event.value, event.value))
        else:
            children = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                children.append(self._node(child, events, source, anchors, depth + 1))
            node = node.having(_paired(children) if isinstance(event, yaml.MappingStartEvent) else children)
        if event.anchor:
            anchors[event.anchor] = node, self._count - before
        return node

    def _scalar(self, node: Node, written: str) -> Node:
        text, variables = node.having(written).read(self._expand) or ("", ())
        if len(text) > LONGEST_VALUE or "\0" in text:
            raise node.error(f"a value has at most {LONGEST_VALUE:,} characters, none of them NUL")
        self._spend(node, len(text) // 50, 0)
        return msgspec.structs.replace(node, value=text, variables=variables)

    def _spend(self, node: Node, count: int, depth: int) -> None:
        self._count += count
        if depth > _DEEPEST:
            raise node.error(f"it is nested more than {_DEEPEST} deep")
        if self._count > MAX_VALUES:
            raise node.error(f"there are more than {MAX_VALUES:,} values, with each alias written out")


def _paired(children: list[Node]) -> dict[str, Node]:
    """Make a mapping of alternating keys and values. Its own keys win over those that `<<` brings in."""
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for name, node in zip(children[::2], children[1::2], strict=True):
        if (key := name.text()) == "<<":
            for other in reversed(node.value) if isinstance(node.value, list) else [node]:
                merged |= other.mapping()
        elif key in own:
            raise name.error(f"`{key}` is already set on line {own[key].line}")
        else:
            own[key] = msgspec.structs.replace(node, key=key, line=name.line)
    return merged | own
