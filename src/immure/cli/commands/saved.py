"""`immure save` and `immure saved`."""

import argparse

from immure import text
from immure.cli.messages import print_json, print_table, report_errors, say
from immure.errors import ImmureError
from immure.record.tasks import find_running
from immure.runtime.supervisor import Supervisor


def save(options: argparse.Namespace) -> None:
    state = ask_to_save(find_running(options.task), options.name, replace=options.replace, sandbox=options.sandbox)
    if options.json:
        print_json(state)


def ask_to_save(task: str, name: str | None, **how: object) -> dict[str, object]:
    """Have a task's supervisor save it, say how to start it again, and return the state's fields."""
    state = Supervisor(task).call("save", name=name, **how)
    again = f"immure start {state['name'][:48]} --from {state['name']}"
    say(f"saved {text.size(state['size'])} of files as `{state['name']}`, which `{again}` starts again")
    return state


def show(options: argparse.Namespace) -> int:
    from immure.state import saved

    errors: list[ImmureError] = []
    states = saved.entries(errors)
    if options.json:
        print_json(*states)
    elif states:
        rows = [
            [each.name, each.created, text.size(each.size), each.task, ",".join(each.labels), each.workspace or ""]
            for each in states
        ]
        print_table(("NAME", "SAVED", "SIZE", "TASK", "LABELS", "WORKSPACE"), rows)
    elif not errors:
        say("no state is saved")
    return report_errors(errors)


def remove(options: argparse.Namespace) -> None:
    from immure.runtime.saved import folders

    folders.remove(options.name)
