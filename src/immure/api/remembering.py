"""`task.memory`, for either API."""

from immure.api.lifetime import Lifetime
from immure.memory.access import Access
from immure.memory.store import Entry
from immure.steps import await_on, block_on


def access_of(task: Lifetime) -> Access:
    task.require_ours()
    chain, above = [task.record.task], task.parent
    while above:
        chain, above = [above.record.task, *chain], above.parent
    return Access(task.gate, chain, task.note)


class _Handle:
    def __init__(self, task: Lifetime, keeps: object) -> None:
        self._task = task
        self._keeps = keeps  # A task ends when nothing refers to it.


def _text(value: str) -> str:
    if value is None:  # Which would remove the entry.
        raise TypeError("a value is a str, not None")
    return value


class Memory(_Handle):
    """Texts by namespace and key. Reading one gives the task the labels that its writer had."""

    def read(self, namespace: str, key: str) -> Entry | None:
        """Raises `Denied` if the namespace is not granted, or the entry has been tampered with."""
        return block_on(access_of(self._task).read(namespace, key))

    def search(self, namespace: str, containing: str = "") -> list[Entry]:
        """The entries whose key or value has this text, in any case. It gives the labels of the whole namespace."""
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
