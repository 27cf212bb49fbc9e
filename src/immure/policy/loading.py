"""Read several policy files as the data of one policy."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from immure.errors import PolicyError
from immure.policy import schema
from immure.policy.joins import Conflict
from immure.policy.sections.network import check_claims


def read_together(
    documents: Sequence[tuple[str, Mapping[str, Any]]], model: Any
) -> tuple[dict[str, Any], list[tuple[str, ...]]]:
    """Merge policy files, given as (name, data). Also returns, for each file, the MCP servers that it introduces."""
    total: dict[str, Any] = {}
    servers = []
    for name, written in documents:
        data = _plain(written, _part_model(model), name)
        servers.append(tuple(each for each in data.get("mcp", ()) if each not in total.get("mcp", ())))
        try:
            total = model.join(total, data, "") if total else data
        except Conflict as conflict:
            raise PolicyError(f"{name}: {conflict}", fix="say it in one file, or the same in both") from None
    return total, servers


@functools.cache
def _part_model(model: Any) -> Any:
    """Return the policy type without cross-table checks: one file may use a secret or image that another defines."""
    fields = [
        (each.name, each.type, msgspec.field(default=each.default, default_factory=each.default_factory))  # type: ignore[call-overload]
        for each in msgspec.structs.fields(model)
        if each.name not in model.internal
    ]
    return msgspec.defstruct("Part", fields, bases=(schema.Section,), frozen=True)


def _plain(data: Mapping[str, Any], model: Any, origin: str) -> dict[str, Any]:
    """Check one file, and return its data with absolute paths and no shorthand."""
    part = schema.convert(data, model, base=os.path.dirname(os.path.abspath(origin)), origin=origin)
    try:
        check_claims(part.network, part.publish)
    except ValueError as error:
        raise PolicyError(f"{origin}: {error}") from None
    plain: dict[str, Any] = _with_stated_defaults(schema.to_plain(part), data)
    return plain


def _with_stated_defaults(plain: Any, written: Any) -> Any:
    """Restore the keys that a file explicitly sets to their defaults, since those override an earlier file too."""
    if isinstance(plain, dict) and isinstance(written, Mapping):
        return dict(written) | {key: _with_stated_defaults(value, written.get(key)) for key, value in plain.items()}
    if isinstance(plain, list) and isinstance(written, list) and len(plain) == len(written):
        return [*map(_with_stated_defaults, plain, written)]
    return plain
