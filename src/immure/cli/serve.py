"""`immure serve`, and its keys."""

import argparse
import os
import re
import time
from typing import TypeVar

import msgspec

from immure.cli import listening as flags
from immure.cli.speech import print_json, print_table, say
from immure.errors import ImmureError
from immure.policy.values import Duration, Size
from immure.server import keys
from immure.server.keys import Key, Role
from immure.text import size

V = TypeVar("V", Size, Duration)

_VARIABLES: dict[Role, str] = {"tenant": "IMMURE_API_KEY", "operator": "IMMURE_OPERATOR_KEY"}
#: For a key that a person chose, on a server that other machines can reach.
_SHORTEST = 24


def main(options: argparse.Namespace) -> int:
    from immure.walls.diagnosis import require_linux

    require_linux()
    try:
        from immure.server import listening, service, templates
    except ModuleNotFoundError as error:
        raise ImmureError(f"the server needs {error.name}", fix="install immure with its extra `server`") from None
    largest = _read("--largest-file", Size, options.largest_file)
    stored = _working_keys()
    hidden = [*filter(None, [options.tls_key or options.tls_cert])]
    chosen = templates.Templates(options.templates, options.policy, hidden, is_confidential=options.confidential)
    chosen.check(stored)
    with flags.listening(options, options.name[0] if options.name else None) as (listener, tls, url):
        passing, made = _passing_keys(stored, is_local=flags.is_loopback(listener))
        names = [name.lower().rstrip(".") for name in (*options.name, options.host)]
        shared = service.Service(keys.Keyring(passing), chosen, names=names, largest_file=largest)
        listening.serve(shared, listener, tls, lambda: _announce(url, made))
    return 0


def _read(flag: str, kind: type[V], text: str) -> V:
    try:
        return kind.read(text)
    except ValueError as error:
        raise ImmureError(f"{flag}: {error}") from None


def _working_keys() -> list[Key]:
    damaged: list[ImmureError] = []
    found = [key for key in keys.stored(damaged) if not key.revoked]
    for error in damaged:
        raise error
    return found


def _passing_keys(stored: list[Key], *, is_local: bool) -> tuple[list[Key], dict[Role, str]]:
    """One for each variable that is set, and a new one for a role that would otherwise have none."""
    passing, made = list[Key](), {}
    for role, variable in _VARIABLES.items():
        if text := os.environ.pop(variable, "").strip():  # No command on the host inherits it.
            _check(variable, text, role, is_local=is_local)
        elif all(key.role != role for key in stored):
            text = made[role] = keys.new_text(role)
        if text and any(key.digest == keys.digest_of(text) for key in (*passing, *stored)):
            raise ImmureError(f"{variable} repeats another key, and a key has one role", fix="unset it, or change it")
        passing += [Key(id=keys.PASSING[role], role=role, digest=keys.digest_of(text))] * bool(text)
    return passing, made


def _check(variable: str, text: str, role: Role, *, is_local: bool) -> None:
    if not re.fullmatch(r"[!-~]+", text):
        raise ImmureError(f"{variable} has a space or a character that a header cannot carry")
    if len(text) < _SHORTEST:
        if not is_local:
            raise ImmureError(f"{variable} could be guessed", fix=f"use at least {_SHORTEST} characters, or unset it")
        say(f"{variable} is short enough for another user of this machine to guess")
    if role == "tenant" and not re.fullmatch(r"e2b_[0-9a-f]+", text):
        say(f"some releases of the E2B SDKs take only a key of `e2b_` and hexadecimal digits, unlike {variable}")


def _announce(url: str, made: dict[Role, str]) -> None:
    lines = [f"export E2B_API_URL={url}", f"export E2B_SANDBOX_URL={url}"]
    lines += [f"export E2B_API_KEY={made['tenant']}"] if "tenant" in made else []
    lines += [f"# The console's key: {made['operator']}"] if "operator" in made else []
    print("\n".join(lines), flush=True)
    say(f"serving at {url}" + "; the keys above last until it stops" * bool(made))


def add_key(options: argparse.Namespace) -> int:
    given = {
        "sandboxes": options.sandboxes,
        "rate": options.rate,
        "memory": options.memory and int(_read("--memory", Size, options.memory)),
        "timeout": options.timeout and float(_read("--timeout", Duration, options.timeout)),
    }
    try:
        quotas = msgspec.convert({name: value for name, value in given.items() if value is not None}, keys.Quotas)
    except msgspec.ValidationError as error:
        raise ImmureError(f"a quota is out of range: {error}".replace("$.", "--")) from None
    print(keys.add(options.key, options.role, options.ceiling, quotas))
    say("only its digest is kept, so it cannot be shown again")
    return 0


def revoke_key(options: argparse.Namespace) -> int:
    keys.revoke(options.key)
    return 0


def list_keys(options: argparse.Namespace) -> int:
    damaged: list[ImmureError] = []
    found = keys.stored(damaged)
    if options.json:
        for key in found:
            print_json({name: value for name, value in msgspec.to_builtins(key).items() if name != "digest"})
    elif found:
        print_table(("NAME", "ROLE", "STATE", "MADE (UTC)", "QUOTAS", "CEILING"), list(map(_row, found)))
    else:
        say("no key is stored", fix="`immure serve keys add NAME`")
    for error in damaged:
        say(error.message, fix=error.fix)
    return int(bool(damaged))


def _row(key: Key) -> tuple[str, ...]:
    quotas = key.quotas
    said = [f"{quotas.sandboxes} sandboxes", f"{quotas.timeout:g} s"] if key.role == "tenant" else []
    said += [*([size(quotas.memory)] if quotas.memory else []), f"{quotas.rate:g} requests/s"]
    made = time.strftime("%Y-%m-%d %H:%M", time.gmtime(key.created))
    return key.id, key.role, "revoked" if key.revoked else "valid", made, ", ".join(said), key.ceiling or ""
