"""Make a client's Python resolve each name beneath `localhost` to loopback, as RFC 6761 says. It is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import socket
import sys

_look_up = socket.getaddrinfo


def _getaddrinfo(host, *arguments, **options):  # type: ignore[no-untyped-def]
    name = host.decode("latin-1") if isinstance(host, bytes) else str(host)
    return _look_up("localhost" if name.lower().rstrip(".").endswith(".localhost") else host, *arguments, **options)


socket.getaddrinfo = _getaddrinfo

# Python runs only the first module of this name, so the one that this hides is run from here.
_folders = [os.path.abspath(folder) for folder in sys.path]
_later = [each for each in _folders[_folders.index(os.path.dirname(__file__)) :] if each != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _later)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
