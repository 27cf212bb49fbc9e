"""One call of a tool: what the gate is asked, and what follows from its answer."""

import copy
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from immure.gate import Allow, Ask, Denial, Gate, Layer, Request, Verdict, flow, strictest
from immure.policy.tools import Tool
from immure.policy.values import Label
from immure.record import keys, state
from immure.text import clipped
from immure.tools import arguments, budgets
from immure.tools.plain import AS_TEXT, Flattener, TooLarge, concealed, leaves
from immure.tools.trust import Trust

_GRANTED = Allow("tools", "the policy grants it")
#: Of each text, and of each list or table, the record keeps this much.
_RECORDED_LENGTH, _RECORDED_ITEMS = 2000, 100


class Owner(NamedTuple):
    """What a call needs of its task."""

    gate: Gate
    #: Records an outcome.
    note: Callable[..., None]
    #: Takes the task's secrets out of a text.
    conceal: Callable[[str], str]
    #: Raises unless this process may use the task.
    require_ours: Callable[[], None]
    #: Only for calls from inside a sandbox: whether that has ended.
    gone: Callable[[], object] | None = None
    #: What must live for as long as the tool does.
    keeps: object = None


class Call:
    def __init__(self, owner: Owner, name: str, given: Mapping[str, Any], defaults: Iterable[object]) -> None:
        """`defaults` are the function's own, and are not copied: it may know one by its identity."""
        self._owner, self._name, self._scope = owner, name, owner.gate.scope
        self._tool = self._scope.policy.tools.get(name)
        #: What is checked, and then given to the function.
        self.values: dict[str, Any] = {}
        self._plain: dict[str, Any] = {}
        #: The paths among them, as they were before they were resolved.
        self._spelt: dict[str, Any] = {}
        self._unusable: str | None = None
        flattener = Flattener()
        try:
            self._plain = flattener.plain(given)  # First, for its limits on size.
            if not all(type(value) in (str, int, float, bool, type(None)) for value in given.values()):
                given, self._plain = copy.deepcopy(dict(given), {id(each): each for each in defaults}), {}
            self.values = dict(given)
            if self._resolve_paths() or not self._plain:
                self._plain = (flattener := Flattener()).plain(self.values)
        except Exception as error:
            self._unusable = str(error) if isinstance(error, TooLarge) else f"copying raised {type(error).__name__}"
        shown = self._plain if owner.conceal is str else concealed(self._plain, owner.conceal)
        self.request = Request(
            self._tool.operation if self._tool else "tool",
            name,
            {"arguments": self._recorded(self._plain | self._hashes()), **({"from": "inside"} if owner.gone else {})},
            arguments=shown,
            facts=lambda: [{"args": self._plain}],
            is_exact=flattener.is_exact and (shown is self._plain or shown == self._plain),
            is_from_inside=owner.gone is not None,
        )

    def _resolve_paths(self) -> bool:
        folders = self._folders(self._scope.layers)
        for name, folder in folders.items():
            self._spelt[name] = self.values[name]
            self.values[name] = arguments.resolved(self.values[name], folder)
        return bool(folders)

    def _folders(self, layers: Sequence[Layer]) -> dict[str, str]:
        """Where each path among the arguments starts: at its `beneath` in the first of `layers` that has one."""
        folders: dict[str, str] = {}
        for layer in layers:
            for name, check in tool.args.items() if (tool := layer.policy.tools.get(self._name)) else ():
                if check.beneath and name in self.values:
                    folders.setdefault(name, layer.folders[check.beneath])
        return folders

    def _hashes(self) -> dict[str, str]:
        """Text is hashed as it is, and any other value as JSON."""
        tools = (layer.policy.tools.get(self._name) for layer in self._scope.layers)
        names = {name for tool in tools if tool for name, check in tool.args.items() if check.hashed}
        found = {name: self._plain[name] for name in names & self._plain.keys()}
        return {
            name: keys.keyed_hash(each if isinstance(each, str) else json.dumps(each, sort_keys=True))
            for name, each in found.items()
        }

    def _recorded(self, plain: Any) -> Any:
        if isinstance(plain, str):
            return clipped(self._owner.conceal(plain), _RECORDED_LENGTH)
        if isinstance(plain, dict) and len(plain) <= _RECORDED_ITEMS:
            return {self._recorded(key): self._recorded(item) for key, item in plain.items()}
        if isinstance(plain, list):
            more = [f"({len(plain) - _RECORDED_ITEMS} more)"] * (len(plain) > _RECORDED_ITEMS)
            return [self._recorded(item) for item in plain[:_RECORDED_ITEMS]] + more
        if isinstance(plain, dict):
            kept = dict(itertools.islice(plain.items(), _RECORDED_ITEMS))
            return self._recorded(kept) | {"...": f"({len(plain) - _RECORDED_ITEMS} more)"}
        return plain

    def verdict(self) -> Verdict:
        name, layers = self._name, self._scope.layers
        for layer in layers:
            if name not in layer.policy.tools:
                fix = f"add {layer.describe(f'[tools.{name}]')}, with its `operation`"
                return Denial(name, "tools.unlisted", "the policy does not grant this tool", fix)
        if name in self._scope.dropped.tools:
            return Denial(name, "task.narrowed", "the task has given up this tool")
        if self._unusable:
            fix = "name what is not the model's choice in `ambient`"
            return Denial(name, "tools.arguments", f"its arguments cannot be checked: {self._unusable}", fix)
        return strictest(_GRANTED, self._objections(layers))

    def _objections(self, layers: tuple[Layer, ...]) -> Iterator[Verdict | None]:
        """From the outermost in, because a layer has the labels and `trusted` arguments of those above it."""
        labels = self._scope.tree.labels
        gives: set[Label] = set()
        is_vetted, root = False, len(self._scope.policies) - 1
        for layer in reversed(layers):
            tool, entry = layer.policy.tools[self._name], layer.describe(f"[tools.{self._name}]")
            gives.update(tool.labels, layer.policy.labels_of_server(self._name))
            for name, check in tool.args.items():
                value = self.values.get(name)
                if problem := arguments.fault(check, value, layer.folders, self._off_limits() if check.beneath else ()):
                    yield Denial(self._name, f"tools.args.{name}", f"`{name}` {problem}")
                if check.trusted and not (check.optional and (value is None or self._plain.get(name) == [])):
                    is_vetted = True
                    yield self._distrust(name, value, layers[min(layers.index(layer), root) :])
            if tool.ask:
                yield Ask("tools.ask", "the policy asks about this tool")
            yield flow.leak(labels, tool.accepts, gives, entry)
            if tool.operation != "read" and not is_vetted:
                yield flow.hijack(labels, tool.accepts, entry)

    def _off_limits(self) -> list[str]:
        paths = [state.folder(), state.usual_folder()]
        for policy in (layer.policy for layer in self._scope.layers):
            is_read = self.request.operation == "read"
            paths += [*policy.files.hide, *policy.secret_files(), *(() if is_read else policy.loaded_files())]
        return [os.path.realpath(path) for path in paths]

    def _distrust(self, name: str, value: object, layers: Sequence[Layer]) -> Ask | None:
        """A path counts as it was spelt only if `layers` take that for the same file: a child may start elsewhere.

        They are the layer that wants it trusted and those above it, or for the ceiling, the root task's.
        """
        folder = self._folders(layers).get(name) if name in self._spelt else None
        is_same = folder is not None and arguments.resolved(self._spelt[name], folder) == value
        for spelling in (value, self._spelt[name]) if is_same else (value,):
            if (found := [*map(_as_typed, arguments.items(spelling))]) and all(map(self._trust.holds, found)):
                return None
        return Ask("tools.trusted", f"`{name}` came neither from the task's purpose nor from a tool that vouches")

    def _chosen(self) -> Iterator[object]:
        """All that the model put into this call. It chooses a table's keys as freely as its values."""
        yield from leaves(self._plain, with_keys=True)
        yield from map(_as_typed, arguments.items(list(self._spelt.values())))

    @property
    def _trust(self) -> Trust:
        tree = self._scope.tree
        if "trust" not in tree.shared:
            tree.shared["trust"] = Trust(tree.purpose)
        trust: Trust = tree.shared["trust"]
        return trust

    def charge(self, takes: bool) -> Denial | None:
        layers = self._scope.layers
        denial = budgets.charge(layers, self._name, self.values, takes)
        if takes and not denial:
            self._granted: list[Tool] = [layer.policy.tools[self._name] for layer in layers]
            if self._granted[0].operation != "read" and any(tool.vouches for tool in layers[-1].policy.tools.values()):
                self._trust.note_written(self._chosen())
        return denial

    def begin(self, verdict: Allow | Denial) -> None:
        """Raises unless the function may now run. The labels come first: even its exception may hold the data."""
        if isinstance(verdict, Denial):
            raise verdict.exception()
        labels = [label for tool in self._granted for label in tool.labels]
        labels += [label for layer in self._scope.layers for label in layer.policy.labels_of_server(self._name)]
        self._scope.tree.label(labels, f"the tool {self._name}")

    def took(self, result: object) -> None:
        if all(tool.vouches for tool in self._granted):
            try:
                found = Flattener().plain(result)
            except Exception:  # It then vouches for nothing.
                return
            with self._scope.tree.lock:
                self._trust.vouch(leaves(found), self._chosen())

    def end(self, error: BaseException | None) -> None:
        self._owner.note("tool.end", self._name, **({"raised": type(error).__name__} if error else {}))


def _as_typed(item: object) -> object:
    return os.fspath(item) if isinstance(item, os.PathLike) else str(item) if isinstance(item, AS_TEXT) else item
