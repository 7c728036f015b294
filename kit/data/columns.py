"""Find the prompt and answer columns, by the names that people and public datasets give them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from kit.data.chats import parsed
from kit.data.records import BadData, Record, quoted

# Earlier groups win. Two columns from one group are ambiguous.
USUAL = {
    "prompt": [
        {"prompt"},
        {"messages", "conversation", "conversations"},
        {"question", "problem", "instruction", "query"},
        {"input"},
        {"text", "sentence"},
        {"task"},
        {"q"},
    ],
    "answer": [
        {"answer"},
        {"finalanswer", "correctanswer", "goldanswer", "expectedanswer", "answerkey", "groundtruth", "gold"},
        {"expected", "expectedoutput", "target", "label", "reference"},
        {"solution"},
        {"output", "response", "completion"},
    ],
}


def fold(name: str) -> str:
    """A column's name without its letter case, spaces and invisible characters."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


@dataclass(frozen=True)
class Wanted:
    """The folded names by which a reader can tell a header from a title."""

    prompts: frozenset[str]
    answers: frozenset[str]

    @classmethod
    def of(cls, prompts: Collection[str], answer: str | None) -> "Wanted":
        return cls(
            frozenset(map(fold, prompts)) or spellings("prompt"),
            frozenset([fold(answer)]) if answer else spellings("answer"),
        )


def spellings(role: str) -> frozenset[str]:
    return frozenset(name + plural for group in USUAL[role] for name in group for plural in ("", "s"))


def named(columns: Collection[str], name: str, advice: str) -> str:
    """The column that the user means by `name`, in whatever letter case."""
    matches = [name] if name in columns else [column for column in columns if fold(column) == fold(name)]
    if len(matches) != 1:
        raise BadData(f'has no column "{name}". Its columns are {quoted(columns)}. {advice}')
    return matches[0]


def usual(columns: Collection[str], role: str) -> str | None:
    """The column whose name says that it holds the prompts, or the answers."""
    for plural in ("", "s"):
        for group in USUAL[role]:
            matches = [column for column in columns if fold(column) in {name + plural for name in group}]
            if len(matches) > 1 and role not in matches:
                raise BadData(f'has {quoted(matches)}, and each could be the {role}. Pass {role}="{matches[0]}".')
            if matches:
                return role if role in matches else matches[0]
    return None


def find(columns: Collection[str], name: str | None, role: str) -> str | None:
    if name is None:
        return usual(columns, role)
    likely = next((c for c in columns if fold(c) in spellings(role)), None)
    return named(columns, name, f'Pass {role}="{likely}".' if likely else f"Pass one of them as {role}=.")


def with_nested(records: list[Record], names: Iterable[str | None]) -> list[Record]:
    """The records with a column for each dotted name, such as "answers.text", that reaches a value."""
    for name in filter(None, names):
        column, *path = name.split(".")
        if path and name not in records[0][1] and column in records[0][1]:
            values = [_inside(row[column], path) for _, row in records]
            if any(value is not None for value in values):
                records = [(place, row | {name: value}) for (place, row), value in zip(records, values, strict=True)]
    return records


def _inside(value: Any, path: list[str]) -> Any:
    for key in path:
        value = parsed(value)
        if isinstance(value, list) and not key.isdigit():
            value = [_inside(item, [key]) for item in value]
        elif isinstance(value, list):
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value
