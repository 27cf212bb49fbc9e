"""Let a workload read its own sandbox's denials, with `sh "$IMMURE_WHY"`.

The script sends its arguments as one line to an abstract socket, and prints the reply.
"""

import contextlib
import json
import re
import socket
import time

from immure import steps
from immure.gate import Denial
from immure.network import terms
from immure.policy import hosts
from immure.runtime import explanations
from immure.runtime.feature import SandboxFeature
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.rootfs.view import OWN_FOLDER

_ADDRESS, _SCRIPT_PATH = "\0immure-why", f"{OWN_FOLDER}/why"
#: A shell cannot open a Unix socket, so the script uses Perl or Python, whichever the sandbox has.
_SCRIPT = r"""# Lists what the immure sandbox has refused. Its options are --new, and --hook EVENT.
[ "$1" = --hook ] && [ ! -t 0 ] && cat >/dev/null
has() { command -v "$1" >/dev/null 2>&1; }
has perl && LC_ALL=C exec perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0);
connect(S, pack("S", AF_UNIX) . "\0immure-why") or die "$!\n"; syswrite(S, "$ARGV[0]\n"); print <S>' -- "$*"
has python3 && exec python3 -IS -c 'import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect("\0immure-why")
s.sendall(sys.argv[1].encode() + b"\n"); sys.stdout.buffer.write(s.makefile("rb").read())' "$*"
[ -n "$1" ] || { echo "This needs perl or python3." >&2; exit 1; }
"""
_USAGE = 'usage: sh "$IMMURE_WHY" [--new | --hook EVENT]'
#: How long a client may take to ask, and the pause after each, which bounds what a workload can cost.
_TIMEOUT, _PAUSE_SECONDS = 5.0, 0.01
_UNROUTED = Denial("an address", "network.unlisted", "a program tried one that no grant lists", "--allow ADDRESS:PORT")


class Explanations(SandboxFeature):
    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._sandbox = sandbox
        self._bell = steps.Bell()
        self._is_over = False
        #: The denials that `--new` or `--hook` has given out.
        self._told: set[Denial] = set()

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._access = spec.access
        return spec.replace(variables=spec.variables | {"IMMURE_WHY": _SCRIPT_PATH}).with_files({_SCRIPT_PATH: _SCRIPT})

    def attach(self) -> None:
        steps.in_background(self._serve(self._sandbox.init.lend_listener(_ADDRESS)))

    def _serve(self, listener: socket.socket) -> steps.Steps[None]:
        listener.setblocking(False)
        with listener, self._bell.listening() as rung:
            while not self._is_over:
                yield steps.Wait([rung, listener.fileno()])
                with contextlib.suppress(OSError), listener.accept()[0] as client:
                    yield steps.Wait([rung, client.fileno()], until=time.monotonic() + _TIMEOUT)
                    request = client.recv(200, socket.MSG_DONTWAIT).decode(errors="replace").strip()
                    if not self._is_over and (reply := self._answer(request)):
                        client.settimeout(_TIMEOUT)
                        client.sendall(f"{reply}\n".encode(errors="replace"), socket.MSG_NOSIGNAL)
                yield steps.Wait([rung], until=time.monotonic() + _PAUSE_SECONDS)

    def _answer(self, request: str) -> str:
        hook = re.fullmatch(r"--hook (\w+)", request)
        if request not in ("", "--new") and not hook:
            return _USAGE
        denials = self._denials()
        if request:
            denials = [each for each in denials if each not in self._told and each.rule != terms.QUIET]
            self._told.update(denials)
        if not denials:
            return "" if request else explanations.NOTHING_REFUSED
        text = self._sandbox.task.conceal(explanations.report(denials, self._sandbox.task.record.task))
        return (
            json.dumps({"hookSpecificOutput": {"hookEventName": hook[1], "additionalContext": text}}) if hook else text
        )

    def _denials(self) -> list[Denial]:
        sandbox = self._sandbox
        sandbox.sync()
        found = {each.resource: each for each in [_UNROUTED] if sandbox.wall.unrouted()}
        told = (
            explanations.for_workload(each, self._access) for each in sandbox.denials() if not self._is_lifted(each)
        )
        return [*found.values(), *dict.fromkeys(each for each in told if each.resource not in found)]

    def _is_lifted(self, denial: Denial) -> bool:
        """Return whether a denial was for a host that the user has allowed since."""
        if denial.rule not in ("network.unlisted", terms.QUIET):
            return False
        try:
            name, port = hosts.split_port(denial.resource)
        except ValueError:
            return False
        grants = [grant for grant in self._sandbox.task.policy.network if grant not in self._sandbox.policy.network]
        return any(grant.host.covers(name) and port in (None, *grant.ports) for grant in grants)

    def stop(self, *, gently: bool) -> None:
        self._is_over = True
        self._bell.ring()
