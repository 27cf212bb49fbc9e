"""The usual `%` magics and `!` shell lines, without IPython. Any other magic goes to IPython, if it is there."""

from __future__ import annotations

import contextlib
import getopt
import importlib.util
import itertools
import os
import re
import runpy
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from immure.guest.cells import Cells

_SUBSTITUTION = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$([A-Za-z_][\w.]*)")
_PIP = re.compile(r"\s*(?:pip3?|python3? -m pip)\s+(?=install|uninstall|list|show|freeze)")
_TIMEIT_OPTIONS = re.compile(r"(?:-[oq]*(?:[nr]\s*\d+|[oq])(?:\s+|$))*")
_COMMANDS = ("%ls", "%cat", "%cp", "%mv", "%rm", "%mkdir", "%rmdir")
_PROGRAMS = {"%%bash": "bash", "%%sh": "sh", "%%python": sys.executable, "%%python3": sys.executable, "%%script": ""}
_MARKUP = {
    "%%html": "text/html",
    "%%markdown": "text/markdown",
    "%%latex": "text/latex",
    "%%svg": "image/svg+xml",
    "%%javascript": "application/javascript",
}
#: These set up a notebook's front end or IPython's own loop, and cells have neither.
_SETTINGS = re.compile(r"%(?:matplotlib|config|precision|pprint|xmode|colors|pdb|automagic|autocall|gui|logstart)")
#: These work on IPython's history, or wait for a person.
_INTERACTIVE = re.compile(r"%(?:history|hist|load|loadpy|recall|rep|rerun|save|macro|notebook|edit|tb|%?debug)")
_cell_numbers = itertools.count(1)


class UsageError(Exception):
    """A magic is unknown, or its arguments are wrong."""


class _Unsupported(Exception):
    """Only IPython has this magic, or this option of it."""


class Lines(list):  # type: ignore[type-arg]
    """The lines that a command printed. As in IPython, `s` joins them with spaces and `n` with newlines."""

    s = property(" ".join)
    n = property("\n".join)


class Captured(types.SimpleNamespace):
    """What `%%capture` kept: `stdout`, `stderr` and `outputs`."""

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)

    __call__ = show


def run(cells: Cells, line: str, body: str, scope: dict[str, Any]) -> object:
    """Run a magic or a shell line. `scope` has the local variables of the code that it stands in."""
    word, rest = [*line.split(None, 1), ""][:2]
    cells.flush()
    try:
        return _Magic(cells, body, scope).run(line, word, rest)
    except (_Unsupported, getopt.GetoptError):
        if importlib.util.find_spec("IPython") is None:
            raise UsageError(f"`{line}` needs IPython, which is not installed: run `%pip install ipython`") from None
    return cells.module("ipython").run_magic(cells, word, rest, body, scope)


