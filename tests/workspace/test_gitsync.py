"""Which changes to a repository's configuration reach the host, and how."""

import pytest

from immure.workspace import gitsync

BEFORE = '# Mine.\n[core]\n\tbare = false\n[remote "origin"]\n\turl = https://git.test/a.git\n'
UPSTREAM = {("branch", "main", "remote"): ["origin"], ("branch", "main", "merge"): ["refs/heads/main"]}


def adding(text):
    return gitsync.compare(BEFORE, BEFORE + text, lambda folder: folder == "/safe")


def test_an_upstream_is_harmless():
    assert adding('[branch "main"]\nremote = origin\nmerge = refs/heads/main\n') == (UPSTREAM, [])


@pytest.mark.parametrize("url", ["https://git.test/b.git", "git@git.test:me/b.git", "ssh://git.test:22/b", "/safe"])
def test_a_new_remote_is_harmless(url):
    assert adding(f'[remote "fork"]\nurl = {url}\n') == ({("remote", "fork", "url"): [url]}, [])


@pytest.mark.parametrize(
    "url",
    ["ext::helper", "ssh://-oOption/a", "-oOption:a", "https://me:pw@git.test/a", "/unsafe", "./a", "other://a/b"],
)
def test_a_remote_that_could_run_something_is_refused_with_all_that_depends_on_it(url):
    changes = adding(
        f'[remote "fork"]\nurl = {url}\nfetch = +refs/heads/*:refs/remotes/fork/*\n'
        '[branch "main"]\nremote = fork\nmerge = refs/heads/main\n'
    )
    assert changes == ({}, ["remote.fork.url", "remote.fork.fetch", "branch.main.remote", "branch.main.merge"])


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("[core]\nfsmonitor = dummy", "core.fsmonitor"),
        ("[include]\npath = ../more", "include.path"),
        ('[remote "origin"]\nurl = https://other.test/a.git', "remote.origin.url"),
        ('[remote "origin"]\nuploadpack = dummy', "remote.origin.uploadpack"),
        ('[branch "main"]\nremote = ./folder', "branch.main.remote"),
        ('[branch "main"]\nmerge = "refs/heads/a\\n[core]"', "branch.main.merge"),
        ('[remote "new"]\nurl = /safe\nfetch = +refs/heads/*:refs/remotes/origin/*', "remote.new.fetch"),
    ],
)
def test_other_changes_are_refused(text, key):
    assert adding(text).refused == [key]


def test_a_flood_of_changes_is_refused_whole():
    with pytest.raises(ValueError, match="keys changed"):
        adding("".join(f'[branch "b{n}"]\nrebase = true\n' for n in range(gitsync.MOST_CHANGES + 1)))


def test_credentials_are_removed_and_a_clean_file_is_untouched():
    assert gitsync.without_credentials(BEFORE) == BEFORE
    cleaned = gitsync.without_credentials(
        '[url "https://dummy@git.test/"]\ninsteadOf = https://me:dummy@git.test/\n'
        '[remote "a"]\nurl = https://me:dummy@dummy@git.test/a@b\n'
        '[http]\nextraHeader = "Authorization: dummy"\nproxy = socks5://me:dummy@proxy.test\n'
        '[credential]\nhelper = dummy\n[remote "b"]\nurl = ssh://git@git.test/b\n'
    )
    assert "dummy" not in cleaned
    assert "https://git.test/a@b" in cleaned
    assert "ssh://git@git.test/b" in cleaned


def test_merging_keeps_the_rest_of_the_hosts_text():
    merged = gitsync.merged(BEFORE + '[branch "main"]\n\tremote = old\n\trebase = true', UPSTREAM)
    assert merged.startswith(BEFORE + '[branch "main"]\n\trebase = true\n')
    assert gitsync.compare(BEFORE, merged, bool).harmless == {**UPSTREAM, ("branch", "main", "rebase"): ["true"]}


def test_carrying_writes_in_place_and_leaves_no_lock(tmp_path):
    config = tmp_path / "config"
    config.write_text(BEFORE)
    inode = config.stat().st_ino
    gitsync.carry(str(config), UPSTREAM, lambda status: True)
    assert (config.stat().st_ino, config.read_text()) == (inode, gitsync.merged(BEFORE, UPSTREAM))
    assert list(tmp_path.iterdir()) == [config]


def test_carrying_leaves_a_locked_or_replaced_file_alone(tmp_path):
    config = tmp_path / "config"
    config.write_text(BEFORE)
    with pytest.raises(ValueError, match="replaced"):
        gitsync.carry(str(config), UPSTREAM, lambda status: False)
    (tmp_path / "config.lock").touch()
    with pytest.raises(FileExistsError):
        gitsync.carry(str(config), UPSTREAM, lambda status: True)
    assert config.read_text() == BEFORE
    assert (tmp_path / "config.lock").exists()
