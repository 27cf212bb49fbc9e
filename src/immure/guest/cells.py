"""The interpreter behind `run_code`: it runs Python cells one after another, and keeps their state.

Requests and replies travel on descriptor 3, as one JSON object per line. An empty line marks an interruption.
The first line has the source of the `MODULES`, each of which is compiled only once a cell needs it.
"""

from __future__ import annotations

import _thread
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
MODULES = ("autoreload", "charts", "forms", "ipython", "libraries", "magics", "notebook", "packages")
#: The modules that libraries.py changes, once they are imported.
ADAPTED = (
    "matplotlib.pyplot",
    "matplotlib.figure",
    "PIL.Image",
    "IPython.core.display_functions",
    "IPython.core.display",
)
#: The supervisor's answer to a result that was sent while its cell runs.
RECEIPT = b"\x06"

_TOP_LEVEL_AWAIT = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
_COROUTINE = 0x80


class Cells:
    def __init__(self, channel: int) -> None:
        self._channel, self._unread = channel, b""
        self._pid = os.getpid()
        self._thread = _thread.get_ident()
        self._is_running = self._missed_interruption = False
        self._sources = b""
        self._modules: dict[str, types.ModuleType] = {}
        self._results: list[dict[str, str]] = []
        #: How many bytes of results may still be sent ahead of the cell's reply.
        self._room_ahead = 0
        self._loop: Any = None
        self._streams = sys.stdout, sys.stderr
        self.is_notebook = False
        self.result_count = 0
        #: autoreload.py, while `%autoreload` is on.
        self.reloader: Any = None
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.main.__dict__.update(__builtins__=builtins)
        builtins.__dict__.update(display=self.display, __magic__=self._magic)

    def serve(self) -> None:
        self._send(b"{}")
        self._sources = self._read_line()
        hook = _ImportHook(self)
        while True:
            line = self._read_line()
            if line:
                request = json.loads(line)
                self.is_notebook = request["is_notebook"]
                hook.install()
                self._room_ahead = request["room_ahead"]
                with _temporary_environment(request["env"]):
                    reply = self._run(request["code"], f"<cell {request['number']}>")
                    room = request["room"] - (request["room_ahead"] - self._room_ahead)
                    sent = self.result_count - len(reply["results"])
                    self._send(_encode_within(reply, room, MAX_RESULTS - sent))

    def _read_until(self, mark: bytes) -> None:
        while mark not in self._unread:
            self._unread += os.read(self._channel, 1 << 20) or sys.exit()

    def _read_line(self) -> bytes:
        self._read_until(b"\n")
        line, _, self._unread = self._unread.partition(b"\n")
        return line.lstrip(RECEIPT)

    def module(self, name: str) -> Any:
        """Load one of the `MODULES`, with the workspace off the path so that no file there stands in for an import."""
        if name not in self._modules:
            module, path = types.ModuleType(name), sys.path[:]
            sys.path[:] = filter(None, path)
            try:
                source = json.loads(self._sources)[name]
                exec(compile(source, _describe_error.__code__.co_filename, "exec"), module.__dict__)
            finally:
                sys.path[:] = path
            self._modules[name] = module
        return self._modules[name]

    def _magic(self, line: str, body: str = "") -> object:
        return self.module("magics").run(self, line, body, sys._getframe(1).f_locals)

    def overlay(self) -> str:
        """Return the virtual environment that `%pip` makes for a Python that can write to no site-packages."""
        return os.path.expanduser(f"~/.local/share/immure/python{sys.version_info[0]}.{sys.version_info[1]}")

    def find_packages(self) -> None:
        """Put the folders that pip has made since the interpreter started on the path, and their programs on PATH."""
        import site

        version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
        for base in (site.getuserbase(), self.overlay()) if site.ENABLE_USER_SITE else (self.overlay(),):
            folder = f"{base}/lib/{version}/site-packages"
            if not os.path.isdir(folder):
                continue
            if folder not in sys.path:
                installed = (place for place, path in enumerate(sys.path) if path.endswith("-packages"))
                sys.path.insert(next(installed, len(sys.path)), folder)
                site.addsitedir(folder)
            getattr(sys.path_importer_cache.get(folder), "invalidate_caches", lambda: None)()
            if f"{base}/bin" not in os.get_exec_path():
                os.environ["PATH"] = os.pathsep.join([f"{base}/bin", *os.get_exec_path()])

    def _send(self, line: bytes) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[os.write(self._channel, rest) :]

    def _interrupt(self, *_: object) -> None:
        """Handle SIGINT. One meant for an earlier cell can arrive late, so it counts only if an empty line came too."""
        if os.getpid() != self._pid or (self._is_running and (self._unread or _is_readable(self._channel))):
            raise KeyboardInterrupt
        self._missed_interruption = True

    def _run(self, code: str, name: str) -> dict[str, Any]:
        reply: dict[str, Any] = {"results": []}
        self._results, self.result_count = reply["results"], 0
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            try:
                self._is_running = True
                self.find_packages()
                if self.reloader:
                    self.reloader.reload_changed()
                value = self.evaluate(code, name)
                if value is not None:
                    builtins.__dict__["_"] = value
                    forms = self._render(value)
                    reply["value"] = forms["text/plain"]
                    if len(forms) > 1 or _is_figure(value):
                        self._keep(forms)
            finally:
                self._is_running = False
        except BaseException as error:
            self._is_running = False  # The interruption may have landed in the `finally`.
            reply["error"] = _describe_error(error)
        if os.getpid() != self._pid:  # The cell has forked.
            self.flush()
            os._exit(int("error" in reply))
        try:
            self.show_figures()
            if self.reloader:
                self.reloader.note_versions()
        except Exception as error:
            reply.setdefault("error", _describe_error(error))
        self.flush()
        return reply

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, *self._streams):
            with contextlib.suppress(Exception):
                stream.flush()

    def _parse(self, code: str, name: str) -> Any:
        import linecache

        flags = ast.PyCF_ONLY_AST | _TOP_LEVEL_AWAIT
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        with contextlib.suppress(SyntaxError):
            return compile(code, name, "exec", flags, dont_inherit=True)
        return self.module("notebook").parse(code, name, flags)

    def evaluate(self, code: str, name: str, scope: dict[str, Any] | None = None) -> object:
        """Run code among the cells' variables, and return its last value. `scope` has its local variables, if any."""
        tree = self._parse(code, name)
        if "IPython" in code:
            self.module("libraries").stand_in_for_ipython(self, tree)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [(tree, "exec")]
        if last:
            parts.append((ast.Expression(last.value), "eval"))
        value = None
        for compiled in [compile(part, name, mode, _TOP_LEVEL_AWAIT, dont_inherit=True) for part, mode in parts]:
            value = eval(compiled, self.main.__dict__, scope)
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

    def display(self, *values: Any, raw: bool = False, **_: object) -> None:
        """Add these to the cell's results. With `raw`, each is a dict from media type to content."""
        for value in values:
            self.publish(self.module("forms").as_texts(value) if raw else self._render(value))

    def publish(self, forms: dict[str, str]) -> None:
        """Send a result at once, if it can be. Otherwise it, and all after it, wait for the cell's reply."""
        is_free = self._is_running and os.getpid() == self._pid and _thread.get_ident() == self._thread
        if is_free and self._room_ahead and not self._results and self.result_count < MAX_RESULTS:
            line = _encoded({"results": [forms], "is_partial": True})
            if len(line) < self._room_ahead:
                return self._send_ahead(line)
        return self._keep(forms)

    def _keep(self, forms: dict[str, str]) -> None:
        self._results.append(forms)
        self.result_count += 1

    def _send_ahead(self, line: bytes) -> None:
        """Wait for the receipt, so that later output cannot overtake the result. No interruption may cut the line."""
        self.flush()
        self._missed_interruption = self._is_running = False
        self._room_ahead -= len(line) + 1
        self.result_count += 1
        self._send(line)
        self._read_until(RECEIPT)
        self._unread = self._unread.replace(RECEIPT, b"")
        self._is_running = True
        if self._missed_interruption:
            self._interrupt()

    def _render(self, value: Any) -> dict[str, str]:
        is_figure = _is_figure(value)
        is_data = self.is_notebook and (isinstance(value, (dict, list)) or hasattr(type(value), "to_json"))
        if not (is_figure or is_data or any(name.startswith("_repr_") for name in type.__dir__(type(value)))):
            return {"text/plain": repr(value)}
        found = self.module("forms").mime_bundle(value, is_figure)
        if is_figure:
            with contextlib.suppress(Exception):  # A figure that cannot be read still has its image.
                found["application/x-chart+json"] = self.module("charts").chart_of(value)
        elif is_data:
            found = {**self.module("libraries").data_forms(value), **found}
        texts: dict[str, str] = self.module("forms").as_texts(found)
        return texts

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


