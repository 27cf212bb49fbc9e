"""Run a built template's start command, and wait until its ready command succeeds."""

import re
import time
from collections.abc import Mapping

import msgspec

from immure import text
from immure.errors import ImmureError
from immure.runtime import running
from immure.runtime.launch import Launch
from immure.runtime.results import Result
from immure.runtime.sandbox import SandboxRuntime
from immure.steps import Steps, Wait

#: The seconds in which the ready command must succeed.
READY_WITHIN = 300
_PAUSE = 0.2
#: Runs its argument in a login shell, as E2B does, and with `sh` where there is no bash.
_IN_A_SHELL = 'command -v bash >/dev/null && exec bash -l -c "$0"; exec /bin/sh -c "$0"'
#: A start command that serves nothing: one that only keeps a container alive, or an interpreter with no input.
_IDLE = re.compile(r"(/usr)?(/bin/)?(tail -[fF] /dev/null|sleep (infinity|inf|\d+d?)|bash|sh|python3?|node)")
#: Goes before a ready command. The SDKs' `wait_for_port` asks `ss`, which E2B installs and few images have.
_PROVIDE_SS = """command -v ss >/dev/null || ss() {
    wanted=; for word; do case $word in :*) wanted=${word#:} ;; esac; done
    cat /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6 2>/dev/null | while read -r _ own _ state _; do
        case $state in 0A | 07) port=$((0x${own##*:})) ;; *) continue ;; esac
        [ "${wanted:-$port}" != "$port" ] || echo "LISTEN 0 0 *:$port *:*"
    done
}
"""
#: What a shell says when it lacks a program that the SDKs' other waits need.
_MISSING = re.compile(rb": (curl|pgrep): (?:command )?not found")


class StartUp(msgspec.Struct, frozen=True):
    start: str | None = None
    ready: str | None = None

    @property
    def only_waits(self) -> bool:
        """Whether this is a timed wait for nothing. The SDKs give every Dockerfile's CMD a wait of 20 s."""
        return bool(_IDLE.fullmatch(self.start or "") and re.fullmatch(r"sleep [\d.]+", self.ready or ""))


def in_a_shell(command: str) -> tuple[str, ...]:
    return "/bin/sh", "-c", _IN_A_SHELL, command


def run(sandbox: SandboxRuntime, commands: StartUp, env: Mapping[str, str]) -> Steps[None]:
    """Return once the sandbox is ready. The start command goes on in the background."""
    deadline, started = time.monotonic() + READY_WITHIN, None
    if commands.start:
        launch = msgspec.structs.replace(Launch.of(in_a_shell(commands.start), env, None, None), has_no_input=True)
        started = yield from running.Spawned.start(sandbox, launch, None)
    while commands.ready:
        argv = in_a_shell(_PROVIDE_SS + commands.ready)
        launch = Launch.of(argv, env, None, max(deadline - time.monotonic(), _PAUSE))
        checked = yield from running.run(sandbox, launch, memoryview(b""))
        if started and (ended := started.poll()) and ended.exit_code:
            raise _failure(f"the start command ended with status {ended.exit_code}", ended)
        if not checked.exit_code:
            return
        if missing := _MISSING.search(checked.stderr):
            raise ImmureError(f"the ready command needs `{missing[1].decode()}`; install it in an earlier step")
        if time.monotonic() >= deadline:
            raise _failure(f"the ready command did not succeed within {READY_WITHIN} s", checked)
        yield Wait(until=time.monotonic() + _PAUSE)


def _failure(problem: str, result: Result) -> ImmureError:
    output = (result.stdout[-500:] + result.stderr[-1000:]).decode(errors="replace").strip()
    return ImmureError(f"{problem}: {text.escape_controls(output)}" if output else problem)
