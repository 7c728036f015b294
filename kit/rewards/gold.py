"""Gold answers: the forms that they take, and how to write one so that a task's rewards accept it."""

import functools
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from kit.core.actions import content_text
from kit.core.episodes import Row, Step, as_messages
from kit.core.errors import KitError
from kit.rewards.final import stated_answer

Function = TypeVar("Function", bound=Callable[..., Any])

ROWS_TRIED = 8
JUNK = "qzv lorem ipsum !!"
# A user's own reward expects the answer in some wrapping. These are the usual ones; it or the prompt may name tags.
WRAPPINGS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "Answer: {}", "#### {}", '{{"answer": "{}"}}')
# A length penalty alone should not make one reply the better.
SLACK = 0.02


def accepted(gold: Any, objects: bool = False) -> list[Any]:
    """The right answers in a cell: a list holds alternatives, and a blank holds none."""
    golds = gold if isinstance(gold, list | tuple) else [gold]
    if not objects and (nested := next((one for one in golds if isinstance(one, dict)), None)):
        likely = next((name for name in nested if re.search("text|truth|value|answer$", str(name))), next(iter(nested)))
        raise KitError(
            f"The gold answer is an object with {', '.join(map(repr, nested))}. Name the part to compare with dots, "
            f'as in kit.load_rows(..., answer="ITS_COLUMN.{likely}").'
        )
    return [one for one in golds if one is not None and one == one and str(one).strip()]


def best(verdicts: Iterable[float | None]) -> float | None:
    """The score against the closest alternative, and None if there was no usable gold to judge by."""
    return max((float(verdict) for verdict in verdicts if verdict is not None), default=None)


def matcher(write: Callable[[Any, Row], str]) -> Callable[[Function], Function]:
    """Mark a reward that gives 1 to a right reply, and give it the attribute `gold_reply(row)`."""

    def gold_reply(row: Row) -> str:
        golds = accepted(row.get("answer"), objects=True)
        return write(golds[0], row) if golds else ""

    def decorate(function: Function) -> Function:
        vars(function)["gold_reply"] = gold_reply
        return function

    return decorate


def is_matcher(function: Callable[..., Any]) -> bool:
    """Whether this is a built-in reward whose 1 means success, or a partial of one."""
    return is_matcher(function.func) if isinstance(function, functools.partial) else hasattr(function, "gold_reply")


def gold_reply(function: Any, row: Row) -> str | None:
    """The row's answer as a matcher would have it written; None for any other function."""
    if isinstance(function, functools.partial):
        return gold_reply(function.func, row | function.keywords)
    return function.gold_reply(row) if is_matcher(function) else None


def texts_in(code: Any) -> Iterator[str]:
    """The strings that are written in a function, as "tests" is in `kwargs["tests"]`."""
    code = getattr(getattr(code, "func", code), "__code__", code)
    for constant in code.co_consts if isinstance(code, CodeType) else ():
        yield from [constant] if isinstance(constant, str) else texts_in(constant)


def prompt_text(row: Row) -> str:
    return " ".join(content_text(message.get("content")) for message in as_messages(row["prompt"]))


class Form(NamedTuple):
    """A way to write an answer: whole, or only the final answer of a worked solution, inside a wrapping."""

    wrapping: str = "{}"
    final: bool = False

    def __call__(self, answer: str) -> str:
        return self.wrapping.format(stated_answer(answer) if self.final else answer)


class Gold:
    """The right replies of a one-turn task. A column called `answer` proves nothing until the rewards pay for it."""

    def __init__(
        self,
        rows: list[Row],
        functions: Sequence[Callable[..., Any]],
        grade: Callable[[list[Row], list[str]], Sequence[Step | None]],
        allows: Callable[[Row, str], bool],
    ) -> None:
        self._rows, self._functions, self._grade, self._allows = rows, functions, grade, allows
        self._matcher = next(filter(is_matcher, functions), None)

    def written(self, row: Row) -> str | None:
        """The row's answer as text. No reward is asked."""
        if not accepted(answer := row.get("answer"), objects=True):
            return None
        if self._matcher:
            return gold_reply(self._matcher, row) or None
        return answer if isinstance(answer, str) else json.dumps(answer, default=str)

    def wrong(self, row: Row) -> str:
        """Another row's answer, which is wrong here but has the right shape."""
        own = self.written(row)
        return next((other for other in map(self.written, self._sample) if other and other != own), JUNK)

    def reply(self, row: Row) -> str | None:
        """A reply that the rewards accept for this row, or None."""
        if self.written(row) is None or self.form is None:
            return None
        [(right, margin)] = self._tried([row], self.form)
        # Where the outcome is known it decides, as the other row's answer may be right here too.
        if right is None or not (margin > 0 if right.success is None else right.success):
            return None
        return self.form(str(self.written(row)))

    @functools.cached_property
    def form(self) -> Form | None:
        """The form in which the rewards best tell right answers from wrong ones, either way round, if they ever do."""
        rows = self._sample[:ROWS_TRIED]
        if not rows:
            return None
        named = " ".join([*(text for call in self._functions for text in texts_in(call)), prompt_text(rows[0])])
        tags = [f"<{tag}>{{}}</{tag}>" for tag in dict.fromkeys(re.findall(r"</(\w+)>", named))][-6:]
        worked = any(stated_answer(answer := str(self.written(row))) != answer.strip() for row in rows)
        finals = (False, True) if worked and not self._matcher else (False,)
        merits = {}
        for form in [Form(wrapping, final) for final in finals for wrapping in dict.fromkeys([*WRAPPINGS, *tags])]:
            try:
                tried = [(right, margin) for right, margin in self._tried(rows, form) if right]
            except KitError:  # A reward may crash on a wrapping that is not its own.
                continue
            if tried and (telling := round(fmean(margin != 0 for _, margin in tried), 1)):
                rewards = [(bool(right.success), right.reward) for right, _ in tried]
                merits[form] = (telling >= 0.5, *map(fmean, zip(*rewards, strict=True)))
        return max(merits, key=merits.__getitem__, default=None)

    @functools.cached_property
    def _sample(self) -> list[Row]:
        answered = [row for row in self._rows if row.get("answer") is not None]
        return [row for row in random.Random(0).sample(answered, min(200, len(answered))) if self.written(row)]

    def _tried(self, rows: list[Row], form: Form) -> list[tuple[Step | None, float]]:
        """What each row's gold earns, and by how much that beats a wrong answer. The grammar's bars are kept."""
        pairs = [(row, form(str(answer))) for row in rows for answer in (self.written(row), self.wrong(row))]
        allowed = [pair for pair in pairs if self._allows(*pair)]
        graded = iter(self._grade([row for row, _ in allowed], [reply for _, reply in allowed]) if allowed else [])
        steps = [next(graded) if self._allows(*pair) else None for pair in pairs]
        tried = []
        for right, wrong in zip(steps[::2], steps[1::2], strict=True):
            margin = right.reward - (wrong.reward if wrong else 0.0) if right else 0.0
            tried.append((right, margin if right and abs(margin) > SLACK * abs(right.reward) else 0.0))
        return tried
