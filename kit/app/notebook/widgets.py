"""What the widgets share. They use only what ipywidgets 7.7 and 8 both have, and no JavaScript of their own."""

from collections.abc import Callable
from typing import Any

import ipywidgets
from IPython.display import display

from kit.core.errors import KitError, in_notebook, say
from kit.report.markup import div, styled


class Screen:
    """HTML that can be replaced, and controls whose failures appear in it: a notebook hides a callback's exception."""

    def __init__(self) -> None:
        self.html = ipywidgets.HTML(layout={"width": "100%", "margin": "0"})
        self._content: tuple[Any, ...] = ()

    def draw(self, *content: Any) -> None:
        self._content = (div("", content),)
        self.note(None)

    def note(self, text: str | None) -> None:
        """A line below what is drawn, until the next drawing."""
        self.html.value = sendable(styled(self._content, text and div("kit-warning", text)))

    def show(self, widget: ipywidgets.Widget, words: str) -> None:
        """A viewer with no kernel, such as GitHub's, shows what is drawn now. A terminal gets the words."""
        if in_notebook():
            view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
            display(bundle(self.html.value, words) | {"application/vnd.jupyter.widget-view+json": view}, raw=True)
        else:
            say(words)

    def button(self, label: str, action: Callable[[], None], **look: Any) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, layout={"width": "auto"}, **look)
        button.on_click(self.guarded(action))
        return button

    def guarded(self, action: Callable[[], None]) -> Callable[[Any], None]:
        def callback(_: Any) -> None:
            try:
                action()
            except Exception as error:
                self.note(str(error) if isinstance(error, KitError) else repr(error))

        return callback


def row(*controls: ipywidgets.Widget) -> ipywidgets.Box:
    return ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "align_items": "center"})


def visible(widget: ipywidgets.Widget, shown: object) -> None:
    widget.layout.display = None if shown else "none"


def bundle(still: str, words: str) -> dict[str, Any]:
    return {"text/plain": words, "text/html": sendable(still)}


def sendable(text: str) -> str:
    """A data file may hold half of a surrogate pair, which UTF-8 cannot carry to the browser."""
    return text.encode(errors="replace").decode()
