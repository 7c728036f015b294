"""The Python that a machine is sent: calls with literal arguments, and nothing else. So text never becomes code."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from kit.tasks.screen.actions import Action

SETTLE_SECONDS, WAIT_SECONDS, KEY_SECONDS, COMMAND_SECONDS = 0.5, 2, 0.02, 120
# Three notches of the wheel, downwards, as Windows counts them.
SCROLL = -360
_CLICKS = {"click": "click", "type": "click", "double_click": "doubleClick", "right_click": "rightClick"}
_KEY_NAMES = {"control": "ctrl", "windows": "win", "page_down": "pagedown", "page_up": "pageup"}


@dataclass(frozen=True)
class Call:
    function: str
    args: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)


def call(function: str, *args: Any, **keywords: Any) -> Call:
    return Call(function, args, keywords)


def action_calls(action: Action, size: tuple[int, int]) -> list[Call]:
    """The action on a screen of this size, and a pause for the screen to answer."""
    calls = []
    if action.type == "scroll":
        calls += [call("pyautogui.moveTo", *action.pixel(*size)), call("pyautogui.scroll", SCROLL)]
    elif action.x is not None:
        calls.append(call(f"pyautogui.{_CLICKS[action.type]}", *action.pixel(*size)))
    if action.text and action.text.isascii():
        calls.append(call("pyautogui.write", action.text, interval=KEY_SECONDS))
    elif action.text:
        # pyautogui drops, without a word, the letters that its keyboard lacks.
        calls += [call("pyperclip.copy", action.text), call("pyautogui.hotkey", "ctrl", "v")]
    if action.key:
        calls.append(call("pyautogui.hotkey", *(_KEY_NAMES.get(key, key) for key in action.key.split("+"))))
    return [*calls, call("time.sleep", WAIT_SECONDS if action.type == "wait" else SETTLE_SECONDS)]


def setup_calls(step: Mapping[str, Any]) -> list[Call] | None:
    """None for a kind of step that needs a route of its own."""
    given = step["parameters"]
    match step["type"]:
        case "launch":
            return [call("subprocess.Popen", given["command"], shell=True)]
        case "execute" | "command":
            return [call("subprocess.run", given["command"], shell=True, timeout=COMMAND_SECONDS)]
        case "open":
            return [call("os.startfile", given["path"])]
        case "sleep":
            return [call("time.sleep", given["seconds"])]
        case "download":
            return [
                each
                for file in given["files"]
                for each in (
                    call("os.makedirs", str(PureWindowsPath(file["path"]).parent), exist_ok=True),
                    call("urllib.request.urlretrieve", file["url"], file["path"]),
                )
            ]
    return None


def write_script(calls: Iterable[Call]) -> str:
    lines = []
    for each in calls:
        # ASCII, as the server prints the command to a console that may know no more.
        arguments = [*map(ascii, each.args), *(f"{name}={value!a}" for name, value in each.keywords.items())]
        lines.append(f"import {each.function.rpartition('.')[0]}; {each.function}({', '.join(arguments)})")
    return "\n".join(lines)


def read_script(script: str) -> list[Call]:
    """The calls in a script, none of which is run. Anything but imports and such calls raises ValueError."""
    try:
        statements = ast.parse(script).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"not Python: {error}") from None
    calls = []
    for statement in statements:
        match statement:
            case ast.Import():
                pass
            case ast.Expr(ast.Call(function, args, keywords)):
                named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                calls.append(Call(ast.unparse(function), tuple(map(ast.literal_eval, args)), named))
            case _:
                raise ValueError(f"line {statement.lineno} is neither an import nor a call")
    return calls
