"""Limits on the connections, memory and time that sandboxes' network traffic can take from the supervisor."""

#: Open connections for each sandbox, inward and outward together. Later ones wait their turn.
CONNECTIONS = 1024
#: Open connections for all the sandboxes of one supervisor...
ALL_CONNECTIONS = 4096
#: ...except that each can always have this many, whatever the others do.
GUARANTEED_CONNECTIONS = 16
#: Seconds without any connection closing, after which the connections that wait are refused.
QUEUE_SECONDS = 60.0
#: Different names that a sandbox may look up successfully.
NAMES = 16_384
#: Bytes in the head of a request or a response, and in a ClientHello.
HEAD_BYTES = 64 << 10
#: Seconds for a connection to say anything at all, or to finish a handshake or a request's head once it is begun.
HANDSHAKE_SECONDS = 15.0
#: Seconds to reach the destination.
DIAL_SECONDS = 30.0
#: Proxied HTTP/2 connections with large flow-control windows, per sandbox. Later ones get HTTP/1.1 or small windows.
HTTP2_CONNECTIONS = 32
#: Requests at once on an HTTP/2 connection.
STREAMS = 100
#: Bytes held for a slow reader before its writer has to wait.
WINDOW = 256 << 10
#: Bytes of a compressed response to hold back from a host that gets a secret, in case the secret appears later in it.
HELD_RESPONSE = 256 << 10
#: Bytes in a body that must be whole before it is sent...
HELD_BODY = 32 << 20
#: ...and in all such bodies of one supervisor.
ALL_HELD_BODIES = 256 << 20
