"""Add the hosts of `--ssh` to a policy, without loosening what its files say about them."""

from collections.abc import Iterable
from typing import Any

from immure.errors import PolicyError
from immure.policy import Policy, schema
from immure.policy.sections.ssh import SshGrant


def entries(from_file: Policy, flags: Iterable[str]) -> list[dict[str, Any]]:
    """Return the `[[ssh]]` entries of the files, and those that the flags add."""
    tables = {grant.identity: schema.to_plain(grant) for grant in from_file.ssh}
    for text in flags:
        try:
            wanted = Policy.from_dict({"ssh": [text]}, base="/").ssh[0]
        except PolicyError as error:
            raise PolicyError(f"--ssh: {error.message.split(': ', 2)[-1]}", fix=error.fix) from None
        # Another port may serve the same repositories, so it gets the file's restrictions for the host.
        table = schema.to_plain(wanted)
        for grant in from_file.ssh:
            if grant.name == wanted.name:
                rules = {key: value for key, value in schema.to_plain(grant).items() if key != "port"}
                table = SshGrant.join(table, rules, "ssh")
        tables.setdefault(wanted.identity, table)
    return list(tables.values())
