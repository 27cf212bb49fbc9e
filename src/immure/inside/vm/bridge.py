"""Carry init's control socket, and every descriptor that travels on it, between a guest and its host.

A descriptor cannot cross to another kernel, so the far end makes a "twin" of the same kind, and a numbered channel
copies data between the two.

The host's end runs in a container under the sandbox's policy, and the supervisor trusts it no more than any init. So a
guest that breaks this protocol can only end its own sandbox.
"""

from __future__ import annotations

import itertools
import json
import os
import struct
import termios
import time

from immure.inside.core import wire
from immure.inside.vm import channels
from immure.inside.vm import descriptors as vm_descriptors
from immure.inside.vm.channels import Channel
from immure.inside.vm.multiplexer import Multiplexer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TERMINAL_INTERVAL, _IDLE_INTERVAL = 0.1, 1.0
_CARRIED = ("packets", "reader", "writer", "stream", "tcp", "terminal")


class Bridge:
    """One end of the bridge. Each descriptor that crosses becomes a numbered channel, with a twin at the far end."""

    is_guest = False

    def __init__(self, stream: int, control: int) -> None:
        self.multiplexer = Multiplexer(stream, self._receive_frame)
        #: Channels that cannot write until another channel has written its earlier data.
        self.blocked: set[Channel] = set()
        self._channels: dict[int, Channel] = {}
        self._terminals: dict[Channel, object] = {}
        #: True once the workload has ended. The bridge then exits when its TCP channels have delivered their data.
        self._is_finishing = False
        self._numbers = itertools.count(3 if self.is_guest else 2, 2)  # So that the two sides never collide.
        self.control = self.join(0, control, "packets")

    def run(self) -> None:
        reported_at = 0.0
        while True:
            interval = _TERMINAL_INTERVAL if self._terminals else _IDLE_INTERVAL
            if time.monotonic() >= reported_at + interval:
                reported_at = time.monotonic()
                self.report_changes()
            self.multiplexer.run_once(interval)
            for channel in list(self.blocked):
                channel.flush()
            if self._is_finishing and not any(
                channel.is_delivering for channel in self._channels.values() if channel.kind == "tcp"
            ):
                return

    def report_changes(self) -> None:
        """Tell the other side of changes that no event announces."""
        self.send_terminal_states()

    def send_terminal_states(self) -> None:
        for channel, last_sent in self._terminals.items():
            try:
                state = vm_descriptors.terminal_state(channel.descriptor, is_guest=self.is_guest)
            except termios.error:  # It has hung up.
                continue
            if state != last_sent:
                self._terminals[channel] = state
                self.multiplexer.send(channels.TERMINAL, channel.number, json.dumps(state).encode())

    def join(self, number: int | None, descriptor: int, kind: str) -> Channel:
        """Make a channel that owns a descriptor. `number` is None for one that starts on this side."""
        number = next(self._numbers) if number is None else number
        channel = self._channels[number] = Channel(self, number, descriptor, kind)
        if kind == "terminal":
            self._terminals[channel] = None
        return channel

    def forget(self, channel: Channel) -> None:
        self._channels.pop(channel.number, None)
        self._terminals.pop(channel, None)

    def keep(self, descriptor: int, kind: str) -> None:
        """Take over a descriptor of a kind that is not carried to the other side."""
        os.close(descriptor)

    def send_packet(self, channel: Channel, body: bytes, descriptors: list[int]) -> None:
        """Send a packet, and take over its descriptors. One pipe that is given as two streams stays one pipe."""
        described = []
        joined = dict[object, Channel]()
        for descriptor in descriptors:
            kind, detail = vm_descriptors.describe(descriptor)
            identity = (kind, os.fstat(descriptor).st_ino)
            if identity in joined:
                os.close(descriptor)
            elif kind in _CARRIED:
                joined[identity] = self.join(None, descriptor, kind)
            else:
                self.keep(descriptor, kind)
            number = joined[identity].number if identity in joined else 0
            described.append((number, kind, detail))
        _order_channels(channel, list(joined.values()))
        self.multiplexer.send(channels.PACKET, channel.number, json.dumps(described).encode() + b"\n" + body)

    def _receive_packet(self, channel: Channel | None, frame: bytes) -> None:
        head, _, body = frame.partition(b"\n")
        descriptors = []
        twins = dict[int, int]()
        joined = []
        for number, kind, detail in json.loads(head):
            if number and number in twins:
                descriptors.append(os.dup(twins[number]))
                continue
            twins[number], kept = vm_descriptors.twin(kind, detail)
            descriptors.append(twins[number])
            if self.is_guest and kind in ("reader", "writer"):  # It is root's, and commands reopen it as /dev/fd/N.
                os.fchmod(twins[number], 0o666)
            if kept:
                joined.append(self.join(number, *kept))
        if channel:
            _order_channels(channel, joined)
            self.deliver(channel, body, descriptors)
        else:
            wire.close_all(descriptors)

    def deliver(self, channel: Channel, body: bytes, descriptors: list[int]) -> None:
        """Pass on a packet from the other side, and take over its descriptors."""
        channel.queue(body, descriptors)

    def _receive_frame(self, kind: int, number: int, body: bytes) -> None:
        channel = self._channels.get(number)
        if kind == channels.PACKET:
            self._receive_packet(channel, body)
        elif kind in (channels.DIAL, channels.NOTE, channels.FINISH):
            self.receive_from_guest(kind, number, body)
        elif channel is None:  # The channel was closed here while the frame was in transit.
            return
        elif kind == channels.DATA:
            channel.queue(body, [])
        elif kind == channels.CREDIT:
            channel.grant(*struct.unpack("<I", body))
        elif kind == channels.TERMINAL:
            self._set_terminal(channel, json.loads(body))
        else:
            channel.end(kind)

    def _set_terminal(self, channel: Channel, state: Any) -> None:
        try:
            vm_descriptors.set_terminal_state(channel.descriptor, state, is_guest=self.is_guest)
        except termios.error:
            return

    def receive_from_guest(self, kind: int, number: int, body: bytes) -> None:
        raise NotImplementedError


def _order_channels(carrier: Channel, joined: list[Channel]) -> None:
    """Order new channels, so that a reply is delivered only after the earlier output of the request's streams.

    A request brings its reply channel and its streams together. A terminal arrives later, on that reply channel.
    """
    channel, streams = (joined[0], joined[1:]) if joined and joined[0].kind == "packets" else (carrier, joined)
    channel.ordered_after += streams
    for stream in streams:
        if stream.kind == "stream":  # This is the interpreter's socket, on which it says that a cell is done.
            stream.ordered_after += [each for each in streams if each.kind != "stream"]
