"""Help Python and Node to find names beneath `localhost` on a machine whose resolver lacks them.

Browsers and curl resolve these by themselves. Other programs ask the C library, which knows them only through systemd.
"""

import contextlib
import os
import re
import shlex
from pathlib import Path

from immure import state
from immure.state import store

#: A file, and what it says if systemd resolves these names. A trial look-up might send the name to a DNS server.
_SIGNS = {
    "/etc/nsswitch.conf": rb"(?m)^hosts:[^#\n]*\bmyhostname\b",
    "/etc/resolv.conf": rb"(?m)^nameserver\s+127\.0\.0\.53\b",
}


def is_built_in() -> bool:
    for path, sign in _SIGNS.items():
        with contextlib.suppress(OSError):
            if re.search(sign, Path(path).read_bytes()):
                return True
    return False


def write_script() -> str:
    """Write a script with which a shell makes its Python and Node resolve these names, and return its path."""
    hooks = Path(__file__).with_name("hooks")
    required = shlex.quote(f'--require "{hooks}/localhost.cjs"')
    script = (
        f"export PYTHONPATH={shlex.quote(str(hooks))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
        f'export NODE_OPTIONS={required}"${{NODE_OPTIONS:+ $NODE_OPTIONS}}"\n'
    )
    path = os.path.join(state.ensure("previews"), "resolve.sh")
    store.write(path, os.fsencode(script), durable=False)
    return path
