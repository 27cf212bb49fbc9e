"""Run a program under a seccomp profile in Docker's format, loaded with libseccomp as Docker's runtime loads it."""

import ctypes
import json
import os
import struct
import sys

_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_OPERATORS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}


def under(profile):
    """The prefix for a command that runs under the profile in this file."""
    return [sys.executable, "-I", "-S", __file__, str(profile)]


def _load(profile):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    context = ctypes.c_void_p(library.seccomp_init(_ERRNO | profile["defaultErrnoRet"]))
    for rule in profile["syscalls"]:
        action = _ALLOW if rule["action"] == "SCMP_ACT_ALLOW" else _ERRNO | rule["errnoRet"]
        conditions = [
            struct.pack("IIQQ", each["index"], _OPERATORS[each["op"]], each["value"], each.get("valueTwo", 0))
            for each in rule.get("args", ())
        ]
        for name in rule["names"]:
            # Docker too leaves out a call that its libseccomp does not know.
            if (number := library.seccomp_syscall_resolve_name(name.encode())) != -1:
                status = library.seccomp_rule_add_array(context, action, number, len(conditions), b"".join(conditions))
                assert status == 0, name
    assert library.seccomp_load(context) == 0


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        _load(json.load(file))
    os.execv(sys.argv[2], sys.argv[2:])
