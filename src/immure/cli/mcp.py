"""`immure mcp`."""

import argparse
import asyncio
import contextlib
import os
import queue
import selectors
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import TypeVar

from immure.api.lifetime import Lifetime
from immure.cli.speech import say
from immure.errors import ImmureError, PolicyError
from immure.mcp import draft, pins, rpc
from immure.mcp.front import Front
from immure.mcp.gateway import Gateway
from immure.mcp.upstream import Down, Upstream
from immure.policy import Policy
from immure.policy.servers import JOINT
from immure.text import harmless

T = TypeVar("T")


def main(options: argparse.Namespace) -> int:
    if options.draft is not None:
        return _draft(options.draft)
    if options.policy is None:
        raise PolicyError(
            "name a policy with -p", fix="an empty file gives an empty sandbox; `--draft` writes one for servers"
        )
    policy = Policy.load(options.policy)
    if options.pin or options.check:
        return _pin(policy, accepts=options.pin)
    pinned = _locked(policy)
    # Nothing but the protocol may reach the client.
    output = os.dup(1)
    os.dup2(2, 1)
    with contextlib.closing(Lifetime(policy)) as task, _speaking() as say_later:
        _run(_serve(task, pinned, output, say_later))
    return 0


@contextlib.contextmanager
def _speaking() -> Iterator[Callable[[str], None]]:
    """A client need not read standard error. Lines are then dropped, and nothing waits."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def speak() -> None:
        with contextlib.suppress(OSError):
            while (line := lines.get()) is not None:
                os.write(2, f"immure: {harmless(line)}\n".encode())

    (speaker := threading.Thread(target=speak, name="immure-say", daemon=True)).start()
    try:
        yield lambda line: lines.put(line) if lines.qsize() < 1000 else None
    finally:
        lines.put(None)
        speaker.join(0.5)


def _run(work: Coroutine[None, None, T]) -> T:
    """With `poll`, which also takes a file as standard input."""
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.PollSelector())) as runner:
        return runner.run(work)


def _locked(policy: Policy) -> dict[str, pins.Pinned]:
    """The file is made if it is missing, since only a file that exists can be kept from the sandboxes."""
    if (
        policy.lock_file
        and not os.path.lexists(policy.lock_file)
        and os.access(os.path.dirname(policy.lock_file), os.W_OK)
    ):
        pins.save(policy.lock_file, {})
    return pins.load(policy.lock_file) if policy.lock_file else {}


async def _serve(task: Lifetime, pinned: dict[str, pins.Pinned], output: int, say_later: Callable[[str], None]) -> None:
    gateway = Gateway(task, pinned, say_later)
    try:
        await Front(gateway, output).run(0)
    finally:
        await gateway.close()


def _survey(policy: Policy) -> dict[str, pins.Pinned]:
    """Start each server in its sandbox, and take its tools. One that fails is left out, and says why."""

    async def refuse(*_: object) -> rpc.Message:
        raise rpc.Failure(rpc.NO_SUCH_METHOD, "there is no client")

    async def look(task: Lifetime, name: str) -> None:
        server = Upstream(task, name, say, refuse, lambda: None)
        try:
            await server.tools()
            await asyncio.sleep(0.2)  # Some add tools just after the greeting.
            found[name] = pins.of(server.grant, await server.tools(afresh=True))
        except Down as error:
            say(error.message)
        finally:
            await server.close()

    async def look_at_all(task: Lifetime) -> None:
        await asyncio.gather(*(look(task, name) for name in policy.mcp))

    found: dict[str, pins.Pinned] = {}
    with contextlib.closing(Lifetime(policy)) as task:
        _run(look_at_all(task))
    return found


def _pin(policy: Policy, *, accepts: bool) -> int:
    if policy.lock_file is None:
        raise ImmureError(f"{policy.source} has no server under [mcp], so there is nothing to pin")
    old, found = _locked(policy), _survey(policy)
    new = {name: each for name in policy.mcp if (each := found.get(name) or old.get(name))}
    lines = [line for name in {**new, **old} for line in pins.differences(name, old.get(name), new.get(name))]
    print("".join(f"{harmless(line)}\n" for line in lines), end="")
    if accepts:
        pins.save(policy.lock_file, new)
        _suggest(policy, found)
        say(f"pinned {sum(len(each.tools) for each in found.values())} tools in {policy.lock_file}")
    return int(len(found) < len(policy.mcp) or (bool(lines) and not accepts))


def _suggest(policy: Policy, found: dict[str, pins.Pinned]) -> None:
    offered = {f"{name}{JOINT}{tool}" for name, pinned in found.items() for tool in pinned.tools}
    for name in policy.tools.keys() - offered:
        if name.partition(JOINT)[0] in found:
            say(f"[tools.{name}] names no tool of that server's")
    for name, pinned in found.items():
        if pinned.tools and not any(each.startswith(name + JOINT) for each in policy.tools):
            say(f"no tool of {name} is granted; add those that you want to the policy:")
            lines = (line for tool, each in pinned.tools.items() for line in draft.grant(name, tool, each))
            print("\n".join(lines), file=sys.stderr)


def _draft(path: str) -> int:
    found = draft.read(path)
    try:
        trial = Policy.from_dict({"mcp": {name: each.section() for name, each in found.items() if each.command}})
    except PolicyError as error:
        raise PolicyError(f"{path}: {error.message.removeprefix('policy: ')}") from None
    print(draft.policy(found, {name: each.tools for name, each in _survey(trial).items()}), end="")
    return 0
