"""`optional`: tell whether the source of a secret is there, without fetching the secret."""

import os
import shutil

from immure.policy.joins import Data
from immure.policy.sections.secrets import Stored


def is_present(name: str, source: Data) -> bool:
    """Whether the secret `name` has something to be read from. `source` is its `from`, as checked plain data."""
    if command := source.get("command"):
        program = os.path.expanduser(command[0])
        return shutil.which(os.path.join(source["folder"], program) if "/" in program else program) is not None
    if written := source.get("stored") or source.get("client_secret"):
        store = Stored(written)
        if store.variable:
            return bool(os.environ.get(store.variable, "").strip())
        return os.path.lexists(store.file or store.dotenv or "")
    return True
