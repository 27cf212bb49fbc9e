"""Of the caller's package caches, a sandbox gets only what its lock file has the hashes of.

The programs here are scripts with the tools' names. The other `test_toolchain_*` files run the real ones.
"""

import base64
import hashlib
import os
from typing import NamedTuple

import pytest
from support import SYSTEM_PATH, on_the_hosts_kernel
from support.projects import write

from immure import Sandbox

CONTENT = "the package's code\n"
SHA256, SHA512 = (hashlib.new(kind, CONTENT.encode()).hexdigest() for kind in ("sha256", "sha512"))
H1 = "h1:" + base64.b64encode(bytes.fromhex(SHA256)).decode()


class Case(NamedTuple):
    #: The package's path in HOME, and the cache's other files.
    package: str
    beside: dict[str, str]
    #: The project's files, of which the lock file holds `proof`.
    project: dict[str, str]
    proof: str


CASES = {
    "cargo": Case(
        ".cargo/registry/cache/own/word-1.0.0.crate",
        {".cargo/registry/index/own/.cache/wo/rd/word": f'{{"cksum":"{SHA256}"}}'},
        {"Cargo.lock": f'[[package]]\nname = "word"\nversion = "1.0.0"\nsource = "own"\nchecksum = "{SHA256}"\n'},
        SHA256,
    ),
    "go": Case(
        "go/pkg/mod/cache/download/example.test/word/@v/v1.0.0.zip",
        {"go/pkg/mod/cache/download/example.test/word/@v/v1.0.0.ziphash": H1},
        {"go.sum": f"example.test/word v1.0.0 {H1}\n"},
        H1[3:-1],
    ),
    "yarn": Case(
        ".yarn/berry/cache/word-npm-1.0.0.zip",
        {},
        {
            "yarn.lock": f"  checksum: 10c0/{SHA512}\n",
            ".pnp.cjs": "../.yarn/berry/cache/word-npm-1.0.0.zip/node_modules",
        },
        SHA512,
    ),
}
CARGO = CASES["cargo"]
every_tool = pytest.mark.parametrize("tool", CASES)


@pytest.fixture(autouse=True)
def _tools(home, project, tmp_path, monkeypatch):
    """Each tool prints its package, if that is in HOME. Every cache is full, and the project has every lock file."""
    for tool, case in CASES.items():
        write(tmp_path / "bin", {tool: f"#!/bin/sh\ncat ~/{case.package}\n"})
        (tmp_path / "bin" / tool).chmod(0o755)
        write(home, {case.package: CONTENT, **case.beside})
        write(project, case.project)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{SYSTEM_PATH}")


def output(command, **sections):
    with Sandbox({"workspace": {"path": "."}, **sections}) as box:
        return box.run(command).text


@on_the_hosts_kernel
@every_tool
def test_a_locked_package_comes_when_its_tool_starts(tool, wall):
    script = f"test -e ~/{CASES[tool].package} || echo absent; mkdir deep; cd deep; {tool}"
    assert output(script, isolation=wall) == f"absent\n{CONTENT}"


@pytest.mark.parametrize("files", [{}, {"home": "kept"}], ids=["private", "kept"])
def test_it_comes_for_a_command_that_no_shell_starts(files):
    assert output(["cargo"], files=files) == CONTENT


@every_tool
def test_a_lock_file_that_only_guesses_the_name_gets_nothing(project, tool):
    case = CASES[tool]
    write(project, {name: text.replace(case.proof, "0" * len(case.proof)) for name, text in case.project.items()})
    assert output(f"{tool}; find ~/.cargo ~/go ~/.yarn -type f") == ""


def test_a_registrys_address_comes_without_its_token(home):
    path, text = ".cargo/registry/index/own/config.json", '{"dl":"https://index.test/{crate}/{sha256-checksum}"}'
    write(home, {path: text.replace("//", "//me:dummy@")})
    assert output(f"cargo; cat ~/{path}") == CONTENT + text


def test_the_callers_cache_never_changes(home):
    assert output(f"cargo; echo changed > ~/{CARGO.package}; cargo") == f"{CONTENT}changed\n"
    assert (home / CARGO.package).read_text() == CONTENT


@pytest.mark.parametrize("files", [{"settings": False}, {"hide": ["~/.cargo"]}], ids=["no settings", "hidden"])
def test_a_policy_can_keep_the_cache_out(files):
    assert output("cargo", files=files) == ""


def test_no_link_is_followed_in_the_cache_or_in_the_sandboxs_home(home, tmp_path):
    (target := tmp_path / "target").mkdir()
    assert output(f"ln -s {target} ~/.cargo; cargo") == ""
    assert os.listdir(target) == []

    write(tmp_path, {"private": "a secret\n"})
    (package := home / CASES["go"].package).unlink()
    package.symlink_to(tmp_path / "private")
    assert output("go; cat ~/go/pkg/mod/cache/download/*/word/@v/*.ziphash") == H1


def test_a_module_name_cannot_lead_out_of_the_cache(home, project):
    write(home, {"private/@v/v1.0.0.zip": CONTENT, "private/@v/v1.0.0.ziphash": H1})
    write(project, {"go.sum": f"../../../../../private v1.0.0 {H1}\n"})
    assert output("go; find ~ -name '*.zip'") == ""


def test_a_package_that_does_not_fit_is_left_out_whole_and_named(home):
    write(home, {CASES["go"].package: "x" * (2 << 20)})
    with Sandbox({"workspace": {"path": "."}, "limits": {"disk": "1M"}}) as box:
        assert box.run("go; find ~/go -size +1k").text == ""
    assert [notice for notice in box.task.notices if "could not all come in" in notice.message]


def test_a_program_that_is_installed_in_the_private_home_is_said_to_vanish():
    with Sandbox({"workspace": {"path": "."}}) as box:
        box.run("mkdir -p ~/go/bin; touch ~/go/bin/linter")
    assert [notice.resource for notice in box.task.notices if notice.kind == "packages"] == ["~/go/bin/linter"]


def test_a_build_cache_is_not_shown_and_that_is_said(home):
    write(home, {".cache/go-build/object": CONTENT})
    with Sandbox({"workspace": {"path": "."}}) as box:
        assert box.run("go > /dev/null; cat ~/.cache/go-build/object").text == ""
    assert f"{home}/.cache/go-build" in [notice.resource for notice in box.task.notices]


@pytest.mark.parametrize(("mode", "expected"), [("live", "true\n"), ("readonly", "\n")])
def test_poetry_is_told_to_install_into_a_project_that_it_can_write(project, tmp_path, mode, expected):
    write(tmp_path / "bin", {"poetry": ""})
    write(project, {"service/pyproject.toml": ""})
    assert output("echo $POETRY_VIRTUALENVS_IN_PROJECT", workspace={"path": ".", "mode": mode}) == expected
