"""A run as one figure, which the dashboard, the report and the card all show; and several runs in one."""

import io
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from kit.report import result
from kit.report.text import title

Metrics = list[dict[str, Any]]
# A label, a length, the text at its end, and a colour.
Bar = tuple[str, float, str, str]

BLUE, ORANGE, GREY = "#3b82f6", "#ea6c16", "#8b9099"
COLOURS = (BLUE, ORANGE, "#16a34a", "#a855f7", "#e5484d", "#0ea5b7", "#ca8a04", "#db2777", "#65a30d", "#78350f")
LONGEST_LABEL = 48
_HASH = re.compile("[0-9a-f]{16}")
# Each panel's title, with what a healthy run shows there, and the pattern of its metrics' names.
PANELS = {
    "Reward\nIt should climb, noisily.": "reward",
    "Success\nThe true outcome. It should follow.": "success",
    "Parts of the reward\nThe one that matters should climb.": "rewards/.*",
    "Spread (reward variance)\nGRPO learns only where rollouts differ.": "reward_std|frac_reward_zero_std",
    "Entropy\nIt should not plunge before success.": "entropy",
    "Length in tokens\nBeware of growth without success.": "length",
}


class Picture(Figure):
    """Shows itself in a notebook once, without pyplot or a backend."""

    def png(self) -> bytes:
        drawn, packed = io.BytesIO(), io.BytesIO()
        self.savefig(drawn, format="png", dpi=90)
        # With a palette it is under a third of the size, and Kaggle takes no notebook over 1 MB.
        Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(packed, "PNG")
        return packed.getvalue()

    _repr_png_ = png


def plot_run(metrics: Metrics, info: dict[str, Any]) -> Picture:
    held_out = result.result_of(info)
    column, scored = next(iter(result.columns(held_out).items()), ("", {})) if held_out else ("", {})
    scored = scored if column in ("success", "mean reward") else {}
    # The margins are fixed, as a layout engine would double the dashboard's cost.
    figure = Picture(figsize=(12, 7.4 if scored else 5.6))
    figure.suptitle(_literal(f"{title(info)}, by step"))
    heights = [1, 1, 0.6] if scored else [1, 1]
    grid = figure.add_gridspec(len(heights), 3, height_ratios=heights)
    grid.update(left=0.06, right=0.98, top=0.88 if scored else 0.85, bottom=0.08, hspace=0.5, wspace=0.22)
    known = knows_success(metrics, info)
    names = sorted({name for row in metrics for name in row if known or name != "success"})
    for place, (heading, pattern) in enumerate(PANELS.items()):
        axes = figure.add_subplot(grid[place])
        for name, colour in zip(filter(re.compile(pattern).fullmatch, names), cycle(COLOURS)):
            _plot_curve(axes, metrics, name, name.removeprefix("rewards/"), colour)
        if pattern == ("success" if known else "reward"):
            _plot_dev(axes, info, "dev split", ORANGE)
        if pattern == "success":
            _as_success(axes)
        _frame(axes, heading)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
    if held_out and scored:
        bars = [
            (result.POLICIES[key], value, result.written(column, value), BLUE if key == "trained" else GREY)
            for key, value in scored.items()
        ]
        _plot_bars(figure.add_subplot(grid[2, 1:]), f"{result.heading(held_out)}: {column}", bars)
    return figure


def plot_runs(runs: Sequence[tuple[str, Metrics, dict[str, Any]]], compared: list[dict[str, Any] | None]) -> Picture:
    """Each run is its name, metrics and run.json. `compared` sets each against the first, where that can be done."""
    figure = Picture(figsize=(12, 4.6 + 0.32 * len(runs)), layout="constrained")
    halves: Any = figure.subfigures(2, 1, height_ratios=[3.6, 1 + 0.32 * len(runs)])
    above, below = halves
    reward, success = above.subplots(1, 2)
    labels = _labels([info for _, _, info in runs]) or [name for name, _, _ in runs]
    bars = []
    for number, ((_, metrics, info), label, own) in enumerate(zip(runs, labels, compared, strict=True)):
        colour = COLOURS[number % len(COLOURS)]
        for axes, name in ((reward, "reward"), (success, "success")):
            if smooth := _plot_curve(axes, metrics, name, "", colour, raw=len(runs) < 4):
                end = smooth.get_xydata()[-1]  # type: ignore[index]
                axes.annotate(f" {number + 1}", end, color=colour, va="center")
        _plot_dev(success if knows_success(metrics, info) else reward, info, "", colour)
        note = _difference(own, number) if own else "not comparable" if result.result_of(info) else "no result"
        bars.append((_literal(f"{number + 1}: {label}"), own["trained"] if own else 0, note, colour))
    _frame(reward, "Reward, by step")
    _frame(success, "Success while training, and on dev (◆)")
    _as_success(success)
    heading = "The runs cannot be compared on held-out problems"
    if first := compared[0]:
        heading = f"{first['measure'].capitalize()} on the {first['problems']} test problems that the runs share"
        bars += _references(runs[0][2]["held_out"], first["measure"])
    _plot_bars(below.subplots(), heading, bars)
    return figure


