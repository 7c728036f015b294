"""TRL's `tools=` and `environment_factory=`, as an environment: it runs a reply's calls, and ends at one with none."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kit.core.blame import may_pass
from kit.core.episodes import Message, Observation, Row, Step, as_messages
from kit.core.errors import KitError
from kit.core.images import with_images
from kit.core.redaction import redact
from kit.core.waiting import call_all, resolved
from kit.data.chats import are_parts
from kit.envs.calls import Call, read_calls
from kit.envs.schemas import Schema, Tool, holds_functions, listed_tools, name_of, schema_of

Factory = Callable[[], Any]

TOOL_SECONDS = 60.0
MOST_THREADS = 64
_NOT_TOOLS = ("reset", "get_reward", "expert")
# How `signal`, sqlite3 and Playwright refuse to work in another thread. A tool may raise this, or return it.
_WRONG_THREAD = re.compile(r"only works in main thread|only be used in that same thread|switch to a different thread")


class Toolbox:
    """A task's functions and environment classes."""

    def __init__(
        self,
        tools: Iterable[Tool] | Mapping[str, Tool] | None,
        factory: Factory | Mapping[str, Factory] | None,
        seconds: float | None = None,
    ) -> None:
        self.seconds = seconds or TOOL_SECONDS
        self.functions: dict[str, Tool] = dict(tools) if isinstance(tools, Mapping) else {}
        if not isinstance(tools, Mapping):
            for tool in [tools] if callable(tools) else tools or ():
                if self.register(tool) != name_of(tool):
                    raise KitError(f'Two tools are named "{name_of(tool)}". Rename one.')
        # By the name in the column "environment". A single factory has the name "".
        self.factories = dict(factory) if isinstance(factory, Mapping) else {"": factory} if factory else {}
        if not all(map(callable, self.factories.values())):
            raise KitError("Each episode needs its own environment: pass environment_factory a class, not an instance.")
        for own in self.factories.values():
            refuse_arguments(own, "environment_factory")
        # The names of the tools that have refused to run in another thread.
        self.main_thread: set[str] = set()

    def register(self, tool: Tool) -> str:
        """The key by which a row can name this function."""
        if not callable(tool):
            raise KitError(f'A tool is a function, not {tool!r:.60}. To show schemas, put them in a "tools" column.')
        known = next((key for key, function in self.functions.items() if function == tool), None)
        name = name_of(tool)
        key = known or (name if name not in self.functions else f"{name}#{len(self.functions)}")
        self.functions[key] = tool
        return key

    def storable(self, row: Row) -> Row:
        """The row, with keys in place of any functions in its column "tools"."""
        if not holds_functions(row):
            return row
        return {**row, "tools": [self.register(tool) if callable(tool) else tool for tool in listed_tools(row) or ()]}

    def keyed(self, row: Row) -> Row:
        """As `storable`, for a row that comes after training. A new function would be offered to other rows too."""
        if not holds_functions(row):
            return row
        for tool in listed_tools(row) or ():
            if callable(tool) and tool not in self.functions.values():
                raise KitError(
                    f'The function {name_of(tool)} in a row\'s "tools" is not one that the task was given. '
                    f"Choose among those: {', '.join(self.functions)}."
                )
        return self.storable(row)

    def instance(self, row: Row) -> Any:
        name = "" if "" in self.factories else row.get("environment")
        if self.factories and name not in self.factories:
            raise KitError(f'A row\'s "environment" is {name!r}. Name one of {", ".join(self.factories)} there.')
        return self.factories[str(name)]() if self.factories else None

    def offered(self, row: Row, instance: Any) -> list[tuple[Tool, Schema]]:
        """The tools that this row's episode may call: all, or those in its column "tools"."""
        available = self.functions | (methods := _methods(instance))
        if twice := self.functions.keys() & methods.keys():
            raise KitError(f'"{min(twice)}" is both in tools= and a method of {type(instance).__name__}. Rename one.')
        if (listed := listed_tools(row)) is None:
            return [(tool, schema_of(tool)) for tool in available.values()]
        offered = []
        for entry in listed:
            key = entry if isinstance(entry, str) else str(schema_of(entry)["function"].get("name"))
            if key not in available:
                raise KitError(
                    f'A row offers the tool "{key:.60}", which has no function. Add one of that name to tools=, or '
                    f'rename the column "tools" if it holds something else. The cell holds {row["tools"]!r:.200}.'
                )
            offered.append((available[key], schema_of(available[key] if isinstance(entry, str) else entry)))
        return offered

    def schemas(self, row: Row) -> list[Schema]:
        instance = self.instance(row)
        try:
            return [schema for _, schema in self.offered(row, instance)]
        finally:
            _close(instance)

    def own_rewards(self) -> dict[str, Callable[..., Any]]:
        """A reward for each class that has `get_reward`. As in TRL, one instance of each is made to look at."""
        rewards: dict[str, Callable[..., Any]] = {}
        for factory in self.factories.values():
            instance = factory()
            _close(instance)
            if not callable(getattr(instance, "reset", None)):
                raise KitError(f"{type(instance).__name__} has no method reset(**row). Add one, which may return None.")
            if hasattr(instance, "get_reward"):
                rewards[type(instance).__name__] = functools.partial(own_reward, kind=type(instance).__name__)
        return rewards


