"""Which changes to a repository's configuration are held, and how credentials are hidden and put back."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git

from immure.workspace.git import config as gitconfig
from immure.workspace.git import settings
from immure.workspace.git.control_files import Surroundings
from immure.workspace.git.redaction import without_credentials

ORIGIN = '[remote "origin"]\n\turl = https://me:dummy@git.test/a.git\n\tfetch = +refs/heads/*:refs/remotes/origin/*\n'


@pytest.fixture
def around(project, tmp_path):
    """The project is guarded, and the workload can write `kept` unseen."""
    (tmp_path / "kept").mkdir()
    (project / "link").symlink_to(tmp_path / "kept")
    return Surroundings(
        lambda path: f"{path}/".startswith(f"{project}/"),
        lambda path: f"{path}/".startswith(f"{tmp_path}/kept/"),
        [f"{project}/.git"],
    )


def held(project, around, text, git_folder=".git", real="[core]\n\tbare = false\n"):
    changes = settings.difference(real, real + text, real)
    return settings.split(changes, real, f"{project}/{git_folder}/config", around)[1]


@pytest.mark.parametrize(
    ("key", "value", "command"),
    [
        ("core.fsmonitor", "touch ran #", "git status"),
        ("alias.st", "!touch ran", "git st"),
        ("core.editor", "touch ran #", "git commit --amend"),
        ("filter.lfs.clean", "touch ran; git-lfs clean -- %f", "echo '* filter=lfs' > .gitattributes; git add -A"),
        ("remote.origin.uploadpack", "touch ran #", "git remote set-url origin .; git fetch"),
        ("remote.origin.url", "ext::touch ran", "git -c protocol.ext.allow=always fetch"),
        ("branch.main.remote", "ext::touch ran", "git -c protocol.ext.allow=always fetch"),
    ],
)
def test_a_setting_that_git_would_run_is_held(project, around, key, value, command):
    real = (project / ".git/config").read_text()
    git(project, "config", key, value)
    changes = settings.difference(real, (project / ".git/config").read_text(), real)
    assert settings.split(changes, real, f"{project}/.git/config", around) == ({}, changes)
    # Where git-lfs is installed, the system's own filter would take the place of this one.
    subprocess.run(f"export GIT_CONFIG_NOSYSTEM=1; {command}", shell=True, capture_output=True, input="", text=True)
    assert (project / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        *("[include]\npath = more", "[core]\nhooksPath = hooks", "[core]\nworktree = ../docs", "[pager]\nlog = a"),
        *('[url "a"]\ninsteadOf = b', "[protocol]\nallow = always", "[safe]\ndirectory = *", "[gpg]\nprogram = a"),
        *('[submodule "a"]\nupdate = !a', '[submodule "../a"]\nactive = true', "[core]\ncommentChar = x"),
        *('[remote "ext::a"]\npromisor = true', '[filter "a"]\nprocess = git-lfs filter-process', "[new]\nkey = 1"),
        *('[remote "a"]\nmirror = true', '[remote "a"]\npush = :refs/heads/main', '[remote "a"]\npruneTags = true'),
        *('[remote "a"]\nfetch = +refs/heads/*:refs/heads/*', '[remote "a"]\nfetch = a:refs/remotes/../heads/a'),
        *('[branch "a"]\nmerge = --upload-pack=a', '[lfs "customtransfer.a"]\npath = a'),
    ],
)
def test_a_risky_or_unknown_setting_is_held(project, around, text):
    assert held(project, around, text)


@pytest.mark.parametrize(
    "url",
    [
        *("ext::a", "other://a/b", "ssh://-oOption/a", "-oOption:a", "a.test:-b", "https://me:typed@git.test/a"),
        *("../kept/a", "link/a", "file://{top}/kept/a", "file://{top}/%6bept/a", "~/a", "/proc/self/cwd/a"),
        *("missing/../../kept", "ssh://a.test/%40%5B-a%5D"),
    ],
)
def test_a_url_that_could_run_something_is_held(project, around, url):
    assert held(project, around, f'[remote "a"]\nurl = {url.format(top=project.parent)}\n')


@pytest.mark.parametrize("url", ["sub/a b", "../elsewhere", "https://me@git.test/a%20b", "git://[::1]:9418/a", "."])
def test_a_url_that_leads_to_no_unguarded_place_is_harmless(project, around, url):
    assert not held(project, around, f'[remote "a"]\nurl = {url}\n')


def test_removing_an_unknown_key_is_held(project, around):
    real = "[core]\n\thooksPath = checks\n[pull]\n\trebase = true\n"
    harmless, kept = settings.split(settings.difference(real, "", real), real, f"{project}/.git/config", around)
    assert (harmless, kept) == ({("pull", None, "rebase"): []}, {("core", None, "hookspath"): []})


def test_only_a_repository_without_branches_may_become_a_mirror(project, around):
    mirror = '[remote "origin"]\nfetch = +refs/*:refs/*\nmirror = true\n'
    git(project, "init", "--bare", "new.git")
    assert not held(project, around, mirror, "new.git")
    git(project, "push", "new.git", "main")
    assert len(held(project, around, mirror, "new.git")) == 2
    assert len(held(project, around, mirror, real="")) == 2


def test_a_submodules_work_tree_stays_in_the_superproject(project, around):
    (project / ".git/modules/lib").mkdir(parents=True)
    assert not held(project, around, "worktree = ../../../lib", ".git/modules/lib")
    for value in ("../../../..", "../../hooks", "../../../link", "../../../a/.GIT/hooks", "../../..", "/", ""):
        assert held(project, around, f"worktree = {value}", ".git/modules/lib"), value


@pytest.mark.parametrize(
    "draft",
    [
        "[core",
        "key = 1",
        '[branch "a.mergeoptions\0"]\nmerge = a',
        "".join(f'[branch "b{number}"]\nrebase = true\n' for number in range(settings.MAX_CHANGES + 1)),
    ],
    ids=["broken", "no-section", "nul", "flood"],
)
def test_a_senseless_draft_is_refused_whole(draft):
    with pytest.raises(ValueError):
        settings.difference("", draft, "")


@pytest.mark.parametrize("ending", ["", "[broken\n"])
@pytest.mark.parametrize(
    "text",
    [
        ORIGIN,
        '[url "https://dummy@git.test/"]\ninsteadOf = https://me:dummy@dummy@git.test/\n',
        '[url "https://dummy@git.test/"]\n',
        '[http]\nextraHeader = "Authorization: dummy"\nproxy = socks5://me:dummy@proxy.test\n',
        "[http]\nproxy = me:dummy@proxy.test:3128\n",
        '[credential]\nhelper = "!echo dummy"\n',
        "[github]\ntoken = a\\\ndummy = b\n[sendemail]\nsmtpPass = dummy\n",
        "[lfs]\nurl = https://git.test/a?b=1&sig=dummy\n",
        "[lfs]\nurl = https://me:a/dummy@git.test/a\n",
        "[alias]\nup = !API_TOKEN=dummy upload\n",
        "[core]\n# url = https://dummy@git.test/a\n",
        "[core]\nbare = false ; smtpPass = dummy\n",
        '[github]\ntoken = "a\ndummy\n',
        "[credential\nhelper = dummy\n",
    ],
)
def test_credentials_are_hidden_even_in_a_file_that_git_would_refuse(text, ending):
    shown = without_credentials(f"[pull]\n\trebase = true\n{text}{ending}")
    assert "dummy" not in shown
    assert "rebase = true" in shown


def test_a_file_without_credentials_is_shown_as_it_is():
    text = '# Mine.\n[remote "a"]\n  URL = ssh://git@git.test:22/a@b\n[branch "fix-token"]\nremote = a\n'
    assert without_credentials(text) == text


def test_a_renamed_remote_keeps_the_password_that_the_workload_never_saw(project, around):
    config = project / ".git/config"
    real = config.read_text() + ORIGIN + "[github]\n\ttoken = dummy\n"
    config.write_text(seen := without_credentials(real))
    git(project, "remote", "rename", "origin", "source")
    harmless, kept = settings.split(settings.difference(seen, config.read_text(), real), real, str(config), around)
    assert (settings.merged(real, harmless), kept) == (real.replace("origin", "source"), {})


@pytest.mark.parametrize(
    "addition",
    [
        "[user]\nname = https://git.test/a.git",
        '[remote "other"]\nurl = https://other.test/a.git',
        '[sendemail "other"]\nsmtpPass = immure_stand_in',
    ],
)
def test_a_credential_is_not_copied_to_another_kind_of_key_or_another_server(addition):
    real = ORIGIN + "[sendemail]\n\tsmtpPass = dummy\n"
    seen = without_credentials(real)
    assert "dummy" not in str(settings.difference(seen, seen + addition, real))


def test_a_stand_in_never_overwrites_a_real_value():
    real = "[lfs]\n\turl = https://git.test/a?token=dummy\n"
    seen = without_credentials(real)
    assert settings.difference(seen, seen.replace("/a", "/b"), real) == {}


def test_a_change_in_a_section_with_a_hidden_name_goes_to_the_real_section():
    real = '[url "https://dummy@git.test/"]\n\tinsteadof = a:\n'
    seen = without_credentials(real)
    changes = settings.difference(seen, seen.replace("a:", "b:"), real)
    assert settings.merged(real, changes) == real.replace("a:", "b:")


LINES = ["[a]", '[b "c"]', "[a] k = 1", "k = 1", "\tk = 2 # c", "j", "; c", "", "k = 3\\\n4\r", "[d]"]
KEYS = [("a", None, "k"), ("a", None, "j"), ("b", "c", "k"), ("b", 'n"\\', "k")]


@given(
    st.lists(st.sampled_from(LINES), max_size=8),
    st.dictionaries(st.sampled_from(KEYS), st.lists(st.text('12 \n\r\t"\\#[', max_size=3), max_size=3)),
)
def test_merging_makes_the_changes_and_no_others_in_any_layout(lines, changes):
    text = "\n".join(["[a]", *lines])
    expected = {key: values for key, values in (gitconfig.by_key(gitconfig.parse(text)) | changes).items() if values}
    result = settings.merged(text, changes)
    assert gitconfig.by_key(gitconfig.parse(result)) == expected
    assert result.count("; c") == text.count("; c")
    assert settings.merged(text, {}) == text
