"""`discover = ["package-indexes"]`. The work needs the layers above a policy's, so it is in `network/indexes`."""

import sys
from typing import Any


def discover(folder: str) -> dict[str, Any]:
    if sys.platform != "linux":  # Sandboxes run only on Linux.
        return {}
    from immure.network.indexes import discovery

    return discovery.discover(folder)
