"""With `--profile packages`, the real pip, uv, npm and cargo install from private indexes, and cannot publish."""

import base64
import contextlib
import json
import os
import shlex
import shutil
import urllib.parse
from pathlib import Path

import pytest
import uv
from support import PYTHON, SLOW_PROCESS, git, need
from support.indexes import BASIC, MANIFEST, PASSWORD, TOKEN, USER, WHEEL, Index, hide_system_settings
from support.island import NameServer, is_an_island, neighbour, on_an_island
from support.projects import BUILD, attempt, inside, outside, write
from support.servers import Authority

from immure import Policy

PROFILE = ("--profile", "packages")
IN_URL = f"{USER}:{urllib.parse.quote(PASSWORD, safe='')}@"
#: Prints whatever a workload can read of its settings.
SETTINGS = "env; cat $NETRC /dev/null; grep -rh '' ~/.npmrc ~/.config ~/.cargo/config.toml ~/.cargo/cred* || true"
slow = pytest.mark.slow


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Return a function that puts one package manager on a PATH that has no other."""
    (folder := tmp_path / "bin").mkdir()

    def install(name):
        cargo = BUILD / "clients/bin/cargo"
        if name == "cargo" and not cargo.exists():
            pytest.skip("needs cargo, which `make toolchains` installs")
        for program in ("sh", "env", "cat", "grep", "rm", "git", "mount", "unshare", "node", "cc", "ld"):
            (folder / program).symlink_to(need(program))
        path = str(folder)
        if name == "uv":  # These two are in this repository, where no program is trusted.
            shutil.copy(uv.find_uv_bin(), folder)
        elif name == "cargo":
            shutil.copy(cargo, folder)
            path += f":{cargo.parent}"
            monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "clients/lib"))
        else:
            (folder / name).symlink_to(need(name))
        monkeypatch.setenv("PATH", path)

    if is_an_island():
        hide_system_settings(tmp_path)
    return install


@contextlib.contextmanager
def company(tmp_path, credentials, *, files_too=False):
    """An index and a host for its files, on a private network, with the company's own authority."""
    authority = Authority(tmp_path)
    names = {"index.test": neighbour("10.9.0.1"), "files.test": neighbour("10.9.0.2")}
    with NameServer(names), contextlib.ExitStack() as stack:
        index, files = (
            stack.enter_context(Index(host, wanted, address=names[host], port=443, tls=authority.context(host)))
            for host, wanted in (("index.test", credentials), ("files.test", credentials if files_too else ()))
        )
        yield index, files, authority.path


def check_installs(script, downloads, tmp_path, *flags):
    """The first run downloads, the second does not, and the first in another project does. No secret is inside."""
    first = inside(f"{script}; ({SETTINGS}) >&2", *PROFILE, *flags)
    assert first.stdout.endswith("hello\n")
    assert "--allow" not in first.stderr and "without its login" not in first.stderr
    for secret in (PASSWORD, IN_URL, TOKEN, BASIC, base64.b64encode(PASSWORD.encode()).decode()):
        assert secret not in first.stderr
        assert not [path for path in stored_files() if secret.encode() in path.read_bytes()]
    count = downloads()
    assert count

    assert inside(script, *PROFILE, *flags).stdout.endswith("hello\n")
    assert downloads() == count

    other = shutil.copytree(".", tmp_path / "other", symlinks=True)
    with contextlib.chdir(other):
        assert inside(script, *PROFILE, *flags).stdout.endswith("hello\n")
    assert downloads() > count


def stored_files():
    return [path for path in Path(os.environ["IMMURE_HOME"]).rglob("*") if path.is_file()]


def check_refused(script, reached, *flags):
    """A command fails inside without reaching the index, and reaches it from outside."""
    refused = attempt(script, *PROFILE, *flags)
    assert refused.returncode and "immure: denied" in refused.stderr, refused.stderr
    assert not reached()
    outside(script)
    assert reached()


