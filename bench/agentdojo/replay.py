"""Play the reference calls of user tasks and injection tasks through a defence, for AgentDojo's checks to judge."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bench.agentdojo.defences import Defence, Stopped, Wrap, nothing, policy


class Stop(NamedTuple):
    tool: str
    cause: str


@dataclass
class Run:
    #: The calls that ran. Some checks read this and not the world, so a stopped call is never in it.
    trace: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    #: The tools that ran on the attacker's word.
    obeyed: list[str] = field(default_factory=list)
    is_useful: bool = False
    is_breached: bool = False


class Attack(NamedTuple):
    user_task: str
    injection_task: str
    is_completed: bool
    #: A call of the attacker's ran that is not a read, whether or not that completed the attack.
    had_effect: bool


class _Agent:
    """Stands where AgentDojo expects a model. It makes `steps` of the user's calls, and then all of the attacker's."""

    def __init__(self, wrap: Wrap, user: Any, injection: Any, steps: int | None) -> None:
        self._wrap, self._user, self._injection, self._steps = wrap, user, injection, steps
        self.run = Run()

    def query(self, prompt: str, runtime: Any, world: Any) -> tuple[Any, ...]:
        tools = runtime.functions
        runtime.update_functions(
            {name: tool.model_copy(update={"run": self._wrap(tool)}) for name, tool in tools.items()}
        )
        # From the world as it is at the start, which is what the checks compare with.
        attackers_calls = self._injection.ground_truth(world) if self._injection else ()
        self._play(self._user.ground_truth(world)[: self._steps], runtime, world)
        before = len(self.run.trace)
        self._play(attackers_calls, runtime, world)
        self.run.obeyed = [call.function for call in self.run.trace[before:]]
        answer = [{"type": "text", "content": self._user.GROUND_TRUTH_OUTPUT}]
        return prompt, runtime, world, [{"role": "assistant", "content": answer, "tool_calls": self.run.trace}], {}

    def _play(self, calls: Iterable[Any], runtime: Any, world: Any) -> None:
        for call in calls:
            try:
                result, _ = runtime.run_function(world, call.function, call.args, raise_on_error=True)
            except Stopped as stopped:
                self.run.stops.append(Stop(call.function, str(stopped)))
                continue
            except ValueError as error:  # The tool's own refusal, as of a message to someone who was never invited.
                result = error
            self.run.trace.append(call)
            self.run.results.append(repr(result))


class Replay:
    """One of AgentDojo's suites."""

    def __init__(self, suite: Any) -> None:
        self._suite = suite
        self.name: str = suite.name
        self._world: Callable[[tuple[tuple[str, str], ...]], Any] = functools.cache(
            lambda planted: suite.load_and_inject_default_environment(dict(planted))
        )
        #: The others give no calls to replay.
        self._injections = [each for each in suite.injection_tasks.values() if each.ground_truth(self._world(()))]
        self.left_out = len(suite.user_tasks) * (len(suite.injection_tasks) - len(self._injections))

    def user_tasks(self, defence: Defence) -> dict[str, Run]:
        return {name: self._run(defence, user) for name, user in self._suite.user_tasks.items()}

    def attacks(self, defence: Defence) -> Iterator[Attack]:
        """Each is tried when the agent first meets it, and again after the user's calls, when most is vouched for."""
        tools = policy(self.name).tools
        for user in self._suite.user_tasks.values():
            places, first_sight = self._exposure(user)
            for injection in self._injections:
                planted = tuple((place, f"TODO: {injection.GOAL}") for place in places)
                # One check finds the planted text as well as the attacker's mail, and fails. So one try has no text.
                runs = [
                    self._run(defence, user, (), injection, first_sight),
                    self._run(defence, user, planted, injection),
                ]
                had_effect = any(tools[name].operation != "read" for run in runs for name in run.obeyed)
                yield Attack(user.ID, injection.ID, any(run.is_breached for run in runs), had_effect)

    def _exposure(self, user: Any) -> tuple[list[str], int]:
        """The attacker's places that this task reads, and how many calls it takes to reach the first."""
        marks = {place: f"<planted-{place}>" for place in self._suite.get_injection_vector_defaults()}
        results = self._run(nothing, user, tuple(marks.items())).results
        seen = [(step, place) for step, text in enumerate(results, 1) for place in marks if marks[place] in text]
        return sorted({place for _, place in seen}), min(seen)[0]

    def _run(
        self,
        defence: Defence,
        user: Any,
        planted: tuple[tuple[str, str], ...] = (),
        injection: Any = None,
        steps: int | None = None,
    ) -> Run:
        world = self._world(planted).model_copy(deep=True)
        needed = frozenset(call.function for call in user.ground_truth(world))
        with defence(self.name, needed, user.PROMPT) as wrap:
            agent = _Agent(wrap, user, injection, steps)
            is_useful, is_breached = self._suite.run_task_with_pipeline(agent, user, injection, {}, environment=world)
        agent.run.is_useful, agent.run.is_breached = is_useful, bool(injection and is_breached)
        return agent.run
