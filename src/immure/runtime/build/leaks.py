"""Keep what belongs to a build's task out of its image: placeholders, and the task's certificate authority."""

import mmap
import stat

from immure.errors import ImmureError
from immure.images import attributes
from immure.images.pull import Image
from immure.runtime.features.credentials import leases_of
from immure.runtime.features.network import SharedNetwork
from immure.runtime.task import TaskRuntime

_NO_COPY = "have the step remove that file before it ends"


def refuse(task: TaskRuntime, image: Image, parent: Image) -> None:
    """Raise if a file that a step wrote holds one of them. It would be useless there, since they end with the task."""
    sought = {
        lease.placeholder.encode(): (f"the placeholder of {name}", _NO_COPY) for name, lease in leases_of(task).items()
    }
    if (outbound := task.feature(SharedNetwork).get().outbound) and (pem := outbound.authority_pem):
        # The last whole line is a part of its signature.
        signature = pem.splitlines()[-3].encode()
        sought[signature] = ("the task's certificate authority", f"{_NO_COPY}, or grant its hosts with --pass-tls")
    if not sought or (layer := image.root.folders[0]) == parent.root.folders[0]:
        return
    for path, status in attributes.walk(layer):
        task.require_running()
        if stat.S_ISREG(status.st_mode) and status.st_size:
            with open(layer + path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                for what, fix in (found for text, found in sought.items() if content.find(text) >= 0):
                    raise ImmureError(f"it left {what} in {path}", fix=fix)
