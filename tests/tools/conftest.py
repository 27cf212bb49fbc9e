import contextlib

import pytest

from immure import Task


@pytest.fixture
def granting():
    """Starts a task from its tools. Each writes, unless its table says otherwise."""
    with contextlib.ExitStack() as stack:

        def start(purpose="", approver=None, files=None, **tools):
            tools = {name: {"operation": "write", **table} for name, table in tools.items()}
            policy = {"purpose": purpose, "tools": tools, "files": files or {}}
            return stack.enter_context(Task(policy, approver=approver))

        yield start
