"""Tool calls as text, in the one format that environments read and experts write, whatever the model.

It is that of Hermes, Qwen and SmolLM. The engine translates the other families' to it and back.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from kit.core.episodes import Message
from kit.core.errors import KitError
from kit.data.chats import parsed

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)", re.S)
# Models often break a line inside a string, above all in code.
_DECODER = json.JSONDecoder(strict=False)
# OpenAI's, Llama's, LangChain's and Anthropic's.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Call:
    """One call in a reply. `error` says why it is malformed."""

    name: str = "unknown"
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    id: Any = field(default=None, repr=False, compare=False)


def tool_call(name: str, /, **arguments: Any) -> str:
    """A call as a reply holds it, for an expert or a fixed policy."""
    return f"{OPENING}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CLOSING}"


def read_calls(reply: str) -> list[Call]:
    """A reply's calls, in order. Prose around them is forgiven, and those in its thinking do not count."""
    return _parts(reply)[2]


def as_message(reply: str) -> Message:
    """A reply as a chat message, as TRL passes it to rewards. A malformed call stays in the content."""
    thought, content, calls = _parts(reply)
    message: Message = {"role": "assistant", "content": content}
    if thought:
        message["reasoning_content"] = thought
    if functions := [{"name": call.name, "arguments": call.arguments} for call in calls if not call.error]:
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def calls_of(message: Message) -> list[dict[str, Any]]:
    """A written message's calls, as chat templates take them. OpenAI's clients write the arguments as text."""
    written, calls = parsed(message.get("tool_calls")) or [], []
    for call in written if isinstance(written, list) else [written]:
        function = parsed(call.get("function")) or call if isinstance(call, dict) else {}
        arguments = parsed(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}))
        others = function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}
        is_read = isinstance(arguments, dict) and (arguments or not any(map(function.get, others)))
        if not (isinstance(function.get("name"), str) and is_read):
            raise KitError(f'{call!r:.120} is no tool call. Give it a "name", and "arguments" in JSON.')
        calls.append(call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def split_thought(reply: str) -> tuple[str, str]:
    """The thinking that opens a reply, tags included, and the rest."""
    end = found.end() if (found := _THOUGHT.match(reply)) else 0
    return reply[:end], reply[end:]


def call_at(text: str, start: int) -> tuple[Call, int]:
    """The call that is the JSON object at `start`, and where that ends."""
    try:
        found, end = _DECODER.raw_decode(text, start)
        if not (isinstance(found, dict) and isinstance(found.get("name"), str)):
            raise ValueError('it has no "name"')
        arguments = found.get("arguments", found.get("parameters"))
        if arguments is None and found.keys() - {"name", "arguments", "parameters"}:
            raise ValueError('it has no "arguments"')
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments or {}
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are no JSON object")
        # NaN would spoil the logs, and half a surrogate pair would crash the tokenizer.
        json.dumps([found["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        return Call(error=f"The tool call is malformed: {error}."), start
    return Call(found["name"], arguments, id=found.get("id")), end


def _parts(reply: str) -> tuple[str, str, list[Call]]:
    """The thinking, the prose and the calls."""
    thought, rest = split_thought(reply)
    prose, calls = "", []
    while OPENING in rest:
        before, _, rest = rest.partition(OPENING)
        call, end = call_at(rest, len(rest) - len(rest.lstrip()))
        calls.append(call)
        prose += before + OPENING * bool(call.error)
        if not call.error:
            rest = rest[end:].lstrip().removeprefix(CLOSING)
    return thought.strip().removeprefix("<think>").removesuffix("</think>").strip(), (prose + rest).strip(), calls
