"""Serve git's calls of ssh: ask the gate, run the caller's ssh outside the wall, and relay its streams."""

import contextlib
import os
import re
import select
import shlex
import subprocess
import threading
import time
from typing import IO, cast

import msgspec

from immure.errors import Denied
from immure.gate import Allow, Denial
from immure.guest import git_client
from immure.network import terms
from immure.network.bodies import git_push, packs
from immure.network.decisions import NetworkGate
from immure.network.git import host as on_host
from immure.network.git import ssh_requests
from immure.network.git.client import Client, SshCall
from immure.network.git.ssh_command import SshCommand
from immure.network.git.ssh_requests import Service, Use
from immure.policy import hosts
from immure.policy.sections.ssh import USUAL_PORT

#: What ssh says when it cannot log in, with the rule, the reason and the fix to give for it.
FAILURES = (
    (
        rb"REMOTE HOST IDENTIFICATION HAS CHANGED|REVOKED HOST KEY",
        "ssh.host_key",
        "its host key is not the one in your known_hosts",
        "ask its administrator why; `{ssh}` outside the sandbox shows the new key, and how to replace the old",
    ),
    (
        rb"Host key verification failed",
        "ssh.host_key",
        "its host key, or a jump host's, is not in your known_hosts",
        "run `{ssh}` once outside the sandbox, and check the fingerprint",
    ),
    (
        rb"Permission denied \(|Too many authentication failures",
        "ssh.login",
        "it accepted none of the keys that need no typed passphrase",
        "run `ssh-add` outside the sandbox, and try `{ssh}` there",
    ),
)

_USER = re.compile(r"(?:\w[\w.@+-]{0,99})?", re.ASCII)
_BLOCK, _KEPT_ERRORS, _POLL_MILLISECONDS = 1 << 16, 8192, 100


class SshSessions:
    def __init__(self, gate: NetworkGate, host: on_host.Host, command: SshCommand) -> None:
        self._gate, self._host, self._command = gate, host, command

    def serve(self, client: Client, call: SshCall) -> None:
        """Raises `Denied`, which has been recorded."""
        gate = self._gate
        try:
            name = hosts.normalise(call.host)
            if not _USER.fullmatch(call.user) or not (call.port is None or 0 < call.port < 65536):
                raise ValueError("its user or its port is not one")
            if self._is_direct(name, call.port):
                client.send(git_client.DIRECT)
                return
            if call.command.startswith("git-lfs-authenticate "):
                fix = f"set `lfs.url` to the repository's HTTPS address, and lend a token: --secret NAME={name}"
                raise gate.refusal("ssh.fetch", name, "ssh.lfs", "git-lfs-authenticate would put a token inside", fix)
            service = Service.read(call.command)
        except ValueError as error:
            raise gate.refusal("ssh.fetch", call.host, "ssh.malformed", str(error)) from None
        # ssh looks names up and runs `Match exec` as it reads its configuration, so it sees none but a granted one.
        for layer in reversed(gate.scope.layers):
            if all(grant.name != name for grant in layer.policy.ssh):
                denial = ssh_requests.unlisted(layer, name, call.port)
                raise gate.refusal("ssh.fetch", denial.resource, denial.rule, denial.reason, denial.fix)
        alias = next(grant.host for grant in gate.scope.policies[-1].ssh if grant.name == name)
        try:
            usual_port = self._command.port_of(alias)
        except ChildProcessError as error:
            raise gate.refusal("ssh.fetch", name, "ssh.failed", str(error), "mend your SSH configuration") from None
        use = Use(gate.scope, name, call.port or usual_port, usual_port, service)
        session = _Session(gate, client, use, call.user)
        session.admit()
        protocol = {"GIT_PROTOCOL": call.protocol} if re.fullmatch(r"version=[012]", call.protocol) else {}
        with self._command.session(alias, use.port, call.user, service.command) as argv:
            session.run(self._host.running(argv, protocol))

    def _is_direct(self, name: str, port: int | None) -> bool:
        """Return whether the task may connect to a host by itself, and is lent no keys there."""
        scope = self._gate.scope
        is_lent = any(grant.name == name for grant in scope.policy.ssh)
        return not is_lent and not isinstance(terms.for_destination(scope, name, port or USUAL_PORT), Denial)


