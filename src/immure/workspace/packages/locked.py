"""Find the packages that a lock file names in the caller's caches.

A cache also holds other projects' private code, and a workload can write a lock file. So a name is never enough: a
package is found only if the lock file has its hash, which nobody knows without having had the package.
"""

import base64
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

#: The most entries of one lock file that are looked for.
_MAX_PACKAGES = 20_000
#: Returns the content of a file by its relative path, or nothing if that cannot be read.
Read = Callable[[str], bytes]


class Source(NamedTuple):
    """The lock file's text, and the functions through which a search reads the project and the cache."""

    lock: str
    #: Reads a file in the lock file's folder.
    in_project: Read
    in_cache: Read
    #: Lists a folder of the cache.
    names: Callable[[str], list[str]]


def _crates(source: Source) -> Iterator[str]:
    pattern = r'name = "([\w-]+)"\s+version = "([\w.+-]+)"\s+source = "[^"]*"\s+checksum = "([0-9a-f]{64})"'
    packages = set(re.findall(pattern, source.lock)[:_MAX_PACKAGES])
    for registry in source.names("index"):
        for name, version, checksum in packages:
            folder = {1: "1", 2: "2", 3: f"3/{name[0]}"}.get(len(name), f"{name[:2]}/{name[2:4]}")
            entry = f"index/{registry}/.cache/{folder.lower()}/{name.lower()}"
            # Cargo needs the entry of every package, even of one for another platform that it never downloaded.
            if f'"{checksum}"'.encode() in source.in_cache(entry):
                yield from (entry, f"index/{registry}/config.json")
                archive = f"cache/{registry}/{name}-{version}.crate"
                if hashlib.sha256(source.in_cache(archive)).hexdigest() == checksum:
                    yield archive


def _go_modules(source: Source) -> Iterator[str]:
    pattern = r"^([\w./~-]+) (v[\w.+-]+)(/go\.mod)? (h1:[\w+/]{43}=)"
    for module, version, only_go_mod, checksum in set(re.findall(pattern, source.lock, re.MULTILINE)[:_MAX_PACKAGES]):
        stem = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", f"{module}/@v/{version}")
        if only_go_mod:
            listing = f"{hashlib.sha256(source.in_cache(f'{stem}.mod')).hexdigest()}  go.mod\n"
            if f"h1:{base64.b64encode(hashlib.sha256(listing.encode()).digest()).decode()}" == checksum:
                yield f"{stem}.mod"
        elif source.in_cache(f"{stem}.ziphash").strip() == checksum.encode():
            yield from (f"{stem}.zip", f"{stem}.ziphash", f"{stem}.info")


def _yarn_archives(source: Source) -> Iterator[str]:
    checksums = set(re.findall(r"checksum: (?:\w+/)?([0-9a-f]{128})", source.lock))
    for name in set(re.findall(rb"/cache/([\w@.+-]+\.zip)/", source.in_project(".pnp.cjs"))[:_MAX_PACKAGES]):
        if hashlib.sha512(source.in_cache(name.decode())).hexdigest() in checksums:
            yield name.decode()


class Cache(NamedTuple):
    lock_file: str
    #: The cache's usual path within HOME.
    usual: str
    #: The environment variables that relocate the cache on the host, as `VARIABLE/subpath`. The first that is set wins.
    moved_by: tuple[str, ...]
    find: Callable[[Source], Iterator[str]]

    def on_host(self, home: str) -> str:
        for variable, _, beneath in (entry.partition("/") for entry in self.moved_by):
            if (folder := os.environ.get(variable, "").partition(":")[0]).startswith("/"):
                return os.path.realpath(f"{folder}/{beneath}")
        return os.path.realpath(f"{home}/{self.usual}")


_YARN = Cache(
    "yarn.lock", ".yarn/berry/cache", ("YARN_GLOBAL_FOLDER/cache", "XDG_DATA_HOME/yarn/berry/cache"), _yarn_archives
)
#: Each cache, by the name of the program that uses it.
CACHES = {
    "cargo": Cache("Cargo.lock", ".cargo/registry", ("CARGO_HOME/registry",), _crates),
    "go": Cache(
        "go.sum",
        "go/pkg/mod/cache/download",
        ("GOMODCACHE/cache/download", "GOPATH/pkg/mod/cache/download"),
        _go_modules,
    ),
    "yarn": _YARN,
    "node": _YARN,
}
