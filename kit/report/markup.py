"""HTML in which every string is text, unless `tag` made it."""

import base64
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from markupsafe import Markup, escape


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. Children may be nested in lists, and None is left out. Write `class_` and `stroke_width`."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    end = "" if name == "img" else f"</{name}>"
    return Markup(f"<{name}{pairs}>{_joined(children)}{end}")


def div(class_: str, *children: Any) -> Markup:
    return tag("div", *children, class_=class_)


def image(content: bytes, kind: str, description: str) -> Markup:
    return tag("img", src=f"data:image/{kind};base64,{base64.b64encode(content).decode()}", alt=description)


def verbatim(text: str, class_: str = "") -> Markup:
    # A browser drops the first line break of a <pre>.
    return tag("pre", "\n", text, class_=class_)


def folded(summary: Any, *children: Any) -> Markup:
    return tag("details", tag("summary", summary), *children)


def styled(*children: Any) -> Markup:
    """A whole piece of output. The classes keep MathJax 2 and 3 from reading `$5 or $6` as a formula."""
    return div("kit tex2jax_ignore mathjax_ignore", tag("style", _style()), *children)


@cache
def _style() -> Markup:
    return Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))


def _joined(children: Iterable[Any]) -> str:
    return "".join(
        _joined(child) if isinstance(child, Iterable) and not isinstance(child, str) else escape(child)
        for child in children
        if child is not None
    )
