"""A real Debian, from a real registry, in which an ordinary user installs a package."""

import hashlib
import json
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import PYTHON, SYSTEM_PATH, eventually, need
from support.servers import Authority, Http, free_port

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
POSTINST = """#!/bin/sh -e
useradd --system greeter
install -d -m 700 -o greeter -g greeter /var/lib/greeter
runuser -u greeter -- touch /var/lib/greeter/ready
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def work():
    """A folder that other users can enter."""
    if os.geteuid():
        pytest.skip("needs root, for debootstrap and to become another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def apt_source():
    """This machine's own release and mirror, and the variables for its proxy."""
    listed = run(need("apt-get"), "indextargets", "--format", "$(RELEASE) $(REPO_URI)", "Created-By: Packages")
    sources = [line.split() for line in listed.splitlines()]
    release = run("sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME").strip()
    if not (mirror := next((uri for name, uri in sources if name == release), None)):
        pytest.skip("needs apt's package lists")
    proxy = run(need("apt-config"), "dump", "--no-empty", "--format", "%v%n", "Acquire::http::Proxy").split()
    return release, mirror, {"http_proxy": proxy[0]} if proxy and "://" in proxy[0] else {}


@pytest.fixture(scope="module")
def layout(work):
    umoci, image, (release, mirror, proxy) = need("umoci"), f"{work}/layout:1", apt_source()
    run(umoci, "init", "--layout", work / "layout")
    run(umoci, "new", "--image", image)
    run(umoci, "unpack", "--image", image, work / "bundle")
    # In a mount namespace of its own, so that nothing that it mounts can outlast it.
    bootstrap = [need("debootstrap"), "--variant=minbase", release, work / "bundle/rootfs", mirror]
    run(need("unshare"), "--mount", *bootstrap, env=os.environ | proxy)
    for leftover in [
        *work.glob("bundle/rootfs/var/cache/apt/archives/*.deb"),
        work / "bundle/rootfs/etc/apt/sources.list",
    ]:
        leftover.unlink(missing_ok=True)
    run(umoci, "repack", "--image", image, work / "bundle")
    run(umoci, "config", "--image", image, "--config.env", "DEBIAN_FRONTEND=noninteractive")
    return f"oci:{image}"


@pytest.fixture(scope="module")
def image(work, layout):
    port, settings = free_port(), work / "registry.yml"
    storage = {"filesystem": {"rootdirectory": str(work / "registry")}}
    settings.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([need("docker-registry"), "serve", settings], **quiet) as server:
        try:
            eventually(lambda: is_listening(port))
            name = f"127.0.0.1:{port}/test/debian:1"
            run(need("skopeo"), "--insecure-policy", "copy", "--dest-tls-verify=false", layout, f"docker://{name}")
            yield name
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def installed(work):
    """With the system's Python, because one under root's home is closed to other users."""
    run(PYTHON, "-m", "venv", work / "venv")
    run(work / "venv/bin/pip", "install", "--quiet", "--disable-pip-version-check", CHECKOUT)
    return work / "venv/bin/immure"


@pytest.fixture(scope="module")
def packages(work):
    """The files of a flat apt repository."""
    control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: x\n"
    files = {"DEBIAN/control": control, "DEBIAN/postinst": POSTINST, "usr/bin/greet": "#!/bin/sh\necho greetings\n"}
    for name, content in files.items():
        (path := work / "greeter" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o755)
    run(need("dpkg-deb"), "--build", work / "greeter", work / "greeter.deb")
    deb = (work / "greeter.deb").read_bytes()
    index = f"{control}Filename: greeter.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    return {"Packages": index.encode(), "greeter.deb": deb}


def as_nobody(home, ranges):
    """The start of a command. It alone sees these subordinate ids."""
    nobody = pwd.getpwnam("nobody")
    shutil.chown(home, nobody.pw_uid, nobody.pw_gid)
    (home / "ranges").write_text(ranges)
    script = f'mount --bind {home}/ranges /etc/subuid && mount --bind {home}/ranges /etc/subgid && exec "$@"'
    become = [need("setpriv"), f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    variables = ["env", "-i", f"HOME={home}", f"PATH={SYSTEM_PATH}"]
    return [need("unshare"), "--mount", "sh", "-c", script, "sh", *become, *variables]


@pytest.mark.parametrize("has_range", [True, False], ids=["subordinate ids", "one id"])
@pytest.mark.parametrize("is_opened", [False, True], ids=["http", "opened tls"])
def test_an_ordinary_user_installs_a_package(work, image, installed, packages, has_range, is_opened):
    def serve(request):
        return packages.get(request.target.rpartition("/")[2]) or (404, {}, b"")

    need("newuidmap")
    home = Path(tempfile.mkdtemp(dir=work))
    authority = Authority(home)
    with Http(serve, tls=authority.context("apt.test") if is_opened else None) as server:
        (home / "policy.toml").write_text(
            f'image = "{image}"\n[[network]]\nhost = "apt.test"\nports = [{server.port}]\naddress = "127.0.0.1"\n'
            + f'allow = ["GET /**"]\nca = "{authority.path}"\n' * is_opened
        )
        script = f"""set -e
            ! command -v python3 greet
            echo 'deb [trusted=yes] {server.url("apt.test")} ./' > /etc/apt/sources.list
            apt-get update >&2; apt-get install -y greeter >&2
            greet; stat -c %U /var/lib/greeter/ready; stat -c %G /etc/shadow"""
        start = as_nobody(home, "nobody:3000000:65536\n" * has_range)
        said = run(*start, installed, "run", "-p", "policy.toml", "--", "sh", "-c", script, cwd=home)
    assert said.split() == ["greetings", *(["greeter", "shadow"] if has_range else ["root", "root"])]
    assert not os.listdir(home / ".local/state/immure/layers")
