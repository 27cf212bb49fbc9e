"""Reach a granted destination: resolve its name once, have the addresses judged, and dial those very addresses."""

import errno
import itertools
import os
import socket
import time

from immure.egress import limits
from immure.egress.circuits import Circuit
from immure.egress.judge import Destination, Judge
from immure.egress.proxy import ParentProxy
from immure.egress.terms import is_fixed
from immure.policy import hosts
from immure.policy.network import addresses_inside
from immure.steps import Wait, ready_now

# How long one address has before the next is tried beside it (RFC 8305).
_HEAD_START = 0.25
_MOST_ADDRESSES = 8


class Route:
    """The checked way to one destination. Making it raises `Denied`; dialling raises OSError or `Denied`."""

    def __init__(self, judge: Judge, to: Destination, proxy: ParentProxy | None, *, lazily: bool = False) -> None:
        """With `lazily`, not even the look-up is made before the first dial: a name can carry data."""
        self._judge, self._to = judge, to
        self._proxy = proxy if proxy and not to.grant.address and proxy.carries(to.host, to.port) else None
        self._failure: OSError | None = None
        self._addresses = None if lazily and not (to.grant.address or is_fixed(to.host)) else self._look_up()

    def _look_up(self) -> list[str]:
        try:
            found = [self._to.grant.address] if self._to.grant.address else _resolve(self._to.host)
        except OSError as error:
            # Behind a proxy, often only the proxy can resolve public names.
            found, self._failure = [], None if self._proxy else error
        return self._judge.addresses(self._to, found)

    @property
    def is_loopback(self) -> bool:
        return not self._proxy and self._addresses is not None and all(map(hosts.is_loopback, self._addresses))

    def dial(self, circuit: Circuit) -> socket.socket:
        try:
            return self._dial(circuit)
        except OSError as error:
            self._judge.unreachable(self._to, error.strerror or str(error))
            raise

    def _dial(self, circuit: Circuit) -> socket.socket:
        if self._addresses is None:
            self._addresses = self._look_up()
        if self._failure:
            raise self._failure
        if self._proxy:
            line = connect(circuit, _resolve(self._proxy.host), self._proxy.port)
            try:
                self._proxy.tunnel(line, self._to.host, self._to.port)
            except OSError:
                circuit.drop(line)
                raise
        else:
            line = connect(circuit, self._addresses, self._to.port)
            if line.getsockname()[0] == line.getpeername()[0] and not self._to.terms.trusts_any_address:
                circuit.drop(line)
                raise self._judge.not_public(self._to, "this machine's own address")
        line.setblocking(True)
        return line


def _resolve(host: str) -> list[str]:
    if fixed := addresses_inside(host) or ((host,) if hosts.as_address(host) else ()):
        return list(fixed)
    try:
        answers = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise OSError(errno.EHOSTUNREACH, f"the name does not resolve: {error.strerror}") from None
    found = list(dict.fromkeys(str(answer[4][0]) for answer in answers))
    first = [address for address in found if (":" in address) == (":" in found[0])]
    turns = itertools.zip_longest(first, [address for address in found if address not in first])
    return [address for turn in turns for address in turn if address]


def connect(circuit: Circuit, addresses: list[str], port: int) -> socket.socket:
    """The first address to answer wins, so a family that is broken on this host costs only a moment."""
    waiting, racing = addresses[:_MOST_ADDRESSES], dict[int, socket.socket]()
    deadline, code = time.monotonic() + limits.DIAL_SECONDS, errno.ETIMEDOUT
    try:
        while (waiting or racing) and time.monotonic() < deadline:
            if waiting:
                try:
                    line = _begin(circuit, waiting.pop(0), port)
                    racing[line.fileno()] = line
                except OSError as error:
                    code = error.errno or errno.ECONNABORTED
            until = time.monotonic() + _HEAD_START if waiting else deadline
            for descriptor in ready_now(Wait((), racing, until)) if racing else ():
                line = racing.pop(descriptor)
                if not (failure := line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return line
                code = failure
                circuit.drop(line)
        raise OSError(code, os.strerror(code))
    finally:
        for line in racing.values():
            circuit.drop(line)


def _begin(circuit: Circuit, address: str, port: int) -> socket.socket:
    line = circuit.own(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    line.setblocking(False)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if (code := line.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
        circuit.drop(line)
        raise OSError(code, os.strerror(code))
    return line
