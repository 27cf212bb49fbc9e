import os
import threading
import time

import pytest

from immure.state import sqlite


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_waits_until_other_threads_have_left_sqlite():
    has_entered, events = threading.Event(), []

    def use():
        with sqlite.connect(":memory:"):
            has_entered.set()
            time.sleep(0.2)
            events.append("left")

    (thread := threading.Thread(target=use)).start()
    has_entered.wait()
    if (child := os.fork()) == 0:
        with sqlite.connect(":memory:"):
            os._exit(0 if events == ["left"] else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
