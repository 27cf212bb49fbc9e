"""The command line: parse, call, print."""

import atexit
import gc
import io
import os
import sys

REFUSED = 125


def entry() -> int:
    """For a process that does nothing else. Imports make no garbage, and looking for some costs a tenth of a start."""
    gc.set_threshold(100_000)
    status: list[int] = []
    if sys.argv[1:2] == ["run"]:
        atexit.register(_leave, status)  # First, so that it runs last.
    status.append(main())
    gc.freeze()
    return status[0]


def _leave(status: list[int]) -> None:
    """Everything is closed by now, and taking the interpreter apart would cost a twentieth of a short run."""
    if status:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status[0])


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    _fill_standard_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments[:1] == ["run"] and sys.platform == "linux":
        _start_launcher()

    from immure.cli import parser
    from immure.cli.speech import say
    from immure.errors import ImmureError

    options = parser.parse(arguments)
    module, _, function = options.handler.partition(":")
    try:
        status: int = getattr(__import__(f"immure.cli.{module}", fromlist=[function]), function)(options)
        sys.stdout.flush()
    except ImmureError as error:
        say(error.message, fix=error.fix)
        return REFUSED if options.verb in ("run", "demo") else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except Exception:
        # Never a status that could pass for the command's own.
        sys.excepthook(*sys.exc_info())
        say("that was a fault in immure itself; please report it")
        return REFUSED
    return status


def _fill_standard_streams() -> None:
    """If one is closed, the next file that is opened would take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        if descriptor:
            setattr(sys, ("stdout", "stderr")[descriptor - 1], open(descriptor, "w", closefd=False))  # noqa: SIM115
    os.close(descriptor)


def _start_launcher() -> None:
    """It boots on another core while this process imports the rest."""
    from immure.errors import HostUnsupported
    from immure.walls import launcher

    try:
        launcher.current()
    except HostUnsupported:  # The start of the sandbox tries again, and reports it.
        return
