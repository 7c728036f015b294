"""Make a row's prompt: plain text or chat messages, from a column or a template."""

import contextlib
import json
import string
from typing import Any

from kit.core.episodes import Observation, Row, as_messages
from kit.core.errors import KitError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
BRACES = "In a template, write a literal brace twice, as in \\boxed{{}}."


def template_fields(template: str) -> list[str]:
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise KitError(f"The template is faulty: {error}. {BRACES}") from error
    if not fields or not all(fields):
        raise KitError(f"The template must name a column in each pair of braces, as in {{question}}. {BRACES}")
    return fields


def fill(template: str, row: Row, columns: dict[str, str]) -> str:
    """The template with the row's values, or the empty string if they are all blank."""
    values = {field: "" if row[column] is None else row[column] for field, column in columns.items()}
    if not any(str(value).strip() for value in values.values()):
        return ""
    parts = string.Formatter().parse(template)
    return "".join(text + (format(values[field], spec or "") if field else "") for text, field, spec, _ in parts)


def as_prompt(value: Any) -> Observation:
    """Text as it is, and any usual spelling of a chat as a list of messages. Raises ValueError for the rest."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        with contextlib.suppress(ValueError, RecursionError):  # A chat in a spreadsheet's cell.
            return as_prompt(json.loads(value))
    if isinstance(value, str | int | float):
        if not str(value).strip():
            raise ValueError("it is empty")
        return str(value)
    if not value:
        raise ValueError("it is empty")
    if not isinstance(value, list):
        raise ValueError(f"it is a {type(value).__name__}, and must be text or a list of chat messages")
    return [_message(item) for item in value]


def with_preamble(prompt: Observation, system: str | None, shots: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One system message, which chat templates allow only first, then the examples, then the prompt."""
    chat = as_messages(prompt)
    opening = [{"role": "system", "content": system}] if system else []
    if chat[0]["role"] == "system":
        own, *chat = chat
        opening = [own | {"content": f"{system}\n\n{own['content']}"} if system else own]
    return [*opening, *map(dict, shots), *chat]


def _message(item: Any) -> dict[str, Any]:
    if isinstance(item, dict) and item.keys() >= {"from", "value"}:
        item = {"role": item["from"], "content": item["value"]}
    if not (isinstance(item, dict) and isinstance(item.get("role"), str)) or not (
        isinstance(item.get("content"), str | list) or item.get("tool_calls")
    ):
        raise ValueError(f'{repr(item)[:60]} is no chat message, with a "role" and a "content"')
    role = item["role"].lower()
    return item | {"role": _ROLES.get(role, role)}
