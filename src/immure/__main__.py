"""`python -m immure`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the current folder first on the import path, and sandboxed code may have planted modules there.
    if not sys.flags.safe_path and sys.path and sys.path[0] == os.getcwd():
        del sys.path[0]

    from immure.cli import entry

    sys.exit(entry())
