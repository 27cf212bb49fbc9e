"""The guest's end of the bridge. Each connection or DNS query that reaches init's sockets is repeated on the host."""

from __future__ import annotations

import json
import os
import select
import socket
from collections import deque
from collections.abc import Callable

from immure.inside.core import wire
from immure.inside.vm import channels
from immure.inside.vm.bridge import Bridge

_MAX_QUERIES = 128
_FINISHED, _RECONFIGURE = b'{"kind":"finished"}', b'{"op":"reconfigure"}'


class GuestEnd(Bridge):
    is_guest = True

    def __init__(
        self, stream: int, control: int, counts: Callable[[], bytes], reconfigure: Callable[[int], object]
    ) -> None:
        """`reconfigure` starts the process that serves a request to change the network, given its channel."""
        super().__init__(stream, control)
        self._reconfigure = reconfigure
        self._counts, self._sent_counts = counts, b""
        self._queries: deque[socket.socket] = deque()
        self._listeners: list[socket.socket] = []

    def report_changes(self) -> None:
        super().report_changes()
        self._send_counts()

    def send_packet(self, channel: channels.Channel, body: bytes, descriptors: list[int]) -> None:
        if body.startswith((b'{"kind":"exited"', _FINISHED)):  # The counters explain an exit, such as an OOM kill.
            self._send_counts()
        if body == _FINISHED:
            for listener in self._listeners:
                self._accept(listener)
            self.multiplexer.send(channels.FINISH, 0)
        super().send_packet(channel, body, descriptors)

    def deliver(self, channel: channels.Channel, body: bytes, descriptors: list[int]) -> None:
        if channel is self.control and body == _RECONFIGURE:  # init has given up the capabilities for this one.
            self._reconfigure(descriptors[0])
            wire.close_all(descriptors)
        else:
            super().deliver(channel, body, descriptors)

    def forget(self, channel: channels.Channel) -> None:
        super().forget(channel)
        if channel is self.control:
            self._send_counts()

    def _send_counts(self) -> None:
        if (counts := self._counts()) != self._sent_counts:
            self._sent_counts = counts
            self.multiplexer.send(channels.NOTE, 0, counts)

    def keep(self, descriptor: int, kind: str) -> None:
        if kind == "nothing":
            os.close(descriptor)
            return
        sock = socket.socket(fileno=descriptor)
        sock.setblocking(False)
        if kind == "outbound":
            self._listeners.append(sock)
        serve = self._forward_query if kind == "resolver" else self._accept
        self.multiplexer.watch(descriptor, select.EPOLLIN, lambda: serve(sock))

    def _dial(self, sock: socket.socket, address: object, kind: str) -> None:
        channel = self.join(None, sock.detach(), kind)
        self.multiplexer.send(channels.DIAL, channel.number, json.dumps([address, kind]).encode())

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock = listener.accept()[0]
            except OSError:
                return
            if sock.family == socket.AF_UNIX:
                self._dial(sock, os.fsdecode(sock.getsockname()), "stream")
            else:
                self._dial(sock, sock.getsockname()[:2], "tcp")

    def _forward_query(self, resolver: socket.socket) -> None:
        """Give a DNS query a channel of its own, until it is answered or is the oldest of too many."""
        try:
            query, client = resolver.recvfrom(4096)
        except OSError:
            return
        if len(query) < 2:
            return
        ours, theirs = wire.pair()
        ours.setblocking(False)
        ours.send(query)
        self._dial(theirs, resolver.getsockname(), "packets")
        self.multiplexer.watch(ours.fileno(), select.EPOLLIN, lambda: self._forward_answer(resolver, ours, client))
        self._queries.append(ours)
        if len(self._queries) > _MAX_QUERIES:
            self._drop(self._queries[0])

    def _forward_answer(self, resolver: socket.socket, query: socket.socket, client: tuple[str, int]) -> None:
        try:
            if answer := query.recv(4096):
                resolver.sendto(answer, client)
        except BlockingIOError:
            return
        except OSError:  # The client tries again.
            pass
        self._drop(query)

    def _drop(self, query: socket.socket) -> None:
        self._queries.remove(query)
        self.multiplexer.watch(query.fileno(), 0, query.close)
        query.close()
