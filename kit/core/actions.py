"""Read a model's reply: its text, the part outside its thinking, and the one JSON action in it.

Every pattern here is possessive or bounded, and no stretch of text is scanned more than twice: time is linear.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]

MAX_DEPTH = 100
# Two objects that differ only in these fields are the same action, said twice.
_COMMENTARY = frozenset({"reasoning", "reason", "thought", "explanation"})

# A field as the format's description shows it, and not as a reply fills it in.
_PLACEHOLDER = re.compile(r"<[^<>]*+>|\.\.\.|…")
_NAME_PLACEHOLDER = re.compile(r"[<|\[{…]|\.\.\.| or |^(?:string|str|name|action(?:[ _](?:name|type))?)$", re.I)

# How each family of models opens and closes its thinking.
_THOUGHTS = {
    r"<(?:think|thinking|thought|seed:think)>": r"</(?:think|thinking|thought|seed:think)>",
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    r"◁think▷": r"◁/think▷",  # Kimi
    r"<\|channel>thought": r"<channel\|>",  # Gemma
    r"<unused94>thought": r"<unused95>",  # MedGemma
    r"<\|channel\|>analysis": r"<\|channel\|>(?:final|commentary)[^\n]{0,100}?<\|message\|>",  # gpt-oss
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",  # Command
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",  # OpenThinker
    r"<\|inner_prefix\|>": r"<\|inner_suffix\|>",  # Apertus
}
# Granite 3.2 and Apriel open theirs with words that any model might write, so only the end is a sign.
_ENDS = [*_THOUGHTS.values(), r"Here is my response:", r"\[BEGIN FINAL RESPONSE\]"]
_OPEN, _CLOSE = f"(?:{'|'.join(_THOUGHTS)})", f"(?:{'|'.join(_ENDS)})"
# What some of them put around the rest.
_RESPONSE_MARKS = re.compile(
    r"<\|(?:START_RESPONSE|END_RESPONSE|(?:begin|end)_of_(?:solution|box)|return|end)\|>|\[END FINAL RESPONSE\]"
    r"|^\s*+<response>|</response>\s*+$"
)
_THINKING = re.compile(rf"{_OPEN}.*?(?:{_CLOSE}|\Z)", re.I | re.S)
_END_OF_THINKING = re.compile(_CLOSE, re.I)
# A brace opens an object only when a key follows it; any other brace is prose.
_OBJECT = r"""\{(?=\s*+(?:(?:"[^"\n]*+"|'[^'\n]*+')\s*+:|\w++\s*+:\s*+["'{\[]))"""
_LANDMARK = re.compile(rf"(?P<thinking>{_THINKING.pattern})|(?P<end>{_CLOSE})|{_OBJECT}", re.I | re.S)
_TOKEN = re.compile(
    r"""  "(?:[^"\\]++|\\.)*+"?
        | (?<!\w)'(?P<single>(?:[^'\\]++|\\.)*+)'?
        | (?P<open>[{\[]) | (?P<close>[}\]])
        | ,(?=\s*+[}\]]) | \b(?:True|False|None)\b """,
    re.S | re.X,
)
_AS_JSON = {",": "", "True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


def text_of(completion: object) -> str:
    """The text of a string, or of the last assistant message in a chat. Anything else has none."""
    if isinstance(completion, str):
        return completion
    for message in reversed(completion) if isinstance(completion, list | tuple) else [completion]:
        if isinstance(message, Mapping) and message.get("role", "assistant") == "assistant":
            return content_text(message.get("content"))
    return ""


def content_text(content: object) -> str:
    """The text of a message's content, which is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


def visible_text(completion: object) -> str:
    """A reply's text less its thinking, which may be unclosed, or opened by the chat template."""
    return _RESPONSE_MARKS.sub("", _END_OF_THINKING.split(_THINKING.sub("", text_of(completion)))[-1]).strip()


def parse_action(
    completion: Completion, actions: Collection[str] | None = None, key: str = "action_type"
) -> dict[str, Any] | None:
    """The one JSON object in a reply whose `key` names an action, or None. It never raises.

    Prose, fences, tags, single quotes and trailing commas are forgiven. Thinking and an echo of the format are
    ignored. A reply that is cut off, names two different actions or names one outside `actions` has no action.
    """
    objects, broken = _find_objects(text_of(completion))
    candidates = [found for found in objects if key in found and not _describes(found[key], actions)]
    if not candidates:
        return None
    action = candidates[-1]
    name = action[key]
    if not isinstance(name, str) or not name or (actions is not None and name not in actions):
        return None
    earlier = [_essence(other, key) for other in candidates[:-1]]
    if any(other != _essence(action, key) and not _has_placeholder(other) for other in earlier):
        return None
    # A second choice is a hedge even when its JSON is faulty.
    named = rf"""["']{re.escape(key)}["']\s*+:\s*+["']([^"']*+)["'](?!\s*+(?:[|/]|or\b))""" if broken else ""
    if any(other != name and not _describes(other, actions) for text in broken for other in re.findall(named, text)):
        return None
    return action


def parse_json(text: str) -> Any:
    """Strict JSON: repeated keys, non-finite numbers and nesting past MAX_DEPTH raise ValueError too."""
    if text.count("{") + text.count("[") > MAX_DEPTH and _extent(text, 0)[1] > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    value = _DECODER.decode(text)
    if "\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair would crash a tokenizer later.
    return value


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'the key "{key}" is given twice')
        result[key] = value
    return result


def _describes(name: Any, actions: Collection[str] | None) -> bool:
    """Whether this is the format's own text, such as "<approve|reject>", in place of an action's name."""
    return isinstance(name, str) and name not in (actions or ()) and bool(_NAME_PLACEHOLDER.search(name))


def _has_placeholder(fields: dict[str, Any]) -> bool:
    return any(isinstance(value, str) and _PLACEHOLDER.fullmatch(value) for value in fields.values())


def _essence(action: dict[str, Any], key: str) -> dict[str, Any]:
    return {field: value for field, value in action.items() if field == key or field not in _COMMENTARY}


def _find_objects(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The outermost objects outside the thinking, and the text of those that do not parse."""
    if text.startswith("{") and (whole := _parse_object(text)) is not None:
        return [whole], []
    objects: list[dict[str, Any]] = []
    broken: list[str] = []
    position = 0
    while landmark := _LANDMARK.search(text, position):
        position = landmark.end()
        if landmark["end"]:  # The template opened the thinking, so all so far was a draft.
            objects, broken = [], []
        elif not landmark["thinking"]:
            position, _ = _extent(text, landmark.start())
            source = text[landmark.start() : position]
            if (found := _parse_object(_TOKEN.sub(_as_json, source))) is not None:
                objects.append(found)
            elif ends := list(_END_OF_THINKING.finditer(source)):  # An abandoned draft ran on past the thinking.
                position = landmark.start() + ends[-1].start()
            else:
                broken.append(source)
    return objects, broken


def _extent(text: str, start: int) -> tuple[int, int]:
    """Where the first bracket from `start` closes (the text's end, if never), and how deep it nests."""
    depth = deepest = 0
    for token in _TOKEN.finditer(text, start):
        if token["open"]:
            depth += 1
            deepest = max(deepest, depth)
        elif token["close"]:
            depth -= 1
            if depth <= 0:
                return token.end(), deepest
    return len(text), deepest


def _as_json(token: re.Match[str]) -> str:
    """Respell one token of a Python-style literal as JSON."""
    if token["single"] is None:
        return _AS_JSON.get(token[0], token[0])
    return '"' + re.sub(r'\\.|"', lambda escape: _AS_JSON.get(escape[0], escape[0]), token["single"]) + '"'


def _parse_object(text: str) -> dict[str, Any] | None:
    try:
        return parse_json(text)
    except ValueError:
        return None


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal} is not a finite number")
    return number


# strict=False admits raw line breaks in strings, which models write whenever a field holds code.
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_finite, parse_constant=_finite, strict=False)
