"""A demonstration's tool calls and results, checked, and laid out as they would be in an episode."""

import re
from collections import Counter
from itertools import takewhile

from kit.core.actions import content_text
from kit.core.episodes import Message, is_taught
from kit.core.errors import KitError
from kit.core.options import without_none
from kit.data.chats import parsed, without_nulls
from kit.data.records import quoted
from kit.envs.calls import as_message, calls_of, read_calls
from kit.envs.schemas import Schema

_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.S)
# What is left in the prose of a reply that holds more than its calls.
_STRAY = re.compile(r'</tool_call>|<tool_response>|\{\s*"name"\s*:[^{]*"arguments"')


def as_played(number: int, chat: list[Message], tools: list[Schema] | None, are_run: bool) -> list[Message]:
    """`are_run` says that the task has the tools' functions, and not only their schemas."""
    if tools:
        chat = [_with_calls_read(number, own) for message in chat for own in _unwrapped(message)]
    chat = [_with_checked_calls(number, message, tools, are_run) for message in chat]
    for after, message in enumerate(chat[:-1], 1):
        calls, results = calls_of(message), list(takewhile(lambda own: own["role"] == "tool", chat[after:]))
        if len(results) == len(calls):
            chat[after : after + len(results)] = _in_order(number, calls, results)
        elif are_run and is_taught(message):
            raise KitError(
                f"Demonstration {number} has {len(results)} tool results after a reply with {len(calls)} calls, its "
                f'message {after}. Put each call in "tool_calls" or between <tool_call> tags, and its result next, '
                'with the role "tool".'
            )
    return chat


def _unwrapped(message: Message) -> list[Message]:
    """Results that were saved as a template shows them."""
    text = message.get("content")
    if message["role"] not in ("user", "tool") or not isinstance(text, str) or _RESULT.sub("", text):
        return [message]
    return [message | {"role": "tool"} | _fields(result) for result in _RESULT.findall(text)] or [message]


def _fields(result: str) -> Message:
    """Hermes writes the tool's name beside its result."""
    fields = parsed(result)
    is_named = isinstance(fields, dict) and {"content"} < fields.keys() <= {"content", "name", "tool_call_id"}
    return fields | {"content": str(fields["content"])} if is_named else {"content": result}


def _with_calls_read(number: int, message: Message) -> Message:
    """Calls that are written into the text would be taught unchecked, and not in the model's own format."""
    if message["role"] != "assistant":
        return message
    text = content_text(message.get("content"))
    read = as_message(text)
    # Some templates open the thought themselves.
    if "</think>" in read["content"] and "<think>" not in text:
        text = f"<think>{text}"
        message, read = message | {"content": text}, as_message(text)
    calls = read_calls(text)
    try:
        listed = calls_of(message)
    except KitError as error:
        raise KitError(f"Demonstration {number}: {error} A malformed one can be shown only as text.") from None
    written = [own | without_none({"id": call.id}) for own, call in zip(calls_of(read), calls, strict=False)]
    fault = next((call.error for call in calls if call.error), None)
    if not fault and (_STRAY.search(read["content"]) if calls else "<tool_response>" in read["content"]):
        fault = "Each call needs <tool_call> tags of its own, and each result a message of its own."
    if not fault and listed and calls and [own["function"] for own in listed] != [own["function"] for own in written]:
        fault = 'The calls in a reply\'s text differ from its "tool_calls".'
    if fault and is_taught(message):
        raise KitError(f'Demonstration {number}: {fault} Mend it, or give that reply "weight": 0 if it is a mistake.')
    return message if fault or not calls else message | read | {"tool_calls": listed or written}


def _with_checked_calls(number: int, message: Message, tools: list[Schema] | None, are_run: bool) -> Message:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools or ()}
    calls = calls_of(message)
    for function in (call["function"] for call in calls):
        name, given = function["name"], function["arguments"]
        if schemas and name not in schemas and is_taught(message):
            raise KitError(
                f'Demonstration {number} calls "{name}", and its tools are {quoted(schemas)}. '
                "Rename the call, or give the task that tool."
            )
        kept, required = without_nulls(given), schemas.get(name, {}).get("required", ())
        function["arguments"] = {key: kept.get(key) for key in given if key in kept or key in required}
        known = schemas.get(name, {}).get("properties", given)
        if are_run and is_taught(message) and not set(required) <= function["arguments"].keys() <= set(known):
            raise KitError(
                f"Demonstration {number} calls {name} with {list(given)}, but it takes {list(known)} and needs "
                f'{list(required)}. Mend the call, or give that reply "weight": 0 if it is a mistake to recover from.'
            )
    return message | {"tool_calls": calls} if calls else message


def _in_order(number: int, calls: list[Message], results: list[Message]) -> list[Message]:
    """Templates show no ids, so each result takes the place and the name of its call."""
    names = [call["function"]["name"] for call in calls]
    for key, wanted in (("tool_call_id", [call.get("id") for call in calls]), ("name", names)):
        given = [result.get(key) for result in results]
        if len(calls) > 1 and None not in (*given, *wanted):
            if Counter(map(str, given)) != Counter(map(str, wanted)):
                raise KitError(f'Demonstration {number} answers the calls {wanted} with {given}. Mend each "{key}".')
            waiting = list(results)
            results = [waiting.pop([str(own[key]) for own in waiting].index(str(value))) for value in wanted]
            break
    return [result | {"name": name} for result, name in zip(results, names, strict=True)]
