"""Compile the table of system calls into a filter, with the system's libseccomp."""

import contextlib
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Iterable

from immure import system_programs
from immure.errors import HostUnsupported
from immure.inside.core import linux
from immure.walls import syscalls

_ALLOW, _NOTIFY, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_ON_OTHER_ARCHITECTURE, _OPTIMIZE = 2, 8
_GREATER, _MASKED_EQUAL = 6, 7
_INSTRUCTION = struct.Struct("HBBI")
_RETURN, _JUMP = 0x06, 0x05
_LIBRARY = "libseccomp.so.2"
#: Nix has no shared library folder, so there libseccomp is found through one of these programs, which link to it.
_LINKED_PROGRAMS = ("nix-store", "systemd-run")

_Rule = tuple[str, int, tuple[syscalls.Bits | syscalls.Above, ...]]


@functools.cache
def program(situations: frozenset[str] = frozenset(), spared: tuple[str, ...] = ()) -> bytes:
    """Compile a sandbox's filter. `spared` are calls to allow all the same, such as those that only init needs."""
    refusals = [*syscalls.REFUSED, *(each for name in sorted(situations) for each in syscalls.SITUATIONAL[name])]
    return _chained(_refusing(refusals, spared), _allowlist(spared))


@functools.cache
def for_brokering(*, has_grants: bool, makes_moves: bool = False) -> tuple[bytes, dict[str, str]]:
    """Return the filter that hands a container's calls to its file broker, and those calls by number."""
    writes = (*syscalls.BROKERED_WRITES, *syscalls.BROKERED_WITH_MOUNTS) if has_grants else ()
    links = [syscalls.HandOver("link linkat", "Landlock ABI 1 refuses them between folders")] if makes_moves else []
    return handing_over([*syscalls.BROKERED_ALWAYS, *writes, *links], [syscalls.OWN_LISTENER])


@functools.cache
def for_the_broker() -> bytes:
    return _compile(_ERRNO | errno.ENOSYS, ((call, _ALLOW, ()) for call in syscalls.FOR_THE_BROKER.split()))


def handing_over(handed: list[syscalls.HandOver], refusals: list[syscalls.Refusal]) -> tuple[bytes, dict[str, str]]:
    rules = list(dict.fromkeys((call, _NOTIFY, each.when) for each in handed for call in each.calls.split()))
    program = _compile(_ALLOW, [*rules, *((each.calls, _ERRNO | each.errno, each.when) for each in refusals)])
    return program, {str(number_of(call)): call for call, _, _ in rules}


def number_of(call: str) -> int:
    """Return a system call's number, which is negative if this architecture has no such call."""
    return int(syscalls.RECENT.get(call) or _library().seccomp_syscall_resolve_name(call.encode()))


def for_parents() -> bytes:
    """Compile a warm parent's filter: a sandbox's, plus the calls that build a wall. Each fork adds its own."""
    more = tuple(syscalls.BUILDING.split())
    return _chained(_refusing(syscalls.REFUSED_TO_PARENTS, more), _allowlist(more))


def _refusing(refusals: Iterable[syscalls.Refusal], spared: tuple[str, ...]) -> bytes:
    calls = ((call, each) for each in refusals for call in each.calls.split() if call not in spared)
    return _compile(_ALLOW, ((call, _ERRNO | each.errno, each.when) for call, each in calls))


@functools.cache
def _allowlist(more: tuple[str, ...] = ()) -> bytes:
    calls = dict.fromkeys((*" ".join(syscalls.ALLOWED.values()).split(), *more))
    return _compile(_ERRNO | errno.ENOSYS, ((call, _ALLOW, ()) for call in calls))


def _chained(first: bytes, second: bytes) -> bytes:
    """Return a program that runs `second` wherever `first` would allow. libseccomp cannot say "allow, except"."""
    code = list(_INSTRUCTION.iter_unpack(first))
    for index, (operation, _, _, value) in enumerate(code):
        if (operation, value) == (_RETURN, _ALLOW):
            code[index] = (_JUMP, 0, 0, len(code) - index - 1)
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in code) + second


def _compile(default_action: int, rules: Iterable[_Rule]) -> bytes:
    library = _library()
    context = library.seccomp_init(default_action)
    try:
        _check(library.seccomp_attr_set(context, _ON_OTHER_ARCHITECTURE, _KILL_PROCESS))
        _check(library.seccomp_attr_set(context, _OPTIMIZE, 2))  # A binary search, which also loads faster.
        for call, action, when in rules:
            if (number := number_of(call)) >= 0:
                _check(library.seccomp_rule_add_array(context, action, number, len(when), _comparisons(when)))
        with open(linux.memfd_create("immure-filter"), "rb") as file:
            _check(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _comparisons(when: tuple[syscalls.Bits | syscalls.Above, ...]) -> bytes:
    return b"".join(
        struct.pack("IIQQ", each.argument, _MASKED_EQUAL, each.mask, each.value)
        if isinstance(each, syscalls.Bits)
        else struct.pack("IIQQ", each.argument, _GREATER, each.value, 0)
        for each in when
    )


def _check(result: int) -> None:
    if result < 0:
        raise HostUnsupported(
            f"cannot apply the seccomp layer: libseccomp: {os.strerror(-result)}",
            fix="use libseccomp 2.5 or later, on a kernel with seccomp filters",
        )


def _load() -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(_LIBRARY)
    for program in _LINKED_PROGRAMS:
        if path := system_programs.library_of(program, _LIBRARY):
            with contextlib.suppress(OSError):  # It may need a newer C library than this Python's.
                return ctypes.CDLL(path)
    raise HostUnsupported(
        "cannot apply the seccomp layer: libseccomp is not installed",
        fix="install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch, Alpine), "
        "or put its folder in LD_LIBRARY_PATH",
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = _load()
    handle, word, number = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_int
    library.seccomp_init.restype, library.seccomp_init.argtypes = handle, [word]
    library.seccomp_attr_set.argtypes = [handle, number, word]
    library.seccomp_rule_add_array.argtypes = [handle, word, number, word, ctypes.c_char_p]
    library.seccomp_export_bpf.argtypes = [handle, number]
    library.seccomp_release.argtypes = [handle]
    return library
