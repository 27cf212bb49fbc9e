"""Check Cedar rules at load. A `forbid` that can never match looks like protection and is none, so it is an error."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import cedarpy

from immure.errors import PolicyError
from immure.policy import document, hosts
from immure.policy.cedar import conditions
from immure.policy.cedar.conditions import Node, RuleError, field_of
from immure.policy.cedar.rules import ACTIONS, TIME_FIELDS, TOOL_OPERATIONS, RuleFile, schema
from immure.policy.sections.image import ImageName, UntrustedName
from immure.policy.sections.tools import Tool
from immure.policy.spelling import misspelt
from immure.policy.values import LABELS, WALLS
from immure.text import clipped, did_you_mean, nearest

MAX_RULES = 1000

#: An image's entity, with its name as the group; or a comment or a string, in which nothing is an entity.
_IMAGE_OR_TEXT = r'\bImage\s*::\s*"([^"\\]*)"|//.*|"(?:[^"\\]|\\[\s\S])*"'
_TYPES = {"string": "String", "number": "Long", "boolean": "Bool"}
_FIELDS = {
    (): {"labels", "time", "args", *(field for action in ACTIONS.values() for field in action.context)},
    ("time",): set(TIME_FIELDS),
    ("request",): {"method", "path", "query"},
}


class Rule(NamedTuple):
    #: Its `@id`, or else its file and line.
    name: str
    text: str
    asks: bool
    #: The text of its `@ask` or `@reason`.
    reason: str | None
    #: The one resource that the rule applies to, if its scope names one.
    resource: str | None
    #: The tool arguments that it reads, with their kinds.
    arguments: Mapping[str, str]
    reads_requests: bool
    #: The type and the name of each entity that the rule mentions, such as ("Secret", "API_TOKEN").
    names: frozenset[tuple[str, str]]


class Checked(NamedTuple):
    rules: tuple[Rule, ...]
    schema: str


def check(files: Sequence[RuleFile], tools: Mapping[str, Tool]) -> Checked:
    return _check(tuple((file, file.text) for file in files), tuple(tools.items()))


@functools.lru_cache(maxsize=32)
def _check(files: tuple[tuple[RuleFile, str], ...], tools: tuple[tuple[str, Tool], ...]) -> Checked:
    places = [(file, line, text) for file, _ in files for line, text in file.statements()]
    if len(places) > MAX_RULES:
        raise PolicyError(f"{files[-1][0]}: a policy has at most {MAX_RULES} rules")
    rules: list[Rule] = []
    kinds: dict[str, str] = {}
    for file, line, text in places:
        try:
            rules.append(_rule(text, f"{os.path.basename(file)}:{line}", dict(tools)))
            for name, kind in rules[-1].arguments.items():
                if kinds.setdefault(name, kind) != kind:
                    raise RuleError(f"rules read `{name}` both as a {kind} and as a {kinds[name]}")
            _validate(rules[-1])
        except RecursionError:
            raise PolicyError(f"{file}: line {line}: the rule is too long", fix="split it") from None
        except RuleError as error:
            raise PolicyError(f"{file}: line {line}: {clipped(error.problem, 500)}", fix=error.fix) from None
    return Checked(tuple(rules), _schema_for(kinds))


def _schema_for(kinds: Mapping[str, str]) -> str:
    return schema({name: _TYPES[kind] for name, kind in kinds.items()})


def _validate(rule: Rule) -> None:
    for error in cedarpy.validate_policies(rule.text, _parsed(_schema_for(rule.arguments))).errors:
        problem = str(error.error).replace("for policy `policy0`, ", "")
        fix = None
        if "optional attribute" in problem:
            fix = "test for it first, as in `context has args.amount && context.args.amount > 50`"
        elif "in context for" in problem:
            fix = 'name the actions that have it, as in `action == Action::"network.request"`, or test with `has`'
        raise RuleError(problem, fix)


_parsed = functools.lru_cache(maxsize=16)(cedarpy.Schema.from_str)


def _rule(text: str, place: str, tools: Mapping[str, Tool]) -> Rule:
    text = re.sub(_IMAGE_OR_TEXT, _with_image_in_full, text)
    try:
        parsed = json.loads(cedarpy.policies_to_json_str(text))
    except ValueError as error:
        raise RuleError(f"not valid Cedar: {error}", document.stray_in(text)) from None
    if parsed["templates"]:
        raise RuleError("a template (`?principal`, `?resource`) is never linked, so it would forbid nothing")
    (tree,) = parsed["staticPolicies"].values()
    if tree["effect"] != "forbid":
        raise RuleError(
            "`permit` is refused: rules only take away, and the policy's grants are the most that a task may do",
            "grant it in the policy; for an exception to a `forbid`, use `unless`",
        )
    notes = tree.get("annotations", {})
    if unknown := next((note for note in notes if note != "ask" and nearest(note, ["ask"])), None):
        raise RuleError(f"`@{unknown}` means nothing here; did you mean `@ask`?")
    entities = set(_entities(tree))
    for kind, name in entities:
        _check_entity(kind, name, tools)
    resource = tree["resource"]["entity"]["id"] if tree["resource"]["op"] == "==" else None
    if resource and resource in tools and ("Tool", resource) in entities:
        _check_operation(tree["action"], resource, tools[resource])
    read: set[tuple[str, ...]] = set()
    for condition in tree["conditions"]:
        read.update(_paths(condition["body"], 1 if condition["kind"] == "when" else -1))
    for path in read:
        _check_path(path)
    subjects = {name: tool for name, tool in tools.items() if resource in (None, name)}
    _check_scope(tree, read)
    conditions.check(tree["conditions"], _choices(subjects))
    return Rule(
        name=notes.get("id") or place,
        text=text,
        asks="ask" in notes,
        reason=notes.get("ask") or notes.get("reason"),
        resource=resource,
        arguments={path[1]: _kind(path[1], subjects) for path in read if path[0] == "args" and len(path) > 1},
        reads_requests=("Action", "network.request") in entities or any(path[0] == "request" for path in read),
        names=frozenset((*entities, *conditions.names(tree["conditions"]))),
    )


def _with_image_in_full(match: re.Match[str]) -> str:
    """Give an image in a registry the name that the gate knows it by, so that any spelling of it matches."""
    with contextlib.suppress(ValueError):
        return f'Image::"{UntrustedName.read(match[1])}"'
    return match[0]


def check_names(checked: Checked, known: Mapping[str, Collection[str]], origin: str) -> None:
    """Refuse a near miss of a name in the policy. Other unknown names pass, as several policies may share the rules."""
    for rule in checked.rules:
        for kind, name in sorted(rule.names):
            if match := misspelt(name, known.get(kind, ())):
                problem = f"the rule {rule.name} names `{clipped(name, 100)}`, which the policy does not have"
                raise PolicyError(f"{origin}: {problem}", fix=f"write `{match}`")


def _choices(tools: Mapping[str, Tool]) -> dict[str, list[object]]:
    """Return the values that each argument may have, in any of these tools."""
    found: dict[str, list[object]] = {}
    for tool in tools.values():
        for name, argument in tool.args.items():
            found.setdefault(name, []).extend(argument.choices or ())
    return found


def _check_scope(tree: Node, read: Collection[tuple[str, ...]]) -> None:
    """Refuse a rule that tests only fields which its actions lack. Cedar would accept it, and find `has` false."""
    named = {name for _, name in _entities(tree["action"])} or set(ACTIONS)
    kinds = {kind for kind, _ in _entities(tree["resource"])}
    actions = {name: ACTIONS[name] for name in named if not kinds or ACTIONS[name].resource in kinds}
    present = {"labels", "time", *(field for action in actions.values() for field in action.context)}
    if not actions.keys().isdisjoint(TOOL_OPERATIONS):
        present.add("args")
    tested = {path[0] for path in read}
    if actions and tested and tested.isdisjoint(present):
        field = min(tested)
        having = [name for name, action in ACTIONS.items() if field in action.context] or TOOL_OPERATIONS
        raise RuleError(f"nothing that this rule covers has `context.{field}`", f"name one of {', '.join(having)}")


def _entities(node: Node) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and node.keys() == {"type", "id"} and isinstance(node["id"], str):
        yield node["type"], node["id"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _entities(child)


def _check_entity(kind: str, name: str, tools: Mapping[str, Tool]) -> None:
    if kind == "Action" and name in tools and name not in ACTIONS:
        raise RuleError(f"`{name}` is a tool, not an action", f'write `resource == Tool::"{name}"`')
    if kind == "Action" and name not in ACTIONS:
        raise RuleError(f"`{name}` is not an action{did_you_mean(name, ACTIONS)}", f"choose from {', '.join(ACTIONS)}")
    if kind == "Tool" and name not in tools and (match := nearest(name, tools, likeness=0.85)):
        raise RuleError(f"no tool is called `{name}`; did you mean `{match}`?")
    if kind == "Wall" and name not in WALLS:
        raise RuleError(f"`{name}` is not a wall{did_you_mean(name, WALLS)}", f"choose from {', '.join(WALLS)}")
    if kind == "File" and (fix := conditions.fix_for_file(name)):
        raise RuleError(f"no file is ever called `{name}`", fix)
    if kind in ("Tool", "Secret", "Memory", "Server") and "*" in name:
        raise RuleError(f"`*` is no wildcard in the name `{name}`", f"name each one, or write `resource is {kind}`")
    if kind == "Image":
        try:
            full = ImageName.read(name, "/")
        except ValueError as error:
            raise RuleError(str(error), "name each image, or write `resource is Image`") from None
        if full != name:
            raise RuleError(f"images are compared by their full names, so write `{full}`")
    if kind == "Host":
        try:
            normal = hosts.normalise(name)
        except ValueError:
            raise RuleError(f"`{name}` is not one host", "use `context.host like` and `context.port`") from None
        if normal != name:
            raise RuleError(f"hosts are compared in their normal form, so write `{normal}`")


def _check_operation(action: Node, name: str, tool: Tool) -> None:
    if (named := {each for _, each in _entities(action)}) and tool.operation not in named:
        raise RuleError(f"the operation of `{name}` is {tool.operation}, so this rule would never apply")


def _check_path(path: tuple[str, ...]) -> None:
    known = _FIELDS.get(path[:-1])
    if known is not None and path[-1] not in known:
        raise RuleError(f"`context.{'.'.join(path)}` does not exist{did_you_mean(path[-1], known)}")
    if known is None and path[:-1] != ("args",):
        raise RuleError(f"`context.{'.'.join(path[:-1])}` has no fields")


def _kind(name: str, tools: Mapping[str, Tool]) -> str:
    declared = [tool.kinds() for tool in tools.values()]
    kinds = {kind for each in declared if (kind := each.get(name))}
    if len(kinds) > 1:
        raise RuleError(
            f"`{name}` is a {' and a '.join(sorted(kinds))} in different tools", "name one tool in the scope"
        )
    if not kinds:
        hint = did_you_mean(name, {other for each in declared for other in each} - {name})
        raise RuleError(
            f"no tool that this rule covers gives the type of an argument `{name}`{hint}",
            f'declare it under the tool, as in `args.{name} = {{ type = "string" }}`',
        )
    return kinds.pop()


def _paths(node: Node, sign: int) -> Iterator[tuple[str, ...]]:
    """Yield the path of each context field that an expression reads, and check its tests of labels.

    `sign` is 1 if the expression being true makes the rule forbid, -1 if being false does, and 0 if either may.
    """
    ((operator, parts),) = node.items()
    if operator == "has":
        if (path := field_of(parts["left"])) is None:
            raise RuleError("only the context has fields to test with `has`")
        path += (parts["attr"],) if isinstance(parts["attr"], str) else tuple(parts["attr"])
        yield from (path[: end + 1] for end in range(len(path)))
    elif operator in ("contains", "containsAny", "containsAll", "isEmpty") and _is_labels(parts):
        _check_labels(parts.get("right"), -sign if operator == "isEmpty" else sign)
    elif (path := field_of(node)) is not None:
        if path in ((), ("labels",), ("args",)):
            raise RuleError("read the context field by field, and test labels with `context.labels.contains(...)`")
        yield from (path[: end + 1] for end in range(len(path)))
    elif operator not in ("Value", "Var"):
        for name, child in parts.items() if isinstance(parts, dict) else enumerate(parts):
            if isinstance(child, dict):
                if operator in ("&&", "||") or (operator == "if-then-else" and name != "if"):
                    yield from _paths(child, sign)
                else:
                    yield from _paths(child, -sign if operator == "!" else 0)


def _is_labels(parts: Node) -> bool:
    return field_of(parts.get("left") or parts["arg"]) == ("labels",)


def _check_labels(tested: Node, sign: int) -> None:
    if sign != 1:
        raise RuleError(
            "this rule could stop forbidding once the task gains a label, and labels only take away",
            "test for a label under `when`, with no `!`",
        )
    for each in tested.get("Set", [tested]) if tested else ():
        if (label := each.get("Value")) not in LABELS:
            raise RuleError(f'the labels are "private" and "untrusted"{did_you_mean(str(label), LABELS)}')
