"""The blocking, asyncio and cluster sandboxes take the same calls."""

import inspect

import pytest

from immure import AsyncSandbox, Sandbox
from immure.api.protocols import AnySandbox
from immure.cluster.remote import RemoteSandbox

MEMBERS = [name for name in vars(AnySandbox) if not name.startswith("_")]


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox, RemoteSandbox])
@pytest.mark.parametrize("name", MEMBERS)
def test_each_sandbox_has_each_member_with_the_same_parameters(kind, name):
    wanted = getattr(AnySandbox, name)
    if not isinstance(wanted, property):
        assert parameters(getattr(kind, name)) == parameters(wanted)
    else:
        assert hasattr(kind, name) or name in inspect.get_annotations(kind)
