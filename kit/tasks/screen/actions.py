"""What the model may do, in its two spellings: `Action: CLICK(x=0.35, y=0.42)`, and JSON."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kit.core import parse_action
from kit.tasks.common import data_file

FORMS = ("text", "json")
FIELDS = data_file("screen/protocol.yaml")["actions"]
_IMPLIED: dict[str, dict[str, Any]] = {"scroll": {"x": 0.5, "y": 0.5}}

_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.S)
_ARGUMENT = re.compile(r"""(\w++)\s*+=\s*+("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\d++(?:\.\d++)?|\.\d++)""", re.S)
_OPENING = rf"(?:^|Action:\s*+)[ \t`*]*+(?P<kind>{'|'.join(FIELDS)})\s*+\("
_CALL = re.compile(rf"{_OPENING}(?P<arguments>(?:[\s,]*+{_ARGUMENT.pattern})*+)\s*+\)[ \t\r`*.]*+$", re.I | re.M | re.S)
_KEYS = re.compile(r"(?:\w++|[!-*,-~])(?:\+(?:\w++|[!-*,-~])){0,3}", re.A)


@dataclass(frozen=True)
class Action:
    type: str
    x: float | None = None
    y: float | None = None
    text: str | None = None
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.type.upper()}({', '.join(f'{name}={_spelt(value)}' for name, value in self.fields().items())})"

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "type" and value is not None}

    def pixel(self, width: int, height: int) -> tuple[int, int]:
        assert self.x is not None and self.y is not None
        # With the pointer in a corner, pyautogui's fail-safe refuses every later command.
        return min(max(round(self.x * width), 1), width - 2), min(max(round(self.y * height), 1), height - 2)


FINISH = Action("done"), "The goal is met"


def read_reply(reply: str) -> Action | None:
    """The one action in a reply of either form. None where there is none, or two, or one that cannot be done."""
    said = _THINKING.sub("", reply)
    if calls := list(_CALL.finditer(said)):
        actions = {_from_call(call["kind"], call["arguments"]) for call in calls}
        return actions.pop() if len(actions) == 1 else None
    # JSON inside a broken call is text that was to be typed.
    if not said.lstrip().startswith(("{", "```")) and re.search(_OPENING, said, re.I | re.M):
        return None
    found = parse_action(said, key="type") or parse_action(said, key="action_type")
    if found is None:
        return None
    if isinstance(point := found.get("coordinate"), list) and len(point) == 2:
        found |= {"x": point[0], "y": point[1]}
    return _checked(found.get("type", found.get("action_type")), found)


def write_reply(action: Action, thought: str, form: str) -> str:
    if form == "text":
        return f"Thought: {thought}\nAction: {action}"
    fields = (
        f'"{name}": {_spelt(value) if name in ("x", "y") else json.dumps(value)}'
        for name, value in ({"reasoning": thought, "type": action.type} | action.fields()).items()
    )
    return f"{{{', '.join(fields)}}}"


def reply_pattern(form: str) -> str:
    """A regular expression for a short thought and one action. All that it matches can be read."""
    letter = r'[^"\\\x00-\x1f]'
    values = dict.fromkeys("xy", r"0\.[0-9]{2}") | {
        "text": rf'"({letter}|\\["\\]){{1,120}}"',
        "key": r'"[a-z0-9]{1,12}(\+[a-z0-9]{1,12}){0,2}"',
    }
    if form == "text":
        calls = (rf"{kind.upper()}\({', '.join(f'{n}={values[n]}' for n in names)}\)" for kind, names in FIELDS.items())
        # Without brackets, a thought cannot be taken for a second action.
        return rf"Thought: [^()\x00-\x1f]{{1,160}}\nAction: ({'|'.join(calls)})"
    tails = (f'"{kind}"' + "".join(f', "{n}": {values[n]}' for n in names) for kind, names in FIELDS.items())
    return rf'\{{"reasoning": "{letter}{{1,160}}", "type": ({"|".join(tails)})\}}'


def _from_call(kind: str, arguments: str) -> Action | None:
    pairs = _ARGUMENT.findall(arguments)
    # Only quotes and backslashes are escaped, so that C:\new stays a path.
    fields = {
        name.lower(): re.sub(r"""\\(["'\\])""", r"\1", value[1:-1]) if value[0] in "\"'" else float(value)
        for name, value in pairs
    }
    return _checked(kind, fields) if len(fields) == len(pairs) else None


def _checked(kind: Any, given: dict[str, Any]) -> Action | None:
    kind = str(kind).lower().replace("noop", "wait")
    if kind not in FIELDS:
        return None
    given = _IMPLIED.get(kind, {}) | {name: value for name, value in given.items() if value is not None}
    # Text may come with the place to click before it is typed.
    names = FIELDS[kind] + (["x", "y"] if kind == "type" and given.keys() & {"x", "y"} else [])
    fields: dict[str, Any] = {name: given.get(name) for name in names}
    for name, value in fields.items():
        if not (type(value) in (int, float) and 0 <= value <= 1 if name in ("x", "y") else isinstance(value, str)):
            return None
    if kind == "key":
        fields["key"] = fields["key"].lower()
        if not _KEYS.fullmatch(fields["key"]):
            return None
    return Action(kind, **fields)


def _spelt(value: float | str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' if isinstance(value, str) else f"{value:.2f}"
