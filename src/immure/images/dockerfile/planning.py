"""Turn a Dockerfile into a `Plan`. The whole file is checked before any image is asked for."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from immure.images import formats
from immure.images.dockerfile import values
from immure.images.dockerfile.files import read_text
from immure.images.dockerfile.plan import DockerfileError, Plan, Stage
from immure.images.dockerfile.stage import PROXY_ARGUMENTS, StageReader, declare
from immure.images.dockerfile.syntax import MAX_CHARACTERS, Instruction, blaming, parse
from immure.images.dockerfile.words import Expander
from immure.images.formats import Settings
from immure.policy.sections.image import ImageName, UntrustedName
from immure.text import clipped, did_you_mean, escape_controls, listed

SettingsOf = Callable[[ImageName], Settings]


class _Section(NamedTuple):
    """A stage as it is written."""

    start: Instruction
    name: str | None
    body: list[Instruction]


class _Uses(NamedTuple):
    """A stage's base, and what `--from` stands for in each of its instructions."""

    base: int | ImageName | None
    sources: list[int | ImageName | None]


def plan_file(
    path: str,
    settings_of: SettingsOf,
    *,
    target: str | None = None,
    arguments: Mapping[str, str] | None = None,
    context: str | None = None,
) -> Plan:
    """Plan the Dockerfile at a path. If it is in `context`, by default its folder, no link may lead out of that."""
    text = read_text(path, context or os.path.dirname(path), MAX_CHARACTERS)
    if text is None:
        raise DockerfileError(f"{escape_controls(path)}: there is no such file", fix="name the Dockerfile with -f")
    return plan_text(text, escape_controls(path), settings_of, target=target, arguments=arguments)


