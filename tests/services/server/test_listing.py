"""Finding sandboxes again."""

from datetime import datetime, timedelta
from urllib.parse import urlencode


def test_a_sandbox_is_listed_from_the_very_time_that_it_is_said_to_have_started(server):
    def started_after(when):
        found = server.api("GET", f"/v2/sandboxes?{urlencode({'startedAfter': when.isoformat()})}")
        return [each["sandboxID"] for each in found.json]

    for _ in range(6):  # About half of all times are rounded up.
        box = server.create()
        started = datetime.fromisoformat(box.described["startedAt"])
        assert (started_after(started), started_after(started + timedelta(microseconds=1))) == ([box.id], [])
