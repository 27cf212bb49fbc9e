"""HTTP/2 on an opened connection, stream for stream. Data is acknowledged only once it has been passed on."""

import collections
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import h2.config
import h2.connection
import h2.events as events
import h2.exceptions
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame, SettingsFrame

from immure.egress import limits, lines
from immure.egress.judge import Destination, Judge
from immure.egress.lines import Line
from immure.egress.passage import Head, Headers, Passage
from immure.egress.requests import admit, own_response
from immure.egress.settling import Settling
from immure.errors import Denied

_FIRST_WINDOW = 65_535
#: What a sender may have in flight: for each stream, and for the connection.
_UPLOAD_WINDOWS, _DOWNLOAD_WINDOWS = (256 << 10, 1 << 20), (512 << 10, 8 << 20)
_FRAME_BYTES = 128 << 10
_GONE = (h2.exceptions.StreamClosedError, h2.exceptions.NoSuchStreamError)


class _Connection(h2.connection.H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """GOAWAY lets the open streams finish (RFC 9113, 6.8), but h2 would refuse their frames from here on."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class _Side:
    def __init__(self, line: Line, *, is_server: bool) -> None:
        self.line, line.may_stop_reading = line, is_server
        config = h2.config.H2Configuration(client_side=is_server, header_encoding=None, normalize_inbound_headers=False)
        self.h2 = _Connection(config)
        #: By this side's stream id: the way out of it, and the way into it.
        self.outgoing: dict[int, _Flow] = {}
        self.incoming: dict[int, _Flow] = {}
        per_stream, whole = _DOWNLOAD_WINDOWS if is_server else _UPLOAD_WINDOWS
        self.h2.initiate_connection()
        self.h2.update_settings(
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: per_stream,
                SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEAD_BYTES,
                SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
            }
        )
        # h2 would raise this only after the read that brings the acknowledgement, which may bring large frames too.
        self.h2.max_inbound_frame_size = _FRAME_BYTES
        self.h2.increment_flow_control_window(whole - _FIRST_WINDOW)

    def reset(self, stream: int, code: int) -> None:
        with contextlib.suppress(*_GONE):
            self.h2.reset_stream(stream, code)


class _Flow:
    """One direction of one stream: what its source has sent and its sink has no window for yet."""

    def __init__(self, source: _Side, source_id: int, sink: _Side, sink_id: int) -> None:
        self.source, self.source_id, self.sink, self.sink_id = source, source_id, sink, sink_id
        self.held = bytearray()
        self.owed = 0
        self.trailers: Headers | None = None
        self.is_begun = self.is_ending = self.is_over = False
        #: The source has finished and wants no more; the sink is told so after the last of the data.
        self.then_reset = False

    def push(self) -> None:
        sink = self.sink.h2
        while self.held:
            count = min(sink.local_flow_control_window(self.sink_id), sink.max_outbound_frame_size, len(self.held))
            if count <= 0:
                break
            sink.send_data(self.sink_id, bytes(self.held[:count]))
            del self.held[:count]
        if self.owed > len(self.held):
            self.source.h2.acknowledge_received_data(self.owed - len(self.held), self.source_id)
            self.owed = len(self.held)
        if self.is_ending and not self.held and not self.is_over:
            self.is_over = True
            if self.trailers:
                sink.send_headers(self.sink_id, self.trailers, end_stream=True)
            else:
                sink.end_stream(self.sink_id)

    def abandon(self) -> None:
        self.source.h2.acknowledge_received_data(self.owed, self.source_id)
        self.held, self.owed, self.is_over = bytearray(), 0, True


class Http2:
    def __init__(self, judge: Judge, to: Destination, client: Line, reach: Callable[[], Line]) -> None:
        self._judge, self._to, self._reach = judge, to, reach
        self._client = _Side(client, is_server=False)
        self._server: _Side | None = None
        self._passages: dict[int, Passage] = {}
        self._busy: collections.OrderedDict[_Flow, None] = collections.OrderedDict()
        self._is_draining = False
        self._settling: Settling | None = None

    def serve(self) -> None:
        client = self._client
        deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
        ready = [client.line]
        try:
            while True:
                if client.line in ready:
                    self._hear_client()
                if self._server and (self._server.line in ready or self._server.line.has_more):
                    self._hear_server(self._server)
                if self._settling and self._settling.line in ready:
                    self._resume(self._settling)
                self._push()
                sides = [side.line for side in (client, self._server) if side]
                if client.line.has_ended or (self._is_draining and not self._passages):
                    break
                readers = [line for line in sides if not line.has_ended and self._has_room_for(line)]
                readers += [self._settling.line] if self._settling else []
                is_greeted = client.h2.highest_inbound_stream_id or client.h2.local_settings.max_frame_size > 1 << 14
                ready = lines.wait(readers, sides, math.inf if is_greeted else deadline)
        except h2.exceptions.ProtocolError:
            client.line.write(client.h2.data_to_send())
            raise ConnectionAbortedError from None
        finally:
            while self._passages:
                self._passages.popitem()[1].close()
            if self._settling:
                self._settling.close()
        client.line.linger()

    def _has_room_for(self, line: Line) -> bool:
        """A peer can grant a vast window and read nothing, so flow control alone does not bound what is queued."""
        other = self._server if line is self._client.line else self._client
        # Its own queue holds the answers to its pings and denied requests.
        return not (other and other.line.is_full) and line.unsent < 2 * _DOWNLOAD_WINDOWS[1]

    def _push(self) -> None:
        for flow in list(self._busy):
            try:
                flow.push()
            except _GONE:
                flow.abandon()
            if not flow.held:
                del self._busy[flow]
                self._retire(flow)
            else:
                self._busy.move_to_end(flow)
        for side in (self._client, self._server):
            if side and (data := side.h2.data_to_send()) and not (side is self._server and side.line.has_ended):
                side.line.write(data)

    def _retire(self, flow: _Flow) -> None:
        other = flow.sink.outgoing.get(flow.sink_id)
        if other and flow.is_over and (other.is_over or flow.then_reset):
            self._end(flow, ErrorCodes.NO_ERROR if flow.then_reset else None)

    def _end(self, flow: _Flow, code: int | None) -> None:
        """Forget a stream on both sides. With a code, reset it wherever it is still open."""
        for side, stream in ((flow.source, flow.source_id), (flow.sink, flow.sink_id)):
            side.incoming.pop(stream, None)
            if gone := side.outgoing.pop(stream, None):
                gone.abandon()
            if side is self._client:
                self._forget(stream)
            if code is not None:
                side.reset(stream, code)

    def _forget(self, stream: int) -> None:
        if passage := self._passages.pop(stream, None):
            passage.close()

    def _hear_client(self) -> None:
        data = self._client.line.read()
        try:
            with self._judge.turns.to_parse(len(data)):
                heard = self._client.h2.receive_data(data)
        except h2.exceptions.ProtocolError:
            self._judge.malformed(self._to, "it is not valid HTTP/2, or it passed a limit on heads or streams")
            raise
        for event in heard:
            if isinstance(event, events.RequestReceived):
                self._open(event)
            elif (passage := self._passages.get(getattr(event, "stream_id", 0))) and passage.holds_body:
                self._gather(passage, event)
            elif isinstance(event, events.DataReceived) and (passage := self._passages.get(event.stream_id)):
                try:
                    passage.upload(event.data)
                except Denied as denied:
                    self._fail(event.stream_id, denied)
                self._follow(self._client, event)
            elif not isinstance(event, events.TrailersReceived):  # Nobody has judged a request's trailers.
                self._follow(self._client, event)

    def _open(self, event: events.RequestReceived) -> None:
        stream, fields = event.stream_id, [(bytes(name), bytes(value)) for name, value in event.headers]
        pseudo = {name: value for name, value in fields if name.startswith(b":") or name == b"host"}
        authority = pseudo.get(b":authority") or pseudo.get(b"host", b"")
        head = Head(pseudo[b":method"], authority, pseudo.get(b":path", b""), [f for f in fields if f[0] not in pseudo])
        if self._takes_no_more():
            self._client.reset(stream, ErrorCodes.REFUSED_STREAM)
            return
        try:
            passage = self._passages[stream] = admit(self._judge, self._to, head)
            if not passage.holds_body:
                self._forward(stream, passage, is_whole=event.stream_ended is not None)
        except (Denied, OSError) as problem:
            self._forget(stream)
            self._answer(stream, problem, with_body=head.method != b"HEAD")

    def _forward(self, stream: int, passage: Passage, *, is_whole: bool) -> _Flow:
        self._server = server = self._server or _Side(self._reach(), is_server=True)
        head, onward = passage.head, server.h2.get_next_available_stream_id()
        scheme = b"https" if server.line.tls else b"http"
        start = [
            (b":method", head.method),
            (b":scheme", scheme),
            (b":authority", head.authority),
            (b":path", head.target),
        ]
        server.h2.send_headers(onward, start + head.headers, end_stream=is_whole)
        out = self._client.outgoing[stream] = server.incoming[onward] = _Flow(self._client, stream, server, onward)
        server.outgoing[onward] = self._client.incoming[stream] = _Flow(server, onward, self._client, stream)
        out.is_over = is_whole
        return out

    def _gather(self, passage: Passage, event: Any) -> None:
        """A request whose whole body is needed before any of it can be sent."""
        stream = event.stream_id
        try:
            if isinstance(event, events.DataReceived):
                self._client.h2.acknowledge_received_data(event.flow_controlled_length, stream)
                passage.hold(event.data)
            elif isinstance(event, events.StreamEnded) and not self._takes_no_more():
                if passage.may_wait:
                    self._settling = self._settling or Settling()
                    self._settling.begin(stream, passage)
                else:
                    self._send_whole(stream, passage, passage.release())
            elif isinstance(event, events.StreamEnded | events.StreamReset):
                self._forget(stream)
                self._client.reset(stream, ErrorCodes.REFUSED_STREAM)
        except (Denied, OSError) as problem:
            self._forget(stream)
            self._answer(stream, problem)

    def _send_whole(self, stream: int, passage: Passage, body: bytes) -> None:
        passage.holds_body = False
        out = self._forward(stream, passage, is_whole=not body)
        out.held += body
        out.is_ending, self._busy[out] = True, None

    def _resume(self, settling: Settling) -> None:
        for stream, outcome in settling.outcomes():
            if (passage := self._passages.get(stream)) is None:
                continue
            try:
                if not isinstance(outcome, bytes):
                    raise outcome
                if self._takes_no_more():
                    self._forget(stream)
                    self._client.reset(stream, ErrorCodes.REFUSED_STREAM)
                else:
                    self._send_whole(stream, passage, outcome)
            except (Denied, OSError) as problem:
                self._forget(stream)
                self._answer(stream, problem, with_body=passage.head.method != b"HEAD")

    def _takes_no_more(self) -> bool:
        return self._is_draining or (self._server is not None and self._is_at_its_limit(self._server))

    @staticmethod
    def _is_at_its_limit(server: _Side) -> bool:
        return server.h2.open_outbound_streams >= server.h2.remote_settings.max_concurrent_streams

    def _answer(self, stream: int, problem: Denied | OSError, *, with_body: bool = True) -> None:
        status, headers, body = own_response(problem)
        client = self._client.h2
        with contextlib.suppress(*_GONE):
            with_body &= client.local_flow_control_window(stream) >= len(body)
            headers = [header for header in headers if with_body or header[0] != b"content-length"]
            client.send_headers(stream, [(b":status", b"%d" % status), *headers], end_stream=not with_body)
            if with_body:
                client.send_data(stream, body, end_stream=True)

    def _fail(self, stream: int, problem: Denied | OSError) -> None:
        back = self._client.incoming[stream]
        back.source.reset(back.source_id, ErrorCodes.CANCEL)
        if not back.is_begun:
            self._answer(stream, problem)
        self._end(back, ErrorCodes.CANCEL if back.is_begun else None)

    def _hear_server(self, server: _Side) -> None:
        try:
            data = server.line.read()
        except ConnectionResetError:  # The answers that it had finished are still whole.
            data, server.line.has_ended = b"", True
        for event in server.h2.receive_data(data):
            try:
                self._on_server_event(server, event)
            except ConnectionError as refusal:  # Only this answer cannot be passed on.
                if (flow := server.outgoing.get(getattr(event, "stream_id", 0))) is None:
                    raise
                self._fail(flow.sink_id, refusal)
        if server.line.has_ended:
            self._drain(server, math.inf)
            for flow in list(server.outgoing.values()):
                flow.then_reset = True
                if not flow.is_ending:
                    self._fail(flow.sink_id, ConnectionError("it closed the connection"))
                self._busy[flow] = None

    def _on_server_event(self, server: _Side, event: events.Event) -> None:
        if isinstance(event, events.ResponseReceived | events.InformationalResponseReceived):
            self._respond(server, event)
        elif isinstance(event, events.ConnectionTerminated):
            self._drain(server, event.last_stream_id or 0)
        elif isinstance(event, events.RemoteSettingsChanged):
            self._pass_on_stream_limit(event)
        else:
            self._follow(server, event)

    def _pass_on_stream_limit(self, event: events.RemoteSettingsChanged) -> None:
        """So that the client queues what the server would refuse. Not through h2, for which one too many is fatal."""
        if change := event.changed_settings.get(SettingCodes.MAX_CONCURRENT_STREAMS):
            frame = SettingsFrame(settings={SettingCodes.MAX_CONCURRENT_STREAMS: min(change.new_value, limits.STREAMS)})
            self._client.line.write(self._client.h2.data_to_send() + frame.serialize())

    def _respond(self, server: _Side, event: events.ResponseReceived | events.InformationalResponseReceived) -> None:
        if flow := server.outgoing.get(event.stream_id):
            headers = [(bytes(name), bytes(value)) for name, value in event.headers]
            status = dict(headers)[b":status"]
            headers = self._passages[flow.sink_id].respond(int(status) if status.isdigit() else 200, headers)
            is_final = isinstance(event, events.ResponseReceived)
            flow.is_begun |= is_final
            # gRPC's "trailers only" answer must stay one frame.
            flow.is_over = getattr(event, "stream_ended", None) is not None
            with contextlib.suppress(*_GONE):
                self._client.h2.send_headers(flow.sink_id, headers, end_stream=flow.is_over)

    def _drain(self, server: _Side, last: float) -> None:
        """The server takes no more. Tell the client, which opens another connection and repeats what was not begun."""
        for stream, flow in list(server.outgoing.items()):
            if stream > last:
                self._end(flow, ErrorCodes.REFUSED_STREAM)
        if not self._is_draining:
            self._is_draining = True
            goodbye = GoAwayFrame(0, last_stream_id=self._client.h2.highest_inbound_stream_id)
            self._client.line.write(self._client.h2.data_to_send() + goodbye.serialize())

    def _follow(self, side: _Side, event: events.Event) -> None:
        """What happens on a stream in either direction."""
        flow = side.outgoing.get(getattr(event, "stream_id", 0))
        if flow is None:
            if isinstance(event, events.DataReceived):
                side.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            return
        self._busy[flow] = None
        inward = self._passages[flow.sink_id] if side is self._server else None
        if isinstance(event, events.DataReceived):
            flow.owed += event.flow_controlled_length
            flow.held += inward.download(event.data) if inward else event.data
        elif isinstance(event, events.TrailersReceived) and inward:
            flow.trailers = inward.fields([(bytes(name), bytes(value)) for name, value in event.headers])
        elif isinstance(event, events.StreamEnded):
            flow.held += inward.finish() if inward else b""
            flow.is_ending = True
        elif isinstance(event, events.StreamReset):
            if side is self._server and flow.is_ending:
                flow.then_reset = True
            else:
                self._end(flow, event.error_code)
