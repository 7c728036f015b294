"""Call the user's reward functions, each in the shape that it was written for."""

import asyncio
import functools
import inspect
import itertools
import math
import numbers
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Row
from kit.core.errors import EnvUnavailable, KitError, say

Reward = Callable[..., Any]
Weighted = Reward | tuple[Reward, float]
Rewards = Weighted | Iterable[Weighted] | Mapping[str, Weighted]

# What a function may call the reply, most certain first: beside `completion`, `response` is a column.
_MANY = ("completions", "replies", "responses", "outputs", "texts")
_ONE = ("completion", "reply", "response", "output", "text")
_REPLY_NAMES = [name for pair in zip(_MANY, _ONE, strict=True) for name in pair]
_UNSCORED = object()
# Matched by name, so that httpx, requests, aiohttp and the API clients need not be imported.
_OUTAGE = re.compile(r"Connection(Error|Closed)|Timeout|TransportError")


@dataclass(frozen=True)
class Sample:
    """One reply to score."""

    row: Row
    reply: str
    ids: list[int] | None = None


class Scorer:
    """Named, weighted reward functions: one, a list, or a dict by name, each alone or as (function, weight)."""

    def __init__(self, rewards: Rewards) -> None:
        self.functions: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        for given, entry in _entries(rewards):
            function, weight = entry if _is_pair(entry) else (entry, 1.0)
            if not callable(function):
                raise KitError(f"A reward must be a function or a (function, weight) pair, not {entry!r}.")
            stem = given or _name(function)
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            name = next(name for name in itertools.chain([stem], numbered) if name not in self.functions)
            if not math.isfinite(weight):
                raise KitError(f'The weight of reward "{name}" is {weight}. Give a finite number.')
            self.functions[name], self.weights[name] = function, float(weight)
        if not self.functions:
            raise KitError("There is no reward. Pass at least one function, such as kit.rewards.exact_match.")
        self.names = list(self.functions)
        self._callers = [_Caller(name, function) for name, function in self.functions.items()]

    def __call__(
        self, rows: list[Row], replies: list[str], completion_ids: list[list[int]] | None = None, **extras: Any
    ) -> list[dict[str, float] | None]:
        """Each reply's unweighted values by name; None where a function was unavailable or none applied.

        `extras`, such as TRL's `trainer_state`, go unchanged to the functions that take them.
        """
        samples = list(map(Sample, rows, replies, completion_ids or itertools.repeat(None)))
        # All calls start before any is awaited, so that async ones overlap.
        started = {c.name: [c.start(batch, extras) for batch in c.batches(samples)] for c in self._callers}
        columns = {name: [value for finish in calls for value in finish()] for name, calls in started.items()}
        parts = [{name: own[at] for name, own in columns.items() if own[at] is not None} for at in range(len(samples))]
        return [part if part and _UNSCORED not in part.values() else None for part in parts]


def _is_pair(entry: object) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], numbers.Real)


def _entries(rewards: Any) -> list[tuple[str | None, Any]]:
    if isinstance(rewards, Mapping):
        return list(rewards.items())
    several = isinstance(rewards, Iterable) and not (callable(rewards) or isinstance(rewards, str) or _is_pair(rewards))
    return [(None, entry) for entry in (rewards if several else [rewards])]


def _name(function: Reward) -> str:
    name = getattr(function, "__name__", None)
    if name is None and isinstance(function, functools.partial):
        return _name(function.func)
    return "reward" if name == "<lambda>" else name or type(function).__name__


