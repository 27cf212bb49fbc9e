import errno
import json
import os

import pytest
from support.leaks import no_descriptor_free

from immure.inside.core import wire
from immure.walls import replies


def exited(**changes):
    return json.dumps({"kind": "exited", "status": -9, "cpu_seconds": 0.5, "peak_memory": 4096} | changes).encode()


@pytest.fixture
def channel():
    ours, inits = wire.pair()
    with ours, inits:
        yield ours, inits


def test_a_well_formed_reply_is_read():
    assert replies.parse(exited()) == replies.Exited(-9, 0.5, 4096)


def test_a_file_name_need_not_be_utf8():
    name = os.fsdecode(b"\xff")
    assert replies.parse(json.dumps({"kind": "entries", "entries": [[name, 0, 0, 0]]}).encode()).entries[0][0] == name


GARBLED = {
    "not JSON": b"\xff{",
    "not an object": b"[]",
    "no kind": b"{}",
    "too deep": b"[" * 50_000,
    "unknown kind": exited(kind="start"),
    "unknown field": exited(extra=1),
    "wrong type": exited(status="0"),
    "status out of range": exited(status=256),
    "not a number": exited(cpu_seconds=float("nan")),
    "negative size": exited(peak_memory=-1),
    "huge size": exited(peak_memory=10**400),
    "surrogate as kind": exited(kind="\udcff"),
    "surrogate as field": exited(**{"\udcff": 1}),
}


@pytest.mark.parametrize("fault", GARBLED)
def test_anything_else_is_garbled(fault):
    with pytest.raises(replies.Garbled):
        replies.parse(GARBLED[fault])


def test_a_closed_channel_is_no_reply(channel):
    ours, inits = channel
    inits.close()
    assert replies.receive(ours) == (None, [])


def test_a_descriptor_that_was_not_announced_is_closed(channel):
    ours, inits = channel
    reader, writer = os.pipe2(os.O_NONBLOCK)
    wire.send(inits, {"kind": "done"}, [writer])
    os.close(writer)
    with pytest.raises(replies.Garbled):
        replies.receive(ours)
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_a_shortage_of_descriptors_here_is_told_from_too_many_sent(channel):
    ours, inits = channel
    wire.send(inits, {"kind": "terminal"}, [inits.fileno()])
    with no_descriptor_free(), pytest.raises(replies.Garbled) as shortage:
        replies.receive(ours)
    wire.send(inits, {"kind": "terminal"}, [inits.fileno()] * (wire.MAX_DESCRIPTORS + 1))
    with pytest.raises(replies.Garbled) as excess:
        replies.receive(ours)
    assert (shortage.value.errno, excess.value.errno) == (errno.EMFILE, None)


def test_a_missing_descriptor_is_garbled(channel):
    ours, inits = channel
    wire.send(inits, {"kind": "terminal"})
    with pytest.raises(replies.Garbled):
        replies.receive(ours)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_an_oversized_reply_is_garbled(channel, in_a_file):
    ours, inits = channel
    reply = {"kind": "failed", "layer": "start", "errno": 1, "detail": "x" * wire.MAX_PACKET}
    if in_a_file:
        wire.send(inits, reply)
    else:
        inits.send(json.dumps(reply).encode())
    with pytest.raises(replies.Garbled):
        replies.receive(ours)
