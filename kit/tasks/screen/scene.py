"""A picture of windows, and the facts that decide what it shows: which menu is open, what a field holds."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

# A fact that was never set is "".
Facts = Mapping[str, str]
Pairs = tuple[tuple[str, str], ...]
TITLE_HEIGHT = 26
INK, PAPER, FAINT = "#1b1b1b", "#ffffff", "#8a8a8a"


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.width, self.top + self.height

    @property
    def centre(self) -> tuple[int, int]:
        return self.left + self.width // 2, self.top + self.height // 2

    def holds(self, x: int, y: int) -> bool:
        return 0 <= x - self.left <= self.width and 0 <= y - self.top <= self.height


@dataclass(frozen=True)
class Widget:
    """A "label", "button", "entry" of a menu, "field" or "tick" box. The last two keep a fact named by their text."""

    kind: str
    text: str
    box: Box
    # What a click on it makes true.
    sets: Pairs = ()
    colour: str = INK
    letters: int = 16


@dataclass(frozen=True)
class Window:
    """Without a title it is a drop-down list."""

    title: str
    box: Box
    widgets: tuple[Widget, ...]
    shown_while: Pairs = ()
    colour: str = FAINT
    paper: str = PAPER


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int]
    wallpaper: str
    # From the back to the front.
    windows: tuple[Window, ...] = ()

    def shown(self, facts: Facts) -> Iterator[Window]:
        return (w for w in self.windows if all(facts.get(name, "") == value for name, value in w.shown_while))

    def widget_at(self, x: int, y: int, facts: Facts) -> Widget | None:
        under = [window for window in self.shown(facts) if window.box.holds(x, y)]
        return next((widget for window in under[-1:] for widget in window.widgets if widget.box.holds(x, y)), None)

    def png(self, facts: Facts) -> bytes:
        return _painted(self, frozenset(fact for fact in facts.items() if fact[1]))


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


@cache
def font(size: int) -> Any:
    return ImageFont.load_default(size)


# The episodes of a group see the same few screens.
@lru_cache(maxsize=512)
def _painted(scene: Scene, pairs: frozenset[tuple[str, str]]) -> bytes:
    facts = dict(pairs)
    picture = Image.new("RGB", scene.size, scene.wallpaper)
    draw = ImageDraw.Draw(picture)
    for window in scene.shown(facts):
        draw.rectangle(window.box.corners, window.paper, INK)
        if window.title:
            bar = window.box._replace(height=TITLE_HEIGHT)
            draw.rectangle(bar.corners, window.colour, INK)
            draw.text((bar.left + 8, bar.centre[1]), window.title, PAPER, font(15), "lm")
        for widget in window.widgets:
            _paint(draw, widget, facts)
    return as_png(picture)


def _paint(draw: ImageDraw.ImageDraw, widget: Widget, facts: Facts) -> None:
    box, text, letters = widget.box, widget.text, font(widget.letters)
    middle, start = box.centre[1], box.left + 8
    if widget.kind == "button":
        draw.rounded_rectangle(box.corners, 8, widget.colour)
        draw.text(box.centre, text, PAPER, letters, "mm")
        return
    if widget.kind == "field":
        focused = facts.get("focus") == text
        draw.rectangle(box.corners, PAPER, "#0b57d0" if focused else FAINT, 3 if focused else 1)
        draw.text((box.left - 8, middle), text, INK, letters, "rm")
        text = facts.get(text, "")[-60:] + "|" * focused
        while draw.textlength(text, letters) > box.width - 16:
            text = text[1:]
    elif widget.kind == "tick":
        draw.rectangle((box.left, middle - 9, box.left + 18, middle + 9), PAPER, INK)
        if facts.get(text):
            draw.line([(box.left + 3, middle), (box.left + 8, middle + 6), (box.left + 16, middle - 7)], INK, 3)
        start += 20
    elif widget.kind == "entry" and facts.get("menu") == text:
        draw.rectangle(box.corners, "#cfe0fb")
    draw.text((start, middle), text, widget.colour, letters, "lm")
