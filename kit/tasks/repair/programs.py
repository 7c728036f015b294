"""The programs to mend, from the two YAML files beside this one: their faults, and the inputs that test them."""

import random
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any

from kit.tasks.common import data_file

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


@dataclass(eq=False)
class Program:
    name: str
    # By path. «right¦wrong¦wrong» marks a place that can be broken.
    sources: dict[str, str]
    # For each function, how to `draw` each of its arguments.
    arguments: dict[str, list[dict[str, Any]]]

    @cached_property
    def faults(self) -> list[Fault]:
        """In the order written. A row names them by their places in this list."""
        return [
            Fault(path, re.findall(r"^def (\w+)", text[: mark.start()], re.M)[-1], wrong)
            for path, text in self.sources.items()
            for mark in _MARK.finditer(text)
            for wrong in mark[1].split("¦")[1:]
        ]

    @cached_property
    def tests(self) -> list[Test]:
        return [
            Test(path, function, self._calls(function))
            for path, text in self.sources.items()
            for function in re.findall(r"^def (\w+)", text, re.M)
        ]

    def files(self, faults: Collection[int] = ()) -> dict[str, str]:
        """The project with these faults. With none, it is right."""
        numbers = count()

        def fill(mark: re.Match[str]) -> str:
            right, *wrongs = mark[1].split("¦")
            seeded = [wrong for wrong in wrongs if next(numbers) in faults]
            return seeded[0] if seeded else right

        return {path: _MARK.sub(fill, text) for path, text in self.sources.items()}

    def _calls(self, function: str) -> list[list[Any]]:
        rng = random.Random(f"{self.name} {function}")
        drawn = [[draw(kind, rng) for kind in self.arguments[function]] for _ in range(CALLS_A_TEST)]
        return list({repr(call): call for call in drawn}.values())


def draw(kind: dict[str, Any], rng: random.Random) -> Any:
    """One argument of a call: a JSON value."""
    match kind:
        case {"between": [least, most]}:
            return rng.randint(least, most)
        case {"one_of": values}:
            return rng.choice(values)
        case {"list": item}:
            return [draw(item, rng) for _ in range(rng.randint(*kind.get("length", (0, 6))))]
        case {"text": letters, "length": [least, most]}:
            return "".join(rng.choice(letters) for _ in range(rng.randint(least, most)))
        case {"record": fields}:
            return [draw(field, rng) for field in fields]
        case {"sorted": items}:
            return sorted(draw(items, rng))
        case {"dict": pairs}:
            return dict(draw(pairs, rng))
    return kind.get("with", "").join(map(str, draw(kind["join"], rng)))


@cache
def projects(split: str) -> list[Program]:
    return [Program(own["name"], own["files"], own["arguments"]) for own in data_file("repair/projects.yaml")[split]]


@cache
def one_liners(split: str) -> list[Program]:
    """Each shape has every operation broken in every way, so a policy that does not read is right one time in three.

    Training has both wordings of each operation. A held-out shape has one, so that no two of its rows are alike.
    """
    programs = []
    for family in data_file("repair/one_liners.yaml")["families"]:
        held_out = family["dev"] + family["test"]
        for shape in family[split]:
            signature, docstring, expression, arguments = shape
            function = signature.partition("(")[0]
            for right, wordings in family["operations"].items():
                mark = "¦".join([right, *replacements(right)])
                for words in wordings if split == "train" else [wordings[held_out.index(shape) % 2]]:
                    body = f'    """{docstring.format(words)}"""\n    return {expression.format(f"«{mark}»")}\n'
                    files = {MAIN: f"def {signature}:\n{body}"}
                    programs.append(Program(f"{function}: {words}", files, {function: arguments}))
    return programs


def replacements(operation: str) -> list[str]:
    """The other operations of its family, in an order that says nothing of which is right."""
    families = (family["operations"] for family in data_file("repair/one_liners.yaml")["families"])
    return [other for other in next(own for own in families if operation in own) if other != operation]