def knows_success(metrics: Metrics, info: dict[str, Any]) -> bool:
    """A step in which a graded reward gave only zeros logs a success too, so the dev split has the last word."""
    if measure := info.get("dev_measure"):
        return measure == "success"
    return any(row.get("success") is not None for row in metrics[-1:])


def _difference(compared: dict[str, Any], number: int) -> str:
    unit, column = ("points", "success") if compared["measure"] == "success" else ("reward", "mean reward")
    text = result.written(column, compared["trained"])
    return f"{text} (against 1: {result.interval_text(compared['gain_ci'], unit)})" if number else text


def _references(held_out: dict[str, Any], measure: str) -> list[Bar]:
    column = "success" if measure == "success" else "mean reward"
    known = result.columns(held_out)[column]
    return [
        (result.POLICIES[key], known[key], f"{result.written(column, known[key])} (on run 1's test rows)", GREY)
        for key in ("base", "constant")
        if key in known
    ]


def _labels(infos: list[dict[str, Any]]) -> list[str] | None:
    """The settings in which the runs differ, if those are short and tell them apart."""
    settings = [info["identity"] | {"model": info["model"].rsplit("/", 1)[-1]} for info in infos]
    # Code and rows are kept as hashes, which tell a reader nothing.
    names = sorted({name for own in settings for name, value in own.items() if not _HASH.fullmatch(str(value))})
    differing = [name for name in names if len({str(own.get(name)) for own in settings}) > 1]
    labels = [
        ", ".join(f"{name.removeprefix('config.')} {own.get(name, 'unset')}" for name in differing) for own in settings
    ]
    telling = len(set(labels)) == len(labels) and all(0 < len(label) <= LONGEST_LABEL for label in labels)
    return labels if telling else None


def _plot_curve(axes: Axes, metrics: Metrics, name: str, label: str, colour: str, raw: bool = True) -> Line2D | None:
    """A centred mean over a tenth of the run, and faintly the raw values."""
    # A step's episodes may earn none of a part. Any other gap is a figure that was not measured.
    absent = 0.0 if name.startswith("rewards/") else None
    logged = np.array([row.get(name, absent) for row in metrics], dtype=float)
    steps, values = np.array([row["step"] for row in metrics])[np.isfinite(logged)], logged[np.isfinite(logged)]
    if not len(values):
        return None
    window = np.ones(2 * (len(values) // 20 or len(values) > 4) + 1)
    smooth = np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")
    style = "-" if len(values) > 1 else "o"
    (line,) = axes.plot(steps, smooth, style, color=colour, linewidth=2, label=_literal(label[:LONGEST_LABEL]))
    if raw:
        axes.plot(steps, values, color=colour, alpha=0.25, linewidth=1)
    return line


def _plot_dev(axes: Axes, info: dict[str, Any], label: str, colour: str) -> None:
    if dev := info.get("dev"):
        axes.plot(list(map(int, dev)), list(dev.values()), "D", color=colour, label=label)


def _as_success(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not axes.lines:
        axes.text(0.5, 0.5, "Unknown. Give the task success=.", color=GREY, ha="center", transform=axes.transAxes)
        axes.tick_params(labelleft=False, labelbottom=False)


def _frame(axes: Axes, heading: str) -> None:
    axes.set_title(heading, fontsize="medium", y=1)
    # The axis holds zero, or the noise of a flat curve would fill it.
    axes.update_datalim([(0, 0)])
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _plot_bars(axes: Axes, heading: str, bars: list[Bar]) -> None:
    labels, lengths, texts, colours = zip(*bars, strict=True)
    axes.barh(labels, lengths, color=colours)
    for place, (length, text) in enumerate(zip(lengths, texts, strict=True)):
        axes.text(max(length, 0), place, f" {text}", va="center")
    # The right leaves room for the texts.
    low, high = min(0, *lengths), max(0, *lengths)
    axes.set_title(heading, loc="left", fontsize="medium")
    axes.set(xlim=(low, high + 0.6 * (high - low or 1)), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _literal(text: str) -> str:
    # Matplotlib reads $...$ as a formula, and leaves a label that starts with _ out of the legend.
    return text.replace("$", r"\$").lstrip("_")
