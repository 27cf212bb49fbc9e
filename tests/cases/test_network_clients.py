"""Real clients reach a granted host with no settings, whether its TLS passes through or is opened."""

import hashlib
import io
import json
import os
import shutil
import struct
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from cryptography import x509
from support import PYTHON, SYSTEM_PATH, git, images, need, slow_elsewhere
from support.machines import behind
from support.protocols import with_test_packages
from support.servers import Authority, Http, Tcp

from immure import Sandbox

STRICT_PYTHON = """
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN  # The default from Python 3.13.
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1], context=context).read())
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
class Get {
    public static void main(String[] words) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(words[0])).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
CLIENTS = {
    "curl": ["curl", "-fsS"],
    "python": [PYTHON, "-c", STRICT_PYTHON],
    "node": ["node", "-e", "fetch(process.argv[1]).then(r => r.text()).then(text => process.stdout.write(text))"],
    "java": ["java", "-XX:TieredStopAtLevel=1", "Get.java"],
}


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def server(authority):
    with Http(tls=authority.context("service.test")) as server:
        yield server


@pytest.fixture(params=[{"tls": "pass"}, {"tls": "open"}], ids=["passed", "opened"])
def box(request, server, authority):
    with Sandbox({"network": [server.grant("service.test", ca=authority.path, **request.param)]}) as box:
        yield box


def output(box, command):
    result = box.run(command, timeout=100)
    assert (result.exit_code, result.denials) == (0, ()), result
    return result.stdout.decode()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_and_trusts_a_granted_host(box, server, client):
    need(CLIENTS[client][0])
    box.files.write("Get.java", JAVA.encode())
    assert output(box, [*CLIENTS[client], server.url("service.test", "/page")]) == "hello\n"
    assert [request.target for request in server.requests] == ["/page"]


PYTHON_LIBRARIES = """
import ssl, sys, urllib.request
import certifi, httpx, requests
print(requests.get(sys.argv[1]).text, httpx.get(sys.argv[1]).text, httpx.get(sys.argv[1], trust_env=False).text)
print(urllib.request.urlopen(sys.argv[1], context=ssl.create_default_context(cafile=certifi.where())).read().decode())
"""


@slow_elsewhere
def test_pythons_libraries_trust_the_task_even_through_certifi(wall, server, authority):
    (python, _, *program), files = with_test_packages(PYTHON_LIBRARIES, server.url("service.test"))
    grant = server.grant("service.test", ca=authority.path, tls="open")
    with Sandbox({**behind(wall), "network": [grant], "files": files}) as box:
        assert output(box, [python, *program]).split() == ["hello"] * 4


def test_python_keeps_its_own_search_path_and_sitecustomize(server):
    with Sandbox(
        {"network": [server.grant("service.test", tls="open")], "env": {"set": {"PYTHONPATH": "/tmp"}}}
    ) as box:
        show = [PYTHON, "-c", "import sitecustomize, sys; print(sitecustomize.__file__, sys.path)"]
        assert "immure" not in output(box, show)
        box.files.write("/tmp/sitecustomize.py", b"")
        assert output(box, show).startswith("/tmp/sitecustomize.py")


CHROMIUM = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]


def browse(server, authority, **sections):
    need("chromium")
    with Sandbox({"network": [server.grant("service.test", ca=authority.path, tls="open")], **sections}) as box:
        result = box.run([*CHROMIUM, server.url("service.test")], timeout=300)
    assert [denial for denial in result.denials if denial.rule != "network.unlisted"] == []
    return result.text


@pytest.mark.slow
def test_chromium_trusts_the_task(server, authority):
    assert ">hello" in browse(server, authority)


@pytest.mark.slow
def test_chromium_trusts_each_task_that_uses_a_kept_home(server, authority):
    for _ in range(2):
        assert ">hello" in browse(server, authority, files={"home": "browsing"})


#: Where `make clients` puts them.
FROM_CONDA = Path(__file__).parents[2] / "build/clients"
GO = """
package main
import ("io"; "net/http"; "os")
func main() {
    answer, err := http.Get(os.Args[1])
    if err != nil { panic(err) }
    io.Copy(os.Stdout, answer.Body)
}
"""


@pytest.fixture
def toolbox(server, authority, monkeypatch):
    """A sandbox with opened TLS that has Bun, Go, cargo and uv."""
    if not shutil.which("cargo", path=FROM_CONDA / "bin"):
        pytest.skip("needs the programs that `make clients` installs")
    monkeypatch.setenv("PATH", f"{FROM_CONDA}/bin:{SYSTEM_PATH}")
    grant = server.grant("service.test", ca=authority.path, tls="open")
    with Sandbox({"network": [grant], "files": {"read": [str(FROM_CONDA)]}}) as box:
        yield box


@pytest.mark.slow
def test_bun_trusts_the_task(toolbox, server):
    assert output(toolbox, ["bun", "-p", f"await (await fetch('{server.url('service.test')}')).text()"]) == "hello\n\n"


@pytest.mark.slow
def test_go_trusts_the_task(toolbox, server):
    toolbox.files.write("get.go", GO.encode())
    assert toolbox.run(["go", "run", "get.go", server.url("service.test")], timeout=600).text == "hello\n"


@pytest.mark.slow
def test_uv_installs_from_a_granted_index(toolbox, server):
    serve_a_wheel(server)
    install = f"uv pip install -q --python {PYTHON} --target . -i {server.url('service.test', '/simple')} sample"
    assert output(toolbox, f"{install} && {PYTHON} -m sample") == "installed\n"


@pytest.mark.slow
def test_cargo_reads_a_granted_registry(toolbox, server):
    release = {"name": "sample", "vers": "1.2.3", "deps": [], "cksum": "0" * 64, "features": {}}
    files = {"/config.json": {"dl": server.url("service.test")}, "/sa/mp/sample": release}
    server.answer = lambda request: json.dumps(files[request.target]).encode()
    registry = f"CARGO_REGISTRIES_OWN_INDEX=sparse+{server.url('service.test')}"
    script = f"cargo new -q --vcs none app && cd app && {registry} cargo add -q --registry own sample && cat Cargo.toml"
    assert "1.2.3" in output(toolbox, script)


def test_a_program_in_an_image_is_given_the_tasks_authority(server, authority, tmp_path):
    image = images.Image(images.busybox(), compress=bytes).write(tmp_path / "layout")
    with Sandbox({"image": image, "network": [server.grant("service.test", ca=authority.path, tls="open")]}) as box:
        bundle = box.files.read("/etc/ssl/certs/ca-certificates.crt")
        assert "immure task" in x509.load_pem_x509_certificate(bundle).subject.rfc4514_string()
        assert "libsoftokn3.so" in output(box, "cd ~/.pki/nssdb && touch cert9.db && cat pkcs11.txt")


def test_no_proxy_is_set_inside(box):
    names = [line.partition("=")[0].lower() for line in output(box, ["env"]).splitlines()]
    assert "path" in names
    assert not [name for name in names if "proxy" in name]


@pytest.mark.parametrize(("rules", "issuer"), [({}, "Test authority"), ({"allow": ["GET /"]}, "immure task")])
def test_tls_on_another_port_than_443_is_opened_for_rules(server, authority, rules, issuer):
    with Sandbox({"network": [server.grant("service.test", ca=authority.path, **rules)]}) as box:
        assert issuer in output(box, ["curl", "-fsS", "-w", "%{certs}", server.url("service.test")])


def git_backend(root):
    def answer(request):
        path, _, query = request.target.partition("?")
        variables = {"GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "tester"}
        variables |= {"REQUEST_METHOD": request.method, "PATH_INFO": path, "QUERY_STRING": query}
        variables |= {"CONTENT_TYPE": request.headers.get("content-type", "")}
        variables |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()}
        done = subprocess.run(
            [need("git"), "http-backend"], input=request.body, env=os.environ | variables, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), body

    return answer


def test_git_clones_and_pushes_over_https(box, server, project, tmp_path):
    git(tmp_path, "clone", "-q", "--bare", project, "origin.git")
    server.answer = git_backend(tmp_path)
    script = f"""
        git clone -q {server.url("service.test", "/origin.git")} clone && cd clone && cat README &&
        head -c 2000000 /dev/urandom > large && git add large &&
        git -c user.name=Tester -c user.email=tester@example.com commit -qm Second && git push -q && git rev-parse HEAD
    """
    assert output(box, script) == "hello\n" + git(tmp_path / "origin.git", "rev-parse", "main")


def serve_a_wheel(server):
    wheel, name = io.BytesIO(), "sample-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("sample.py", "print('installed')")
        archive.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        archive.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("sample-1.0.dist-info/RECORD", "")
    index = 200, {"Content-Type": "text/html"}, f'<!DOCTYPE html><a href="/{name}">{name}</a>'.encode()
    server.answer = lambda request: {"/simple/sample/": index, f"/{name}": wheel.getvalue()}[request.target]


def test_pip_installs_from_a_granted_index(box, server):
    serve_a_wheel(server)
    install = f"install -q --disable-pip-version-check --target . -i {server.url('service.test', '/simple')} sample"
    assert output(box, f"{PYTHON} -m pip {install} && {PYTHON} -m sample") == "installed\n"


def test_npm_installs_from_a_granted_registry(box, server):
    need("npm")
    package, tarball = {"name": "sample", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(package), "index.js": "console.log('installed')"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    dist = {"tarball": server.url("service.test", "/s.tgz"), "shasum": hashlib.sha1(tarball.getvalue()).hexdigest()}
    listing = {"name": "sample", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {**package, "dist": dist}}}
    files = {"/sample": json.dumps(listing).encode(), "/s.tgz": tarball.getvalue()}
    server.answer = lambda request: files[request.target]
    install = f"npm install --no-audit --no-update-notifier --registry {server.url('service.test')} sample"
    assert output(box, f"{install} >&2 && node node_modules/sample") == "installed\n"


def test_ssh_logs_in_to_a_granted_host(tmp_path):
    for name in ("host", "user"):
        subprocess.run([need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    options = [
        f"AuthorizedKeysFile={tmp_path}/user.pub",
        "StrictModes=no",
        f"SetEnv=HOME={tmp_path}",
        "PermitUserRC=no",
    ]
    sshd = [need("sshd"), "-i", "-e", "-f", "/dev/null", "-h", tmp_path / "host", *(f"-o{each}" for each in options)]
    # As an account of its own, sshd needs no privilege and reads no real HOME.
    (tmp_path / "passwd").write_text(f"tester:*NP*:1000:1000::{tmp_path}:/bin/sh\n")
    account = f'mount --bind {tmp_path}/passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
    command = [need("unshare"), "--map-root-user", "--mount", "sh", "-c", account, "sh", *sshd]

    with (
        Tcp(lambda line: subprocess.run(command, stdin=line, stdout=line, timeout=100)) as server,
        Sandbox({"network": [server.grant("shell.test")]}) as box,
    ):
        box.files.write("key", (tmp_path / "user").read_bytes())
        box.files.write("known", f"[shell.test]:{server.port} {(tmp_path / 'host.pub').read_text()}".encode())
        ssh = f"ssh -i key -o UserKnownHostsFile=known -o BatchMode=yes -p {server.port} tester@shell.test"
        assert output(box, f"chmod 600 key && echo hello | {ssh} 'id -un; cat'") == "tester\nhello\n"


def postgres(context):
    """Enough of PostgreSQL to start TLS within its own protocol, and to answer a query with that query's text."""

    def message(kind, body):
        return kind + struct.pack("!I", len(body) + 4) + body

    def read(stream):
        return stream.read(int.from_bytes(stream.read(4)) - 4)

    def serve(plain):
        plain.recv(8)
        plain.sendall(b"S")
        with context.wrap_socket(plain, server_side=True) as line, line.makefile("rb") as stream:
            read(stream)
            line.sendall(message(b"R", bytes(4)) + message(b"Z", b"I"))
            while stream.read(1) == b"Q":
                query = read(stream)[:-1]
                column = message(b"T", b"\0\1query\0" + struct.pack("!IHIhiH", 0, 0, 25, -1, -1, 0))
                row = message(b"D", struct.pack("!HI", 1, len(query)) + query)
                line.sendall(column + row + message(b"C", b"SELECT 1\0") + message(b"Z", b"I"))

    return serve


def test_psql_queries_a_granted_host(authority):
    need("psql")
    with (
        Tcp(postgres(authority.context("db.test"))) as server,
        Sandbox({"network": [server.grant("db.test", ca=authority.path)]}) as box,
    ):
        target = f"host=db.test port={server.port} sslmode=verify-full sslrootcert=$SSL_CERT_FILE"
        assert output(box, f'psql -At -c "select 42" "{target}"') == "select 42\n"
