"""Carry init's control socket, and every descriptor that travels on it, between a guest and its host.

The host's end runs in the policy's container, and the supervisor believes it no more than it would an init. So a
guest that breaks this protocol can end its own sandbox, and nothing else.
"""

from __future__ import annotations

import itertools
import json
import os
import struct
import termios
import time

from immure.inside import wire
from immure.inside.machine import lanes, shapes
from immure.inside.machine.lanes import Lane
from immure.inside.machine.trunk import Trunk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TERMINAL_INTERVAL, _IDLE_INTERVAL = 0.1, 1.0
_CARRIED = ("packets", "reader", "writer", "stream", "tcp", "terminal")


class Bridge:
    is_guest = False

    def __init__(self, stream: int, control: int) -> None:
        self.trunk = Trunk(stream, self._take)
        #: Lanes that wait for another to be written first.
        self.held: set[Lane] = set()
        self._lanes: dict[int, Lane] = {}
        self._terminals: dict[Lane, object] = {}
        #: Once the workload is gone, all that is left is to deliver what it had sent.
        self._is_finishing = False
        self._numbers = itertools.count(2 + self.is_guest, 2)
        self.control = self.join(0, control, "packets")

    def run(self) -> None:
        looked = 0.0
        while True:
            interval = _TERMINAL_INTERVAL if self._terminals else _IDLE_INTERVAL
            if time.monotonic() >= looked + interval:
                looked = time.monotonic()
                self.look_around()
            self.trunk.turn(interval)
            for lane in list(self.held):
                lane.flush()
            if self._is_finishing and not any(
                lane.is_delivering for lane in self._lanes.values() if lane.kind == "tcp"
            ):
                return

    def look_around(self) -> None:
        """Tell the other side of changes that no event announces."""
        for lane, told in self._terminals.items():
            try:
                state = shapes.terminal_state(lane.descriptor, is_guest=self.is_guest)
            except termios.error:  # It has hung up.
                continue
            if state != told:
                self._terminals[lane] = state
                self.trunk.send(lanes.TERMINAL, lane.number, json.dumps(state).encode())

    def join(self, number: int | None, descriptor: int, kind: str) -> Lane:
        """It takes the descriptor. A lane that starts on this side has no number yet."""
        number = next(self._numbers) if number is None else number
        lane = self._lanes[number] = Lane(self, number, descriptor, kind)
        if kind == "terminal":
            self._terminals[lane] = None
        return lane

    def forget(self, lane: Lane) -> None:
        self._lanes.pop(lane.number, None)
        self._terminals.pop(lane, None)

    def keep(self, descriptor: int, kind: str) -> None:
        """One that is not carried."""
        os.close(descriptor)

    def send_packet(self, lane: Lane, body: bytes, descriptors: list[int]) -> None:
        """It takes the descriptors. One pipe that is given as two streams stays one pipe."""
        described, joined = [], dict[object, Lane]()
        for descriptor in descriptors:
            kind, detail = shapes.describe(descriptor)
            identity = (kind, os.fstat(descriptor).st_ino)
            if identity in joined:
                os.close(descriptor)
            elif kind in _CARRIED:
                joined[identity] = self.join(None, descriptor, kind)
            else:
                self.keep(descriptor, kind)
            number = joined[identity].number if identity in joined else 0
            described.append((number, kind, detail))
        _relate(lane, list(joined.values()))
        self.trunk.send(lanes.PACKET, lane.number, json.dumps(described).encode() + b"\n" + body)

    def _take_packet(self, lane: Lane | None, frame: bytes) -> None:
        head, _, body = frame.partition(b"\n")
        descriptors, twins, joined = [], dict[int, int](), []
        for number, kind, detail in json.loads(head):
            if number and number in twins:
                descriptors.append(os.dup(twins[number]))
                continue
            twins[number], kept = shapes.twin(kind, detail)
            descriptors.append(twins[number])
            joined += [self.join(number, *kept)] if kept else []
        if lane:
            _relate(lane, joined)
            lane.queue(body, descriptors)
        else:
            wire.close_all(descriptors)

    def _take(self, kind: int, number: int, body: bytes) -> None:
        lane = self._lanes.get(number)
        if kind == lanes.PACKET:
            self._take_packet(lane, body)
        elif kind in (lanes.DIAL, lanes.NOTE, lanes.FINISH):
            self.take_from_guest(kind, number, body)
        elif lane is None:  # It was closed here while this was on its way.
            return
        elif kind == lanes.DATA:
            lane.queue(body, [])
        elif kind == lanes.CREDIT:
            lane.grant(*struct.unpack("<I", body))
        elif kind == lanes.TERMINAL:
            self._set_terminal(lane, json.loads(body))
        else:
            lane.end(kind)

    def _set_terminal(self, lane: Lane, state: Any) -> None:
        try:
            shapes.set_terminal_state(lane.descriptor, state, is_guest=self.is_guest)
        except termios.error:
            return

    def take_from_guest(self, kind: int, number: int, body: bytes) -> None:
        raise NotImplementedError


def _relate(carrier: Lane, joined: list[Lane]) -> None:
    """An order brings its channel and then its streams; a terminal comes later, on that channel."""
    channel, streams = (joined[0], joined[1:]) if joined and joined[0].kind == "packets" else (carrier, joined)
    channel.follows += streams
    for lane in streams:
        if lane.kind == "stream":  # The interpreter's, on which it says that a cell is done.
            lane.follows += [each for each in streams if each.kind != "stream"]
