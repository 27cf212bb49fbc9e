"""A settings file keeps its index and its preferences, and loses every secret."""

import pytest

from immure.workspace.git import config as gitconfig
from immure.workspace.user_settings import filtering, formats, git_filtering, merging
from immure.workspace.user_settings.scrubbing import Scrubber
from immure.workspace.user_settings.tools import TOOLS

INDEX = "https://index.test/a"
WITH_LOGIN = "https://me:dummy-password@index.test/a"
MAVEN = f"""<?xml version="1.0" encoding="UTF-8"?>
<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- dummy -->
<servers><server><id>a</id><password>dummy</password></server></servers>
<mirrors><mirror><id>a</id><mirrorOf>*</mirrorOf><url>{WITH_LOGIN}</url></mirror></mirrors>
<profiles><profile><id>p</id><properties><anything>dummy</anything></properties></profile></profiles></settings>
"""
GRADLE = f"""// dummy
allprojects {{ repositories {{ maven {{ name = "corp"; url '{WITH_LOGIN}'
credentials {{ username "me"; password "dummy" }} }} }} }}
"""
FILES = {
    "~/.config/pip/pip.conf": f"# dummy\n[global]\nindex-url = {WITH_LOGIN}\nproxy = me:dummy@p.test\n[a]\nb = dummy\n",
    "~/.config/uv/uv.toml": f'publish-token = "dummy"\n[[index]]\nurl = "{WITH_LOGIN}" # dummy\ndefault = true\n',
    "~/.config/pypoetry/config.toml": f'[repositories.a]\nurl = "{WITH_LOGIN}"\n[pypi-token]\na = "dummy"\n',
    "~/.condarc": f"channels:\n  - {WITH_LOGIN}\nproxy_servers:\n  https: dummy\n",
    "~/.npmrc": f"; dummy\nregistry={WITH_LOGIN} ; dummy\n//index.test/a:_authToken=dummy\n_auth=dummy\nother=dummy\n",
    "~/.config/pnpm/config.yaml": f"registries:\n  default: {WITH_LOGIN}\nother: dummy\n",
    "~/.yarnrc": f'# dummy\n"@a:registry" "{WITH_LOGIN}"\n"//index.test/:_authToken" dummy\n',
    "~/.yarnrc.yml": f"npmScopes:\n  a:\n    npmRegistryServer: {INDEX}\n    npmAuthToken: dummy\n",
    "~/.bunfig.toml": f'[install]\nregistry = {{ url = "{INDEX}", token = "dummy" }}\n',
    "~/.cargo/config.toml": (
        f'[registries.a]\nindex = "sparse+{INDEX}"\ntoken = "dummy"\n[env]\nA = "dummy"\n'
        '[alias]\nup = ["publish", "--token", "dummy"]\n'
    ),
    "~/.config/go/env": f"GOPROXY={WITH_LOGIN},direct\nGOAUTH=dummy\nGOFLAGS=-ldflags=-X=main.a=dummy\n",
    "~/.m2/settings.xml": MAVEN,
    "~/.gradle/init.gradle": GRADLE,
}


def filtered(name, text, provided=()):
    return filtering.of_file(next(tool for tool in TOOLS if name in tool.files.split()), text, provided)


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_its_index_and_no_secret(name):
    kept = filtered(name, FILES[name])
    assert INDEX in kept.text
    assert "dummy" not in repr(kept)
    assert filtered(name, kept.text).text == kept.text


@pytest.mark.parametrize("name", FILES)
def test_no_part_of_a_cut_off_file_leaks(name):
    text = FILES[name]
    for end in range(0, len(text), 3):
        assert "dummy" not in repr(filtered(name, text[:end]))


@pytest.mark.parametrize(
    ("name", "text", "kept"),
    [
        (
            "~/.inputrc",
            'set editing-mode vi\n"\\C-p": "dummy"\n"\\e[A": yank\n',
            'set editing-mode vi\n"\\e[A": yank\n',
        ),
        ("~/.vimrc", 'set number ts=4 " dummy\nlet g:a = "dummy"\nset key=dummy\n', "set number ts=4\n"),
        ("~/.tool-versions", f"node 20.1.0 # dummy\ngo ref:{'a1' * 20}\n", f"node 20.1.0\ngo ref:{'a1' * 20}\n"),
        ("~/.config/mise/config.toml", '[tools]\nnode = "20"\n[env]\nA = "dummy"\n', '[tools]\nnode = "20"\n'),
        ("~/.config/ccache/ccache.conf", "max_size = 5G\nremote_storage = redis://dummy@a.test\n", "max_size=5G\n"),
        (
            "~/.gradle/gradle.properties",
            "a=dummy\norg.gradle.jvmargs=-Xmx2g -Db=dummy\n",
            "org.gradle.jvmargs=-Xmx2g\n",
        ),
        ("~/.gradle/init.gradle", 'def a = "dummy"\n', ""),
        ("~/.gradle/init.gradle", "def a = /dummy/\n", ""),
    ],
)
def test_only_what_is_listed_comes(name, text, kept):
    assert filtered(name, text).text == kept


