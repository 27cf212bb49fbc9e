"""What the routes of one server share."""

import asyncio
from collections import Counter
from collections.abc import Collection

from starlette.requests import Request

from immure.services.hosting.accounts import Accounts
from immure.services.hosting.fleet import Fleet
from immure.services.hosting.keys import Keyring
from immure.services.hosting.library import Libraries
from immure.services.hosting.logins import Logins
from immure.services.hosting.snapshots import Snapshots
from immure.services.hosting.template_builds import Builds
from immure.services.hosting.templates import Templates
from immure.services.hosting.usage import Usage


class Service:
    def __init__(self, keyring: Keyring, templates: Templates, *, names: Collection[str], largest_file: int) -> None:
        """`names` are the host names by which a browser may reach the server."""
        self.templates, self.names, self.largest_file = templates, names, largest_file
        self.accounts = Accounts(keyring)
        self.libraries, self.builds = Libraries(self.accounts), Builds(self.accounts)
        self.fleet = Fleet(self.accounts, self.libraries)
        self.snapshots = Snapshots(self.accounts, self.fleet)
        self.usage = Usage(self.fleet)
        self.logins = Logins()
        #: The number of responses so far, by status.
        self.responses: Counter[int] = Counter()

    async def maintain(self) -> None:
        """Do the timed work, for as long as the server runs."""
        self.snapshots.open()  # Before the first await, and so before the first request.
        async with asyncio.TaskGroup() as group:
            group.create_task(self.snapshots.maintain())
            group.create_task(self.fleet.maintain())
            group.create_task(self.usage.maintain())


def of(request: Request) -> Service:
    service: Service = request.scope["service"]
    return service
