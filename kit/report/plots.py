"""A run in four pictures, and several runs in three."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kit.core.errors import KitError
from kit.report.curves import BLUE, COLOURS, GREY, ORANGE, Curve, Metrics, panels
from kit.report.text import result_rows, title
from kit.store.folder import RunFolder

if TYPE_CHECKING:
    from kit.app.run import Run

LONGEST_LABEL = 48
_HASH = re.compile("[0-9a-f]{16}")


class Picture(Figure):
    """Shows itself in a notebook once, without pyplot or a backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()


def plot_run(metrics: Metrics, info: dict[str, Any]) -> Figure:
    figure = Picture(figsize=(11, 6.6), layout="constrained")
    figure.suptitle(_literal(title(info)))
    reward, parts, spread, outcome = figure.subplots(2, 2).flat
    curves = {name: panel.curves for name, panel in panels(metrics, info.get("dev")).items()}
    success, dev = curves["success"]
    success = replace(success, label="share that succeed", colour=ORANGE)
    entropy = replace(curves["entropy"][0], label="entropy, nats", colour=GREY)
    _plot_curves(reward, "Reward", [*curves["reward"], success, dev])
    _plot_curves(parts, "Its parts", curves["parts"])
    _plot_curves(spread, "Is there something to learn from?", [*curves["spread"], entropy])
    if (held_out := info.get("held_out")) and held_out["n"]:
        labels, rates = zip(*result_rows(held_out), strict=True)
        _plot_rates(outcome, labels, rates, [BLUE if label == "trained" else GREY for label in labels])
        outcome.set(title=f"Success on {held_out['n']} held-out episodes")
    else:
        outcome.set_axis_off()
    return figure


def plot_runs(runs: Sequence["Run"]) -> Figure:
    """Each run in its own colour, named by the settings in which they differ."""
    if strangers := [run for run in runs if not hasattr(run, "metrics")]:
        raise KitError(f"Only runs can be compared, not {strangers[0]!r:.60}. Open a folder with kit.Run.open.")
    infos = [RunFolder(run.path).info() for run in runs]
    figure = Picture(figsize=(12, 4.2), layout="constrained")
    reward, success, outcome = figure.subplots(1, 3)
    rewards, successes, bars = [], [], []
    for number, (run, info, label, colour) in enumerate(zip(runs, infos, _labels(runs, infos), cycle(COLOURS)), 1):
        own = panels(run.metrics, info.get("dev"))
        rewards += [replace(curve, label=f"{number}: {label}", colour=colour) for curve in own["reward"].curves]
        successes += [replace(curve, colour=colour) for curve in own["success"].curves]
        if (held_out := info.get("held_out")) and held_out["n"]:
            bars += [
                (f"{number}\nbefore", held_out["base"], f"{colour}55"),
                (f"{number}\nafter", held_out["trained"], colour),
            ]
    _plot_curves(reward, "Reward", rewards, legend=False)
    _plot_curves(success, "Success while training, and on dev (◆)", successes, legend=False)
    success.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*reward.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    if bars:
        _plot_rates(outcome, *zip(*bars, strict=True))
        outcome.set(title="Success on held-out episodes")
    else:
        outcome.set_axis_off()
    return figure


def _labels(runs: Sequence["Run"], infos: list[dict[str, Any]]) -> list[str]:
    settings = [info["identity"] | {"model": info["model"].rsplit("/", 1)[-1]} for info in infos]
    # Code and rows are kept as hashes, which tell a reader nothing.
    names = sorted({name for own in settings for name, value in own.items() if not _HASH.fullmatch(str(value))})
    differing = [name for name in names if len({str(own.get(name)) for own in settings}) > 1]
    labels = [
        ", ".join(f"{name.removeprefix('config.')} {own.get(name, 'unset')}" for name in differing) for own in settings
    ]
    telling = len(set(labels)) == len(labels) and all(0 < len(label) <= LONGEST_LABEL for label in labels)
    return labels if telling else [run.path.name for run in runs]


def _plot_curves(axes: Axes, heading: str, curves: list[Curve], legend: bool = True) -> None:
    for curve in curves:
        look: dict[str, Any] = {"label": _literal(curve.label), "color": curve.colour}
        if curve.marks and len(curve.steps):
            axes.plot(curve.steps, curve.values, "D", **look)
        elif len(curve.steps):
            axes.plot(curve.steps, curve.smooth(), linewidth=2, **look)
            axes.plot(curve.steps, curve.values, color=curve.colour, alpha=0.25, linewidth=1)
    axes.set(title=heading, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if legend and axes.lines:
        axes.legend(frameon=False, fontsize="small")


def _plot_rates(axes: Axes, labels: Sequence[str], rates: Sequence[float], colours: Sequence[str]) -> None:
    axes.bar_label(axes.bar(labels, rates, color=colours, width=0.6), [f"{rate:.1%}" for rate in rates], padding=2)
    axes.set(ylim=(0, 1.1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


def _literal(text: str) -> str:
    # Matplotlib reads $...$ as a formula, and leaves a label that starts with _ out of the legend.
    return text.replace("$", r"\$").lstrip("_")
