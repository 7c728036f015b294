"""How a controller reads, in figures and in pictures, from a run's held-out episodes."""

import textwrap
from collections import defaultdict
from statistics import fmean
from typing import Any, Protocol

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kit.core import KitError
from kit.report.plots import BLUE, GREY, ORANGE, Picture

Record = dict[str, Any]
EXITS = ("early", "exact", "late")
COLOURS = {"base": GREY, "trained": BLUE}
MOST_TURNS_SHOWN = 16


class Run(Protocol):
    """What is needed here of a `kit.Run`."""

    path: Any

    def episodes(self, name: str) -> list[Record]: ...


def reading_figures(run: Run, name: str = "trained") -> dict[str, float | None]:
    """Accuracy, the share of all chunks that were read, each gate's precision and recall, and the exits' shares.

    name: "trained", "base" or "train". A precision is None where the gate never opened.
    """
    episodes = _episodes(run, name)
    turns = [turn["info"] for episode in episodes for turn in episode["turns"][:-1]]
    exits = [episode["turns"][-1]["info"]["exit"] for episode in episodes]
    # The exit gate should open at the last evidence. A text that ran out before it opened is no decision to stop.
    stops = [
        timing
        for episode, timing in zip(episodes, exits, strict=True)
        if timing == "exact" or _read(episode) < len(episode["row"]["chunks"])
    ]
    return {
        "accuracy": fmean(episode["success"] for episode in episodes),
        "share_read": len(turns) / sum(len(episode["row"]["chunks"]) for episode in episodes),
        "update_precision": _share([turn["evidence"] for turn in turns if turn["updated"]]),
        "update_recall": _share([turn["updated"] for turn in turns if turn["evidence"]]),
        "exit_precision": _share([timing == "exact" for timing in stops]),
        "exit_recall": _share([timing == "exact" for timing in exits if timing != "early"]),
        **{timing: exits.count(timing) / len(exits) for timing in EXITS},
    }


def plot_reading(run: Run, episode: int | None = None) -> Figure:
    """The gates, the exits, chunks read against accuracy, and the memory of one test episode, by its number."""
    figure = Picture(figsize=(11, 7.5), layout="constrained")
    axes = figure.subplot_mosaic([["gates", "exits", "cost"], ["memory"] * 3], width_ratios=[4, 3, 4])
    figures = {name: reading_figures(run, name) for name in COLOURS}
    gates = [f"{gate}_{measure}" for gate in ("update", "exit") for measure in ("precision", "recall")]
    _bars(axes["gates"], "The gates", gates, figures)
    _bars(axes["exits"], "Exits, against the last evidence", list(EXITS), figures)
    for name in COLOURS:
        _cost(axes["cost"], name, _episodes(run, name))
    axes["cost"].legend(frameon=False, fontsize="small")
    for name in ("gates", "exits", "cost"):
        axes[name].set_ylim(-0.05 * (name == "cost"), 1.12)
        axes[name].yaxis.set_major_formatter(PercentFormatter(1))
        axes[name].spines[["top", "right"]].set_visible(False)
    trained = _episodes(run, "trained")
    if episode is not None and episode not in range(len(trained)):
        raise KitError(f"There is no test episode {episode!r}. Choose one from 0 to {len(trained) - 1}.")
    _memory(axes["memory"], sorted(trained, key=_read)[len(trained) // 2] if episode is None else trained[episode])
    return figure


def _episodes(run: Run, name: str) -> list[Record]:
    episodes = [e for e in run.episodes(name) if not e["lost"] and "exit" in (e["turns"][-1].get("info") or {})]
    if not episodes:
        raise KitError(f'{run.path} has no "{name}" episodes of the memory task. Give a finished run of that task.')
    return episodes


def _read(episode: Record) -> int:
    return len(episode["turns"]) - 1


def _share(flags: list[bool]) -> float | None:
    return fmean(flags) if flags else None


def _bars(axes: Axes, title: str, keys: list[str], figures: dict[str, dict[str, float | None]]) -> None:
    for shift, (name, own) in zip((-0.2, 0.2), figures.items(), strict=True):
        values = [own[key] for key in keys]
        bars = axes.bar([n + shift for n in range(len(keys))], [v or 0 for v in values], 0.4, color=COLOURS[name])
        axes.bar_label(bars, ["none" if value is None else f"{value:.0%}" for value in values], fontsize="x-small")
    axes.set_xticks(range(len(keys)), [key.replace("_", "\n") for key in keys])
    axes.set_title(title)


def _cost(axes: Axes, name: str, episodes: list[Record]) -> None:
    outcomes = defaultdict(list)
    for episode in episodes:
        outcomes[_read(episode)].append(episode["success"])
    areas = [20 + 400 * len(own) / len(episodes) for own in outcomes.values()]
    axes.scatter(list(outcomes), list(map(fmean, outcomes.values())), areas, COLOURS[name], alpha=0.45, linewidths=0)
    mean = fmean(map(_read, episodes)), fmean(episode["success"] for episode in episodes)
    axes.plot(*mean, "X", color=COLOURS[name], markersize=11, markeredgecolor="black", label=f"{name}, mean")
    axes.set(title="Accuracy by chunks read", xlabel="chunks read (a dot's area is its episodes)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _memory(axes: Axes, episode: Record) -> None:
    def write(column: float, line: int, text: str, **style: Any) -> None:
        shown = textwrap.shorten(text, 64, placeholder=" ...")
        axes.text(column, line, shown, fontsize="small", va="center", parse_math=False, **style)

    row, turns = episode["row"], list(enumerate(episode["turns"][:-1]))[-MOST_TURNS_SHOWN:]
    write(0.04, 0, "Chunk (evidence in orange)", weight="bold")
    write(0.52, 0, "Memory after it (rewritten in blue)", weight="bold")
    for line, (chunk, turn) in enumerate(turns, 1):
        info = turn["info"]
        quotes = " ".join(piece["text"] for piece in row["evidence"] if piece["chunk"] == chunk)
        write(0, line, str(chunk + 1), color=GREY)
        write(0.04, line, quotes or row["chunks"][chunk], color=ORANGE if quotes else "black")
        write(0.52, line, info["memory"] or "(empty)", color=BLUE if info["updated"] else GREY)
    verdict = "right" if episode["success"] else "wrong"
    write(0.04, len(turns) + 1, f"Stopped after {_read(episode)} of {len(row['chunks'])} chunks.", weight="bold")
    write(0.52, len(turns) + 1, f"Answer ({verdict}): {episode['turns'][-1]['reply']}", weight="bold")
    axes.set_title(textwrap.shorten(f"One episode: {row['question']}", 100), parse_math=False)
    axes.set_ylim(max(len(turns) + 2, 9), -1)
    axes.set_axis_off()
