"""Add `--secret NAME=HOST` to a policy's data."""

import os
from collections.abc import Iterator
from typing import Any

from immure import paths
from immure.cli.network_entries import grants_of, own_entries
from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.sections.network import deciding
from immure.policy.sections.secrets import AWS_KEY_ID, AWS_SESSION
from immure.policy.values import VariableName

_EXAMPLE = "write it like `--secret GH_TOKEN=github.example.com`"


def attach(data: dict[str, Any], text: str, from_file: Policy) -> None:
    """Add a secret from one of the caller's variables, usable at one host. The host's existing rules stay in force."""
    name, wanted, has_port = _parse(text)
    grants = grants_of(data["network"])
    ports = list(wanted.ports) if has_port else _ports_of(wanted.host, grants) or list(wanted.ports)
    if name in from_file.secrets:
        if not all(
            (grant := deciding(from_file.network, wanted.host, port)) and name in grant.secret for port in ports
        ):
            raise PolicyError(
                f"--secret: {from_file.source} says where {name} works, and no flag loosens a policy's grant"
            )
        return
    data.setdefault("secrets", {})[name] = {"from": _source_of(name, text.partition("=")[2])}
    for table in own_entries(data["network"], wanted.host, ports, "--secret"):
        table["secret"] = list(dict.fromkeys([*table.get("secret", ()), name]))


def _source_of(name: str, place: str) -> str:
    """Choose the caller's variable, or else the nearest `.env` in the project that sets it.

    A variable that is in neither place is reported when it is read, so `immure radius` works without it.
    """
    if name in os.environ:
        return f"env:{name}"
    from immure.credentials import sources

    for path in _dotenv_files():
        if (value := sources.from_dotenv(path, name)) is not None:
            if value == os.fsencode(place.strip()):
                raise PolicyError("--secret takes a variable's name and a host, not the value", fix=_EXAMPLE)
            return f"dotenv:{path}"
    return f"env:{name}"


def _dotenv_files() -> Iterator[str]:
    """Yield the real path of `.env` in the current folder, and in each folder above it up to the project's top.

    An earlier workload may have planted a FIFO there, or a link to another project's secrets, so those are left out.
    """
    from immure.workspace.git.repository import project_of

    try:
        here = os.getcwd()
    except FileNotFoundError:
        return
    top = project_of(here)
    for folder in paths.lineage(here):
        path = os.path.realpath(os.path.join(folder, ".env"))
        if paths.within(folder, top) and paths.within(path, top) and os.path.isfile(path):
            yield path


def _ports_of(host: str, grants: list[NetworkGrant]) -> list[int]:
    """Return the ports of a host's own entries, or else those of wider entries that inspect its requests.

    Granting any other port would bypass those entries' rules.
    """
    own = [grant for grant in grants if grant.host == host]
    with_rules = [grant for grant in grants if grant.is_opened and grant.host.covers(host)]
    return list(dict.fromkeys(port for grant in own or with_rules for port in grant.ports))


def _parse(text: str) -> tuple[str, NetworkGrant, bool]:
    """Return the name, the grant and whether a port was given. No error repeats the text, which may be a secret."""
    name, _, place = text.partition("=")
    if name in (AWS_KEY_ID, AWS_SESSION):
        raise PolicyError(
            f"--secret: {name} comes with its key", fix="give `--secret AWS_SECRET_ACCESS_KEY=HOST` alone"
        )
    is_expanded = name and name not in os.environ and name in os.environ.values()  # As in `--secret $TOKEN=HOST`.
    if not place or is_expanded or place.strip() == os.environ.get(name, "").strip():
        raise PolicyError("--secret takes a variable's name and a host, not the value", fix=_EXAMPLE)
    try:
        host, port = hosts.split_port(place.strip())
        grant = Policy.from_dict({"network": [{"host": host, **({"ports": [port]} if port else {})}]}, base="/")
        return str(VariableName.read(name)), grant.network[0], port is not None
    except (ValueError, PolicyError):
        raise PolicyError("--secret takes a variable's name and a host; localhost needs a port", fix=_EXAMPLE) from None
