"""Build the guest's initramfs: the running Python, the modules that the guest's agent imports, and kernel modules."""

import hashlib
import marshal
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from typing import BinaryIO

from immure.errors import HostUnsupported
from immure.images.kernel import Kernel
from immure.walls.launcher import IMPORT_ROOT

#: For the kernel's command line.
ARGUMENTS = "rdinit=/python PYTHONHOME=/ PYTHONPATH=/py LD_LIBRARY_PATH=/lib -- -S -X utf8 /agent"

_AGENT = b"from immure.inside.vm.agent import main\nmain()\n"
_FOLDERS = ("dev", "proc", "sys", "served", "modules")
_PROBE = """import sys
sys.path.append(sys.argv[1])
import immure.inside.vm.agent
from immure.inside.core import linux
import marshal
modules = {name: getattr(module, "__file__", None) for name, module in sys.modules.items() if name != "__main__"}
sys.stdout.buffer.write(marshal.dumps((modules, linux.loaded_libraries())))
"""


def identity() -> list[object]:
    """Return a value that changes whenever the archive's content would, and that is quick to find."""
    inside = f"{IMPORT_ROOT}/immure/inside"
    sources = sorted(f"{folder}/{name}" for folder, _, names in os.walk(inside) for name in names if name[-3:] == ".py")
    found = [(path, os.stat(path)) for path in (os.path.realpath(sys.executable), *sources)]
    return [ARGUMENTS, *((path, status.st_size, status.st_mtime_ns) for path, status in found)]


def write(archive: BinaryIO, kernel: Kernel) -> str:
    """Write the initramfs in cpio's `newc` format, and return its digest."""
    digest = hashlib.sha256()
    made = set[str]()

    def add(name: str, mode: int, content: bytes = b"") -> None:
        if (parent := os.path.dirname(name)) and parent not in made:
            add(parent, stat.S_IFDIR | 0o755)
        made.add(name)
        entry = _entry(len(made), name, mode, content)
        digest.update(entry)
        archive.write(entry)

    for folder in _FOLDERS:
        add(folder, stat.S_IFDIR | 0o755)
    for name, content in _files(kernel):
        add(name, stat.S_IFREG | 0o755, content)
    add("TRAILER!!!", 0)
    return f"sha256:{digest.hexdigest()}"


def _entry(inode: int, name: str, mode: int, content: bytes) -> bytes:
    path = os.fsencode(name) + b"\0"
    fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + path
    return head + bytes(-len(head) % 4) + content + bytes(-len(content) % 4)


def _files(kernel: Kernel) -> Iterator[tuple[str, bytes]]:
    modules, libraries = _probe()
    yield "agent", _AGENT
    yield "python", _read(sys.executable)
    for place, path in enumerate(kernel.modules):
        yield f"modules/{place:03}", _read(path)
    for path in libraries:
        name = os.path.basename(path)
        if name.startswith(("ld-linux", "ld-musl")):  # Python names the dynamic loader by its absolute path.
            yield path.lstrip("/"), _read(path)
        elif path.startswith("/") and path not in modules.values():
            yield f"lib/{name}", _read(path)
    for name, file in modules.items():
        if file:
            yield _module(name, file)


def _module(name: str, file: str) -> tuple[str, bytes]:
    """Return a module's path and content in the archive. Source is compiled here, far faster than under emulation."""
    from importlib.util import MAGIC_NUMBER

    stem = "py/" + name.replace(".", "/")
    if os.path.basename(file).startswith("__init__."):
        stem += "/__init__"
    if not file.endswith(".py"):
        return stem + os.path.splitext(file)[1], _read(file)
    code = compile(_read(file), f"/{stem}.py", "exec", dont_inherit=True, optimize=2)
    return f"{stem}.pyc", MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def _probe() -> tuple[dict[str, str | None], list[str]]:
    """Find the file of each module that the guest's agent loads, and each shared library."""
    command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROBE, IMPORT_ROOT]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HostUnsupported(f"{sys.executable} cannot run in a guest: {reason}", fix="run `immure doctor`")
    modules, libraries = marshal.loads(done.stdout)
    modules.pop("os.path", None)  # Another name for posixpath.
    return modules, libraries


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
