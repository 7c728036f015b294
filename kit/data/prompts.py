"""Build a prompt from a template, and put a system message and examples in front of it."""

import string
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Observation, Row, as_messages
from kit.core.errors import KitError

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


def with_preamble(prompt: Observation, system: str | None, shots: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One system message, which chat templates allow only first, then the examples, then the prompt."""
    chat = as_messages(prompt)
    opening = [{"role": "system", "content": system}] if system else []
    if chat[0]["role"] == "system":
        own, *chat = chat
        opening = [own | {"content": f"{system}\n\n{content_text(own['content'])}"} if system else own]
    return [*opening, *map(dict, shots), *chat]