def refuse_arguments(factory: Factory, name: str) -> None:
    try:
        # A built-in class has no signature.
        with suppress(ValueError):
            inspect.signature(factory).bind()
    except TypeError as error:
        raise KitError(f"{name} is called with no arguments, but is {error}. Pass {name}=lambda: MyEnv(...).") from None


def own_reward(env: Any, kind: str) -> Any:
    return env.get_reward() if type(env).__name__ == kind else None


@dataclass(eq=False)
class _Job:
    call: Call
    tool: Tool | None
    # Jobs of one wave run side by side.
    wave: int = 0
    outcome: Any = None

    def __call__(self) -> Any:
        if self.call.error or self.tool is None:
            raise ValueError(self.call.error or f"Tool {self.call.name} not found.")
        return self.tool(**self.call.arguments)


class ListResult(str):
    """The model reads a list as text, and TRL's rewards expect the list itself."""

    value: list[Any]


class ToolEnv:
    """One episode. Attributes that it lacks are those of `instance`, which the factory made."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox = toolbox
        self.instance: Any = None
        self._open = False
        self.chat_tools: list[Schema] = []
        self._functions: dict[str, Tool] = {}
        self._done: list[_Job] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("instance"), name)

    def reset(self, row: Row) -> Observation:
        self.close()
        self.instance, self._open = self.toolbox.instance(row), True
        offered = self.toolbox.offered(row, self.instance)
        self.chat_tools = [schema for _, schema in offered]
        self._functions = {schema["function"]["name"]: tool for tool, schema in offered}
        *earlier, last = as_messages(with_images(row) if row.get("prompt") else "")
        if self.instance is not None:
            columns = {k: v for k, v in row.items() if k != "environment" or "" in self.toolbox.factories}
            last = last | {"content": _joined(last["content"], _reset(self.instance, columns))}
        if not (earlier or last["content"]):
            raise KitError(
                f'The model would be shown nothing: the row has no "prompt", and reset returned no text. Its columns '
                f"are {list(row)}. Name one with kit.load_rows(rows, prompt=...), or return the problem from reset."
            )
        return [*earlier, last]

    def step(self, reply: str) -> Step:
        if self._done is None:
            run_tools([self], [reply], MOST_THREADS)
        jobs, self._done = self._done, None
        if not jobs:
            return Step(done=True)
        errors = sum(isinstance(job.outcome, Exception) for job in jobs)
        return Step([_result(job) for job in jobs], info={"tool_calls": len(jobs), "tool_errors": errors})

    def expert(self) -> str | None:
        return resolved(self.instance.expert()) if hasattr(self.instance, "expert") else None

    def close(self) -> None:
        was_open, self._open = self._open, False
        if was_open:
            _close(self.instance)

    def jobs_for(self, reply: str) -> list[_Job]:
        """The next `step` takes their outcomes. An instance's methods share its state, so they keep their order."""
        jobs = self._done = [_Job(call, self._functions.get(call.name)) for call in read_calls(reply)]
        for wave, job in enumerate(job for job in jobs if job.call.name not in self.toolbox.functions):
            job.wave = wave
        return jobs


