"""Finding package indexes. The tools here are scripts: `tests/cases/test_packages_profile.py` runs the real ones."""

import json
import os
from pathlib import Path

import pytest
from support.indexes import BASIC, PASSWORD, TOKEN, USER, Index
from support.profiles import call
from support.projects import write

from immure import Policy, PolicyError
from immure.credentials import index_credentials, sources
from immure.network.http import targets
from immure.network.indexes import downloads, programs, remembered, rules
from immure.network.indexes.downloads import Server
from immure.network.indexes.index import Index as Described
from immure.network.indexes.index import Origin
from immure.policy.requests import RequestRule
from immure.runtime import delegation
from immure.walls.rootfs import untrusted


@pytest.fixture
def index():
    with Index() as server:
        yield server


@pytest.fixture
def files():
    with Index() as server:
        yield server


@pytest.fixture
def uv(project, tmp_path, monkeypatch):
    """Return a function that installs a `uv` which says this. It gives the file in which each run is noted."""
    monkeypatch.setenv("PATH", f"{project}/bin:{tmp_path}/bin")

    def install(url, *, folder=tmp_path / "bin", then=""):
        log = folder / "runs"
        write(folder, {"uv": f'#!/bin/sh\necho "$PWD $UV_CONFIG_FILE" >> {log}\necho "--index-url {url}"\n{then}\n'})
        (folder / "uv").chmod(0o755)
        return log

    return install


def load():
    return Policy.load(profiles=["packages"])


def ports():
    return {port for grant in load().network for port in grant.ports}


def allows(allowed, request):
    method, _, path = request.partition(" ")
    readings = targets.normalise(path.encode())[1]
    return all(any(RequestRule.read(rule).matches(method, each) for rule in allowed) for each in readings)


def test_a_tool_is_asked_outside_the_project_and_again_only_when_its_settings_change(home, project, uv, index):
    log = uv(f"{index.base}/simple")
    assert ports() == ports() == {index.port}
    assert log.read_text() == "/ \n"
    assert index.asked("GET") == ["/simple/pip/", "/simple/"]
    write(home, {".config/uv/uv.toml": "offline = false\n"})
    load()
    assert log.read_text() == "/ \n" * 2


@pytest.mark.parametrize("place", ["project", "link", "granted", "open to all"])
def test_a_tool_that_others_can_change_is_never_run(project, tmp_path, uv, index, caplog, place):
    folder = project / "bin" if place in ("project", "link") else tmp_path / "bin"
    log = uv(index.base, folder=folder)
    if place == "link":
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/uv").symlink_to(folder / "uv")
    elif place == "granted":
        untrusted.remember([str(folder)])
    elif place == "open to all":
        folder.chmod(0o777)
    assert ports() == set() and not log.exists()
    assert "was not asked" in caplog.text


def test_the_tool_behind_a_projects_own_is_asked_without_the_projects_settings(project, uv, index, monkeypatch):
    uv("https://project.test", folder=project / "bin")
    log = uv(index.base)
    write(project, {"uv.toml": "[[index]]\nurl = 'https://project.test'\n"})
    monkeypatch.setenv("UV_CONFIG_FILE", f"{project}/uv.toml")
    assert ports() == {index.port}
    assert log.read_text() == "/ \n"


def test_settings_that_lead_into_the_project_grant_nothing(home, project, uv, index, caplog):
    uv(index.base)
    write(project, {"dotfiles/uv/uv.toml": ""})
    (home / ".config").symlink_to(project / "dotfiles")
    assert ports() == set()
    assert "which a task can have written" in caplog.text


@pytest.mark.parametrize(("then", "said"), [("exit 3", "failed with status 3"), ("/bin/sleep 60", "did not answer")])
def test_a_broken_tool_is_named_and_does_not_stop_the_run(uv, index, caplog, monkeypatch, then, said):
    monkeypatch.setattr(programs, "SECONDS", 0.2 if "sleep" in then else 60)
    uv(index.base, then=then)
    assert ports() == set()
    assert f"uv {said}" in caplog.text


