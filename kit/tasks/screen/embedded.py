"""The embedded desktop: a machine that only draws. It knows the mouse, the keyboard and two commands."""

from collections.abc import Iterable, Mapping
from typing import Any

from kit.tasks.screen.calls import Call, setup_calls
from kit.tasks.screen.layouts import SIZES, WORDS, layout
from kit.tasks.screen.scene import Scene

EMPTY = Scene(SIZES["medium"], WORDS["wallpapers"][0])
IGNORED = ("time.sleep", "pyautogui.moveTo", "pyautogui.scroll", "pyautogui.rightClick")


class Embedded:
    """What it does not know raises ValueError."""

    def __init__(self) -> None:
        self._show(EMPTY)

    def screenshot(self) -> bytes:
        return self.scene.png(self.facts)

    def set_up(self, row: Mapping[str, Any]) -> None:
        for step in row["setup"]:
            self.run(setup_calls(step) or [Call(step["type"])])

    def output(self, command: str | list[str]) -> str:
        """`layout LEVEL NUMBER` opens a problem. `read A,B` prints what these facts hold, with commas between."""
        match command.split(" ", 1) if isinstance(command, str) else None:
            case ["read", _] if self.scene is EMPTY:
                # So that a server restarted in mid-episode is an outage, and not a failure.
                raise ValueError("no layout is open")
            case ["read", names]:
                return ",".join(self.facts.get(name, "") for name in names.split(","))
            case ["layout", which] if (level := which.partition(" ")[0]) in SIZES:
                self._show(layout(level, int(which.removeprefix(level))).scene)
                return ""
        raise ValueError(f'the embedded desktop knows "layout LEVEL NUMBER" and "read FACTS", not {command!r:.60}')

    def run(self, calls: Iterable[Call]) -> None:
        for each in calls:
            match each.function, each.args:
                case "pyautogui.click", (int(x), int(y)):
                    self._click(x, y)
                case "pyautogui.doubleClick", (int(x), int(y)):
                    self._click(x, y)
                    self._click(x, y)
                case "pyautogui.write" | "pyautogui.typewrite", (str(text),):
                    self._type(text)
                case "pyautogui.hotkey" | "pyautogui.press", keys:
                    self._press(keys)
                case "pyperclip.copy", (str(text),):
                    self._clipboard = text
                case "subprocess.Popen" | "subprocess.run", (command,):
                    self.output(command)
                case function, _ if function not in IGNORED:
                    raise ValueError(f"the embedded desktop cannot do {function}{each.args!r:.60}")

    def _show(self, scene: Scene) -> None:
        self.scene, self._clipboard = scene, ""
        self.facts: dict[str, str] = {}

    def _click(self, x: int, y: int) -> None:
        widget = self.scene.widget_at(x, y, self.facts)
        self.facts |= {"menu": "", "focus": ""} | dict(widget.sets if widget else ())
        if widget and widget.kind == "tick":
            self.facts[widget.text] = "" if self.facts.get(widget.text) else "on"

    def _type(self, text: str) -> None:
        if field := self.facts.get("focus"):
            self.facts[field] = self.facts.get(field, "") + "".join(filter(str.isprintable, text))

    def _press(self, keys: tuple[Any, ...]) -> None:
        field = self.facts.get("focus")
        if keys == ("ctrl", "v"):
            self._type(self._clipboard)
        elif keys in (("esc",), ("escape",)):
            self.facts["menu"] = ""
        elif field and keys == ("backspace",):
            self.facts[field] = self.facts.get(field, "")[:-1]
        elif field and keys == ("ctrl", "backspace"):
            self.facts[field] = self.facts.get(field, "").rpartition(" ")[0]
        elif field and keys == ("tab",):
            fields = [w.text for window in self.scene.shown(self.facts) for w in window.widgets if w.kind == "field"]
            self.facts["focus"] = fields[(fields.index(field) + 1) % len(fields)]
