"""Another distribution's layout, made of this host's programs, and entered in a private mount namespace."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

import immure
from support import need
from support.processes import finish
from support.this_host import need_namespaces


class Root:
    """A root with a HOME, and with this Python, its packages and immure under `prefix`. It has no /usr yet."""

    def __init__(self, folder, prefix):
        need_namespaces()
        self.folder, self._binds = Path(folder), {}
        for name in ("/proc", "/dev", "/sys"):
            self.bind(name, name)
        self.bind(sys.base_prefix, f"{prefix}python")
        self.bind(Path(msgspec.__file__).parents[1], f"{prefix}packages")
        self.bind(Path(immure.__file__).parent, f"{prefix}immure/immure")
        self.python = f"{prefix}python/bin/python3.{sys.version_info.minor}"
        self.variables = {"HOME": "/home/me", "LANG": "C.UTF-8", "PYTHONPATH": f"{prefix}immure:{prefix}packages"}
        self.write("/etc/passwd", "me:x:0:0::/home/me:/bin/sh\n")
        self.write("/etc/group", "me:x:0:\n")
        self.write("/home/me/.gitconfig", "[user]\n\tname = Me\n\temail = me@example.com\n")
        self.write("/home/me/project/README", "hello\n")
        self.at("/tmp").mkdir()

    def at(self, path):
        """Return where a path of the root's is on the host, with the folders above it made."""
        place = self.folder / str(path).lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def write(self, path, text, mode=0o644):
        self.at(path).write_text(text)
        self.at(path).chmod(mode)

    def link(self, path, to):
        self.at(path).symlink_to(to)

    def bind(self, source, path):
        self.at(path).mkdir()
        self._binds[path] = source

    def add_libraries(self, path, programs):
        """Copy what these programs and Python's modules are linked to, for the loader to find. Returns the loader."""
        modules = Path(sys.base_prefix).glob("lib/python3*/lib-dynload/*.so")
        wanted = [each for each in modules if re.match("_?(ssl|hashlib|ctypes|zlib|bz2|lzma|sqlite3)", each.name)]
        extensions = Path(msgspec.__file__).parents[1].glob("cedarpy/*.so")
        files = [os.path.realpath(sys.executable), *programs, *wanted, *extensions]
        listing = subprocess.run([need("ldd"), *files], check=True, capture_output=True, text=True).stdout
        for library in set(re.findall(r"(/\S+) \(0x", listing)):
            shutil.copy(library, self.at(f"{path}/{os.path.basename(library)}"))
        self.write("/etc/ld.so.conf", path)
        return re.search(r"^\s(/\S+) \(0x", listing, re.MULTILINE)[1]

    def run(self, *command):
        """Run a command in HOME's project, as the root of a user namespace."""
        folder, mount = shlex.quote(str(self.folder)), need("mount")
        steps = [
            f"{mount} --bind {folder} {folder} && cd {folder}",
            *(f"{mount} --rbind {shlex.quote(str(source))} .{path}" for path, source in self._binds.items()),
            f"{need('ldconfig')} -X -r .",
            'exec "$@"',
        ]
        enter = (
            "import ctypes, os, sys; libc = ctypes.CDLL(None); libc.pivot_root(b'.', b'.'); libc.umount2(b'.', 2); "
            "os.chdir('/home/me/project'); os.execv(sys.argv[1], sys.argv[1:])"
        )
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return finish(
            *(need("unshare"), "--map-root-user", "--mount", "sh", "-c", " && ".join(steps), "sh"),
            *(need("env"), "-i", *variables, sys.executable, "-I", "-S", "-c", enter, *command),
        )

    def immure(self, *arguments):
        return self.run(self.python, "-m", "immure", *arguments)
