"""A `sitecustomize` for sandboxes, which makes `certifi` return the sandbox's bundle of certificate authorities.

It is needed because programs that pass `certifi.where()` to their TLS library ignore variables such as SSL_CERT_FILE.
It must run on any Python 3 that the workload uses.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_BUNDLE = os.path.join(os.path.dirname(_FOLDER), "ca-bundle.pem")


def _where() -> str:
    return _BUNDLE


def _contents() -> str:
    with open(_BUNDLE, encoding="ascii") as bundle:
        return bundle.read()


class _CertifiFinder:
    """An import hook that lets `certifi.core` load as usual, and then replaces its two functions."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "certifi.core":
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class Loader(SourceFileLoader):
            def exec_module(self, module: "Any") -> None:
                super().exec_module(module)
                module.where, module.contents = _where, _contents

        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = Loader(name, spec.loader.path)
        return spec


def _run_next_sitecustomize() -> None:
    """Remove this folder from `sys.path`, and run the `sitecustomize` that this one was hiding, if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _CertifiFinder())
    _run_next_sitecustomize()
