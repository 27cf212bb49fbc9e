"""Small versioned JSON files in the state folder, each replaced whole."""

import os
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from immure.errors import ImmureError, OutOfDescriptors, name_shortage
from immure.record import state

FORMAT_VERSION = 1


class Filed(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    id: str


S = TypeVar("S", bound=Filed)


def path_of(kind: str, name: str) -> str:
    return os.path.join(state.folder(), kind, f"{name}.json")


def write(path: str, content: bytes, *, durable: bool, replace: bool = True) -> None:
    """Without `replace`, the first writer wins."""
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".{os.urandom(6).hex()}")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        pass
    except OSError as error:
        raise ImmureError(f"cannot write {path}: {error.strerror}", fix="make room, or set IMMURE_HOME") from None
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


def load(path: str, model: type[S]) -> S | None:
    """None if it has gone."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        if (version := msgspec.json.decode(content, type=Filed).format) != FORMAT_VERSION:
            raise ImmureError(f"{path}: unknown format {version}", fix="upgrade immure")
        return msgspec.json.decode(content, type=model)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        name_shortage(error)
        raise ImmureError(f"{path} cannot be read, or is damaged", fix="restore it, or remove it") from None


def names(kind: str) -> list[str]:
    try:
        return sorted(name[:-5] for name in os.listdir(os.path.join(state.folder(), kind)) if name.endswith(".json"))
    except (FileNotFoundError, NotADirectoryError):
        return []


def load_all(kind: str, model: type[S], damaged: list[ImmureError]) -> Iterator[S]:
    """One bad file does not hide the others: its error is added to `damaged`."""
    for name in names(kind):
        try:
            if item := load(path_of(kind, name), model):
                yield item
        except OutOfDescriptors:
            raise
        except ImmureError as error:
            damaged.append(error)
