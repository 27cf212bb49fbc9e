"""The requests with which a package manager reads an index.

A lent credential often works for much else on its host, such as listing tokens or reading repositories. So there is
no rule for a whole folder there, only for the shapes of the paths that an installation needs.
"""

import itertools
import re
import urllib.parse

from immure.network.indexes.index import Index
from immure.workspace.git.redaction import STAND_IN
from immure.workspace.user_settings.scrubbing import Scrubber

#: Wheels may be anywhere on the index's host. uv reads parts of one, after asking for its size.
_WHEELS = ("GET /**/*.whl", "HEAD /**/*.whl", "GET /**/*.metadata")
#: Other archives could be those of repositories, so they must be near the index.
_SOURCE_ARCHIVES = ("*.tar.*", "*.tgz", "*.zip")

#: A crate is filed by the length of its name, or by its first two pairs of letters.
_CRATE_FOLDERS = ("1", "2", "3/?", "??/??")

#: The paths beneath each kind of index.
_BENEATH = {
    "python": ("/", "/*", "/*/"),
    "links": ("", "/"),
    # npm's accounts and tokens are beneath `/-/`, and have none of these shapes.
    "npm": ("/*", "/@*/*", "/*/latest", "/*/*.*.*", "/**/*.tgz", "/download/@*/**", "/-/v1/search"),
    "cargo": ("/config.json", *(f"/{folder}/*" for folder in _CRATE_FOLDERS)),
}
_ANYWHERE = {"python": _WHEELS, "links": _WHEELS, "npm": ("GET /**/-/*.tgz", "GET /**/-/@*/*.tgz"), "cargo": ()}


def of_index(index: Index) -> list[str]:
    top = _path_pattern(index.url)
    rules = [*(f"GET {top + path or '/'}" for path in _BENEATH[index.kind]), *_ANYWHERE[index.kind]]
    return rules + _source_archives(top.rpartition("/")[0]) if index.kind in ("python", "links") else rules


def of_crates(template: str) -> list[str]:
    """Return the rules for the `dl` of a cargo registry's `config.json`."""
    if "{" not in template:
        template = f"{template.rstrip('/')}/{{crate}}/{{version}}/download"
    path = _path_pattern(template).replace("{version}", "*.*.*").replace("{sha256-checksum}", "?" * 64)
    paths = dict.fromkeys(re.sub(r"\{(?:lower)?prefix\}", folder, path) for folder in _CRATE_FOLDERS)
    return ["GET " + "/".join(map(_with_stars, each.split("/"))) for each in paths]


def _with_stars(name: str) -> str:
    """Put a `*` for each marker in one name of a path. Question marks can stand only by themselves."""
    return re.sub(r"(?:\{[\w-]+\}|[?*])+", "*", name) if name.strip("?") else name


def of_sample(index: Index, url: str, package: str) -> list[str]:
    """Return the rules for the URLs that are like this one, at which the index has a page or a file of `package`."""
    names = _path_pattern(url).split("/")[1:-1]
    # A folder that is named after the package, its first letter or a hash is another for each package.
    shape = ["*" if package in name or re.fullmatch(r"[0-9a-f]+|.", name) else name for name in names]
    shared = list(itertools.takewhile(lambda name: name != "*", shape))
    if not url.startswith(_root_of(index.url)):
        path = [*shared[:1], "**"]  # On a host that many customers share, the first folder is the customer's.
    elif urllib.parse.urlsplit(url).path.endswith((".whl", ".tar.gz")):
        return _source_archives("".join(f"/{name}" for name in shared))
    elif shared:
        path = [*shape, "*/" if url.endswith("/") else "*"]
    else:
        return []
    return [f"{method} /{'/'.join(path)}" for method in ("GET", "HEAD")]


def _root_of(url: str) -> str:
    return "/".join(url.split("/")[:3]) + "/"


def _source_archives(folder: str) -> list[str]:
    return [f"GET {folder}/**/{name}" for name in _SOURCE_ARCHIVES]


def _path_pattern(url: str) -> str:
    """Return a URL's path as a rule has it, with `*` in place of any token, and no final slash."""
    scrubbed = Scrubber().value(re.sub(r"[*\s]", lambda char: urllib.parse.quote(char[0]), url)) or ""
    names = urllib.parse.urlsplit(scrubbed).path.split("/")
    return "".join(f"/{'*' if STAND_IN in name else name}" for name in names if name not in ("", ".", ".."))
