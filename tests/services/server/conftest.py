import contextlib

import pytest
from support.serving import Server


@pytest.fixture
def serve():
    """Starts a server on the test's own state folder."""
    pytest.importorskip("uvicorn")
    with contextlib.ExitStack() as stack:
        yield lambda *options, **more: stack.enter_context(Server(*options, **more))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One for the whole module, with a state folder of its own."""
    pytest.importorskip("uvicorn")
    with Server("--largest-file", "8M", folder=tmp_path_factory.mktemp("server")) as running:
        yield running
