"""What the routes of one server share."""

from collections import Counter
from collections.abc import Collection

from starlette.requests import Request

from immure.server.accounts import Accounts
from immure.server.fleet import Fleet
from immure.server.keys import Keyring
from immure.server.logins import Logins
from immure.server.templates import Templates


class Service:
    def __init__(self, keyring: Keyring, templates: Templates, *, names: Collection[str], largest_file: int) -> None:
        """`names` are those by which a browser may reach it."""
        self.templates, self.names, self.largest_file = templates, names, largest_file
        self.accounts = Accounts(keyring)
        self.fleet, self.logins = Fleet(self.accounts), Logins()
        #: By status.
        self.answers: Counter[int] = Counter()


def of(request: Request) -> Service:
    service: Service = request.scope["service"]
    return service
