"""Run the magics that only IPython has, in a shell of its that shares the cells' variables."""

from __future__ import annotations

import builtins
import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from immure.guest.cells import Cells


def run_magic(cells: Cells, word: str, rest: str, body: str, scope: dict[str, Any]) -> object:
    shell = _shell(cells)
    shell.get_local_scope = lambda depth: scope
    if word.startswith("%%"):
        return shell.run_cell_magic(word[2:], rest, body)
    return shell.run_line_magic(word[1:], rest)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _shell(cells: Cells) -> Any:
    from importlib import import_module

    config = import_module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    shells = import_module("IPython.core.interactiveshell").InteractiveShell
    before, hook = dict(vars(cells.main)), sys.excepthook
    shell = shells.instance(user_module=cells.main, config=config, colors="nocolor")
    for name in vars(cells.main).keys() - before.keys():  # IPython's own names, such as `In`, are no cell's variables.
        vars(builtins).setdefault(name, vars(cells.main)[name])
        if not name.startswith("_"):
            del vars(cells.main)[name]
    vars(cells.main).update(before)
    sys.excepthook = hook
    shell.enable_gui = lambda gui=None: None
    shell.display_pub.publish = lambda data, *_, **__: cells.display(data, raw=True)
    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = shell.display_pub.publish
    shell.run_cell("")  # Some magics look at the last cell's result.
    return shell
