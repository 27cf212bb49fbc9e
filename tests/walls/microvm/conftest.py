import contextlib

import pytest
from support.machines import EMULATED

from immure import Sandbox


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sandbox(give_guest):
    """Opens an emulated micro-VM, from the sections of a policy."""
    with contextlib.ExitStack() as stack:
        yield lambda **sections: stack.enter_context(Sandbox({**EMULATED, **sections}))