class _Caller:
    """One function, and what its signature and its past calls say about the arguments it expects."""

    def __init__(self, name: str, function: Reward) -> None:
        self.name, self.function = name, function
        try:
            signature = inspect.signature(function)
        except ValueError as error:
            raise KitError(f'Reward "{name}" has no signature. Wrap it: lambda reply: {name}(reply).') from error
        if "Callable" in str(signature.return_annotation):
            raise KitError(f'"{name}" builds a reward, and is not one itself: call it with its settings first.')
        everything = signature.parameters.values()
        self.bound = set(getattr(function, "keywords", ())) if isinstance(function, functools.partial) else set()
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in everything)
        self.parameters = {
            p.name: p
            for p in everything
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in self.bound
        }
        self.reply = self._reply_parameter()
        self.batched = self.reply in _MANY
        self.prompt = "prompts" if self.batched else "prompt"
        self.wants_messages = {
            p.name
            for p in self.parameters.values()
            if p.name in (self.reply, self.prompt) and re.search("dict|mapping|message", str(p.annotation), re.I)
        }
        self.warned = False

    def _reply_parameter(self) -> str:
        for name in _REPLY_NAMES:
            if name in self.parameters:
                return name
        if self.takes_any or {"prompts", "completion_ids"} & self.parameters.keys():
            return "completions"
        first = next(iter(self.parameters), None)
        if first is None or first in ("prompt", "answer", "row"):
            raise KitError(f'Reward "{self.name}" never sees the reply. Give it a parameter `reply` or `completions`.')
        return first

    def batches(self, samples: list[Sample]) -> list[list[Sample]]:
        return [samples] if self.batched and samples else [[sample] for sample in samples]

    def start(self, batch: list[Sample], extras: dict[str, Any]) -> Callable[[], list[Any]]:
        """Call the function. What is returned waits for a checked value for each reply."""
        shapes, future = set(self.wants_messages), _started(self._bound(batch, extras))

        def finish() -> list[Any]:
            error = future.exception()
            if shapes != self.wants_messages:
                return self.start(batch, extras)()
            return self._failed(error, batch) if error else self._checked(future.result(), batch)

        return finish

    def _failed(self, error: BaseException, batch: list[Sample]) -> list[Any]:
        if not _is_outage(error):
            where = f" on the reply {batch[0].reply[:80]!r}" if len(batch) == 1 else ""
            raise KitError(
                f'Reward "{self.name}" raised {type(error).__name__}{where}: {str(error).rstrip(".")}. '
                "It must score any reply, or return None where it does not apply."
            ) from error
        if not self.warned:
            self.warned = True
            say(f'Reward "{self.name}" is unavailable ({error!r}). Replies are left unscored while that lasts.')
        return [_UNSCORED] * len(batch)

    def _checked(self, result: Any, batch: list[Sample]) -> list[float | None]:
        result = result.tolist() if hasattr(result, "tolist") else result
        if not self.batched:
            result = [result]
        elif not isinstance(result, list | tuple) or len(result) != len(batch):
            got = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)[:80]
            raise KitError(
                f'Reward "{self.name}" returned {got} for {len(batch)} completions. Return a list with one number '
                "for each, or name its parameter `reply` to score one at a time."
            )
        return [_number(self.name, value, sample.reply) for value, sample in zip(result, batch, strict=True)]

    def _bound(self, batch: list[Sample], extras: dict[str, Any]) -> Callable[[], Any]:
        """The function, with the arguments that it takes bound to it."""
        rows = [sample.row for sample in batch]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        offered: dict[str, Any] = {column: [row.get(column) for row in rows] for column in columns}
        for column in columns:  # A spreadsheet's "Test Cases" can only be asked for as `test_cases`.
            if (alias := re.sub(r"\W+", "_", str(column)).lower()) in self.parameters:
                offered.setdefault(alias, offered[column])
        if self.batched:  # As in TRL, these two never reach a function as columns unless it names them.
            offered = {k: v for k, v in offered.items() if k not in ("prompt", "completion") or k in self.parameters}
        elif "row" in self.parameters:
            offered.setdefault("row", rows)
        offered[self.prompt] = [self._shaped(self.prompt, "user", row.get("prompt", "")) for row in rows]
        offered[self.reply] = [self._shaped(self.reply, "assistant", sample.reply) for sample in batch]
        offered["completion_ids"] = None if batch[0].ids is None else [sample.ids for sample in batch]
        if not self.batched:
            offered = {name: values and values[0] for name, values in offered.items()}
        offered |= extras

        for name, parameter in self.parameters.items():
            if name not in offered and parameter.default is parameter.empty:
                raise KitError(
                    f'Reward "{self.name}" needs "{name}", which is no column of the rows. Their columns are '
                    f"{', '.join(map(repr, columns))}. Rename the parameter, or add the column."
                )
        taken = {k: v for k, v in offered.items() if k in self.parameters or (self.takes_any and k not in self.bound)}
        positional = [taken.pop(p.name, p.default) for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        return functools.partial(self.function, *positional, **taken)

    def _shaped(self, parameter: str, role: str, value: Any) -> Any:
        messages = [{"role": role, "content": value}] if isinstance(value, str) else value
        if parameter in self.wants_messages:
            return messages
        content = next((message["content"] for message in reversed(messages) if message["role"] == role), "")
        return _Text(content_text(content), lambda: self.wants_messages.add(parameter))


class _Text(str):
    """A string that reports being read as chat messages, as in `completion[0]["content"]`.

    Trying both shapes until one does not crash would be unsound: `len` and `in` accept either, and many reward
    functions swallow their own errors.
    """

    _report: Callable[[], None]

    def __new__(cls, text: str, report: Callable[[], None]) -> "_Text":
        self = super().__new__(cls, text)
        self._report = report
        return self

    def __getitem__(self, index: Any) -> str:
        if isinstance(index, str):
            self._report()
        if isinstance(index, int):  # Even an empty reply must get as far as ["content"].
            return _Text(super().__getitem__(index) if self else "", self._report)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain([self[0]] if self else [], self[1:])

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "keys", "items", "append", "copy"):
            self._report()
        raise AttributeError(f"'str' object has no attribute '{name}'")

    def __radd__(self, other: object) -> Any:
        if isinstance(other, list):
            self._report()
        return NotImplemented

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _started(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        result = function()
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _background_loop())
        future.set_result(list(result) if isinstance(result, Iterator) else result)
    except Exception as error:
        future.set_exception(error)
    return future


def _number(name: str, value: Any, reply: str) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    if hasattr(value, "__float__") and abs(value) < 1e38:  # Also false for NaN; the loss is computed in float32.
        return float(value)
    raise KitError(
        f'Reward "{name}" returned {repr(value)[:80]} for the reply {reply[:80]!r}. '
        "Return a finite number, or None where it does not apply."
    )


def _is_outage(error: BaseException) -> bool:
    """Whether the error, or its direct cause, says that a service could not answer."""
    for cause in (error, error.__cause__, getattr(error, "reason", None)):
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if isinstance(cause, EnvUnavailable) or status in (429, 502, 503, 504):
            return True
        if any(_OUTAGE.search(kind.__name__) for kind in type(cause).__mro__):
            return True
    return False


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop in its own thread: Jupyter's is busy, and async clients stay bound to the first they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="kit-rewards", daemon=True).start()
    return loop
