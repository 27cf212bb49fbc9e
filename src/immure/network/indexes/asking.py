"""Ask each package manager which indexes it uses. None of the questions makes it use the network."""

import ast
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

from immure.credentials import index_credentials
from immure.network.indexes.index import Answer, Index, Kind, Origin
from immure.network.indexes.programs import NoAnswer, Program
from immure.policy import joins
from immure.workspace.user_settings.scrubbing import Scrubber

#: The sections of pip's settings that `pip install` reads. A later one overrides an earlier one.
_PIP_SECTIONS = ("global", "install", ":env:")
#: What cargo's settings call its built-in registry.
_CARGO_DEFAULT = "crates-io"


def ask(program: Program) -> Answer:
    """Raises `NoAnswer`."""
    answer = Answer(files=list(program.files))
    try:
        _QUESTIONS[program.name](program, answer)
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError):
        raise NoAnswer("gave an answer, or has settings, that cannot be read") from None
    return answer


def _add(answer: Answer, kind: Kind, url: str, *, name: str = "", ca: str | None = None) -> None:
    """Add an index, without any secret in its URL. One in a folder of this machine needs no grant."""
    if not re.match(r"https?://", url, re.IGNORECASE):
        return
    try:
        Origin.of(clean := (Scrubber().value(url) or "").rstrip("/"))
    except ValueError:
        answer.problems.append("has an index whose URL cannot be read; write any `/` or `@` in its credential with `%`")
        return
    answer.indexes.append(Index(kind, clean, name, os.path.join("/", os.path.expanduser(ca)) if ca else ""))


def _ask_pip(pip: Program, answer: Answer) -> None:
    listing = pip.run("config", "list", "--verbose", variables={"PIP_QUIET": "0"})
    answer.files += re.findall(r"will try loading '(.*)'", listing)
    pairs = re.findall(r"(?m)^([\w:-]+)\.([\w-]+)=(.*)$", listing)
    settings = {
        key: ast.literal_eval(value) for wanted in _PIP_SECTIONS for section, key, value in pairs if section == wanted
    }
    if "index-url" not in settings:
        manual = pip.run("install", "--help", variables={"COLUMNS": "500"})
        default = re.search(r"(?s)--index-url <url>.*?\(default:?\s+(https?://[^\s)]+)", manual)
        settings["index-url"] = default[1] if default else ""
        if not default:
            answer.problems.append("does not say what its default index is")
    if settings.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
        for url in f"{settings['index-url']} {settings.get('extra-index-url', '')}".split():
            _add(answer, "python", url, ca=settings.get("cert"))
    for url in settings.get("find-links", "").split():
        _add(answer, "links", url, ca=settings.get("cert"))


def _ask_uv(uv: Program, answer: Answer) -> None:
    listing = uv.run(
        *("pip", "compile", "--emit-index-url", "--emit-find-links", "--offline", "--no-cache", "--no-header"),
        *("--python", sys.executable, os.devnull),
    )
    # That lists neither the indexes' names, nor those that serve only the packages that are pinned to them.
    named = list(_uvs_named_indexes(uv))
    for name, url in named:
        _add(answer, "python", url, name=name)
    for option, url in re.findall(r"(?m)^--(index-url|extra-index-url|find-links) (\S+)", listing):
        if all(url.rstrip("/") != each.rstrip("/") for _, each in named):
            _add(answer, "links" if option == "find-links" else "python", url)


def _uvs_named_indexes(uv: Program) -> Iterator[tuple[str, str]]:
    for variable in ("UV_INDEX", "UV_DEFAULT_INDEX"):
        yield from re.findall(r"(?<!\S)([\w.-]+)=(\S+)", uv.variables.get(variable, ""))
    if uv.variables.get("UV_NO_CONFIG", "").lower() not in ("1", "true"):
        for path in uv.files:
            for table in tomllib.loads(index_credentials.text_of(path)).get("index", ()):
                yield table.get("name", ""), table["url"]


def _ask_npm(npm: Program, answer: Answer) -> None:
    with tempfile.TemporaryDirectory() as cache:  # npm writes a log there.
        said = json.loads(npm.run("config", "list", "--json", "--no-update-notifier", f"--cache={cache}"))
    answer.files += [said["globalconfig"], said["userconfig"]]
    # npm leaves out, or blanks, a registry whose URL has a credential.
    written: dict[str, Any] = {}
    for place in (*answer.files[-2:], index_credentials.ENVIRONMENT):
        written |= {
            key: index_credentials.expanded(value) for key, value in index_credentials.npm_settings(place).items()
        }
    for key, url in (written | said).items():
        if re.fullmatch(r"(@[^:]+:)?registry", key):
            _add(answer, "npm", url if "://" in url else written.get(key, ""), ca=said.get("cafile"))


def _ask_cargo(cargo: Program, answer: Answer) -> None:
    """Read cargo's settings, which only its unstable builds can list, and ask it for its default."""
    config: dict[str, Any] = {}
    for path in cargo.files:
        config = joins.by_default(config, tomllib.loads(index_credentials.text_of(path)), "")
    ca = cargo.variables.get("CARGO_HTTP_CAINFO") or config.get("http", {}).get("cainfo")
    sources = config.get("source", {})
    urls = {name: table["index"] for name, table in config.get("registries", {}).items() if "index" in table}
    urls = {name.upper().replace("-", "_"): url for name, url in urls.items()}
    for variable, url in cargo.variables.items():
        if registry := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable):
            urls[registry[1]] = url
    # Cargo finds the token for a source by looking for its URL among the registries.
    names = {table["registry"]: "" for table in sources.values() if "registry" in table}
    names |= {url: name for name, url in urls.items()}
    replaced = [table.get("registry") for table in sources.values() if "replace-with" in table]
    for url in (url for url in names if url not in replaced):
        if url.startswith("sparse+"):
            _add(answer, "cargo", url.removeprefix("sparse+"), name=names[url], ca=ca)
        elif not url.startswith("file:"):
            answer.problems.append("has an index in a git repository, which is not granted; use its `sparse+` URL")
    if "replace-with" not in sources.get(_CARGO_DEFAULT, {}):
        _add(answer, "cargo", _cargos_default(cargo), ca=ca)


def _cargos_default(cargo: Program) -> str:
    """Have cargo search through a proxy of a kind that does not exist. It dials nothing, and logs what it wanted."""
    with tempfile.TemporaryDirectory() as home:
        variables = {"CARGO_HOME": home, "CARGO_HTTP_PROXY": "none://none", "CARGO_NET_RETRY": "0"}
        variables |= {"CARGO_LOG": "network=debug"}
        variables |= {"CARGO_NET_OFFLINE": "false", "CARGO_REGISTRIES_CRATES_IO_PROTOCOL": "sparse"}
        said = cargo.run("search", "x", "--registry", _CARGO_DEFAULT, variables=variables, may_fail=True)
    if not (url := re.search(r"(https://[\w./-]+)/config\.json", said)):
        raise NoAnswer("does not say what its default registry is")
    return url[1]


_QUESTIONS: dict[str, Callable[[Program, Answer], None]] = {
    "pip": _ask_pip,
    "uv": _ask_uv,
    "npm": _ask_npm,
    "cargo": _ask_cargo,
}
