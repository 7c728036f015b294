"""Which curves tell a run's story. The plots, the dashboard and the report all draw these."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from math import isfinite
from typing import Any

import numpy as np

Metrics = list[dict[str, Any]]

# Each reads well on white and on black.
BLUE, ORANGE, GREY = "#3b82f6", "#ea6c16", "#8b9099"
COLOURS = (BLUE, ORANGE, "#16a34a", "#a855f7", "#e5484d", "#0ea5b7", "#ca8a04", GREY)


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    steps: np.ndarray
    values: np.ndarray
    # A few separate measurements, drawn as marks and never smoothed.
    marks: bool = False

    def smooth(self) -> np.ndarray:
        """A centred mean over a tenth of the run."""
        count = len(self.values)
        reach, places = count // 20 or int(count > 4), np.arange(count)
        first, last = np.maximum(places - reach, 0), np.minimum(places + reach + 1, count)
        sums = np.concatenate([[0.0], self.values.cumsum()])
        return (sums[last] - sums[first]) / (last - first)


@dataclass(frozen=True)
class Panel:
    title: str
    # What a healthy run shows here.
    hint: str
    curves: list[Curve]
    percent: bool = False


def panels(metrics: Metrics, dev: dict[Any, float] | None) -> dict[str, Panel]:
    def curve(name: str, label: str, colour: str = BLUE) -> Curve:
        # A step's episodes may earn none of a part. Any other gap is a figure that was not measured.
        absent = 0.0 if name.startswith("rewards/") else None
        return _curve(label, colour, {row["step"]: row.get(name, absent) for row in metrics})

    parts = sorted({name for row in metrics for name in row if name.startswith("rewards/")})
    on_dev = _curve("dev split, greedy", ORANGE, dev or {}, marks=True)
    spread = [curve("reward_std", "spread in a group"), curve("frac_reward_zero_std", "groups with none", ORANGE)]
    return {
        "reward": Panel("Reward", "It should climb, noisily.", [curve("reward", "mean reward")]),
        "success": Panel(
            "Success",
            "The true outcome. It should follow.",
            [curve("success", "while training"), on_dev],
            percent=True,
        ),
        "parts": Panel(
            "Parts of the reward",
            "The one that matters should climb.",
            [curve(name, name.removeprefix("rewards/"), colour) for name, colour in zip(parts, cycle(COLOURS))],
        ),
        "spread": Panel("Spread of rewards", "GRPO learns only where tries differ.", spread),
        "entropy": Panel("Entropy", "It should not plunge before success.", [curve("entropy", "nats")]),
        "length": Panel("Length", "Beware of growth without success.", [curve("length", "tokens an episode")]),
    }


def _curve(label: str, colour: str, by_step: Mapping[Any, float | None], marks: bool = False) -> Curve:
    known = sorted((int(step), value) for step, value in by_step.items() if value is not None and isfinite(value))
    steps, values = np.array(known, dtype=float).reshape(-1, 2).T
    return Curve(label, colour, steps, values, marks)
