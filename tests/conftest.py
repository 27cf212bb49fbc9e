import os

import pytest
from hypothesis import HealthCheck, settings
from support import SYSTEM_PATH, git

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a HOME, a state folder and an environment of its own."""
    folder = tmp_path_factory.mktemp("home")
    (folder / ".gitconfig").write_text(
        "[user]\n\tname = Test User\n\temail = user@example.com\n[init]\n\tdefaultBranch = main\n"
    )
    for name in list(os.environ):
        if not name.startswith("PYTEST_") and name != "CI":
            monkeypatch.delenv(name)
    state = tmp_path_factory.mktemp("state")
    for name, value in {"HOME": folder, "IMMURE_HOME": state, "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}.items():
        monkeypatch.setenv(name, str(value))
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A git repository with one commit, as the current folder."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "README").write_text("hello\n")
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "First")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(params=["container"])
def wall(request):
    """The contract suite runs once for each wall."""
    return request.param


def _no_skips_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))
