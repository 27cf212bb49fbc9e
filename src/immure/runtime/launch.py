"""A command as a caller gives it, checked before anything starts."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence

import msgspec

from immure.gate import Denial

StrPath = str | os.PathLike[str]
Command = str | Sequence[StrPath]
#: A name, a number or `USER:GROUP`. None is the sandbox's own user.
User = str | int | None

MAX_COMMAND_BYTES = 2 << 20


class Launch(msgspec.Struct, frozen=True):
    argv: list[str]
    #: The command as a shell would take it, for rules, questions and the record.
    line: str
    env: dict[str, str]
    cwd: str
    timeout: float
    #: Whether init is to report the command's pid.
    tells_pid: bool = False
    #: Whether the command's input is /dev/null. Some programs, such as ripgrep, would read even an empty pipe instead
    #: of files.
    has_no_input: bool = False
    #: The descriptor numbers of any further streams that the command gets, beyond the standard three.
    descriptors: tuple[int, ...] = ()
    user: str | None = None

    @classmethod
    def of(
        cls,
        command: Command,
        env: Mapping[str, str] | None,
        cwd: StrPath | None,
        timeout: float | None,
        user: User = None,
    ) -> "Launch":
        if isinstance(command, bytes | os.PathLike) or not isinstance(command, str | Sequence):
            raise TypeError("a command is a list of arguments, or a str for the shell")
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [as_text(each) for each in command]
        variables = dict(env or {})
        folder = as_text("." if cwd is None else cwd)
        if not argv or not argv[0]:
            raise ValueError("the command is empty")
        if not all(isinstance(each, str) for pair in variables.items() for each in pair):
            raise TypeError("the names and values in `env` must be str")
        if any(not name or "=" in name for name in variables):
            raise ValueError("a name in `env` is empty or has `=` in it")
        whole = os.fsencode("".join((*argv, *variables, *variables.values())))
        if b"\0" in whole or len(whole) > MAX_COMMAND_BYTES:
            raise ValueError("a command and its `env` hold no NUL, and at most 2 MiB; pass more as a file or on stdin")
        if timeout is not None and not timeout > 0:
            raise ValueError("`timeout` is a number of seconds above zero, or None")
        line = command if isinstance(command, str) else shlex.join(argv)
        return cls(argv, line, variables, folder, timeout or math.inf, user=user_text(user))


class Identity(msgspec.Struct, frozen=True):
    """Who a command or a file operation acts as."""

    #: The user's name, or their number if they have none.
    name: str
    uid: int
    #: What the record and an approval say of a user that the caller chose.
    details: Mapping[str, object] = {}
    #: The user, the group and the supplementary groups that init is to switch to. None if they are init's own.
    ids: tuple[int, int, tuple[int, ...]] | None = None
    #: The variables that differ for this user.
    variables: Mapping[str, str] = {}
    #: Set if a policy does not allow this user.
    refusal: Denial | None = None

    @property
    def facts(self) -> dict[str, object]:
        """The context for Cedar rules."""
        return {"user": self.name, "uid": self.uid}


def user_text(user: User) -> str | None:
    if user is None:
        return None
    if isinstance(user, bool) or not isinstance(user, str | int):
        raise TypeError("`user` is a name, a number or `USER:GROUP`")
    text = str(user)
    if len(text) > 512 or text.count(":") > 1 or not all(text.split(":")) or not text.isprintable():
        raise ValueError("`user` is a name, a number or `USER:GROUP`")
    return text


def as_text(path: StrPath | bytes) -> str:
    text = os.fsdecode(path)
    if b"\0" in os.fsencode(text):
        raise ValueError("a path or argument cannot hold NUL")
    return text