def test_the_host_of_the_tools_own_package_is_granted_with_its_redirect(uv, index, files):
    uv(f"{index.base}/simple")
    index.add_wheel(files)
    with Index() as bucket:
        files.redirects["/files/cd/pip-1.tar.gz"] = f"{bucket.base}/ours/0a1b?signature=dummy"
        allowed = {grant.ports[0]: grant.allow for grant in load().network}
    assert allowed.keys() == {index.port, files.port, bucket.port}
    assert allowed[bucket.port] == ("GET /ours/**", "HEAD /ours/**")


def test_another_packages_link_grants_nothing_but_a_redirect_of_the_index_does(uv, index, files):
    uv(f"{index.base}/simple")
    with Index() as authors:
        links = f'<a href="/word-1.tar.gz">own</a><a href="{authors.base}/word-2.tar.gz">theirs</a>'
        index.files = {"/simple/": '<a href="word/">word</a>', "/simple/word/": links}
        index.redirects["/word-1.tar.gz"] = f"{files.base}/0a1b"
        assert ports() == {index.port, files.port}
    assert not authors.connections


def test_a_page_that_is_not_pips_grants_nothing(uv, index, files):
    uv(f"{index.base}/simple")
    index.files["/simple/pip/"] = f'Not found. <a href="{files.base}/about">Powered by</a>'
    assert ports() == {index.port}


def test_a_token_that_is_given_as_uvs_user_name_is_the_secret(home, uv, index, monkeypatch):
    uv(index.base)
    write(home, {".config/uv/uv.toml": f"[[index]]\nname = 'own'\nurl = '{index.base}'\n"})
    monkeypatch.setenv("UV_INDEX_OWN_USERNAME", TOKEN)
    monkeypatch.setenv("UV_INDEX_OWN_PASSWORD", "x-oauth-basic")
    policy = load()
    assert list(policy.secrets) == ["UV_INDEX_OWN_USERNAME"] and TOKEN not in json.dumps(policy.to_dict())


def test_an_index_that_is_down_keeps_the_hosts_that_it_gave_before(uv, files, monkeypatch):
    with Index() as index:
        uv(f"{index.base}/simple")
        index.add_wheel(files)
        load()
    monkeypatch.setattr(remembered, "_SECONDS", 0)
    assert ports() == {index.port, files.port}


def test_a_credential_goes_to_its_index_alone_and_is_not_in_the_policy(home, uv, index, files):
    uv(f"{index.base}/simple")
    index.add_wheel(files)
    index.credentials = [f"Basic {BASIC}"]
    write(home, {".netrc": f"machine localhost login {USER} password {PASSWORD}\n"})
    policy = load()
    assert {grant.ports[0]: len(grant.secret) for grant in policy.network} == {index.port: 1, files.port: 0}
    assert [request.headers.get("authorization") for request in files.requests] == [None]
    assert PASSWORD not in json.dumps(policy.to_dict())
    (secret,) = Policy.from_dict(policy.to_dict()).secrets.values()
    assert sources.read(secret.source.stored).reveal() == PASSWORD.encode()
    (home / ".netrc").unlink()
    with pytest.raises(PolicyError, match="has no credential"):
        sources.read(secret.source.stored)


@pytest.mark.parametrize(("scheme", "lent"), [("https", 1), ("http", 0)])
def test_a_credential_is_not_lent_over_plain_http(home, uv, caplog, monkeypatch, scheme, lent):
    monkeypatch.setattr(downloads.Survey, "run", lambda _: None)
    uv(f"{scheme}://index.test/simple")
    write(home, {".netrc": f"machine index.test login {USER} password {PASSWORD}\n"})
    policy = load()
    assert ([grant.host for grant in policy.network], len(policy.secrets)) == (["index.test"], lent)
    assert ("is not lent" in caplog.text) == (not lent)


