"""Thin, checked wrappers for the system calls that only the process wall makes, under the kernel's names."""

from __future__ import annotations

import ctypes
import os
import struct

from immure.inside.core import linux

PTRACE_DETACH, PTRACE_SYSCALL, PTRACE_GETREGSET, PTRACE_SETREGSET = 17, 24, 0x4204, 0x4205
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_GETSIGMASK, PTRACE_SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000

IS_ARM = os.uname().machine == "aarch64"
_ON_X86_AND_ARM = {
    "execve": (59, 221),
    "faccessat2": (439, 439),
    "fstat": (5, 80),
    "ioctl": (16, 29),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "openat2": (437, 437),
    "ptrace": (101, 117),
    "statx": (332, 291),
}
NUMBERS = {name: numbers[IS_ARM] for name, numbers in _ON_X86_AND_ARM.items()}

_NT_PRSTATUS = 1
_Registers = ctypes.c_int64 * (34 if IS_ARM else 27)
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def _syscall(name: str, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(_libc.syscall(NUMBERS[name], *words))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def open_real(path: str, flags: int, mode: int) -> int:
    """Open or create a file whose path has no symbolic link in it."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, linux.RESOLVE_NO_SYMLINKS)
    return _syscall("openat2", linux.AT_FDCWD, os.fsencode(path), how, len(how))


def fstat(file: int) -> bytes:
    status = ctypes.create_string_buffer(128 if IS_ARM else 144)
    _syscall("fstat", file, status)
    return status.raw


def statx(file: int, flags: int, mask: int) -> bytes:
    status = ctypes.create_string_buffer(256)
    _syscall("statx", file, b"", flags | AT_EMPTY_PATH, mask, status)
    return status.raw


def faccessat2(file: int, mode: int, flags: int) -> None:
    _syscall("faccessat2", file, b"", mode, flags | AT_EMPTY_PATH)


def ptrace(request: int, thread: int, data: int = 0) -> None:
    _syscall("ptrace", request, thread, 0, data)


def swap_signal_mask(thread: int, mask: int) -> int:
    """Set a stopped tracee's mask of blocked signals, and return the one that it had."""
    old, new = ctypes.c_int64(), ctypes.c_int64(mask)
    _syscall("ptrace", PTRACE_GETSIGMASK, thread, 8, ctypes.byref(old))
    _syscall("ptrace", PTRACE_SETSIGMASK, thread, 8, ctypes.byref(new))
    return old.value


def get_registers(thread: int) -> list[int]:
    registers = _Registers()
    _transfer(PTRACE_GETREGSET, thread, registers)
    return registers[:]


def set_registers(thread: int, values: list[int]) -> None:
    _transfer(PTRACE_SETREGSET, thread, _Registers(*values))


def _transfer(request: int, thread: int, registers: ctypes.Array[ctypes.c_int64]) -> None:
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    _syscall("ptrace", request, thread, _NT_PRSTATUS, vector)
