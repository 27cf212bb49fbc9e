"""For tests of what the gate decides."""

from immure import Denied
from support import record


def refusal(function, /, *args, **options):
    """The rule that denies the call, or None if it went ahead."""
    try:
        function(*args, **options)
    except Denied as denied:
        return denied.rule
    return None


def echo(task, name):
    """A tool that returns the arguments that it was given."""
    return task.tool(lambda **arguments: arguments, name=name)


def entries(task, operation):
    return [each for each in record(task.id) if each["operation"] == operation]
