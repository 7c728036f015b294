"""The parts of a worked reply: the smallest edit that mends one fault, and the evidence for it."""

import re
from difflib import SequenceMatcher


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
