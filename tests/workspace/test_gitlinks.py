import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git, immure

from immure.workspace import gitlinks

PLANT = (
    "git init -q lib && git -C lib commit -q --allow-empty -m x && git -C lib config core.fsmonitor 'touch ../ran #'"
)
WARNING = "lib/.git is a nested repository"


def add_gitlink(folder, name, digits=40):
    git(folder, "update-index", "--add", "--cacheinfo", f"160000,{'1' * digits},{name}")


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("algorithm", "length"), [("sha1", 20), ("sha256", 32)])
def test_the_submodules_in_an_index_are_those_that_git_lists(tmp_path, version, algorithm, length):
    git(tmp_path, "init", "-q", f"--object-format={algorithm}")
    for count in range(1, 12):
        (tmp_path / ("a" * count)).touch()
    git(tmp_path, "add", "-A")
    names = ["aa-lib", "deep/" * 60 + "lib", "z/" + "long/" * 900 + "lib", "zz"]
    for name in names:
        add_gitlink(tmp_path, name, 2 * length)
    if version > 2:
        git(tmp_path, "update-index", "--skip-worktree", "aa")
    git(tmp_path, "update-index", f"--index-version={version}")
    index = (tmp_path / ".git/index").read_bytes()
    assert index[7] == version
    assert [name.decode() for name in gitlinks.listed(index, length)] == names


@given(st.sampled_from([2, 3, 4]), st.integers(0, 2**32 - 1), st.binary(max_size=300))
def test_any_index_is_read_or_refused(version, count, rest):
    try:
        names = list(gitlinks.listed(b"DIRC" + version.to_bytes(4) + count.to_bytes(4) + rest, 20))
    except ValueError:
        return
    assert len(names) <= count <= len(rest) // 62


def test_a_nested_repository_that_git_status_would_obey_is_named(project):
    done = immure("run", "--", "sh", "-c", f"{PLANT} && git add lib")
    assert WARNING in done.stderr
    (project / "ran").unlink(missing_ok=True)
    git(project, "status")
    assert (project / "ran").exists()


def test_one_that_is_planted_in_an_unused_submodule_is_named(project):
    (project / ".gitmodules").write_text('[submodule "lib"]\n\tpath = lib\n\turl = https://example.com/lib\n')
    add_gitlink(project, "lib")
    assert WARNING in immure("run", "--", "sh", "-c", PLANT).stderr


def test_one_that_the_run_leaves_alone_is_not_named(project):
    git(project, "init", "-q", "lib")
    add_gitlink(project, "lib")
    time.sleep(0.05)  # Longer than a tick of the clock that files are stamped by.
    done = immure("run", "--", "sh", "-c", "touch new && git add new")
    assert (done.returncode, done.stderr) == (0, "")


def test_an_index_that_cannot_be_checked_is_named(project):
    assert "index was changed, and cannot be checked" in immure("run", "git", "update-index", "--split-index").stderr
