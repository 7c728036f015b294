"""A run in four pictures."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kit.report.text import result_rows

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#9ca3af"


class _Picture(Figure):
    """Shows itself in a notebook once, without pyplot or a backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()


def plot_run(metrics: list[dict[str, Any]], info: dict[str, Any]) -> Figure:
    figure = _Picture(figsize=(11, 6.6), layout="constrained")
    figure.suptitle(f"{info['task']['name']}, {info['model'].rsplit('/', 1)[-1]}", parse_math=False)
    reward, parts, spread, outcome = figure.subplots(2, 2).flat

    def curve(axes: Axes, name: str, label: str, colour: str | None = None) -> None:
        steps, values = [row["step"] for row in metrics], np.array([row.get(name, 0.0) for row in metrics])
        reach = max(1, len(values) // 20)
        smooth = [values[max(0, index - reach) : index + reach + 1].mean() for index in range(len(values))]
        (line,) = axes.plot(steps, smooth, label=label.replace("$", r"\$").lstrip("_"), color=colour, linewidth=2)
        axes.plot(steps, values, color=line.get_color(), alpha=0.25, linewidth=1)

    curve(reward, "reward", "mean reward", BLUE)
    curve(reward, "success", "share that succeed", ORANGE)
    if dev := info.get("dev"):
        reward.plot([*map(int, dev)], [*dev.values()], "D", color=ORANGE, label="dev split, greedy")
    for name in sorted({name for row in metrics for name in row if name.startswith("rewards/")}):
        curve(parts, name, name.removeprefix("rewards/"))
    curve(spread, "reward_std", "spread within a group", BLUE)
    curve(spread, "frac_reward_zero_std", "share of groups with none", ORANGE)
    curve(spread, "entropy", "entropy, nats", GREY)
    for axes, title in ((reward, "Reward"), (parts, "Its parts"), (spread, "Is there something to learn from?")):
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
    _plot_held_out(outcome, info.get("held_out"))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_held_out(axes: Axes, held_out: dict[str, Any] | None) -> None:
    if not held_out or not held_out["n"]:
        axes.set_axis_off()
        return
    labels, rates = zip(*result_rows(held_out), strict=True)
    bars = axes.bar(labels, rates, color=[BLUE if label == "trained" else GREY for label in labels], width=0.6)
    axes.bar_label(bars, [f"{rate:.1%}" for rate in rates], padding=2)
    axes.set(title=f"Success on {held_out['n']} held-out episodes", ylim=(0, 1.1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