class _Session:
    """One run of ssh."""

    def __init__(self, gate: NetworkGate, client: Client, use: Use, user: str) -> None:
        self._gate, self._client, self._use, self._user = gate, client, use, user
        self._refusal: Denied | None = None
        self._is_over = self._has_answered = False
        self._errors = b""

    def admit(self) -> None:
        """Ask the gate for the connection. A push begins by reading the server's refs, so that part is a fetch."""
        gate, use = self._gate, self._use
        self._require(is_changing=use.service.changes and use.service.program != ssh_requests.RECEIVE_PACK)
        if use.gives:
            gate.label(use.gives, hosts.with_port(use.name, use.port))

    def _require(self, *, is_changing: bool, push: git_push.Push | None = None) -> None:
        gate, use = self._gate, self._use
        updates, actions = push or ([], [])
        shown = {"service": use.service.program, "user": self._user}
        details = {**shown, "updates": [str(each) for each in updates]} if updates else shown

        def facts() -> list[dict[str, object]]:
            where = {"host": use.name, "port": use.port, "user": self._user}
            changes = [{"ref": each.name, "deletes": each.deletes} for each in updates] or [
                {"ref": "", "deletes": False}
            ]
            names = {use.service.repository, use.service.repository.lower()}  # Most servers ignore case.
            return [
                {**where, "repository": name, **each} for name in names for each in (changes if is_changing else [{}])
            ]

        def watch(commit: bool) -> None:
            if commit and not updates:
                revision = gate.scope.revision
                gate.watch(
                    self._client.connection,
                    use.resource,
                    use.gives,
                    lambda: gate.scope.revision == revision or isinstance(use.verdict(is_changing=True), Allow),
                    lambda: bool(use.leaks()),
                )

        request = gate.request("ssh.push" if is_changing else "ssh.fetch", use.resource, use.name, facts, **details)
        request = msgspec.structs.replace(request, arguments=details, is_exact=not is_changing)
        gate.require(request, lambda: use.verdict(is_changing=is_changing, actions=actions), watch, self._is_abandoned)

    def _is_abandoned(self) -> bool:
        return self._is_over or self._client.is_gone()

    def run(self, ssh: contextlib.AbstractContextManager["subprocess.Popen[bytes]"]) -> None:
        with ssh as process:
            # The sender has a descriptor of its own, since it may outlast the process.
            with cast(IO[bytes], process.stdin) as stdin:
                pipe = open(os.dup(stdin.fileno()), "wb")  # noqa: SIM115
            sender = threading.Thread(target=self._send_input, args=(pipe,), name="immure-net", daemon=True)
            sender.start()
            try:
                status = self._relay_output(process)
            finally:
                self._is_over = True
                self._client.stop_reading()
        sender.join()
        if self._refusal:
            raise self._refusal
        if status == git_client.FAILED and not self._has_answered:
            self._explain()
        self._client.finish(status if status >= 0 else git_client.FAILED)

    def _send_input(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            try:
                data = self._admit_push() if self._use.service.program == ssh_requests.RECEIVE_PACK else None
            except Denied as denied:
                self._refusal = denied
                return
            if data == b"":  # There is nothing to push, so nothing more may be sent.
                pipe.write(b"0000")
                return
            while data := data or self._client.socket.recv(_BLOCK):
                pipe.write(data)
                pipe.flush()
                data = None

    def _admit_push(self) -> bytes:
        """Ask the gate for a push's updates. Returns the bytes that have been read, or none if there is no update."""
        reader: packs.Reader = packs.Reader(more=lambda: self._receive() if len(reader.data) < git_push.START else b"")
        try:
            push = git_push.read(reader)
        except ValueError as error:
            reason = f"the push cannot be judged: {error}"
            raise self._gate.refusal("ssh.push", self._use.resource, "ssh.malformed", reason) from None
        if not push.updates:
            return b""
        self._require(is_changing=True, push=push)
        return bytes(reader.data)

    def _receive(self) -> bytes:
        if not (data := self._client.socket.recv(_BLOCK)):
            raise ConnectionAbortedError("git has gone")
        return data

    def _relay_output(self, process: "subprocess.Popen[bytes]") -> int:
        """Relay ssh's output until it exits, and return its status."""
        stdout, stderr = (cast(IO[bytes], each).fileno() for each in (process.stdout, process.stderr))
        streams, poll = {stdout: git_client.OUTPUT, stderr: git_client.ERRORS}, select.poll()
        for descriptor in streams:
            poll.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + on_host.KEY_SECONDS
        while not self._refusal:
            if self._client.is_gone():
                raise ConnectionAbortedError("git has gone")
            if not self._has_answered and time.monotonic() > deadline:
                reason = f"ssh had not logged in after {on_host.KEY_SECONDS:g} s"
                fix = "if your key waits for a touch or a confirmation, give it; or else try the host outside"
                raise self._gate.refusal("ssh.fetch", self._use.resource, "ssh.timeout", reason, fix)
            # A proxy command can keep a stream open after ssh has exited.
            has_exited = process.poll() is not None
            ready = poll.poll(0 if has_exited else _POLL_MILLISECONDS if streams else 1)
            if has_exited and not ready:
                return process.returncode
            for descriptor, _ in ready:
                if data := os.read(descriptor, _BLOCK):
                    self._has_answered |= descriptor == stdout
                    self._errors = self._errors if descriptor == stdout else (self._errors + data)[-_KEPT_ERRORS:]
                    self._client.send(streams[descriptor], data)
                else:
                    poll.unregister(descriptor)
                    del streams[descriptor]
        return git_client.FAILED

    def _explain(self) -> None:
        """Raise `Denied` if ssh failed for a reason that the user can mend, and otherwise note the failure."""
        use = self._use
        port = ("-p", str(use.port)) if use.port != use.usual_port else ()
        ssh = shlex.join(("ssh", *port, f"{self._user}@{use.name}" if self._user else use.name))
        destination = hosts.with_port(use.name, use.port)
        for pattern, rule, reason, fix in FAILURES:
            if re.search(pattern, self._errors):
                raise self._gate.refusal("ssh.fetch", destination, rule, reason, fix.format(ssh=ssh))
        self._gate.note_failure(destination, on_host.last_line(self._errors) or "ssh failed")
