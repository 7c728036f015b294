"""Gold answers: the forms that they take, and how a right reply would be written."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from kit.core.episodes import Row

Function = TypeVar("Function", bound=Callable[..., Any])


def accepted(gold: Any) -> list[Any]:
    """The right answers in a cell: a list holds alternatives, and a blank holds none."""
    golds = gold if isinstance(gold, list | tuple) else [gold]
    return [one for one in golds if one is not None and one == one and str(one).strip()]


def best(verdicts: Iterable[bool | None]) -> float | None:
    """1 if any alternative is met, 0 if none is, and None if there was no usable gold to judge by."""
    return max((float(verdict) for verdict in verdicts if verdict is not None), default=None)


def right_reply(write: Callable[[Any, Row], str]) -> Callable[[Function], Function]:
    """Give a reward the attribute `gold_reply(row)`, from a function of the row's first gold answer and the row."""

    def gold_reply(row: Row) -> str:
        golds = accepted(row.get("answer"))
        return write(golds[0], row) if golds else ""

    def decorate(function: Function) -> Function:
        vars(function)["gold_reply"] = gold_reply
        return function

    return decorate


def gold_reply(function: Callable[..., Any], row: Row) -> str | None:
    """A reply that earns a built-in reward on this row, also through a partial; None for any other function."""
    if isinstance(function, functools.partial):
        return gold_reply(function.func, row | function.keywords)
    write = getattr(function, "gold_reply", None)
    return write(row) if write else None
