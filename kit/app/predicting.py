"""New rows' prompts, built as the training rows' were. Those show how, whatever code made them."""

import re
from statistics import fmean
from typing import Any

from kit.core.episodes import OUT_OF_ROOM, Message, Record, Row, as_messages
from kit.core.errors import KitError, say
from kit.data import load_rows, read_table
from kit.data.columns import fold, spellings
from kit.data.prompts import fill, template_fields
from kit.data.records import quoted
from kit.envs.schemas import schemas_in
from kit.report.advice import OUT_OF_ROOM_REMEDY

ROWS_STUDIED = 20


def with_training_prompts(source: Any, train: list[Row], column: str | None) -> list[Row]:
    """The source's rows, with the template, system prompt, examples and tools that all training rows show."""
    studied = train[:: max(1, len(train) // ROWS_STUDIED)]
    table, template = read_table(source), _template(studied)
    fields = template_fields(template) if template else []
    if template and not column and set(fields) <= set(table[0]):
        rows = list(load_rows(source, template=template))
    elif len(fields) > 1 and not column and "prompt" not in table[0]:
        raise KitError(
            f"The training prompts were built from the columns {', '.join(fields)}, and the new rows have "
            f"{', '.join(table[0])}. Add the missing ones, or name a column of whole prompts with prompt=."
        )
    else:
        rows = list(load_rows(source, prompt=column or _prompt_column(table, studied)))
        if template and len(fields) == 1:
            rows = [row | {"prompt": _filled(template, fields[0], row["prompt"])} for row in rows]
    before, after = _shared_messages([as_messages(row["prompt"]) for row in train])
    tools = {} if "tools" in table[0] else _shared_tools(train)
    return [row | tools | {"prompt": _framed(as_messages(row["prompt"]), before, after)} for row in rows]


def with_completions(rows: list[Row], records: list[Record]) -> list[Row]:
    """An episode's completion is its last reply, with any pieces that a tool call paused."""
    if lost := [number for number, record in enumerate(records, 1) if record["lost"]]:
        say(f"{len(lost)} rows have no completion, first row {lost[0]}: {records[lost[0] - 1]['lost']}.")
    if broken := [number for number, record in enumerate(records, 1) if "failure" in record]:
        say(f"{len(broken)} episodes broke off unfinished, first row {broken[0]}: {records[broken[0] - 1]['failure']}.")
    if cut_off := sum(record["cut_off"] for record in records):
        say(f"{cut_off} of {len(records)} completions were cut off at the run's max_new_tokens.")
    if full := sum(any(OUT_OF_ROOM in turn.get("info", ()) for turn in record["turns"]) for record in records):
        say(f"{full} of {len(records)} episodes {OUT_OF_ROOM_REMEDY}")
    return [
        {"original_completion" if name == "completion" else name: value for name, value in row.items()}
        | {"completion": None if record["lost"] else _last_reply(record["turns"])}
        for row, record in zip(rows, records, strict=True)
    ]


def _last_reply(turns: list[Record]) -> str:
    *earlier, last = turns
    if earlier and earlier[-1].get("paused") and isinstance(last["observation"], str):
        return _last_reply(earlier) + last["observation"] + last["reply"]
    return last["reply"]


def _template(rows: list[Row]) -> str | None:
    """The text that is left of every prompt once its row's own values are taken out."""
    texts = [_question(row) for row in rows]
    for example, text in zip(rows, texts, strict=True):
        values = {name: str(v) for name, v in example.items() if name not in ("prompt", "answer") and str(v).strip()}
        names = {_braces(value): name for name, value in values.items()}
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", _braces(text)) if names else []
        template = "".join(f"{{{names[piece]}}}" if n % 2 else piece for n, piece in enumerate(pieces))
        if len(pieces) > 1 and len(set(texts)) > 1 and [_fill(template, row) for row in rows] == texts:
            return template
    return None


def _fill(template: str, row: Row) -> str:
    return fill(template, row, {field: field for field in template_fields(template)})


def _braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _question(row: Row) -> str:
    asked = [message["content"] for message in as_messages(row["prompt"]) if message["role"] == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else ""


def _filled(template: str, field: str, prompt: Any) -> Any:
    """A bare text goes into the template. A chat, or a text that is already in it, stays."""
    opening, *_, closing = _fill(template, {field: "\0"}).split("\0")
    bare = isinstance(prompt, str) and not (prompt.startswith(opening) and prompt.endswith(closing))
    return _fill(template, {field: prompt}) if bare else prompt


def _prompt_column(table: list[Row], train: list[Row]) -> str | None:
    """Loading renamed the training file's column of prompts, so it is one that the training rows lack.

    Of several, it is the one whose texts are as long as the training prompts. None leaves it to `load_rows`.
    """
    if "prompt" in table[0]:
        return "prompt"
    unknown = [name for name in table[0] if name not in train[0]]
    if not unknown or any(fold(name) in spellings("prompt") for name in unknown):
        return None
    usual = fmean(len(_question(row)) for row in train)
    alike = [name for name in unknown if usual / 3 <= fmean(len(str(row[name])) for row in table) <= 3 * usual]
    candidates = unknown if len(unknown) == 1 else alike
    if len(candidates) != 1:
        raise KitError(f"Which column holds the prompts: {quoted(unknown)}? Name it with prompt=, or --prompt.")
    say(f'The prompts are taken from the column "{candidates[0]}".')
    return candidates[0]


def _shared_tools(train: list[Row]) -> Row:
    tools = train[0].get("tools")
    if all(row.get("tools") == tools for row in train):
        return {"tools": tools} if tools else {}
    if any(map(schemas_in, train)):
        raise KitError('Each training row showed the model its own "tools". Give the new rows that column too.')
    return {}


def _shared_messages(chats: list[list[Message]]) -> tuple[list[Message], list[Message]]:
    """Those that open every chat, and an opening of the reply that ends every one."""
    first = chats[0]
    after = first[-1:] if first[-1]["role"] == "assistant" and all(chat[-1] == first[-1] for chat in chats) else []
    before = first[: -1 - len(after)]
    while any(chat[: len(before)] != before for chat in chats):
        before.pop()
    return before, after


def _framed(chat: list[Message], before: list[Message], after: list[Message]) -> list[Message]:
    has_its_own = chat[0]["role"] == "system" or chat[: len(before)] == before
    return [*([] if has_its_own else before), *chat, *(after if chat[-1]["role"] == "user" else [])]
