"""For tests that widen a running task."""

import pytest

from immure import ImmureError
from immure.runtime.supervisor import Supervisor
from support import PYTHON, record

#: It fetches each URL that it reads, and prints the body or the error.
_CLIENT = """
import sys, urllib.request
for url in sys.stdin:
    try:
        opener = urllib.request.build_opener()
        print(opener.open(url.strip(), timeout=30).read().decode().strip(), flush=True)
    except OSError as error:
        print("failed:", error, flush=True)
"""


class Client:
    """One process in a sandbox, which lives until that ends."""

    def __init__(self, box):
        self._process = box.spawn([PYTHON, "-c", _CLIENT])
        self._chunks = self._process.stream()

    def get(self, url):
        self._process.write(f"{url}\n")
        line = ""
        while not line.endswith("\n"):
            line += next(self._chunks).decode()
        return line.strip()


def allow(task, host):
    return Supervisor(task.id).call("allow", host=host)


def publish(task, port):
    return Supervisor(task.id).call("publish", port=str(port))


def refusal(widen, task, argument):
    """Return the error of a widening that must fail, and must change neither the policy nor the record."""
    before = task.policy, len(record(task.id))
    with pytest.raises(ImmureError) as raised:
        widen(task, argument)
    assert (task.policy, len(record(task.id))) == before
    return raised.value
