"""What the API returns."""

import stat
from typing import Any, Literal, Self

import msgspec

from immure.gate import Denial


class Usage(msgspec.Struct, frozen=True):
    """What a command used. CPU time and peak memory include the children that it waited for, and are 0 if unknown."""

    seconds: float = 0
    cpu_seconds: float = 0
    #: Bytes, of the largest single process. It is unknown if the sandbox held much in shared memory or in buffers.
    peak_memory: int = 0


class Notice(msgspec.Struct, frozen=True):
    """Something that the user should know: `resource`, then `message`, make a sentence."""

    kind: str
    resource: str
    message: str

    def __str__(self) -> str:
        return f"{self.resource} {self.message}"


class Result(msgspec.Struct, frozen=True):
    """How a command ended. `exit_code` is 128+N for signal N and 124 for a time limit."""

    exit_code: int
    #: "exited", "signal", "time", "stopped", or the limit that killed it: "memory", "disk" or "processes".
    ended: str
    stdout: bytes = b""
    stderr: bytes = b""
    truncated: bool = False
    usage: Usage = Usage()
    #: Named as in the policy: "memory", "cpus", "processes", "disk", "output" and "time".
    limits_hit: tuple[str, ...] = ()
    denials: tuple[Denial, ...] = ()

    @property
    def text(self) -> str:
        """Standard output as text. Bytes that are not UTF-8 become U+FFFD."""
        return self.stdout.decode(errors="replace")

    def report(self) -> dict[str, Any]:
        """Return the result as plain data, without the output."""
        return {
            name: msgspec.to_builtins(getattr(self, name))
            for name in self.__struct_fields__
            if name not in ("stdout", "stderr")
        }

    def __repr__(self) -> str:
        short = {name: getattr(self, name) for name in self.__struct_fields__}
        short |= {name: short[name][:1000] + b"..." for name in ("stdout", "stderr") if len(short[name]) > 1000}
        return f"Result({', '.join(f'{name}={value!r}' for name, value in short.items())})"


class Chunk(bytes):
    """A piece of a running command's output."""

    source: Literal["stdout", "stderr"]

    @classmethod
    def of(cls, source: Literal["stdout", "stderr"], data: bytes) -> Self:
        chunk = cls(data)
        chunk.source = source
        return chunk


class FileInfo(msgspec.Struct, frozen=True):
    """A file, folder or link inside a sandbox. A symbolic link is described, not followed."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    #: Permission bits.
    mode: int
    #: Seconds since the epoch.
    modified: float

    @classmethod
    def of(cls, name: str, mode: int, size: int, modified: float) -> Self:
        return cls(name, _KINDS.get(stat.S_IFMT(mode), "other"), size, stat.S_IMODE(mode), modified)

    @property
    def is_dir(self) -> bool:
        return self.kind == "folder"


class Copied(msgspec.Struct, frozen=True):
    """What an upload or a download copied."""

    #: How many files, folders and links, and the bytes in those files.
    entries: int
    size: int
    #: The host's paths of the first 1,000 entries that were left out: special files, secrets and guarded paths.
    skipped: tuple[str, ...] = ()


_KINDS: dict[int, Literal["file", "folder", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}
