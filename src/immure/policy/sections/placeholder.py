"""`[secrets.NAME.placeholder]`: the shape of the dummy value that a sandbox gets, for a client that checks it."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

import msgspec

from immure.policy import joins
from immure.policy.keys import Harmless, Key, PolicySection

_MAX_TEMPLATE = 8 << 10
_REFERENCE = r"\$\$|\$\{(\w+)\}"
_SHAPE = Key(Harmless("A placeholder is worth the same in any shape."), join=joins.require_equal)


class JsonTemplate(str):
    """The text of a JSON object, in whose strings `${name}` stands for a value."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or len(value) > _MAX_TEMPLATE:
            raise ValueError(f"expected a string of at most {_MAX_TEMPLATE >> 10}K that holds a JSON object")
        if "$" in re.sub(_REFERENCE, "", value):
            raise ValueError("a `$` must begin `${name}`; write `$$` for the sign itself")
        template = cls(value)
        try:
            msgspec.json.decode(template.filled(dict.fromkeys(template.names, "x")), type=dict)
        except (ValueError, RecursionError):
            raise ValueError("expected a JSON object, with each `${name}` inside a string") from None
        return template

    @property
    def names(self) -> list[str]:
        return [name for name in re.findall(_REFERENCE, self) if name]

    def filled(self, values: Mapping[str, str]) -> str:
        escaped = {name: msgspec.json.encode(value)[1:-1].decode() for name, value in values.items()}
        return re.sub(_REFERENCE, lambda found: escaped[found[1]] if found[1] else "$", self)


class Placeholder(PolicySection, frozen=True):
    prefix: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.-]{0,64}\Z"), _SHAPE] = ""
    #: The number of characters after the prefix.
    length: Annotated[Annotated[int, msgspec.Meta(ge=24, le=4096)] | None, _SHAPE] = None
    #: If set, the placeholder is a JSON Web Token with these claims.
    claims: Annotated[JsonTemplate | None, _SHAPE] = None