def test_a_token_in_a_urls_path_stays_out_of_the_policy(uv, index):
    uv(f"{index.base}/t/{TOKEN}/simple")
    assert "GET /t/*/simple/*/" in load().network[0].allow


@pytest.mark.parametrize(
    ("own", "other", "is_tls", "expected"),
    [
        ("public", "public", True, True),
        ("public", "public", False, False),
        ("public", "private", True, False),
        ("public", "loopback", True, False),
        ("private", "private", True, True),
        ("private", "loopback", True, False),
        ("private", "link-local", True, False),
        ("loopback", "cloud metadata", True, False),
    ],
)
def test_an_index_leads_no_nearer_to_this_machine_than_it_is(own, other, is_tls, expected):
    index, target = Server(Origin("a.test", 443, True), [], [own]), Server(Origin("b.test", 443, is_tls), [], [other])
    assert downloads.may_follow(index, target) is expected


@pytest.mark.parametrize(
    ("kind", "path", "reading"),
    [
        ("npm", "", "/word /@ours%2fword /word/1.0.0 /word/-/word-1.0.0.tgz /@ours/word/-/word-1.0.0.tgz"),
        ("npm", "/api/v4/packages/npm", "/api/v4/projects/7/packages/npm/@ours/word/-/@ours/word-1.0.0.tgz"),
        ("python", "/simple", "/simple/word/ /packages/word-1.tar.gz /any/word-1-py3-none-any.whl.metadata"),
        ("python", "", "/word/"),
        ("cargo", "", "/config.json /1/a /3/a/abc /gr/ee/greeting"),
    ],
)
def test_the_rules_allow_installing_and_nothing_of_accounts(kind, path, reading):
    allowed = rules.of_index(Described(kind, f"https://index.test{path}"))
    for target in reading.split():
        assert allows(allowed, f"GET {target}")
        assert not any(allows(allowed, f"{method} {target}") for method in ("PUT", "POST", "DELETE", "PATCH"))
    for target in (
        "/-/npm/v1/tokens",
        "/-%2fnpm%2fv1%2ftokens",
        "/-/npm/v1/tokens;.tgz",
        "/-/whoami",
        "/api/v1/me/tokens",
        "/api/v1/tokens",
    ):
        assert not allows(allowed, f"GET {target}")


def test_a_forges_index_does_not_open_its_repositories():
    allowed = rules.of_index(Described("python", "https://forge.test/api/v4/projects/7/packages/pypi/simple"))
    assert allows(allowed, "GET /api/v4/projects/7/packages/pypi/files/0a1b/word-1.tar.gz")
    assert not allows(allowed, "GET /api/v4/projects/7/repository/archive.tar.gz")


@pytest.mark.parametrize(
    ("template", "download"),
    [
        ("", "/greeting/1.0.0-rc.1+a/download"),
        ("/{prefix}/{crate}-{version}.crate", "/3/a/abc-1.0.0.crate"),
        ("/{lowerprefix}/{crate}", "/gr/ee/greeting"),
        ("/{crate}/{version}/{sha256-checksum}", f"/a/1.0.0/{'0' * 64}"),
        ("/x{prefix}/{crate}.crate", "/xgr/ee/greeting.crate"),
    ],
)
def test_cargos_template_allows_downloads_alone(template, download):
    allowed = rules.of_crates(f"https://files.test{template}")
    assert allows(allowed, f"GET {download}")
    assert not allows(allowed, "GET /api/v1/tokens") and not allows(allowed, "GET /api/v1/download")


def test_a_host_that_has_a_credential_gets_no_whole_folder_for_another_indexs_files(home, uv, index, files):
    uv(f"{index.base}/simple", then=f'echo "--extra-index-url {files.base}/simple"')
    index.add_wheel(files)
    assert allows(load().network[1].allow, "GET /files/tokens")
    write(home, {".netrc": f"machine localhost login {USER} password {PASSWORD}\n"})
    allowed = load().network[1].allow
    assert allows(allowed, "GET /files/ab/word.whl") and not allows(allowed, "GET /files/tokens")


