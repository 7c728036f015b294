"""Testing a project. Inputs go into the sandbox and results come out; what they should be never goes in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kit.core import EnvUnavailable
from kit.sandbox import Sandbox
from kit.tasks.common import data_file
from kit.tasks.repair.programs import Program, Test

# The tests themselves take milliseconds.
SECONDS = 3
OUTPUT_CHARS = 100_000
SHOWN_CHARS = 160
_CALLER = data_file("repair/caller.yaml")


@dataclass(frozen=True)
class Grade:
    """For each test, whether it passed. `log` has one failing call of each that did not, or why none could run."""

    passed: tuple[bool, ...]
    log: str
    finished: bool = True


def grade(program: Program, files: Mapping[str, str]) -> Grade:
    return _grade(program, tuple(files.items()))


# A group's episodes start from the same code, and often make the same edit.
@lru_cache(maxsize=4096)
def _grade(program: Program, files: tuple[tuple[str, str], ...]) -> Grade:
    expected, found = _expected(program), answers(program, dict(files))
    if isinstance(found, str):
        return Grade((False,) * len(expected), f"The tests did not finish. {found}".strip(), finished=False)
    failures = [_failure(*three) for three in zip(program.tests, found, expected, strict=True)]
    return Grade(tuple(not failure for failure in failures), "\n".join(filter(None, failures)))


def grade_seeded(program: Program, files: Mapping[str, str]) -> Grade:
    """The grade of code that no model has touched. It always finishes, unless the machine is at fault."""
    if not (result := grade(program, files)).finished:
        _grade.cache_clear()
        raise EnvUnavailable(f"the sandbox could not test {program.name}. {result.log}")
    return result


@lru_cache(maxsize=1024)
def _expected(program: Program) -> list[list[Any]]:
    if isinstance(found := answers(program, program.files()), str):
        raise EnvUnavailable(f"the sandbox could not run the right {program.name}. {found}")
    return found


def answers(program: Program, files: Mapping[str, str]) -> list[list[Any]] | str:
    """For each call of each test, ["gave", value] or ["raised", message]; or else what went wrong."""
    tests = [[test.path.removesuffix(".py"), test.function, test.calls] for test in program.tests]
    with Sandbox(files=dict(files), seconds=SECONDS, output_chars=OUTPUT_CHARS) as box:
        result = box.run(_CALLER.format(tests=json.dumps(tests)))
    try:
        # Another order of the same arithmetic may differ in the last digits.
        found = json.loads(result.output, parse_float=lambda digits: round(float(digits), 9))
        # The code under test could have printed anything here.
        pairs = [[[verb, value] for verb, value in own] for own in found]
        if [len(own) for own in pairs] == [len(test.calls) for test in program.tests]:
            return pairs
    except (ValueError, TypeError, RecursionError):
        pass
    return "The code ended the process." if result.ok else result.output.strip()[-SHOWN_CHARS:]


def _failure(test: Test, found: list[Any], expected: list[Any]) -> str | None:
    wrong = [three for three in zip(test.calls, found, expected, strict=True) if three[1] != three[2]]
    if not wrong:
        return None
    # The shortest call is the easiest to follow.
    call, (verb, value), (_, right) = min(wrong, key=lambda three: len(repr(three[0])))
    outcome = f"gave {value!r}" if verb == "gave" else f"raised {value!r}"
    return f"FAILED {test.function}({', '.join(map(repr, call))}) {outcome:.{SHOWN_CHARS}}, expected {right!r}"
