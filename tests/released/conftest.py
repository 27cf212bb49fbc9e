import json

import pytest

from released.archives import FIXTURES, ORIGIN, unpack


@pytest.fixture
def restore(tmp_path, monkeypatch):
    """Unpacks a fixture into `tmp_path`, makes it the state folder, and returns what the released version printed."""

    def restore(name):
        unpack(FIXTURES / f"{name}.tar.xz", tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("IMMURE_HOME", str(tmp_path / "state"))
        monkeypatch.chdir(tmp_path / "project")
        printed = FIXTURES / f"{name}.json"
        return json.loads(printed.read_text().replace(ORIGIN, str(tmp_path))) if printed.exists() else None

    return restore
