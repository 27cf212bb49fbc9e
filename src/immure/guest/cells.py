"""The interpreter behind `run_code`: it runs Python cells one after another, and keeps their state.

Requests and replies travel on descriptor 3, as one JSON object per line. An empty line marks an interruption.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import json
import os
import select
import signal
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

TOOLS_FOLDER = "/run/immure/python"
#: The most displayed values that one reply has.
MAX_RESULTS = 1000

_REPR_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_TOP_LEVEL_AWAIT = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
_COROUTINE = 0x80


class Cells:
    def __init__(self, channel: int) -> None:
        self._channel, self._unread = channel, b""
        self._pid = os.getpid()
        self._is_running = False
        self._notebook: Any = None
        self._results: list[dict[str, str]] = []
        self._loop: Any = None
        self._streams = sys.stdout, sys.stderr
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")
        self._main.__dict__.update(__builtins__=builtins)
        builtins.__dict__.update(display=self.display)

    def serve(self) -> None:
        self._send(b"{}")
        while True:
            while b"\n" not in self._unread:
                data = os.read(self._channel, 1 << 20)
                if not data:
                    return
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            if line:
                request = json.loads(line)
                if request["notebook"] and not self._notebook:
                    self._notebook = _load_notebook(request["notebook"])
                with _temporary_environment(request["env"]):
                    reply = self._run(request["code"], f"<cell {request['number']}>")
                    self._send(_encode_within(reply, request["room"]))

    def _send(self, line: bytes) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[os.write(self._channel, rest) :]

    def _interrupt(self, *_: object) -> None:
        """Handle SIGINT. One meant for an earlier cell can arrive late, so it counts only if an empty line came too."""
        if os.getpid() != self._pid or (self._is_running and (self._unread or _is_readable(self._channel))):
            raise KeyboardInterrupt

    def _run(self, code: str, name: str) -> dict[str, Any]:
        reply: dict[str, Any] = {"results": []}
        self._results = reply["results"]
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            try:
                self._is_running = True
                value = self._evaluate(self._notebook.as_python(code) if self._notebook else code, name)
                if value is not None:
                    builtins.__dict__["_"] = value
                    forms = self._render(value)
                    reply["value"] = forms["text/plain"]
                    if len(forms) > 1 or _is_figure(value):
                        self._results.append(forms)
            finally:
                self._is_running = False
        except BaseException as error:
            self._is_running = False  # The interruption may have landed in the `finally`.
            reply["error"] = _describe_error(error)
        if os.getpid() != self._pid:  # The cell has forked.
            self._flush()
            os._exit(int("error" in reply))
        try:
            self.show_figures()
        except Exception as error:
            reply.setdefault("error", _describe_error(error))
        self._flush()
        return reply

    def _flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, *self._streams):
            with contextlib.suppress(Exception):
                stream.flush()

    def _evaluate(self, code: str, name: str) -> object:
        import linecache

        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST | _TOP_LEVEL_AWAIT, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [(tree, "exec")]
        if last:
            parts.append((ast.Expression(last.value), "eval"))
        value = None
        for compiled in [compile(part, name, mode, _TOP_LEVEL_AWAIT, dont_inherit=True) for part, mode in parts]:
            value = eval(compiled, self._main.__dict__)
            if compiled.co_flags & _COROUTINE:
                value = self._run_coroutine(value)
        return None if code.rstrip().endswith(";") else value

    def _run_coroutine(self, coroutine: Any) -> object:
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # After an interruption, it would otherwise go on in a later cell.

    def display(self, *values: object) -> None:
        """Add these to the cell's results."""
        self._results.extend(map(self._render, values))

    def _render(self, value: object) -> dict[str, str]:
        return {**_mime_bundle(value), **(self._notebook.data_forms(value) if self._notebook else {})}

    def show_figures(self) -> None:
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        if hasattr(pyplot, "get_fignums"):
            for number in pyplot.get_fignums():
                self.display(pyplot.figure(number))


@contextlib.contextmanager
def _temporary_environment(given: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in given}
    os.environ.update(given)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _load_notebook(source: str) -> types.ModuleType:
    """Load notebook.py's source, with the workspace off the path so that no file there stands in for a module."""
    module = types.ModuleType("notebook")
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry]
    exec(compile(source, _describe_error.__code__.co_filename, "exec"), module.__dict__)
    sys.path[:] = path
    module.install()
    return module


