"""One thin, checked wrapper for each system call that `os` lacks, under the kernel's name.

Some are in `os` only where Python was built against a recent C library, which conda's was not.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

# MS_* for mount and MOUNT_ATTR_* for mount_setattr agree on these four.
RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
MS_BIND, MS_MOVE, MS_REC, MS_PRIVATE, MS_SHARED = 0x1000, 0x2000, 0x4000, 0x40000, 0x100000
MNT_DETACH = 2

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_SECCOMP = 1, 4, 15, 22
PR_CAPBSET_DROP, PR_SET_SECUREBITS, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 24, 28, 36, 38

RESOLVE_NO_SYMLINKS, RESOLVE_BENEATH = 0x04, 0x08
AT_FDCWD = -100

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = 0x100, 0x1000, 0x8000
_SIGCHLD = 17

# Calls from 424 up have one number everywhere; these older ones do not.
NUMBERS = {
    "x86_64": {"clone": 56, "pivot_root": 155, "capset": 126, "signalfd4": 289, "tee": 276, "memfd_create": 319},
    "aarch64": {"clone": 220, "pivot_root": 41, "capset": 91, "signalfd4": 74, "tee": 77, "memfd_create": 279},
}
_SECCOMP = {"x86_64": 317, "aarch64": 277}.get(os.uname().machine, -1)
_RENAMEAT2 = {"x86_64": 316, "aarch64": 276}.get(os.uname().machine, -1)
_number = NUMBERS.get(os.uname().machine, {})

# PyDLL keeps the interpreter lock across a call, which `clone` relies on.
_libc = ctypes.PyDLL(None, use_errno=True)
_patient_libc = ctypes.CDLL(None, use_errno=True)
_long, _text = ctypes.c_long, ctypes.c_char_p
_libc.syscall.restype = _long
_libc.mount.argtypes = [_text, _text, _text, ctypes.c_ulong, _text]
_libc.prctl.argtypes = [ctypes.c_int, _long, _long, _long, _long]
_libc.umount2.argtypes = [_text, ctypes.c_int]
_libc.unshare.argtypes = [ctypes.c_int]


def _checked(name: str, result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _syscall(name: str, number: int, *arguments: int | bytes | None) -> int:
    return _checked(name, _libc.syscall(number, *[_long(each) if type(each) is int else each for each in arguments]))


def clone(flags: int) -> int:
    """Fork into new namespaces. Only for a process with one thread: the C library's fork handlers do not run."""
    return _syscall("clone", _number["clone"], flags | _SIGCHLD, 0, 0, 0, 0)


def unshare(flags: int) -> None:
    _checked("unshare", _libc.unshare(flags))


def mount(kind: str, target: str, flags: int, options: str = "", source: str = "") -> None:
    named = os.fsencode(source or kind)
    _checked("mount", _libc.mount(named, os.fsencode(target), kind.encode(), flags, options.encode()))


def umount2(target: str, flags: int) -> None:
    _checked("umount2", _libc.umount2(os.fsencode(target), flags))


def pivot_root(new_root: str, put_old: str) -> None:
    _syscall("pivot_root", _number["pivot_root"], os.fsencode(new_root), os.fsencode(put_old))


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve)
    return _syscall("openat2", 437, folder, os.fsencode(path), how, len(how))


def open_tree(folder: int, name: str = "") -> int:
    """A detached copy of the mounts at and beneath a path. A final symbolic link is copied, not followed."""
    flags = 1 | os.O_CLOEXEC | _AT_RECURSIVE | _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW
    return _syscall("open_tree", 428, folder, os.fsencode(name), flags)


def mount_setattr(tree: int, attributes: int, *, recursive: bool = True) -> None:
    change = struct.pack("QQQQ", attributes, 0, 0, 0)
    _syscall("mount_setattr", 442, tree, b"", _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0), change, len(change))


def move_mount(tree: int, folder: int, name: str) -> None:
    """Attach a detached tree. A final symbolic link is covered, not followed."""
    _syscall("move_mount", 429, tree, b"", folder, os.fsencode(name), 4)


def prctl(option: int, value: int = 0) -> None:
    _checked("prctl", _libc.prctl(option, value, 0, 0, 0))


