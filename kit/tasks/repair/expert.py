"""The parts of a worked reply: the smallest edit that mends one fault, and the evidence for it."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

from kit.tasks.repair.programs import Program

# A `path`, with the `old` and the `new` text.
Edit = tuple[str, str, str]


def next_fix(program: Program, files: Mapping[str, str], passed: Sequence[bool]) -> Edit:
    """It mends the first function that fails. One that passes is left alone, however it is worded."""
    right = program.files()
    for test, passes in zip(program.tests, passed, strict=True):
        source = files[test.path]
        have, want = (_definition(own, test.function) for own in (source, right[test.path]))
        if not passes and have not in ("", want):
            mended = source.replace(have, want)
            old, new = next_edit(source, mended)
            return (test.path, old, new) if source.replace(old, new) == mended else (test.path, have, want)
    return towards(files, right)


def towards(files: Mapping[str, str], wanted: Mapping[str, str]) -> Edit:
    """The first edit on the way to the wanted files."""
    path = next(path for path, source in wanted.items() if source != files[path])
    return path, *next_edit(files[path], wanted[path])


def next_edit(source: str, right: str) -> tuple[str, str]:
    """`old` and `new` for the first lines that differ, with lines from above until `old` occurs once."""
    have, want = source.splitlines(keepends=True), right.splitlines(keepends=True)
    changes = SequenceMatcher(None, have, want, autojunk=False).get_opcodes()
    _, start, end, _, right_end = next(change for change in changes if change[0] != "equal")
    for first in range(start, -1, -1):
        old, new = "".join(have[first:end]), "".join(want[first:right_end])
        indent = min(len(text) - len(text.lstrip(" ")) for text in (old, new))
        old, new = old[indent:], new[indent:]
        if old.endswith("\n") and new.endswith("\n"):
            old, new = old[:-1], new[:-1]
        if source.count(old) == 1:
            return old, new
    return source, right


def function_at(source: str, old: str) -> tuple[str, str]:
    """The name and the docstring of the function that holds `old`. Empty where none does."""
    above = source[: source.find(old) + len(old)] if old in source else ""
    return [("", ""), *re.findall(r'^def (\w+).*\n +"""(.*)"""', above, re.M)][-1]


def explain(name: str, docstring: str, log: str, again: bool) -> str:
    """The function's failing call, and what its docstring asks for."""
    failure = re.search(rf"^FAILED ({name}\(.*)", log, re.M)
    retry = [f"{name} needs a change that I have not tried."] * again
    return " ".join([*retry, f"{failure[1]}." if failure else f"Now {name}.", f"Its docstring says: {docstring}"])


def _definition(source: str, function: str) -> str:
    found = re.search(rf"^def {function}\(.*?(?=^\S|\Z)", source, re.M | re.S)
    return found[0].rstrip() if found else ""
