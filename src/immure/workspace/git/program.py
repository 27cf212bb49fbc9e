"""Run the system's git on objects that a workload may have written, in such a way that no setting is obeyed."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING

from immure import state, system_programs
from immure.errors import HostUnsupported

if TYPE_CHECKING:
    import subprocess

#: The hash functions, by the number of hexadecimal digits in an id.
ALGORITHMS = {40: "sha1", 64: "sha256"}

_TIMEOUT = 30.0

#: git's whole environment, apart from its folders: each variable, its value and the reason.
_ENVIRONMENT = (
    ("GIT_CONFIG_NOSYSTEM", "1", "The system's settings can include files that a workload can write."),
    ("GIT_CONFIG_GLOBAL", os.devnull, "The user's settings can include files that a workload can write."),
    ("GIT_NO_REPLACE_OBJECTS", "1", "A replace ref would answer with another object."),
    ("GIT_NO_LAZY_FETCH", "1", "A missing object must not be fetched."),
    ("GIT_ALLOW_PROTOCOL", "", "A git that predates GIT_NO_LAZY_FETCH must have no transport to fetch with."),
    ("GIT_ALLOC_LIMIT", str(64 << 20), "A small pack can claim a vast object."),
)


def system_git() -> str | None:
    """Return the path of a git among the system's programs. Any other on PATH may be a workload's."""
    return system_programs.find("git")


@contextlib.contextmanager
def empty_git_folder(algorithm: str) -> Iterator[str]:
    """Make a temporary git folder. It is in immure's state folder, since a workload may be able to write TMPDIR."""
    import tempfile

    config = "[core]\n\tbare = true\n\tcommitGraph = false\n"
    if algorithm != "sha1":
        config += f"\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = {algorithm}\n"
    with tempfile.TemporaryDirectory(dir=state.ensure("git")) as folder:
        os.mkdir(f"{folder}/refs")
        for name, text in (("HEAD", "ref: refs/heads/main\n"), ("config", config)):
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)
        yield folder


def start(
    arguments: Sequence[str], git_folder: str, object_folders: Sequence[str], stdin: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """Start git with pipes. It writes objects to the first of `object_folders`, and reads them from all."""
    import subprocess

    if (program := system_git()) is None:
        raise FileNotFoundError("git is not among the system's programs")
    others = ":".join('"' + each.replace("\\", "\\\\").replace('"', '\\"') + '"' for each in object_folders[1:])
    folders = {
        "GIT_DIR": git_folder,
        "GIT_OBJECT_DIRECTORY": object_folders[0],
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": others,
        "PATH": os.devnull,  # git finds its own parts without it, and no other program is needed.
    }
    return subprocess.Popen(
        [program, *arguments],
        env={name: value for name, value, _ in _ENVIRONMENT} | folders,
        cwd="/",
        stdin=stdin or subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def on_range(
    arguments: Sequence[str], object_folders: Sequence[str], tips: Iterable[str], known: Iterable[str]
) -> bytes:
    """Return the `output` of a command, such as `log`, for the commits that `tips` reach and `known` do not."""
    if not (wanted := list(tips)):
        return b""
    revisions = "".join(f"{each}\n" for each in (*wanted, *(f"^{commit}" for commit in known)))
    try:
        with empty_git_folder(ALGORITHMS[len(wanted[0])]) as folder:
            return output([*arguments, "--ignore-missing", "--stdin"], folder, object_folders, revisions.encode())
    except HostUnsupported as error:
        raise OSError(error.message) from None


def output(
    arguments: Sequence[str], git_folder: str, object_folders: Sequence[str], given: bytes | IO[bytes] = b""
) -> bytes:
    """Return what git prints for this input. Raises ChildProcessError if it fails, and OSError if it cannot finish."""
    import subprocess

    with start(arguments, git_folder, object_folders, None if isinstance(given, bytes) else given) as process:
        try:
            printed, _ = process.communicate(given if isinstance(given, bytes) else None, _TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"git {arguments[0]} did not finish in time") from None
        finally:
            process.kill()
    if process.returncode:
        raise ChildProcessError(f"git {arguments[0]} failed")
    return printed
