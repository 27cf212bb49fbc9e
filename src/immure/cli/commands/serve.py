"""`immure serve`, and its keys."""

import argparse
import os
import re
import time

import msgspec

from immure import extras
from immure.cli import listening as flags
from immure.cli.amounts import read_amount
from immure.cli.messages import print_json, print_table, report_errors, say
from immure.errors import ImmureError
from immure.policy.values import Duration, Size
from immure.services.hosting import keys
from immure.services.hosting.keys import Key, Role
from immure.text import size

_VARIABLES: dict[Role, str] = {"tenant": "IMMURE_API_KEY", "operator": "IMMURE_OPERATOR_KEY"}
#: The shortest key that a person may choose for a server that other machines can reach.
_MIN_LENGTH = 24
_MAX_PROBLEMS = 20


def main(options: argparse.Namespace) -> None:
    from immure.walls.diagnosis import require_linux

    require_linux()
    with extras.required("server", "the server"):
        from immure.services.hosting import service, storage, templates
        from immure.services.previews.names import Site
        from immure.services.server import listening
    largest = read_amount("--largest-file", Size, options.largest_file)
    keep_processes = read_amount("--keep-processes", Duration, options.keep_processes)
    stored = _valid_keys()
    private_key = options.tls_key or options.tls_cert
    hidden = [private_key] if private_key else []
    offered = templates.Templates(options.templates, options.policy, hidden, is_confidential=options.confidential)
    offered.check(stored)
    with flags.listening(options, options.name[0] if options.name else None) as (listener, tls, url):
        temporary, generated = _temporary_keys(stored, is_local=flags.is_loopback(listener))
        made = []
        if "tenant" in generated:  # A key that an earlier server made goes on, for as long as it has saved sandboxes.
            made = storage.Storage().made_keys() or [generated["tenant"]]
            generated["tenant"] = made[0]
            temporary = [key for key in temporary if key.role != "tenant"]
            temporary += [_temporary("tenant", text) for text in made]
        names = [name.lower().rstrip(".") for name in (*options.name, options.host)]
        shared = service.Service(keys.Keyring(temporary, made), offered, names=names, largest_file=largest)
        is_local = flags.is_loopback(listener) and not options.name
        site = Site.of(options.domain, listener.getsockname()[1], has_tls=bool(tls), is_local=is_local)
        shared.fleet.open(offered, keep_processes)
        for name, problem in sorted(shared.fleet.pauser.storage.problems.items())[:_MAX_PROBLEMS]:
            say(f"the saved sandbox {name.removesuffix('.json')} is not served: {problem}")
        listening.serve(shared, listener, tls, site, lambda more: _announce(url, generated, more))
    if unsaved := shared.fleet.unsaved:
        raise ImmureError(f"{len(unsaved)} of the sandboxes could not be saved, and have lost their latest files")


def _valid_keys() -> list[Key]:
    damaged: list[ImmureError] = []
    found = [key for key in keys.stored(damaged) if not key.revoked]
    if damaged:
        raise damaged[0]
    return found


def _temporary_keys(stored: list[Key], *, is_local: bool) -> tuple[list[Key], dict[Role, str]]:
    """Make API keys for this run: one from each environment variable that is set, and one for any role with no key."""
    temporary = list[Key]()
    generated = {}
    for role, variable in _VARIABLES.items():
        if text := os.environ.pop(variable, "").strip():  # Popped, so that no host command inherits it.
            _check(variable, text, role, is_local=is_local)
        elif all(key.role != role for key in stored):
            text = generated[role] = keys.new_text(role)
        if text and any(key.digest == keys.digest_of(text) for key in (*temporary, *stored)):
            raise ImmureError(f"{variable} repeats another key, and a key has one role", fix="unset it, or change it")
        if text:
            temporary.append(_temporary(role, text))
    return temporary, generated


def _temporary(role: Role, text: str) -> Key:
    return Key(id=keys.TEMPORARY_NAMES[role], role=role, digest=keys.digest_of(text))


def _check(variable: str, text: str, role: Role, *, is_local: bool) -> None:
    if not re.fullmatch(r"[!-~]+", text):
        raise ImmureError(f"{variable} has a space or a character that a header cannot carry")
    if len(text) < _MIN_LENGTH:
        if not is_local:
            raise ImmureError(f"{variable} could be guessed", fix=f"use at least {_MIN_LENGTH} characters, or unset it")
        say(f"{variable} is short enough for another user of this machine to guess")
    if role == "tenant" and not re.fullmatch(r"e2b_[0-9a-f]+", text):
        say(f"some releases of the E2B SDKs take only a key of `e2b_` and hexadecimal digits, unlike {variable}")


def _announce(url: str, generated: dict[Role, str], more: list[str]) -> None:
    lines = [f"export E2B_API_URL={url}", f"export E2B_SANDBOX_URL={url}"]
    if "tenant" in generated:
        lines.append(f"export E2B_API_KEY={generated['tenant']}")
    if "operator" in generated:
        lines.append(f"# The console's key: {generated['operator']}")
    print("\n".join([*lines, *more]), flush=True)
    lasting = "; the keys above last until it stops, or the API key while it has saved sandboxes" if generated else ""
    say(f"serving at {url}{lasting}")


def add_key(options: argparse.Namespace) -> None:
    given = {
        "sandboxes": options.sandboxes,
        "rate": options.rate,
        "memory": options.memory and int(read_amount("--memory", Size, options.memory)),
        "disk": options.disk and int(read_amount("--disk", Size, options.disk)),
        "timeout": options.timeout and float(read_amount("--timeout", Duration, options.timeout)),
    }
    try:
        quotas = msgspec.convert({name: value for name, value in given.items() if value is not None}, keys.Quotas)
    except msgspec.ValidationError as error:
        raise ImmureError(f"a quota is out of range: {error}".replace("$.", "--")) from None
    print(keys.add(options.key, options.role, options.ceiling, quotas))
    say("only its digest is kept, so it cannot be shown again")


def revoke_key(options: argparse.Namespace) -> None:
    keys.revoke(options.key)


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
    return report_errors(damaged)


def _row(key: Key) -> tuple[str, ...]:
    quotas = key.quotas
    shown = [f"{quotas.sandboxes} sandboxes", f"{quotas.timeout:g} s"] if key.role == "tenant" else []
    if quotas.memory:
        shown.append(size(quotas.memory))
    if key.role == "tenant":
        shown.append(f"{size(quotas.disk)} on disk")
    shown.append(f"{quotas.rate:g} requests/s")
    created = time.strftime("%Y-%m-%d %H:%M", time.gmtime(key.created))
    return key.id, key.role, "revoked" if key.revoked else "valid", created, ", ".join(shown), key.ceiling or ""
