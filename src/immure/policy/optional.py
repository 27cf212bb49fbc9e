"""`optional`: tell whether the source of a secret is there, without fetching the secret."""

import os
import shutil

from immure import paths
from immure.policy.dotenv import dotenv_value
from immure.policy.joins import Data
from immure.policy.sections import login_values
from immure.policy.sections.secrets import Stored
from immure.state import store


class _Login(store.Versioned):
    state: str


def is_present(name: str, source: Data) -> bool:
    """Whether the secret `name` has something to be read from. `source` is its `from`, as checked plain data."""
    if command := source.get("command"):
        program = os.path.expanduser(command[0])
        return shutil.which(os.path.join(source["folder"], program) if "/" in program else program) is not None
    if login := source.get("login"):
        found = store.load(store.path_of(login_values.FOLDER, login), _Login)
        return found is not None and found.state not in ("revoked", "owed")
    if written := source.get("stored") or source.get("client_secret"):
        place = Stored(written)
        if place.variable:
            return bool(os.environ.get(place.variable, "").strip())
        if place.dotenv and (text := paths.read_small(place.dotenv)) is not None:
            return bool(dotenv_value(os.fsencode(text), name))
        if place.index_credential:
            return place.index_credential[2] == "environment" or os.path.lexists(place.index_credential[2])
        return os.path.lexists(place.file or place.dotenv or "")
    return True
