"""Send a `NetworkChange` to whichever process applies it to a running wall, and wait for the outcome."""

import errno
import socket
from collections.abc import Collection

import msgspec

from immure.errors import HostUnsupported
from immure.inside.core import wire
from immure.walls import replies
from immure.walls.init import Init
from immure.walls.plan import NetworkChange
from immure.walls.rootfs.system import LATE_FOLDER

_TIMEOUT = 30


def as_request(change: NetworkChange, existing: Collection[str], *, is_image: bool) -> wire.Message:
    """`existing` has the names of the listeners that the sandbox has already."""
    request: wire.Message = msgspec.to_builtins(change)
    return request | {"existing": list(existing), "folder": LATE_FOLDER, "is_image": is_image}


def keep_namespaces(init: Init) -> None:
    """Have a container's network and mount namespaces among its init's handles."""
    if "net" not in init.handles:
        lent = outcome(init, init.ask({"op": "namespaces"}))
        if lent.keys() != {"net", "mnt"}:
            wire.close_all(list(lent.values()))
            raise init.fail("garbled")
        init.keep_handles(lent)


def set_variables(init: Init, change: NetworkChange) -> None:
    if change.variables:
        init.ask({"op": "variables", "environment": change.variables}).close()


def outcome(init: Init, channel: socket.socket, request: wire.Message | None = None) -> dict[str, int]:
    """Send the request, if there is one, and return the descriptors of the reply by name. This closes the channel."""
    with channel:
        channel.settimeout(_TIMEOUT)
        try:
            if request:
                wire.send(channel, request)
            reply, descriptors = replies.receive(channel)
        except OSError:
            reply, descriptors = None, []
    if isinstance(reply, replies.Ready) and len(set(reply.handles)) == len(descriptors):
        return dict(zip(reply.handles, descriptors, strict=True))
    wire.close_all(descriptors)
    if init.cause:
        raise init.gone()
    if not isinstance(reply, replies.Failed):
        raise HostUnsupported("cannot change the sandbox's network: it does not answer", fix="try again")
    fix = "end the program inside that uses the port" if reply.errno == errno.EADDRINUSE else "restart with `--allow`"
    raise HostUnsupported(f"cannot change the sandbox's network: {reply.detail}", fix=fix)
