import json
from typing import NamedTuple

import pytest

from immure import cli


class Done(NamedTuple):
    status: int
    out: str
    err: str


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value, default=str)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The current folder, with a few folders to grant."""
    for name in ("work/sub", "work/keys", "data/inner", "other"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def filed(here):
    """Writes a policy as a file."""

    def write(policy, name="policy.toml"):
        (here / name).write_text("".join(f"{key} = {_toml(value)}\n" for key, value in policy.items()))
        return str(here / name)

    return write


@pytest.fixture
def radius(filed, capsys):
    """Runs the command in this process. With None for a policy, it has only the flags."""

    def run(policy, *flags):
        status = cli.main(["radius", *([] if policy is None else [filed(policy)]), *map(str, flags)])
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def measured(radius):
    def run(policy, *flags):
        done = radius(policy, "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run