def test_a_login_by_a_variable_stays_only_if_the_policy_gives_that_variable():
    line = "//index.test/:_authToken=${NPM_TOKEN}\n"
    assert filtered("~/.npmrc", line, ["NPM_TOKEN"]).text == line
    without = filtered("~/.npmrc", line)
    assert (without.text, without.logins) == ("", ["index.test"])


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ("https://dummy@a.test/simple", "https://a.test/simple"),
        ("https://me:du/m@m,y#@a.test:8443/simple", "https://a.test:8443/simple"),
        ("https://me:du mmy@a.test/simple", None),
        ("https://me:12/dummy@a.test/simple", None),
        ("me:dummy@a.test", None),
        ("t/dummy/main", None),
        ("a.test/t/dummy/main", None),
        ("https://a.test/priv/dummy/main", "https://a.test/priv/immure_stand_in/main"),
        ("https://a.test/simple?key=dummy", "https://a.test/simple"),
        ("https://a.test/t/dummy/main", "https://a.test/t/immure_stand_in/main"),
        ("https://a.test/Zx81kQp0LmN3vB7c/npm/", "https://a.test/immure_stand_in/npm/"),
        ("https://a.test/${TOKEN}/npm/", "https://a.test/immure_stand_in/npm/"),
        ("https://me:dummy@a.test|https://dummy@b.test,direct", "https://a.test|https://b.test,direct"),
        ("ssh://git@a.test/index.git", "ssh://git@a.test/index.git"),
        ("http://[::1]:8080/feed@Local/", "http://[::1]:8080/feed@Local/"),
        ("https://corp-111122223333.d.artifacts.test/pypi/a/", "https://corp-111122223333.d.artifacts.test/pypi/a/"),
    ],
)
def test_a_url_keeps_its_host_and_loses_its_login(value, kept):
    assert Scrubber().value(value) == kept


def git_value(key, value):
    section, *name, leaf = key.split(".")
    text = gitconfig.render([gitconfig.Setting(section, ".".join(name) or None, leaf, value)])
    return next((each.value for each in gitconfig.parse(git_filtering.of_configuration(text).text)), None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alias.lg", "log --graph --pretty=format:'%Cred%h%Creset -%C(yellow)%d%Creset %s' --abbrev-commit"),
        ("alias.gone", "!git branch --merged | grep -v main | xargs -n 1 git branch -d"),
        ("alias.up", '!f() { git push -u origin "$(git branch --show-current)"; }; f'),
        ("diff.algorithm", "histogram"),
        ("merge.ours.driver", "true"),
        ("diff.zip.textconv", "unzip -p"),
        ("filter.scrub.clean", "sed -f ~/scrub.sed"),
        ("filter.notebook.clean", "/usr/bin/python3 -m nbstripout"),
        ("filter.lfs.process", "git-lfs filter-process"),
        ("url.https://git.test/.insteadof", "work:"),
    ],
)
def test_an_ordinary_git_setting_comes_as_it_is(key, value):
    assert git_value(key, value) == value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alias.db", "!mysql -pdummy"),
        ("alias.db", '!git log "$(mysql -pdummy)"'),
        ("alias.up", "!A=dummy git push"),
        ("alias.up", "push https://dummy@git.test/a"),
        ("alias.up", "-c http.extraHeader=dummy push"),
        ("filter.crypt.clean", "openssl enc -k dummy"),
        ("filter.crypt.clean", "scrub --token=dummy"),
        ("diff.crypt.textconv", "openssl enc -d -pass pass:dummy"),
        ("filter.password.clean", "sed -e 's/dummy/PASSWORD/g'"),
        ("filter.password.smudge", "/usr/bin/perl -pe s/PASSWORD/dummy/"),
        ("diff.zip.textconv", "unzip -c -P dummy"),
        ("diff.crypt.textconv", "echo dummy | gpg --passphrase-fd 0 -d"),
        ("alias.up", "push -o ci.variable=A=dummy"),
        ("delta.token", "dummy"),
        ("http.extraheader", "Authorization: dummy"),
        ("user.signingkey", "dummy"),
        ("url.https://dummy@git.test/.insteadof", "https://git.test/"),
        ("url.git@dummy.test:.insteadof", "https://dummy.test/"),
    ],
)
def test_a_git_setting_that_holds_or_needs_a_secret_does_not_come(key, value):
    kept = git_value(key, value)
    assert kept is None or (kept.lstrip("!").startswith("echo 'immure: ") and "dummy" not in kept)


@pytest.mark.parametrize("kind", ["assignments", "ini", "toml", "yaml"])
def test_a_merge_takes_the_hosts_changes_and_keeps_the_workloads(kind):
    def text(**values):
        table = {key: [value] for key, value in values.items()} if kind == "assignments" else {"section": values}
        return formats.dump(kind, table)

    old, new = text(a="1", b="1", c="1"), text(a="2", b="2", d="2")
    merged = merging.merged(kind, old, new, "# mine\n" + text(a="1", b="3", c="1", e="3"))
    assert merged == "# mine\n" + text(a="2", b="3", e="3", d="2")


@pytest.mark.parametrize(
    ("kind", "present"),
    [("toml", "a = 1 # mine\n"), ("yaml", "a: 1 # mine\n"), ("maven", '<settings><a b="mine"/></settings>')],
)
def test_a_merge_that_would_lose_the_workloads_text_is_refused(kind, present):
    with pytest.raises(ValueError, match="cannot be merged"):
        merging.merged(kind, "", "", present)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("~/.yarnrc.yml", "a: &a {b: *a, c: *a}"),
        ("~/.yarnrc.yml", "- " * 100_000),
        ("~/.yarnrc.yml", "a: !!bool neither"),
        ("~/.config/uv/uv.toml", "a." * 1000 + "a = 1"),
    ],
    ids=["aliases", "nesting", "tag", "dotted key"],
)
def test_a_file_that_would_exhaust_or_crash_its_parser_is_left_out(name, text):
    assert filtered(name, text).is_broken