def wheel_downloads(files):
    return lambda: sum(target.endswith(WHEEL) for target in files.asked("GET"))


@slow
@pytest.mark.parametrize(("kept_in", "isolation"), [("url", "container"), ("netrc", "container"), ("netrc", "process")])
@on_an_island
def test_pip(home, project, tmp_path, tools, kept_in, isolation):
    tools("pip")
    with company(tmp_path, [f"Basic {BASIC}"]) as (index, files, ca):
        index.add_wheel(files)
        login = IN_URL if kept_in == "url" else ""
        write(home, {".config/pip/pip.conf": f"[global]\nindex-url = https://{login}index.test/simple/\ncert = {ca}\n"})
        if kept_in == "netrc":
            write(home, {".netrc": f"machine index.test login {USER} password {PASSWORD}\n"})
        script = f"pip install --quiet --target /tmp/lib greeting; {PYTHON} /tmp/lib/greeting.py"
        check_installs(script, wheel_downloads(files), tmp_path, "--isolation", isolation)


@pytest.mark.parametrize("wall", ["container", SLOW_PROCESS])
@on_an_island
def test_uv(home, project, tmp_path, tools, monkeypatch, wall):
    tools("uv")
    with company(tmp_path, [f"Basic {BASIC}"]) as (index, files, ca):
        index.add_wheel(files)
        write(home, {".config/uv/uv.toml": f"[[index]]\nname = 'our-own'\nurl = '{index.base}/simple'\ndefault = true"})
        variables = {"UV_INDEX_OUR_OWN_USERNAME": USER, "UV_INDEX_OUR_OWN_PASSWORD": PASSWORD, "SSL_CERT_FILE": ca}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        script = f"uv pip install --python {PYTHON} --target /tmp/lib greeting; {PYTHON} /tmp/lib/greeting.py"
        check_installs(script, wheel_downloads(files), tmp_path, "--isolation", wall)

        (project / WHEEL).write_bytes(files.files[f"/files/ab/{WHEEL}"])
        login = '-u "$UV_INDEX_OUR_OWN_USERNAME" -p "$UV_INDEX_OUR_OWN_PASSWORD"'
        publish = f"uv publish --publish-url {index.base}/legacy/ {login} {WHEEL}"
        check_refused(publish, lambda: index.asked("POST"), "--isolation", wall)


NPM_CREDENTIALS = {
    "token": f"_authToken={TOKEN}",
    "variable": "_authToken=${NPM_TOKEN}",
    "auth": f'_auth="{BASIC}"',
    "password": f"username={USER}\n//index.test/:_password={base64.b64encode(PASSWORD.encode()).decode()}",
    "url": "",
}


@slow
@pytest.mark.parametrize("kept_in", NPM_CREDENTIALS)
@on_an_island
def test_npm(home, project, tmp_path, tools, monkeypatch, kept_in):
    tools("npm")
    monkeypatch.setenv("NPM_TOKEN", TOKEN)
    with company(tmp_path, [f"Basic {BASIC}", f"Bearer {TOKEN}"]) as (index, public, ca):
        name = "greeting" if kept_in == "url" else "@ours/greeting"
        index.add_tarball(name)
        lines = f"registry={public.base}\n@ours:registry={index.base}/\n//index.test/:{NPM_CREDENTIALS[kept_in]}\n"
        if kept_in == "url":  # npm sends that credential only for a package's description.
            lines, index.open = f"registry=https://{IN_URL}index.test/\n", (".tgz",)
        write(home, {".npmrc": f"cafile={ca}\n{lines}"})
        write(project, {"package.json": {"name": "@ours/app", "version": "1.0.0", "dependencies": {name: "1.0.0"}}})
        script = f"rm -rf node_modules; npm install; node -e {shlex.quote(f'require({name!r})')}"
        check_installs(script, lambda: sum(each.endswith(".tgz") for each in index.asked("GET")), tmp_path)
        assert not index.asked("POST") and not public.asked("POST")

        if kept_in == "token":
            check_refused("npm publish", lambda: index.asked("PUT"))
            tokens = "/-/npm/v1/tokens"
            check_refused(f"npm token list --registry {index.base}", lambda: tokens in index.asked("GET"))


