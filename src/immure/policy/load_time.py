"""Resolve `url_from` and `optional` into ordinary grants, so that nothing after loading knows of them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from immure.errors import PolicyError
from immure.policy import hosts, schema
from immure.policy.base_urls import redirected
from immure.policy.joins import Data
from immure.policy.optional import is_present
from immure.policy.schema import Section
from immure.policy.values import VariableName

#: An entry that has only `url_from` has a host beneath this name until it is resolved. No such host exists.
_NO_HOST = ".url-from.invalid"


class _GrantKeys(Section, frozen=True):
    url_from: tuple[VariableName, ...] = ()
    optional: bool = False

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(table.get("url_from"), str):
            table["url_from"] = [table["url_from"]]


class _SecretKeys(Section, frozen=True):
    optional: bool = False


class Conditions(NamedTuple):
    """The load-time keys of one file: those of each `[[network]]` entry in order, and its optional secrets."""

    grants: list[_GrantKeys]
    optional_secrets: set[str]


class Part(NamedTuple):
    """One file's checked data, with absolute paths."""

    origin: str
    data: Data
    conditions: Conditions


def separate(written: Mapping[str, Any], origin: str) -> tuple[Data, Conditions]:
    """Take the load-time keys out of a file's data. Whatever is malformed stays, for the schema to report."""
    data, conditions = dict(written), Conditions([], set())
    if isinstance(grants := data.get("network"), list | tuple):
        data["network"] = []
        for number, grant in enumerate(grants):
            rest, keys = _split(grant, _GrantKeys, origin, f"network[{number}]")
            if keys.optional and not rest.get("secret"):
                raise PolicyError(f"{origin}: network[{number}]: `optional` is for an entry that has a `secret`")
            if keys.url_from:
                rest.setdefault("host", re.sub(r"\W", "_", keys.url_from[0][:60]) + _NO_HOST)
            data["network"].append(rest)
            conditions.grants.append(keys)
    if isinstance(secrets := data.get("secrets"), Mapping):
        data["secrets"] = {}
        for name, secret in secrets.items():
            data["secrets"][name], keys = _split(secret, _SecretKeys, origin, f"secrets.{name}")
            if keys.optional:
                conditions.optional_secrets.add(name)
    return data, conditions


def _split(table: Any, model: Any, origin: str, key: str) -> tuple[Any, Any]:
    if not isinstance(table, Mapping):
        return table, model()
    own = {name: value for name, value in table.items() if name in model.__struct_fields__}
    rest = {name: value for name, value in table.items() if name not in own}
    return rest, schema.convert(own, model, base="/", origin=f"{origin}: {key}")


def resolve(parts: Sequence[Part], *, is_fixed: bool) -> tuple[list[tuple[str, Data]], list[str]]:
    """Return the data to join, each with its origin, and a sentence for each thing that depended on the host.

    With `is_fixed` the host is not looked at: every secret and entry stays, and each `url_from` variable is passed.
    """
    absent = {} if is_fixed else _choose_sources(parts)
    notes = [f"the secret {name} is left out, since {reason}" for name, reason in absent.items()]
    resolved = []
    for part in parts:
        try:
            resolved += [(part.origin, data) for data in _with_hosts(part, absent, notes, is_fixed)]
        except PolicyError as error:
            raise PolicyError(f"{part.origin}: {error.message}", fix=error.fix) from None
    # A secret goes too if each of its entries had only a `url_from`, and that is not set.
    written, kept = _secrets_used([part.data for part in parts]), _secrets_used([data for _, data in resolved])
    unused = set(absent) | (written - kept)
    for _, data in resolved:
        if "secrets" in data:
            data["secrets"] = {name: secret for name, secret in data["secrets"].items() if name not in unused}
    return resolved, list(dict.fromkeys(notes))


def _secrets_used(files: list[Data]) -> set[str]:
    return {name for data in files for grant in data.get("network", ()) for name in grant.get("secret", ())}


def _choose_sources(parts: Sequence[Part]) -> dict[str, str]:
    """Return the optional secrets that have no source, each with the reason.

    Where several files define a secret, an optional source gives way to a required one, or else to the last that is
    present.
    """
    absent = {}
    for name in dict.fromkeys(name for part in parts for name in sorted(part.conditions.optional_secrets)):
        defining = [part for part in parts if name in part.data.get("secrets", ())]
        optional = [part.data["secrets"][name] for part in defining if name in part.conditions.optional_secrets]
        required = [part.data["secrets"][name] for part in defining if name not in part.conditions.optional_secrets]
        if usable := required or [secret for secret in optional if is_present(name, secret["from"])]:
            for secret in optional:
                secret["from"] = usable[-1]["from"]
        else:
            stored = optional[-1]["from"].get("stored")
            absent[name] = f"there is nothing at {stored}" if stored else "its source is not there"
    return absent


def _with_hosts(part: Part, absent: Mapping[str, str], notes: list[str], is_fixed: bool) -> Iterator[Data]:
    """Yield a file's data, and then each entry that `url_from` moves. Those are apart, as two may meet at one host."""
    staying, added = [], []
    for written, keys in zip(part.data.get("network", ()), part.conditions.grants, strict=True):
        secrets = [name for name in written.get("secret", ()) if name not in absent]
        if keys.optional and not secrets:
            continue
        grant = {**written, "secret": secrets} if "secret" in written else written
        variable = next((str(name) for name in keys.url_from if os.environ.get(name, "").strip()), None)
        if is_fixed and keys.url_from:
            staying.append(grant)
            added.append({"env": {"pass": [*map(str, keys.url_from)]}})
            notes.append(f"a URL in {' or '.join(keys.url_from)} would take the place of {grant['host']}")
        elif variable:
            moved = redirected(grant, variable, os.environ[variable])
            added.append({"network": [moved], "env": {"pass": [variable]}})
            instead = "" if grant["host"].endswith(_NO_HOST) else f", in place of {grant['host']}"
            notes.append(f"{variable} gives {hosts.with_port(moved['host'], moved['ports'][0])}{instead}")
        elif not grant["host"].endswith(_NO_HOST):
            staying.append(grant)
    yield {**part.data, "network": staying} if "network" in part.data else part.data
    yield from added
