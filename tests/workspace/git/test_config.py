"""The parser reads what git reads, and refuses what git refuses."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import need

from immure.workspace.git import config as gitconfig
from immure.workspace.git.config import Setting


def by_git(text):
    command = [need("git"), "config", "--file", "-", "--list", "--null"]
    done = subprocess.run(command, input=os.fsencode(text), capture_output=True, cwd="/")
    entries = [entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1]]
    return None if done.returncode else [(key, value if given else "true") for key, given, value in entries]


def by_immure(text):
    try:
        return [(setting.dotted, setting.value) for setting in gitconfig.parse(text)]
    except ValueError:
        return None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[Core]\n\tBare\n\tEmpty =\n",
        "[core] pager = less ; comment\n# [user]\n",
        '[remote "Up \\"x\\" \\y"]\nurl = " a # b " c\n',
        "[Branch.Main]\nremote = origin",
        '[a.B "C"]\nk = 1',
        "[a]\r\nk = one \\\r\n two\r\nflag\r\n",
        "[a]\nk = \\\n   indented\n",
        '[a]\nk = "" x\n',
        "[a]\nk = x \\\n\n",
        "[a]\nk = x\\",
        "[a]\nk = \\t\\n\\b\\\\\n",
        "[a]\nk = caf\udce9\n",
        "[a\n",
        "[a_b]\nk = 1\n",
        "[a]\nk_1 = 1\n",
        "[a]\n1k = 1\n",
        "[a]\nk # comment\n",
        "[a]\nk = \\q\n",
        '[a]\nk = "open\n',
    ],
)
def test_awkward_files_are_read_as_git_reads_them(text):
    assert by_immure(text) == by_git(text)


def test_a_byte_order_mark_is_skipped():
    assert by_immure("\ufeff[a]\nk = 1\n") == [("a.k", "1")]


PIECES = ["[a]", '[b "C"]', "[", "]", "k", "k = ", "=", " ", "\n", "\r\n", '"', "\\", "\\\n", "n", "#", ";", "-", "."]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=10))
def test_any_value_and_what_follows_it_is_read_as_git_reads_it(pieces):
    text = "[a]\nk = " + "".join(pieces)
    assert by_immure(text) == by_git(text)


@given(st.text(' \t"\\#;[]=aZé'), st.text(' \t\r\n"\\#;[]=aZé'))
def test_git_reads_back_exactly_what_is_rendered(name, value):
    text = gitconfig.render([Setting("remote", name, "url", value)])
    assert by_git(text) == by_immure(text) == [(f"remote.{name}.url", value)]
