"""`immure broker`."""

import argparse
import contextlib

from immure import extras
from immure.cli.listening import listening
from immure.cli.messages import say
from immure.policy import Policy
from immure.runtime.features.registry import start_task
from immure.services.broker import rules


def main(options: argparse.Namespace) -> None:
    with extras.required("attest", "the broker"):
        from immure.services import json_api
        from immure.services.broker.service import KeyBroker

    loaded = rules.load(options.file)
    with (
        listening(options) as (listener, tls, url),
        contextlib.closing(start_task(Policy(agent="broker", purpose=f"release secrets by {options.file}"))) as task,
        contextlib.closing(KeyBroker(loaded, task)) as broker,
    ):

        def ready() -> None:
            print(url, flush=True)
            say(f"the broker is serving; its record is that of task {task.record.task}")

        json_api.serve(broker.routes, listener, tls, ready, lambda: task.is_running)