@pytest.mark.parametrize("command", ["radius --profile packages", "radius immure.toml", "trust", "init"])
def test_showing_a_policy_contacts_no_index_and_stores_nothing(project, uv, index, files, capfd, command):
    uv(f"{index.base}/simple")
    index.add_wheel(files)
    write(project, {"setup.py": ""} if command == "init" else {"immure.toml": 'profiles = ["packages"]'})
    shown = "".join(call(capfd, *command.split())[1:])
    assert ('"packages",' if command == "init" else "a run will ask localhost where its files are") in shown
    assert not index.connections and not [each for each in Path(os.environ["IMMURE_HOME"]).rglob("*") if each.is_file()]
    load()
    assert index.connections and f"localhost:{files.port}" in call(capfd, "radius", "--profile", "packages").out


def test_a_file_that_names_another_workspace_does_not_get_its_projects_tool_run(project, tmp_path, uv, index):
    (project / ".git").rename(tmp_path / "git")
    log = uv(index.base, folder=project / "bin")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    data = {"profiles": ["packages"], "workspace": {"path": str(elsewhere)}}
    assert not Policy.from_dict(data).network and not log.exists()
    os.chdir(elsewhere)
    assert Policy.from_dict(data).network and log.exists()


@pytest.fixture
def ceiling(tmp_path, monkeypatch):
    """Return a function that gives the site a ceiling with some servers on loopback, and more text."""
    monkeypatch.setattr(delegation, "CEILING", str(path := tmp_path / "ceiling.toml"))
    entry = '{}\n[[network]]\nhost = "localhost"\nports = {}\n{}'
    return lambda *servers, top="", more="": path.write_text(entry.format(top, [each.port for each in servers], more))


def test_a_host_that_the_ceiling_lacks_is_neither_contacted_nor_granted(uv, index, files, ceiling, caplog):
    uv(f"{index.base}/simple")
    index.add_wheel(files)
    ceiling(files)
    assert ports() == set() and not index.connections
    assert f"uv uses localhost:{index.port}, which the site's ceiling does not allow" in caplog.text
    ceiling(index)
    assert ports() == {index.port} and not files.connections
    ceiling(index, files)
    assert ports() == {index.port, files.port} and files.connections


@pytest.mark.parametrize(
    ("top", "more"),
    [
        ("", 'allow = ["GET /other/**"]'),
        ("", 'allow = ["GET /**"]\nask = ["GET /simple/**"]'),
        ('rules = ["site.cedar"]', ""),
    ],
)
def test_a_request_that_the_ceiling_refuses_or_asks_about_is_not_made(tmp_path, uv, index, ceiling, top, more):
    uv(f"{index.base}/simple")
    (tmp_path / "site.cedar").write_text('forbid(principal, action == Action::"network.connect", resource);')
    ceiling(index, top=top, more=more)
    assert ports() == {index.port} and not index.connections
    ceiling(index, more='allow = ["GET /simple/**"]')
    assert ports() == {index.port} and index.connections


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("form", "key", "text"),
    [
        (
            "url",
            "https://a.test/simple",
            f"[global]\n# https://old:one@a.test/simple\nx = https://me:{TOKEN}@a.test/simple/\n",
        ),
        ("netrc", "a.test", f"machine A.test\n login me\n password {TOKEN}\ndefault login any password where\n"),
        ("npmrc", "//a.test/:_authToken", f"//a.test/:_authToken = {TOKEN} ; ours\n"),
        ("cargo", "OUR_OWN", f"[registries.our-own]\ntoken = '{TOKEN}'\n"),
    ],
    ids=["url", "netrc", "npmrc", "cargo"],
)
def test_a_credential_is_read_from_a_file_as_windows_saves_it(tmp_path, form, key, text, encoding):
    (path := tmp_path / "settings").write_text(text, encoding, newline="\r\n")
    assert {name: each.secret for name, each in index_credentials.read(form, str(path)).items()} == {key: TOKEN}
