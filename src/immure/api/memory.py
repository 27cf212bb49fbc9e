"""`task.memory`, the key-value store that outlasts a task, for the blocking and asyncio APIs."""

from immure.memory.access import MemoryAccess
from immure.memory.store import Entry
from immure.runtime.task import TaskRuntime
from immure.steps import await_on, block_on


def access_of(task: TaskRuntime) -> MemoryAccess:
    task.require_ours()
    chain, above = [task.record.task], task.parent
    while above:
        chain, above = [above.record.task, *chain], above.parent
    return MemoryAccess(task.gate, chain, task.note)


class _Handle:
    def __init__(self, task: TaskRuntime, keeps: object) -> None:
        self._task = task
        self._keeps = keeps  # Keeps the task alive: it is closed once garbage-collected.


def _text(value: str) -> str:
    if value is None:  # The store takes None as a request to remove the entry.
        raise TypeError("a value is a str, not None")
    return value


class Memory(_Handle):
    """Text entries, by namespace and key. Reading an entry gives the task the labels that its writer had."""

    def read(self, namespace: str, key: str) -> Entry | None:
        """Return an entry, if any. Raises `Denied` if the namespace is not granted, or the entry was tampered with."""
        return block_on(access_of(self._task).read(namespace, key))

    def search(self, namespace: str, containing: str = "") -> list[Entry]:
        """Return the entries whose key or value has this text, ignoring case. The task gets the namespace's labels."""
        return block_on(access_of(self._task).search(namespace, containing))

    def write(self, namespace: str, key: str, value: str) -> None:
        block_on(access_of(self._task).write(namespace, key, _text(value)))

    def remove(self, namespace: str, key: str) -> None:
        block_on(access_of(self._task).write(namespace, key, None))


class AsyncMemory(_Handle):
    """`Memory` for asyncio."""

    async def read(self, namespace: str, key: str) -> Entry | None:
        return await await_on(access_of(self._task).read(namespace, key))

    async def search(self, namespace: str, containing: str = "") -> list[Entry]:
        return await await_on(access_of(self._task).search(namespace, containing))

    async def write(self, namespace: str, key: str, value: str) -> None:
        await await_on(access_of(self._task).write(namespace, key, _text(value)))

    async def remove(self, namespace: str, key: str) -> None:
        await await_on(access_of(self._task).write(namespace, key, None))
