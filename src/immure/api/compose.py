"""What `task.compose` returns."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from immure.api.base import Operations, TaskHandle
from immure.runtime.compose.running import RunningProject


class _Handle(Protocol):
    def _attach(self, task: Any, operations: Operations, *, owns_task: bool) -> None: ...


Box = TypeVar("Box", bound=_Handle)


class Services(Mapping[str, Box]):
    """The sandboxes of a compose file's services, by name. They end with their task, or each with its own `close`."""

    def __init__(self, task: TaskHandle, kind: type[Box], project: RunningProject) -> None:
        self._project = project
        self._boxes = {name: kind.__new__(kind) for name in project.services}
        for name, box in self._boxes.items():
            box._attach(task, project.services[name].operations, owns_task=False)
        #: The name of the default service, which is also the first.
        self.default = project.default

    def __getitem__(self, name: str) -> Box:
        return self._boxes[self._known(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._boxes)

    def __len__(self) -> int:
        return len(self._boxes)

    def logs(self, name: str) -> str:
        """Return the last megabyte of what a service's command has written, to either stream."""
        return self._project.services[self._known(name)].logs()

    def close(self) -> None:
        """End every service, and leave the task running. It blocks until they have ended."""
        self._project.close()

    def _known(self, name: str) -> str:
        if name not in self._boxes:
            raise KeyError(f"there is no service {name!r}; choose from {', '.join(self._boxes)}")
        return name

    def __repr__(self) -> str:
        return f"<Services {', '.join(self._boxes)}>"
