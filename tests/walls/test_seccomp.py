"""The compiled filter's verdicts, from a small interpreter: no call is really made."""

import errno
import operator
import os
import socket
import struct

import pytest
from support.filters import number_of

from immure.walls import seccomp, syscalls

NATIVE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}[os.uname().machine]
I386 = 0x40000003
HIGH_HALF = 1 << 32
JUMPS = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}


def verdict(call, *arguments, situations=(), architecture=NATIVE):
    number = call if isinstance(call, int) else syscalls.RECENT.get(call) or number_of(call)
    data = struct.pack("iIQ6Q", number, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    code = list(struct.iter_unpack("HBBI", seccomp.program(frozenset(situations))))
    place = held = 0
    while True:
        operation, if_true, if_false, value = code[place]
        place += 1
        if operation == 0x06:
            return {0x7FFF0000: "allow", 0x80000000: "kill"}.get(value) or errno.errorcode[value & 0xFFFF]
        if operation == 0x20:
            [held] = struct.unpack_from("I", data, value)
        elif operation == 0x54:
            held &= value
        elif operation == 0x05:
            place += value
        else:
            place += if_true if JUMPS[operation](held, value) else if_false


def test_every_listed_call_is_known_and_allowed():
    names = " ".join(syscalls.ALLOWED.values()).split()
    assert [name for name in names if name not in syscalls.RECENT and number_of(name) == -1] == []
    here = [name for name in names if name in syscalls.RECENT or number_of(name) >= 0]
    assert [name for name in here if verdict(name, socket.AF_UNIX) != "allow"] == []


@pytest.mark.parametrize(
    "call", ["bpf", "io_uring_setup", "keyctl", "perf_event_open", "userfaultfd", "clone3", "open_tree", 1000]
)
def test_any_other_call_does_not_exist(call):
    assert verdict(call) == "ENOSYS"


def test_another_architectures_calls_are_fatal():
    assert verdict("read", architecture=I386) == "kill"
    assert verdict(0x40000000 | number_of("read")) in ("kill", "ENOSYS")  # x32


@pytest.mark.parametrize("call", ["clone", "unshare"])
def test_a_user_namespace_is_refused_among_any_flags(call):
    assert verdict(call, 0x10020011) == "EPERM"
    assert verdict(call, 0x00020011) == "allow"


def test_only_four_socket_families_are_allowed():
    allowed = [family for family in range(64) if verdict("socket", family, socket.SOCK_DGRAM) == "allow"]
    assert allowed == [socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK]


def test_the_high_half_of_an_argument_hides_nothing():
    assert verdict("ioctl", 0, HIGH_HALF | 0x5412) == "EPERM"
    assert verdict("ioctl", 0, 0x5413) == "allow"
    assert verdict("socket", HIGH_HALF | socket.AF_PACKET) == "EAFNOSUPPORT"


@pytest.mark.parametrize(
    ("situation", "call"),
    [
        ("root", ("fchmod", 3, 0o4755)),
        ("root", ("openat", 3, 0, os.O_CREAT, 0o4755)),
        ("root", ("openat2",)),
        ("cores", ("sched_setaffinity",)),
        ("kept home", ("fallocate",)),
        ("watched memory", ("vmsplice",)),
        ("watched memory", ("clone", 0x10900)),
        ("watched memory", ("unshare", 0x400)),
        ("watched memory", ("close_range", 3, 9, 2)),
    ],
)
def test_a_situational_refusal_applies_only_in_its_situation(situation, call):
    assert verdict(*call, situations=[situation]) != "allow"
    assert verdict(*call, situations=syscalls.SITUATIONAL.keys() - {situation, "process", "brokered"}) == "allow"
