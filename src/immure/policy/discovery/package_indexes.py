"""`discover = ["package-indexes"]`. The work needs the layers above a policy's, so it is in `network/indexes`."""

import sys
from typing import Any


def discover(folder: str, is_preview: bool) -> dict[str, Any]:
    if sys.platform != "linux":  # Sandboxes run only on Linux.
        return {}
    from immure.network.indexes import discovery
    from immure.runtime.delegation import load_sites_ceiling

    return discovery.discover(folder, load_sites_ceiling(), is_preview=is_preview)
