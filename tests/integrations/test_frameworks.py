"""Frameworks might call out, so they are imported only by the `checks_` files, and those run on an island."""

import importlib.util
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from integrations.manual import listed_exceptions
from support import need
from support.island import on_an_island
from support.processes import finish

QUIET = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}
#: These expect of `glob` and `write` what deepagents itself rules out.
AGAINST_THE_CONTRACT = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


def needs(*packages):
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def outcomes(file, folder, *options):
    """The names of a file's tests that passed, with their classes; and why each other one failed. None may skip."""
    report = folder / "report.xml"
    done = finish(
        *(sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *options),
        *(f"--basetemp={folder}/tests", f"--junitxml={report}", Path(__file__).with_name(file)),
        cwd=folder,
        env=os.environ | QUIET | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    tree = ElementTree.parse(report)
    assert tree.findall(".//skipped") + tree.findall(".//error") == [], done.stdout
    passed = [f"{case.get('classname')}.{case.get('name')}" for case in tree.iter("testcase") if not len(case)]
    return passed, {case.get("name"): case.findtext("failure") for case in tree.iter("testcase") if len(case)}


@needs("inspect_ai")
@on_an_island
def test_the_provider_passes_inspects_suite_and_runs_an_eval(tmp_path):
    need("ps")  # Without it, the suite's checks for surviving processes would pass unseen.
    passed, failed = outcomes("checks_inspect.py", tmp_path)
    assert not failed, "\n".join(failed.values())
    assert any("self_check" in name for name in passed)


@needs("deepagents", "langchain_tests")
@on_an_island
def test_the_backend_fails_langchains_suite_only_where_the_manual_says(tmp_path):
    marks = "markers=benchmark\nvcr"  # The package's other suites use these, and are imported with it.
    options = "-p", "pytest_asyncio.plugin", "--asyncio-mode=auto", "-o", marks
    passed, failed = outcomes("checks_deepagents.py", tmp_path, *options)
    assert failed.keys() == AGAINST_THE_CONTRACT == listed_exceptions("deepagents"), "\n".join(failed.values())
    assert sum(".TestStandard." in name and "no_overrides" not in name for name in passed) >= 85 - len(failed)


@needs("agents")
@on_an_island
def test_the_openai_agents_example_pays_only_the_users_payee(tmp_path):
    passed, failed = outcomes("checks_openai_agents.py", tmp_path)
    assert not failed, "\n".join(failed.values())
    assert len(passed) == 2
