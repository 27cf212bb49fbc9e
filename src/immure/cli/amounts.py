"""Read the sizes and durations that flags give."""

from typing import TypeVar

from immure.errors import ImmureError
from immure.policy.values import Duration, Size

V = TypeVar("V", Size, Duration)


def read_amount(flag: str, kind: type[V], text: str) -> V:
    try:
        return kind.read(text)
    except ValueError as error:
        raise ImmureError(f"{flag}: {error}") from None
