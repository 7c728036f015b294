"""Chats in any usual dialect, as messages that a chat template reads. What cannot be carried over is refused."""

import ast
import base64
import contextlib
import json
import re
from typing import Any

from kit.core.episodes import Message, Observation
from kit.core.images import is_image

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_TEXT_KEYS = ("content", "text", "value", "parts", "message")
_PICTURE_KEYS = ("image", "image_url", "url", "path")
# What chat templates read beside the content, and what datasets note about a message.
_OTHER_KEYS = re.compile(
    r"name|tool_calls|reasoning_content|thinking|(\w+_)?id|type|detail|weight|loss|lang(uage)?|timestamp|country|state"
    r"|hashed_ip|header|cache_control|metadata"
)


def parsed(value: Any) -> Any:
    """The list or object in a spreadsheet's cell, as JSON or as pandas writes it. Anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def is_chat(value: Any) -> bool:
    keys = value[0].keys() if isinstance(value, list) and value and isinstance(value[0], dict) else set()
    return bool(keys & {"role", "from"} and keys & {*_TEXT_KEYS, "tool_calls"})


def are_parts(result: Any) -> bool:
    """Whether a tool's result is text and pictures, and not data to be shown as it prints."""

    def is_part(part: Any) -> bool:
        kind = part.get("type") if isinstance(part, dict) else None
        return kind in ("text", "image", "image_url") and {k for k, v in part.items() if v is not None} == {
            "type",
            kind,
        }

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_prompt(value: Any) -> Observation:
    """Text as it is, and a chat as a list of messages. Raises ValueError for the rest."""
    if isinstance(value, str) and value.startswith("[") and is_chat(chat := parsed(value)):
        value = chat
    if isinstance(value, str | int | float):
        if not str(value).strip():
            raise ValueError("it is empty")
        return str(value)
    if not value:
        raise ValueError("it is empty")
    if not isinstance(value, list):
        raise ValueError(f"it is a {type(value).__name__}, and must be text or a list of chat messages")
    return [_message(item) for item in value]


def _message(item: Any) -> Message:
    rest = dict(item) if isinstance(item, dict) else {}
    role, content = _take(rest, _ROLE_KEYS), _take(rest, _TEXT_KEYS)
    if rest.get("function_call"):
        raise ValueError('a message has a "function_call". Write it as "tool_calls": [{"function": that call}]')
    if not isinstance(role, str) or (content is None and not rest.get("tool_calls")):
        raise ValueError(f'{item!r:.60} is no chat message, with a "role" and a "content"')
    if role.lower() not in _ROLES:
        raise ValueError(f'a message has the role "{role}". Use "system", "user", "assistant" or "tool"')
    _refuse_unread(rest)
    if isinstance(content, list | dict) and (_ROLES[role.lower()] != "tool" or are_parts(content)):
        content = [_part(part) for part in (content if isinstance(content, list) else [content])]
    elif content is not None:
        content = str(content)
    return {"role": _ROLES[role.lower()], "content": content} | rest


def _part(part: Any) -> dict[str, Any]:
    rest = dict(part) if isinstance(part, dict) else {"text": part}
    kind = str(rest.get("type") or "text")
    if "image" in kind or rest.get("image") is not None:
        picture = _take(rest, _PICTURE_KEYS)
        _refuse_unread(rest)
        return {"type": "image"} if picture is None else {"type": "image", "image": _picture(picture)}
    if not (kind.endswith("text") and isinstance(text := _take(rest, _TEXT_KEYS), str)):
        raise ValueError(f"the part {part!r:.60} is neither text nor a picture")
    _refuse_unread(rest)
    return {"type": "text", "text": text}


def _picture(source: Any) -> Any:
    source = source["url"] if isinstance(source, dict) and "url" in source else source
    if isinstance(source, str) and source.startswith("data:image/"):
        source = base64.b64decode(source.partition(",")[2])
    if not is_image(source):
        raise ValueError(f"{source!r:.60} is no picture. Give a PIL image, a file's path or a data: address")
    return source


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove and return the first of these fields that is filled, or else is there. Arrow adds the rest as nulls."""
    present = [key for key in keys if fields.get(key) is not None]
    return fields.pop(next((key for key in present if fields[key] != ""), present[0])) if present else None


def _refuse_unread(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, str | list | dict) and value and not _OTHER_KEYS.fullmatch(str(key)):
            raise ValueError(f'the model would never see its "{key}", {value!r:.40}. Move that into "content"')
