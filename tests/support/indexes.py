"""Package indexes that ask for a credential, each with the one package `greeting`."""

import base64
import hashlib
import json
import os
import subprocess

from support import need
from support.island import is_an_island
from support.projects import Mirror, tarred, zipped

USER, PASSWORD, TOKEN = "reader", "dummy-pass/word-0001", "dummy-token-00000000000002"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
WHEEL = "greeting-1.0-py3-none-any.whl"
MANIFEST = "[package]\nname = '{}'\nversion = '1.0.0'\nedition = '2021'\n"

_SYSTEM_SETTINGS = "/etc/pip.conf /etc/xdg/pip/pip.conf /usr/pip.conf /etc/uv/uv.toml /etc/npmrc /usr/etc/npmrc"


def hide_system_settings(folder):
    """Cover this machine's own settings for package managers, in the island's mount namespace."""
    assert is_an_island(), "this mounts"
    (empty := folder / "empty").touch()
    for path in filter(os.path.exists, _SYSTEM_SETTINGS.split()):
        subprocess.run([need("mount"), "--bind", empty, path], check=True)


class Index(Mirror):
    """A mirror that takes any upload. With `credentials`, it wants one of those as Authorization."""

    def __init__(self, host="localhost", credentials=(), **options):
        super(Mirror, self).__init__(self._guarded, **options)
        self.files, self.redirects, self.credentials = {}, {}, credentials
        #: The endings of the paths that need none.
        self.open = ()
        self.base = self.url(host, "").removesuffix(":443")

    def _guarded(self, request):
        if (
            self.credentials
            and not request.target.endswith(self.open)
            and request.headers.get("authorization") not in self.credentials
        ):
            return 401, {"WWW-Authenticate": 'Basic realm="index"'}, b""
        if request.method not in ("GET", "HEAD"):
            return 200, {"Content-Type": "application/json"}, b'{"ok": true}'
        if request.target in self.redirects:
            return 302, {"Location": self.redirects[request.target]}, b""
        answer = self._answer(request)
        return answer if isinstance(answer, tuple) else (200, {"Cache-Control": "max-age=600"}, answer)

    def asked(self, method):
        return [request.target for request in self.requests if request.method == method]

    def add_wheel(self, store):
        """List the package, and pip itself, beneath /simple. Their files are at `store`."""
        about = "greeting-1.0.dist-info"
        files = {
            "greeting.py": "print('hello')\n",
            f"{about}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
            f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        wheel = zipped(files | {f"{about}/RECORD": "".join(f"{each},,\n" for each in (*files, f"{about}/RECORD"))})
        link = f"{store.base}/files/ab/{WHEEL}#sha256={hashlib.sha256(wheel).hexdigest()}"
        self.files["/simple/greeting/"] = f'<!DOCTYPE html><a href="{link}">{WHEEL}</a>'
        self.files["/simple/pip/"] = f'<!DOCTYPE html><a href="{store.base}/files/cd/pip-1.tar.gz">pip-1.tar.gz</a>'
        store.files[f"/files/ab/{WHEEL}"] = wheel

    def add_tarball(self, name="greeting"):
        about = {"name": name, "version": "1.0.0"}
        package = tarred({"package/package.json": json.dumps(about), "package/index.js": "console.log('hello')"})
        path = f"/{name}/-/greeting-1.0.0.tgz"
        integrity = f"sha512-{base64.b64encode(hashlib.sha512(package).digest()).decode()}"
        about["dist"] = {"tarball": self.base + path, "integrity": integrity}
        self.files[f"/{name}"] = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
        self.files |= {path: package, "/-/npm/v1/tokens": {"objects": [], "urls": {}}}

    def add_crate(self, store):
        library = 'pub const WORD: &str = "hello";'
        crate = tarred({"greeting-1.0.0/Cargo.toml": MANIFEST.format("greeting"), "greeting-1.0.0/src/lib.rs": library})
        release = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}}
        self.files["/config.json"] = {"dl": f"{store.base}/crates", "api": self.base, "auth-required": True}
        self.files["/gr/ee/greeting"] = release | {"cksum": hashlib.sha256(crate).hexdigest()}
        store.files["/crates/greeting/1.0.0/download"] = crate
