"""`immure image build`."""

import argparse
import collections
import contextlib
import os
import sys

from immure.cli.flags import policy_from
from immure.cli.messages import print_json, say
from immure.errors import ImmureError
from immure.policy.sections.image import read_name
from immure.runtime.build.reporting import OUTPUT_PREFIX, BuildFailed
from immure.walls.diagnosis import require_linux

#: The options of `run` that a build has no use for, each with what to do instead.
_REFUSED = {
    "image": "FROM chooses the image",
    "workspace": "COPY brings in the context's files",
    "home": "a step's HOME is a part of the image",
    "publish": "run the image afterwards",
    "sign": "sign commits outside the build",
}
_LIVE_LINES = 6


def main(options: argparse.Namespace) -> int:
    require_linux()
    from immure.runtime.build import building

    for flag, advice in _REFUSED.items():
        if getattr(options, flag):
            raise ImmureError(f"--{flag} is not for a build", fix=f"leave it out: {advice}")
    display = _Display(is_live=sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not options.plain)
    request = building.BuildRequest(
        folder=options.folder,
        file=options.file,
        target=options.target,
        args=_arguments(options.build_arg),
        name=read_name(options.tag),
        no_cache=options.no_cache,
        secrets=options.copy_secrets,
        log=display.show,
    )
    task = building.start_build(policy_from(options, has_workspace=False), logs=False)
    try:
        with contextlib.closing(task), contextlib.closing(display):
            built = building.build_in(task, request)
    except BuildFailed as error:
        # The message has several lines, and is already free of control characters.
        display.show(f"immure: {error.message}")
        if error.fix:
            say("the image was not built", fix=error.fix)
        return 1
    finally:
        for notice in dict.fromkeys(task.notices):
            say(str(notice))
    say(f"built {built.name.familiar}")
    if options.json:
        print_json({"name": str(built.name), "id": built.id, "task": built.task})
    else:
        print(built.id)
    return 0


def _arguments(given: list[str]) -> dict[str, str]:
    """Read `--build-arg`. As in Docker, a name alone takes the caller's variable, if that is set."""
    arguments = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not name:
            raise ImmureError("--build-arg needs a name", fix="write it like VERSION=1.2")
        if equals or name in os.environ:
            arguments[name] = value if equals else os.environ[name]
    return arguments


class _Display:
    """Prints progress on standard error. If it `is_live`, a step's last lines of output are shown until it ends."""

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._lines = collections.deque[str](maxlen=_LIVE_LINES)

    def show(self, line: str) -> None:
        erase = self._erase()
        if self._is_live and line.startswith(OUTPUT_PREFIX):
            self._lines.append(line)
            # Wrapping is off meanwhile, so that each line takes one row.
            rows = "".join(f"{each}\n" for each in self._lines)
            self._write(f"{erase}\x1b[?7l\x1b[2m{rows}\x1b[22m\x1b[?7h")
        else:
            self._lines.clear()
            self._write(f"{erase}{line}\n")

    def close(self) -> None:
        self._write(self._erase())
        self._lines.clear()

    def _erase(self) -> str:
        return f"\r\x1b[{len(self._lines)}A\x1b[J" if self._lines else ""

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # Standard error is closed, which must not end the build.
            sys.stderr.write(text)
            sys.stderr.flush()
