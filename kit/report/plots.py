"""A run as one figure, which the dashboard, the report and the card all show; and several runs in one."""

import io
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kit.report.text import result_rows, title

Metrics = list[dict[str, Any]]

BLUE, ORANGE, GREY = "#3b82f6", "#ea6c16", "#8b9099"
COLOURS = (BLUE, ORANGE, "#16a34a", "#a855f7", "#e5484d", "#0ea5b7", "#ca8a04", GREY)
LONGEST_LABEL = 48
_HASH = re.compile("[0-9a-f]{16}")
# Each panel's title, with what a healthy run shows there, and the pattern of its metrics' names.
PANELS = {
    "Reward\nIt should climb, noisily.": "reward",
    "Success\nThe true outcome. It should follow.": "success",
    "Parts of the reward\nThe one that matters should climb.": "rewards/.*",
    "Spread of rewards\nGRPO learns only where rollouts differ.": "reward_std|frac_reward_zero_std",
    "Entropy\nIt should not plunge before success.": "entropy",
    "Length in tokens\nBeware of growth without success.": "length",
}


class Picture(Figure):
    """Shows itself in a notebook once, without pyplot or a backend."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()

    _repr_png_ = png


def plot_run(metrics: Metrics, info: dict[str, Any]) -> Picture:
    held_out = info.get("held_out")
    scored = bool(held_out and held_out["n"])
    # The margins are fixed, as a layout engine would double the dashboard's cost.
    figure = Picture(figsize=(12, 7.4 if scored else 5.6))
    figure.suptitle(_literal(f"{title(info)}, by step"))
    heights = [1, 1, 0.6] if scored else [1, 1]
    grid = figure.add_gridspec(len(heights), 3, height_ratios=heights)
    grid.update(left=0.06, right=0.98, top=0.88, bottom=0.08, hspace=0.5, wspace=0.22)
    names = sorted({name for row in metrics for name in row})
    for place, (heading, pattern) in enumerate(PANELS.items()):
        axes = figure.add_subplot(grid[place])
        for name, colour in zip(filter(re.compile(pattern).fullmatch, names), cycle(COLOURS)):
            _plot_curve(axes, metrics, name, name.removeprefix("rewards/"), colour)
        if pattern == "success":
            _plot_dev(axes, info, "dev split, greedy", ORANGE)
        _frame(axes, heading)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
    if held_out and scored:
        bars = [(label, rate, BLUE if label == "trained" else GREY) for label, rate in result_rows(held_out)]
        _plot_rates(figure.add_subplot(grid[2, 1:]), f"Success on {held_out['n']} held-out episodes", bars)
    return figure


def plot_runs(runs: Sequence[tuple[str, Metrics, dict[str, Any]]]) -> Picture:
    """Each run, as its name, metrics and run.json, in its own colour."""
    figure = Picture(figsize=(12, 4.2), layout="constrained")
    reward, success, outcome = figure.subplots(1, 3)
    labels = _labels([info for _, _, info in runs]) or [name for name, _, _ in runs]
    bars = []
    for number, ((_, metrics, info), label, colour) in enumerate(zip(runs, labels, cycle(COLOURS)), 1):
        _plot_curve(reward, metrics, "reward", f"{number}: {label}", colour)
        _plot_curve(success, metrics, "success", "", colour)
        _plot_dev(success, info, "", colour)
        if (held_out := info.get("held_out")) and held_out["n"]:
            bars.append((f"{number} before", held_out["base"], f"{colour}55"))
            bars.append((f"{number} after", held_out["trained"], colour))
    _frame(reward, "Reward, by step")
    _frame(success, "Success while training, and on dev (◆)")
    figure.legend(*reward.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    _plot_rates(outcome, "Success on held-out episodes", bars)
    return figure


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


def _plot_curve(axes: Axes, metrics: Metrics, name: str, label: str, colour: str) -> None:
    """The raw values, faint, under their centred mean over a tenth of the run."""
    # A step's episodes may earn none of a part. Any other gap is a figure that was not measured.
    absent = 0.0 if name.startswith("rewards/") else None
    logged = np.array([row.get(name, absent) for row in metrics], dtype=float)
    steps, raw = np.array([row["step"] for row in metrics])[np.isfinite(logged)], logged[np.isfinite(logged)]
    if not len(raw):
        return
    window = np.ones(2 * (len(raw) // 20 or len(raw) > 4) + 1)
    smooth = np.convolve(raw, window, "same") / np.convolve(np.ones_like(raw), window, "same")
    axes.plot(
        steps, smooth, "-" if len(raw) > 1 else "o", color=colour, linewidth=2, label=_literal(label[:LONGEST_LABEL])
    )
    axes.plot(steps, raw, color=colour, alpha=0.25, linewidth=1)


def _plot_dev(axes: Axes, info: dict[str, Any], label: str, colour: str) -> None:
    if dev := info.get("dev"):
        axes.plot(list(map(int, dev)), list(dev.values()), "D", color=colour, label=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=None))


def _frame(axes: Axes, heading: str) -> None:
    axes.set_title(heading, fontsize="medium", y=1)
    # The axis holds zero, or the noise of a flat curve would fill it.
    axes.update_datalim([(0, 0)])
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _plot_rates(axes: Axes, heading: str, bars: list[tuple[str, float, str]]) -> None:
    for label, rate, colour in bars:
        axes.bar_label(axes.barh(label, rate, color=colour), [f"{rate:.1%}"], padding=3)
    axes.set(title=heading, xlim=(0, 1.1), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _literal(text: str) -> str:
    # Matplotlib reads $...$ as a formula, and leaves a label that starts with _ out of the legend.
    return text.replace("$", r"\$").lstrip("_")
