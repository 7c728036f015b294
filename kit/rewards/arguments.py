"""Giving a reward function the arguments that it takes, each in the shape that it was written for."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Message, Observation, Row, bare
from kit.core.errors import KitError

# What a function may call the reply, most certain first: beside `completion`, `response` is a column.
_MANY = ("completions", "replies", "responses", "outputs", "texts")
_ONE = ("completion", "reply", "response", "output", "text")
_REPLY_NAMES = [name for pair in zip(_MANY, _ONE, strict=True) for name in pair]
# A function that takes one of these was written for TRL.
_TRL_NAMES = {"log_metric", "log_extra", "environments"}


@dataclass(frozen=True, eq=False)
class Sample:
    """One reply to score. For an episode, `reply` is its last, and `messages` is all that followed `prompt`."""

    row: Row
    reply: str
    ids: list[int] | None = None
    # Equal for the samples of one row.
    group: int = 0
    prompt: Observation | None = None
    messages: list[Message] | None = None
    env: Any = None
    # What the functions pass to `log_metric` and `log_extra`.
    info: dict[str, Any] = field(default_factory=dict)


class Signature:
    """What a function's parameters and its past calls say about the arguments that it expects."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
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
        # Those whose empty text has been iterated, and was given a letter to tell what the function wanted.
        self.probed: set[str] = set()

    def learned(self) -> tuple[set[str], set[str]]:
        """A call during which this changes is made again."""
        return set(self.wants_messages), set(self.probed)

    def bind(self, batch: list[Sample], extras: dict[str, Any]) -> Callable[[], Any]:
        """The function, with its arguments for these samples."""
        columns = list(dict.fromkeys(column for sample in batch for column in sample.row))
        offered = self._offered(batch, columns)
        if not self.batched:
            offered = {name: values and values[0] for name, values in offered.items()}
        offered |= extras
        offered |= {"log_metric": functools.partial(_log_metric, batch)}
        offered |= {"log_extra": functools.partial(_log_extra, batch)}
        for name, parameter in self.parameters.items():
            if name not in offered and parameter.default is parameter.empty:
                remedy = "Name the answers' column with kit.load_rows(answer=...)" if name == "answer" else ""
                raise KitError(
                    f'Reward "{self.name}" needs "{name}", which is no column of the rows. Their columns are '
                    f"{', '.join(map(repr, columns))}. {remedy or 'Rename the parameter, or add the column'}."
                )
        taken = {k: v for k, v in offered.items() if k in self.parameters or (self.takes_any and k not in self.bound)}
        positional = [taken.pop(p.name, p.default) for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        return functools.partial(self.function, *positional, **taken)

    def _reply_parameter(self) -> str:
        for name in _REPLY_NAMES:
            if name in self.parameters:
                return name
        if self.takes_any or {"prompts", "completion_ids", "environments"} & self.parameters.keys():
            return "completions"
        if "env" in self.parameters:
            return "reply"
        first = next(iter(self.parameters), None)
        if first is None or first in ("prompt", "answer", "row"):
            raise KitError(f'Reward "{self.name}" never sees the reply. Give it a parameter `reply` or `completions`.')
        return first

    def _offered(self, batch: list[Sample], columns: list[str]) -> dict[str, Any]:
        """A list for each name, with an entry for each sample."""
        offered: dict[str, Any] = {column: [sample.row.get(column) for sample in batch] for column in columns}
        for column in columns:  # A spreadsheet's "Test Cases" can only be asked for as `test_cases`.
            if (alias := re.sub(r"\W+", "_", str(column)).lower()) in self.parameters:
                offered.setdefault(alias, offered[column])
        if self.batched:  # As in TRL, these two never reach a function as columns unless it names them.
            offered = {k: v for k, v in offered.items() if k not in ("prompt", "completion") or k in self.parameters}
        if "row" in self.parameters and not self.batched:
            offered.setdefault("row", [sample.row for sample in batch])
        if "groups" in self.parameters:
            offered.setdefault("groups", [sample.group for sample in batch])
        if batch[0].env is not None:
            offered.setdefault("environments" if self.batched else "env", [sample.env for sample in batch])
        offered[self.prompt], offered[self.reply] = map(list, zip(*map(self._shaped, batch), strict=True))
        offered["completion_ids"] = None if batch[0].ids is None else [sample.ids for sample in batch]
        return offered

    def _shaped(self, sample: Sample) -> tuple[Any, Any]:
        """The prompt and the reply, each as text or as messages."""
        written = sample.row.get("prompt") or ""
        prompt = bare(sample.prompt or written)
        # TRL passes both as messages where the prompt is a chat. Text is kept for a function that may have
        # been written for it: one for a task of one turn, which shows no sign of TRL.
        for_trl = sample.prompt or self.reply in self.wants_messages or _TRL_NAMES & self.parameters.keys()
        wanted: Iterable[str] = self.wants_messages
        is_chat = not (written and isinstance(written, str)) or (sample.prompt and self.reply == "completions")
        if self.batched and for_trl and is_chat:
            wanted = (self.prompt, self.reply)
        asked = next((message.get("content") for message in reversed(prompt) if message["role"] == "user"), "")
        completion = sample.messages or [{"role": "assistant", "content": sample.reply}]
        return (
            prompt if self.prompt in wanted else self._text(self.prompt, content_text(asked)),
            completion if self.reply in wanted else self._text(self.reply, sample.reply),
        )

    def _text(self, parameter: str, text: str) -> str:
        kind = _Text if text or parameter in self.probed else _Probe
        return kind(text, self, parameter)


def _log_metric(batch: list[Sample], name: str, value: float) -> None:
    for sample in batch:
        sample.info.setdefault("log_metric", {})[name] = float(value)


def _log_extra(batch: list[Sample], column: str, values: Iterable[Any]) -> None:
    for sample, value in zip(batch, values, strict=False):
        sample.info[column] = value


class _Text(str):
    """A string that reports being read as chat messages, as in `completion[0]["content"]`.

    Trying both shapes until one does not crash would be unsound: `len` and `in` accept either, and many reward
    functions swallow their own errors.
    """

    _signature: Signature
    _parameter: str

    def __new__(cls, text: str, signature: Signature, parameter: str) -> "_Text":
        self = super().__new__(cls, text)
        self._signature, self._parameter = signature, parameter
        return self

    def _report(self) -> None:
        self._signature.wants_messages.add(self._parameter)

    def __getitem__(self, index: Any) -> str:
        if isinstance(index, str):
            self._report()
        if isinstance(index, int):  # Even an empty reply must get as far as ["content"].
            return _Letter(super().__getitem__(index) if self else "", self._signature, self._parameter)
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


class _Probe(_Text):
    """An empty text, such as the last reply of an episode that ends on a call. A loop over it would report nothing."""

    def __iter__(self) -> Iterator[str]:
        self._signature.probed.add(self._parameter)
        return iter([self[0]])


class _Letter(_Text):
    """What stands where a message would."""

    def __contains__(self, key: object) -> bool:
        if key in ("role", "content", "tool_calls"):
            self._report()
        return super().__contains__(str(key))
