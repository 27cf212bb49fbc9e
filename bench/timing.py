"""Time several contenders in turn, so that the machine's drift falls on all of them alike."""

import contextlib
import math
import multiprocessing
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

Action = Callable[[], object]

_WARM_UPS = 3


class Unavailable(Exception):
    """A peer cannot be measured on this machine. The message says why."""


@dataclass(eq=False)
class Contender:
    name: str
    #: Does the set-up that is not timed, and returns the action that is.
    prepare: Callable[[], Action]
    #: A peer that does not run here is reported. A failure of immure's ends the run.
    is_peer: bool = False
    seconds: list[float] = field(default_factory=list)
    absent_because: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def p90(self) -> float:
        return sorted(self.seconds)[math.ceil(len(self.seconds) * 0.9) - 1]


def interleave(contenders: Sequence[Contender], rounds: float, *, pause: float = 0) -> None:
    """Each round runs every contender once, in a new order: the kernel tears one down while the next is running."""
    entrants = [(contender, action) for contender in contenders if (action := _warmed_up(contender))]
    order = random.Random(0)
    for _ in range(math.ceil(rounds)):
        order.shuffle(entrants)
        for contender, action in entrants:
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            action()
            contender.seconds.append(time.perf_counter() - start)


def _warmed_up(contender: Contender) -> Action | None:
    try:
        action = contender.prepare()
        for _ in range(_WARM_UPS):
            action()
    except Exception as error:
        if not contender.is_peer:
            raise
        contender.absent_because = str(error) if isinstance(error, Unavailable) else f"it failed here: {error}"
        return None
    return action


def in_own_process(prepare: Callable[[], Action]) -> Action:
    """For a library that forks its caller: the page faults that follow a fork would be charged to the next in turn."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        context.Process(target=_serve, args=(prepare, theirs), daemon=True).start()

    def ask() -> None:
        ours.send_bytes(b"")
        if error := ours.recv():
            raise error

    return ask


def _serve(prepare: Callable[[], Action], channel: Connection) -> None:
    action = None
    with contextlib.suppress(EOFError):
        while True:
            channel.recv_bytes()
            try:
                action = action or prepare()
                action()
            except Exception as error:
                channel.send(error if isinstance(error, Unavailable) else RuntimeError(str(error)))
            else:
                channel.send(None)


def run(command: Sequence[str], **options: Any) -> None:
    """Run a program with its output captured, as `Sandbox.run` does.

    There is no time-out, because with one `subprocess` waits by sleeping, which would be charged to the program.
    """
    done = subprocess.run(command, input=b"", capture_output=True, check=False, **options)
    require_success(done.returncode, done.stderr)


def require_success(status: int, errors: bytes) -> None:
    if status != 0:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"status {status}: {last_line}")
