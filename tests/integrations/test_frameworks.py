"""Frameworks might call out, so they are imported only by the `checks_` files, and those run on an island."""

from pathlib import Path

from integrations.manual import listed_exceptions
from support import need
from support.apart import needs, outcomes
from support.island import on_an_island

HERE = Path(__file__).parent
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


def unless_one_id(name):
    """Options that leave out a check which changes user, if the island cannot. An ordinary user's has only one id."""
    return ("-k", f"not {name}") if Path("/proc/self/uid_map").read_text().split()[2:] == ["1"] else ()


@needs("inspect_ai")
@on_an_island
def test_the_provider_passes_inspects_suite_and_runs_an_eval(tmp_path):
    need("busybox")
    left_out = unless_one_id("self_check")
    passed, failed = outcomes(HERE / "checks_inspect.py", tmp_path, HERE / "checks_inspect_docker.py", *left_out)
    assert not failed, "\n".join(failed.values())
    assert left_out or any("self_check" in name for name in passed)


@needs("deepagents", "langchain_tests")
@on_an_island
def test_the_backend_fails_langchains_suite_only_where_the_manual_says(tmp_path):
    marks = "markers=benchmark\nvcr"  # The package's other suites use these, and are imported with it.
    options = "-p", "pytest_asyncio.plugin", "--asyncio-mode=auto", "-o", marks
    passed, failed = outcomes(HERE / "checks_deepagents.py", tmp_path, *options)
    assert failed.keys() == AGAINST_THE_CONTRACT == listed_exceptions("deepagents"), "\n".join(failed.values())
    assert sum(".TestStandard." in name and "no_overrides" not in name for name in passed) >= 85 - len(failed)


@needs("agents")
@on_an_island
def test_the_openai_agents_sdk_has_gated_tools_and_a_sandbox_client(tmp_path):
    need("busybox")
    more = HERE / "checks_openai_sandbox.py", *unless_one_id("run_as")
    passed, failed = outcomes(HERE / "checks_openai_agents.py", tmp_path, *more)
    assert not failed, "\n".join(failed.values())
    assert {name.split(".")[-2] for name in passed} == {"checks_openai_agents", "checks_openai_sandbox"}
