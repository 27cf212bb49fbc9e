"""TLS for names beneath `localhost`, since E2B's SDKs and their users write `https://` before a preview's name.

The authority can vouch for no other name. Its key is kept, so that a client which trusts it outlasts a restart.
"""

import os
import re
import ssl
from pathlib import Path

from immure import state, system_trust
from immure.errors import ImmureError
from immure.network.tls import authority
from immure.policy import hosts
from immure.state import store

_FOLDER = "previews"
_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"


class _Key(store.Versioned):
    pem: str


class LocalCertificates:
    def __init__(self) -> None:
        path = os.path.join(state.ensure(_FOLDER), "authority.json")
        if not os.path.exists(path):
            store.save(path, _Key(id="authority", pem=authority.new_key()), durable=True, replace=False)
        stored = store.load(path, _Key)
        try:
            self._authority = authority.Authority("immure previews", local_key=stored.pem if stored else "")
        except ValueError:
            raise ImmureError(f"{path} is damaged", fix="restore it, or remove it") from None

    def context(self, given: ssl.SSLContext | None) -> ssl.SSLContext:
        """Return the server's context, or a new one, which now also answers for each name beneath `localhost`."""

        def choose(connection: ssl.SSLObject, name: str | None, _: object) -> None:
            if name and hosts.is_beneath_localhost(name):
                connection.context = self._authority.context(name, "http/1.1", False)

        context = given or self._authority.context(hosts.LOCALHOST, "http/1.1", False)
        context.sni_callback = choose
        return context

    def variables(self) -> dict[str, str]:
        """Write a file with this authority and those that the caller trusts, and return the variables that name it."""
        path = os.path.join(state.ensure(_FOLDER), "trusted.pem")
        sources = dict.fromkeys((system_trust.bundle(), *system_trust.named_by_caller()))
        texts = (Path(source).read_bytes() for source in sources if source and os.path.isfile(source))
        found = dict.fromkeys(each for text in texts for each in re.findall(_CERTIFICATE, text))
        store.write(path, b"\n".join((*found, self._authority.pem.encode())), durable=False)
        # SSL_CERT_FILE replaces a program's own list, so it is left alone on a machine that has none to put there.
        return dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS") if found else ("NODE_EXTRA_CA_CERTS",), path)
