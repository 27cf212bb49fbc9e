"""Profiles: policy files that are known by name. The built-in ones are beside this module."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from immure.errors import PolicyError
from immure.policy import settings
from immure.text import clipped, did_you_mean

BUILT_IN = os.path.dirname(os.path.abspath(__file__))

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,59}")


class Profile(NamedTuple):
    name: str
    path: str

    @property
    def is_built_in(self) -> bool:
        return os.path.dirname(self.path) == BUILT_IN


def users_folder() -> str:
    return settings.profile_folders()[0]


def in_folder(folder: str) -> dict[str, Profile]:
    try:
        files = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:  # Going on without them could put a built-in profile in the place of a stricter one.
        raise PolicyError(f"cannot list the profiles in {folder}: {error.strerror}") from None
    names = (file.removesuffix(".toml") for file in files if file.endswith(".toml"))
    return {name: Profile(name, f"{folder}/{name}.toml") for name in names if _NAME.fullmatch(name)}


def available() -> dict[str, Profile]:
    """Return every profile by its name. One of the user's takes the place of a built-in one with the same name."""
    return in_folder(BUILT_IN) | in_folder(users_folder())


def find(name: str, *, within: Collection[Profile] = (), only_built_in: bool = False) -> Profile:
    """Return the profile with this name.

    `within` holds the profiles that lead to this one. There, the name of a user's profile means the built-in one that
    it replaces, so that it can extend that.
    """
    built_in = in_folder(BUILT_IN)
    known = built_in if only_built_in else available()
    if name in known:
        return built_in.get(name, known[name]) if known[name] in within else known[name]
    problem = f"there is no {'built-in ' if only_built_in else ''}profile `{clipped(name, 80)}`"
    if "/" in name or name.endswith(".toml"):
        fix = "a profile has a bare name; give a policy file with -p"
    elif only_built_in:
        fix = "write its grants out: a ceiling cannot depend on a user's own profiles"
    else:
        fix = f"`immure profiles` lists them, and your own go in {users_folder()}"
    raise PolicyError(problem + did_you_mean(name, known), fix=fix)
