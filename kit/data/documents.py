"""Read JSON and JSON Lines, whichever the file turns out to hold."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from kit.core.actions import unique_keys
from kit.data.chats import is_chat
from kit.data.columns import Wanted, fold
from kit.data.records import MAX_DEPTH, BadData, Record, choose_part, refuse_split

_NEXT = re.compile(r"[^\s,]|\Z")  # Past commas too: lines cut from an array keep theirs.


def read_json(text: str, wanted: Wanted, split: str | None) -> Iterator[Record]:
    records = _values(text)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and isinstance(head[0][1], dict) and (rows := unwrap(head[0][1], wanted, split)) is not None:
        yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))
        return
    refuse_split(split)
    yield from head
    yield from records


def unwrap(document: dict[str, Any], wanted: Wanted, split: str | None) -> list[Any] | None:
    """The rows inside an object, in the layouts that APIs and pandas write. None if the object is itself a row."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and _is_list_of(list, document.get("data")):
        if any(len(row) != len(document["columns"]) for row in document["data"]):
            raise BadData('has an item in "data" of another length than "columns". Save it as a list of objects.')
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    prompts = next((value for name, value in document.items() if fold(str(name)) in wanted.prompts), None)
    if _is_list_of(str, prompts) or _is_list_of(list, prompts):
        if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            raise BadData("has columns of unequal length. Give each column a list with one value a row.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if _is_list_of(dict, values):
        if prompts is None:  # Rows by their ids, or a wrapper around a wrapper.
            return (unwrap(values[0], wanted, split) if len(values) == 1 else None) or values
        return [{name: column.get(index) for name, column in document.items()} for index in prompts]
    # Under "questions" there may be rows; under "messages" there is a chat.
    parts = {name: rows for name, rows in document.items() if _is_list_of(dict, rows) and not is_chat(rows)}
    return choose_part(parts, split) if parts and not isinstance(prompts, str) and not is_chat(prompts) else None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _values(text: str) -> Iterator[Record]:
    """Each value in the text, or in the one array that is the text, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    in_array = text.startswith("[", start) and not re.match(r"\[.*\][ \t]*\n\s*\[", text[start : start + 1_000_000])
    if in_array:
        if not text.endswith("]", 0, end):
            raise BadData(f"line {text.count(chr(10), 0, end) + 1} ends before the list is closed. Is it cut off?")
        start, end = start + 1, end - 1
    line, counted = 1, 0
    while (start := next(_NEXT.finditer(text, start)).start()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            seen = f" (line {error.lineno}, column {error.colno})"
            raise BadData(f"line {line} starts a row that is not valid JSON: {error.msg}{seen}. Mend it.") from error
        except RecursionError as error:
            raise BadData(f"line {line} is nested more than {MAX_DEPTH} deep. Flatten it.") from error
        except ValueError as error:
            raise BadData(f"line {line} cannot be read: {str(error).partition(';')[0]}. Mend it.") from error
        yield f"line {line}", value
