"""Curves as SVG. Matplotlib takes most of a second to draw them, which a live dashboard cannot spend."""

import base64
from collections.abc import Iterable

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from kit.report.curves import GREY, Curve, Panel
from kit.report.markup import div, tag

WIDTH, HEIGHT = 320, 136
LEFT, RIGHT, TOP, BOTTOM = 40, WIDTH - 14, 8, HEIGHT - 18
MOST_POINTS = 150


def chart_grid(panels: Iterable[Panel], last_step: int, *, as_images: bool = False) -> Markup:
    """`as_images` is for saved notebooks, whose viewers strip SVG elements and keep images."""
    return div("kit-grid", (_card(panel, last_step, as_images) for panel in panels if panel.curves))


def _card(panel: Panel, last_step: int, as_image: bool) -> Markup:
    curves = [curve for curve in panel.curves if len(curve.values)]
    picture = _svg(curves, last_step, panel.percent)
    if as_image:
        picture = tag("img", src=f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}", alt="")
    legend = (
        tag(
            "span",
            tag("span", "◆ " if curve.marks else "● ", style=f"color:{curve.colour}"),
            f"{curve.label} ",
            tag("b", f"{curve.values[-1]:.0%}" if panel.percent else _figure(curve.values[-1])),
            " ",
        )
        for curve in curves
    )
    content = (
        tag("b", panel.title),
        div("kit-chart", picture),
        div("kit-row kit-legend", legend),
        div("kit-dim", panel.hint),
    )
    # Where a viewer strips the style sheet, the cards still stand side by side.
    return tag("div", content, class_="kit-card", style="display:inline-block;vertical-align:top")


def _svg(curves: list[Curve], last_step: int, percent: bool) -> Markup:
    # The axis holds zero, or the noise of a flat curve would fill it.
    everything = np.concatenate([[0.0], *(curve.values for curve in curves)])
    low, high = everything.min(), everything.max()
    if percent or high - low < 1e-9:
        high = 1.0
    levels = np.asarray(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))
    last_step = max(last_step, 1)

    def x(step: np.ndarray) -> np.ndarray:
        return np.round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: np.ndarray) -> np.ndarray:
        return np.round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def line(curve: Curve, values: np.ndarray, **look: float) -> Markup:
        kept = np.linspace(0, len(values) - 1, min(len(values), MOST_POINTS)).round().astype(int)
        points = " ".join(map("{},{}".format, x(curve.steps[kept]).tolist(), y(values[kept]).tolist()))
        return tag("polyline", points=points, fill="none", stroke=curve.colour, stroke_linejoin="round", **look)

    shapes = []
    for level, height in zip(levels, y(levels), strict=True):
        label = f"{level:.0%}" if percent else f"{round(level, 9) + 0:g}"
        shapes.append(tag("path", d=f"M{LEFT} {height}H{RIGHT}", stroke=GREY, opacity=0.25))
        shapes.append(tag("text", label, x=LEFT - 5, y=height + 3, text_anchor="end"))
    for step in np.asarray(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]).tick_values(0, last_step)):
        if 0 <= step <= last_step:
            shapes.append(tag("text", f"{step:.0f}" if step else "step", x=x(step), y=HEIGHT - 4, text_anchor="middle"))
    for curve in curves:
        if curve.marks or len(curve.values) == 1:
            places = zip(x(curve.steps), y(curve.values), strict=True)
            shapes += [tag("path", d=f"M{a} {b}m0-4l4 4-4 4-4-4z", fill=curve.colour) for a, b in places]
        else:
            shapes += [line(curve, curve.values, opacity=0.3), line(curve, curve.smooth(), stroke_width=2)]
    frame = {"viewBox": f"0 0 {WIDTH} {HEIGHT}", "width": WIDTH, "height": HEIGHT}
    return tag(
        "svg", shapes, xmlns="http://www.w3.org/2000/svg", fill=GREY, font_size=11, font_family="sans-serif", **frame
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
