"""Decide which of the caller's descriptors above 2 a command gets. Like a standard stream, each arrives as a pipe.

A parent can leave any file open by mistake. So a descriptor is passed only if `--fd` or the command line names it.
"""

import fcntl
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence

from immure.errors import ImmureError

#: The ways in which a command line names a descriptor.
MENTIONS = {
    r"(?:/dev|/proc/self)/fd/(\d{1,9})\b": "a path, as the shell makes of <(...) and >(...)",
    r"[<>]& ?(\d{1,9})\b": "a redirection, in a script for `sh -c`",
    r"(?<!\S)--[\w-]*\bfd[= ](\d{1,9})\b": "an option, such as gpg's --passphrase-fd",
    r"\bread (?:-\w+ )*-\w*u ?(\d{1,9})\b": "bash's `read -u`",
}
#: The most descriptors that can be passed, since all of them are sent to the sandbox's init in one message.
MAX_COUNT = 200

#: Matches a script opening a descriptor itself, as in `3<FILE`. That number then does not refer to the caller's.
_OPENED = r"(?<![^\s;({])(\d+)[<>](?!&-)"
#: The highest descriptor that people redirect by hand. Higher ones are usually leaks from a terminal or an editor.
_LAST_REDIRECTED = 9
_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}
_GRANT = "name its path instead, and grant that with {}"
_FIXES = {
    "a folder": _GRANT.format("--read"),
    "a socket": "grant what it leads to with --allow",
    "a writable file": _GRANT.format("--write") + ", or pass a pipe, as with `>(cat > FILE)`",
}


class Descriptors:
    """The descriptors that this process inherited, sorted into those that the command gets and the rest."""

    def __init__(self, command: Sequence[str], asked: Iterable[str], own: Sequence[str]) -> None:
        """`asked` are the values of `--fd`, and `own` the paths that immure itself was given."""
        #: The numbers of the descriptors that the command gets.
        self.passed: list[int] = []
        self.withheld: list[int] = []
        self._line = " ".join(command)
        inherited = set(_inherited())
        named = self._named = {_checked(text, inherited) for text in asked}
        if not inherited:
            return
        named |= _mentioned(command)
        for number in sorted(inherited - (_mentioned(own) - named)):
            if number in named and not _obstacle(number):
                self.passed.append(number)
            else:
                self.withheld.append(number)
        if len(self.passed) > MAX_COUNT:
            raise ImmureError(f"a command can be passed at most {MAX_COUNT} descriptors", fix="pass files with --read")

    def notices(self) -> Iterator[tuple[str, str]]:
        """Yield a subject and a message about the descriptors that were not passed.

        If the command line never mentions one, it is left out when it is high, or a terminal, as after `exec 3>&1`.
        """
        unnamed = []
        for number in self.withheld:
            is_mentioned = number in self._named or re.search(rf"\b{number}\b", self._line)
            if not is_mentioned and (number > _LAST_REDIRECTED or os.isatty(number)):
                continue
            if kind := _obstacle(number):
                fix = _FIXES.get(kind, "pass a pipe, or a file that is open to read")
                yield f"descriptor {number}", f"was not passed, since it is {kind}; {fix}"
            else:
                unnamed.append(number)
        if unnamed:
            subject = f"descriptor{'s' if unnamed[1:] else ''} {', '.join(map(str, unnamed))}"
            flags = " ".join(f"--fd {number}" for number in unnamed)
            verb = "were" if unnamed[1:] else "was"
            yield subject, f"{verb} not passed; if the command needs that, add {flags}"


def is_for_reading(number: int) -> bool:
    return fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def copied_stream(number: int) -> int | None:
    """Return the standard stream of which a descriptor is a copy, as after `3>&1`."""
    writes = not is_for_reading(number) and not os.isatty(number)
    return next((stream for stream in (1, 2) if writes and os.path.sameopenfile(number, stream)), None)


def _inherited() -> Iterator[int]:
    """Yield the descriptors inherited from the parent. Python's own are close-on-exec, which tells them apart."""
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            if number > 2 and os.get_inheritable(number):
                yield number
        except OSError:  # This was the descriptor that `listdir` itself used, and is closed now.
            continue


def _checked(text: str, inherited: set[int]) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) in inherited):
        raise ImmureError(
            f"--fd {text}: that is not an open descriptor above 2", fix="open it in the shell, as with `--fd 3 3<FILE`"
        )
    return int(text)


def _mentioned(arguments: Sequence[str]) -> set[int]:
    line = " ".join(arguments)
    found = {number for pattern in MENTIONS for number in re.findall(pattern, line)}
    return set(map(int, found - set(re.findall(_OPENED, line))))


def _obstacle(number: int) -> str | None:
    """Describe a descriptor that cannot be passed, or return None if it can be.

    It cannot be passed if a pipe cannot substitute for it, or if writing to it would change a host file with no undo.
    """
    status = os.fstat(number)
    flags = fcntl.fcntl(number, fcntl.F_GETFL)
    kind = stat.S_IFMT(status.st_mode)
    mode = flags & os.O_ACCMODE
    if flags & os.O_PATH:
        return "only a path"
    if os.isatty(number):
        return "a terminal"
    if copied_stream(number) or os.path.samestat(status, os.stat(os.devnull)):
        return None
    if kind == stat.S_IFREG:
        return None if mode == os.O_RDONLY else "a writable file"
    if kind == stat.S_IFIFO:
        return "open both ways" if mode == os.O_RDWR else None
    return _KINDS.get(kind, "not a file")
