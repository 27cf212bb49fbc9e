"""The real coding agents that `make agents` installs. They call their makers, so run them only on an island."""

import os
from pathlib import Path

import pytest

from support.island import is_an_island

_BUILD = Path(__file__).parents[2] / "build/agents"
#: The variable with each agent's key, the one with its base URL, and the path that such a URL has.
VARIABLES = {
    "claude": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", ""),
    "codex": ("OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", ""),
    "opencode": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/v1"),
    "aider": ("OPENAI_API_KEY", "OPENAI_API_BASE", "/v1"),
}
KEY = "sk-dummy-key-that-stays-outside-0123456789abcdef"


def need_agent(name):
    """Return the path of an agent's program. The test skips without it."""
    program = _BUILD / ("aider/bin" if name == "aider" else "node/node_modules/.bin") / name
    if not program.exists():
        pytest.skip(f"needs {name}: run `make agents`")
    return program


def use_agent(name, monkeypatch, model=None):
    """Put an agent on PATH. With a `MockModel`, also set its base URL to that, and its key to `KEY`."""
    assert is_an_island(), "an agent calls its maker, so it is only for a test on an island"
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{need_agent(name).parent}")
    if model:
        key, url, path = VARIABLES[name]
        monkeypatch.setenv(key, KEY)
        monkeypatch.setenv(url, model.url("127.0.0.1", path))