class _Magic:
    """One use of a magic. The method `line_x` is `%x`, and `cell_x` is `%%x`."""

    def __init__(self, cells: Cells, body: str, scope: dict[str, Any]) -> None:
        self._cells, self._body, self._scope, self._names = cells, body, scope, cells.main.__dict__

    def run(self, line: str, word: str, rest: str) -> object:
        if line.startswith("!!"):
            return self.line_sx(self._expanded(line[2:]))
        if line.startswith("!"):
            self._system(self._expanded(line[1:]))
            return None
        if word.lstrip("%") not in ("time", "timeit"):  # Their arguments are Python.
            rest = self._expanded(rest)
        if word in _COMMANDS:
            self._system(f"{word[1:]} {rest}")
        elif word in _PROGRAMS:
            self._script(_PROGRAMS[word], rest)
        elif word in _MARKUP:
            self._cells.display({_MARKUP[word]: self._body}, raw=True)
        elif _INTERACTIVE.fullmatch(word):
            raise UsageError(f"{word} needs an interactive IPython session, and cells have none")
        elif _SETTINGS.fullmatch(word):
            if (word, rest.lower()) not in (("%matplotlib", "inline"), ("%matplotlib", "agg")):
                print(f"immure: `{line}` has no effect here", file=sys.stderr)
        else:
            method = getattr(self, word.replace("%%", "cell_").replace("%", "line_"), None)
            if method is None:
                raise _Unsupported
            return method(rest)
        return None

    def _expanded(self, line: str) -> str:
        """Expand `{x}` and `$x` as IPython does. If any of them fails, the line stays as it is."""

        def value(match: re.Match[str]) -> str:
            is_quoted = match[2] and line.count("'", 0, match.start()) % 2
            if is_quoted:
                return match[0]
            return str(eval(match[1] or match[2], {**self._names, **self._scope})) if match.lastindex else match[0][0]

        try:
            return _SUBSTITUTION.sub(value, line)
        except Exception:
            return line

    def _system(self, command: str) -> None:
        packages = self._cells.module("packages")
        pip = _PIP.match(command)
        if pip is None:
            self._names["_exit_code"] = packages.shell(command).wait()
        else:
            try:
                self.line_pip(command[pip.end() :])
                self._names["_exit_code"] = 0
            except packages.PipError as error:  # A shell line that fails does not end its cell.
                self._names["_exit_code"] = 1
                print(f"immure: {error}", file=sys.stderr)
        self._cells.find_packages()

    def _script(self, program: str, rest: str) -> None:
        if rest.startswith("-") or not (program or rest):
            raise _Unsupported
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:
            script.write(self._body)
            script.flush()
            command = f"{shlex.quote(program)} {script.name} {rest}" if program else f"{rest} {script.name}"
            status = self._cells.module("packages").shell(command).wait()
        self._cells.find_packages()
        if status:
            raise subprocess.CalledProcessError(status, program or rest)

    def line_sx(self, command: str) -> Lines:
        process = self._cells.module("packages").shell(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return Lines(process.communicate()[0].decode(errors="replace").splitlines())

    def line_pip(self, rest: str) -> None:
        self._cells.module("packages").pip(self._cells, rest)

    def line_pwd(self, rest: str) -> str:
        return os.getcwd()

    def line_cd(self, rest: str) -> None:
        folder = re.sub(r"^-q\s+", "", rest).strip("'\"").replace("\\ ", " ") or "~"
        before = os.getcwd()
        os.chdir(os.environ.get("OLDPWD", ".") if folder == "-" else os.path.expanduser(folder))
        os.environ["OLDPWD"] = before
        if not rest.startswith("-q"):
            print(os.getcwd())

    def line_env(self, rest: str) -> object:
        name, *value = re.split(r"\s*=\s*|\s+", rest, maxsplit=1)
        if value:
            os.environ[name] = value[0]
            return None
        return os.environ[name] if name else dict(os.environ)

    line_set_env = line_env

    def cell_writefile(self, rest: str) -> None:
        options, paths = getopt.gnu_getopt(shlex.split(rest), "a", ["append"])
        if len(paths) != 1:
            raise UsageError("%%writefile takes one file name")
        path = os.path.expanduser(paths[0])
        verb = ("Appending to" if options else "Overwriting") if os.path.exists(path) else "Writing"
        with open(path, "a" if options else "w", encoding="utf-8") as file:
            file.write(self._body)
        print(verb, paths[0])

    def line_who_ls(self, rest: str) -> list[str]:
        kinds = rest.split()
        public = {name: value for name, value in self._names.items() if not name.startswith("_")}
        return sorted(name for name, value in public.items() if not kinds or type(value).__name__ in kinds)

    def line_who(self, rest: str) -> None:
        print("\t".join(self.line_who_ls(rest)) or "No variables.")

    def line_whos(self, rest: str) -> None:
        for name in self.line_who_ls(rest):
            value = self._names[name]
            print(f"{name:15} {type(value).__name__:15} {' '.join(repr(value)[:200].split())[:60]}")

    def line_reset(self, rest: str) -> None:
        if getopt.getopt(rest.split(), "fs")[1]:
            raise _Unsupported
        for name in [name for name in self._names if not (name.startswith("__") and name.endswith("__"))]:
            del self._names[name]

    def line_run(self, rest: str) -> None:
        given, argv = getopt.getopt(shlex.split(rest), "im")
        options = dict(given)
        if not argv:
            raise UsageError("%run takes a file name, or -m and a module")
        if argv[0].endswith((".ipynb", ".ipy")):
            raise _Unsupported
        path = os.path.expanduser(argv[0])
        if not os.path.exists(path) and os.path.exists(f"{path}.py"):
            path += ".py"
        before = sys.argv, sys.path[:]
        sys.argv = argv
        sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
        module = self._cells.main if "-i" in options else types.ModuleType("__main__")
        try:
            if "-m" in options:
                module.__dict__.update(runpy.run_module(argv[0], module.__dict__, "__main__", alter_sys=True))
            else:
                sys.modules["__main__"], module.__file__ = module, path
                with open(path, "rb") as file:
                    exec(compile(file.read(), path, "exec", dont_inherit=True), module.__dict__)
        except SystemExit as ending:
            if ending.code:
                raise
        finally:
            sys.modules["__main__"] = self._cells.main
            sys.argv, sys.path[:] = before
            self._names.update({name: value for name, value in vars(module).items() if not name.startswith("__")})

    def line_time(self, rest: str) -> object:
        if self._body and rest:
            raise UsageError("%%time takes no statement on its own line")
        began, used = time.perf_counter(), time.process_time()
        value = self._cells.evaluate(self._body or rest, f"<cell timed {next(_cell_numbers)}>", self._scope)
        print(f"CPU times: total: {_duration(time.process_time() - used)}")
        print(f"Wall time: {_duration(time.perf_counter() - began)}")
        return value

    cell_time = line_time

    def line_timeit(self, rest: str) -> object:
        flags = _TIMEIT_OPTIONS.match(rest)[0]  # type: ignore[index]
        options = dict(getopt.getopt(flags.split(), "n:r:oq")[0])
        first = rest[len(flags) :]
        statement, setup = map(
            self._cells.module("notebook").as_python, (self._body, first) if self._body else (first, "")
        )
        timer = timeit.Timer(statement or "pass", setup or "pass", globals={**self._names, **self._scope})
        loops = int(options.get("-n", 0)) or timer.autorange()[0]
        timings = [total / loops for total in timer.repeat(int(options.get("-r", 7)), loops)]
        mean, spread = statistics.mean(timings), statistics.pstdev(timings)
        if "-q" not in options:
            counts = f"mean ± std. dev. of {len(timings)} runs, {loops:,} loops each"
            print(f"{_duration(mean)} ± {_duration(spread)} per loop ({counts})")
        found = {"average": mean, "stdev": spread, "best": min(timings), "worst": max(timings), "timings": timings}
        return types.SimpleNamespace(loops=loops, repeat=len(timings), **found) if "-o" in options else None

    cell_timeit = line_timeit

    def cell_capture(self, rest: str) -> None:
        given, names = getopt.gnu_getopt(rest.split(), "", ["no-stdout", "no-stderr", "no-display"])
        options = dict(given)
        captured = Captured(stdout="", stderr="", outputs=[])
        with contextlib.ExitStack() as stack:
            if names:
                stack.callback(self._names.__setitem__, names[0], captured)
            for descriptor, stream in enumerate(("stdout", "stderr"), 1):
                if f"--no-{stream}" not in options:
                    stack.enter_context(self._redirected(descriptor, captured, stream))
            if "--no-display" not in options:
                stack.callback(setattr, self._cells, "publish", self._cells.publish)
                self._cells.publish = captured.outputs.append  # type: ignore[method-assign]
            value = self._cells.evaluate(self._body, f"<cell captured {next(_cell_numbers)}>")
            if value is not None:
                self._cells.display(value)
            self._cells.show_figures()

    @contextlib.contextmanager
    def _redirected(self, descriptor: int, captured: Captured, stream: str) -> Iterator[None]:
        """Capture a stream at its descriptor, so that the output of child processes is included."""
        with tempfile.TemporaryFile() as file, open(os.dup(descriptor), "wb") as original:
            os.dup2(file.fileno(), descriptor)
            try:
                yield
            finally:
                self._cells.flush()
                os.dup2(original.fileno(), descriptor)
                file.seek(0)
                setattr(captured, stream, file.read().decode(errors="replace"))

    def line_load_ext(self, rest: str) -> None:
        if rest != "autoreload":
            raise _Unsupported

    line_reload_ext = line_load_ext

    def line_autoreload(self, rest: str) -> None:
        if rest not in ("", "now", "0", "off", "2", "all", "3", "complete"):
            raise UsageError("%autoreload takes 2 to reload changed modules before each cell, or 0 to stop")
        reloader = self._cells.module("autoreload")
        reloader.reload_changed()
        if rest not in ("", "now"):
            self._cells.reloader = None if rest in ("0", "off") else reloader


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("μs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e9:.4g} ns"