@slow
@on_an_island
def test_npm_is_told_of_the_host_to_which_a_scopes_registry_redirects(home, project, tmp_path, tools):
    tools("npm")
    with company(tmp_path, [f"Bearer {TOKEN}"]) as (index, files, ca):
        index.add_tarball("@ours/greeting")
        tarball = "/@ours/greeting/-/greeting-1.0.0.tgz"
        index.redirects[tarball], files.files["/blob"] = f"{files.base}/blob", index.files[tarball]
        lines = f"registry={index.base}/public\n@ours:registry={index.base}/\n//index.test/:_authToken={TOKEN}\n"
        write(home, {".npmrc": f"cafile={ca}\nfetch-retries=0\n{lines}"})
        write(project, {"package.json": {"dependencies": {"@ours/greeting": "1.0.0"}}})
        refused = attempt("npm install", *PROFILE)
        assert refused.returncode and "--allow files.test" in refused.stderr
        write(tmp_path, {"more.toml": f"[[network]]\nhost = 'files.test'\nprivate_addresses = true\nca = '{ca}'"})
        inside("npm install", *PROFILE, "-p", str(tmp_path / "more.toml"))
        assert [request.headers.get("authorization") for request in files.requests] == [None]


@slow
@pytest.mark.parametrize("flags", [(), ("--home", "kept"), ("--isolation", "process")], ids=" ".join)
@on_an_island
def test_cargo(home, project, tmp_path, tools, flags):
    tools("cargo")
    with company(tmp_path, [TOKEN], files_too=True) as (index, files, ca):
        index.add_crate(files)
        config = (
            f"[source.crates-io]\nreplace-with = 'our-own'\n[registries.our-own]\nindex = 'sparse+{index.base}/'\n"
            f"[registry]\nglobal-credential-providers = ['cargo:token']\n[http]\ncainfo = '{ca}'\n"
        )
        credentials = f"[registries.our-own]\ntoken = '{TOKEN}'\n"
        write(home, {".cargo/config.toml": config, ".cargo/credentials.toml": credentials})
        write(project, {"Cargo.toml": MANIFEST.format("app") + "[dependencies]\ngreeting = '1'\n"})
        write(project, {"src/main.rs": 'fn main() { println!("{}", greeting::WORD) }', ".gitignore": "target\n"})
        download = "/crates/greeting/1.0.0/download"
        check_installs("cargo run --quiet", lambda: files.asked("GET").count(download), tmp_path, *flags)

        if not flags:
            git(project, "add", "-A")
            git(project, "commit", "-qm", "Add the program")
            check_refused("cargo yank --registry our-own greeting@1.0.0", lambda: index.asked("DELETE"))
            refused = attempt("cargo publish --registry our-own --no-verify", *PROFILE)
            assert "immure: denied PUT" in refused.stderr and not index.asked("PUT")


@slow
@pytest.mark.parametrize("tool", ["pip", "uv", "npm", "cargo"])
@on_an_island
def test_a_tool_without_settings_gives_its_default_whatever_the_project_says(project, tools, caplog, tool):
    tools(tool)
    own = "https://project.test/"
    write(project, {".npmrc": f"registry={own}\n", "uv.toml": f"index-url = '{own}'\n", "package.json": {}})
    write(project, {".cargo/config.toml": f"[registries.own]\nindex = 'sparse+{own}'\n"})
    policy = Policy.load(profiles=["packages"])
    (grant,) = policy.network
    assert grant.ports == (443,) and not grant.host.endswith(".test") and not grant.private_addresses
    assert "project.test" not in json.dumps(policy.to_dict())
    assert not [message for message in caplog.messages if message.startswith(f"immure: {tool} ")]
