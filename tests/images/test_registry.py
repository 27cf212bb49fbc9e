"""Docker's names, its logins, mirrors and retries, and where a name from an untrusted file may lead."""

import base64
import json
import socket
import subprocess
from pathlib import Path

import pytest
from support import eventually, need
from support.images import Image, file, layer
from support.registry import Registry
from support.servers import Authority, free_port

from immure import Denied, ImmureError, Policy, PolicyError, Task, system_programs
from immure.images import logins, registry, routes
from immure.images.formats import BadImage
from immure.images.pull import use
from immure.policy.sections.image import ImageName, UntrustedName
from immure.runtime import delegation

LOGIN = base64.b64encode(b"me:dummy-password").decode()
HASHED_LOGIN = "me:$2b$04$LxIle2dfKaKuW7E7yTBAzeR4OLefluCGW2pmsJglHHIgorLwH3COS"
IMAGE = Image(layer(file("note", "pulled")))
PYTHON = "docker.io/library/python:3.12"
SPELLINGS = [
    "python:3.12",
    "library/python:3.12",
    "docker.io/python:3.12",
    "index.docker.io/library/python:3.12",
    "Registry-1.Docker.io.:443/library/python:3.12",
]


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """No test here can reach a real registry, even if the code under test is wrong."""
    look_up = socket.getaddrinfo

    def checked(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


def pull(name, kind=ImageName, **options):
    with use(kind.read(name, "/"), refresh=True, **options) as image:
        return Path(image.root.locate("/note")).read_text()


def configure(**config):
    (Path.home() / ".docker").mkdir(exist_ok=True)
    (Path.home() / ".docker/config.json").write_text(json.dumps(config))


def wants_password(_, authorization):
    return None if authorization == f"Basic {LOGIN}" else (401, {"WWW-Authenticate": 'Basic realm="x"'}, b"")


@pytest.mark.parametrize(
    ("written", "full", "familiar"),
    [
        *((spelling, PYTHON, "python:3.12") for spelling in SPELLINGS),
        ("team/app", "docker.io/team/app:latest", "team/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
        ("docker.io/library/oci:1", "docker.io/library/oci:1", "library/oci:1"),
        ("docker.io/a.test/app:1", "docker.io/a.test/app:1", "docker.io/a.test/app:1"),
        ("Registry/app:1", "registry:443/app:1", "registry:443/app:1"),
    ],
)
def test_a_name_means_what_it_means_to_docker(written, full, familiar):
    name = ImageName.read(written, "/")
    assert (name, name.familiar) == (full, familiar)
    assert ImageName.read(full, "/") == ImageName.read(familiar, "/") == name


def test_a_ceiling_and_a_parent_know_an_image_by_any_spelling(tmp_path, monkeypatch):
    (tmp_path / "ceiling.toml").write_text(f'image = "{SPELLINGS[-1]}"')
    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    with Task({"image": SPELLINGS[0]}) as task:
        assert task.delegate({"image": SPELLINGS[2]}).policy.image == PYTHON
    with pytest.raises(PolicyError, match="does not have this image"):
        Task({"image": "other/python:3.12"})


@pytest.mark.parametrize("spelling", [SPELLINGS[0], SPELLINGS[-1]])
def test_a_rule_forbids_an_image_by_any_spelling(tmp_path, spelling):
    (tmp_path / "a.cedar").write_text(f'// "\nforbid (principal, action, resource == Image :: "{spelling}");')
    with Task({"image": PYTHON, "rules": ["a.cedar"]}) as task, pytest.raises(Denied, match=r"a\.cedar"):
        task.sandbox().run("true")


def test_a_rule_that_could_match_no_image_is_refused(tmp_path):
    (tmp_path / "a.cedar").write_text('forbid (principal, action, resource == Image::"python:*");')
    with pytest.raises(PolicyError, match="is not an image's name"):
        Task(Policy.from_dict({"rules": ["a.cedar"]}))


def test_docker_hub_is_asked_at_its_api_unless_it_has_a_mirror(monkeypatch):
    def asked(name):
        route = routes.route_for(ImageName.read(name, "/").place)
        return f"{route.host}/{route.repository}"

    assert asked("python") == "registry-1.docker.io/library/python"
    monkeypatch.setenv(routes.MIRRORS, "https://mirror.test/ a.test=mirror.test:5000/of/a")
    assert [asked(name) for name in ("python", "a.test/app", "b.test/app")] == [
        "mirror.test/library/python",
        "mirror.test:5000/of/a/app",
        "b.test/app",
    ]
    for bad in ("http://mirror.test", "me:dummy-password@mirror.test"):
        monkeypatch.setenv(routes.MIRRORS, bad)
        with pytest.raises(BadImage, match=routes.MIRRORS) as caught:
            asked("python")
        assert "dummy" not in str(caught.value)


@pytest.mark.suite("system")
def test_a_real_registry_as_the_mirror_gets_only_its_own_login(tmp_path, monkeypatch):
    host = f"127.0.0.1:{(port := free_port())}"
    (tmp_path / "users").write_text(HASHED_LOGIN)
    settings = {
        "version": 0.1,
        "storage": {"inmemory": {}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    layout = Image(layer(file("note", "real"))).write(tmp_path / "layout")
    with subprocess.Popen([need("docker-registry"), "serve", "registry.yml"]) as server:
        try:
            eventually(lambda: is_listening(port))
            push = [need("skopeo"), "--insecure-policy", "copy", "--dest-tls-verify=false", layout]
            subprocess.run(
                [*push, "--dest-creds=me:dummy-password", f"docker://{host}/library/python:3.12"], check=True
            )
            monkeypatch.setenv(routes.MIRRORS, host)
            configure(auths={"https://index.docker.io/v1/": {"auth": LOGIN}})
            with pytest.raises(ImmureError, match=f"(?s)no login for it was sent.*docker login {host}"):
                pull("python:3.12")
            configure(auths={host: {"auth": LOGIN}})
            assert pull("python:3.12") == pull("docker.io/python:3.12", UntrustedName) == "real"
            with pytest.raises(ImmureError, match=f"(?s)the mirror {host} does not have it.*check the name"):
                pull("pyhton:3.12")
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_logins_are_read_as_docker_writes_them(tmp_path, monkeypatch):
    auths = {
        "https://index.docker.io/v1/": {"auth": LOGIN},
        "https://a.test:5000/v2/": {"username": "you", "password": "dummy"},
        "b.test": {},
    }
    (tmp_path / "config.json").write_text(json.dumps({"auths": auths, "psFormat": "x"}), encoding="utf-8-sig")
    assert logins.find("docker.io", None) is None
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert logins.find("docker.io", None).basic == b"me:dummy-password"
    assert logins.find("a.test:5000", None).basic == b"you:dummy"
    assert [logins.find(other, None) for other in ("a.test", "b.test", "docker.io.test")] == [None] * 3
    monkeypatch.setenv(logins.CREDENTIALS, "registry-1.docker.io=first:dummy")
    assert logins.find("docker.io", None).basic == b"first:dummy"


def test_a_damaged_configuration_is_named_only_if_a_login_was_needed():
    configure(auths="dummy-password")
    with Registry(IMAGE) as server:
        assert pull(server.name) == "pulled"
        server.before = wants_password
        with pytest.raises(ImmureError, match=r"config\.json is not Docker's configuration"):
            pull(server.name)


def test_an_identity_token_is_exchanged_and_follows_no_redirect():
    def guard(path, authorization):
        if path.startswith("/token ") and "grant_type=refresh_token&refresh_token=dummy-identity" in path:
            return answer
        if authorization != "Bearer dummy-token":
            return 401, {"WWW-Authenticate": f'Bearer realm="{server.url}/token",service="test"'}, b""
        return None

    with Registry(IMAGE, guard) as server, Registry(IMAGE) as other:
        configure(auths={server.host: {"identitytoken": "dummy-identity"}})
        answer = 200, {}, b'{"access_token": "dummy-token"}'
        assert pull(server.name) == "pulled"
        answer = 307, {"Location": f"{other.url}/token"}, b""
        with pytest.raises(ImmureError, match="status 307"):
            pull(server.name)
        assert not other.seen


@pytest.fixture
def helper(tmp_path):
    """Writes a credential helper, which notes what it was asked in the file `asked`."""

    def write(name, script):
        path = tmp_path / f"docker-credential-{name}"
        path.write_text(f'#!/bin/sh\necho "$1 $(cat)" > {tmp_path}/asked\n{script}')
        path.chmod(0o755)

    return write


def test_a_helper_is_run_only_from_the_systems_folders(tmp_path, monkeypatch, helper):
    helper("test", """echo '{"Username": "me", "Secret": "dummy-password"}'""")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with Registry(IMAGE, wants_password) as server:
        configure(credsStore="test")
        with pytest.raises(ImmureError, match="docker-credential-test is not in /usr/bin"):
            pull(server.name)
        assert not (tmp_path / "asked").exists()
        monkeypatch.setattr(system_programs, "_FOLDERS", (str(tmp_path),))
        assert pull(server.name) == "pulled"
        assert (tmp_path / "asked").read_text() == f"get {server.host}\n"
        (tmp_path / "docker-credential-").mkdir()
        configure(credsStore="/../docker-credential-test")
        with pytest.raises(ImmureError, match="no helper is run from elsewhere"):
            pull(server.name)


def test_which_helper_is_asked_and_what_it_may_answer(tmp_path, monkeypatch, helper):
    monkeypatch.setattr(system_programs, "_FOLDERS", (str(tmp_path),))
    helper("store", "echo credentials not found in native keychain; exit 1")
    helper("token", """echo '{"Username": "<token>", "Secret": "dummy"}'""")
    helper("broken", "echo dummy-password; exit 3")
    helper("stuck", "exec sleep 30")
    helpers = {f"{name}.test": name for name in ("token", "broken", "stuck")}
    configure(credsStore="store", credHelpers={**helpers, "file.test": ""}, auths={"file.test": {"auth": LOGIN}})
    assert logins.find("docker.io", lambda: None) is None
    assert (tmp_path / "asked").read_text() == "get https://index.docker.io/v1/\n"
    assert logins.find("token.test", lambda: None) == logins.Login(identity_token="dummy")
    assert logins.find("file.test", lambda: None).basic == b"me:dummy-password"
    with pytest.raises(logins.UnreadableLogin, match=r"^docker-credential-broken gave no credentials.* status 3$"):
        logins.find("broken.test", lambda: None)
    with pytest.raises(ImmureError, match="cancelled"):
        logins.find("stuck.test", cancel)


def cancel():
    raise ImmureError("cancelled")


def test_a_busy_registry_is_tried_again(monkeypatch):
    monkeypatch.setattr(registry, "_BACKOFF", (0, 0, 0, 0))
    refusals = [(429, {"Retry-After": "0"}, b""), (503, {}, b""), (500, {"Retry-After": "soon"}, b"")]
    with Registry(IMAGE, lambda *_: refusals.pop() if refusals else None) as server:
        assert pull(server.name) == "pulled" and not refusals


@pytest.mark.parametrize(
    ("status", "wait", "tries", "problem"),
    [
        (429, "0", 5, "(?s)rate limit.*docker login.*mirror"),
        (429, "3600", 1, "try again in 60 min"),
        (502, "0", 5, "status 502"),
        (404, "0", 1, "does not have it"),
    ],
)
def test_tries_are_bounded(status, wait, tries, problem):
    with Registry(IMAGE, lambda *_: (status, {"Retry-After": wait}, b"")) as server:
        with pytest.raises(ImmureError, match=problem):
            pull(server.name)
        assert len(server.seen) == tries


def test_a_wait_can_be_cancelled():
    with Registry(IMAGE, lambda *_: (429, {"Retry-After": "60"}, b"")) as server:
        with pytest.raises(ImmureError, match="cancelled"):
            pull(server.name, tick=lambda: server.seen and cancel())
        assert len(server.seen) == 1


def test_retry_after_is_seconds_or_a_date():
    headers = ["7", "Thu, 01 Jan 1970 00:01:00 GMT", "Thu, 01 Jan 1970 00:00:01 GMT", "", "-1"]
    assert [registry.retry_after(header, now=10) for header in headers] == [7, 50, 0, None, None]


def as_a_registry(path, _):
    return (200, {"Docker-Distribution-API-Version": "registry/2.0"}, b"{}") if path == "/v2/" else None


@pytest.mark.parametrize("answer", [(200, {}, b"<html>"), (404, {}, b""), (302, {"Location": "/login"}, b"")])
def test_an_untrusted_name_reaches_a_loopback_port_only_if_that_answers_as_a_registry(monkeypatch, answer):
    with Registry(IMAGE, lambda path, _: answer if path == "/v2/" else None) as server:
        with pytest.raises(ImmureError, match=f"(?s)not answer as a registry.*PRIVATE_REGISTRIES={server.host}"):
            pull(server.name, UntrustedName)
        assert server.seen == [("/v2/", None)]
        with monkeypatch.context() as changed:
            changed.setenv(routes.PRIVATE_REGISTRIES, f"other.test {server.host}")
            assert pull(server.name, UntrustedName) == "pulled"
        server.before = as_a_registry
        assert pull(server.name, UntrustedName) == "pulled"
    assert UntrustedName.read(server.name).pinned_to(IMAGE.digest).place.is_untrusted


def test_a_registry_on_loopback_leads_to_another_port_only_with_a_login(monkeypatch):
    with Registry(IMAGE) as other, Registry(IMAGE) as server:
        server.before = lambda path, _: as_a_registry(path, _) or (307, {"Location": other.url + path}, b"")
        with pytest.raises(ImmureError, match="is not public"):
            pull(server.name, UntrustedName)
        assert not other.seen
        monkeypatch.setenv(logins.CREDENTIALS, f"{server.host}=me:dummy-password")
        assert pull(server.name, UntrustedName) == "pulled"


def test_a_private_registry_needs_a_login_and_a_tenant_gets_none_nearby(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    monkeypatch.setattr(routes, "look_up", lambda host: {"127.0.0.1": "private" if host == "a.test" else "loopback"})
    with Registry(IMAGE, as_a_registry, authority.context("a.test")) as server, Registry(IMAGE, as_a_registry) as local:
        host = f"a.test:{server.server_port}"
        with pytest.raises(ImmureError, match="is not public"):
            pull(f"{host}/app:1", UntrustedName)
        configure(auths={host: {"auth": LOGIN}, local.host: {"auth": LOGIN}})
        for name in (f"{host}/app:1", local.name):
            with pytest.raises(ImmureError, match="is not public"):
                pull(name, UntrustedName, namespace="tenant")
        assert server.seen == local.seen == []
        assert pull(f"{host}/app:1", UntrustedName) == pull(local.name, UntrustedName) == "pulled"


@pytest.mark.parametrize(
    ("address", "permitted"),
    [
        *((each, routes.PUBLIC) for each in ("10.0.0.1", "169.254.169.254", "::ffff:192.168.0.1", "fd00::1")),
        *((each, routes.WITH_A_LOGIN) for each in ("169.254.169.254", "100.100.100.200", "fd00:ec2::254")),
    ],
)
def test_a_private_or_metadata_address_is_not_among_those_to_dial(monkeypatch, address, permitted):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(None, None, None, "", (address, 0))])
    route = routes.route_for(UntrustedName.read("a.test/x").place)
    with pytest.raises(BadImage, match="is not public"):
        routes.permitted_among(routes.look_up("a.test"), permitted, "a.test", route)


def test_an_untrusted_name_is_dialled_at_the_address_that_was_checked_and_so_is_each_redirect(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    kinds = {"a.test": "public", "cdn.test": "public", "wrong.test": "public"}
    monkeypatch.setattr(routes, "look_up", lambda host: {"127.0.0.1": kinds[host]})
    tls = authority.context("a.test", "cdn.test")
    with Registry(IMAGE, tls=tls) as storage, Registry(IMAGE, tls=tls) as server:
        server.before = lambda path, _: (307, {"Location": f"https://cdn.test:{storage.server_port}{path}"}, b"")
        assert pull(f"a.test:{server.server_port}/app:1", UntrustedName) == "pulled"
        with pytest.raises(ImmureError, match="CERTIFICATE_VERIFY_FAILED"):
            pull(f"wrong.test:{server.server_port}/app:1", UntrustedName)
        kinds["cdn.test"], storage.seen = "private", []
        with pytest.raises(ImmureError, match=r"cdn\.test is not public"):
            pull(f"a.test:{server.server_port}/app:1", UntrustedName)
        assert not storage.seen
