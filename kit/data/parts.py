"""Parts of a question that lie in columns of their own: a passage, options, a system message.

Only a column whose name gives its role is shown. Any other may be what the rewards read, and stays hidden.
"""

import re
import string
from collections.abc import Collection
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Observation, Row, as_messages
from kit.data.chats import parsed
from kit.data.columns import fold
from kit.data.prompts import with_preamble
from kit.data.records import BadData, quoted

ROLES = {
    "system": re.compile(r"system(prompt|message|instruction)?"),
    "passage": re.compile(r"(context|passage|paragraph|document|article|story)s?"),
    "options": re.compile(r"(answer|multiple)?(choices|options)|endings"),
    "option": re.compile(r"(?:option|choice|opt?|ending|sol)([a-j]|\d)"),
    # These belong to the question in some datasets, and to the answer in others.
    "doubtful": re.compile(
        r"input|instruction|question|text|sentence[12]?|body|content|description|premise|hypothesis|table|schema"
        r"|sqlcontext|startercode|hint|facts?|background|scenario|history|functions|candidates|distractors?\d?"
        r"|(incorrect|wrong)answers?\d?|(question|answer)[12]|answer[a-j]|abstract|dialog(ue)?|transcript"
    ),
}
_LABEL = re.compile(r"\(?([A-Za-z])[).:]\s*(.+)", re.S)
ROWS_SAMPLED = 100


def unseen_columns(rows: list[Row], columns: Collection[str]) -> dict[str, str]:
    """The roles of those columns that have one, and whose text the prompts do not hold already."""
    roles = {column: role for column in columns for role, names in ROLES.items() if names.fullmatch(fold(column))}
    if {"A", "B"} <= set(columns):
        roles |= {column: "option" for column in columns if re.fullmatch("[A-J]", column)}
    sample = rows[:: max(1, len(rows) // ROWS_SAMPLED)]
    unseen = set()
    for column, role in roles.items():
        filled = [row for row in sample if _texts(row.get(column))] or [r for r in rows if _texts(r.get(column))]
        if sum(not _holds(row["prompt"], row[column], role) for row in filled) > len(filled) / 10:
            unseen.add(role if role == "option" else column)
    return {column: role for column, role in roles.items() if {column, role} & unseen}


def show_parts(rows: list[Row], roles: dict[str, str]) -> None:
    """Put each column in the prompts, in the place for its role."""
    by_role = {role: [column for column in roles if roles[column] == role] for role in ROLES}
    for row in rows:
        passages = [text for column in by_role["passage"] for text in _texts(row[column])]
        options = {_own_label(column): row[column] for column in by_role["option"] if _texts(row[column])}
        for column in by_role["options"]:
            options |= _options(row[column], column)
        listed = "\n".join(f"{label}. {text}" if label else str(text) for label, text in options.items())
        row["prompt"] = _framed(row["prompt"], "\n\n".join(passages), listed)
        for text in (text for column in by_role["system"] for text in _texts(row[column])):
            row["prompt"] = with_preamble(row["prompt"], text, [])
        if by_role["option"] or by_role["options"]:
            # For `choice_match`, which then takes an option's text as well as its letter.
            lettered = "".join(options) == string.ascii_uppercase[: len(options)]
            row.setdefault("choices", list(map(str, options.values())) if lettered else None)


def _own_label(column: str) -> str:
    """The last character of "option_b" or "sol2". Numbers stay, since the gold answers use them."""
    return column[-1].upper()


def _options(value: Any, column: str) -> dict[str, Any]:
    """The options by their labels. Text that is laid out already has none."""
    value = parsed(value)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, dict) and value.keys() == {"label", "text"} and len(set(value["label"])) == len(value["text"]):
        value = dict(zip(map(str, value["label"]), value["text"], strict=True))
    if isinstance(value, dict):
        if any(len(str(label)) > 1 for label in value):
            raise BadData(
                f'has {quoted(value)} inside "{column}", and some may give the answer away. '
                f'Name what to show, as in template="{{prompt}} {{{column}.{next(iter(value))}}}".'
            )
        return {label: text for label, text in value.items() if text is not None}
    if not isinstance(value, list):
        return {"": value} if _texts(value) else {}
    if len(value) > len(string.ascii_uppercase):
        return {"": "\n".join(map(str, value))}
    options = dict(zip(string.ascii_uppercase, value, strict=False))
    labelled = {own[1].upper(): own[2] for item in value if (own := _LABEL.fullmatch(str(item)))}
    return labelled if list(labelled) == list(options) else options


def _framed(prompt: Observation, before: str, after: str) -> Observation:
    """The prompt with text around its last user message."""
    if not (before or after):
        return prompt
    if isinstance(prompt, str):
        return "\n\n".join(filter(None, [before, prompt, after]))
    last = max((n for n, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
    content = prompt[last]["content"]
    if isinstance(content, list):
        opening, closing = before and f"{before}\n\n", after and f"\n\n{after}"
        content = [{"type": "text", "text": opening}, *content, {"type": "text", "text": closing}]
    else:
        content = _framed(content, before, after)
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]


def _holds(prompt: Observation, value: Any, role: str) -> bool:
    """Whether the prompt has every option, or the start of the text, which its author may have shortened."""
    text = "".join("".join(content_text(message.get("content")).split()) for message in as_messages(prompt))
    pieces = _texts(value)
    if role == "options":
        listed = (piece for piece in _texts(parsed(value)) if not re.fullmatch("[A-Z]", piece))
        pieces = [own[2] if (own := _LABEL.fullmatch(piece)) else piece for piece in listed]
    found = ["".join(piece.split())[:60] in text for piece in pieces]
    return all(found) if role == "options" else sum(found) >= len(found) / 2


def _texts(value: Any) -> list[str]:
    """Every piece of text in a cell, however it is nested."""
    if isinstance(value, list | dict):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [str(value)] if value is not None and str(value).strip() else []
