"""Remove cgroups, as both the launcher and the supervisor do."""

import os
import time


def remove_cgroups(folder: str, patience: float = 2.0) -> None:
    """Remove a cgroup and those directly beneath it, waiting for dying processes to leave."""
    deadline = time.monotonic() + patience
    while True:
        try:
            for entry in list(os.scandir(folder)):
                if entry.is_dir():
                    os.rmdir(entry.path)
            os.rmdir(folder)
        except OSError:
            if os.path.isdir(folder) and time.monotonic() < deadline:
                time.sleep(0.005)
                continue
        return