def _tools_folder() -> str:
    return os.environ.get("IMMURE_TOOLS") or TOOLS_FOLDER


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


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


def _encode_within(reply: dict[str, Any], limit: int, most_results: int) -> bytes:
    """Encode a reply in at most `limit` bytes, by shortening its texts and leaving out results."""
    line = _encoded(reply)
    if len(line) <= limit and len(reply["results"]) <= most_results:
        return line
    results, reply = reply["results"][:most_results], {**reply, "results": [], "truncated": True}
    if len(_encoded(reply)) > limit // 2:
        most = limit // 52  # Four texts, at up to six bytes a character, then fit in half of `limit`.
        if "value" in reply:
            reply["value"] = _abridged(reply["value"], most)
        error = reply.get("error", {})
        error.update({key: _abridged(text, most) for key, text in error.items()})
    limit -= len(_encoded(reply))
    for result in results:
        if len(_encoded(result)) + len(", ") > limit:  # A table or a figure may fit without its data.
            result = {kind: form for kind, form in result.items() if not kind.endswith("json")}
        size = len(_encoded(result)) + len(", ")
        if size <= limit:
            reply["results"].append(result)
            limit -= size
    return _encoded(reply)


class _ImportHook:
    """Has each of the `ADAPTED` modules changed as soon as it is imported."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._is_installed = False

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            sys.meta_path.insert(0, self)
            for name in ADAPTED:
                if name in sys.modules:
                    self.adapt(sys.modules[name])

    def adapt(self, module: Any) -> None:
        self._cells.module("libraries").adapt(self._cells, module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ADAPTED:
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
    if os.path.isdir(_tools_folder()):
        sys.path.append(_tools_folder())
        builtins.__dict__.update(tools=__import__("immure_tools").tools)
    if "" not in sys.path:  # Last of all: the workspace may have modules with the same names as those above.
        for name in ("binascii", "linecache", "traceback"):
            __import__(name)
        sys.path.insert(0, "")
    cells.serve()
