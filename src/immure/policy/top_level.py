"""How two policies are compared on their top-level keys, such as `isolation`, `image` and `rules`.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from immure.policy.cedar.rules import without_layout
from immure.policy.keys import LAYERED, ROOT_ONLY, Finding, Key, NodeUse, Pair, node_path, when
from immure.policy.sections.image import ImageName
from immure.policy.values import WALLS


def _is_weaker(wall: str, other: str) -> bool:
    return WALLS.index(wall) < WALLS.index(other)


def _stronger_wall(earlier: str, later: str, key: str) -> str:
    return max(earlier, later, key=WALLS.index)


def _wall_within(pair: Pair[Any]) -> Iterator[str]:
    wall, _ = pair.values
    if wall and _is_weaker(wall, pair.old.weakest_wall):
        yield f"{pair.comparison.old_name} accepts no wall weaker than `{pair.old.weakest_wall}`"


def _min_isolation_widens(pair: Pair[Any]) -> Iterator[str]:
    if _is_weaker(pair.new.weakest_wall, pair.old.weakest_wall):
        yield f"its weakest wall is now `{pair.new.weakest_wall}`"
    if pair.old.min_isolation not in (None, WALLS[0]) and not pair.new.min_isolation:
        yield "a flag can now choose a weaker wall"


def _image_widens(pair: Pair[Any]) -> Iterator[str]:
    if pair.new.image != pair.old.image:
        new, old = (f"the image {image}" if image else "the host's programs" for image in pair.values)
        yield f"it has {new}; it had {old}"


def _image_on_node(image: ImageName | None, key: str) -> list[NodeUse]:
    return node_path(image.path if image else None, key)


def _user_widens(pair: Pair[Any]) -> Iterator[str]:
    if pair.new.image == pair.old.image and pair.new.user != pair.old.user:
        yield f"it runs as {pair.new.user or 'the default user'}; it ran as {pair.old.user or 'the default user'}"


def _trusted_widens(pair: Pair[Any]) -> Iterable[str]:
    if any(tool.trusted_arguments for tool in pair.new.tools.values()):
        yield from pair.comparison.reach.trusted_values(pair.new, pair.old)


def _trusted_within(pair: Pair[Any]) -> Iterator[str]:
    if pair.comparison.is_ceiling and pair.old.trusted is not None:
        for value in pair.new.trusted or ():
            if value not in pair.old.trusted:
                yield f"{pair.comparison.old_name} does not trust {value!r}"


def _other_trusted(pair: Pair[Any]) -> Iterator[Finding]:
    new, root = pair.new.trusted, pair.comparison.root.trusted
    if new is not None and (root is None or set(new) != set(root)):
        yield pair.defines("the trusted values")


def _rules_widen(pair: Pair[Any]) -> Iterator[str]:
    kept = {without_layout(rule.text) for rule in pair.new.checked_rules()}
    for rule in pair.old.checked_rules():
        if without_layout(rule.text) not in kept:
            yield f"the rule {rule.name} is changed or gone"


def _agent_widens(pair: Pair[Any]) -> Iterator[str]:
    is_named = any("Agent::" in without_layout(rule.text) for rule in pair.old.checked_rules())
    if is_named and pair.new.agent != pair.old.agent:
        yield "the agent has changed, and a rule names one"


ISOLATION = Key(when(_is_weaker, "its wall is now `{new}`"), _wall_within)
MIN_ISOLATION = Key(_min_isolation_widens, _wall_within, _stronger_wall)
_OTHER_IMAGE = when(lambda new, old: new not in (None, old), "{outer} does not have this image")
IMAGE = Key(_image_widens, _OTHER_IMAGE, portable=_image_on_node)
USER = Key(_user_widens, "It is checked once the image's accounts can be read.")
PURPOSE = Key("`trusted` compares the values that it names.", "Only the root task's counts.")
TRUSTED = Key(_trusted_widens, _trusted_within, root_only=_other_trusted)
RULES = Key(_rules_widen, LAYERED, portable="The text of the rules travels with the policy.")
AGENT = Key(_agent_widens, ROOT_ONLY, root_only=when(operator.ne, "the task is `{old}`, and that cannot change"))
