"""Read and write git's configuration syntax. immure never runs the host's git on a repository that a workload wrote."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ESCAPED = r'\\(?:\r?\n|[ntb"\\]|\Z)'
_TOKEN = re.compile(
    r"[\s\ufeff]++|[#;][^\n]*+"
    r'|\[(?P<section>[A-Za-z\d.-]++)(?:[ \t]++"(?P<name>(?:[^"\\\n]|\\.)*+)")?\]'
    r"|(?P<key>[A-Za-z][A-Za-z\d-]*+)[ \t\r]*+"
    rf'(?:=(?P<value>(?:[^"\\\n#;]|{_ESCAPED}|"(?:[^"\\\n]|{_ESCAPED})*+")*+)(?=[\n#;]|\Z)|(?=\n|\Z))',
    re.ASCII,
)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": "", "\r\n": ""}
_PIECE = re.compile(r'\\(\r\n|.|\Z)|"|[ \t\r]+|[^"\\ \t\r]+', re.DOTALL)


class Setting(NamedTuple):
    section: str
    name: str | None
    key: str
    value: str
    #: Where it stands in the text that it was read from.
    span: tuple[int, int] = (0, 0)

    @property
    def dotted(self) -> str:
        return ".".join(part for part in (self.section, self.name, self.key) if part is not None)


def parse(text: str) -> list[Setting]:
    """Raises ValueError for text that git would refuse."""
    settings, section, name, place = [], "", None, 0
    while place < len(text):
        token = _TOKEN.match(text, place)
        if token is None:
            raise ValueError(f"line {text.count(chr(10), 0, place) + 1} is not git configuration")
        if token["section"]:
            quoted = "" if token["name"] is None else "." + re.sub(r"\\(.)", r"\1", token["name"])
            section, dot, rest = (token["section"].lower() + quoted).partition(".")
            name = rest if dot else None
        elif token["key"]:
            value = "true" if token["value"] is None else _unquote(token["value"])
            settings.append(Setting(section, name, token["key"].lower(), value, token.span()))
        place = token.end()
    return settings


def parse_leniently(text: str | None) -> list[Setting]:
    """Nothing, for a missing file or one that git would refuse as well."""
    try:
        return parse(text or "")
    except ValueError:
        return []


def last(settings: Iterable[Setting], dotted: str) -> str | None:
    values = [setting.value for setting in settings if setting.dotted == dotted]
    return values[-1] if values else None


def render(settings: Iterable[Setting]) -> str:
    lines, heading = [], None
    for setting in settings:
        if heading != (setting.section, setting.name):
            heading = (setting.section, setting.name)
            lines.append(
                f"[{setting.section}]" if setting.name is None else f"[{setting.section} {_quote(setting.name)}]"
            )
        is_plain = re.fullmatch(r"[\w+*/:@.~-]+", setting.value)
        lines.append(f"\t{setting.key} = {setting.value if is_plain else _quote(setting.value)}")
    return "".join(f"{line}\n" for line in lines)


def _unquote(raw: str) -> str:
    """Outside quotes, white space counts only after some text, and only if something follows it."""
    parts: list[str] = []
    gap, is_quoted = "", False
    for piece in _PIECE.finditer(raw):
        if not is_quoted and piece[0][0] in " \t\r":
            gap = piece[0] if parts else ""
            continue
        is_quoted ^= piece[0] == '"'
        plain = piece[0].strip('"') if piece[1] is None else _ESCAPES.get(piece[1], piece[1])
        parts += filter(None, (gap, plain))
        gap = ""
    return "".join(parts)


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
