"""`[memory]`: the namespaces that a task may read, and those that it may write."""

from immure.policy.schema import Section
from immure.policy.tools import read_name
from immure.policy.values import Table


class Namespace(Section, frozen=True):
    read: bool = False
    write: bool = False
    #: The one that all agents have under this name, and not the agent's own.
    shared: bool = False

    def __post_init__(self) -> None:
        if not (self.read or self.write):
            raise ValueError("it grants nothing; set `read = true`, `write = true` or both")

    def covers(self, inner: "Namespace", access: str) -> bool:
        return bool(getattr(self, access)) and self.shared == inner.shared


class Namespaces(Table[Namespace]):
    section, most, read_name = Namespace, 100, staticmethod(read_name)
