"""Wrap a function so that each call passes the gate, and nothing else about it changes."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Collection, Generator, Iterator
from typing import Any, TypeVar, cast

from immure.errors import PolicyError
from immure.steps import await_on
from immure.text import did_you_mean
from immure.tools.calls import Call, Owner

F = TypeVar("F", bound=Callable[..., Any])

#: What agent frameworks pass to a tool beside the model's arguments, by package.
CONTEXTS = {
    "agents": ("RunContextWrapper", "ToolContext"),
    "pydantic_ai": ("RunContext",),
    "mcp": ("Context",),
    "fastmcp": ("Context",),
    "langchain": ("ToolRuntime",),
    "langgraph": ("ToolRuntime",),
    "google": ("ToolContext",),
}


class Offered:
    """A function as it was given to `task.tool`, so that code inside the wall can call it too."""

    def __init__(self, function: Callable[..., Any], ambient: Collection[str]) -> None:
        self.function, self.ambient = function, (ambient,) if isinstance(ambient, str) else tuple(ambient)

    def for_caller(self, gone: Callable[[], object]) -> Callable[..., Any]:
        """`gone` says when nobody wants the result any more."""
        return self.function


def guard(function: F, owner: Owner, name: str | None, ambient: Collection[str]) -> F:
    guarded = _Guarded(function, owner, name, [ambient] if isinstance(ambient, str) else ambient)
    inner = function if inspect.isroutine(function) or isinstance(function, functools.partial) else function.__call__  # type: ignore[operator]

    def admit(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Call, Callable[[], Any]]:
        call, run = guarded.prepare(args, options)
        call.begin(owner.gate.decide(call.request, call.verdict, call.charge, owner.gone or bool))
        return call, run

    def blocking(*args: Any, **options: Any) -> Any:
        call, run = admit(args, options)
        with _ending(call):
            call.took(result := run())
        return result

    def yielding(*args: Any, **options: Any) -> Generator[Any, Any, Any]:
        call, run = admit(args, options)
        with _ending(call):
            return (yield from _relayed(run(), call.took))

    async def admitted(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Call, Callable[[], Any]]:
        call, run = guarded.prepare(args, options)
        call.begin(await await_on(owner.gate.deciding(call.request, call.verdict, call.charge, owner.gone or bool)))
        return call, run

    async def awaiting(*args: Any, **options: Any) -> Any:
        call, run = await admitted(args, options)
        with _ending(call):
            call.took(result := await run())
        return result

    async def streaming(*args: Any, **options: Any) -> AsyncIterator[Any]:
        call, run = await admitted(args, options)
        with _ending(call):
            async with contextlib.aclosing(run()) as results:
                async for result in results:
                    call.took(result)
                    yield result

    kinds: tuple[tuple[Callable[[object], bool], Callable[..., Any]], ...] = (
        (inspect.isasyncgenfunction, streaming),
        (inspect.iscoroutinefunction, awaiting),
        (inspect.isgeneratorfunction, yielding),
    )
    wrapper: Any = functools.wraps(function)(next((each for fits, each in kinds if fits(inner)), blocking))
    wrapper.__name__, wrapper.__signature__ = guarded.name, guarded.signature
    return cast(F, wrapper)


def _relayed(results: Generator[Any, Any, Any], took: Callable[[object], None]) -> Generator[Any, Any, Any]:
    """`yield from`, with a look at each result."""
    resume: Callable[[Any], Any] = results.send
    reply = None
    with contextlib.closing(results):
        while True:
            try:
                took(result := resume(reply))
            except StopIteration as finished:
                return finished.value
            try:
                resume, reply = results.send, (yield result)
            except Exception as error:
                resume, reply = results.throw, error


@contextlib.contextmanager
def _ending(call: Call) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        call.end(None if isinstance(error, GeneratorExit) else error)
        raise
    call.end(None)


class _Guarded:
    def __init__(self, function: Callable[..., Any], owner: Owner, name: str | None, ambient: Collection[str]) -> None:
        self._function, self._owner, self._ambient = function, owner, frozenset(ambient)
        self.signature = inspect.signature(function)
        self.name: str = name or getattr(getattr(function, "func", function), "__name__", "")
        if not self.name:
            raise TypeError("this callable has no name; give one, as in `task.tool(function, name=...)`")
        parameters = self.signature.parameters
        if _is_in_a_class(function):  # A method that is wrapped there must act on its object, not a copy.
            self._ambient |= {"self", "cls"}.intersection(list(parameters)[:1])
        self._names = dict.fromkeys(parameters)
        self._usual = {each.name: each.default for each in parameters.values() if each.default is not each.empty}
        self._positional = [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._is_simple = all(
            each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters.values()
        )
        self._rest = next((each.name for each in parameters.values() if each.kind is each.VAR_KEYWORD), None)
        named = parameters.keys() - {self._rest}
        if not self._rest and (unknown := self._ambient - named):
            raise TypeError(f"`ambient` names `{min(unknown)}`, which {self.name} does not take")
        for layer in owner.gate.scope.layers:
            for each in tool.kinds() if (tool := layer.policy.tools.get(self.name)) else ():
                place = f"{layer.policy.source or 'policy'}: tools.{self.name}"
                if each in self._ambient:
                    raise PolicyError(f"{place}: `{each}` is checked, so it cannot be ambient")
                if each not in named and not self._rest:
                    raise PolicyError(f"{place}: the function has no argument `{each}`{did_you_mean(each, named)}")

    def prepare(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Call, Callable[[], Any]]:
        """The call, and what runs the function on its checked values."""
        self._owner.require_ours()
        if self._owner.gone and (
            given_names := self._ambient & self.signature.bind_partial(*args, **options).arguments.keys()
            | self._ambient & options.keys()
        ):
            raise TypeError(f"`{min(given_names)}` is not checked, so it cannot be given from inside the wall")
        if self._is_simple and len(args) <= len(self._positional):
            given = dict(zip(self._positional, args, strict=False), **options)
            if len(given) == len(args) + len(options) and (given := self._usual | given).keys() == self._names.keys():
                return self._prepare_simply({name: given[name] for name in self._names})
        bound = self.signature.bind(*args, **options)
        bound.apply_defaults()
        rest = bound.arguments.get(self._rest or "", {})
        named = {name: value for name, value in bound.arguments.items() if name != self._rest}
        if twice := rest.keys() & named.keys():
            raise TypeError(f"{self.name} got two values for `{min(twice)}`")
        chosen = {name: value for name, value in (named | rest).items() if not self._is_ambient(name, value)}
        call = Call(self._owner, self.name, chosen, self._usual.values())

        def run() -> Any:
            for name, value in call.values.items():
                (rest if name in rest else bound.arguments)[name] = value
            return self._function(*bound.args, **bound.kwargs)

        return call, run

    def _prepare_simply(self, given: dict[str, Any]) -> tuple[Call, Callable[[], Any]]:
        """`Signature.bind` would take a fifth of a call's time."""
        chosen = {name: value for name, value in given.items() if not self._is_ambient(name, value)}
        call = Call(self._owner, self.name, chosen, self._usual.values())

        def run() -> Any:
            values = given | call.values
            return self._function(*[values.pop(name) for name in self._positional], **values)

        return call, run

    def _is_ambient(self, name: str, value: object) -> bool:
        return name in self._ambient or _is_context(type(value))


def _is_in_a_class(function: object) -> bool:
    return inspect.isfunction(function) and function.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"])


def _is_context(kind: type) -> bool:
    module = kind.__module__
    return module != "builtins" and kind.__name__.partition("[")[0] in CONTEXTS.get(module.partition(".")[0], ())
