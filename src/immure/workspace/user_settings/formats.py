"""Read settings files into tables, and write tables as such files. Each parser is imported only when it is needed."""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Table = dict[str, Any]

_MAX_DOTS = 200


class Format(NamedTuple):
    load: Callable[[str], object]
    dump: Callable[[Table], str]


class _Unsupported(ValueError):
    """A file that is well formed, but that could take any amount of time or memory to read."""


def load(name: str, text: str) -> Table:
    """Read a file. Raises ValueError if it is not in the format. The error says nothing of the content."""
    try:
        table = FORMATS[name].load(text)
    except _Unsupported:
        raise
    except Exception:  # YAML's parser alone raises a dozen kinds.
        raise ValueError("is not well formed") from None
    if not isinstance(table, dict | None):
        raise ValueError("is not well formed")
    return table or {}


def dump(name: str, table: Table) -> str:
    return FORMATS[name].dump(table)


def of_agents_file(path: str) -> tuple[str, int]:
    """Return the format of an agent's settings file, and its largest size in MiB.

    Claude Code keeps some settings in a JSON file that grows with every project.
    """
    if path.endswith((".json", ".jsonc")):
        return "jsonc", 32
    return "toml" if path.endswith(".toml") else "yaml", 1


def _pairs(separator: str, between: str) -> Format:
    """Return a format with a key and a value on each line. A key can repeat, and any other line is a key alone."""

    def load_pairs(text: str) -> Table:
        table: Table = {}
        for line in filter(None, map(str.strip, text.splitlines())):
            key, *value = [line] if line.startswith(("#", ";")) else re.split(separator, line, maxsplit=1)
            table.setdefault(key, []).extend(value)
        return table

    def dump_pairs(table: Table) -> str:
        lines = ([key + between + value for value in values] or [key] for key, values in table.items())
        return "".join(f"{line}\n" for each in lines for line in each)

    return Format(load_pairs, dump_pairs)


def _load_lines(text: str) -> Table:
    """Return each line under a key of its own, in which its repeats are numbered."""
    seen: collections.Counter[str] = collections.Counter()
    table = {}
    for line in text.splitlines():
        seen[line] += 1
        table[f"{seen[line]} {line}"] = line
    return table


def _dump_lines(table: Table) -> str:
    return "".join(f"{line}\n" for line in table.values())


def _load_jsonc(text: str) -> object:
    """Read JSON that may have comments, and commas before closing brackets."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    for noise in (r"//[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*+[\]}])"):
        text = re.sub(rf'(?s)("(?:[^"\\]|\\.)*+"?)|{noise}', lambda piece: piece[1] or " ", text)
    return json.loads(text) if text.strip() else None


def _load_toml(text: str) -> object:
    # The parser's memory grows with the square of a dotted key's length.
    if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
        raise _Unsupported(f"has a line with over {_MAX_DOTS} dots")
    return msgspec.toml.decode(text)


def _load_yaml(text: str) -> object:
    """Parse in Python, since deep nesting overflows the stack of the parser in C. A few aliases can mean gigabytes."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    class Loader(yaml.SafeLoader):  # type: ignore[misc, unused-ignore]
        def fetch_alias(self) -> None:
            raise _Unsupported("has YAML aliases")

    return yaml.load(text, Loader)


def _load_ini(text: str) -> Table:
    import configparser

    parser = configparser.RawConfigParser(strict=False, default_section="")
    try:
        parser.read_string(text)
    except configparser.Error:
        raise ValueError from None
    return {section: dict(parser[section]) for section in parser.sections()}


def _dump_ini(table: Table) -> str:
    lines = []
    for section, settings in table.items():
        lines += [f"[{section}]", *(f"{key} = {value}".replace("\n", "\n\t") for key, value in settings.items())]
    return "".join(f"{line}\n" for line in lines)


def _load_maven(text: str) -> Table:
    from xml.etree import ElementTree

    def content(element: "Element") -> Table | str:
        children: Table = {}
        for child in element:
            children.setdefault(child.tag.rpartition("}")[2], []).append(content(child))
        return children or (element.text or "").strip()

    found = content(ElementTree.fromstring(text.strip()))
    return found if isinstance(found, dict) else {}


def _dump_maven(table: Table) -> str:
    import html

    def lines(tag: str, content: Table | str, indent: str) -> Iterator[str]:
        if isinstance(content, str):
            yield f"{indent}<{tag}>{html.escape(content, quote=False)}</{tag}>\n"
            return
        yield f"{indent}<{tag}>\n"
        for name, children in content.items():
            for child in children:
                yield from lines(name, child, f"{indent}  ")
        yield f"{indent}</{tag}>\n"

    return "".join(lines("settings", table, ""))


FORMATS = {
    "assignments": _pairs(r"(?<!\s)\s*=\s*", "="),
    "words": _pairs(r"\s+", " "),
    "lines": Format(_load_lines, _dump_lines),
    "ini": Format(_load_ini, _dump_ini),
    "maven": Format(_load_maven, _dump_maven),
    "json": Format(msgspec.json.decode, lambda table: f"{msgspec.json.encode(table).decode()}\n"),
    "jsonc": Format(_load_jsonc, lambda table: f"{json.dumps(table, indent=2)}\n"),
    "toml": Format(_load_toml, lambda table: msgspec.toml.encode(table).decode()),
    "yaml": Format(_load_yaml, lambda table: msgspec.yaml.encode(table).decode()),
}
