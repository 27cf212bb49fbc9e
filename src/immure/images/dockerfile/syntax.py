"""Split a Dockerfile into instructions, and refuse those that immure does not carry out."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from immure import extras
from immure.images.dockerfile.plan import DockerfileError, Origin
from immure.policy.document import stray_in
from immure.text import clipped, did_you_mean, escape_controls

with extras.required("build", "reading a Dockerfile"):
    import e2b_dockerfile_utils as parser

MAX_CHARACTERS = 512 << 10
MAX_INSTRUCTIONS = 2000

#: Every instruction that is accepted, with its flags.
FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ARG", "ENV", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    **dict.fromkeys(("LABEL", "EXPOSE", "VOLUME", "STOPSIGNAL", "MAINTAINER"), ()),
}

_STANDARD_SYNTAX = r"(docker\.io/)?docker/dockerfile(-upstream)?([:@]\S+)?"
#: An escape at the end of a line, and the comments and blank lines after it. To Go, 1C to 1F are not white space.
_CONTINUATION = r"[\\`][ \t]*+\n(?:[^\S\n\x1c-\x1f]*+(?:#.*)?\n)*+"
_ENDING_FIX = "end it with a line that has only its name, and no space before or after that"
_MAX_DIRECTIVE = 4096
_MAX_LEXING = 1 << 20


class Document(NamedTuple):
    """A here-document."""

    name: str
    #: Its lines as they are written, and without their leading tabs if it starts with `<<-`.
    raw: str
    content: str
    expands: bool


class Instruction(NamedTuple):
    origin: Origin
    name: str
    #: The value of each flag but `--mount`, which may be repeated.
    flags: dict[str, str]
    mounts: list[str]
    #: For `ENV` and `LABEL`, a name, a value and a separator for each pair. A here-document's marker is left in.
    words: list[str]
    is_json: bool
    documents: list[Document]


@contextlib.contextmanager
def blaming(origin: Origin) -> Iterator[None]:
    """Turn a ValueError in the block into an error that names the line."""
    try:
        yield
    except ValueError as error:
        raise origin.error(escape_controls(clipped(str(error), 300))) from None


def is_marker(word: str) -> bool:
    """Whether a word is such as `<<EOF`, and nothing more."""
    return bool(re.fullmatch(r"""\d*<<-?\s*+(?:"[^<"]*"|'[^<']*'|[^<\s"'])++""", word))


def parse(text: str, file: str) -> tuple[list[Instruction], str]:
    """Return a Dockerfile's instructions, and its escape character."""
    _check_text(text, file)
    try:
        tree = parser.parse_dockerfile_ast(text)
    except parser.DockerfileSyntaxError as error:
        problem = str(error).partition(": ")[2]
        if problem.startswith("unknown instruction: "):
            problem += did_you_mean(problem.partition(": ")[2], FLAGS)
        line = error.line or 1
        fix = _ENDING_FIX if problem == "unterminated heredoc" else stray_in(text.split("\n")[line - 1][:500])
        raise Origin(file, line, "").error(escape_controls(clipped(problem, 300)), fix) from None
    except RecursionError:
        raise DockerfileError(f"{file}: a list is nested too deeply") from None
    if len(tree.instructions) > MAX_INSTRUCTIONS:
        raise DockerfileError(f"{file}: a Dockerfile has at most {MAX_INSTRUCTIONS} instructions")
    return [_instruction(parsed, file) for parsed in tree.instructions], tree.escape_token


def _check_text(text: str, file: str) -> None:
    """Refuse another language, and text over which the parser would take a time that grows with its square."""
    if len(text) > MAX_CHARACTERS:
        raise DockerfileError(f"{file}: a Dockerfile is at most {MAX_CHARACTERS >> 10} KiB")
    if "\0" in text:
        raise Origin(file, text.count("\n", 0, text.index("\0")) + 1, "").error("it has a NUL character")
    for number, line in enumerate(text.split("\n", 4)[:4], 1):
        if not (directive := re.fullmatch(r"\s*#\s*(\w+)\s*=(.*)", line)):
            break
        origin, value = Origin(file, number, ""), directive[2].strip()
        if len(line) > _MAX_DIRECTIVE:
            raise origin.error(f"a directive is at most {_MAX_DIRECTIVE} characters")
        if directive[1].lower() == "syntax" and not re.fullmatch(_STANDARD_SYNTAX, value):
            raise origin.error(f"`# syntax={escape_controls(value)}` is not supported", "use docker/dockerfile:1")
    lines = re.sub(_CONTINUATION, "", text).split("\n")
    if sum(line.count("${") * len(line) for line in lines if "<<" in line) > _MAX_LEXING:
        raise DockerfileError(f"{file}: the lines that start here-documents are too long", fix="split them")


def _instruction(parsed: parser.DockerfileInstruction, file: str) -> Instruction:
    name = parsed.name
    origin = Origin(file, parsed.start_line, escape_controls(clipped(" ".join(parsed.original.split()), 200)))
    if name not in FLAGS:
        raise origin.error(f"{name} is not supported", "write its instruction in the Dockerfile that uses this image")
    flags, mounts = {}, []
    for flag in parsed.flags:
        key, _, value = flag.removeprefix("--").partition("=")
        if key not in FLAGS[name]:
            known = ", ".join(f"--{each}" for each in FLAGS[name]) or "no flags"
            shown = escape_controls(clipped(key, 100))
            raise origin.error(f"{name} --{shown} is not supported", f"leave it out: {name} takes {known}")
        if not value and key != "link":
            raise origin.error(f"{name} --{key} needs a value", f"write --{key}=VALUE")
        if key in flags:
            raise origin.error(f"{name} has --{key} twice")
        if key == "mount":
            mounts.append(value)
        else:
            flags[key] = value
    if not parsed.args and not (parsed.json and name in ("CMD", "ENTRYPOINT")):
        raise origin.error(f"{name} needs an argument")
    if parsed.json and re.search("[\0\ud800-\udfff]", "".join(parsed.args)):
        raise origin.error("it has a NUL or half of a character")
    documents = [
        Document(
            each.name, each.content, re.sub(r"(?m)^\t+", "", each.content) if each.chomp else each.content, each.expand
        )
        for each in parsed.heredocs
    ]
    return Instruction(origin, name, flags, mounts, parsed.args, parsed.json, documents)
