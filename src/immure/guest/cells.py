"""A Python that runs cells one after another, and keeps their state.

Descriptor 3 brings one JSON object on each line, and takes one back. An empty line marks an interruption.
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
#: Displayed values in one reply.
MOST_RESULTS = 1000

_FORMS = {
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
                order = json.loads(line)
                self._notebook = self._notebook or (order["notebook"] and _notebook(order["notebook"]))
                with _variables(order["env"]):
                    self._send(_fitted(self._run(order["code"], f"<cell {order['number']}>"), order["room"]))

    def _send(self, line: bytes) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[os.write(self._channel, rest) :]

    def _interrupt(self, *_: object) -> None:
        """The signal can come late, when the next cell has begun. The empty line cannot."""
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
                    forms = self._shown(value)
                    reply["value"] = forms["text/plain"]
                    self._results += [forms] * (len(forms) > 1 or _is_figure(value))
            finally:
                self._is_running = False
        except BaseException as error:
            self._is_running = False  # The interruption may have landed in the `finally`.
            reply["error"] = _described(error)
        if os.getpid() != self._pid:  # The cell has forked.
            self._flush()
            os._exit(int("error" in reply))
        try:
            self.show_figures()
        except Exception as error:
            reply.setdefault("error", _described(error))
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
        parts = [(tree, "exec"), *([(ast.Expression(last.value), "eval")] if last else [])]
        value = None
        for compiled in [compile(part, name, mode, _TOP_LEVEL_AWAIT, dont_inherit=True) for part, mode in parts]:
            value = eval(compiled, self._main.__dict__)
            if compiled.co_flags & _COROUTINE:
                value = self._finish(value)
        return None if code.rstrip().endswith(";") else value

    def _finish(self, coroutine: Any) -> object:
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # After an interruption, it would otherwise go on in a later cell.

    def display(self, *values: object) -> None:
        """Add these to the cell's results."""
        self._results.extend(map(self._shown, values))

    def _shown(self, value: object) -> dict[str, str]:
        return {**_forms(value), **(self._notebook.data_forms(value) if self._notebook else {})}

    def show_figures(self, *_: object, **__: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot and hasattr(pyplot, "get_fignums") else ():
            self.display(sys.modules["matplotlib.pyplot"].figure(number))


@contextlib.contextmanager
def _variables(given: dict[str, str]) -> Iterator[None]:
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


def _notebook(source: str) -> types.ModuleType:
    """The workspace is off the path meanwhile, so no file there stands in for a module."""
    module, path = types.ModuleType("notebook"), sys.path[:]
    sys.path[:] = filter(None, path)
    exec(compile(source, _described.__code__.co_filename, "exec"), module.__dict__)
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


def _forms(value: Any) -> dict[str, str]:
    """By media type. Images are in base64."""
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
    for kind, method in _FORMS.items():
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


def _described(error: BaseException) -> dict[str, str]:
    import traceback

    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    ours = (_described.__code__.co_filename, _tools_folder())
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    return {"name": type(error).__name__, "message": message, "traceback": "".join(report.format())}


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _fitted(reply: dict[str, Any], room: int) -> bytes:
    line = _encoded(reply)
    if len(line) <= room and len(reply["results"]) <= MOST_RESULTS:
        return line
    results, reply = reply["results"][:MOST_RESULTS], {**reply, "results": [], "truncated": True}
    if len(_encoded(reply)) > room // 2:
        most = room // 50  # Four texts, in which a character takes up to six bytes, fit in half of it.
        reply.update({"value": reply["value"][:most]} if "value" in reply else {})
        error = reply.get("error", {})
        error.update({key: text[-most:] if key == "traceback" else text[:most] for key, text in error.items()})
    room -= len(_encoded(reply))
    for result in results:
        size = len(_encoded(result)) + len(", ")
        if size <= room:
            reply["results"].append(result)
            room -= size
    return _encoded(reply)


class _Pyplot:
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
            spec.loader.exec_module = lambda module: (load(module), self.adapt(module))  # type: ignore[func-returns-value]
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
        _Pyplot(cells).adapt(sys.modules["matplotlib.pyplot"])
    sys.meta_path.insert(0, _Pyplot(cells))
    if os.path.isdir(_tools_folder()):
        sys.path.append(_tools_folder())
        builtins.__dict__.update(tools=__import__("immure_tools").tools)
    if "" not in sys.path:  # Last of all: the workspace may have modules with the same names as those above.
        for name in ("binascii", "linecache", "traceback"):
            __import__(name)
        sys.path.insert(0, "")
    cells.serve()
