"""Find the secrets in JSON files, Terraform's state among them."""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from immure.workspace.secrets import values
from immure.workspace.secrets.names import Secrecy, is_identifier, secrecy_of
from immure.workspace.secrets.spans import Span

_TOKEN = re.compile(rb'"(?P<string>[^"\\]*+(?:\\.[^"\\]*+)*+)"(?P<colon>\s*+:)?|[\[\]{}]|[\w.+-]++')
_MAX_DEPTH = 100
#: Terraform's providers keep generated passwords and the content of secrets under these names.
_SECRET_ATTRIBUTES = ("result", "data", "data_json", "plaintext", "user_data")


@dataclass(slots=True)
class _Node:
    """An object, an array or a single value. The items of an array have the array's name."""

    parent: "_Node | None"
    name: str
    #: Where a single value lies, without its quotes.
    start: int = 0
    end: int = 0
    is_array: bool = False
    is_string: bool = False
    #: A hash of the names of the objects around the node. See `Span.scope`.
    scope: int = 0
    secrecy: Secrecy = Secrecy.ORDINARY


@dataclass
class _Document:
    #: Every node, each after its parent.
    nodes: list[_Node] = field(default_factory=list)
    #: The secrets that are the names of members, and not their values.
    secret_names: list[Span] = field(default_factory=list)


def in_json(content: bytes, injected_names: Container[str], *, is_state: bool = False) -> Iterator[Span]:
    """Yield the secrets of a JSON file. All of it is one secret unless it is a valid object or array.

    A member whose name is in `injected_names` is always a secret. `is_state` says that the file is Terraform's state.
    """
    document = _parse(content)
    if document is None:
        yield Span(0, len(content))
        return
    yield from document.secret_names
    sensitive = _marked_sensitive(content, document.nodes)
    for node in document.nodes:
        if node.parent is None:
            continue
        if node.parent.is_array:
            node.scope, node.secrecy = node.parent.scope, node.parent.secrecy
        else:
            node.scope = hash((node.parent.scope, node.parent.name))
            is_marked = (id(node.parent), node.name) in sensitive or node.name in injected_names
            node.secrecy = Secrecy.ALWAYS if is_marked else _secrecy(node.name, node.parent, is_state=is_state)
        if node.start < node.end:
            yield from _in_value(content, node, is_state=is_state)


def in_state(content: bytes, injected_names: Container[str]) -> Iterator[Span]:
    """Yield the secrets of Terraform's state. The ids by which Terraform finds its resources stay visible."""
    return in_json(content, injected_names, is_state=True)


def _secrecy(name: str, parent: _Node, *, is_state: bool) -> Secrecy:
    if is_state and parent.secrecy is not Secrecy.ALWAYS:
        if is_identifier(name) and name != "secret_id":
            return Secrecy.ORDINARY
        if name in _SECRET_ATTRIBUTES and parent.name == "attributes":
            return Secrecy.PASSWORD
    return secrecy_of(name, parent.secrecy)


def _in_value(content: bytes, node: _Node, *, is_state: bool) -> Iterator[Span]:
    text = content[node.start : node.end]
    if not node.is_string:
        is_long = node.secrecy is Secrecy.SECRET and len(text) > 6 and not is_state
        if text not in (b"true", b"false", b"null") and (node.secrecy >= Secrecy.PASSWORD or is_long):
            yield Span(node.start, node.end, node.name, node.scope, is_number=True)
        return
    may_be_reference = is_state and node.secrecy < Secrecy.PASSWORD
    is_reference = may_be_reference and (text.startswith(b"arn:") or is_identifier(node.name))
    if is_reference and node.name != "secret_id" and b"://" not in text and not values.STAND_IN_MARK.search(text):
        return
    for start, end in values.in_value(content, node.start, node.end, node.secrecy):
        # If a secret begins or ends within an escape, hide the whole string, or the JSON would become invalid.
        if content.endswith(b"\\", node.start, start) or content.endswith(b"\\", start, end):
            start, end = node.start, node.end
        yield Span(start, end, node.name, node.scope)


def _marked_sensitive(content: bytes, nodes: list[_Node]) -> set[tuple[int, str]]:
    """Return the members that Terraform marks as sensitive, each as the identity of its object and its name."""
    attributes = {id(node.parent): node for node in nodes if node.name == "attributes"}
    instances: dict[int, _Node | None] = {}
    marked = set()
    for node in nodes:
        if node.name == "sensitive" and content[node.start : node.end] == b"true":
            marked.add((id(node.parent), "value"))
        if id(node.parent) in instances:
            instance = instances[id(node)] = instances[id(node.parent)]
            if node.name == "value" and id(instance) in attributes:
                marked.add((id(attributes[id(instance)]), content[node.start : node.end].decode(errors="replace")))
        elif node.name == "sensitive_attributes":
            instances[id(node)] = node.parent
    return marked


def _parse(content: bytes) -> _Document | None:
    try:
        if not isinstance(json.loads(content), dict | list):
            return None
    except (ValueError, RecursionError):
        return None
    document = _Document()
    name = ""
    open_nodes: list[_Node] = []
    for token in _TOKEN.finditer(content):
        if token[0] in (b"]", b"}"):
            open_nodes.pop()
        elif token["colon"]:
            name = token["string"].decode(errors="replace")
            if values.has_secret(token["string"]):
                document.secret_names.append(Span(*token.span("string")))
                name = "secret"
        else:
            parent = open_nodes[-1] if open_nodes else None
            node = _Node(parent, parent.name if parent and parent.is_array else name)
            document.nodes.append(node)
            if token[0] in (b"[", b"{"):
                node.is_array = token[0] == b"["
                open_nodes.append(node)
                if len(open_nodes) > _MAX_DEPTH:
                    return None
            else:
                node.is_string = token["string"] is not None
                node.start, node.end = token.span("string" if node.is_string else 0)
    return document
