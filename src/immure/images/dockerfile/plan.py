"""What a Dockerfile asks for, with every variable expanded. Only what changes files is a step."""

import msgspec

from immure.errors import ImmureError
from immure.images.formats import Settings
from immure.policy.sections.image import ImageName


class DockerfileError(ImmureError):
    """A Dockerfile is malformed, or asks for something that immure does not do."""


class Origin(msgspec.Struct, frozen=True):
    """Where an instruction is written. It is for messages, and has no effect on the image."""

    file: str
    line: int
    #: The instruction on one line, shortened and safe to print.
    text: str

    def __str__(self) -> str:
        return f"{self.file}: line {self.line}"

    def error(self, problem: str, fix: str | None = None) -> DockerfileError:
        return DockerfileError(f"{self}: {problem}", fix=fix)


class Run(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    origin: Origin
    #: The whole command, with the shell in front if it has one. It is empty if there is a `script`.
    argv: tuple[str, ...]
    #: A here-document that starts with `#!`. It is run from an executable file that stays out of the image.
    script: str | None = None
    #: The variables from the base image, `ENV` and `ARG`.
    env: dict[str, str]
    #: USER or USER:GROUP, or empty for root.
    user: str
    workdir: str
    #: Folders from `--mount=type=cache` or `tmpfs`. They start empty, and what is written there stays out of the image.
    scratch_folders: tuple[str, ...] = ()
    #: False with `--network=none`.
    has_network: bool = True


class InlineFile(msgspec.Struct, frozen=True):
    """A here-document that is a source of `COPY` or `ADD`. Its mode is 644 unless the step has another."""

    name: str
    content: str


class Copy(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A `COPY` or an `ADD`."""

    origin: Origin
    #: Where `paths` are: in the stage with this index, in this image, or with None in the context.
    source: int | ImageName | None = None
    #: These may have wildcards.
    paths: tuple[str, ...] = ()
    inline_files: tuple[InlineFile, ...] = ()
    #: What `ADD` downloads, by HTTP or HTTPS.
    urls: tuple[str, ...] = ()
    #: The `sha256:` digest that the only URL's content must have.
    checksum: str | None = None
    #: An absolute path. It ends with a slash if it must be a folder.
    destination: str
    #: USER or USER:GROUP. With None, files from the context are root's, and others keep their owners.
    owner: str | None = None
    mode: int | None = None
    #: Whether a tar archive among `paths` is unpacked, as `ADD` does.
    unpacks: bool = False


class MakeFolder(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A `WORKDIR`. The folders that it has to make belong to `user`."""

    origin: Origin
    path: str
    user: str


Step = Run | Copy | MakeFolder


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    origin: Origin
    #: Its place among all the stages of the file, from 0.
    index: int
    name: str | None
    #: The index of an earlier stage, an image, or None for `scratch`.
    base: int | ImageName | None
    steps: tuple[Step, ...]
    #: The configuration of the image that it ends as.
    settings: Settings


class Plan(msgspec.Struct, frozen=True):
    #: The stages that the target needs, each after those that it uses. The target is the last.
    stages: tuple[Stage, ...]
    #: The build arguments that no `ARG` declares, which are probably misspelt.
    unused_arguments: tuple[str, ...] = ()