def set_name(name: bytes) -> None:
    buffer = ctypes.create_string_buffer(name)
    prctl(PR_SET_NAME, ctypes.addressof(buffer))


def capset(held: int) -> None:
    """`held` has a bit for each of the first 32. None is inheritable."""
    _syscall("capset", _number["capset"], struct.pack("Ii", 0x20080522, 0), struct.pack("II16x", held, held))


def seccomp(program: bytes) -> None:
    code = ctypes.create_string_buffer(program, len(program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    _checked("seccomp", _libc.prctl(PR_SET_SECCOMP, 2, ctypes.addressof(header), 0, 0))


def seccomp_listener(program: bytes) -> int:
    """Add a filter, and return the descriptor on which the calls that it hands over arrive."""
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    new_listener, wait_killable = 1 << 3, 1 << 5
    try:  # From Linux 5.19, a call that is being answered is no longer interrupted and made twice.
        return _syscall("seccomp", _SECCOMP, 1, new_listener | wait_killable, header)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return _syscall("seccomp", _SECCOMP, 1, new_listener, header)


def utimensat(path: str, times: bytes | None) -> None:
    _checked("utimensat", _libc.utimensat(AT_FDCWD, os.fsencode(path), times, 0))


def renameat2(source: int, old: bytes, target: int, new: bytes, flags: int) -> None:
    _syscall("renameat2", _RENAMEAT2, source, old, target, new, flags)


def init_module(image: bytes) -> None:
    """Only a guest's first process calls it, and guests are x86_64."""
    _syscall("init_module", 175, image, len(image), b"")


def loaded_libraries() -> list[str]:
    """Each under the name by which the loader found it."""
    names: list[str] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_text), ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def note(described: list[bytes | None], _size: int, _data: int) -> int:
        names.append(os.fsdecode(described[1] or b""))
        return 0

    _libc.dl_iterate_phdr(note, None)
    return names


def close_range(first: int, last: int = 2**32 - 1) -> None:
    if first <= last:
        _syscall("close_range", 436, first, last, 0)


def memfd_create(name: str) -> int:
    return _syscall("memfd_create", _number["memfd_create"], name.encode(), 1)


def pidfd_open(pid: int) -> int:
    return _syscall("pidfd_open", 434, pid, 0)


def pidfd_send_signal(process: int, number: int) -> None:
    _syscall("pidfd_send_signal", 424, process, int(number), None, 0)


def signalfd(number: int) -> int:
    mask = struct.pack("Q", 1 << (number - 1))
    return _syscall("signalfd", _number["signalfd4"], -1, mask, len(mask), os.O_CLOEXEC | os.O_NONBLOCK)


def tee(source: int, sink: int, count: int) -> int:
    """Copy from one pipe to another without consuming and without blocking."""
    return _syscall("tee", _number["tee"], source, sink, count, os.SPLICE_F_NONBLOCK)


def syncfs(file: int) -> None:
    _checked("syncfs", _patient_libc.syncfs(file))


def disconnect(sock: int) -> None:
    """`connect` to AF_UNSPEC: reset a TCP connection now, even while another thread waits on it."""
    _checked("connect", _libc.connect(sock, bytes(16), 16))


def landlock_abi() -> int:
    return _syscall("landlock_create_ruleset", 444, None, 0, 1)


def landlock_create_ruleset(files: int, network: int, scopes: int) -> int:
    handled = struct.pack("QQQ", files, network, scopes)
    return _syscall("landlock_create_ruleset", 444, handled, len(handled), 0)


def landlock_add_rule(ruleset: int, beneath: int, access: int) -> None:
    _syscall("landlock_add_rule", 445, ruleset, 1, struct.pack("=Qi", access, beneath), 0)


def landlock_restrict_self(ruleset: int) -> None:
    _syscall("landlock_restrict_self", 446, ruleset, 0)


def inotify_init() -> int:
    return _checked("inotify_init1", _libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))


def inotify_add_watch(instance: int, path: str, mask: int) -> int:
    return _checked("inotify_add_watch", _libc.inotify_add_watch(instance, os.fsencode(path), ctypes.c_uint32(mask)))