def plan_text(
    text: str,
    file: str,
    settings_of: SettingsOf,
    *,
    target: str | None = None,
    arguments: Mapping[str, str] | None = None,
) -> Plan:
    """Plan a Dockerfile that messages call `file`. `settings_of` is called for each base image that is needed."""
    given = arguments or {}
    instructions, escape = parse(re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff"), file)
    preamble, sections = _split(instructions, file)
    last = _target(sections, target, file)
    expander = Expander(escape)
    outer = _predefined(sections[last].name)
    predefined = set(outer)
    outer.update({name: given[name] for name in outer if name in given})
    for instruction in preamble:
        with blaming(instruction.origin):
            declare(instruction, outer, given, {}, expander)

    readers: dict[int, StageReader] = {}
    stages = []
    for index, uses in _needed(sections, last, lambda word: expander.word(word, outer)):
        start, name, body = sections[index]
        if isinstance(uses.base, int):
            base, inherited = readers[uses.base].settings, readers[uses.base].variables
        else:
            base, inherited = settings_of(uses.base) if uses.base else Settings(), {}
        if base.on_build:
            raise start.origin.error(f"{uses.base} has ONBUILD instructions, which are not supported")
        with blaming(start.origin):
            expander.spend(sum(len(name) + len(value) for name, value in inherited.items()))
            reader = readers[index] = StageReader(base, inherited, given, outer, expander)
        for instruction, source in zip(body, uses.sources, strict=True):
            reader.read(instruction, source)
        steps, settings = tuple(reader.steps), reader.settings
        stages.append(
            Stage(origin=start.origin, index=index, name=name, base=uses.base, steps=steps, settings=settings)
        )
    declared = {word.partition("=")[0] for each in instructions if each.name == "ARG" for word in each.words}
    return Plan(tuple(stages), tuple(sorted(given.keys() - declared - predefined - PROXY_ARGUMENTS)))


def _split(instructions: list[Instruction], file: str) -> tuple[list[Instruction], list[_Section]]:
    """Return the instructions before the first `FROM`, and the stages."""
    preamble: list[Instruction] = []
    sections: list[_Section] = []
    for instruction in instructions:
        with blaming(instruction.origin):
            values.check(instruction)
            if instruction.name == "FROM":
                name = instruction.words[2].lower() if len(instruction.words) == 3 else None
                if name and not re.fullmatch(r"[a-z][a-z0-9_.-]{0,199}", name):
                    raise ValueError("a stage's name is a letter, and then letters, digits, `_`, `.` and `-`")
                sections.append(_Section(instruction, name, []))
            elif sections:
                sections[-1].body.append(instruction)
            elif instruction.name == "ARG":
                preamble.append(instruction)
            else:
                raise ValueError(f"{instruction.name} comes before the first FROM, where only ARG can be")
    if not sections:
        raise DockerfileError(f"{file}: it has no FROM", fix="start it with a line such as `FROM debian:12`")
    return preamble, sections


def _named(sections: list[_Section]) -> dict[str, int]:
    return {section.name: index for index, section in enumerate(sections) if section.name}


def _target(sections: list[_Section], target: str | None, file: str) -> int:
    if not target:
        return len(sections) - 1
    if target.lower() not in (names := _named(sections)):
        problem = f"no stage is called `{escape_controls(clipped(target, 100))}`{did_you_mean(target, names)}"
        fix = f"choose from {listed(list(names), 10)}" if names else "name one with `FROM IMAGE AS NAME`"
        raise DockerfileError(f"{file}: {problem}", fix=fix)
    return names[target.lower()]


def _predefined(target: str | None) -> dict[str, str]:
    architecture = formats.this_platform().architecture
    platform = {
        "PLATFORM": f"linux/{architecture}",
        "OS": "linux",
        "OSVERSION": "",
        "ARCH": architecture,
        "VARIANT": "",
    }
    both = {side + name: value for side in ("BUILD", "TARGET") for name, value in platform.items()}
    return {**both, "TARGETSTAGE": target or "default"}


def _needed(sections: list[_Section], last: int, expand: Callable[[str], str]) -> list[tuple[int, _Uses]]:
    """Return the index of each stage that the stage `last` needs, in order, with what it uses."""
    needed, found, names = {last}, [], _named(sections)
    for index in range(last, -1, -1):
        if index in needed:
            start, _, body = sections[index]
            earlier = _named(sections[:index])
            with blaming(start.origin):
                _check_platform(expand(start.flags.get("platform", "")))
                base = _base(start.words[0], expand(start.words[0]), earlier)
            sources = [_source(each, index, earlier, names) for each in body]
            needed.update(each for each in (base, *sources) if isinstance(each, int))
            found.append((index, _Uses(base, sources)))
    return found[::-1]


def _check_platform(platform: str) -> None:
    own = formats.this_platform().architecture
    if platform.lower().removeprefix("linux/").partition("/")[0] not in ("", "linux", own, os.uname().machine):
        raise ValueError(f"FROM --platform={platform} is not supported on this machine, which is linux/{own}")


def _base(written: str, name: str, earlier: Mapping[str, int]) -> int | ImageName | None:
    if name.lower() in earlier:
        return earlier[name.lower()]
    try:
        return None if name == "scratch" else UntrustedName.read(name)
    except ValueError:
        if "$" not in written:
            raise
        problem = f"`{written}` expands to `{name}`, which is not an image's name"
        raise ValueError(f"{problem}; set the variable with ARG before the first FROM, and --build-arg") from None


def _source(
    instruction: Instruction, index: int, earlier: Mapping[str, int], names: Mapping[str, int]
) -> int | ImageName | None:
    if (name := instruction.flags.get("from")) is None:
        return None
    with blaming(instruction.origin):
        if "$" in name:
            raise ValueError("--from cannot have a variable; name a stage that starts `FROM $VARIABLE`")
        stage = int(name) if re.fullmatch("[0-9]{1,9}", name) else earlier.get(name.lower(), names.get(name.lower()))
        if stage is not None and stage >= index:
            raise ValueError(f"--from={name} is not an earlier stage")
        return UntrustedName.read(name) if stage is None else stage
