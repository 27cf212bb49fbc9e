"""Follow one stage's instructions, to find its steps and the configuration that it ends with."""

import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from immure.images.dockerfile import values
from immure.images.dockerfile.plan import Copy, InlineFile, MakeFolder, Run, Step
from immure.images.dockerfile.syntax import Instruction, blaming, is_marker
from immure.images.dockerfile.words import Expander
from immure.images.formats import DEFAULT_PATH, Settings
from immure.policy.sections.image import ImageName

#: The build arguments that every `RUN` gets with no `ARG`.
PROXY_ARGUMENTS = frozenset(
    spelling
    for name in ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
)


class StageReader:
    """The state of a stage after the instructions that it has read so far.

    `given` are the caller's build arguments, and `outer` the values of those declared before the first `FROM`.
    `inherited` are the variables of the stage that this one is built on, which include its arguments.
    """

    def __init__(
        self,
        base: Settings,
        inherited: Mapping[str, str],
        given: Mapping[str, str],
        outer: Mapping[str, str],
        expander: Expander,
    ) -> None:
        self.settings = base
        self.steps: list[Step] = []
        self._given, self._outer, self._expander = given, outer, expander
        self._env = {name: value for name, _, value in (entry.partition("=") for entry in base.env or ())}
        self._env.setdefault("PATH", DEFAULT_PATH)
        #: What `ENV` and `ARG` have set. As in Docker, the later of the two wins, but only `ENV` reaches the image.
        self.variables = {**self._env, **inherited}
        self._has_own_cmd = False
        self._set_env({})

    def read(self, instruction: Instruction, source: int | ImageName | None) -> None:
        """Take in the next instruction. `source` is what its `--from` stands for."""
        readers: dict[str, Callable[[Instruction], None]] = {
            "RUN": self._run,
            "COPY": lambda copy: self._copy(copy, source),
            "ADD": lambda add: self._copy(add, None),
            "ARG": self._arg,
            "ENV": lambda env: self._set_env(self._pairs(env)),
            "WORKDIR": self._workdir,
            "USER": lambda user: self._set(user=self._expand(user.words[0])),
            "SHELL": lambda shell: self._set(shell=shell.words),
            "CMD": self._cmd,
            "ENTRYPOINT": self._entrypoint,
            "HEALTHCHECK": lambda check: self._set(healthcheck=values.healthcheck(check)),
            "LABEL": lambda label: self._set(labels=self._merged(self.settings.labels, self._pairs(label))),
            "EXPOSE": self._expose,
            "VOLUME": self._volume,
            "STOPSIGNAL": lambda stop: self._set(stop_signal=values.signal_name(self._expand(stop.words[0]))),
            "MAINTAINER": lambda _: None,
        }
        with blaming(instruction.origin):
            readers[instruction.name](instruction)

    def _expand(self, word: str) -> str:
        return self._expander.word(word, self.variables)

    def _set(self, **fields: Any) -> None:
        self.settings = msgspec.structs.replace(self.settings, **fields)

    def _merged(self, old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**(old or {}), **new}
        self._expander.spend(len(merged))
        return merged

    def _absolute(self, path: str) -> str:
        joined = posixpath.join("/", self.settings.working_dir or "", path)
        self._expander.spend(len(joined))
        return "/" + posixpath.normpath(joined).lstrip("/")

    def _in_shell(self, command: str) -> list[str]:
        argv = [*(self.settings.shell or ("/bin/sh", "-c")), command]
        self._expander.spend(len(argv))
        return argv

    def _command(self, instruction: Instruction) -> list[str]:
        return instruction.words if instruction.is_json else self._in_shell(instruction.words[0])

    def _pairs(self, instruction: Instruction) -> dict[str, str]:
        names, texts = instruction.words[::3], instruction.words[1::3]
        pairs = {self._expand(name): self._expand(text) for name, text in zip(names, texts, strict=True)}
        if "" in pairs:
            raise ValueError(f"{instruction.name} has a value with no name")
        return pairs

    def _set_env(self, pairs: Mapping[str, str]) -> None:
        self._env.update(pairs)
        self.variables.update(pairs)
        if sum(len(name) + len(value) for name, value in self._env.items()) > values.MAX_ENVIRONMENT:
            raise ValueError(f"the variables are larger than {values.MAX_ENVIRONMENT >> 10} KiB in all")
        self._expander.spend(len(self._env))
        self._set(env=[f"{name}={value}" for name, value in self._env.items()])

    def _arg(self, instruction: Instruction) -> None:
        declare(instruction, self.variables, self._given, self._outer, self._expander)

    def _workdir(self, instruction: Instruction) -> None:
        path = self._absolute(self._expand(instruction.words[0]))
        self._set(working_dir=path)
        if path != "/":
            self.steps.append(MakeFolder(origin=instruction.origin, path=path, user=self.settings.user or ""))

    def _cmd(self, instruction: Instruction) -> None:
        self._has_own_cmd = True
        self._set(cmd=self._command(instruction))

    def _entrypoint(self, instruction: Instruction) -> None:
        self._set(entrypoint=self._command(instruction), cmd=self.settings.cmd if self._has_own_cmd else None)

    def _expose(self, instruction: Instruction) -> None:
        for spec in " ".join(map(self._expand, instruction.words)).split():
            self._set(
                exposed_ports=self._merged(self.settings.exposed_ports, {each: {} for each in values.ports(spec)})
            )

    def _volume(self, instruction: Instruction) -> None:
        paths = [self._expand(word.strip()) for word in instruction.words]
        if "" in paths:
            raise ValueError("VOLUME has an empty path")
        self._set(volumes=self._merged(self.settings.volumes, {path: {} for path in paths}))

    def _run(self, instruction: Instruction) -> None:
        script, documents = None, instruction.documents
        if not documents:
            argv = self._command(instruction)
        elif not is_marker(instruction.words[0]):
            argv = self._in_shell("\n".join([instruction.words[0], *(each.raw + each.name for each in documents)]))
        elif documents[0].raw.startswith("#!"):
            argv, script = [], documents[0].content
        else:
            argv = self._in_shell(documents[0].content)
        proxies = {name: value for name, value in self._given.items() if name in PROXY_ARGUMENTS}
        step = Run(
            origin=instruction.origin,
            argv=tuple(argv),
            script=script,
            env=self._merged(proxies, self.variables),
            user=self.settings.user or "",
            workdir=self._absolute(""),
            scratch_folders=tuple(
                self._absolute(self._expand(values.mount_target(each))) for each in instruction.mounts
            ),
            has_network=instruction.flags.get("network") != "none",
        )
        self.steps.append(step)

    def _copy(self, instruction: Instruction, source: int | ImageName | None) -> None:
        words = [word for word in instruction.words[:-1] if not (instruction.documents and is_marker(word))]
        sources = [self._expand(word) for word in words]
        is_add = instruction.name == "ADD"
        urls = tuple(each for each in sources if re.match(r"https?://|git@|git://|ssh://", each))
        for url in urls:
            values.check_download(url, instruction.name)
        flags = {name: self._expand(value) for name, value in instruction.flags.items()}
        if "checksum" in flags and not (len(sources) == len(urls) == 1 and not instruction.documents):
            raise ValueError("--checksum needs one URL as the only source")
        target = self._expand(instruction.words[-1])
        is_folder = target.rpartition("/")[2] in ("", ".")
        step = Copy(
            origin=instruction.origin,
            source=source,
            paths=tuple(each for each in sources if not each.startswith(("http://", "https://"))),
            inline_files=tuple(
                InlineFile(
                    values.file_name(each.name),
                    self._expander.document(each.content, self.variables) if each.expands else each.content,
                )
                for each in instruction.documents
            ),
            urls=urls,
            checksum=values.checksum(flags["checksum"]) if "checksum" in flags else None,
            destination=self._absolute(target).rstrip("/") + "/" if is_folder else self._absolute(target),
            owner=flags.get("chown") or None,
            mode=values.mode(flags["chmod"]) if flags.get("chmod") else None,
            unpacks=is_add,
        )
        self.steps.append(step)


def declare(
    instruction: Instruction,
    variables: dict[str, str],
    given: Mapping[str, str],
    outer: Mapping[str, str],
    expander: Expander,
) -> None:
    """Add an `ARG`'s values to `variables`: each the caller's, or its default, or that from before the first `FROM`."""
    for word in instruction.words:
        name, has_default, default = word.partition("=")
        if not name:
            raise ValueError("ARG has a value with no name")
        if name in given:
            variables[name] = given[name]
        elif has_default:
            variables[name] = expander.word(default, variables)
        elif name in outer:
            variables[name] = outer[name]
