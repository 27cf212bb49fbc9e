"""The table of suites agrees with the tests and the Makefile."""

import re

import pytest
from support.suites import QUICK, SUITES, TESTS, of_file


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_names_only_paths_that_exist(suite):
    assert [path for path in SUITES[suite] if not (TESTS / path).exists()] == []


def test_every_other_suite_has_a_target():
    rules = re.findall(r"^(.*): test-%:", (TESTS.parent / "Makefile").read_text(), re.MULTILINE)
    assert set(" ".join(rules).split()) == {f"test-{suite}" for suite in SUITES if suite != QUICK}


def test_the_quick_suite_has_every_promise():
    assert {of_file(path) for path in TESTS.glob("contract/test_g*.py")} == {QUICK}
