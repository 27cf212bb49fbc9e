"""`immure broker`."""

import argparse
import contextlib

from immure.api.lifetime import Lifetime
from immure.broker import rules
from immure.broker.service import Broker
from immure.cli.listening import listening
from immure.cli.speech import say
from immure.policy import Policy
from immure.web import small


def main(options: argparse.Namespace) -> int:
    loaded = rules.load(options.file)
    with (
        listening(options) as (listener, tls, url),
        contextlib.closing(Lifetime(Policy(agent="broker", purpose=f"release secrets by {options.file}"))) as task,
        contextlib.closing(Broker(loaded, task)) as broker,
        small.serving(listener, tls, broker.routes),
    ):

        def ready() -> None:
            print(url, flush=True)
            say(f"the broker is serving; its record is that of task {task.record.task}")

        small.until_asked_to_end(ready, lambda: task.is_running)
    return 0
