"""A cached property is computed once, and one instance's computation holds up no other's."""

import threading
from concurrent.futures import ThreadPoolExecutor

from immure.caching import cached_property


class Holder:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()


def test_it_is_computed_once():
    holder = Holder(object)
    assert holder.value is holder.value


def test_a_slow_instance_holds_up_no_other():
    began, release = threading.Event(), threading.Event()
    slow = Holder(lambda: began.set() or release.wait(20))
    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(lambda: slow.value)
        assert began.wait(20)
        Holder(release.set).value  # noqa: B018
        assert waited.result()
