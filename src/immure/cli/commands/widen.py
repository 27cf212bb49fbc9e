"""`immure allow` and `immure publish`."""

import argparse

from immure.cli.messages import say
from immure.record.tasks import find_running
from immure.runtime.supervisor import Supervisor


def allow(options: argparse.Namespace) -> None:
    reply = Supervisor(find_running(options.task)).call("allow", host=options.host)
    if reply["added"]:
        say(f"allowed {', '.join(reply['added'])}")
    else:
        say(f"the task has a grant for {options.host} already, which stays as it is")
    if reply["advice"]:
        say(reply["advice"])


def publish(options: argparse.Namespace) -> None:
    print(Supervisor(find_running(options.task)).call("publish", port=options.port)["address"])
