"""Read and write git's configuration syntax. immure never runs the host's git on a repository that a workload wrote."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ESCAPED = r"\\\r?\n|\\."
_TOKEN = re.compile(
    r"[\s\ufeff]++|[#;][^\n]*+"
    r'|\[(?P<section>[\w.-]++)(?:[ \t]++"(?P<name>(?:[^"\\\n]|\\.)*+)")?\]'
    r"|(?P<key>[A-Za-z][\w-]*+)[ \t\r]*+"
    rf'(?:=(?P<value>(?:[^"\\\n#;]|{_ESCAPED}|"(?:[^"\\\n]|{_ESCAPED})*+")*+))?(?=[\n#;]|\Z)',
    re.ASCII,
)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": "", "\r\n": ""}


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
            section, dot, old_style = token["section"].lower().partition(".")
            name = re.sub(r"\\(.)", r"\1", token["name"]) if token["name"] is not None else old_style if dot else None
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
    def plain(match: re.Match[str]) -> str:
        return "" if match[1] is None else _ESCAPES.get(match[1], match[1])

    return re.sub(r'"|\\(\r\n|.)', plain, raw.strip(" \t\r"), flags=re.DOTALL)


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
