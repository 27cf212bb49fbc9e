"""Read a GraphQL request as a plain tree of fields, with its fragments and variables put in place.

Whatever two servers might read differently is refused. Directives are ignored, so every field counts as asked for.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import graphql
from graphql import language

T = TypeVar("T")

_MAX_BODY, _MAX_QUERY, _MAX_TOKENS, _MAX_FIELDS, _MAX_DEPTH = 1 << 20, 100_000, 10_000, 5000, 40
#: Parsers disagree about escapes, block strings, and which control characters end a comment.
_AMBIGUOUS = re.compile(r'\\|"""|\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029]')


class Field(NamedTuple):
    name: str
    #: The field's name in the response, which is its alias if it has one.
    key: str
    arguments: dict[str, Any]
    children: list["Field"]


class Operation(NamedTuple):
    #: "query", "mutation" or "subscription".
    kind: str
    fields: list[Field]


def read(body: bytes) -> Operation:
    """Return the one operation in a JSON body. Raises ValueError."""
    if len(body) > _MAX_BODY:
        raise ValueError(f"it is longer than {_MAX_BODY >> 20} MiB")
    try:
        request = json.loads(body.decode(), object_pairs_hook=_without_repeats)
        if not (isinstance(request, dict) and request.keys() <= {"query", "variables", "operationName"}):
            raise ValueError("it must be one object, with `query`, and perhaps `variables` and `operationName`")
        query, variables = request.get("query"), request.get("variables") or {}
        if not (isinstance(query, str) and isinstance(variables, dict) and len(query) <= _MAX_QUERY):
            raise ValueError(
                f"`query` must be a string of at most {_MAX_QUERY:,} characters, and `variables` an object"
            )
        if _AMBIGUOUS.search(query):
            raise ValueError("its query has an escape, a block string or a control character; use a variable")
        return _Expander(graphql.parse(query, no_location=True, max_tokens=_MAX_TOKENS), variables).operation
    except (graphql.GraphQLError, json.JSONDecodeError, UnicodeError, RecursionError):
        raise ValueError("it is not a GraphQL request in JSON, or is too large") from None


def _without_repeats(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    listed = list(pairs)
    if len(found := dict(listed)) < len(listed):
        raise ValueError("it gives one name twice")
    return found


class _Expander:
    def __init__(self, document: language.DocumentNode, given: dict[str, Any]) -> None:
        fragments = [each for each in document.definitions if isinstance(each, language.FragmentDefinitionNode)]
        others = [each for each in document.definitions if not isinstance(each, language.FragmentDefinitionNode)]
        if len(others) != 1 or not isinstance(operation := others[0], language.OperationDefinitionNode):
            raise ValueError("it must have exactly one operation")
        self._fragments = _without_repeats((each.name.value, each.selection_set) for each in fragments)
        self._variables: dict[str, Any] = {}
        self._room = _MAX_FIELDS
        defaults = _without_repeats(
            (each.variable.name.value, self._value(each.default_value)) for each in operation.variable_definitions or ()
        )
        self._variables = {name: given.get(name, default) for name, default in defaults.items()}
        self.operation = Operation(operation.operation.value, list(self._fields(operation.selection_set, 0)))

    def _fields(self, selections: language.SelectionSetNode | None, depth: int) -> Iterator[Field]:
        for each in selections.selections if selections else ():
            self._spend(depth)
            if isinstance(each, language.FieldNode):
                arguments = _without_repeats((one.name.value, self._value(one.value)) for one in each.arguments or ())
                children = list(self._fields(each.selection_set, depth + 1))
                yield Field(each.name.value, (each.alias or each.name).value, arguments, children)
            elif isinstance(each, language.InlineFragmentNode):
                yield from self._fields(each.selection_set, depth + 1)
            elif isinstance(each, language.FragmentSpreadNode) and each.name.value in self._fragments:
                yield from self._fields(self._fragments[each.name.value], depth + 1)
            else:
                raise ValueError("it uses a fragment that it does not define")

    def _spend(self, depth: int) -> None:
        self._room -= 1
        if self._room < 0 or depth > _MAX_DEPTH:
            raise ValueError(f"with its fragments it has over {_MAX_FIELDS:,} fields and values, or is nested too deep")

    def _value(self, node: language.ValueNode | None) -> Any:
        self._spend(0)
        if isinstance(node, language.VariableNode):
            return self._variables.get(node.name.value)
        if isinstance(node, language.ObjectValueNode):
            return _without_repeats((each.name.value, self._value(each.value)) for each in node.fields)
        if isinstance(node, language.ListValueNode):
            return [self._value(each) for each in node.values]
        return graphql.value_from_ast_untyped(node) if node else None
