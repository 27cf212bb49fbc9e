"""A cached property that takes no lock.

Before Python 3.12, `functools.cached_property` holds one lock for every instance of a class. One task's slow
computation would then hold up all the others, and a fork at that moment would leave the lock held in the child.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """Compute an attribute on first use. Threads that race may each compute it, and all get the first result."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            raise AttributeError(f"{self._compute.__name__} belongs to an instance")
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
