"""This process's one connection to Ray. It never starts a head."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Iterator

import ray

from immure.cluster import authentication
from immure.errors import HostUnsupported

_AUTO = "auto"

_lock = threading.Lock()
#: The address given to each open `Cluster`. It is empty if the caller, not immure, connected to Ray.
_users: list[str] = []


def resolved(address: str | None) -> str:
    """Check the address before Ray sees it: Ray starts a head for `local`, and reads RAY_ADDRESS for `auto`."""
    if address is None or address == _AUTO:
        address = os.environ.get("RAY_ADDRESS") or _AUTO
    if address != _AUTO and not re.fullmatch(r"([\w.-]+|\[[0-9A-Fa-f:.]+\]):\d{1,5}", address):
        raise HostUnsupported(
            f"cannot connect to Ray at `{address}`: immure only joins a running cluster, from one of its nodes",
            fix="start one with `ray start --head`, and give its HOST:PORT",
        )
    return address


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to Ray for the block. A connection that the caller has made is used, and left open."""
    address = resolved(address)
    with _lock:
        is_fresh = not ray.is_initialized()
        if is_fresh:
            _join(address)
        known = [address] if is_fresh else list(_users)
        if is_ours := bool(known):
            _users.append(address)
    try:
        head = ray.get_runtime_context().gcs_address
        if address not in (_AUTO, head, *known):
            raise HostUnsupported(
                f"cannot connect to Ray at {address}: this process is connected to {head}", fix="give no address"
            )
        authentication.require_token(head)
        yield
    finally:
        if is_ours:
            _leave(address)


def _join(address: str) -> None:
    if address != _AUTO:  # Check before `ray.init`, which takes minutes to give up on a wrong address.
        authentication.require_token(address)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        fix = f"run this on a node of a running cluster; {authentication.FIX}"
        raise HostUnsupported(f"cannot connect to Ray at {address}: {error}", fix=fix) from error


def _leave(address: str) -> None:
    with _lock:
        _users.remove(address)
        if not _users:
            ray.shutdown()
