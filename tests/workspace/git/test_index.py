"""What an index tracks is read as git reads it, whatever its bytes are."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git

from immure.workspace.git import index as git_index


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("algorithm", "digits"), [("sha1", 40), ("sha256", 64)])
def test_the_entries_beneath_a_path_are_those_that_git_lists(tmp_path, version, algorithm, digits):
    git(tmp_path, "init", "-q", f"--object-format={algorithm}")
    (tmp_path / "tools").mkdir()
    for name in ("a", "aa", "tools/run", "tools.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "tools/run").chmod(0o755)
    git(tmp_path, "add", "-A")
    long_name = "z/" + "long/" * 900 + "lib"
    git(tmp_path, "update-index", "--add", "--cacheinfo", f"160000,{'1' * digits},{long_name}")
    if version > 2:
        git(tmp_path, "update-index", "--skip-worktree", "aa")
    git(tmp_path, "update-index", f"--index-version={version}")
    index = git_index.read(f"{tmp_path}/.git")
    assert index[7] == version
    expected = [(b"a", 0o100644), (b"tools/run", 0o100755), (long_name.encode(), 0o160000)]
    assert git_index.tracked_beneath(index, [b"a", b"tools", b"z/", b"absent"]) == expected
    assert git_index.tracked_beneath(index, [b"absent", b"tool"]) == []
    assert git_index.contains(index, b"tools/run", b"tools/run")
    assert not git_index.contains(index, b"tools/run", b"other")
    assert not git_index.contains(index, b"a", b"tools/run")


@given(st.sampled_from([2, 3, 4]), st.integers(0, 2**32 - 1), st.binary(max_size=300))
def test_any_index_is_read_without_an_error(version, count, rest):
    entries = git_index.tracked_beneath(b"DIRC" + version.to_bytes(4) + count.to_bytes(4) + rest, [b""])
    assert len(entries) <= len(rest) // 62


def test_only_a_regular_file_of_a_modest_size_is_read(tmp_path):
    index = tmp_path / "index"
    assert git_index.read(str(tmp_path)) == b""
    os.mkfifo(index)
    assert git_index.read(str(tmp_path)) == b""
    index.unlink()
    index.touch()
    os.truncate(index, git_index.MAX_INDEX_BYTES + 1)
    assert git_index.read(str(tmp_path)) == b""
