"""The guest's end of the bridge. What reaches init's doors and resolver is dialled again in the host's container."""

from __future__ import annotations

import json
import os
import select
import socket
from collections import deque

from immure.inside import wire
from immure.inside.machine import lanes
from immure.inside.machine.bridge import Bridge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_QUESTIONS = 128
_FINISHED = b'{"kind":"finished"}'


class GuestEnd(Bridge):
    is_guest = True

    def __init__(self, stream: int, control: int, counts: Callable[[], bytes]) -> None:
        super().__init__(stream, control)
        self._counts, self._told = counts, b""
        self._questions: deque[socket.socket] = deque()
        self._doors: list[socket.socket] = []

    def look_around(self) -> None:
        super().look_around()
        self._tell_counts()

    def send_packet(self, lane: lanes.Lane, body: bytes, descriptors: list[int]) -> None:
        if body.startswith((b'{"kind":"exited"', _FINISHED)):  # The counts say why.
            self._tell_counts()
        if body == _FINISHED:
            for door in self._doors:
                self._accept(door)
            self.trunk.send(lanes.FINISH, 0)
        super().send_packet(lane, body, descriptors)

    def forget(self, lane: lanes.Lane) -> None:
        super().forget(lane)
        if lane is self.control:
            self._tell_counts()

    def _tell_counts(self) -> None:
        if (counts := self._counts()) != self._told:
            self._told = counts
            self.trunk.send(lanes.NOTE, 0, counts)

    def keep(self, descriptor: int, kind: str) -> None:
        if kind == "nothing":
            os.close(descriptor)
            return
        sock = socket.socket(fileno=descriptor)
        sock.setblocking(False)
        self._doors += [sock] * (kind == "door")
        serve = self._ask if kind == "resolver" else self._accept
        self.trunk.watch(descriptor, select.EPOLLIN, lambda: serve(sock))

    def _dial(self, line: socket.socket, address: object, kind: str) -> None:
        lane = self.join(None, line.detach(), kind)
        self.trunk.send(lanes.DIAL, lane.number, json.dumps([address, kind]).encode())

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                line = listener.accept()[0]
            except OSError:
                return
            if line.family == socket.AF_UNIX:
                self._dial(line, os.fsdecode(line.getsockname()), "stream")
            else:
                self._dial(line, line.getsockname()[:2], "tcp")

    def _ask(self, resolver: socket.socket) -> None:
        """Each question has a lane of its own, until it is answered or is the oldest of too many."""
        try:
            question, asker = resolver.recvfrom(4096)
        except OSError:
            return
        if len(question) < 2:
            return
        ours, theirs = wire.pair()
        ours.setblocking(False)
        ours.send(question)
        self._dial(theirs, resolver.getsockname(), "packets")
        self.trunk.watch(ours.fileno(), select.EPOLLIN, lambda: self._answer(resolver, ours, asker))
        self._questions.append(ours)
        if len(self._questions) > _MOST_QUESTIONS:
            self._drop(self._questions[0])

    def _answer(self, resolver: socket.socket, question: socket.socket, asker: tuple[str, int]) -> None:
        try:
            if answer := question.recv(4096):
                resolver.sendto(answer, asker)
        except BlockingIOError:
            return
        except OSError:  # The asker tries again.
            pass
        self._drop(question)

    def _drop(self, question: socket.socket) -> None:
        self._questions.remove(question)
        self.trunk.watch(question.fileno(), 0, question.close)
        question.close()