def run_tools(envs: Sequence[Any], replies: Sequence[str], threads: int | None) -> None:
    """Run the calls of many episodes side by side, ahead of their steps."""
    jobs = [job for env, reply in zip(envs, replies, strict=True) for job in env.jobs_for(reply)]
    for _, group in itertools.groupby(sorted(jobs, key=lambda job: job.wave), lambda job: job.wave):
        wave, toolbox = list(group), envs[0].toolbox
        threaded = [job for job in wave if threads != 1 and job.call.name not in toolbox.main_thread]
        for job, outcome in zip(threaded, call_all(threaded, toolbox.seconds, threads), strict=True):
            job.outcome = outcome
        misplaced = [job for job in threaded if _WRONG_THREAD.search(str(job.outcome))]
        toolbox.main_thread.update(job.call.name for job in misplaced)
        here = [job for job in wave if job in misplaced or job not in threaded]
        for job, outcome in zip(here, call_all(here, toolbox.seconds), strict=True):
            job.outcome = outcome
        for job in wave:
            if type(job.outcome) is TimeoutError:
                job.outcome = TimeoutError(
                    f"the tool {job.call.name} timed out ({job.outcome}). Mend it, or raise the task's timeout="
                )
            # Now, as a tool may return state that the next one changes.
            job.outcome = job.outcome if isinstance(job.outcome, Exception) else _shown(job.outcome)


def _methods(instance: Any) -> dict[str, Tool]:
    # Looked up on the class, as a property may not work before the reset.
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isroutine) if not name.startswith("_")]
    methods = {name: getattr(instance, name) for name in names if name not in _NOT_TOOLS}
    return {name: method for name, method in methods.items() if inspect.ismethod(method) and not _is_cleanup(method)}


def _reset(instance: Any, columns: Row) -> Any:
    try:
        inspect.signature(instance.reset, follow_wrapped=False).bind(**columns)
    except TypeError as error:
        raise KitError(
            f"{type(instance).__name__}.reset gets each of the row's columns, {list(columns)}, by name: {error}. "
            "Take those that it needs as parameters, and the rest as **columns."
        ) from None
    return resolved(instance.reset(**columns))


def _is_cleanup(method: Any) -> bool:
    """`close(ticket)` is a tool."""
    return getattr(method, "__name__", "") == "close" and not inspect.signature(method).parameters


def _close(instance: Any) -> None:
    if _is_cleanup(getattr(instance, "close", None)):
        resolved(instance.close())
        return
    # TRL reuses its instances, so environments written for it never give up their sessions on a server.
    for held in getattr(instance, "__dict__", {}).values():
        if any(kind.__name__ in ("EnvClient", "SyncEnvClient") for kind in type(held).__mro__):
            resolved(held.close())


def _joined(content: Any, shown: Any) -> Any:
    """The prompt's last message, with what `reset` returned."""
    if shown is None or (isinstance(content, str) and isinstance(shown, str)):
        return content + (shown or "") if isinstance(content, str) else content
    if not isinstance(shown, str | list):
        raise KitError(f"reset returned {shown!r:.60}. Return text to add to the prompt, or None.")
    return [
        part for own in (content, shown) for part in ([{"type": "text", "text": own}] if isinstance(own, str) else own)
    ]


def _result(job: _Job) -> Message:
    content = job.outcome
    if isinstance(content, Exception):
        if isinstance(content, KitError) or may_pass(content):
            raise content
        content = _shown({"error": redact(str(content)) or type(content).__name__})
    return {"role": "tool", "name": job.call.name, "content": content}


def _shown(outcome: Any) -> Any:
    if are_parts(outcome):
        return list(outcome)
    # No tokenizer takes half a surrogate pair, which a file's name may hold.
    text = str(outcome).encode(errors="backslashreplace").decode()
    if isinstance(outcome, list):
        text = ListResult(text)
        text.value = list(outcome)
    return text