def _tools_folder() -> str:
    return os.environ.get("IMMURE_TOOLS") or TOOLS_FOLDER


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def _mime_bundle(value: Any) -> dict[str, str]:
    """Return a value's representations by media type. Images are in base64."""
    found: dict[str, Any] = {"text/plain": repr(value)}
    if _is_figure(value):
        import io

        image = io.BytesIO()
        try:
            value.savefig(image, format="png", bbox_inches="tight")
        finally:
            if "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(value)
        found["image/png"] = image.getvalue()
    for kind, method in _REPR_METHODS.items():
        if kind not in found and hasattr(type(value), method):
            with contextlib.suppress(Exception):
                form = getattr(value, method)()
                found[kind] = form[0] if isinstance(form, tuple) else form
    texts = {kind: _as_text(form, kind) for kind, form in found.items() if isinstance(form, (str, bytes))}
    return {kind: text for kind, text in texts.items() if text is not None}


def _as_text(form: str | bytes, kind: str) -> str | None:
    import binascii

    if kind not in ("image/png", "image/jpeg"):
        return form if isinstance(form, str) else form.decode(errors="replace")
    try:  # As in IPython, an image that is given as text is in base64 already.
        image = binascii.a2b_base64(form) if isinstance(form, str) else form
    except ValueError:
        return None
    return binascii.b2a_base64(image, newline=False).decode()


def _describe_error(error: BaseException) -> dict[str, str]:
    import traceback

    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    ours = (_describe_error.__code__.co_filename, _tools_folder())
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    return {"name": type(error).__name__, "message": message, "traceback": "".join(report.format())}


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _abridged(text: str, most: int) -> str:
    """Keep about `most` characters of a text, from its start and its end, with the same mark as for cut output."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[immure: {len(text[half:-half].encode(errors='replace'))} bytes left out]\n{text[-half:]}"


def _encode_within(reply: dict[str, Any], limit: int) -> bytes:
    """Encode a reply in at most `limit` bytes, by shortening its texts and leaving out results."""
    line = _encoded(reply)
    if len(line) <= limit and len(reply["results"]) <= MAX_RESULTS:
        return line
    results, reply = reply["results"][:MAX_RESULTS], {**reply, "results": [], "truncated": True}
    if len(_encoded(reply)) > limit // 2:
        most = limit // 52  # Four texts, at up to six bytes a character, then fit in half of `limit`.
        if "value" in reply:
            reply["value"] = _abridged(reply["value"], most)
        error = reply.get("error", {})
        error.update({key: _abridged(text, most) for key, text in error.items()})
    limit -= len(_encoded(reply))
    for result in results:
        size = len(_encoded(result)) + len(", ")
        if size <= limit:
            reply["results"].append(result)
            limit -= size
    return _encoded(reply)


class _PyplotHook:
    """Makes `pyplot.show` add the open figures to the cell's results, once `pyplot` has been imported."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells

    def adapt(self, module: Any) -> None:
        def show(*_: object, **__: object) -> None:
            self._cells.show_figures()

        module.show = show

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "matplotlib.pyplot":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_adapt(module: Any) -> None:
                load(module)
                self.adapt(module)

            spec.loader.exec_module = load_and_adapt
        return spec


def main() -> None:
    import fcntl

    channel = fcntl.fcntl(3, fcntl.F_DUPFD_CLOEXEC, 100)
    os.close(3)
    sys.argv[:] = [""]
    sys.stdout, sys.stderr = (
        open(number, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    cells = Cells(channel)
    if "matplotlib.pyplot" in sys.modules:
        _PyplotHook(cells).adapt(sys.modules["matplotlib.pyplot"])
    sys.meta_path.insert(0, _PyplotHook(cells))
    if os.path.isdir(_tools_folder()):
        sys.path.append(_tools_folder())
        builtins.__dict__.update(tools=__import__("immure_tools").tools)
    if "" not in sys.path:  # Last of all: the workspace may have modules with the same names as those above.
        for name in ("binascii", "linecache", "traceback"):
            __import__(name)
        sys.path.insert(0, "")
    cells.serve()
