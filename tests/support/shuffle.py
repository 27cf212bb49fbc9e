"""A seeded sequence of file operations in the current folder. It prints each outcome. Run it as a program."""

import ctypes
import errno
import os
import random
import socket
import stat
import sys

chance = random.Random(int(sys.argv[1]))
libc = ctypes.CDLL(None, use_errno=True)
kept = []


def path():
    parts = [chance.choice("abc") for _ in range(chance.choice((1, 1, 1, 2, 2, 3)))]
    text = "/".join(parts)
    return chance.choice([text] * 12 + [f"./{text}", f"{text}/", f"a/../{text}", f"{os.getcwd()}/{text}", f"{text}/."])


def write():
    flags = chance.choice((os.O_WRONLY, os.O_RDWR, os.O_RDONLY)) | os.O_NONBLOCK
    for flag in (os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW):
        flags |= flag if chance.random() < 0.35 else 0
    flags &= ~os.O_TRUNC if not flags & os.O_ACCMODE else -1
    name, mode, data, is_kept = path(), chance.choice((0o666, 0o755, 0o444)), chance.randbytes(3), chance.random() < 0.2
    file = os.open(name, flags, mode)
    kept.append(file)
    try:
        return os.write(file, data)
    finally:
        if not is_kept:
            os.close(kept.pop())


def use_kept():
    number, action = chance.randrange(100), chance.randrange(3)
    if kept and stat.S_ISREG(os.fstat(file := kept[number % len(kept)]).st_mode):
        os.write(file, b"late")
        if action == 0:
            os.fchmod(file, 0o640)
        elif action == 1:
            kept.remove(file)
            os.close(file)


def rename_with(flags):
    if libc.renameat2(-100, path().encode(), -100, path().encode(), flags):
        raise OSError(ctypes.get_errno(), "renameat2")


def unnamed():
    name, file = path(), os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666)
    try:
        os.write(file, b"unnamed")
        if libc.linkat(-100, f"/proc/self/fd/{file}".encode(), -100, name.encode(), 0x400):
            raise OSError(ctypes.get_errno(), "linkat")
    finally:
        os.close(file)


def bind():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name := chance.choice("abc") + "/socket")
        return server.getsockname() == name


def in_folder():
    name, other, folder = chance.choice("abc"), chance.choice("abc"), os.open(path(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.rename(name, other, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        os.close(folder)


def describe(name):
    status = os.lstat(name)
    is_file = stat.S_ISREG(status.st_mode)
    return oct(status.st_mode), is_file and status.st_size, is_file and status.st_nlink


OPERATIONS = {
    "write": (8, write),
    "use a kept descriptor": (2, use_kept),
    "mkdir": (5, lambda: os.mkdir(path(), chance.choice((0o777, 0o777, 0o750)))),
    "rmdir": (2, lambda: os.rmdir(path())),
    "unlink": (4, lambda: os.unlink(path())),
    "rename": (5, lambda: os.rename(path(), path())),
    "rename without replacing": (1, lambda: rename_with(1)),
    "exchange": (1, lambda: rename_with(2)),
    "rename in a folder": (1, in_folder),
    "link": (2, lambda: os.link(path(), path(), follow_symlinks=False)),
    "symlink": (2, lambda: os.symlink(chance.choice(("a", "b/c", "c", "./b")), path())),
    "chmod": (2, lambda: os.chmod(path(), chance.choice((0o755, 0o755, 0o700, 0o555)))),
    "truncate": (1, lambda: os.truncate(path(), chance.randrange(5))),
    "utime": (1, lambda: os.utime(path(), (1, 1))),
    "umask": (1, lambda: os.umask(chance.choice((0o022, 0o077, 0o002)))),
    "mkfifo": (0.3, lambda: os.mkfifo(path())),
    "unnamed": (0.5, unnamed),
    "bind": (0.3, bind),
    "access": (1, lambda: os.access(path(), os.W_OK)),
    "describe": (4, lambda: describe(path())),
}

os.umask(0o022)
for step in range(int(sys.argv[2])):
    (name,) = chance.choices(list(OPERATIONS), [weight for weight, _ in OPERATIONS.values()])
    try:
        outcome = OPERATIONS[name][1]()
    except OSError as error:
        outcome = errno.errorcode[error.errno]
        if name.startswith(("rename", "exchange")) and outcome in ("EINVAL", "ENOTEMPTY", "ENOTDIR", "ENOENT", "ELOOP"):
            outcome = "refused"  # Where several of these apply, kernels differ in which they give.
    print(step, name, outcome)
