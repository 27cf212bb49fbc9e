"""Make what matplotlib, PIL, pandas and IPython show come out as a cell's results."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import json
import os
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from immure.guest.cells import Cells

#: Saving an image shows it only while its cell has fewer results than this, so that a batch job stays fast.
_MOST_SAVED_IMAGES = 20
#: A larger table comes without its data, which could take more memory than the sandbox has.
_MOST_VALUES = 1_000_000
_DISPLAY_MODULES = ("IPython.display", "IPython.core.display")
_STAND_IN = "immure_display"


def adapt(cells: Cells, module: Any) -> None:
    """Change a module of `cells.ADAPTED`, which has just been imported."""
    if module.__name__ == "matplotlib.pyplot":
        module.show = lambda *_, **__: cells.show_figures()
    elif module.__name__ == "matplotlib.figure":
        module.Figure.show = lambda figure, *_, **__: cells.display(figure)
    elif module.__name__ == "PIL.Image":
        module.Image.show = lambda image, *_, **__: cells.display(image)
        if cells.is_notebook:
            _show_saved_images(cells, module.Image)
    else:
        vars(module).update(display=cells.display, clear_output=_do_nothing)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _show_saved_images(cells: Cells, images: Any) -> None:
    """As in E2B, show an image that a cell saves under a name."""
    original = images.save

    @functools.wraps(original)
    def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        original(image, fp, *arguments, **options)
        is_from_cell = sys._getframe(1).f_code.co_filename.startswith("<cell ")
        if is_from_cell and isinstance(fp, (str, os.PathLike)) and cells.result_count < _MOST_SAVED_IMAGES:
            cells.display(image)

    images.save = save


def data_forms(value: Any) -> dict[str, Any]:
    """Return a list, a dict or a pandas table as plain data, by its media type."""
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list)):
            return {"application/json": value}
        if issubclass(type(value), sys.modules["pandas"].DataFrame) and value.size <= _MOST_VALUES:
            rows = json.loads(value.to_json(orient="values", date_format="iso", double_precision=15))
            columns = {str(name): [row[place] for row in rows] for place, name in enumerate(value.columns)}
            return {"application/x-columns+json": columns}
    return {}


class _Shown:
    """A stand-in for one of the classes of `IPython.display`."""

    kind = ""

    def __init__(self, data: Any = None, *, filename: str | None = None, **_: object) -> None:
        if filename or (isinstance(data, (str, os.PathLike)) and os.path.isfile(data)):
            with open(filename or data, "rb") as file:
                data = file.read()
        if data is None:
            raise ValueError("give data or a file name; anything else needs `%pip install ipython`")
        self.data = data

    def __repr__(self) -> str:
        return f"<{type(self).__name__} object>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        if self.kind == "image/png" and self.data[:2] == b"\xff\xd8":
            return {"image/jpeg": self.data}
        if self.kind == "application/json" and isinstance(self.data, (str, bytes)):
            return {self.kind: json.loads(self.data)}
        return {self.kind: f"$${self.data.strip('$')}$$" if type(self).__name__ == "Math" else self.data}


_SHOWN = {
    "HTML": "text/html",
    "Markdown": "text/markdown",
    "Latex": "text/latex",
    "Math": "text/latex",
    "SVG": "image/svg+xml",
    "Image": "image/png",
    "JSON": "application/json",
    "Javascript": "application/javascript",
}


def stand_in_for_ipython(cells: Cells, tree: ast.AST) -> None:
    """Point a cell's imports of `IPython.display` at a small stand-in, if IPython is not installed.

    Libraries must go on finding that there is no IPython, so the stand-in has another name.
    """
    if importlib.util.find_spec("IPython"):
        return
    module = sys.modules.setdefault(_STAND_IN, types.ModuleType(_STAND_IN))
    vars(module).update({name: type(name, (_Shown,), {"kind": kind}) for name, kind in _SHOWN.items()})
    vars(module).update(display=cells.display, clear_output=_do_nothing)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in _DISPLAY_MODULES:
            if all(each.name == "*" or hasattr(module, each.name) for each in node.names):
                node.module = _STAND_IN
        elif isinstance(node, ast.alias) and node.name in _DISPLAY_MODULES and node.asname:
            node.name = _STAND_IN
