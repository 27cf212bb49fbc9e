"""The blocking, asyncio and cluster sandboxes take the same calls."""

import inspect

import pytest

from immure import AsyncProcess, AsyncSandbox, Process, Sandbox
from immure.api.aio import AsyncFiles
from immure.api.protocols import AnySandbox
from immure.api.sync import Files
from immure.cluster.remote import RemoteFiles, RemoteProcess, RemoteSandbox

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


@pytest.mark.parametrize("kinds", [(Process, AsyncProcess, RemoteProcess), (Files, AsyncFiles, RemoteFiles)])
def test_processes_and_files_have_the_same_methods_everywhere(kinds):
    blocking, *others = (
        {name: parameters(each) for name, each in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
        for kind in kinds
    )
    assert others == [blocking, blocking]
