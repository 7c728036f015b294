"""Rewards for the form of a reply. Each function here takes its settings and returns the reward."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kit.core.actions import Completion, parse_json, text_of, visible_text
from kit.core.errors import KitError

_FENCE = re.compile(r"```(?:json)?(.*)```", re.I | re.S)


def regex_format(pattern: str | re.Pattern[str]) -> Callable[..., list[float]]:
    """1 where the whole reply, thinking included, matches the pattern, else 0. In a string pattern `.` spans lines."""
    try:
        compiled = re.compile(pattern, re.S) if isinstance(pattern, str) else pattern
    except re.error as error:
        raise KitError(f"{pattern!r} is no regular expression: {error}. Escape plain text with re.escape.") from error

    def matches(text: str) -> bool:
        # Some chat templates write the opening tag themselves, so that no reply could ever hold it.
        opened_by_template = "</think>" in text and "<think>" not in text
        openings = ("", "<think>", "<think>\n") if opened_by_template else ("",)
        return any(compiled.fullmatch(opening + text) for opening in openings)

    def regex_format(completions: Sequence[Completion], **kwargs: Any) -> list[float]:
        return [float(matches(text_of(completion).strip())) for completion in completions]

    return regex_format


def json_format(schema: dict[str, Any]) -> Callable[..., list[float]]:
    """1 where the reply, less its thinking and a code fence, is JSON that meets the schema, else 0."""
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema) if isinstance(schema, dict) else jsonschema.Draft202012Validator
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise KitError(f"The JSON schema is faulty at {error.json_path}: {error.message}. Mend it there.") from error
    validator = kind(schema, registry=referencing.Registry())  # An empty registry never fetches a $ref.

    def meets(text: str) -> bool:
        text = fenced[1] if (fenced := _FENCE.fullmatch(text)) else text
        try:
            parse_json(text)  # Refuses repeated keys, NaN and deep nesting, which json.loads lets by.
            return validator.is_valid(json.loads(text))
        except (ValueError, OverflowError):
            return False

    def json_format(completions: Sequence[Completion], **kwargs: Any) -> list[float]:
        return [float(meets(visible_text(completion))) for completion in completions]

    return json_format


def in_grammar(grammar: Any, reply: str) -> bool:
    """Whether a JSON schema, a regular expression or a list of replies allows this one."""
    if isinstance(grammar, Mapping):
        return bool(json_format(dict(grammar))([reply])[0])
    if isinstance(grammar, str):
        with suppress(re.error):  # The sampler's own compiler will say what is wrong with it.
            return re.fullmatch(grammar, reply) is not None
        return False
    return grammar is None or reply in grammar


def length_penalty(free: int, limit: int) -> Callable[..., list[float | None]]:
    """0 for a reply of up to `free` tokens, falling in a straight line to -1 at `limit` tokens."""
    if not 0 <= free < limit:
        raise KitError(f"length_penalty needs 0 <= free < limit, and got free={free}, limit={limit}.")

    def length_penalty(
        completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]] | None = None, **kwargs: Any
    ) -> list[float | None]:
        if completion_ids is None:
            return [None] * len(completions)
        return [max(-1.0, min(0.0, (free - len(ids)) / (limit - free))) for ids in completion_ids]

    return length_penalty
