"""What a task holds, and the order that stops it."""

from typing import NamedTuple, Protocol, runtime_checkable


class Closable(Protocol):
    def close(self) -> None: ...


class Member(Protocol):
    """A sandbox or a child task."""

    def wind_down(self) -> None: ...

    def kill(self, cause: str) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Walled(Member, Protocol):
    def freeze(self) -> None: ...

    def cut_off(self) -> None: ...


class StopOrder(NamedTuple):
    #: "stopped" or "quarantined".
    outcome: str
    by: str
