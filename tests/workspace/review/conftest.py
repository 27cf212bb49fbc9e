import os
import tempfile

import pytest
from support.reviewing import outside

from immure.workspace import trees


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A few files that are in no repository, as the current folder."""
    (top := tmp_path / "folder").mkdir()
    monkeypatch.chdir(top)
    outside(
        "mkdir -p src/deep docs; for name in a b src/c src/deep/d docs/e; do echo $name > $name; done; ln -s a link"
    )
    return top


@pytest.fixture(params=["one file system", "two file systems"])
def state_anywhere(request, monkeypatch):
    """The state folder beside the workspace, and then where no hard link or rename can reach it."""
    if request.param == "one file system":
        yield
        return
    state = tempfile.mkdtemp(dir="/dev/shm")
    try:
        try:
            os.setxattr(state, "user.test", b"")
        except OSError:
            pytest.skip("needs extended attributes on tmpfs, from Linux 6.6")
        monkeypatch.setenv("IMMURE_HOME", state)
        yield
    finally:
        trees.remove(state)
