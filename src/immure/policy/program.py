"""`[program]`: how `immure agent` starts a profile's agent. It grants nothing, and so is no part of a `Policy`."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from immure.errors import PolicyError
from immure.policy import schema
from immure.policy.document import Document
from immure.policy.joins import Data
from immure.policy.sections.secrets import Argv
from immure.policy.values import VariableName

_Advice = Annotated[str, msgspec.Meta(max_length=1000)]


class Program(schema.Section, frozen=True):
    #: The program, and the arguments that come before the user's.
    command: Argv = ()
    #: A command that installs the program. It is shown, and never run.
    install: _Advice = ""
    #: The secrets or variables of which the agent needs one to reach a model. If empty, it needs none.
    keys: tuple[VariableName, ...] = ()
    #: What else a user who has none of `keys` can do.
    without_key: _Advice = ""
    #: First arguments with which the agent starts even without a key, such as that of its login command.
    keyless: Argv = ()


class _File(schema.Section, frozen=True):
    program: Program = Program()


def read(documents: Iterable[Document]) -> Program:
    """Return the documents' `[program]`, in which a later one's keys replace an earlier one's."""
    total: Data = {}
    program = Program()
    for one in (each for each in documents if "program" in each.data):
        table = one.data["program"]
        total = total | table if isinstance(table, dict) else table
        program = schema.convert({"program": total}, _File, base=one.base, origin=one.origin).program
        if program.command[:1] == ("",):
            raise PolicyError(f"{one.origin}: program.command: the program's name is empty")
    return program
