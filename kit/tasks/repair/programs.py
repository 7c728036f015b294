"""A small project with faults to seed in it, and the inputs that test it.

A source holds its files, each under a line `## name.py`. `«right¦wrong¦wrong»` marks a place that can be broken.
"""

import random
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

# Makes one argument of a call: a JSON value.
Draw = Callable[[random.Random], Any]

MAIN = "main.py"
CALLS_A_TEST = 100
_MARK = re.compile("«(.*?)»", re.S)


@dataclass(frozen=True)
class Fault:
    path: str
    function: str
    wrong: str


@dataclass(frozen=True)
class Test:
    """One function, which passes only if it answers every one of these calls as the right program does."""

    path: str
    function: str
    calls: list[list[Any]]


class Program:
    """`inputs` gives, for each function, how to draw each of its arguments."""

    def __init__(self, name: str, source: str, **inputs: Sequence[Draw]) -> None:
        self.name, self.inputs = name, inputs
        _, *pieces = re.split(r"^## (\S+)\n", source, flags=re.M)
        self._marked = {path: text.strip() + "\n" for path, text in zip(pieces[::2], pieces[1::2], strict=True)}

    @cached_property
    def faults(self) -> list[Fault]:
        """In the order written. A row names them by their places in this list."""
        return [
            Fault(path, re.findall(r"^def (\w+)", text[: mark.start()], re.M)[-1], wrong)
            for path, text in self._marked.items()
            for mark in _MARK.finditer(text)
            for wrong in mark[1].split("¦")[1:]
        ]

    @cached_property
    def tests(self) -> list[Test]:
        return [
            Test(path, function, self._calls(function))
            for path, text in self._marked.items()
            for function in re.findall(r"^def (\w+)", text, re.M)
        ]

    def files(self, faults: Collection[int] = ()) -> dict[str, str]:
        """The project with these faults. With none, it is right."""
        numbers = count()

        def fill(mark: re.Match[str]) -> str:
            right, *wrongs = mark[1].split("¦")
            seeded = [wrong for wrong in wrongs if next(numbers) in faults]
            return seeded[0] if seeded else right

        return {path: _MARK.sub(fill, text) for path, text in self._marked.items()}

    def _calls(self, function: str) -> list[list[Any]]:
        rng = random.Random(f"{self.name} {function}")
        drawn = [[draw(rng) for draw in self.inputs[function]] for _ in range(CALLS_A_TEST)]
        return list({repr(call): call for call in drawn}.values())


def number(least: int, most: int) -> Draw:
    return lambda rng: rng.randint(least, most)


def one_of(*values: Any) -> Draw:
    return lambda rng: rng.choice(values)


def word(words: str) -> Draw:
    return one_of(*words.split())


def many(item: Draw, least: int = 0, most: int = 6) -> Draw:
    return lambda rng: [item(rng) for _ in range(rng.randint(least, most))]


def ordered(items: Draw) -> Draw:
    return lambda rng: sorted(items(rng))


def joined(items: Draw, between: str = "") -> Draw:
    return lambda rng: between.join(map(str, items(rng)))


def text(alphabet: str, least: int = 0, most: int = 8) -> Draw:
    return joined(many(one_of(*alphabet), least, most))


def record(*fields: Draw) -> Draw:
    return lambda rng: [field(rng) for field in fields]


def table(key: Draw, value: Draw, least: int = 0, most: int = 4) -> Draw:
    return lambda rng: dict(many(record(key, value), least, most)(rng))
